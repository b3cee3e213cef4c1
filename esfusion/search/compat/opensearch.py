"""`compat` for OpenSearch's `hybrid` query: candidates are taken from each shard and pooled uncut."""

import heapq
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from esfusion.engines.documents import DocKey
from esfusion.engines.opensearch import OpenSearch
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.float32 import SMALLEST, f32, printed
from esfusion.fusion.opensearch import Pools, Processor, fuse_pools, pooled
from esfusion.ranking import explain
from esfusion.ranking.fuse import Part, Ranked
from esfusion.request import queries
from esfusion.request.queries import all_of, any_of, as_list, at_least, without_inner_hits
from esfusion.request.view import BY_SCORE, CONTEXT
from esfusion.search.compat.shards import retrieve_by_shard
from esfusion.search.legs import Candidates, LegSpec, prepare_leg
from esfusion.search.page import PageSpec, fetch_page, paged, respond, words_to_highlight
from esfusion.search.result_set import ResultSet, callers_request
from esfusion.search.session import Job, Session, SubSearch, hits_by_key
from esfusion.wire import Json, Plan, dumps

_MOST_LEGS = 5
_SCORE_AND_FIELD = (
    "_score sort criteria cannot be applied with any other criteria. Please select one sort criteria out of them."
)
_TRACKS_SCORES = "Hybrid search results when sorted by any field, docId or _id, track_scores must be set to false."


def copy_hybrid(session: Session) -> Plan[Json]:
    """Answers a `hybrid` query."""
    job = session.job
    depth, processor = _depth(job), _processor(job)
    sort = [] if job.search.boosts else field_sort(job)
    specs = _prepare(session, depth)
    if sort:  # a match that scores 0 would take the place of a hit
        specs = [spec.but(sort=[*sort, "_doc"], min_score=SMALLEST) for spec in specs]
    if "rescore" in job.view.features:
        candidates, pools = yield from _retrieve_rescored(session, specs, depth)
    else:
        candidates, pools = yield from retrieve_by_shard(session, specs)

    fused = _fuse(job, candidates, pools, processor)
    max_score = printed(next(iter(fused.scores.values()), 0.0))
    if _cuts_fused_scores(job):
        fused = replace(fused, scores={k: s for k, s in fused.scores.items() if s >= f32(job.view.min_score or 0)})
    if job.search.boosts:  # OpenSearch cannot do this, so there is nothing to copy
        results = ResultSet(candidates, fused.scores)
        spec = callers_request(job, results, True, on_text_scale=False, applies_min_score=True)
        page = yield from fetch_page(session, candidates, spec)
        return respond(session, candidates, fused, page, format_score=None)
    if sort:
        order = yield from in_sort_order(session, candidates, pools, fused)
        fused = replace(fused, scores={key: fused.scores[key] for key in order})
    spec, reachable = _page_spec(job, candidates, fused)
    fused = fused.noting(method=processor.combination, depth=depth, reachable=reachable)
    page = yield from fetch_page(session, candidates, spec)
    response = respond(session, candidates, fused, replace(page, max_score=max_score), printed)
    if sort:
        for key, hit in zip(page.hits, response["hits"]["hits"], strict=True):
            hit["sort"] = candidates.hits[key]["sort"][: len(sort)]  # without the key that was added to break ties
            if session.health.shards != 1:  # only a search of one shard keeps the scores of sorted hits
                hit["_score"] = None
    return response


def _depth(job: Job) -> int:
    """Returns the number of hits to take from each shard, once the request has passed OpenSearch's checks."""
    if len(job.search.root.children) > _MOST_LEGS:
        raise queries.malformed("Number of sub-queries exceeds maximum supported by [hybrid] query")
    if job.view.scroll is not None:
        raise EsfusionError("Scroll operation is not supported in hybrid query")
    depth = job.profile.stated.get("depth", job.search.root.window)
    if depth is None and job.view.start:
        raise EsfusionError("pagination_depth param is missing in the search request")
    if depth is not None and depth < 1:
        raise EsfusionError("pagination_depth must not be zero" if not depth else "pagination_depth must be positive")
    return int(depth or job.view.size)


def _processor(job: Job) -> Processor:
    """Returns the pipeline's fusion processor, with the settings of a profile that starts from `compat`."""
    legs, processor = len(job.search.root.children), job.pipeline.fusion or Processor()
    weights = job.profile.weights_in_order or processor.weights
    lists = {"weights": weights, "lower bounds": processor.lower_bounds, "upper bounds": processor.upper_bounds}
    for name, given in lists.items():
        if given is not None and len(given) != legs:
            problem = f"number of {name} [{len(given)}] must match number of sub-queries [{legs}] in hybrid query"
            raise EsfusionError(problem)
    return replace(processor, weights=weights, rank_constant=job.profile.stated.get("k", processor.rank_constant))


