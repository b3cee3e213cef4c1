"""Weighs each leg by how much it knows about one query, and adds up the legs' votes for the best hits.

Every signal is a ratio within the hits themselves, so it has no unit of any model, analyzer or boost. And since nothing
is remembered, every process gives a search the same weights, and no caller's depend on another's documents.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

from esfusion.fusion.neighbours import Likeness, behind_neighbours, cosines_to, impute_median, like_the_best

Column = NDArray[np.float64]  # a number for each of the best hits

# What each signal is worth. `python -m benchmarks.weighing` fits these, and tries them on collections left out.
FITTED: Mapping[str, float] = {
    # In a lexical leg's log weight:
    "drop": 1.87,  # the share of its best score that its list falls by
    "held": 1.43,  # the share of the query that its hits hold
    # In a kNN leg's:
    "vectors": 0.25,  # being one
    "lead": 1.65,  # the root of its best hit's lead
    "cohesion": 1.18,  # the deviations by which its hits are more alike than the others
    # In a hit's value in a kNN leg:
    "below": 0.3,  # its distance below the leg's list
    "lift": 0.51,  # the way to its better neighbours
    # In a hit's score, whatever the weights:
    "feedback": 0.73,  # its likeness to a lexical leg's best hits
    "words": 0.054,  # the query's words and numbers that it holds
    "pairs": 0.032,  # and its pairs of words
    "whole": 0.08,  # holding all of them
}
# A signal that is at its usual value, or unknown, leaves a weight as it is.
_USUAL_DROP, _USUAL_HELD, _USUAL_LEAD, _USUAL_COHESION = 0.55, 0.6, 1.2, 0.2
_MOST_LEAD, _FURTHEST_BELOW = 5.0, 0.3
_AGREES = 0.9  # the least correlation of cosines with a leg's scores

_MOST_CHARACTERS = 2000  # only this much of each hit's text is read
_MOST_WORDS = 16
_SHORTEST_WORD, _STEM, _AT_A_GAP = 4, 5, 3  # in letters
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so two characters stand for one.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|\d+(?:[./]\d+)*|[^\W\d_{UNSPACED}]+")
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match
_OTHER_MARKS = re.compile(rf"[^\w\x00-\x7f{UNSPACED}]")
MARKS_AS_SPACES = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))


class Votes(NamedTuple):
    """One leg's say. Each signal has the name of its constant."""

    why: str
    values: Column
    sureness: Mapping[str, Any] = {}  # which sets its weight
    moves: Mapping[str, Column] = {}  # which add to its values
    bonus: Mapping[str, Column] = {}
    ahead: Column | float = 0.0  # a bonus by a rule, with no constant to fit

    def tally(self, by: Mapping[str, float]) -> tuple[Any, Column]:
        """Returns the leg's weight, and what it adds to each hit's score."""
        log_weight, moves, bonus = (
            sum(by[name] * signal for name, signal in each.items()) for each in (self.sureness, self.moves, self.bonus)
        )
        weight = np.exp(log_weight)
        return weight, weight * (self.values + moves) + bonus + self.ahead


def lexical_votes(
    values: Column, listed: NDArray[np.bool_], drop: float, query: str, texts: Sequence[str], likeness: Likeness | None
) -> Votes:
    """Returns the votes of a leg whose scores start at 0.

    `drop` is the share of its best score that its list falls by. Words that pick out a few documents give a steep list,
    and words that many documents hold give a flat one. But a small catalogue has few matches even for "with".
    """
    wording = wording_in(texts, query)
    whole = wording.share == 1
    signals = {"words": wording.words, "pairs": wording.pairs, "whole": whole * 1.0}
    bonus = {name: impute_median(signal, wording.has_text) for name, signal in signals.items()}
    if likeness:
        bonus["feedback"] = impute_median(like_the_best(values, likeness), likeness.has_vector)
    sureness = {"drop": drop - _USUAL_DROP}
    why = f"its scores fall by {drop:.0%} within its best hits, where {_USUAL_DROP:.0%} is usual"
    # Of a hit that has none of the words as typed, the analyzer knows something that this does not.
    if (known := listed & (wording.share > 0)).any():
        held = float(np.average(wording.share[known], weights=values[known] + 1e-9))
        sureness["held"] = held - _USUAL_HELD
        if drop == 1 and held < _USUAL_HELD / 2:  # a few matches of "with" would share the leg's whole vote
            values, bonus = values * held**2, {}
        why += f", and those hold {held:.0%} of the query, where {_USUAL_HELD:.0%} is usual"
    # If no match lacks a word, the query is a name, such as a brand's, and what does not hold it comes after.
    return Votes(why, values, sureness, bonus=bonus, ahead=whole * float(whole[listed].all()))


