"""The settings and mappings of the index that a corpus is loaded into."""

import copy

from esfusion.corpus.documents import VECTOR_FIELD, Corpus
from esfusion.engines.dialect import Engine
from esfusion.engines.mappings import TEXT_TYPES
from esfusion.errors import EsfusionError
from esfusion.wire import Json, dumps

SHARDS = "index.number_of_shards"
WRITE_BLOCK = "index.blocks.write"
# One replica where there is a node for it, so a single node stays green.
REPLICAS = {"index.auto_expand_replicas": "0-1"}
# A longer string is still stored. It only cannot be filtered on.
KEYWORD = {"type": "keyword", "ignore_above": 1024}
# Other strings are for filters. As text they would join the lexical leg; as dates they could fail.
_STRINGS = {"strings": {"match_mapping_type": "string", "mapping": KEYWORD}}
_NUMBERS = ({"type": "long"}, {"type": "float"}, {"type": "double"})
_DERIVED = ({"type": "text", "analyzer": "english"}, {"type": "text", "analyzer": "standard"}, {"type": "boolean"})
_WHOLE_TYPES = ("long", "integer", "short", "byte", "unsigned_long")
# What the engine records about one index, and refuses in the definition of another.
_RECORDED = (
    *("uuid", "creation_date", "provided_name", "version.", "history.uuid", "verified_", "resize.", "shrink."),
    *("routing.allocation.initial_recovery.", "remote_store.", "blocks."),
)


def define(
    corpus: Corpus, old: Json | None, *, analyzer: str, dimensions: int | None, shards: int | None, engine: Engine
) -> Json:
    """Returns the body that creates the index. It keeps what was set on the `old` index, which it will replace."""
    settings = _settings(old, shards)
    mappings: Json = {"date_detection": False, "properties": {}} | (_kept_mappings(old, corpus) if old else {})
    templates = mappings.setdefault("dynamic_templates", [])
    if not any("strings" in template for template in templates):
        templates.append(_STRINGS)

    columns = corpus.columns
    if columns.id and columns.id != "_id":
        _add_field(mappings, columns.id, KEYWORD)
    for name in columns.text:
        _add_field(mappings, name, {"type": "text", "analyzer": analyzer})
    if columns.title:
        title = _add_field(mappings, columns.title, KEYWORD)
        # BM25 then scores title and text as one field, while _source stays as it was given.
        if title.get("type") not in TEXT_TYPES:
            title.setdefault("copy_to", columns.text[0])
    for name in corpus.fractional:
        # Left to the engine, a price of 10 in the first record would make the field an integer.
        field = _add_field(mappings, name, {"type": "double"})
        if field.get("type") in _WHOLE_TYPES:
            field["type"] = "double"
    if dimensions:
        kept = mappings["properties"].get(VECTOR_FIELD, {})
        if kept.get("dims", kept.get("dimension")) != dimensions:
            mappings["properties"][VECTOR_FIELD] = engine.vector_mapping(dimensions)
        settings |= engine.vector_settings
    return {"settings": settings, "mappings": mappings}


def analyzer_of(definition: Json, path: str) -> str:
    """Returns the name of the analyzer that a definition gives one of its fields."""
    return str(_add_field(definition["mappings"], path, {}).get("analyzer", "default"))


def chosen_settings(description: Json) -> Json:
    """Returns an index's settings, less its blocks and what the engine records about it."""
    recorded = tuple(f"index.{name}" for name in _RECORDED)
    return {name: value for name, value in description["settings"].items() if not name.startswith(recorded)}


def _settings(old: Json | None, shards: int | None) -> Json:
    if old is None:
        return REPLICAS | {SHARDS: shards or 1}
    settings = chosen_settings(old)
    if shards and shards != int(settings[SHARDS]):
        settings.pop("index.number_of_routing_shards", None)
        settings[SHARDS] = shards
    routed = [name for name, alias in old["aliases"].items() if alias.keys() & {"index_routing", "search_routing"}]
    if routed and int(settings[SHARDS]) > 1:
        problem = "is routed to some of the shards, and would miss the documents that are loaded into the others"
        raise EsfusionError(f"the alias {routed[0]} {problem}. Remove its routing, or pass --shards 1")
    return settings


def _kept_mappings(old: Json, corpus: Corpus) -> Json:
    """Copies the old mappings, less the fields that an earlier load derived from its own data."""
    mappings: Json = copy.deepcopy(old["mappings"])
    if "esfusion" in mappings.get("_meta", {}) and "dynamic" not in mappings:
        # With another type, a field would change what an alias's filter lets through, or how the index is sorted.
        uses = [old["settings"].get("index.sort.field"), *(alias.get("filter") for alias in old["aliases"].values())]
        _drop_derived(mappings, "", corpus, dumps(uses).decode())
    return mappings


def _drop_derived(parent: Json, prefix: str, corpus: Corpus, uses: str) -> None:
    for name, field in list(parent.get("properties", {}).items()):
        path = prefix + name
        if field.keys() == {"properties"}:
            _drop_derived(field, f"{path}.", corpus, uses)
            derived = not field["properties"]
        elif field in _NUMBERS:
            derived = corpus.has_words_at(path)
        else:
            derived = field in _DERIVED or {key: field[key] for key in field if key != "copy_to"} == KEYWORD
        if derived and f'"{path}"' not in uses:
            del parent["properties"][name]


def _add_field(mappings: Json, path: str, field: Json) -> Json:
    """Maps a dotted path unless it is mapped already, and returns its mapping."""
    *objects, name = path.split(".")
    parent = mappings
    for each in objects:
        parent = parent.setdefault("properties", {}).setdefault(each, {})
        if parent.get("type", "object") not in ("object", "nested"):  # such as flattened, which takes any key
            return {}
    mapped: Json = parent.setdefault("properties", {}).setdefault(name, dict(field))
    return mapped
