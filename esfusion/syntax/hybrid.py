"""OpenSearch's syntax: the `hybrid` query."""

from typing import Any

from esfusion.errors import Unsupported
from esfusion.syntax.queries import clause
from esfusion.syntax.retrievers import Newer
from esfusion.syntax.tree import Compound, Leg, as_int, as_list, as_number, as_object, malformed

_KEYS = ("queries", "pagination_depth", "filter", "boost", "_name")


def _wrapped(query: Any) -> list[Any]:
    """The scoring clauses of a `bool` or `dis_max`."""
    kind, spec = clause(query)
    places = {"bool": ("must", "should"), "dis_max": ("queries",)}.get(kind, ())
    return [inner for place in places for inner in as_list(spec.get(place))]


def is_hybrid(query: Any) -> bool:
    return isinstance(query, dict) and ("hybrid" in query or any(map(is_hybrid, _wrapped(query))))


def read_hybrid(query: Any, newer: Newer, filters: tuple[Any, ...] = ()) -> Compound:
    kind, spec = clause(query)
    if "hybrid" not in query:
        inner = _wrapped(query)
        optional = spec.get("should") and spec.get("filter") and str(spec.get("minimum_should_match")) != "1"
        if len(inner) != 1 or optional:
            raise Unsupported("hybrid", "it must be the top query, or the only scoring clause of a `bool`")
        filters += tuple(as_list(spec.get("filter")))
        filters += ({"bool": {"must_not": spec["must_not"]}},) if spec.get("must_not") else ()
        return read_hybrid(inner[0], newer, filters)
    if not kind:
        raise malformed("[hybrid] query malformed, it must be an object and the only key of its query")
    for key in spec:
        if key not in _KEYS:
            raise malformed(f"Field is not supported by [hybrid] query: [{key}]; valid fields: {', '.join(_KEYS)}")
    if as_number(spec.get("boost", 1), "boost") != 1:
        raise malformed("[hybrid] query does not support [boost]")
    if not spec.get("queries"):
        raise malformed("[hybrid] requires 'queries' field with at least one clause")
    if spec.get("filter"):
        newer["hybrid.filter"] = (3, 0)
        filters += tuple(as_list(spec["filter"]))
    depth = spec.get("pagination_depth")
    return Compound(
        "hybrid",
        tuple(Leg(as_object(each, "queries"), filters=filters) for each in as_list(spec["queries"])),
        window=None if depth is None else as_int(depth, "pagination_depth"),
        name=str(spec["_name"]) if "_name" in spec else None,
    )
