"""One fused search, from its job to its response."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from esfusion.ranking.lists import Ranked
from esfusion.ranking.refine import Head, head_of, refine
from esfusion.ranking.scoring import calibrate, fuse, screen
from esfusion.search.compat.elasticsearch import copy_retrievers, copy_sum
from esfusion.search.compat.opensearch import copy_hybrid
from esfusion.search.consistency import run_consistently
from esfusion.search.job import Job
from esfusion.search.processors import oversampled, trimmed
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Watcher, reporting
from esfusion.search.results.preview import Preview, can_preview, preview
from esfusion.search.results.result_set import ResultSet, Unrefined, result_set
from esfusion.search.results.views import cluster_applies_min_score, depends_on_order, show
from esfusion.search.retrieval.completion import complete
from esfusion.search.retrieval.details import Details, fetch_details
from esfusion.search.retrieval.own_legs import Fusion, Retrieved, outermost_fusion, retrieve_legs
from esfusion.search.retrieval.rerank import rerank
from esfusion.search.retrieval.stages import apply_stage
from esfusion.search.session import Session, SubSearch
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
    legs = yield from retrieve_legs(session, fusion)
    fused = yield from _fuse(session, fusion, legs)
    head = _head_to_refine(job, fusion, fused)
    early = yield from _preview(session, fusion, legs, fused, head)
    ranked, details = yield from _refine(session, fusion, legs, fused, head, early.searches if early else ())
    ranked, details = yield from _reorder(session, fusion, legs, calibrate(job.profile, ranked), details)
    results = yield from _result_set(session, fusion, legs, ranked, _unrefined(job, fusion, fused, head))
    page = early.page(session, results, details) if early else None
    return (yield from show(session, results, details, page))


def _head_to_refine(job: Job, fusion: Fusion, fused: Ranked) -> Head | None:
    """Returns the candidates that get a second look. None do if their order cannot show, as under a sort by price."""
    return head_of(job.profile, fused) if _order_matters(job, fusion) else None


def _order_matters(job: Job, fusion: Fusion) -> bool:
    return bool(depends_on_order(job) or fusion.stages or fusion.node.min_score)


def _unrefined(job: Job, fusion: Fusion, fused: Ranked, head: Head | None) -> Unrefined | None:
    if not head or fusion.stages or job.profile.rerank or job.profile.probability:
        return None
    keys = set(head.keys)
    rest = (score for key, score in fused.scores.items() if key not in keys)
    return Unrefined(next(iter(fused.scores.values())), next(rest, 0.0))


def _preview(
    session: Session, fusion: Fusion, legs: Retrieved, fused: Ranked, head: Head | None
) -> Plan[Preview | None]:
    """Returns the searches that can go along with the trip that refines, in place of a last trip."""
    job = session.job
    unrefined = _unrefined(job, fusion, fused, head)
    changes_the_set = job.profile.most_per_value or _ends_with_list(job, fusion)
    if not (head and unrefined and can_preview(session)) or changes_the_set:
        return None
    return preview(session, (yield from _result_set(session, fusion, legs, fused, unrefined)), head.keys)


def _result_set(
    session: Session, fusion: Fusion, legs: Retrieved, ranked: Ranked, unrefined: Unrefined | None
) -> Plan[ResultSet]:
    ends = _ends_with_list(session.job, fusion)
    return replace((yield from result_set(session, legs.candidates, ranked, ends, legs.rescoring)), unrefined=unrefined)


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


def _refine(
    session: Session, fusion: Fusion, legs: Retrieved, fused: Ranked, head: Head | None, along: Sequence[SubSearch]
) -> Plan[tuple[Ranked, Details]]:
    """Takes a second look at the head, in a trip that the searches in `along` share."""
    if not head:
        return fused, legs.details
    details, evidence = yield from fetch_details(session, legs.candidates, legs.children, head, along)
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
