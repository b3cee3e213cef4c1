"""The last round trip: fetches the page, counts the match set, and builds the response."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from esfusion.engines.documents import ByCopyOfId, BySequence
from esfusion.fusion.float32 import above, f32
from esfusion.ranking import explain
from esfusion.search.documents import shown_from_fetched
from esfusion.search.legs import Ranked, Retrieval, highlighted, keyed
from esfusion.search.session import ABOVE_ALL, Run, Search, Stale
from esfusion.syntax.queries import all_of, any_of
from esfusion.syntax.tree import as_list
from esfusion.wire import Json, Plan, dumps

# Parts of the caller's body. Whatever is in none of these says how to show a hit, or is the cluster's to judge.
EVERY_SEARCH = ("pit", "runtime_mappings", "derived", "timeout", "stats", "profile")
_COUNTS = ("track_total_hits", "aggs", "suggest")
_SPENT = ("from", "size", "min_score", "sort", "rescore", "indices_boost", "track_scores")
_HIGHEST = 1e38  # weights can take a fused score past float32
_READS_SCORES = re.compile(rb'"top_hits"|\b_score\b|sampler"')
_SPARES = 20


@dataclass(slots=True)
class Final:
    """What a fusion wants of the last trip."""

    fused: Ranked
    page: Sequence[Hashable]  # of the fused list
    matches: list[Json]  # clauses whose union is the match set
    legs: Sequence[Retrieval]
    within: Json | None = None  # narrows the match set
    aggs_query: Json | None = None  # if aggregations cover something else, or read scores
    # A search that the cluster pages by itself, for hits that follow the page: its query, `from` and `size`.
    beyond: Json | None = None
    collapse: bool = False
    members: Mapping[Hashable, float] | None = None  # of the page's collapsed groups, best first
    show: Callable[[float], float] = float
    beyond_score: float | None = None  # in place of the cluster's
    copies: int = 0  # matches that are known to be dropped as duplicates
    about: Json = field(default_factory=dict)


def aggs_read_scores(run: Run) -> bool:
    return "aggs" in run.search.body and bool(_READS_SCORES.search(dumps(run.search.body["aggs"])))


def scored(run: Run, scores: Mapping[Hashable, float], *filters: Json) -> Json:
    """Matches what the filters match. These documents get these scores, and the others 0."""
    return {"bool": {"should": run.naming.with_scores(scores), "filter": list(filters)}}


def descending(scores: Mapping[Hashable, float]) -> dict[Hashable, float]:
    """The scores as float32, nudged so that each is above the next and the cluster keeps their order."""
    nudged, floor = {}, 0.0
    for key in list(scores)[::-1]:
        nudged[key] = floor = max(f32(min(scores[key], _HIGHEST)), above(floor))
    return nudged


def collapsed(run: Run, final: Final, start: int, size: int) -> int:
    """Makes the page one of groups, each shown by its best hit. Returns the number of groups."""
    heads: dict[Hashable, Hashable] = {}
    name = run.search.body["collapse"]["field"]  # documents without it form a group, as in the engines
    for key in final.fused.scores:
        heads.setdefault(run.value_of(key, name), key)
    groups = list(heads)[start : start + size]
    final.page, final.collapse = [heads[group] for group in groups], True
    if run.search.body["collapse"].get("inner_hits"):
        shown = set(groups)
        final.members = {key: score for key, score in final.fused.scores.items() if run.value_of(key, name) in shown}
    return len(heads)


def _showing(run: Run, final: Final) -> Json:
    """The part of a search that says how to show a hit."""
    body, naming = run.search.body, run.naming
    shown = {key: value for key, value in body.items() if key not in _COUNTS and key not in _SPENT}
    if not final.collapse and "collapse" in shown:
        field_name = shown.pop("collapse")["field"]
        shown["docvalue_fields"] = [*as_list(shown.get("docvalue_fields")), field_name]
    shown |= {"track_total_hits": False, **naming.asks_stamps}
    if not isinstance(naming, BySequence) and as_list(shown.get("stored_fields")) == [
        "_none_"
    ]:  # that would hide `_id`
        shown |= {"stored_fields": [], "_source": False}
    if isinstance(shown.get("highlight"), dict):
        # Left to the whole query, a highlighter could mark a routing value, or fail on a vector search.
        shown["highlight"] = {"highlight_query": any_of(highlighted(run, final.legs))} | shown["highlight"]
    return shown


def _known_total(run: Run, final: Final) -> Json | None:
    return None if final.within else run.total


def _with_spares(run: Run, final: Final) -> Sequence[Hashable]:
    """The last attempt cannot start again, so it also fetches the next hits, in case some of the page have gone."""
    if not (run.careful and final.page) or final.collapse:
        return final.page
    listed = list(final.fused.scores)
    start = listed.index(final.page[0])
    return listed[start : start + len(final.page) + _SPARES]


def _searches(run: Run, final: Final, fetch: bool) -> dict[str, Search]:
    naming, shown = run.naming, _showing(run, final)
    counts = run.inherit(*_COUNTS) | {"track_total_hits": False if _known_total(run, final) else run.counts_up_to}
    matching = [any_of(final.matches), *([final.within] if final.within else [])]
    # These name documents by id, so they would only push others out of the cluster's request cache.
    unique = {"request_cache": run.params.get("request_cache", "false")}
    searches: dict[str, Search] = {}
    if final.aggs_query and "aggs" in counts:
        aggs = {"query": final.aggs_query, "size": 0, "aggs": counts.pop("aggs"), "track_total_hits": False}
        searches["aggs"] = Search(run.inherit(*EVERY_SEARCH) | aggs, unique)
    if len(counts) == 1 and counts["track_total_hits"] is False:
        counts = {}

    if final.page and fetch:
        wanted = _with_spares(run, final)
        if counts or final.members:
            # The page is lifted above the other matches, which the same search counts.
            lifted = descending(final.members) if final.members else dict.fromkeys(wanted, ABOVE_ALL)
            query = scored(run, lifted, *matching)
        elif run.careful or run.search.decorated:
            query = all_of(naming.select(wanted), *matching)
        else:
            query = run.pick(wanted)
        searches["page"] = Search(shown | counts | {"query": query, "size": len(wanted)}, for_caller=True)
        counts = {}
    if final.beyond:
        searches["beyond"] = Search(shown | counts | final.beyond, for_caller=True)
        counts = {}
    if counts:
        counts |= run.inherit(*EVERY_SEARCH, "post_filter") | {"query": all_of(*matching), "size": 0}
        searches["counts"] = Search(counts, unique)
    if searches and run.candidates and not (naming.is_id or run.names_checked):
        check = {"query": naming.select(run.candidates), "size": 0, "track_total_hits": True}
        searches["check"] = Search(check, {"request_cache": "false"})
    return searches


def finish(run: Run, final: Final) -> Plan[Json]:
    plain = run.documents and not final.collapse and not run.search.decorated
    fetched = shown_from_fetched(run, final.page, _showing(run, final)) if plain else None
    whole = fetched is not None and not final.beyond and not run.inherit("aggs", "suggest")
    done = whole and (_known_total(run, final) or run.counts_up_to is False)
    searches = {} if done else _searches(run, final, fetch=fetched is None)
    replies = yield from run.send(list(searches.values()))
    responses = {name: run.accept(reply) for name, reply in zip(searches, replies, strict=True)}
    if check := responses.pop("check", None):
        run.check_names(check)
        if not (run.names_checked or run.is_partial):
            raise Stale
    hits = _hits(run, final, responses, fetched or {})

    response: Json = {}
    for each in responses.values():
        response |= each
    total = next(
        (each["hits"]["total"] for each in responses.values() if "total" in each["hits"]), _known_total(run, final)
    )
    if total and total["relation"] == "eq":
        total["value"] -= final.copies
    best = final.show(next(iter(final.fused.scores.values()), 0.0)) if hits else None
    if final.beyond and final.beyond_score is None:
        best = hits[0]["_score"] if hits and not final.beyond["from"] else responses["beyond"]["hits"]["max_score"]
    response["hits"] = ({"total": total} if total else {}) | {"max_score": best, "hits": hits}
    about = None
    if run.profile.explain:
        legs = [{"name": part.ranked.name, "hits": len(part.ranked.scores)} for part in final.fused.parts]
        about = {"profile": run.profile.name, "legs": legs, "fused": len(final.fused.scores)} | final.about
        about |= run.notes | ({"not_completed": run.incomplete} if run.incomplete else {})
        about |= {"matched": total["value"]} if total else {}
    return run.seal(response, about)


def _hits(run: Run, final: Final, responses: Mapping[str, Json], fetched: dict[Hashable, Json]) -> list[Json]:
    naming, body, scores = run.naming, run.search.body, final.fused.scores
    found = {name: keyed(run, responses[name]) if name in responses else {} for name in ("page", "beyond")}
    found["page"] |= fetched
    present = [key for key in _with_spares(run, final) if key in found["page"]]
    hits = {key: found["page"][key] for key in present[: len(final.page)]}
    whole = len(hits) == len(final.page) or responses["page"]["_shards"]["failed"] or responses["page"]["timed_out"]
    for key, hit in hits.items():
        hit["_score"] = final.show(scores[key])
    for key, hit in found["beyond"].items():
        if final.beyond_score is None:
            hits[key] = hit | {"_score": final.show(scores.get(key, 0.0))}
        elif key not in scores:
            hits[key] = hit | {"_score": final.beyond_score}
    changed = any(
        hit.get(stamp) != run.candidates.get(key, hit).get(stamp)
        for stamp, *_ in naming.stamps.values()
        for key, hit in hits.items()
    )
    if not whole and isinstance(naming, ByCopyOfId) and responses["page"]["hits"]["hits"]:
        raise run.distrust_naming()  # the field found a document of another id
    if (changed or not whole) and not run.careful:
        raise Stale
    if not whole:
        run.vanished = len(final.page) - len(present)

    unasked = [name for key, names in naming.stamps.items() if not body.get(key) for name in names]
    if as_list(body.get("stored_fields")) == ["_none_"]:
        unasked += ["_id", "_routing"]
    block = explain.fusion_blocks(final.fused.parts) if run.profile.explain else None
    for key, hit in hits.items():
        for name in unasked:
            hit.pop(name, None)
        if body.get("explain"):
            hit["_explanation"] = explain.hit(run.profile.rule.method, final.fused, key, hit["_score"])
        if block:
            hit["_fusion"] = block(key, hit["_score"])
    return list(hits.values())
