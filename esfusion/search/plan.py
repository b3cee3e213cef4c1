"""One fused search, from its job to its response."""

from collections.abc import Callable
from functools import partial

from esfusion.ranking.lists import Ranked
from esfusion.ranking.refine import head_of, refine
from esfusion.ranking.scoring import calibrate, fuse, screen
from esfusion.search.compat.elasticsearch import copy_retrievers, copy_sum
from esfusion.search.compat.opensearch import copy_hybrid
from esfusion.search.consistency import run_consistently
from esfusion.search.job import Job
from esfusion.search.processors import oversampled, trimmed
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Watcher, reporting
from esfusion.search.results.result_set import result_set
from esfusion.search.results.views import cluster_applies_min_score, depends_on_order, last_rank_shown, show
from esfusion.search.retrieval.completion import complete
from esfusion.search.retrieval.details import Details, fetch_details
from esfusion.search.retrieval.own_legs import Fusion, Retrieved, outermost_fusion, retrieve_legs
from esfusion.search.retrieval.rerank import rerank
from esfusion.search.retrieval.stages import apply_stage
from esfusion.search.session import Session
from esfusion.wire import Json, Plan


def run_job(job: Job, vectors: QueryVectors | None = None, watcher: Watcher | None = None) -> Plan[Json]:
    """Returns a job's response. `vectors` are those that its legs still wait for."""
    with reporting(job.profile.name, watcher) as report:
        response, session = yield from run_consistently(oversampled(job), _search_for(job), vectors, report)
        response = trimmed(job, response)
        report.finish(session.health.is_partial)
        return response


def _search_for(job: Job) -> Callable[[Session], Plan[Json]]:
    if job.profile.mode != "compat":
        return fused_search
    return {"hybrid": copy_hybrid, "sum": copy_sum}.get(job.search.root.kind, copy_retrievers)


def fused_search(session: Session) -> Plan[Json]:
    """Answers a search under one of esfusion's own profiles."""
    job, fusion = session.job, outermost_fusion(session.job)
    legs = yield from retrieve_legs(session, fusion, will_refine=_order_matters(job, fusion))
    fused = yield from _fuse(session, fusion, legs)
    ranked, details = yield from _refine(session, fusion, legs, fused)
    ranked, details = yield from _reorder(session, fusion, legs, calibrate(job.profile, ranked), details)
    ends = _ends_with_list(job, fusion)
    results = yield from result_set(session, legs.candidates, ranked, ends, legs.rescoring, last_rank_shown(job))
    return (yield from show(session, results, details))


def _order_matters(job: Job, fusion: Fusion) -> bool:
    """Tells whether the fused order can show. Under a sort by price it cannot, and is not worth refining."""
    return bool(depends_on_order(job) or fusion.stages or fusion.node.min_score)


def _ends_with_list(job: Job, fusion: Fusion) -> bool:
    """Tells whether a cascade or a threshold leaves out the matches that are not in the fused list."""
    thresholds = (fusion.node.min_score, _least_fused_score(job), *(stage.min_score for stage in fusion.stages))
    has_threshold = any(least and least > 0 for least in thresholds)
    return has_threshold or job.profile.rule.method == "cascade" or any(stage.ends_list for stage in fusion.stages)


def _least_fused_score(job: Job) -> float | None:
    return None if cluster_applies_min_score(job) else job.body.get("min_score")


def _fuse(session: Session, fusion: Fusion, legs: Retrieved) -> Plan[Ranked]:
    """Combines the legs' lists, after a trip for missing scores if the profile needs them."""
    profile = session.job.profile
    group_of = partial(legs.candidates.group_of, field_name=profile.dedup_by) if profile.dedup_by else None
    lists = screen(profile, legs.lists, fusion.traits, fusion.rules, group_of)
    completed = yield from complete(session, legs.candidates, legs.children, lists.missing)
    fused = fuse(profile, fusion.names[fusion.node], lists, completed.by_place)
    fused = fused.noting(method=profile.rule.method, depth=profile.depth)
    return fused.noting(not_completed=completed.skipped) if completed.skipped else fused


def _refine(session: Session, fusion: Fusion, legs: Retrieved, fused: Ranked) -> Plan[tuple[Ranked, Details]]:
    """Takes a second look at the best candidates, after a trip for whatever the legs did not bring."""
    head = head_of(session.job.profile, fused, fusion.traits) if _order_matters(session.job, fusion) else None
    if not head:
        return fused, legs.details
    details, evidence = yield from fetch_details(session, legs.candidates, legs.children, head, legs.details)
    if details.not_completed:
        fused = fused.noting(not_completed={**fused.notes.get("not_completed", {}), **details.not_completed})
    return refine(session.job.profile, fused, fusion.traits, head, evidence), details


def _reorder(
    session: Session, fusion: Fusion, legs: Retrieved, ranked: Ranked, details: Details
) -> Plan[tuple[Ranked, Details]]:
    """Applies the retrievers around the fusion and then the profile's reranker, each with its threshold."""
    job, ranked = session.job, ranked.at_least(fusion.node.min_score)
    for stage in fusion.stages:
        ranked = yield from apply_stage(session, legs.candidates, stage, ranked, fusion.names[stage])
        ranked = ranked.at_least(stage.min_score)
    if job.profile.rerank and _order_matters(job, fusion):
        ranked, details = yield from rerank(session, legs.candidates, ranked, details, job.profile.rerank)
    return ranked.at_least(_least_fused_score(job)), details
