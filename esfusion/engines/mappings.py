"""The few things that a search must read from an index's mapping."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from esfusion.errors import Unsupported
from esfusion.syntax.tree import as_list
from esfusion.wire import Json, Plan, Reply, Request, ask, dumps, for_url, path_to

INDEX_OPTIONS = ("ignore_unavailable", "allow_no_indices", "expand_wildcards")


def read(target: str, endpoint: str, params: Mapping[str, str], **more: str) -> Request:
    """Returns a request about the indices that a search with these parameters covers."""
    options = {key: params[key] for key in INDEX_OPTIONS if key in params}
    return Request("GET", path_to(target, endpoint), options | {key: for_url(text) for key, text in more.items()})


def _fields(mapping: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, spec in (mapping.get("properties", {}) | mapping.get("fields", {})).items():
        yield prefix + name, spec
        yield from _fields(spec, f"{prefix}{name}.")


def _mapped(
    target: str, params: Mapping[str, str], feature: str, local: Mapping[str, str]
) -> Plan[list[tuple[str, Json]]]:
    reply = yield from ask(read(target, "_mapping", params, **local), 403)
    if not reply.ok:
        raise Unsupported(feature, "it needs the index's mapping, which this caller may not read")
    return [field for index in reply.body.values() for field in _fields(index["mappings"])]


def parents_of(field: str) -> list[str]:
    """Returns the objects that hold a field, outermost first."""
    return [field[:end] for end, letter in enumerate(field) if letter == "."]


def nested_path(target: str, params: Mapping[str, str], field: str) -> Plan[str | None]:
    """Returns the innermost `nested` object that holds a field. The right to search is enough to ask."""
    reply = yield from ask(read(target, "_field_caps", params, fields=field))
    return next((name for name in parents_of(field)[::-1] if "nested" in reply.body["fields"].get(name, {})), None)


def indices_lacking(target: str, params: Mapping[str, str], field: str) -> Plan[tuple[list[str], list[str]]]:
    """Returns the indices in which this is no vector field, and all of them. The right to search is enough to ask."""
    reply = yield from ask(read(target, "_field_caps", params, fields=field, include_unmapped="true"))
    indices, kinds = sorted(reply.body["indices"]), reply.body["fields"].get(field, {})
    having = {
        name for kind in ("dense_vector", "knn_vector") if kind in kinds for name in kinds[kind].get("indices", indices)
    }
    return [name for name in indices if name not in having], indices


def space_type(target: str, params: Mapping[str, str], field: str, local: Mapping[str, str]) -> Plan[str]:
    """Returns the space type, or measure of distance, of an OpenSearch vector field."""
    mapped = yield from _mapped(target, params, "knn.similarity", local)
    spaces = {
        spec.get("space_type") or spec.get("method", {}).get("space_type") or ("" if "model_id" in spec else "l2")
        for name, spec in mapped
        if name == field
    }
    if len(spaces) > 1:
        raise Unsupported("knn.similarity", f"the indices give [{field}] different space types")
    return str(spaces.pop()) if spaces else "l2"


def semantic_text_fields(target: str, params: Mapping[str, str]) -> Plan[list[str]]:
    mapped = yield from _mapped(target, params, "query with fields", {})
    return list(dict.fromkeys(name for name, spec in mapped if spec.get("type") == "semantic_text"))


def default_fields(target: str, params: Mapping[str, str], local: Mapping[str, str]) -> Plan[list[str]]:
    """Returns the fields that a query searches if it names none."""
    defaults = yield from index_settings(target, params, "index.query.default_field", local)
    return as_list(defaults[0]) if isinstance(defaults, list) and defaults else ["*"]


def dense_text_fields(target: str, params: Mapping[str, str], names: Collection[str]) -> Plan[frozenset[str]]:
    """Returns those of these fields that are Elasticsearch's `semantic_text` with a dense model."""
    (reply,) = yield [read(target, "_mapping", params, master_timeout="200ms")]  # a search needs no master
    if reply.ok:
        return frozenset(
            name
            for index in reply.body.values()
            for name, spec in _fields(index["mappings"])
            if name in names and spec.get("type") == "semantic_text"
            if spec.get("model_settings", {}).get("task_type") != "sparse_embedding"
        )
    if reply.status != 403:  # the search itself will say what is wrong
        return frozenset()
    # To a caller who may only search, such a field passes for text until it refuses a `term` query.
    search = replace(read(target, "_search", params), method="POST")
    replies = yield [replace(search, body=dumps({"size": 0, "query": {"term": {name: ""}}})) for name in names]
    return frozenset(name for name, each in zip(names, replies, strict=True) if "semantic_text" in str(each.body))


def index_settings(
    target: str, params: Mapping[str, str], name: str, local: Mapping[str, str]
) -> Plan[list[Any] | Reply]:
    """Returns a setting's value in each index that has one, or the refusal if the caller may not read it."""
    request = read(target, f"_settings/{name}", params, flat_settings="true", **local)
    reply = yield from ask(request, 403, 404)
    if reply.status == 403:
        return reply
    indices = reply.body.values() if reply.ok else ()
    return [index["settings"][name] for index in indices if name in index["settings"]]


def index_names(target: str, params: Mapping[str, str]) -> Plan[list[str]]:
    """Returns the indices behind a target. The right to search is enough to ask."""
    reply = yield from ask(read(target, "_field_caps", params, fields="_index"))
    return sorted(reply.body["indices"])


def indices_in_pit(pit: Any) -> Plan[list[str]]:
    """Returns the indices of a point in time that hold any document."""
    aggs = {"indices": {"terms": {"field": "_index", "size": 1000}}}
    reply = yield from ask(
        Request("POST", "/_search", body=dumps({"size": 0, "pit": pit, "aggs": aggs, "terminate_after": 1}))
    )
    return sorted(bucket["key"] for bucket in reply.body["aggregations"]["indices"]["buckets"])
