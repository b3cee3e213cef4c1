"""Weighs each leg by how much it knows about one query, and adds up the legs' votes for the best hits.

Every signal is a ratio within the hits themselves, so it has no unit of any model, analyzer or boost. And since nothing
is remembered, every process gives a search the same weights, and no caller's depend on another's documents.

One signal is how much of the query's wording a hit holds, which BM25's one number does not tell. It needs no analyzer:
a word's first letters stand for its stem, and a long stem also counts for something inside a compound or an identifier.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

from esfusion.fusion.neighbours import Likeness, behind_neighbours, cosines_to, impute_median, like_the_best

Column = NDArray[np.float64]  # a number for each of the best hits

_MOST_CHARACTERS = 2000  # only this much of each hit's text is read
_MOST_WORDS = 16
_SHORTEST_WORD, _STEM, _AT_A_GAP = 4, 5, 4  # in letters
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so two characters stand for one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\W{_UNSPACED}]+")
_IS_LETTER = re.compile(rf"[^\W\d_{_UNSPACED}]").match
_GOES_ON = re.compile(rf"(?!e?s\b)[^\W\d_{_UNSPACED}]").match  # the word continues, and not just as a plural
_HAS_UNSPACED = re.compile(f"[{_UNSPACED}]").search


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


class Wording(NamedTuple):
    """Each has a value for each text."""

    words: NDArray[np.float64]  # a score for the query's words that it holds
    pairs: NDArray[np.float64]  # and one for its pairs of adjacent words
    share: NDArray[np.float64]  # of the query's letters that are in those words. NaN if the text is too long to tell
    has_text: NDArray[np.bool_]  # there is a text, and what was read is at least half of it


def is_one_word(query: str) -> bool:
    return len(query.split()) == 1 and not _HAS_UNSPACED(query)


def wording_in(texts: Sequence[str], query: str) -> Wording:
    """Compares each text with the query."""
    words = _WORD.findall(query[:_MOST_CHARACTERS].casefold())[:_MOST_WORDS]
    sizes = np.array(list(map(len, texts)))
    has_text, nothing = (sizes > 0) & (sizes <= 2 * _MOST_CHARACTERS), np.zeros(len(texts))
    if not (words and has_text.any()):
        return Wording(nothing, nothing, nothing, has_text)
    folded = [text[:_MOST_CHARACTERS].casefold() for text in texts]
    searchable = [Str(text.encode(errors="replace")) for text in folded]
    lengths = {word[:_STEM]: len(word) for word in words}
    pairs = [f"{first[-_AT_A_GAP:]} {second[:_AT_A_GAP]}" for first, second in pairwise(words)]
    # Most words stand between spaces, which is quick to find.
    spaced = [f" {stem}" if len(stem) >= _SHORTEST_WORD else f" {stem} " for stem in lengths]
    found = bytes([term in text for term in (*lengths, *spaced, *pairs) for text in searchable])
    table = np.frombuffer(found, np.uint8).reshape(-1, len(texts))
    inside, holds, of_pairs = np.split(table.copy(), [len(lengths), 2 * len(lengths)])
    stems, letters = list(lengths), np.array(list(lengths.values()))
    for row, column in np.argwhere(inside > holds).tolist():
        holds[row, column] = _starts_a_word(stems[row], folded[column])
    share = letters @ holds / letters.sum()
    share[(share < 1) & (sizes > _MOST_CHARACTERS)] = np.nan
    holds[letters >= _STEM] = inside[letters >= _STEM]
    return Wording(_by_rarity(holds[letters >= _SHORTEST_WORD]), _by_rarity(of_pairs), share, has_text)


def _starts_a_word(stem: str, text: str) -> bool:
    """Tells whether a word of the text starts with the stem. A very short one is no stem, and must be the word."""
    if not _IS_LETTER(stem):  # a number, or a word of a script without spaces
        return True
    at = -1
    while (at := text.find(stem, at + 1)) >= 0:
        if not (at and _IS_LETTER(text, at - 1)) and not (
            len(stem) < _SHORTEST_WORD and _GOES_ON(text, at + len(stem))
        ):
            return True
    return False


def _by_rarity(holds: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Scores each text, a column, by the terms in it. A term that fewer of the texts hold counts for more."""
    terms, texts = holds.shape
    rarity = np.log((texts + 1) / (holds.sum(axis=1) + 0.5))
    scores: NDArray[np.float64] = rarity @ holds / math.sqrt(max(terms, 1))
    return scores
