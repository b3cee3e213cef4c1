"""Has the cluster leave esfusion's own fields out of the documents that a search shows, unless it names them."""

from collections.abc import Mapping, Sequence
from typing import Any

from esfusion.request.queries import as_list
from esfusion.wildcards import matches
from esfusion.wire import Json

_SHOW_DOCUMENTS = ("top_hits", "inner_hits")
_URL_FILTERS = ("_source", "_source_includes", "_source_excludes")


def hide(body: Json, params: Mapping[str, str], hidden: Sequence[str]) -> tuple[Json, Mapping[str, str]]:
    """Returns a search's body and URL parameters with the fields excluded from each `_source`."""
    with_hits = body.keys() & {"aggs", "aggregations", "collapse"}
    body = body | {key: _in_inner_hits(body[key], hidden) for key in with_hits}
    if not any(key in params for key in _URL_FILTERS):
        shows_source = "stored_fields" not in params or "_source" in body or "_source" in params["stored_fields"]
        return _in_hits(body, hidden) if shows_source else body, params
    # The URL's filter takes the place of the body's.
    source = params.get("_source", "true")
    if source == "false":
        return body, params
    includes = params.get("_source_includes", "" if source == "true" else source)
    excludes = [*filter(None, params.get("_source_excludes", "").split(",")), *_unnamed(includes.split(","), hidden)]
    return body, {**params, "_source_excludes": ",".join(excludes)} if excludes else params


def _in_inner_hits(value: Any, hidden: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_in_inner_hits(each, hidden) for each in value]
    if not isinstance(value, dict):
        return value
    value = {key: each if key == "meta" else _in_inner_hits(each, hidden) for key, each in value.items()}
    if isinstance(shown := value.get("inner_hits"), list):
        return value | {"inner_hits": [_in_hits(each, hidden) for each in shown]}
    # An aggregation may itself be named `top_hits`, and then holds its own kind.
    return value | {key: _in_hits(value[key], hidden) for key in _SHOW_DOCUMENTS if _is_options(value.get(key))}


def _is_options(value: Any) -> bool:
    objects = ("_source", "sort", "highlight", "script_fields", "collapse")
    return isinstance(value, dict) and all(key in objects for key, each in value.items() if isinstance(each, dict))


def _in_hits(options: Any, hidden: Sequence[str]) -> Any:
    """Returns the options of a list of hits with the fields excluded. Malformed ones are the cluster's to refuse."""
    if not isinstance(options, dict):
        return options
    asks_for_others = "stored_fields" in options or bool(options.get("script_fields"))
    source = options.get("_source", not asks_for_others or "_source" in as_list(options.get("stored_fields")))
    if source is True:
        source = {}
    elif isinstance(source, str | list):
        source = {"includes": as_list(source)}
    if not isinstance(source, dict) or source.get("exclude_vectors") is False:
        return options
    includes = as_list(source.get("includes", source.get("include")))
    if not (more := _unnamed(includes, hidden)):
        return options
    key = "exclude" if "exclude" in source else "excludes"
    return options | {"_source": source | {key: [*as_list(source.get(key)), *more]}}


def _unnamed(includes: Sequence[Any], hidden: Sequence[str]) -> list[str]:
    """Returns the fields that these patterns would let through without naming them."""
    patterns = [each for each in includes if isinstance(each, str) and each] or ["*"]

    def names(pattern: str, field: str) -> bool:
        is_specific = pattern != "*" and not pattern.endswith(".*")
        return pattern.startswith(f"{field}.") or (is_specific and matches(pattern, field))

    def lets_through(pattern: str, field: str) -> bool:
        return matches(pattern, field) or matches(f"{pattern}.*", field)

    shown = [field for field in hidden if any(lets_through(each, field) for each in patterns)]
    return [field for field in shown if not any(names(each, field) for each in patterns)]
