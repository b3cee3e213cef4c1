"""Reads from an index's definition where its text and vectors are, and whether its documents can be rewritten."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from esfusion.config.settings import TextRule
from esfusion.engines.dialect import Engine
from esfusion.engines.mappings import parents_of
from esfusion.errors import EsfusionError
from esfusion.vectors.making import PLAIN_TEXT, dimensions_of
from esfusion.vectors.recipe import SUFFIX, Recipe
from esfusion.wire import Embed, Json, Plan, Request, ask, dumps, path_to, target_of

# In the `meta` of a fingerprint's mapping, which a caller who may only search can read. Its value says whether the
# vectors are esfusion's alone, or shared with an application that had written some and so expects to see them.
MARK, OWN, SHARED = "esfusion", "own", "shared"
_VECTOR_TYPES = ("dense_vector", "knn_vector")
_SECONDS = {"nanos": 1e-9, "micros": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LEAST_TOMBSTONE_SECONDS = 10


class NeedsKnn(EsfusionError):
    """An OpenSearch index cannot hold vectors, since it was made without `index.knn`."""


def path_in(index: str, endpoint: str) -> str:
    return path_to(target_of(index), endpoint).rstrip("/")


def describe(engine: Engine | None, name: str) -> Plan[dict[str, Json]]:
    """Returns the definition of each open index behind a name."""
    params = {"flat_settings": "true", "ignore_unavailable": "true", **(engine.local_reads if engine else {})}
    reply = yield from ask(Request("GET", path_in(name, ""), params), 404)
    return dict(reply.body) if reply.ok else {}


def _walk(mapping: Json, prefix: str = "", origin: str = "") -> Iterator[tuple[str, Json, str]]:
    """Yields each field's path, its mapping, and the path of its value in `_source`, which a sub-field shares."""
    for name, spec in mapping.get("properties", {}).items():
        yield prefix + name, spec, prefix + name
        yield from _walk(spec, f"{prefix}{name}.", prefix + name)
    for name, spec in mapping.get("fields", {}).items():
        yield prefix + name, spec, origin


@dataclass(frozen=True)
class Layout:
    """One index under one rule."""

    engine: Engine
    index: str
    definition: Json
    fields: dict[str, Json]
    recipes: tuple[Recipe, ...]

    @classmethod
    def of(cls, engine: Engine, index: str, definition: Json, rule: TextRule) -> "Layout":
        walked = list(_walk(definition["mappings"]))
        fields = {path: spec for path, spec, _ in walked}
        origins = {path: spec.get("path", origin) for path, spec, origin in walked}  # an alias has a `path`
        texts: list[str] = []
        for name in rule.fields:
            origin = origins.get(name, name)
            origin = origins.get(origin, origin)
            texts += [path for path in sorted(fields) if origin in fields[path].get("copy_to", ())] + [origin]
        recipes = []
        for each in (rule, *rule.others):
            vector = fields.get(each.vector_field, {})
            recipes.append(Recipe(each, tuple(dict.fromkeys(texts)), vector.get("dims", vector.get("dimension"))))
        return cls(engine, index, definition, fields, tuple(recipes))

    def _setting(self, name: str, default: str = "") -> str:
        return str(self.definition["settings"].get(f"index.{name}") or default)

    @property
    def whole_source(self) -> Any:
        """The `_source` option that reads a document with its vectors."""
        return self.engine.whole_source(self.definition["settings"])

    @property
    def refuses_writes(self) -> bool:
        return any(self._setting(f"blocks.{kind}") == "true" for kind in ("write", "read_only"))

    @property
    def has_fields(self) -> bool:
        return all(map(self.keeps, self.recipes))

    def keeps(self, recipe: Recipe) -> bool:
        """Tells whether the mapping has a recipe's vector and its fingerprint."""
        return recipe.rule.vector_field in self.fields and self._is_marked(recipe.fingerprint_field)

    def _is_marked(self, path: str) -> bool:
        return MARK in self.fields.get(path, {}).get("meta", {})

    @cached_property
    def unruled_fields(self) -> list[tuple[str, str]]:
        """The fields of vectors and of their fingerprints that esfusion keeps here under some other config."""
        ruled = [recipe.fingerprint_field for recipe in self.recipes]
        return [
            (path.removesuffix(SUFFIX), path) for path in self.fields if self._is_marked(path) and path not in ruled
        ]

    @cached_property
    def has_pipeline(self) -> bool:
        return any(self._setting(f"{kind}_pipeline", "_none") != "_none" for kind in ("default", "final"))

    @property
    def is_in_data_stream(self) -> bool:
        return "data_stream" in self.definition

    @property
    def keeps_versions(self) -> bool:
        """Whether a rewrite can be conditional on the version, which it then keeps, or only on the sequence number.

        A data stream takes only the latter. And a version tells of a delete only while the index remembers that.
        """
        found = re.fullmatch(r"([\d.]+)\s*([a-z]+)", self._setting("gc_deletes", "60s").lower())
        seconds = float(found[1]) * _SECONDS.get(found[2], 0) if found else 0
        return not self.is_in_data_stream and seconds >= _LEAST_TOMBSTONE_SECONDS

    @property
    def why_not_rewritable(self) -> str | None:
        """Why writing back a document's `_source` would not give the same document."""
        source = self.definition["mappings"].get("_source", {})
        if source.get("enabled") is False or source.get("includes") or source.get("excludes"):
            return "its mapping leaves fields out of `_source`, and writing a document back would wipe them"
        is_rebuilt = self._setting("mapping.source.mode", source.get("mode", "stored")).lower() != "stored"
        is_derived = self._setting("derived_source.enabled") == "true"
        if is_rebuilt or is_derived or self._setting("mode") in ("time_series", "logsdb"):
            return "it does not store `_source` as it was written, so writing a document back could change it"
        if (final := self._setting("final_pipeline", "_none")) != "_none":
            return f"its final_pipeline [{final}] would run again on each document, and may change it"
        return None

    def check_fields(self) -> None:
        """Raises an error if the mapping cannot take the rule's fields."""
        for recipe in self.recipes:
            if problem := self._problem_with(recipe):
                raise EsfusionError(f"{self.index}: {problem}. Give the rule another `vector_field`")
        needs_vectors = any(recipe.rule.vector_field not in self.fields for recipe in self.recipes)
        if needs_vectors and not self.engine.vector_settings.items() <= self.definition["settings"].items():
            raise NeedsKnn(f"{self.index} was made without `index.knn`, so OpenSearch cannot search vectors in it")

    def _problem_with(self, recipe: Recipe) -> str | None:
        def kind(path: str) -> str | None:
            return self.fields[path].get("type", "object") if path in self.fields else None

        expected = dict.fromkeys(parents_of(recipe.field), ("object",))
        expected |= {recipe.field: ("nested",)} if recipe.rule.passages else {}
        wanted = {**expected, recipe.rule.vector_field: _VECTOR_TYPES, recipe.fingerprint_field: ("keyword",)}
        for path, kinds in wanted.items():
            if kind(path) not in (None, *kinds):
                return f"the field {path} is of type {kind(path)}, and must be {' or '.join(kinds)}"
        vector = self.fields.get(recipe.rule.vector_field, {})
        if (element := vector.get("element_type", vector.get("data_type", "float"))) not in ("float", "bfloat16"):
            return f"the field {recipe.rule.vector_field} holds {element} vectors, and an embedder makes floats"
        if recipe.rule.passages and recipe.field in self.fields and not self._is_marked(recipe.fingerprint_field):
            return f"the field {recipe.field} holds objects that esfusion did not write"
        return None


