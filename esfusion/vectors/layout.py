"""Reads from an index's definition where its text and its filter fields are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from esfusion.config import Config
from esfusion.config.settings import IndexRule, TextRule
from esfusion.engines.dialect import Engine
from esfusion.engines.mappings import fields_of
from esfusion.errors import EsfusionError
from esfusion.request.view import read_view
from esfusion.responses import gap_in
from esfusion.vectors.filters import Column
from esfusion.vectors.index import MOST_HITS
from esfusion.vectors.recipe import SUFFIX, Recipe
from esfusion.wire import Json, Plan, Request, ask, dumps, path_to, target_of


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
