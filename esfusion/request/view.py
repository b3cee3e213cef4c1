"""How a request wants its results shown: the page, the order, the facets, the total, and what each hit holds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from esfusion.errors import EsfusionError
from esfusion.request.queries import as_int, as_list, as_number, as_object, flag, members_in, scripts_read_score
from esfusion.wildcards import matches
from esfusion.wire import Json

BY_SCORE: tuple[Any, ...] = ("_score", {"_score": "desc"}, {"_score": {"order": "desc"}}, {"_score": {}})
# Every search that is made for the caller needs these.
CONTEXT = ("pit", "runtime_mappings", "derived", "timeout", "stats", "profile")
_COUNTING = ("track_total_hits", "aggs", "suggest")
_ORDERING = ("from", "size", "min_score", "sort", "search_after", "rescore", "indices_boost", "track_scores")
_ASK_FOR_NO_MORE_THAN_SOURCES = {*CONTEXT, "_source", "version", "seq_no_primary_term"} - {"profile"}
_FLAGS = ("explain", "version", "seq_no_primary_term", "track_scores")
_QUERY_STRING = {
    "df": "default_field",
    **{key: key for key in ("analyzer", "analyze_wildcard", "default_operator", "lenient")},
}


@dataclass(frozen=True, slots=True)
class View:
    """All of a request but its legs. Later steps decide by these fields, and hand `rest` to the cluster unread."""

    rest: Json  # with what the URL says of it
    start: int
    stated_size: int | None
    sort: list[Any]
    search_after: Any
    min_score: float | None
    collapse_field: str | None
    pit: Any
    scroll: str | None
    stated_total: bool | int | None  # `track_total_hits`
    counts_up_to: bool | int  # the same, with its default
    total_as_int: bool
    features: frozenset[str]  # the keys and parameters that ask for something, such as "aggs" or "explain"

    is_reordered: bool  # by a sort, a cursor or a rescorer, so that hits get their scores from the cluster
    cluster_must_page: bool  # by a post filter, groups or a slice, or else logged by the cluster, which must then page
    breaks_ties: bool  # by a further sort key after the score
    reads_scores: bool  # the response depends on them
    aggs_read_scores: bool
    needs_scale: bool  # it holds scores against numbers of its own

    hit_options: Json  # the part of `rest` that says how to show a hit
    source: Any  # its `_source` option
    shows_only_sources: bool
    hides_ids: bool

    @property
    def size(self) -> int:
        return 10 if self.stated_size is None else self.stated_size

    @property
    def sorted_by(self) -> str | None:
        """The field that it sorts by first, or None if it is ranked by score."""
        first = self.sort[0] if self.sort else "_score"
        return None if first in BY_SCORE else str(next(iter(first), "") if isinstance(first, dict) else first)

    def part(self, *keys: str) -> Json:
        """Returns these keys of the request, for a search that is made on its behalf."""
        return {key: self.rest[key] for key in keys if key in self.rest}

    def shows_field(self, field: str, also: Collection[str] = ()) -> bool:
        """Tells whether `_source` lets a field through. `also` are taken as included, though an exclusion wins."""
        source = self.source if isinstance(self.source, dict) else {"includes": self.source}
        includes = [] if self.source is False else as_list(source.get("includes", source.get("include"))) or ["*"]
        names = [field[:end] for end, letter in enumerate(f"{field}.") if letter == "."]

        def names_it(patterns: list[Any]) -> bool:
            return any(matches("*" if each is True else str(each), name) for each in patterns for name in names)

        excludes = as_list(source.get("excludes", source.get("exclude")))
        return (field in also or names_it(includes)) and not names_it(excludes)


def read_view(body: Json, params: Mapping[str, str]) -> View:
    """Reads what is left of a request, as `merge_url` gave it, once its legs are taken out."""
    if "min_score" in body:
        body = body | {"min_score": as_number(body["min_score"], "min_score")}
    collapse = as_object(body.get("collapse", {}), "collapse")
    if "collapse" in body and not isinstance(collapse.get("field"), str):
        raise EsfusionError("[collapse] requires a [field]")
    features = _features(body, params)
    sort = _sort_keys(body.get("sort"))
    total_as_int = flag(params.get("rest_total_hits_as_int"), "rest_total_hits_as_int")
    by_score = [key == "_score" or (isinstance(key, dict) and "_score" in key) for key in sort]
    aggs_read_scores = "aggs" in body and _aggs_read_scores(body["aggs"])
    asks_for_scores = features & {"track_scores", "explain", "inner_hits"}
    hits_show_scores = not sort or any(by_score) or scripts_read_score(sort) or asks_for_scores
    # Beside a point in time, Elasticsearch makes a cursor of any sort.
    is_sorted = bool(sort) and ("pit" in body or any(key not in BY_SCORE for key in sort))
    hit_options = {key: value for key, value in body.items() if key not in _COUNTING and key not in _ORDERING}
    stored, asks_for_others = as_list(body.get("stored_fields")), "stored_fields" in body or "script_fields" in features
    return View(
        rest=body,
        start=body.get("from", 0),
        stated_size=body.get("size"),
        sort=sort,
        search_after=body.get("search_after"),
        min_score=body.get("min_score"),
        collapse_field=collapse.get("field"),
        pit=body.get("pit"),
        scroll=params.get("scroll"),
        stated_total=body.get("track_total_hits"),
        counts_up_to=body.get("track_total_hits", True if total_as_int or "scroll" in params else 10_000),
        total_as_int=total_as_int,
        features=features,
        is_reordered=is_sorted or "scroll" in params or "search_after" in body or "rescore" in body,
        cluster_must_page=not body.keys().isdisjoint(("post_filter", "collapse", "slice")) or "ubi" in features,
        breaks_ties=any(by_score[:-1]),
        reads_scores="min_score" in body or aggs_read_scores or bool(body.get("size", 10) and hits_show_scores),
        aggs_read_scores=aggs_read_scores,
        needs_scale="min_score" in body
        or "rescore" in body
        or scripts_read_score([sort, body.get("aggs"), body.get("script_fields")]),
        hit_options=hit_options,
        source=body.get("_source", not asks_for_others or "_source" in stored),
        shows_only_sources={key for key, value in hit_options.items() if value is not False}
        <= _ASK_FOR_NO_MORE_THAN_SOURCES,
        hides_ids=stored == ["_none_"],
    )


def _features(body: Json, params: Mapping[str, str]) -> frozenset[str]:
    features = {key for stated in (body, params) for key, value in stated.items() if value not in ({}, 0, "0")}
    if isinstance(body.get("ext"), dict) and body["ext"].keys() == {"ubi"}:  # which only has the cluster log the page
        features = features - {"ext"} | {"ubi"}
    if body.get("collapse", {}).get("inner_hits"):
        features.add("inner_hits")
    return frozenset(features - {"format"} if params.get("format") == "json" else features)


def _sort_keys(sort: Any) -> list[Any]:
    """Returns one key for each field, since one object may name several."""
    keys: list[Any] = []
    for key in as_list(sort):
        keys += [{name: options} for name, options in key.items()] if isinstance(key, dict) else [key]
    return keys


def _aggs_read_scores(aggs: Any) -> bool:
    members = members_in(aggs)
    reads = (key in ("top_hits", "_score") or key.endswith("sampler") or value == "_score" for key, value in members)
    return any(reads) or scripts_read_score(aggs)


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
