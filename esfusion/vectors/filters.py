"""A rule's `filter_fields`: their copies in the vector index, and a search's filters as they read on those.

The application's index still applies every filter. These only narrow the kNN search, so they may let too much through,
but never too little.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from esfusion.engines.source import values_at
from esfusion.errors import EsfusionError
from esfusion.request.queries import all_of, any_of, as_list, clause, field_of
from esfusion.vectors.index import digest
from esfusion.wire import Json, dumps

_EXACT = ("keyword", "constant_keyword", "boolean")
_PARSED = (
    *("long", "unsigned_long", "integer", "short", "byte", "double", "float", "half_float", "scaled_float"),
    *("date", "date_nanos", "ip"),
)
_DECIDE_WHAT_MATCHES = ("type", "format", "locale", "normalizer", "scaling_factor", "ignore_above")


class Column(NamedTuple):
    """The copy of one field. It is named after its mapping too, since indices may map a field in different ways."""

    name: str
    mapping: Json
    paths: Sequence[str]
    default: Any  # of a document that has no value

    @classmethod
    def of(cls, field: str, mapped: Json, paths: Sequence[str]) -> "Column":
        kind = mapped.get("type", "object")
        if kind not in (*_EXACT, *_PARSED):
            keyword = next((name for name, each in mapped.get("fields", {}).items() if each["type"] == "keyword"), None)
            advice = f"List {field}.{keyword} instead" if keyword else "List only keywords, numbers, dates and booleans"
            raise EsfusionError(f"{field}, in `filter_fields`, is of type {kind}. {advice}")
        if mapped.get("normalizer", "lowercase") != "lowercase":
            raise EsfusionError(f"{field}, in `filter_fields`, has a normalizer that only its own index knows")
        mapping = {key: mapped[key] for key in _DECIDE_WHAT_MATCHES if key in mapped}
        mapping |= {"ignore_malformed": True} if kind in _PARSED else {"type": kind.removeprefix("constant_")}
        name = f"filter_{digest(12, field, dumps(mapping).decode())}"
        return cls(name, mapping, paths, mapped.get("value", mapped.get("null_value")))

    def values_in(self, source: Json) -> list[Any]:
        values = [each for path in self.paths for value in values_at(source, path) for each in as_list(value)]
        return [each for each in values if isinstance(each, str | int | float)] or as_list(self.default)


def on_columns(query: Any, columns: Mapping[str, str]) -> Json | None:
    """Returns what a query requires of the copied fields, or None if nothing.

    A negation is left out. It seldom narrows much, and would tell of a field that is hidden from the caller.
    """
    kind, spec = clause(query)
    if kind == "constant_score":
        return on_columns(spec.get("filter"), columns)
    if kind == "bool":
        return _bool_on_columns(spec, columns)
    if kind == "exists" and (column := columns.get(str(spec.get("field")))):
        return {kind: {"field": column}}
    if (name := field_of(kind, spec)) not in columns:
        return None
    # The values of `terms` may be in another index, and an analyzer is the application's.
    needs_its_index = isinstance(spec[name], dict) and (kind == "terms" or "analyzer" in spec[name])
    return None if needs_its_index or "value_type" in spec else {kind: {columns[name]: spec[name]}}


def _bool_on_columns(spec: Json, columns: Mapping[str, str]) -> Json | None:
    required = [*as_list(spec.get("must")), *as_list(spec.get("filter"))]
    needed = [found for each in required if (found := on_columns(each, columns))]
    least = str(spec.get("minimum_should_match", 0 if required else 1))
    optional = [on_columns(each, columns) for each in as_list(spec.get("should"))]
    if optional and all(optional) and (least == "100%" or (least.isdecimal() and int(least) > 0)):
        needed.append(any_of(optional))
    return all_of(*needed) if needed else None
