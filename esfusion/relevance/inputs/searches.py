"""How a query becomes a search: by the user's template, its own body, or the index's fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import IndexFields, read_fields, strings_at
from esfusion.corpus.legs import Hit
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.template import fill, places, read_json
from esfusion.syntax import syntax_of
from esfusion.wire import Json

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder

DEPTH = 100  # the candidates that the default request asks of each leg, for every arm alike


@dataclass(frozen=True)
class Searches:
    """`fields` may be None only if every query has a template or a body of its own."""

    fields: IndexFields | None
    template: Any = None
    size: int = 10
    group_by: str | None = None

    def is_default(self, query: Query) -> bool:
        return self.template is None and query.body is None

    def body(self, query: Query) -> Json:
        vector = None if query.vector is None else [float(x) for x in query.vector]
        if self.template is not None:
            body = fill(self.template, {"query": query.text, "vector": vector})
        elif query.body is not None:
            body = query.body
        else:
            assert self.fields is not None
            assert vector is not None
            body = {"query": self.fields.match(query.text), "knn": self.fields.knn(vector, max(DEPTH, self.size))}
        if not isinstance(body, dict) or not syntax_of(body, {}):
            raise EsfusionError(
                "the template is not a hybrid search. It needs an `rrf` or `linear` retriever, a `hybrid` query, "
                "or top-level `query` and `knn`"
            )
        shown = [*self.fields.copied, *self.fields.text, *filter(None, [self.group_by])] if self.fields else True
        kept = {key: value for key, value in body.items() if key not in ("fusion", "from")}
        return kept | {"size": self.size, "_source": shown}

    def hit(self, found: Json) -> Hit:
        source = found.get("_source", {})
        words = (value for value in source.values() if isinstance(value, str))
        text = self.fields.text_of(source) if self.fields else " ".join(words)
        group = next(strings_at(source, self.group_by), None) if self.group_by else None
        return Hit(found["_id"], found["_score"] or 0.0, text, group)


def read_template(path: Path) -> Any:
    template = read_json(path, '. Put each place in quotes: "{{query}}" and "{{vector}}"')
    if not places(template):
        raise EsfusionError(f'{path} has no place for the query. Write "{{{{query}}}}" and "{{{{vector}}}}" in it')
    return template


def needs_vectors(dataset: Dataset, template: Any) -> bool:
    return any(query.body is None for query in dataset.queries) if template is None else "vector" in places(template)


def fields_for(
    cluster: Cluster, index: str, dataset: Dataset, template: Any, text: Sequence[str], vector: str | None
) -> IndexFields | None:
    """Returns the index's fields, or None if the user's own request makes do without.

    It needs them only to show hits, so any mapping will do for it.
    """
    try:
        return read_fields(cluster, index, text=text, vector=vector)
    except EsfusionError:
        if text or vector or (template is None and needs_vectors(dataset, None)):
            raise
        return None


def embedder_for(fields: IndexFields | None, model: str | None) -> "Embedder":
    return (fields or IndexFields((), "its vector field", None, None)).load_embedder(model)
