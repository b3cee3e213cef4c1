"""The last trip, and the response. It fetches the page, counts and aggregates, as far as that is still needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from esfusion.engines.documents import DocKey
from esfusion.engines.source import narrowed
from esfusion.fusion.float32 import above, f32
from esfusion.ranking import explain
from esfusion.ranking.fuse import Ranked
from esfusion.request.queries import VECTOR_QUERIES, all_of, any_of, as_list, rewrite, without_inner_hits
from esfusion.request.view import CONTEXT
from esfusion.responses import MEANING
from esfusion.search.legs import Candidates, LegSpec
from esfusion.search.session import Job, Session, Stale, SubSearch, hits_by_key
from esfusion.wire import Json, Plan

_OF_A_LEG = ("sort", "matched_queries", "fields", "_explanation", "_nearness")  # in a hit that a leg fetched
_ABOVE_ALL = 1e30  # a score that puts some documents ahead of all other matches
_HIGHEST = 1e38  # weights can take a fused score past float32
_SPARES = 20


@dataclass(frozen=True, slots=True)
class PageSpec:
    """What a fusion wants of the last trip."""

    matches: Json  # a query for the match set
    highlighted: Json
    keys: Sequence[DocKey] = ()  # the page, where esfusion has chosen it
    following: Sequence[DocKey] = ()  # the hits after it, which fill in for any that have gone
    within: Json | None = None  # narrows the match set
    aggs_query: Json | None = None  # if aggregations cover something else, or read scores
    paged_by_cluster: Json | None = None  # the query, `from` and `size` of a search for further hits
    collapses: bool = False
    members: Mapping[DocKey, float] | None = None  # of the page's collapsed groups, best first
    count: int | None = None  # of the matches, if it is known


@dataclass(frozen=True, slots=True)
class Page:
    hits: Mapping[DocKey, Json]
    total: Json | None
    rest: Json  # aggregations, suggestions and the like
    max_score: float | None  # of the search that the cluster paged


def paged(job: Job, spec: PageSpec, keys: Sequence[DocKey], size: int) -> PageSpec:
    """Returns the spec with the caller's page of this list."""
    start, end = job.view.start, job.view.start + size
    return replace(spec, keys=keys[start:end], following=keys[end : end + _SPARES])


def with_scores(candidates: Candidates, scores: Mapping[DocKey, float], *filters: Json) -> Json:
    """Returns a query for what the filters match, which gives these documents these scores and the others 0."""
    return {"bool": {"should": candidates.naming.with_scores(scores), "filter": list(filters)}}


def descending(scores: Mapping[DocKey, float], ties: Sequence[bool] = ()) -> dict[DocKey, float]:
    """Returns the scores as float32, nudged so that each is above the next and the cluster keeps their order.

    `ties` says of each score whether it stays equal to the next.
    """
    nudged, floor = {}, 0.0
    for place, key in reversed(list(enumerate(scores))):
        is_tied = place < len(ties) and ties[place]
        nudged[key] = floor = floor if is_tied else max(f32(min(scores[key], _HIGHEST)), above(floor))
    return nudged


def words_to_highlight(legs: Iterable[LegSpec]) -> Json:
    """Returns the legs' queries without their vector searches."""
    queries = without_inner_hits([leg.query for leg in legs])
    return any_of(rewrite(queries, lambda kind, _: {"match_all": {}} if kind in VECTOR_QUERIES else None))


