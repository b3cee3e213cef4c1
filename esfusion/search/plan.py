"""One fused search, from its job to its response."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from esfusion import tracing
from esfusion.fusion.ranking import is_flat
from esfusion.ranking.fuse import Head, Ranked, calibrate, fuse, head_of, screen, words_of
from esfusion.request.search import Leg
from esfusion.search.compat.elasticsearch import copy_retrievers, copy_sum
from esfusion.search.compat.opensearch import copy_hybrid
from esfusion.search.cutoff import cut_off, probes_for
from esfusion.search.documents import note_large_fields, read_more, read_vectors
from esfusion.search.index_info import look_up
from esfusion.search.legs import Candidates, run_legs
from esfusion.search.page import Page, fetch_page, respond
from esfusion.search.processors import oversampled, trimmed
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Report
from esfusion.search.result_set import ResultSet, page_spec, result_set
from esfusion.search.retrievers import apply_stage, evaluate, rerank
from esfusion.search.session import SAFE_NAMING, Attempt, Job, LearntQuirk, Session, Stale, WrongNames
from esfusion.search.trips import Trips, choose_trips
from esfusion.wire import Json, Plan, Refused, together

if TYPE_CHECKING:
    from esfusion.ranking.refine import Evidence

T = TypeVar("T")
_QUICK_ATTEMPTS = 2


def fused_search(session: Session) -> Plan[Json]:
    """Answers a search under one of esfusion's own profiles. `compat/` has the engines' own versions of this."""
    job = session.job
    trips = choose_trips(job, session.attempt, may_be_shallow=True)

    # The first trip runs the legs, and each gives a ranked list. The query is embedded while the lexical leg runs.
    candidates, lists = yield from retrieve(session, trips)
    if trips.is_shallow and _depth_may_matter(job, *lists):
        trips = choose_trips(job, session.attempt)
        candidates, lists = yield from retrieve(session, trips)

    # Each of these takes a trip only for scores or documents that the legs did not bring.
    ranked = yield from _fuse(session, trips, candidates, lists)
    candidates, ranked = yield from _rescore_best(session, trips, candidates, ranked)
    candidates, ranked = yield from _rerank(session, trips, candidates, calibrate(job.profile, ranked))

    # The last trip sorts, boosts, aggregates and fetches the page. A plain first page needs none.
    results = yield from result_set(session, trips, candidates, ranked)
    page = yield from fetch_page(session, results.candidates, page_spec(job, trips, results))
    if not trips.keeps_fused_scores:
        return respond(session, candidates, ranked, page, format_score=None)
    return respond(session, candidates, ranked, _with_fused_scores(job, results, page), format_score=float)


def retrieve(session: Session, trips: Trips) -> Plan[tuple[Candidates, list[Ranked]]]:
    """Runs the legs, and returns a list for each child of the fusion. An added leg loses its far neighbours."""
    job, lists = session.job, []
    plans: list[Plan[Any]] = [run_legs(session, trips.legs, trips.naming)]
    if job.search.syntax == "text" and job.text_rule and trips.rules[-1].finds_floor and not job.adds_no_documents:
        plans.append(probes_for(job.text_rule.embedder, words_of(trips.traits)))
    candidates, *probes = yield from together(plans, len(plans))
    for child in trips.fusion.children:
        if isinstance(child, Leg):
            lists.append(candidates.list_of(job, child))
        else:
            lists.append((yield from evaluate(session, candidates, child)))
    if job.search.syntax == "text":
        candidates, lists[-1] = yield from cut_off(session, candidates, lists[-1], *probes)
    best = (next(iter(each.scores.values()), 0.0) for each in lists)
    session.report.best_scores = {leg.id: score for leg, score in zip(trips.traits, best, strict=True)}
    return candidates, lists


def _depth_may_matter(job: Job, lexical: Ranked, added: Ranked) -> bool:
    """Tells whether further neighbours could join a text search's results, or weighing will not decide their order."""
    has_far_hits = lexical.scores and added.notes.get("hits", job.profile.refine) < len(added.scores)
    is_cut = len(added.scores) == job.profile.refine and not has_far_hits
    return is_cut or (len(lexical.scores) == job.profile.refine and (not added.scores or is_flat(added.scores)))


def _fuse(session: Session, trips: Trips, candidates: Candidates, lists: Sequence[Ranked]) -> Plan[Ranked]:
    profile = session.job.profile
    group_of = partial(candidates.group_of, field_name=profile.dedup_by) if profile.dedup_by else None
    screened = screen(profile, lists, trips.traits, trips.rules, group_of)
    _, completed = yield from read_more(session, trips, candidates, (), screened.missing, find_unseen=False)
    return fuse(profile, session.job.search.names[trips.fusion], screened, completed)


