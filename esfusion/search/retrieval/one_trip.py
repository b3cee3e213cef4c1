"""Has the legs bring their best documents and count the matches, so that a first page needs no other trip."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, islice

from esfusion.engines.documents import BY_ID
from esfusion.responses import with_source_opened
from esfusion.search import totals
from esfusion.search.consistency import Stale
from esfusion.search.retrieval.bulky import known_bulky, source_without
from esfusion.search.retrieval.candidates import Candidates, Failures, retrieve
from esfusion.search.retrieval.details import Details
from esfusion.search.retrieval.legs import LegSpec
from esfusion.search.session import Session
from esfusion.syntax.queries import without_inner_hits
from esfusion.syntax.tree import Leg
from esfusion.wire import Json, Plan, Refused, Reply

_MOST_DOCUMENTS = 24  # beyond this, reading those that miss the page costs more than a trip
_PLAIN = frozenset({"from", "size", "_source", "track_total_hits", "timeout", "stats", "pit"})
_MATCHED = "esfusion:matched"


def fits_one_trip(session: Session, legs: Sequence[LegSpec]) -> bool:
    """Tells whether a search is so shallow that its legs may as well fetch all their hits for the caller."""
    job = session.job
    is_flat = all(isinstance(child, Leg) for child in job.search.root.children)
    is_shallow = job.search.size() > 0 and sum(leg.size for leg in legs) <= _MOST_DOCUMENTS
    is_plain = job.body.keys() <= _PLAIN and not (
        job.annotates_hits or job.pipeline.on_hits or job.search.boosts or job.scrolls
    )
    has_plain_legs = not any(leg.min_score is not None or leg.collapse_on or leg.group_fields for leg in legs)
    return is_flat and is_shallow and is_plain and has_plain_legs and not session.attempt.is_last


def retrieve_with_documents(
    session: Session, legs: Sequence[LegSpec], as_error: Callable[[Failures], Reply] | None = None
) -> Plan[tuple[Candidates, Details]]:
    """Runs the legs of a shallow search so that they fetch all their hits, as the caller wants them."""
    job = session.job
    legs = [leg.but(fetches=leg.size, source=job.body.get("_source")) for leg in totals.with_counting(job, legs)]
    candidates, details = yield from _retrieve(session, legs, as_error)
    return candidates, replace(details, sources_are_filtered=True)


def retrieve_with_best(session: Session, legs: Sequence[LegSpec]) -> Plan[tuple[Candidates, Details]]:
    """Runs the legs so that each fetches the hits that weighing reads."""
    best, left_out = session.job.profile.refine, known_bulky(session.job, legs)
    legs = [leg.but(fetches=min(best, leg.size), source=source_without(left_out)) for leg in legs]
    candidates, details = yield from _retrieve(session, legs)
    return candidates, replace(details, left_out=left_out)


def total_of(session: Session, candidates: Candidates) -> Json | None:
    """Returns the total, if one leg has counted its matches and the others have marked those among their hits."""
    counter = totals.counting_leg(candidates)
    if not counter or not all(leg is counter or leg.spec.post_filter for leg in candidates.legs):
        return None
    marked = {
        key for leg in candidates.legs for key, hit in leg.hits.items() if _MATCHED in hit.get("matched_queries", ())
    }
    return totals.total_from_legs(session.job, candidates, marked)


def _retrieve(
    session: Session, legs: Sequence[LegSpec], as_error: Callable[[Failures], Reply] | None = None
) -> Plan[tuple[Candidates, Details]]:
    attempt = session.attempt
    names_no_others = all(leg.fetches == leg.size and not leg.group_fields for leg in legs)
    naming = attempt.by_id if names_no_others else attempt.naming
    try:
        candidates = yield from retrieve(session, _marking(legs), naming, as_error)
    except Refused:
        if not session.health.may_degrade:
            raise
        # The counting leg's query may have failed the others, which can answer without it.
        candidates = yield from retrieve(session, legs, naming, as_error)
    fetched = (islice(leg.hits.items(), leg.spec.fetches) for leg in candidates.legs)
    documents = {key: with_source_opened(hit) for key, hit in chain.from_iterable(fetched)}
    if not naming.is_id and len(BY_ID.by_key(list(documents.values()))) < len(documents):
        raise Stale  # one was written between two legs' searches, and has two sequence numbers
    return candidates, Details(documents, total=total_of(session, candidates))


def _marking(legs: Sequence[LegSpec]) -> Sequence[LegSpec]:
    """Returns the legs with a filter that lets every hit pass, and marks those that the counting leg matches."""
    counter = next((leg for leg in legs if leg.counts_up_to is not False), None)
    # Marks are scored by one shard's statistics and the leg may not be, so they cannot apply its threshold.
    if not counter or counter.min_score is not None:
        return legs
    counted = without_inner_hits(counter.query)
    marks = {"bool": {"filter": {"match_all": {}}, "should": {"bool": {"filter": counted, "_name": _MATCHED}}}}
    return [leg if leg is counter else leg.but(post_filter=marks) for leg in legs]
