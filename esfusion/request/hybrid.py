"""OpenSearch's syntax: the `hybrid` query."""

from typing import Any

from esfusion.errors import Unsupported
from esfusion.request.boosts import Boosts, is_hybrid, split
from esfusion.request.queries import as_int, as_list, as_number, as_object, clause, malformed
from esfusion.request.retrievers import Newer
from esfusion.request.search import Compound, Leg
from esfusion.wire import Json

_KEYS = ("queries", "pagination_depth", "filter", "boost", "_name")


class _HybridQuery:
    """Has `split` take a `hybrid` query for the text."""

    def is_in(self, query: Any) -> bool:
        return is_hybrid(query)

    def is_repeated_by(self, query: Any) -> bool:
        return False

    def is_repeated_by_filter(self, query: Any, beside_required_text: bool) -> bool:
        if is_hybrid(query):
            raise Unsupported("hybrid", "it cannot be a filter")
        return False


def read_hybrid(query: Any, newer: Newer) -> tuple[Compound, Boosts | None]:
    """Returns the `hybrid` query with the filters around it in each leg, and the boosts around it."""
    parts = split(query, _HybridQuery()) if is_hybrid(query) else None
    if not parts or "hybrid" not in parts.core:
        raise Unsupported("hybrid", "there can be only one, and the request must rank by it")
    return _read(parts.core, newer, tuple(parts.restrictions)), parts.boosts


def _read(query: Json, newer: Newer, filters: tuple[Any, ...]) -> Compound:
    kind, spec = clause(query)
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
    legs = tuple(Leg(as_object(each, "queries"), filters=filters) for each in as_list(spec["queries"]))
    window = None if depth is None else as_int(depth, "pagination_depth")
    return Compound("hybrid", legs, window=window, name=str(spec["_name"]) if "_name" in spec else None)
