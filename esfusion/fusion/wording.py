"""Tells how much of a query's wording each hit holds, which BM25's one number does not.

It needs no analyzer: a word's first letters stand for its stem, and a long stem also counts for something inside a
compound or an identifier. A number must be whole, since 5 gallons are not 50, nor is 3 inches 3/4.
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
_SHORTEST_WORD, _STEM, _AT_A_GAP = 4, 5, 3  # in letters
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so two characters stand for one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|\d+(?:[./]\d+)*|[^\W\d_{_UNSPACED}]+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_OTHER_MARKS = re.compile(rf"[^\w\x00-\x7f{_UNSPACED}]")
_MARKS_AS_SPACES = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))


class Wording(NamedTuple):
    """Each has a value for each text."""

    words: NDArray[np.float64]  # a score for the query's words and numbers that it holds
    pairs: NDArray[np.float64]  # and one for its pairs of adjacent words
    share: NDArray[np.float64]  # of the query's letters that are in those words. NaN if the text is too long to tell
    has_text: NDArray[np.bool_]  # there is a text, and what was read is at least half of it


def wording_in(texts: Sequence[str], query: str) -> Wording:
    """Compares each text with the query."""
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
    return (text if text.isascii() else _OTHER_MARKS.sub(" ", text)).encode().translate(_MARKS_AS_SPACES)


def _by_rarity(holds: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Scores each text, a column, by the terms in it. A term that fewer of the texts hold counts for more."""
    terms, texts = holds.shape
    rarity = np.log((texts + 1) / (holds.sum(axis=1) + 0.5))
    scores: NDArray[np.float64] = rarity @ holds / math.sqrt(max(terms, 1))
    return scores
