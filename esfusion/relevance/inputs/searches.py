"""How a query becomes a search: by the user's template, its own body, or the index's fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from esfusion.clients.cluster import Cluster
from esfusion.config.settings import TextRule
from esfusion.corpus.fields import IndexFields, read_fields, strings_at
from esfusion.corpus.files import json_values, read_json, read_text, refuse_decimal_commas
from esfusion.engines.titles import title_and_text
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.queries import Query, fill, places
from esfusion.request.parse import syntax_of
from esfusion.wire import Json

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder

DEPTH = 100  # the candidates that the default request asks of each leg, for every arm alike


class Hit(NamedTuple):
    index_name: str
    id: str
    score: float | None = None  # None under a sort
    title: str = ""
    text: str = ""
    group: str | None = None  # its value of the field that a comparison groups by


@dataclass(frozen=True)
class Searches:
    """`fields` may be None only if every query has a template or a body of its own."""

    fields: IndexFields | None
    template: Any = None
    size: int = 10
    group_by: str | None = None
    rule: TextRule | None = None  # with one, a search may be text alone, and the rule adds its kNN leg
    title_field: str | None = None
    keeps_sort: bool = True

    def is_default(self, query: Query) -> bool:
        """Tells whether esfusion makes the query's search, since the user gave none."""
        return self.template is None and query.body is None

    def is_text(self, query: Query) -> bool:
        """Tells whether the query's search leaves its kNN leg to the rule."""
        return bool(self.rule) and not syntax_of(self.body(query), {})

    def body(self, query: Query) -> Json:
        body = self._as_written(query)
        if not isinstance(body, dict):
            raise EsfusionError('the template must be a search\'s body, such as {"query": {"match": ...}}')
        if not (self.rule or syntax_of(body, {})):
            raise EsfusionError(
                "the template is not a hybrid search. For a text search, give --config a rule for the index with an "
                "`embedder`, a `vector_field` and `text_fields`. Any other needs an `rrf` or `linear` retriever, a "
                "`hybrid` query, or top-level `query` and `knn`"
            )
        dropped = ("fusion", "from", *(() if self.keeps_sort else ("sort", "search_after")))
        kept = {key: value for key, value in body.items() if key not in dropped}
        vectors = [each.stored_field for each in (self.rule, *self.rule.others)] if self.rule else []
        vectors = vectors or ([self.fields.vector] if self.fields else [])
        return kept | {"size": self.size, "_source": {"excludes": vectors} if vectors else True}

    def _as_written(self, query: Query) -> Any:
        vector = None if query.vector is None else [float(x) for x in query.vector]
        if self.template is not None:
            return fill(self.template, {"query": query.text, "vector": vector})
        if query.body is not None:
            return query.body
        assert self.fields is not None
        if self.rule:
            return {"query": self.fields.match(query.text)}
        assert vector is not None
        return {"query": self.fields.match(query.text), "knn": self.fields.knn(vector, max(DEPTH, self.size))}

    def hit(self, found: Json) -> Hit:
        source = found.get("_source", {})
        searched = (*self.fields.copied, *self.fields.text) if self.fields else ["*"]
        title, text = title_and_text(source, searched, self.title_field)
        group = next(strings_at(source, self.group_by), None) if self.group_by else None
        return Hit(found["_index"], found["_id"], found["_score"], title, text, group)


def read_template(path: Path) -> Any:
    template = read_json(path, '. Put each place in quotes: "{{query}}" and "{{vector}}"')
    if not places(template):
        raise EsfusionError(f'{path} has no place for the query. Write "{{{{query}}}}" where its text goes')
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


def read_requests(path: Path) -> list[Json]:
    """Reads one body, a list of them, or one after another as in JSON Lines. Each must be a hybrid search."""
    refuse_decimal_commas(path, read_text(path))
    bodies: list[Json] = []
    for line, value in json_values(path):
        for body in value if isinstance(value, list) else [value]:
            if not isinstance(body, dict) or not syntax_of(body, {}):
                raise EsfusionError(f"{path}, line {line}: request {len(bodies) + 1} is not a hybrid search body")
            bodies.append({key: value for key, value in body.items() if key != "fusion"})
    if not bodies:
        raise EsfusionError(f"{path} holds no requests")
    return bodies
