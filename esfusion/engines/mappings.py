"""The few things that a search must read from an index's mapping."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from esfusion.wire import Json, Plan, Reply, Request, ask, dumps, for_url, path_to

INDEX_OPTIONS = ("ignore_unavailable", "allow_no_indices", "expand_wildcards")
TEXT_TYPES = ("text", "match_only_text", "search_as_you_type")
VECTOR_TYPES = ("dense_vector", "knn_vector")


def read(target: str, endpoint: str, params: Mapping[str, str], **more: str) -> Request:
    """Returns a request about the indices that a search with these parameters covers."""
    options = {key: params[key] for key in INDEX_OPTIONS if key in params}
    return Request("GET", path_to(target, endpoint), options | {key: for_url(text) for key, text in more.items()})


class MappedField(NamedTuple):
    path: str
    spec: Json
    origin: str  # the path of its value in `_source`, which a sub-field shares
    is_nested: bool  # it is a `nested` field, or inside one


def fields_of(mapping: Json, parent: MappedField | None = None) -> Iterator[MappedField]:
    """Yields each object, field and sub-field of an index's mappings."""
    for name, spec in (mapping.get("properties", {}) | mapping.get("fields", {})).items():
        path = f"{parent.path}.{name}" if parent else name
        origin = parent.path if parent and "fields" in mapping else path
        field = MappedField(path, spec, origin, spec.get("type") == "nested" or bool(parent and parent.is_nested))
        yield field
        yield from fields_of(spec, field)


def mapped_fields(mappings: Json) -> list[tuple[str, Json]]:
    """Returns each field's name and definition, once for each index of a `_mapping` response."""
    return [(field.path, field.spec) for index in mappings.values() for field in fields_of(index["mappings"])]


def fields_covered_by(listed: Sequence[str], target: str, params: Mapping[str, str]) -> Plan[dict[str, list[str]]]:
    """Returns the text fields that are sub-fields or copies of the listed ones, each with its origins."""
    (reply,) = yield [read(target, "_mapping/field/*", params)]
    indices = reply.body.values() if reply.ok else ()
    fields = (field for index in indices for field in index["mappings"].items())
    mapped = [(name, spec) for name, each in fields for spec in each["mapping"].values()]
    fed = {name: [name] for name in listed}
    for name, spec in mapped:
        for copy in spec.get("copy_to", ()) if name in listed else ():
            fed.setdefault(copy, []).append(name)
    # A search of a whole value is a look-up.
    exact = {name for name, spec in mapped if spec.get("type") not in TEXT_TYPES or spec.get("analyzer") == "keyword"}
    origins = {name: fed.get(name) or fed.get(name.rpartition(".")[0]) for name, _ in mapped if name not in exact}
    return {name: found for name, found in origins.items() if found and name not in listed}


def parents_of(field: str) -> list[str]:
    """Returns the objects that hold a field, outermost first."""
    return [field[:end] for end, letter in enumerate(field) if letter == "."]


def indices_lacking(capabilities: Json, field: str) -> list[str]:
    """Returns the indices in which this is no vector field, from a `_field_caps` response with `include_unmapped`."""
    indices, kinds = sorted(capabilities["indices"]), capabilities["fields"].get(field, {})
    vectors = (kinds[kind] for kind in VECTOR_TYPES if kind in kinds)
    having = {name for each in vectors for name in each.get("indices", indices)}
    return [name for name in indices if name not in having]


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


def alias_filters(target: str) -> Plan[list[Json]]:
    """Returns the filter of a filtered alias, if the caller may read it."""
    (reply,) = yield [Request("GET", path_to(target, "_alias"))]
    indices = reply.body.values() if reply.ok else ()
    filters = [each["aliases"].get(unquote(target), {}).get("filter") for each in indices]
    return [{"bool": {"should": filters}}] if filters and all(filters) else []


def index_names(target: str, params: Mapping[str, str]) -> Plan[list[str]]:
    """Returns the indices behind a target. The right to search is enough to ask."""
    reply = yield from ask(read(target, "_field_caps", params, fields="_index"))
    return sorted(reply.body["indices"])


def indices_in_pit(pit: Any) -> Plan[list[str]]:
    """Returns the indices of a point in time that hold any document."""
    aggs = {"indices": {"terms": {"field": "_index", "size": 1000}}}
    body = dumps({"size": 0, "pit": pit, "aggs": aggs, "terminate_after": 1})
    reply = yield from ask(Request("POST", "/_search", body=body))
    return sorted(bucket["key"] for bucket in reply.body["aggregations"]["indices"]["buckets"])
