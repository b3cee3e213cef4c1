"""Elasticsearch's `pinned` query, written in clauses that both engines have on any licence."""

from typing import Any

from esfusion.errors import EsfusionError
from esfusion.request.queries import all_of, as_list, as_object, malformed, rewrite
from esfusion.wire import Json

_MOST_PINS = 100
BEST_ORGANIC = 2.0**127  # Elasticsearch caps other scores here, and the pins stand just above
_STEP = 2.0**104  # from one float32 to the next, at that height


def pinned_query(spec: Json, organic: Json) -> Json:
    """Returns a query that gives the documents in `ids` or `docs` Elasticsearch's scores, above all organic hits."""
    if "ids" in spec and "docs" in spec:
        raise EsfusionError("[pinned] must specify either [ids] or [docs], and not both")
    if "ids" not in spec and "docs" not in spec:
        raise EsfusionError("[pinned] must specify [ids] or [docs]")
    pins = [{"_id": name} for name in as_list(spec.get("ids"))] + as_list(spec.get("docs"))
    if len(pins) > _MOST_PINS:
        raise EsfusionError(f"[pinned] Max of {_MOST_PINS} pins exceeded: {len(pins)} provided.")
    queries = [
        {"constant_score": {"filter": _document(pin), "boost": BEST_ORGANIC + _STEP * (1 + len(pins) - place)}}
        for place, pin in enumerate(pins)
    ]
    named = {key: spec[key] for key in ("boost", "_name") if key in spec}
    return {"dis_max": {"queries": [*queries, organic], **named}}


def without_pinned(query: Json) -> Json:
    """Returns the query with each `pinned` clause written out."""

    def write_out(kind: str, spec: Json) -> Json | None:
        return pinned_query(spec, as_object(spec.get("organic"), "organic")) if kind == "pinned" else None

    return rewrite(query, write_out)


def _document(pin: Any) -> Json:
    if not isinstance(pin, dict) or not isinstance(pin.get("_id"), str | int):
        raise malformed("[pinned] needs an [_id] for each document")
    by_id = {"ids": {"values": [str(pin["_id"])]}}
    return all_of(by_id, {"term": {"_index": pin["_index"]}}) if "_index" in pin else by_id
