"""Where an index has its text and its `filter_fields`, and how filters read the copies of those in the vector index.

The application's index still applies every filter. Those on the copies only narrow the kNN search, so they may let too
much through, but never too little.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from esfusion.config import Config
from esfusion.config.settings import IndexRule, TextRule
from esfusion.engines.dialect import Engine
from esfusion.engines.mappings import fields_of
from esfusion.engines.source import values_at
from esfusion.errors import EsfusionError
from esfusion.request.queries import all_of, any_of, as_list, clause, field_of
from esfusion.request.view import read_view
from esfusion.responses import gap_in
from esfusion.vectors.index import MOST_HITS, digest
from esfusion.vectors.recipe import SUFFIX, Recipe
from esfusion.wire import Json, Plan, Request, ask, dumps, path_to, target_of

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


def path_in(index: str, endpoint: str) -> str:
    return path_to(target_of(index), endpoint).rstrip("/")


def describe(engine: Engine, name: str) -> Plan[dict[str, Json]]:
    """Returns the definition of each open index behind a name."""
    params = {"flat_settings": "true", "ignore_unavailable": "true", **engine.local_reads}
    reply = yield from ask(Request("GET", path_in(name, ""), params), 404)
    found: dict[str, Json] = reply.body if reply.ok else {}
    return {index: each for index, each in found.items() if "index.verified_before_close" not in each["settings"]}


@dataclass(frozen=True)
class Layout:
    """One of the application's indices under one rule."""

    engine: Engine
    index: str
    definition: Json
    recipes: tuple[Recipe, ...]
    columns: Mapping[str, Column]  # by filter field
    old_fields: Sequence[str]  # that may hold the rule's vectors and their fingerprints, as `load` writes them
    filters: Sequence[Json] = ()  # of the aliases by which the rule reaches it

    @classmethod
    def of(cls, engine: Engine, index: str, definition: Json, rule: TextRule) -> "Layout":
        walked = list(fields_of(definition["mappings"]))
        fields = {each.path: each.spec for each in walked}
        origins = {each.path: each.spec.get("path", each.origin) for each in walked}  # an alias has a `path`

        def paths_of(name: str) -> list[str]:
            origin = origins.get(name, name)
            origin = origins.get(origin, origin)
            return [path for path in sorted(fields) if origin in fields[path].get("copy_to", ())] + [origin]

        texts = tuple(dict.fromkeys(path for name in rule.embedded for path in paths_of(name)))
        recipes = tuple(Recipe(each, texts) for each in (rule, *rule.others))
        mapped = {name: fields[fields[name].get("path", name)] for name in rule.filter_fields if name in fields}
        columns = {name: Column.of(name, spec, paths_of(name)) for name, spec in mapped.items()}
        stored = read_view({"_source": definition["mappings"].get("_source", {})}, {})
        for name in (name for name, column in columns.items() if not any(map(stored.shows_field, column.paths))):
            raise EsfusionError(f"{name}, in `filter_fields`, is left out of `_source`, so it cannot be copied")
        stamped = (each.rule for each in recipes if each.fingerprint_field in fields)
        old = [name for each in stamped for name in (each.stored_field, each.vector_field, each.stored_field + SUFFIX)]
        return cls(engine, index, definition, recipes, columns, old)

    @property
    def paths(self) -> list[str]:
        """All that an entry is made from."""
        return [*self.recipes[0].paths, *(path for column in self.columns.values() for path in column.paths)]

    @property
    def window(self) -> int:
        """The most documents that one search may ask for."""
        return min(MOST_HITS, int(self.definition["settings"].get("index.max_result_window", MOST_HITS)))

    def source_filter(self) -> Json:
        """Returns the `_source` option for those. Filtering also has the cluster rewrite odd bytes as valid JSON."""
        whole: Any = self.engine.whole_source(self.definition["settings"])
        return {"includes": [*self.paths, *self.old_fields]} | (whole if isinstance(whole, dict) else {})


def layouts_of(engine: Engine, config: Config, name: str, rule: IndexRule, indices: str) -> Plan[dict[str, Layout]]:
    """Returns those of the indices that a name leads to under its rule."""
    assert rule.text
    found = {}
    for index, definition in (yield from describe(engine, indices)).items():
        aliases = {each: alias for each, alias in definition["aliases"].items() if fnmatchcase(each, name)}
        by_itself = [each for each in (index, definition.get("data_stream", index)) if fnmatchcase(each, name)]
        reached_by = [each for each in (*by_itself, *aliases) if config.rule_for([each]) is rule]
        is_system = index.startswith(".") and "data_stream" not in definition and reached_by == [index] != [name]
        if reached_by and not is_system:
            filters = [aliases.get(each, {}).get("filter") for each in reached_by]
            any_filter = [{"bool": {"should": filters}}] if all(filters) else []
            found[index] = replace(Layout.of(engine, index, definition, rule.text), filters=any_filter)
    return found


def read_documents(engine: Engine, name: str, body: Json, **params: str) -> Plan[Json]:
    """Searches the application's index as it is stored, and returns the `hits`. Raises unless all shards answer."""
    params["request_cache"] = "false"
    if engine.has_search_pipelines:  # the index's default one could change what a hit shows
        params["search_pipeline"] = "_none"
    response = (yield from ask(Request("POST", path_in(name, "_search"), params, dumps(body), "opened"))).body
    if gap := gap_in(response, name):
        raise EsfusionError(gap, status=503)
    hits: Json = response["hits"]
    return hits
