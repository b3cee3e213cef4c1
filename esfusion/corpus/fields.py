"""What an index's mapping says about searching it, and the searches that follow from that."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.config.models import EmbedderSpec
from esfusion.config.profile import BUILT_IN
from esfusion.engines.mappings import TEXT_TYPES, VECTOR_TYPES, fields_of
from esfusion.engines.source import values_at
from esfusion.errors import EsfusionError, choices
from esfusion.responses import gap_in
from esfusion.routing.plans import prepare, served
from esfusion.wire import Json, together

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder

EXACT_TYPES = ("keyword", "integer", "long")


@dataclass(frozen=True)
class IndexFields:
    """The fields of an index's two legs. Either engine takes these bodies through a `Cluster`."""

    text: tuple[str, ...]
    vector: str
    dimensions: int | None
    embedder: str | None  # as `load` recorded it
    copied: tuple[str, ...] = ()  # fields such as a title, which are searched as part of a text field
    exact: tuple[str, ...] = ()  # fields to filter and aggregate on
    configured: Mapping[str, EmbedderSpec] = dataclasses.field(default_factory=dict, compare=False)

    def load_embedder(self, model: str | None = None) -> "Embedder":
        """The model for this index's queries: the one named, else the one recorded."""
        model = model or self.embedder
        if not model:
            raise EsfusionError(
                f"the index does not record which model made the vectors in {self.vector}. Name it with "
                "--embedder, for example --embedder Xenova/all-MiniLM-L6-v2"
            )
        from esfusion.models.embedder import find_embedder

        return find_embedder(model, self.configured)

    def match(self, text: str) -> dict[str, Any]:
        if len(self.text) == 1:
            return {"match": {self.text[0]: text}}
        return {"multi_match": {"query": text, "fields": list(self.text)}}

    def knn(self, vector: Sequence[float], k: int) -> dict[str, Any]:
        if self.dimensions not in (None, len(vector)):
            raise EsfusionError(
                f"the query vector has {len(vector)} dimensions, but the field {self.vector} has "
                f"{self.dimensions}. Use the embedder that made the index's vectors"
            )
        return {"field": self.vector, "query_vector": [float(x) for x in vector], "k": k}

    def hybrid_body(self, text: str, vector: Sequence[float], size: int) -> dict[str, Any]:
        """Returns a search with both legs."""
        return {"query": self.match(text), "knn": self.knn(vector, size), "size": size}

    def text_of(self, source: dict[str, Any]) -> str:
        """The words that the lexical leg searched in a hit's `_source`, the title first."""
        return " ".join(word for name in (*self.copied, *self.text) for word in strings_at(source, name) if word)


def read_fields(cluster: Cluster, index: str, *, text: Sequence[str] = (), vector: str | None = None) -> IndexFields:
    """All the text fields and the one vector field of an index, alias or pattern, unless they are named."""
    mappings = [found["mappings"] for found in cluster.call("GET", index_path(index, "_mapping")).values()]
    if not mappings:
        raise EsfusionError(f"no index matches {index}", status=404, kind="index_not_found_exception")
    # A plain query cannot reach a nested field, but a kNN leg reaches the passages' vectors.
    reached = (each for mapping in mappings for each in fields_of(mapping) if not each.is_nested or each.path == vector)
    fields = {name: spec for name, spec, *_ in reached if "properties" not in spec and spec.get("index", True)}

    for name in text:
        if name not in fields:
            raise EsfusionError(f"{index} has no field {name!r} to search; {choices(name, fields)}")
    texts = tuple(text or (name for name, field in fields.items() if field.get("type") in TEXT_TYPES))
    if not texts:
        raise EsfusionError(f"{index} has no field of type text. Name a field to match with --text-field")

    rule = cluster.fuser.config.text_rule_for(index)
    for each in (rule, *rule.others) if rule and rule.fields else ():  # whose vectors may be in a vector index
        if each.vector_field == vector:
            fields.setdefault(each.vector_field, {"type": VECTOR_TYPES[0]})
    vectors = [name for name, field in fields.items() if field.get("type") in VECTOR_TYPES]
    if not vectors:
        raise EsfusionError(
            f"{index} has no vector field (an indexed dense_vector or knn_vector, not nested). "
            "esfusion load makes one when given --embedder."
            " For the vectors that esfusion embed made, give its --config"
        )
    if vector is None and len(vectors) > 1:
        raise EsfusionError(f"{index} has several vector fields: {', '.join(vectors)}. Choose one with --vector-field")
    if vector is not None and vector not in vectors:
        raise EsfusionError(f"{index} has no vector field {vector!r}; {choices(vector, vectors)}")
    vector = vector or vectors[0]

    embedders = {mapping.get("_meta", {}).get("esfusion", {}).get("embedder") for mapping in mappings}
    return IndexFields(
        text=texts,
        vector=vector,
        dimensions=fields[vector].get("dims", fields[vector].get("dimension")),
        embedder=embedders.pop() if len(embedders) == 1 else None,
        copied=tuple(
            name for name, field in fields.items() if name not in texts and set(field.get("copy_to", ())) & set(texts)
        ),
        exact=tuple(name for name, field in fields.items() if field.get("type") in EXACT_TYPES),
        configured=cluster.fuser.config.embedders,
    )


def strings_at(source: Any, path: str) -> Iterator[str]:
    """Each single value at a dotted path, as text."""
    for value in values_at(source, path):
        yield from map(str, value if isinstance(value, list) else [value])


@dataclass(frozen=True, slots=True)
class ShownHit:
    """A search hit, as the commands show it."""

    id: str
    score: float
    text: str


@dataclass(frozen=True)
class Rankings:
    lexical: list[ShownHit]
    vector: list[ShownHit]
    fused: list[ShownHit]


def rank_three_ways(
    cluster: Cluster, index: str, fields: IndexFields, text: str, vector: Sequence[float], *, size: int, profile: str
) -> Rankings:
    """Searches an index's two legs, and fuses them under the named profile."""
    if profile == "native" and not cluster.engine.has_knn_section:
        problem = f"forwards the search as it is, and {cluster.engine.name} cannot fuse a top-level query and knn"
        raise EsfusionError(f"the profile native {problem}. Choose another profile, such as auto or rrf")

    def hits(response: Json) -> list[ShownHit]:
        if gap := gap_in(response, index):
            raise EsfusionError(gap, status=502)
        found = response["hits"]["hits"]
        return [ShownHit(hit["_id"], hit["_score"], fields.text_of(hit.get("_source", {}))) for hit in found]

    call = cluster.fuser.call(index)
    body = fields.hybrid_body(text, vector, size) | {"_source": {"excludes": [fields.vector]}}
    prepared = cluster.run(prepare(call, body))
    depth = max(size, BUILT_IN["combsum"].depth)
    plans = [*(prepared.leg_alone(leg, depth) for leg in prepared.search.legs), served(call, body, profile)]
    return Rankings(*map(hits, cluster.run(together(plans, len(plans)))))
