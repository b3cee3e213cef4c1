"""Weighs each leg by how much it knows about one query, and adds up the legs' votes for the best hits.

Every signal is a ratio within the hits themselves, so it has no unit of any model, analyzer or boost. And since nothing
is remembered, every process gives a search the same weights, and no caller's depend on another's documents.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esfusion.fusion.neighbours import Likeness, behind_neighbours, cosines_to, for_all, like_the_best

Column = NDArray[np.float64]  # a number for each of the best hits


class Constants(NamedTuple):
    """Fitted to seven collections under three models. `python -m benchmarks.weighing` shows what each is worth.

    Tuned profiles hold `weigh: true` and must rank as they were measured, so other values need another setting.
    """

    drop: float = 3.7  # a lexical leg's log weight, for each share of its best score that its list falls by
    lead: float = 0.87  # a vector leg's log weight, for each log of its best hit's lead
    cohesion: float = 1.0  # and for each deviation by which its hits are more alike than the others
    vectors: float = -0.5  # its log weight where both of those are 0
    missed: float = 0.025  # what a leg takes from a hit that it did not return
    below: float = 0.5  # or, of a hit's distance below a vector leg's list, the share that counts
    curve: float = 1.25  # how much more a vector leg's best hits get than their share
    lift: float = 0.6  # how much of the way to its better neighbours a hit moves
    feedback: float = 0.9  # for likeness to a lexical leg's best hits
    company: float = 0.035  # for having a lexical leg's hits as neighbours


FITTED = Constants()
_USUAL_DROP = 0.55
_LEAD_RANGE = (0.2, 5.0)
_FURTHEST_BELOW = 0.3
_AGREES = 0.9  # the least correlation of cosines with a leg's scores


class Votes(NamedTuple):
    """One leg's say."""

    weight: float
    why: str
    values: Column  # before the weight
    smoothing: Column | float = 0.0  # what it adds by the hits' likeness, whatever its weight for this query


def lexical_votes(
    values: Column, listed: NDArray[np.bool_], drop: float, likeness: Likeness | None, by: Constants
) -> Votes:
    """Returns the votes of a leg whose scores start at 0. `drop` is the share of its best score that its list falls by.

    Words that pick out a few documents give a steep list, and words that many documents hold give a flat one.
    """
    values = values - by.missed * ~(listed | (values > 0))
    why = f"its scores fall by {drop:.0%} within its best hits, where {_USUAL_DROP:.0%} is usual"
    weight = math.exp(by.drop * (drop - _USUAL_DROP))
    if not likeness:
        return Votes(weight, why, values)
    smoothing = by.feedback * like_the_best(values, likeness) + by.company * (likeness.near @ listed)
    return Votes(weight, why, values, for_all(smoothing, likeness))


def vector_votes(
    values: Column, listed: NDArray[np.bool_], likeness: Likeness | None, query: Sequence[float] | None, by: Constants
) -> Votes:
    """Returns the votes of a kNN leg. The other legs' hits show what chance is on this index, and under this filter.

    A model that does not understand a query puts its best hit barely ahead, and finds documents that share nothing.
    """
    absent = ~(listed | (values > 0))
    found = listed & likeness.has_vector if likeness else listed
    count = int(found.sum())
    if not likeness or count < 2:
        return Votes(1.0, "too few hits have vectors to tell", values + by.curve * values**2 - by.missed * absent)
    cohesion = float(found @ likeness.alike @ found) / (count * (count - 1))
    log_weight, why = by.vectors + by.cohesion * cohesion, f"its hits are {cohesion:.1f} deviations more alike than all"
    cosines = _cosines(likeness, query, found, values)
    if cosines is None:
        values = values - by.missed * absent
    else:
        above = cosines - cosines[found].min()
        lead = min(max(float(above[found].max()) / likeness.spread, _LEAD_RANGE[0]), _LEAD_RANGE[1])
        log_weight += by.lead * math.log(lead)
        why = f"its best hit leads its last by {lead:.1f} deviations, where about 1 is usual, and {why}"
        below = np.clip(above / above[found].sum(), -_FURTHEST_BELOW, 0.0)
        values = values + by.below * below * (absent & likeness.has_vector)
    lifted = by.curve * np.maximum(values, 0.0) ** 2 + by.lift * for_all(behind_neighbours(values, likeness), likeness)
    return Votes(math.exp(log_weight), why, values + lifted)


def _cosines(
    likeness: Likeness, query: Sequence[float] | None, found: NDArray[np.bool_], values: Column
) -> Column | None:
    """Returns each hit's cosine to the query, unless the leg ranks by something else, such as a hit's best passage."""
    cosines = cosines_to(query, likeness) if query else None
    if cosines is None:
        return None
    ours, theirs = (each - each.sum() / each.size for each in (cosines[found], values[found]))
    return cosines if ours @ theirs > _AGREES * math.sqrt((ours @ ours) * (theirs @ theirs)) else None