def _cuts_fused_scores(job: Job) -> bool:
    return job.view.min_score is not None and not job.search.boosts and job.version_of(OpenSearch) >= (3, 5)


def _raw_threshold(job: Job, specs: list[LegSpec]) -> Json | None:
    """Returns `min_score` as versions before 3.5 apply it: to the sum of a document's raw scores."""
    if job.view.min_score is None or job.search.boosts or _cuts_fused_scores(job):
        return None
    return at_least(any_of([spec.query for spec in specs]), job.view.min_score)


def _prepare(session: Session, depth: int) -> list[LegSpec]:
    job, specs = session.job, []
    for leg in job.search.legs:
        is_bare = queries.clause(leg.query)[0] in queries.VECTOR_QUERIES
        spec = prepare_leg(job, session.attempt, leg, depth, prefilter=is_bare)
        if job.version_of(OpenSearch) < (3, 0):  # a hybrid query had no inner hits yet
            spec = spec.but(query=without_inner_hits(spec.query))
        specs.append(spec)
    given = (*job.view.part("post_filter").values(), _raw_threshold(job, specs))
    filters = [without_inner_hits(each) for each in given if each]
    common: Json = {"inherits": (*CONTEXT, "indices_boost"), "group_fields": as_list(job.view.collapse_field)}
    common |= {"sort": ["_score", "_doc"], "post_filter": all_of(*filters) if filters else None}
    return [spec.but(**common) for spec in specs]


def _retrieve_rescored(session: Session, specs: list[LegSpec], depth: int) -> Plan[tuple[Candidates, Pools]]:
    """Runs each leg twice: rescored, which cannot be sorted, and sorted, which tells its Lucene numbers."""
    stages = [_within(stage, depth) for stage in as_list(session.job.view.part("rescore")["rescore"])]
    rescored = [spec.but(sort=(), rescore=stages) for spec in specs]
    candidates, pools = yield from retrieve_by_shard(session, [*rescored, *specs])
    count = len(specs)
    numbers = {hit.key: hit.doc for shard in pools for hits in shard[count:] for hit in hits}
    pools = [[[hit._replace(doc=numbers.get(hit.key, 0)) for hit in hits] for hits in shard[:count]] for shard in pools]
    return replace(candidates, legs=candidates.legs[:count]), pools


def _within(stage: Any, depth: int) -> Json:
    """Narrows a rescorer's window, since the engine rescores no more than it collected."""
    window = queries.as_int(queries.as_object(stage, "rescore").get("window_size", 10), "window_size")
    return dict(stage, window_size=min(window, depth))


def _fuse(job: Job, candidates: Candidates, pools: Pools, processor: Processor) -> Ranked:
    scores, values = fuse_pools(pools, processor, len(candidates.legs))
    if not math.isfinite(sum(scores.values())):
        raise EsfusionError("a fused score is too large for float32; lower the weights or the query's boosts")
    if scores and job.view.start > len(scores):  # without any hit, OpenSearch skips its processor
        raise EsfusionError("Reached end of search result, increase pagination_depth value to see more results")
    weights = processor.weights or [1.0] * len(candidates.legs)
    share = (sum(weights) or 1.0) if processor.combination == "arithmetic_mean" else 1.0
    parts = []
    for place, leg in enumerate(candidates.legs):
        raw = {hit.key: hit.score for hit in pooled([shard[place] for shard in pools])}
        parts.append(Part(replace(leg.ranked(), scores=raw), values[place], weights[place] / share))

    def explain_hit(key: DocKey) -> Json:
        return explain.hybrid(processor, parts, scores[key], key)

    return Ranked("hybrid", scores, explain_hit, parts)


