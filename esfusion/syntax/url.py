"""Moves a search's URL parameters into its body, as the engines do."""

from collections.abc import Mapping

from esfusion.errors import EsfusionError
from esfusion.syntax.tree import as_int, as_list
from esfusion.wire import Json

_FLAGS = ("explain", "version", "seq_no_primary_term", "track_scores")
_QUERY_STRING = {
    "df": "default_field",
    **{key: key for key in ("analyzer", "analyze_wildcard", "default_operator", "lenient")},
}


def flag(value: object, name: str) -> bool:
    if value is True or value in ("", "true"):
        return True
    if value is False or value is None or value == "false":
        return False
    raise EsfusionError(f"Failed to parse value [{value}] of [{name}] as only [true] or [false] are allowed.")


def merge_url(given: Json, url: Mapping[str, str]) -> tuple[Json, dict[str, str]]:
    """Returns the body with the URL's part in it, and the parameters that are left."""
    body, params = {key: value for key, value in given.items() if value is not None}, dict(url)
    for key in ("from", "size", "terminate_after", "timeout", "track_total_hits", *_FLAGS):
        if key in params:
            body[key] = params.pop(key)
    for key in ("stats", "stored_fields"):
        if key in params:
            body[key] = params.pop(key).split(",")
    if "docvalue_fields" in params:
        body["docvalue_fields"] = [*as_list(body.get("docvalue_fields")), *params.pop("docvalue_fields").split(",")]
    if "sort" in params:
        keys = (key.rpartition(":") for key in params.pop("sort").split(","))
        body["sort"] = [*as_list(body.get("sort")), *({name: end} if name else end for name, _, end in keys)]
    if "q" in params:
        options = {name: params.pop(key) for key, name in _QUERY_STRING.items() if key in params}
        body["query"] = {"query_string": {"query": params.pop("q"), **options}}
    if "suggest_field" in params:
        name = params.pop("suggest_field")
        term = {"field": name, "size": params.pop("suggest_size", 5)}
        term["suggest_mode"] = params.pop("suggest_mode", "missing")
        body["suggest"] = {name: {"text": params.pop("suggest_text", url.get("q")), "term": term}}
    for key in ("typed_keys", "error_trace"):  # given any other value, an engine hangs up or never answers
        flag(params.get(key), key)
    _merge_source(body, params)
    _settle_types(body)
    return body, params


def _merge_source(body: Json, params: dict[str, str]) -> None:
    source = params.pop("_source", None) or None
    lists: Json = {}
    if source not in (None, "true", "false"):
        lists["includes"] = str(source).split(",")
    for key in ("includes", "excludes"):
        if f"_source_{key}" in params:
            lists[key] = params.pop(f"_source_{key}").split(",")
    if "_source_exclude_vectors" in params:
        lists["exclude_vectors"] = flag(params.pop("_source_exclude_vectors"), "_source_exclude_vectors")
    if source == "false":
        body["_source"] = False
    elif lists:
        body["_source"] = lists
    elif source == "true":
        body["_source"] = True


def _settle_types(body: Json) -> None:
    """Gives the keys that esfusion reads one spelling each."""
    for key in ("from", "size"):
        if key in body:
            body[key] = as_int(body[key], key)
            if body[key] < 0:
                raise EsfusionError(f"[{key}] parameter cannot be negative, found [{body[key]}]")
    for key in (*_FLAGS, "profile"):
        if key in body:
            body[key] = flag(body[key], key)
    if (track := body.get("track_total_hits")) is not None:
        is_flag = isinstance(track, bool) or track in ("", "true", "false")
        track = flag(track, "track_total_hits") if is_flag else as_int(track, "track_total_hits")
        body["track_total_hits"] = False if track == -1 else track
    if "aggregations" in body and "aggs" not in body:
        body["aggs"] = body.pop("aggregations")
    for key in ("sort", "aggs", "rescore", "knn"):
        if body.get(key) in ([], {}):
            del body[key]
