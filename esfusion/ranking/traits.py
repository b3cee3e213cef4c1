"""What ranking knows of a leg besides its hits: its name, its kind and its words."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from esfusion.engines.knn import query_vector, vector_fields
from esfusion.syntax.queries import clause, find, is_vector, joins
from esfusion.syntax.tree import Compound, Leg, Node, nodes
from esfusion.syntax.words import Words, words_of
from esfusion.wire import Json


class LegTraits(NamedTuple):
    kind: str  # "lexical", "knn", or a compound's kind
    id: str  # the kind and what it searches, such as "knn:embedding", which is the same wherever the leg stands
    words: Words | None
    is_sorted: bool
    vector: Sequence[float] | None = None  # a kNN leg's query vector, unless the cluster makes it


def names_in(root: Node) -> dict[Node, str]:
    """Returns what each node is called in `explain` and in errors: its `_name`, or else its kind, made unique."""
    names: dict[Node, str] = {}
    last_number: dict[str, int] = {}  # for each name that is taken
    for node in nodes(root):
        if isinstance(node, Compound):
            base = node.name or node.kind
        else:
            base = node.name or ("knn" if is_vector(node.query) else "lexical")
        name, number = base, last_number.get(base, 1)
        while name in last_number:
            number += 1
            name = f"{base}_{number}"
        names[node] = name
        last_number[name] = 1
        last_number[base] = number
    return names


def traits_of(children: Sequence[Node]) -> list[LegTraits]:
    traits, seen = [], Counter[str]()
    for child in children:
        words = None
        if not isinstance(child, Leg):
            kind, fields = child.kind, []
        elif is_vector(child.query):
            kind, fields = "knn", vector_fields(child.query)
        else:
            words = words_of(child.query)
            kind, fields = "lexical", words.fields if words else [_kind_and_field(child.query)]
        name = f"{kind}:{','.join(sorted(fields))}".rstrip(":")
        if kind == "knn" and isinstance(child, Leg) and (joins(child.query) or find(child.query, "script_score")):
            name = f"lexical:{clause(child.query)[0]}"  # which is what fitted files call such a leg
        seen[name] += 1
        is_sorted = isinstance(child, Leg) and "sort" in child.options
        vector = query_vector(child.query) if kind == "knn" and isinstance(child, Leg) else None
        traits.append(LegTraits(kind, name if seen[name] == 1 else f"{name}#{seen[name]}", words, is_sorted, vector))
    return traits


def _kind_and_field(query: Json) -> str:
    """Names a leg without words by its field too, so that two such legs keep their weights when reordered."""
    kind, spec = clause(query)
    if kind in ("term", "terms", "neural_sparse", "text_expansion", "weighted_tokens"):
        return ":".join([kind, *(key for key in spec if key not in ("boost", "_name"))])
    return f"{kind}:{spec.get('field')}" if kind == "sparse_vector" else kind


def text_of(legs: Sequence[LegTraits]) -> str:
    return next((leg.words.text for leg in legs if leg.words), "")