def fetch_page(session: Session, candidates: Candidates, spec: PageSpec) -> Plan[Page]:
    """Returns the page, asking the cluster only for what the legs did not bring."""
    job, naming, is_last = session.job, candidates.naming, session.attempt.is_last
    found = None if is_last or spec.collapses else _at_hand(job, candidates, spec.keys)
    # The last attempt cannot start again, so it also fetches the next hits, in case some of the page have gone.
    wanted = [*spec.keys, *spec.following] if is_last and spec.keys else spec.keys
    searches = _searches(session, candidates, spec, wanted if found is None else ())
    if searches and candidates.hits and not naming.is_id:  # a candidate that has changed has a new sequence number
        body = {"query": naming.select(candidates.hits), "size": 0, "track_total_hits": True}
        searches["names"] = SubSearch(body, {"request_cache": "false"})
    replies = yield from session.send(list(searches.values()))
    responses = {name: session.health.accept(reply) for name, reply in zip(searches, replies, strict=True)}
    if "names" in responses:
        session.check_count(naming, responses.pop("names"), len(candidates.hits))

    found = found or (hits_by_key(naming, responses["page"]) if "page" in responses else {})
    hits = {key: found[key] for key in [key for key in wanted if key in found][: len(spec.keys)]}
    if not session.health.lacks_shards:
        session.health.vanished_hits = len(spec.keys) - len(hits)
    if "further" in responses:
        hits |= hits_by_key(naming, responses["further"])
    stamps, earlier = [names[0] for names in naming.stamps.values()], candidates.hits
    seen_twice = ((hit, earlier[key]) for key, hit in hits.items() if key in earlier)
    has_changed = any(now.get(each) != then.get(each) for now, then in seen_twice for each in stamps)
    if not is_last and (has_changed or session.health.vanished_hits):
        raise Stale

    counted = (response["hits"]["total"] for response in responses.values() if "total" in response["hits"])
    rest = {key: value for response in responses.values() for key, value in response.items()}
    max_score = responses["further"]["hits"]["max_score"] if "further" in responses else None
    return Page(hits, next(counted, _as_total(job, spec.count)), rest, max_score)


def _as_total(job: Job, count: int | None) -> Json | None:
    """Returns a count as the caller's `track_total_hits` wants it."""
    limit = job.view.counts_up_to
    if count is None or limit is False:
        return None
    is_exact = limit is True or count <= limit
    return {"value": count, "relation": "eq"} if is_exact else {"value": limit, "relation": "gte"}


def _at_hand(job: Job, candidates: Candidates, keys: Sequence[DocKey]) -> dict[DocKey, Json] | None:
    """Returns fetched documents as the caller wants them, or None if only the cluster can show them so."""
    view, documents = job.view, candidates.documents
    has_stamps = view.features & {"version", "seq_no_primary_term"} <= candidates.naming.stamps.keys()
    is_plain = view.shows_only_sources and has_stamps and not (job.search.annotates or job.pipeline.on_hits)
    if not is_plain or any(key not in documents for key in keys):
        return None
    left_out = (*_OF_A_LEG, "_source") if view.source is False else _OF_A_LEG
    hits = {key: {name: part for name, part in documents[key].items() if name not in left_out} for key in keys}
    if view.source in (False, candidates.source) or not hits:
        return hits
    if candidates.source is not True and any(map(view.shows_field, candidates.source["excludes"])):
        return None
    sources = narrowed([candidates.source_of(key) for key in hits], view.source)
    if sources is None or any("_source" not in hit for hit in hits.values()):
        return None
    return {key: hit | {"_source": source} for (key, hit), source in zip(hits.items(), sources, strict=True)}


def _searches(
    session: Session, candidates: Candidates, spec: PageSpec, to_fetch: Sequence[DocKey]
) -> dict[str, SubSearch]:
    """Returns the last trip's searches by name. Aggregations and the total go with the page's, if there is one."""
    job, view, searches = session.job, session.job.view, {}
    matching = [spec.matches, spec.within] if spec.within else [spec.matches]
    summary = view.part("aggs", "suggest")
    if spec.count is None and view.counts_up_to is not False:
        summary["track_total_hits"] = view.counts_up_to
    # These searches name documents, so they would only push others out of the cluster's request cache.
    uncached = {"request_cache": session.params.get("request_cache", "false")}
    without_hits = view.part(*CONTEXT) | {"size": 0, "track_total_hits": False}
    showing = _showing(job, candidates, spec)

    if spec.aggs_query and "aggs" in summary:
        searches["aggs"] = SubSearch(without_hits | {"query": spec.aggs_query, "aggs": summary.pop("aggs")}, uncached)
    if to_fetch:
        if summary or spec.members:  # the page is lifted above the other matches, which the same search counts
            lifted = descending(spec.members) if spec.members else dict.fromkeys(to_fetch, _ABOVE_ALL)
            query = with_scores(candidates, lifted, *matching)
        elif session.attempt.is_last or job.search.annotates:
            query = all_of(candidates.naming.select(to_fetch), *matching)
        else:
            query = candidates.pick(to_fetch)
        searches["page"] = SubSearch(showing | summary | {"query": query, "size": len(to_fetch)}, {}, "caller")
        summary = {}
    if spec.paged_by_cluster:
        searches["further"] = SubSearch(showing | summary | spec.paged_by_cluster, {"scroll": view.scroll}, "caller")
    elif summary:
        body = without_hits | summary | view.part("post_filter") | {"query": all_of(*matching)}
        searches["counts"] = SubSearch(body, uncached)
    return searches