def _page_spec(job: Job, candidates: Candidates, fused: Ranked) -> tuple[PageSpec, int]:
    """Returns what the last trip must do, and how many hits can be paged to."""
    # Another copy of a shard may find other neighbours, so those that were found are named too.
    neighbours = [candidates.found_by(leg) for leg in candidates.legs if leg.spec.is_vector]
    specs = [leg.spec for leg in candidates.working]
    spec = PageSpec(any_of([candidates.match_set(job), *neighbours]), words_to_highlight(specs))
    threshold = _raw_threshold(job, specs)
    if threshold:
        spec = replace(spec, within=without_inner_hits(threshold))
    elif _cuts_fused_scores(job):
        spec = replace(spec, within=candidates.naming.select(fused.scores))
    if _cuts_fused_scores(job) or job.view.aggs_read_scores:
        spec = replace(spec, aggs_query=threshold or any_of([each.query for each in specs]))
    if not (field := job.view.collapse_field) or job.version_of(OpenSearch) < (3, 1):
        return paged(job, spec, list(fused.scores), job.view.size), len(fused.scores)

    heads: dict[Hashable, DocKey] = {}
    for key in fused.scores:  # documents without the field form a group, as in the engines
        heads.setdefault(candidates.group_of(key, field), key)
    shown = dict(list(heads.items())[job.view.start : job.view.start + job.view.size])
    members = {key: score for key, score in fused.scores.items() if candidates.group_of(key, field) in shown}
    spec = replace(spec, members=members) if "inner_hits" in job.view.features else spec
    return replace(spec, keys=list(shown.values()), collapses=True), len(heads)


def field_sort(job: Job) -> list[Any]:
    """Returns the request's sort keys, or none if it goes by score, once they have passed OpenSearch's checks."""
    view, keys, after = job.view, job.view.sort, job.view.search_after
    if after is not None and view.start:
        raise EsfusionError("`from` parameter must be set to 0 when `search_after` is used.")
    if keys == [] or (len(keys) == 1 and keys[0] in BY_SCORE):
        if after is not None:
            raise EsfusionError("Sort must contain at least one field.")
        return []
    by_score = [key == "_score" or (isinstance(key, dict) and "_score" in key) for key in keys]
    if all(by_score):
        raise Unsupported("sort", "a `hybrid` query is sorted by fields, or once by descending `_score`")
    refuses_min_score = view.min_score is not None and job.version_of(OpenSearch) >= (3, 5)
    problems = {
        _SCORE_AND_FIELD: any(by_score),
        _TRACKS_SCORES: "track_scores" in view.features,
        "Cannot use [sort] option in conjunction with [rescore].": "rescore" in view.features,
        "[min_score] cannot be used in a hybrid query that is sorted by a field": refuses_min_score,
        "[search_after] must be a list of sort values": not isinstance(after, list | None),
    }
    if problem := next(filter(problems.get, problems), None):
        raise EsfusionError(problem)
    if after is not None and len(after) != len(keys):
        raise EsfusionError(f"search_after has {len(after)} value(s) but sort has {len(keys)}.")
    return keys


def in_sort_order(session: Session, candidates: Candidates, pools: Pools, fused: Ranked) -> Plan[list[DocKey]]:
    """Returns the candidates, which are in the request's order as far as its page reaches.

    Only the cluster knows how each type of field compares and which shard wins a tie, so it sorts them once more.
    Within a shard, OpenSearch merges the legs' lists, and gives a tie to the lower normalized score.
    """
    sort = session.job.view.sort
    by_cluster = yield from _sorted_by_cluster(session, candidates, sort)
    places = {dumps(hit["sort"][: len(sort)]): place for place, hit in enumerate(by_cluster.values())}

    def place_of(key: DocKey) -> float:
        return places.get(dumps(candidates.hits[key]["sort"][: len(sort)]), math.inf)

    its_shard: dict[DocKey, Iterator[DocKey]] = {}
    for shard in pools:
        pairs = zip(shard, (part.values for part in fused.parts), strict=True)
        legs = [[(place_of(hit.key), values[hit.key], hit.doc, hit.key) for hit in hits] for hits, values in pairs]
        merged = dict.fromkeys(key for *_, key in heapq.merge(*legs, key=lambda entry: entry[:3]))
        its_shard |= dict.fromkeys(merged, iter(merged))
    # Each of the cluster's hits says only which shard's turn it is.
    first = [next(its_shard[key]) for key in by_cluster if key in its_shard]
    return list(dict.fromkeys([*first, *its_shard]))


def _sorted_by_cluster(session: Session, candidates: Candidates, sort: list[Any]) -> Plan[dict[DocKey, Json]]:
    view = session.job.view
    if not candidates.hits:
        return {}
    body = candidates.search_for(session.job, candidates.hits) | {"sort": sort, **candidates.naming.asks}
    reach = body["size"] if view.collapse_field else min(body["size"], view.start + view.size)
    return hits_by_key(candidates.naming, (yield from session.search(SubSearch(body | {"size": reach}))))
