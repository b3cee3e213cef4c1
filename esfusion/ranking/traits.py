"""What scoring knows of a leg, and what it can ask about the candidates."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from esfusion.engines.knn import vector_fields
from esfusion.syntax.queries import clause, is_vector
from esfusion.syntax.tree import Leg, Node
from esfusion.syntax.words import Words, words_of
from esfusion.wire import Json, Plan


class LegTraits(NamedTuple):
    kind: str  # "lexical", "knn", or a compound's kind
    id: str  # the kind and what it searches, such as "knn:embedding", which is the same wherever the leg stands
    words: Words | None
    is_sorted: bool


@dataclass(slots=True)
class Completed:
    scores: dict[Hashable, float] = field(default_factory=dict)
    unseen: set[Hashable] = field(default_factory=set)  # these lack the field that the leg searches


class Evidence(NamedTuple):
    completed: Mapping[int, Completed]
    vectors: Mapping[Hashable, bytes | None] | None  # None without a vector leg


class Asker(Protocol):
    """Legs go by their place. One that cannot be completed is left out of the answer."""

    notes: Json  # for `explain`

    def complete(self, wanted: Mapping[int, Collection[Hashable]]) -> Plan[Mapping[int, Completed]]: ...

    def look_at(self, head: Collection[Hashable], wanted: Mapping[int, Collection[Hashable]]) -> Plan[Evidence]:
        """Fetches these documents, and completes the legs on the way."""

    def source_of(self, key: Hashable) -> Json: ...

    def value_of(self, key: Hashable, name: str | None) -> Hashable: ...


def traits_of(children: Sequence[Node]) -> list[LegTraits]:
    traits, seen = [], Counter[str]()
    for child in children:
        words = None
        if not isinstance(child, Leg):
            kind, about = child.kind, []
        elif is_vector(child.query):
            kind, about = "knn", vector_fields(child.query)
        else:
            words = words_of(child.query)
            kind, about = "lexical", words.fields if words else [_kind_and_field(child.query)]
        name = f"{kind}:{','.join(sorted(about))}".rstrip(":")
        seen[name] += 1
        is_sorted = isinstance(child, Leg) and "sort" in child.options
        traits.append(LegTraits(kind, name if seen[name] == 1 else f"{name}#{seen[name]}", words, is_sorted))
    return traits


def _kind_and_field(query: Json) -> str:
    """Two sparse or term legs on different fields must not take each other's weights when they are reordered."""
    kind, spec = clause(query)
    if kind in ("term", "terms", "neural_sparse", "text_expansion", "weighted_tokens"):
        return ":".join([kind, *(key for key in spec if key not in ("boost", "_name"))])
    return f"{kind}:{spec.get('field')}" if kind == "sparse_vector" else kind


def text_of(legs: Sequence[LegTraits]) -> str:
    return next((leg.words.text for leg in legs if leg.words), "")
