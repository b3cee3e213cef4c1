"""Tells a click on a facet from a request's other filters: it is on a field that the request also aggregates on."""

from typing import Any

from esfusion.request.boosts import WRAPPERS
from esfusion.request.queries import as_list, clause, fields_in, members_in
from esfusion.request.text import FreeText

_AROUND_ONE = WRAPPERS | {"constant_score": "filter"}
# What stands in a click's place, since `should` clauses count for more in a `bool` that has no others.
_NEUTRAL = {"must": "match_all", "filter": "match_all", "must_not": "match_none"}


def without_clicks(query: Any, aggs: Any, text: FreeText) -> Any:
    """Returns a query as it was before any facet was clicked."""
    named = {value for key, value in members_in(aggs) if key == "field" and isinstance(value, str)}
    faceted = named | fields_in([aggs]) - {"field"}

    def is_click(each: Any) -> bool:
        return bool(fields := fields_in([each])) and fields <= faceted and not text.is_in(each)

    def unclicked(each: Any) -> Any:
        kind, spec = clause(each)
        if (place := _AROUND_ONE.get(kind)) in spec:
            return {kind: spec | {place: unclicked(spec[str(place)])}}
        if kind != "bool":
            return each
        changed: dict[str, Any] = {}
        for place in _NEUTRAL.keys() & spec.keys():
            given = as_list(spec[place])
            inner = given if place == "must_not" else map(unclicked, given)
            neutral: Any = {_NEUTRAL[place]: {}}
            kept = [neutral if is_click(old) else new for old, new in zip(given, inner, strict=True)]
            changed |= {place: kept} if kept != given else {}
        if len(should := as_list(spec.get("should"))) == 1 and (only := unclicked(should[0])) != should[0]:
            changed["should"] = [only] if text.is_in(only) else should
        return {kind: spec | changed}

    return unclicked(query)
