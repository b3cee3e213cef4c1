"""`compat` for OpenSearch's `hybrid` query: candidates are taken from each shard and pooled uncut."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.float32 import f32, printed
from esfusion.fusion.opensearch import Candidate, Pools, Processor, fuse_pools, pooled
from esfusion.ranking import explain
from esfusion.search.compat.shards import retrieve_by_shard
from esfusion.search.legs import Part, Ranked, Retrieval, ask_for_groups, match_set, names_in, prepare
from esfusion.search.page import EVERY_SEARCH, Final, aggs_read_scores, collapsed, finish
from esfusion.search.session import Run
from esfusion.syntax.queries import VECTOR_QUERIES, any_of, clause, without_inner_hits
from esfusion.syntax.tree import BY_SCORE, as_int, as_list, as_object, legs_of, malformed
from esfusion.wire import Json, Plan

_MOST_LEGS = 5


def like_hybrid(run: Run) -> Plan[Json]:
    search, body, version = run.search, run.search.body, run.opensearch_version
    start, size = search.start, search.size()
    processor, depth = _checked(run)
    legs = yield from _prepare(run, depth)
    union = any_of([each.query for each in legs])
    # Before 3.5, `min_score` is held against the sum of a document's raw scores.
    raw_floor = "min_score" in body and version < (3, 5)
    if raw_floor:
        union = {"function_score": {"query": union, "min_score": body["min_score"]}}
    filters = [without_inner_hits(each) for each in (body.get("post_filter"), union if raw_floor else None) if each]
    for each in legs if filters else ():
        each.body["post_filter"] = {"bool": {"filter": filters}}

    pools = yield from (_rescored_pools(run, legs, depth) if "rescore" in body else retrieve_by_shard(run, legs))
    scores, values = fuse_pools(pools, processor, len(legs))
    if not math.isfinite(sum(scores.values())):
        raise EsfusionError("a fused score is too large for float32; lower the weights or the query's boosts")
    if start > len(scores):
        raise EsfusionError("Reached end of search result, increase pagination_depth value to see more results")
    weights = processor.weights or [1.0] * len(legs)
    share = (sum(weights) or 1.0) if processor.combination == "arithmetic_mean" else 1.0
    parts = [
        Part(_ranked(each, [shard[place] for shard in pools]), values[place], weights[place] / share)
        for place, each in enumerate(legs)
    ]
    best = next(iter(scores.values()), 0.0)
    fused_floor = "min_score" in body and not raw_floor
    if fused_floor:
        scores = {key: score for key, score in scores.items() if score >= f32(body["min_score"])}
    fused = Ranked("hybrid", scores, lambda key: explain.hybrid(processor, parts, scores[key], key), parts)

    # Another copy of a shard may find other neighbours, so those that were found are named too.
    found = [each.found(run) for each in legs if each.is_vector]
    page = list(scores)[start : start + size]
    final = Final(fused, page, [*match_set(run, legs), *found], legs, show=printed)
    final.about = {"method": processor.combination, "depth": depth, "reachable": len(scores)}
    if "collapse" in body and version >= (3, 1):
        final.about["reachable"] = collapsed(run, final, start, size)
    if "min_score" in body:
        final.within = without_inner_hits(union) if raw_floor else run.naming.select(scores)
    if fused_floor or aggs_read_scores(run):
        final.aggs_query = union if not run.failed_legs else any_of(final.matches)
    response = yield from finish(run, final)
    response["hits"]["max_score"] = printed(best)
    return response


def _checked(run: Run) -> tuple[Processor, int]:
    """The fusion processor and the depth, once the request has passed OpenSearch's checks."""
    search, stated = run.search, run.profile.stated
    legs = len(search.root.children)
    if legs > _MOST_LEGS:
        raise malformed("Number of sub-queries exceeds maximum supported by [hybrid] query")
    if "scroll" in search.params:
        raise EsfusionError("Scroll operation is not supported in hybrid query")
    if any(key not in BY_SCORE for key in as_list(search.body.get("sort"))):
        raise Unsupported("sort", "sorted by a field, a hybrid query is not fused")
    run.refuse("search_after", "terminate_after", "slice", "ext")
    depth = stated.get("depth", search.root.window)
    if depth is None and search.start:
        raise EsfusionError("pagination_depth param is missing in the search request")
    if depth is not None and depth < 1:
        raise EsfusionError("pagination_depth must not be zero" if not depth else "pagination_depth must be positive")

    processor = run.pipeline.fusion or Processor()
    processor = replace(
        processor,
        weights=run.profile.weights_in_order or processor.weights,
        rank_constant=stated.get("k", processor.rank_constant),
    )
    lists = {
        "weights": processor.weights,
        "lower bounds": processor.lower_bounds,
        "upper bounds": processor.upper_bounds,
    }
    for name, given in lists.items():
        if given is not None and len(given) != legs:
            raise EsfusionError(
                f"number of {name} [{len(given)}] must match number of sub-queries [{legs}] in hybrid query"
            )
    return processor, depth or search.size()


def _prepare(run: Run, depth: int) -> Plan[list[Retrieval]]:
    names, legs = names_in(run.search.root), []
    for leg in legs_of(run.search.root):
        each = yield from prepare(run, leg, names[leg], depth, prefilter=clause(leg.query)[0] in VECTOR_QUERIES)
        if run.opensearch_version < (3, 0):  # a hybrid query had no inner hits yet
            each.query = without_inner_hits(each.query)
        each.body |= run.inherit(*EVERY_SEARCH, "indices_boost") | {"sort": ["_score", "_doc"], "track_scores": True}
        ask_for_groups(run, each.body)
        legs.append(each)
    return legs


def _rescored_pools(run: Run, legs: list[Retrieval], depth: int) -> Plan[Pools]:
    """A rescored search cannot be sorted. The same search, sorted and not rescored, tells its Lucene numbers."""
    numbering = [replace(leg, hits={}) for leg in legs]
    stages = [_within(stage, depth) for stage in as_list(run.search.body["rescore"])]
    for leg in legs:
        leg.body = {key: value for key, value in leg.body.items() if key != "sort"} | {"rescore": stages}
    pools = yield from retrieve_by_shard(run, [*legs, *numbering])
    docs = {hit.key: hit.doc for shard in pools for hits in shard[len(legs) :] for hit in hits}
    return [
        [[hit._replace(doc=docs.get(hit.key, 0)) for hit in hits] for hits in shard[: len(legs)]] for shard in pools
    ]


def _within(stage: Any, depth: int) -> Json:
    """The engine rescores no more than it collected."""
    window = as_int(as_object(stage, "rescore").get("window_size", 10), "window_size")
    return dict(stage, window_size=min(window, depth))


def _ranked(leg: Retrieval, shards: Sequence[Sequence[Candidate]]) -> Ranked:
    return replace(leg.ranked(), scores={hit.key: hit.score for hit in pooled(shards)})