def with_fields(layout: Layout, *, shared: bool = False) -> Plan[Layout]:
    """Adds what the mapping lacks of the rule's fields, and returns the layout with them."""
    layout.check_fields()
    if layout.has_fields:
        return layout
    added: Json = {}
    for recipe in layout.recipes:
        if recipe.rule.vector_field not in layout.fields:
            (vector,) = (yield from ask(Embed(recipe.rule.embedder, [PLAIN_TEXT], "document"))).body
            added[recipe.field] = _vector_mapping(layout.engine, recipe, dimensions_of(vector))
        if MARK not in layout.fields.get(recipe.fingerprint_field, {}).get("meta", {}):
            is_shared = shared or (yield from _has_vectors_of_its_own(layout, recipe))
            mapped = layout.fields.get(recipe.fingerprint_field, {"type": "keyword"})
            added[recipe.fingerprint_field] = mapped | {"meta": {MARK: SHARED if is_shared else OWN}}
    yield from ask(Request("PUT", path_in(layout.index, "_mapping"), body=dumps({"properties": added})))
    # OpenSearch 3 loses a vector from `_source` if it joins a segment that was begun before its field was mapped.
    yield from ask(Request("POST", path_in(layout.index, "_refresh")), 403)
    # Not from the node's own copy of the definition, which may be behind.
    reply = yield from ask(Request("GET", path_in(layout.index, ""), {"flat_settings": "true"}))
    return Layout.of(layout.engine, layout.index, reply.body[layout.index], layout.recipes[0].rule)


def _vector_mapping(engine: Engine, recipe: Recipe, dimensions: int) -> Json:
    vector = engine.vector_mapping(dimensions)
    # The rest of a passage is read from `_source` alone.
    return {"type": "nested", "dynamic": False, "properties": {"vector": vector}} if recipe.rule.passages else vector


def _has_vectors_of_its_own(layout: Layout, recipe: Recipe) -> Plan[bool]:
    if recipe.field not in layout.fields:
        return False
    query = {"filter": {"exists": {"field": recipe.field}}, "must_not": {"exists": {"field": recipe.fingerprint_field}}}
    body = dumps({"query": {"bool": query}})
    reply = yield from ask(Request("POST", path_in(layout.index, "_count"), {"terminate_after": "1"}, body))
    return bool(reply.body["count"])
