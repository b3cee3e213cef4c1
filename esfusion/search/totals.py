"""Counts the match set without a search of its own.

If only one leg has more matches than it returns, that leg counts them as it goes. What is missing is the number of
the other legs' hits that it does not match.
"""

from collections.abc import Hashable, Iterable, Sequence

from esfusion.search.legs import Retrieval
from esfusion.search.session import Run
from esfusion.wire import Json


def start_counting(run: Run, legs: Sequence[Retrieval | None]) -> Retrieval | None:
    """Has that leg count, if there is one. None stands for a compound."""
    lexical = [leg for leg in legs if not leg or not leg.by_hits]
    counter = lexical[0] if len(lexical) == 1 and run.counts_up_to is not False else None
    if not counter or "rescore" in counter.body or "collapse" in counter.body:
        return None
    counter.body["track_total_hits"] = run.counts_up_to
    return counter


def uncounted(counter: Retrieval, legs: Iterable[Retrieval | None]) -> list[Hashable]:
    """The hits that the counting leg did not return, though it may match them."""
    return list(
        dict.fromkeys([key for leg in legs if leg and leg.by_hits for key in leg.hits if key not in counter.hits])
    )


def total_of(run: Run, counter: Retrieval, unmatched: int) -> Json | None:
    if not counter.total or run.failed_legs:
        return None
    limit, total = run.counts_up_to, counter.total["value"] + unmatched
    if counter.total["relation"] == "gte" or (limit is not True and total > limit):
        return {"value": int(limit), "relation": "gte"}
    return {"value": total, "relation": "eq"}
