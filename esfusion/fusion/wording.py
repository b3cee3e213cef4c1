"""Measures how much of a query's wording each hit holds, which BM25's one number does not tell.

It needs no analyzer. A word's first letters stand for its stem, and are also found inside a compound or an identifier.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

_MOST_CHARACTERS = 2000  # that are read of each hit
_MOST_WORDS = 16
_SHORTEST_WORD, _STEM, _AT_A_GAP = 4, 5, 4  # in letters
_WORD = re.compile(r"\w+")


def wording_in(texts: Sequence[str], query: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns a score for the query's words that each text holds, and one for its pairs of adjacent words."""
    words = _WORD.findall(query[:_MOST_CHARACTERS].casefold())[:_MOST_WORDS]
    folded = [Str(text[:_MOST_CHARACTERS].casefold().encode(errors="replace")) for text in texts]
    stems = dict.fromkeys(word[:_STEM] for word in words if len(word) >= _SHORTEST_WORD)
    pairs = [f"{first[-_AT_A_GAP:]} {second[:_AT_A_GAP]}" for first, second in pairwise(words)]
    return _held(folded, list(stems)), _held(folded, pairs)


def _held(texts: Sequence[Str], terms: Sequence[str]) -> NDArray[np.float64]:
    """Scores each text by the terms in it. One that fewer of these texts hold counts for more."""
    if not terms:
        return np.zeros(len(texts))
    holds = np.frombuffer(bytes([term in text for term in terms for text in texts]), np.uint8).reshape(len(terms), -1)
    rarity = np.log((len(texts) + 1) / (holds.sum(axis=1) + 0.5))
    scores: NDArray[np.float64] = rarity @ holds / math.sqrt(len(terms))
    return scores
