"""Weighs each leg by how much it knows about one query, and adds up the legs' votes for the best hits.

Every signal is a ratio within the hits themselves, so it has no unit of any model, analyzer or boost. And since nothing
is remembered, every process gives a search the same weights, and no caller's depend on another's documents.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esfusion.fusion.neighbours import Likeness, behind_neighbours, cosines_to, impute_median, like_the_best
from esfusion.fusion.wording import is_one_word, wording_in

Column = NDArray[np.float64]  # a number for each of the best hits


class Constants(NamedTuple):
    """Fitted to seven collections under three models. `python -m benchmarks.weighing` shows what each is worth.

    Tuned profiles hold `weigh: true` and must rank as they were measured, so other values need another setting.
    """

    drop: float = 2.4  # a lexical leg's log weight, for each share of its best score that its list falls by
    lead: float = 0.55  # a kNN leg's log weight, for each log of its best hit's lead
    cohesion: float = 0.85  # and for each deviation by which its hits are more alike than the others
    below: float = 0.5  # of a hit's distance below a kNN leg's list, the share that counts against it
    curve: float = 1.9  # how much more a kNN leg's best hits get than their share
    lift: float = 0.5  # how much of the way to its better neighbours a hit moves
    feedback: float = 1.3  # for likeness to a lexical leg's best hits
    words: float = 0.085  # for holding the query's words
    pairs: float = 0.042  # and its pairs of words
    whole: float = 1.0  # for holding all its words, times the share of the lexical leg's hits that do


FITTED = Constants()
_USUAL_DROP = 0.55
_ENOUGH_HELD = 0.45
_LEAD_RANGE = (0.2, 5.0)
_FURTHEST_BELOW = 0.3
_AGREES = 0.9  # the least correlation of cosines with a leg's scores


class Votes(NamedTuple):
    """One leg's say."""

    weight: float
    why: str
    values: Column  # before the weight
    bonus: Column | float = 0.0  # what it adds from the hits' texts and vectors, whatever its weight for this query


def lexical_votes(
    values: Column,
    listed: NDArray[np.bool_],
    drop: float | None,
    query: str,
    texts: Sequence[str],
    likeness: Likeness | None,
    by: Constants,
) -> Votes:
    """Returns the votes of a leg whose scores start at 0.

    `drop` is the share of its best score that its list falls by, or None if it has few matches. Words that pick out a
    few documents give a steep list, and words that many documents hold give a flat one.
    """
    wording = wording_in(texts, query)
    # A brand or a category gives a flat list too. Its documents then belong ahead of those that merely seem near.
    is_whole = (wording.share == 1) | (listed & is_one_word(query))
    bonus = impute_median(by.words * wording.words + by.pairs * wording.pairs, wording.has_text)
    bonus = bonus + impute_median(by.whole * is_whole * is_whole[listed].mean(), wording.has_text | listed)
    if likeness:
        bonus = bonus + by.feedback * impute_median(like_the_best(values, likeness), likeness.has_vector)
    if drop is not None:
        why = f"its scores fall by {drop:.0%} within its best hits, where {_USUAL_DROP:.0%} is usual"
        return Votes(math.exp(by.drop * (drop - _USUAL_DROP)), why, values, bonus)
    weight, held = math.exp(by.drop * (1 - _USUAL_DROP)), float(wording.share[listed].max())
    if not 0 < held < _ENOUGH_HELD:  # with none of the words as typed, the analyzer knows something that this does not
        return Votes(weight, "few documents match it", values, bonus)
    trust = (held / _ENOUGH_HELD) ** 4  # a small catalogue has few matches even for "with"
    why = f"few documents match it, and those hold at most {held:.0%} of the query"
    return Votes(weight * trust, why, values, bonus * trust)


def vector_votes(
    values: Column, listed: NDArray[np.bool_], likeness: Likeness | None, query: Sequence[float] | None, by: Constants
) -> Votes:
    """Returns the votes of a kNN leg. The pairs among all legs' hits show how far cosines vary by chance.

    A model that does not understand a query puts its best hit barely ahead, and finds documents that share nothing.
    """
    curved = by.curve * values**2
    found = listed & likeness.has_vector if likeness else listed
    count = int(found.sum())
    if not likeness or count < 2:
        return Votes(1.0, "too few hits have vectors to tell", values + curved)
    cohesion = float(found @ likeness.alike @ found) / (count * (count - 1))
    log_weight = by.cohesion * cohesion
    why = f"its hits are {cohesion:.1f} deviations more alike than the others, where 0.2 is usual"
    if (cosines := _cosines(likeness, query, found, values)) is not None:
        above = cosines - cosines[found].min()
        lead = min(max(float(above[found].max()) / likeness.spread, _LEAD_RANGE[0]), _LEAD_RANGE[1])
        log_weight += by.lead * math.log(lead)
        why = f"its best hit leads its last by {lead:.1f} deviations, where 1.2 is usual, and {why}"
        below = np.minimum(np.maximum(above / above[found].sum(), -_FURTHEST_BELOW), 0.0)
        values = values + by.below * below * likeness.has_vector
    lifted = by.lift * impute_median(behind_neighbours(values, likeness), likeness.has_vector)
    return Votes(math.exp(log_weight), why, values + curved + lifted)


def _cosines(
    likeness: Likeness, query: Sequence[float] | None, found: NDArray[np.bool_], values: Column
) -> Column | None:
    """Returns each hit's cosine to the query, unless the leg ranks by something else, such as a hit's best passage."""
    cosines = cosines_to(query, likeness) if query else None
    if cosines is None:
        return None
    ours, theirs = (each - each.sum() / each.size for each in (cosines[found], values[found]))
    return cosines if ours @ theirs > _AGREES * math.sqrt((ours @ ours) * (theirs @ theirs)) else None