def vector_votes(
    values: Column, listed: NDArray[np.bool_], likeness: Likeness | None, query: Sequence[float] | None
) -> Votes:
    """Returns the votes of a kNN leg. The pairs among all legs' hits show how far cosines vary by chance.

    A model that does not understand a query puts its best hit barely ahead, and finds documents that share nothing.
    """
    found = listed & likeness.has_vector if likeness else listed
    count, sureness = int(found.sum()), {"vectors": 1.0}
    if not likeness or count < 2:
        return Votes("too few hits have vectors to tell", values, sureness)
    cohesion = float(found @ likeness.alike @ found) / (count * (count - 1))
    sureness["cohesion"] = cohesion - _USUAL_COHESION
    why = f"its hits are {cohesion:.1f} deviations more alike than the others, where {_USUAL_COHESION} is usual"
    moves = {"lift": impute_median(behind_neighbours(values, likeness), likeness.has_vector)}
    if (cosines := _cosines(likeness, query, found, values)) is not None:
        above = cosines - cosines[found].min()
        lead = min(float(above[found].max()) / likeness.spread, _MOST_LEAD)
        sureness["lead"] = math.sqrt(lead) - math.sqrt(_USUAL_LEAD)
        why = f"its best hit leads its last by {lead:.1f} deviations, where {_USUAL_LEAD} is usual, and {why}"
        moves["below"] = np.clip(above / above[found].sum(), -_FURTHEST_BELOW, 0.0) * likeness.has_vector
    return Votes(why, values, sureness, moves)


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

    words: NDArray[np.float64]  # a score for the query's words and numbers that it holds
    pairs: NDArray[np.float64]  # and one for its pairs of adjacent words
    share: NDArray[np.float64]  # of the query's letters that are in those words. NaN if the text is too long to tell
    has_text: NDArray[np.bool_]  # there is a text, and what was read is at least half of it


def wording_in(texts: Sequence[str], query: str) -> Wording:
    """Tells how much of a query's wording each text holds, which BM25's one number does not.

    It needs no analyzer: a word's first letters stand for its stem, and a long stem also counts for something inside a
    compound or an identifier. A number must be whole, since 5 gallons are not 50, nor is 3 inches 3/4.
    """
    typed = _WORD.findall(query[:_MOST_CHARACTERS].casefold())[:_MOST_WORDS]
    words = [word.removesuffix("s") if len(word) >= _SHORTEST_WORD else word for word in typed]
    sizes = np.array(list(map(len, texts)))
    has_text, nothing = (sizes > 0) & (sizes <= 2 * _MOST_CHARACTERS), np.zeros(len(texts))
    if not (words and has_text.any()):
        return Wording(nothing, nothing, nothing, has_text)
    folded = [text[:_MOST_CHARACTERS].casefold() for text in texts]
    spaced = [Str(_spaced(f" {text} ")) for text in folded]

    def having(term: str) -> list[bool]:
        return [term in text for text in spaced]

    def holding(word: str) -> list[bool]:
        if word[0].isdecimal():
            whole = re.compile(rf"{re.escape(word)}(?<!\d.{{{len(word)}}})(?<!\d[./].{{{len(word)}}})(?![./]?\d)")
            return [bool(whole.search(text)) for text in folded]
        if _IS_UNSPACED(word):
            return having(word)
        if len(word) < _SHORTEST_WORD:  # which is no stem, and must be the word
            return list(map(max, having(f" {word} "), having(f" {word}s ")))
        return having(f" {word[:_STEM]}")

    terms = list({word if word[0].isdecimal() else word[:_STEM]: word for word in words}.values())
    holds = np.array(list(map(holding, terms)))
    letters = np.array([_SHORTEST_WORD if word[0].isdecimal() else len(word) for word in terms])
    share = letters @ holds / letters.sum()
    share[(share < 1) & (sizes > _MOST_CHARACTERS)] = np.nan
    for row in np.flatnonzero(letters >= _STEM).tolist():
        holds[row] = having(terms[row][:_STEM])
    gaps = (_spaced(f"{first[-_AT_A_GAP:]} {second[:_AT_A_GAP]}").decode() for first, second in pairwise(typed))
    pairs = np.array(list(map(having, gaps))).reshape(-1, len(texts))
    return Wording(_by_rarity(holds[letters >= _SHORTEST_WORD]), _by_rarity(pairs), share, has_text)


def _spaced(text: str) -> bytes:
    """Returns a text with a space in the place of each mark."""
    return (text if text.isascii() else _OTHER_MARKS.sub(" ", text)).encode().translate(MARKS_AS_SPACES)


def _by_rarity(holds: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Scores each text, a column, by the terms in it. A term that fewer of the texts hold counts for more."""
    terms, texts = holds.shape
    rarity = np.log((texts + 1) / (holds.sum(axis=1) + 0.5))
    scores: NDArray[np.float64] = rarity @ holds / math.sqrt(max(terms, 1))
    return scores
