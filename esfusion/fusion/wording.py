"""Measures how much of a query's wording each hit holds, which BM25's one number does not tell.

It needs no analyzer. A word's first letters stand for its stem, and a text holds the word if one of its own starts so.
A long stem also counts for something inside a compound or an identifier.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

_MOST_CHARACTERS = 2000  # only this much of each hit's text is read
_MOST_WORDS = 16
_SHORTEST_WORD, _STEM, _AT_A_GAP = 4, 5, 4  # in letters
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so two characters stand for one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\W{_UNSPACED}]+")
_IS_LETTER = re.compile(rf"[^\W\d_{_UNSPACED}]").match
_GOES_ON = re.compile(rf"(?!e?s\b)[^\W\d_{_UNSPACED}]").match  # the word continues, and not just as a plural
_HAS_UNSPACED = re.compile(f"[{_UNSPACED}]").search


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
    found = bytes([term in text for term in (*lengths, *pairs) for text in searchable])
    inside, of_pairs = np.split(np.frombuffer(found, np.uint8).reshape(-1, len(texts)), [len(lengths)])
    at_start = [
        [is_inside and _starts_a_word(stem, text) for is_inside, text in zip(row, folded, strict=True)]
        for stem, row in zip(lengths, inside.tolist(), strict=True)
    ]
    holds, letters = np.array(at_start, np.uint8), np.array(list(lengths.values()))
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
