"""Counts the documents that a search matches, for `hits.total`.

The last trip can always count them. But if only one leg has more matches than it returns, that leg counts its own as it
goes, and all that is missing is the number of the other legs' hits that it does not match. A trip that is made anyway
tells that, so the total then costs no search.
"""

from collections.abc import Collection, Sequence

from esfusion.engines.documents import DocKey
from esfusion.search.job import Job
from esfusion.search.retrieval.candidates import Candidates, LegResult
from esfusion.search.retrieval.legs import LegSpec
from esfusion.wire import Json


def with_counting(job: Job, legs: Sequence[LegSpec]) -> list[LegSpec]:
    """Returns the legs, of which the only one with further matches counts them."""
    open_ended = [leg for leg in legs if not leg.matches_only_its_hits]
    if len(open_ended) != 1 or open_ended[0].rescore or open_ended[0].collapse_on:
        return list(legs)
    return [leg.but(counts_up_to=job.counts_up_to) if leg in open_ended else leg for leg in legs]


def counting_leg(candidates: Candidates) -> LegResult | None:
    return next((leg for leg in candidates.legs if leg.total), None)


def uncounted(candidates: Candidates) -> list[DocKey]:
    """Returns the hits that the counting leg did not return, though it may match them."""
    counter = counting_leg(candidates)
    found = (key for leg in candidates.legs if leg.spec.matches_only_its_hits for key in leg.hits)
    return [key for key in dict.fromkeys(found) if key not in counter.hits] if counter else []


def total_from_legs(job: Job, candidates: Candidates, also_matched: Collection[DocKey]) -> Json | None:
    """Returns the total, given which of the `uncounted` hits the counting leg matches. None if no leg counted."""
    counter = counting_leg(candidates)
    if not counter or not counter.total or any(leg.failed for leg in candidates.legs):
        return None
    unmatched = [key for key in uncounted(candidates) if key not in also_matched]
    if counter.total["relation"] == "gte":
        return {"value": int(job.counts_up_to), "relation": "gte"}
    return capped(job, counter.total["value"] + len(unmatched))


def capped(job: Job, count: int) -> Json | None:
    """Returns a count as the caller's `track_total_hits` wants it."""
    limit = job.counts_up_to
    if limit is False:
        return None
    return (
        {"value": count, "relation": "eq"} if limit is True or count <= limit else {"value": limit, "relation": "gte"}
    )


def as_int(total: Json | None) -> int:
    """Returns a total in the form of `rest_total_hits_as_int`."""
    return int(total["value"]) if total else -1
