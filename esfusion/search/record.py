"""Retrieves a search's legs for tuning, in place of answering it."""

from itertools import chain

from esfusion.engines.documents import DocKey
from esfusion.errors import EsfusionError
from esfusion.ranking.lists import Ranked
from esfusion.ranking.recording import Documents, Recording
from esfusion.ranking.refine import Head
from esfusion.search.consistency import run_consistently
from esfusion.search.cutoff.cut import cut_off
from esfusion.search.job import Job
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Report
from esfusion.search.retrieval.completion import complete
from esfusion.search.retrieval.details import Details, fetch_details
from esfusion.search.retrieval.own_legs import Fusion, Retrieved, outermost_fusion, retrieve_legs
from esfusion.search.session import Session
from esfusion.syntax.tree import Leg
from esfusion.wire import Plan

_AT_ONCE = 500  # documents


def record_job(job: Job, documents: Documents, vectors: QueryVectors | None) -> Plan[Recording]:
    """Returns each leg's hits and its scores for all the other candidates, and keeps their documents."""

    def record(session: Session) -> Plan[Recording]:
        fusion = outermost_fusion(job)
        legs = yield from retrieve_legs(session, fusion, by_id=True)
        keys = list(dict.fromkeys(chain.from_iterable(ranked.scores for ranked in legs.lists)))
        missing = {place: [key for key in keys if key not in each.scores] for place, each in enumerate(legs.lists)}
        completed = yield from complete(session, legs.candidates, legs.children, missing, tell_unseen=True)
        new = [key for key in keys if key not in documents.sources] if documents.wanted else []
        for start in range(0, len(new), _AT_ONCE):
            head = Head(new[start : start + _AT_ONCE], {})
            _, evidence = yield from fetch_details(session, legs.candidates, legs.children, head, Details())
            documents.keep(evidence, fusion.traits)
        lists = [Ranked(ranked.name, ranked.scores, None) for ranked in legs.lists]
        far = yield from _far(session, fusion, legs)
        return Recording(documents, fusion.traits, lists, fusion.stated_weights, completed.by_place, far)

    recording, session = yield from run_consistently(job, record, vectors, Report(job.profile.name))
    if session.health.is_partial:  # a list that lacks a shard would pass for a poor ranking
        raise EsfusionError(f"{job.target.name} answered only in part: {session.health.response_keys(0)['_shards']}")
    return recording


def _far(session: Session, fusion: Fusion, legs: Retrieved) -> Plan[dict[int, set[DocKey]]]:
    """Returns the hits that are beyond the cut-off, by the place of the added leg."""
    far = {}
    for place, leg in enumerate(fusion.node.children):
        if isinstance(leg, Leg) and leg.added_for:
            candidates, ranked = yield from cut_off(session, legs.candidates, leg, legs.lists[place])
            near = candidates.of(leg)
            far[place] = set(ranked.scores).difference(near.hits if near else ())
    return far