def _rescore_best(
    session: Session, trips: Trips, candidates: Candidates, fused: Ranked
) -> Plan[tuple[Candidates, Ranked]]:
    """Takes the second look that a profile's `refine` asks for."""
    head = head_of(session.job.profile, fused, trips.traits) if trips.order_matters else None
    if not head:
        return candidates, fused
    from esfusion.ranking.refine import refine

    candidates, evidence = yield from gather_evidence(session, trips, candidates, head)
    note_large_fields(session, evidence.sources)
    traits = [leg._replace(vector=session.vectors.numbers_of(leg.vector)) for leg in trips.traits]
    return candidates, refine(session.job.profile, fused, traits, head, evidence)


def gather_evidence(
    session: Session, trips: Trips, candidates: Candidates, head: Head
) -> Plan[tuple[Candidates, "Evidence"]]:
    from esfusion.ranking.refine import Evidence

    candidates, completed = yield from read_more(session, trips, candidates, head.keys, head.missing, find_unseen=True)
    field = next((leg.dense_field for leg in trips.children if leg and leg.dense_field), None)
    vectors = (yield from read_vectors(session, candidates, head.keys, field)) if field else None
    return candidates, Evidence({key: candidates.source_of(key) for key in head.keys}, completed, vectors)


def _rerank(session: Session, trips: Trips, candidates: Candidates, ranked: Ranked) -> Plan[tuple[Candidates, Ranked]]:
    """Applies the retrievers around the fusion and then the profile's reranker, each with its threshold."""
    ranked, reranker = ranked.at_least(trips.fusion.min_score), session.job.profile.rerank
    for stage in trips.stages:
        ranked = (yield from apply_stage(session, candidates, stage, ranked)).at_least(stage.min_score)
    if reranker and trips.order_matters:
        candidates, ranked = yield from rerank(session, candidates, ranked, reranker, trips.min_fused_score)
    return candidates, ranked.at_least(trips.min_fused_score)


def _with_fused_scores(job: Job, results: ResultSet, page: Page) -> Page:
    """Gives the page its best score, and each hit its sort value if the request sorts by score."""
    is_filtered = "post_filter" in job.view.features
    best: float | None = results.listed.get(next(iter(page.hits if is_filtered else results.listed), None), 0.0)
    if is_filtered and job.view.start:  # only the cluster knows the best hit that passed
        best = page.max_score
    hits = page.hits
    if job.view.sort:
        hits = {key: hit | {"sort": [results.listed.get(key, 0.0)]} for key, hit in hits.items()}
    return replace(page, hits=hits, max_score=best if hits else None)


def run_job(job: Job, vectors: QueryVectors, watcher: Callable[[Report], None] | None = None) -> Plan[Json]:
    """Returns a job's response, and hands its report to the watcher and the current span however it ends."""
    copy = {"hybrid": copy_hybrid, "sum": copy_sum}.get(job.search.root.kind, copy_retrievers)
    report, started = Report(job.profile), time.perf_counter()
    try:
        sampled = oversampled(job) if job.pipeline.oversampling else job
        run = copy if job.profile.mode == "compat" else fused_search
        response, session = yield from until_consistent(sampled, run, vectors, report)
        response = trimmed(job, response) if job.pipeline.trimming else response
        report.outcome = "partial" if session.health.is_partial else "ok"
        return response
    except GeneratorExit:
        report.outcome = "abandoned"
        raise
    finally:
        report.seconds = time.perf_counter() - started
        if watcher:
            watcher(report)
        if tracing.is_on():
            tracing.describe({f"esfusion.{key}": value for key, value in report.fields().items()})


def until_consistent(
    job: Job, run: Callable[[Session], Plan[T]], vectors: QueryVectors, report: Report | None = None
) -> Plan[tuple[T, Session]]:
    """Runs attempts until one holds, and returns its result and its session."""

    for _ in range(_QUICK_ATTEMPTS):
        try:
            result, session = yield from _attempt(job, run, vectors, report, is_last=False)
        except Stale:
            continue
        except Refused as refusal:
            if refusal.reply.status != 400:
                raise
            break
        if session.health.was_refused:
            break
        return result, session
    else:
        return (yield from _attempt(job, run, vectors, report, is_last=True))

    # The cluster may have refused something remembered, so the search gets the chance that a new process would give.
    old = job.index
    index = yield from look_up(old.facts.afresh(), job.search, job.config, old.rule)
    index = replace(index, pipeline=old.pipeline, vector_indices=old.vector_indices, is_behind=old.is_behind)
    result, session = yield from _attempt(replace(job, index=index), run, vectors, report, is_last=True)
    if index.engine == job.index.engine and not session.health.was_refused:
        index.facts.put(SAFE_NAMING, session.attempt.naming)
    return result, session


def _attempt(
    job: Job, run: Callable[[Session], Plan[T]], vectors: QueryVectors, report: Report | None, is_last: bool
) -> Plan[tuple[T, Session]]:
    while True:
        session = Session(job, Attempt.at(job, is_last), vectors, report)
        try:
            return (yield from run(session)), session
        except LearntQuirk:
            continue
        except WrongNames:
            job.index.facts.put(SAFE_NAMING, session.attempt.by_id)
            raise
