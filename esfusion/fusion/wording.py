"""Measures how much of a query's wording each hit holds, which BM25's one number does not tell.

It needs no analyzer. A word's first letters stand for its stem, and are also found inside a compound or an identifier.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

_MOST_CHARACTERS = 2000  # that are read of each hit
_MOST_WORDS = 16
_SHORTEST_WORD, _STEM, _AT_A_GAP = 4, 5, 4  # in letters
_WORD = re.compile(r"\w+")


class Wording(NamedTuple):
    """Each has a value for each text."""

    words: NDArray[np.float64]  # a score for the query's words that it holds
    pairs: NDArray[np.float64]  # and one for its pairs of adjacent words
    share: NDArray[np.float64]  # of the query's letters that are in those words. NaN if the text is too long to tell
    is_telling: NDArray[np.bool_]  # there is a text, and what was read is at least half of it


def wording_in(texts: Sequence[str], query: str) -> Wording:
    """Compares each text with the query."""
    words = _WORD.findall(query[:_MOST_CHARACTERS].casefold())[:_MOST_WORDS]
    sizes = np.array(list(map(len, texts)))
    is_telling, nothing = (sizes > 0) & (sizes <= 2 * _MOST_CHARACTERS), np.zeros(len(texts))
    if not (words and is_telling.any()):
        return Wording(nothing, nothing, nothing, is_telling)
    folded = [Str(text[:_MOST_CHARACTERS].casefold().encode(errors="replace")) for text in texts]
    lengths = {word[:_STEM]: len(word) for word in words}
    pairs = [f"{first[-_AT_A_GAP:]} {second[:_AT_A_GAP]}" for first, second in pairwise(words)]
    found = bytes([term in text for term in (*lengths, *pairs) for text in folded])
    holds = np.frombuffer(found, np.uint8).reshape(-1, len(texts))
    of_words, letters = holds[: len(lengths)], np.array(list(lengths.values()))
    share = letters @ of_words / letters.sum()
    share[(share < 1) & (sizes > _MOST_CHARACTERS)] = np.nan
    return Wording(
        _by_rarity(of_words[letters >= _SHORTEST_WORD]), _by_rarity(holds[len(lengths) :]), share, is_telling
    )


def _by_rarity(holds: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Scores each text, a column, by the terms in it. A term that fewer of the texts hold counts for more."""
    terms, texts = holds.shape
    rarity = np.log((texts + 1) / (holds.sum(axis=1) + 0.5))
    scores: NDArray[np.float64] = rarity @ holds / math.sqrt(max(terms, 1))
    return scores
