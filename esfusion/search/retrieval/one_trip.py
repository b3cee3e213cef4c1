"""A shallow search reads so few documents that its legs can fetch them, which saves the last trip."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from esfusion.search import totals
from esfusion.search.retrieval.candidates import Candidates, Failures, retrieve
from esfusion.search.retrieval.details import Details
from esfusion.search.retrieval.legs import LegSpec
from esfusion.search.session import Session
from esfusion.syntax.tree import Leg
from esfusion.wire import Plan, Reply

_MOST_DOCUMENTS = 24  # beyond this, reading those that miss the page costs more than a trip
_PLAIN = frozenset({"from", "size", "_source", "track_total_hits", "timeout", "stats", "pit"})
_MATCHED = "esfusion:matched"


def fits_one_trip(session: Session, legs: Sequence[LegSpec]) -> bool:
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
    """Runs the legs so that they also fetch their documents and count the matches."""
    legs = [replace(leg, fetches_documents=True) for leg in totals.with_counting(session.job, legs)]
    if counter := next((leg for leg in legs if leg.counts_up_to is not False), None):
        # This filter lets every hit pass, and marks those that the counting leg matches.
        marks = {"bool": {"should": [{"match_all": {}}, {"bool": {"filter": counter.query, "_name": _MATCHED}}]}}
        legs = [leg if leg is counter else replace(leg, post_filter=marks) for leg in legs]
    candidates = yield from retrieve(session, legs, session.attempt.by_id, as_error)

    marked = [key for key, hit in candidates.hits.items() if "matched_queries" in hit]
    documents = {
        key: {name: value for name, value in hit.items() if name not in ("sort", "matched_queries")}
        for key, hit in candidates.hits.items()
    }
    total = totals.total_from_legs(session.job, candidates, marked)
    return candidates, Details(documents, sources_are_filtered=True, total=total)