def _showing(job: Job, candidates: Candidates, spec: PageSpec) -> Json:
    """Returns the part of a search that says how to show a hit."""
    shown: Json = job.view.hit_options | {"track_total_hits": False, **candidates.naming.asks_stamps}
    if job.view.collapse_field and not spec.collapses:
        del shown["collapse"]
        shown["docvalue_fields"] = [*as_list(shown.get("docvalue_fields")), job.view.collapse_field]
    if job.view.hides_ids and candidates.naming.is_id:  # but esfusion needs them
        shown |= {"stored_fields": [], "_source": False}
    if isinstance(shown.get("highlight"), dict) and shown["highlight"]:
        # Left to the whole query, a highlighter could mark a routing value, or fail on a vector search.
        shown["highlight"] = {"highlight_query": spec.highlighted} | shown["highlight"]
    return shown


def respond(
    session: Session, candidates: Candidates, ranked: Ranked, page: Page, format_score: Callable[[float], float] | None
) -> Json:
    """Returns the response for a page. `format_score` writes a fused score, and with None the cluster's scores stay."""
    job, view, hits = session.job, session.job.view, []
    unasked = [name for asks, names in candidates.naming.stamps.items() if asks not in view.features for name in names]
    unasked += ["_id", "_routing"] if view.hides_ids else []
    by_meaning = candidates.by_meaning(job)
    for key, found in page.hits.items():
        hit = {name: value for name, value in found.items() if name not in unasked}
        if key in by_meaning:
            hit["matched_queries"] = _with_name(job, hit.get("matched_queries"), MEANING)
        if key in session.passages:
            hit["_passages"] = session.passages[key]
        if format_score:
            hit["_score"] = format_score(ranked.scores.get(key, 0.0))
        # A sort may leave the score out, and the engines write one that is not finite as text.
        score = ranked.scores.get(key, 0.0) if hit.get("_score") is None else float(hit["_score"])
        if "explain" in view.features:
            hit["_explanation"] = explain.explanation(job.profile.rule.method, ranked, key, score)
        if job.profile.explain:
            hit["_fusion"] = explain.fusion_block(ranked.parts, key, score)
        hits.append(hit)
    total: Json = {"total": page.total} if page.total else {}
    response = page.rest | {"hits": total | {"max_score": page.max_score, "hits": hits}}
    return with_health(session, response, _explained(session, ranked, page) if job.profile.explain else {})


def _with_name(job: Job, matched: Any, name: str) -> Any:
    if job.search.params.get("include_named_queries_score") in ("", "true"):
        return {name: 0.0} | (matched or {})
    return list(dict.fromkeys([*(matched or ()), name]))


def with_health(session: Session, response: Json, notes: Json) -> Json:
    """Returns the response with the health of every search that went into it, and with its `fusion` block."""
    view, health = session.job.view, session.health
    skipped = response.get("_shards", {}).get("skipped", 0)
    whole: Json = {"took": 0, "timed_out": False, "_shards": {}} | response | health.response_keys(skipped)
    if "terminate_after" not in view.features:  # OpenSearch 3 also says so when it merely skipped a count
        whole.pop("terminated_early", None)
    if view.total_as_int:
        whole["hits"] = {"total": None} | whole["hits"] | {"total": whole["hits"].get("total", {"value": -1})["value"]}
    notes = notes | health.notes()
    return whole | {"fusion": notes} if notes else whole


def _explained(session: Session, ranked: Ranked, page: Page) -> Json:
    profile = session.job.profile
    lists = ((part.ranked, part.weight) for part in ranked.parts)
    legs = [{"name": leg.name, "hits": len(leg.scores), "weight": weight} | leg.notes for leg, weight in lists]
    notes = {"profile": profile.name, "legs": legs, "fused": len(ranked.scores)} | ranked.notes
    if profile.mode == "own":
        weights = [part.weight for part in ranked.parts]
        notes |= {"method": profile.rule.method, "depth": profile.depth, "weights": weights}
    if session.health.not_completed:
        notes["not_completed"] = session.health.not_completed
    return notes | {"matched": page.total["value"]} if page.total else notes
