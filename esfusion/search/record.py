"""Retrieves a search's legs for tuning, in place of answering it."""

from dataclasses import replace
from itertools import chain

from esfusion.engines.documents import DocKey
from esfusion.errors import EsfusionError
from esfusion.ranking.fuse import Head, Ranked, words_of
from esfusion.ranking.recording import Documents, Recording
from esfusion.search.cutoff import cut_off, probes_for
from esfusion.search.documents import read_more
from esfusion.search.plan import gather_evidence, retrieve, until_consistent
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.session import Job, Session
from esfusion.search.trips import choose_trips
from esfusion.wire import Plan

_AT_ONCE = 500  # documents


def record_job(job: Job, documents: Documents) -> Plan[Recording]:
    """Returns each leg's hits and its scores for all the other candidates, and keeps their documents."""

    def record(session: Session) -> Plan[Recording]:
        trips = choose_trips(job, session.attempt)
        trips = replace(trips, naming=session.attempt.by_id, legs=[leg.but(fetches=0) for leg in trips.legs])
        candidates, lists = yield from retrieve(session, trips)
        keys = list(dict.fromkeys(chain.from_iterable(ranked.scores for ranked in lists)))
        missing = {place: [key for key in keys if key not in each.scores] for place, each in enumerate(lists)}
        _, completed = yield from read_more(session, trips, candidates, (), missing, find_unseen=True)
        new = [key for key in keys if key not in documents.sources] if documents.wanted else []
        for start in range(0, len(new), _AT_ONCE):
            head = Head(new[start : start + _AT_ONCE], {})
            _, evidence = yield from gather_evidence(session, trips, candidates, head)
            documents.keep(evidence, trips.traits)
        far = unmatched = set[DocKey]()
        if job.search.syntax == "text" and job.text_rule:  # it only marks these, since a profile may let them in
            probes = yield from probes_for(job.text_rule.embedder, words_of(trips.traits))
            far = set((yield from cut_off(session, candidates, lists[-1], probes))[1].outside)
            unmatched = candidates.by_meaning(job) if job.search.requires_every_word else unmatched
        lists = [Ranked(ranked.name, ranked.scores, None) for ranked in lists]
        return Recording(documents, trips.traits, lists, trips.stated_weights, completed, far, unmatched)

    recording, session = yield from until_consistent(job, record, QueryVectors())
    if session.health.is_partial:  # a list that lacks a shard would pass for a poor ranking
        shards = session.health.response_keys(0)["_shards"]
        raise EsfusionError(f"{session.facts.target} answered only in part: {shards}")
    return recording
