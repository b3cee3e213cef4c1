"""Picks the passages of some documents that answer a query best, by their words and their meaning together.

All the documents' passages are scored as one collection, so their scores compare. A document may be a book, so no
Python code runs for each word, and only the best passages are ever cut out of their text.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

from esfusion.config.settings import TextRule
from esfusion.engines.source import vectors_at
from esfusion.fusion.weighing import MARKS_AS_SPACES, UNSPACED
from esfusion.vectors.index import Entry
from esfusion.vectors.passages import cut_by_length
from esfusion.vectors.recipe import Recipe, parts_in, prose_at, title_and_others
from esfusion.wire import Json

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")  # without spaces, each character counts as a word
_MOST_WORDS, _STEM, _SHORTEST_STEM = 32, 5, 4  # a word's first letters stand in for stemming in any language
_K1 = 1.2  # BM25's usual constant. Passages are of about one length
_COMMON = 200  # a term tells nothing if it is there this often, and more often than there are passages
# The shares in a passage's score. `python -m benchmarks.passages` measures what they find.
_MEANING, _WORDS, _PAIRS, _DOCUMENT = 0.4, 0.4, 0.12, 0.08


class Cut(NamedTuple):
    """One document's passages."""

    texts: Mapping[str, str]  # by field
    title: str
    parts: Sequence[Sequence[Any]]  # each starts with its field, start and end
    vectors: NDArray[np.float32] | None  # a row for each part


def cut_of(rule: TextRule, source: Json, entry: Entry | None, may_show: Callable[[str], bool]) -> Cut:
    """Returns a document's stored passages, or if they are not those of its text, new ones without vectors."""
    assert rule.passages
    parts, vectors = (entry.details["parts"], entry.vectors()) if entry else _held_by(rule, source)
    paths = entry.paths if entry else dict.fromkeys([*(part[0] for part in parts), *rule.embedded])
    texts = {path: prose_at(source, path) for path in paths}
    title, others = title_and_others(texts)
    if not parts:
        parts = [(at, *span) for at, text in others.items() for span in cut_by_length(rule.passages, text)]
    shown = set(filter(may_show, texts))
    rows = [row for row, part in enumerate(parts) if part[0] in shown]
    return Cut(texts, title, [parts[row] for row in rows], None if vectors is None else vectors[rows])


def _held_by(rule: TextRule, source: Json) -> tuple[list[Any], Any]:
    """Returns the parts and vectors that a document holds itself, if they are those of its text."""
    parts, recipe = parts_in(rule, source), Recipe(rule, ())
    if any(list(map(type, part[:3])) != [str, int, int] for part in parts):
        return [], None
    texts = {field: prose_at(source, field) for field in {part[0] for part in parts}}
    if any(recipe.passage_key(texts[field][start:end]) != key for field, start, end, key in parts):
        return [], None
    vectors = vectors_at(source, rule.vector_field)
    return parts, np.array(vectors) if len(vectors) == len(parts) and len(set(map(len, vectors))) == 1 else None


def best_passages(
    documents: Sequence[Cut], scores: Sequence[float], query: str, vector: Sequence[float] | None, most: int
) -> list[list[Json]]:
    """Returns the best passages of each document, best first, with scores from 0 to 1. `scores` are the documents'."""
    counts = [len(each.parts) for each in documents]
    if not any(counts):
        return [[] for _ in documents]
    words = _WORD.findall(query[:2000].lower())[:_MOST_WORDS]
    by_terms, pairs = _bm25_among(documents), (f"{one[-_STEM:]} {other[:_STEM]}" for one, other in pairwise(words))
    by_words = _from_0_to_1(by_terms(map(_term, words)))
    total = _WORDS * by_words + _PAIRS * _from_0_to_1(by_terms(pairs))
    total += _MEANING * _by_meaning(documents, vector, otherwise=by_words)
    total += _DOCUMENT * np.repeat(np.maximum(scores, 0) / max(*scores, 1e-30), counts)

    def shown(document: Cut, own: NDArray[Any], row: int) -> Json:
        field, start, end, *_ = document.parts[row]
        text, score = document.texts[field][start:end], round(float(own[row]), 4)
        return {"text": text, "field": field, "start": start, "end": end, "score": score}

    split = zip(documents, np.split(total, np.cumsum(counts)[:-1]), strict=True)
    return [[shown(each, own, row) for row in np.argsort(-own, kind="stable")[:most]] for each, own in split]


def _term(word: str) -> str:
    """Returns what to look for in a text that has spaces in the place of its marks."""
    if re.match(f"[{UNSPACED}]", word):
        return word
    stem = word.removesuffix("s")[:_STEM]
    return f" {stem}" if word.isalpha() and len(stem) >= _SHORTEST_STEM else f" {word} "


def _bm25_among(documents: Sequence[Cut]) -> Callable[[Iterable[str]], NDArray[Any]]:
    """Returns a function from terms to each passage's score. A title's words count for each of its passages."""
    texts, spans, length = [""], [], 0
    for each in documents:
        own = [each.title, *each.texts.values()]
        title, *starts, end = accumulate((len(text) + 1 for text in own), initial=length)
        offsets = dict(zip(each.texts, starts, strict=True))
        spans += [(offsets[at] + a, offsets[at] + z, title, title + len(each.title)) for at, a, z, *_ in each.parts]
        texts, length = texts + own, end
    # Each text follows a space, so a span starts where a term for its first word does.
    whole = " ".join([*texts, ""]).replace("\u0130", "I").lower()  # the one letter that would become two
    data, bounds = whole.encode(errors="replace").translate(MARKS_AS_SPACES), np.array(spans).T
    if not whole.isascii():
        bounds = np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)[bounds]  # from characters to bytes
    spaced = Str(data)

    def scores(terms: Iterable[str]) -> NDArray[Any]:
        total = np.zeros(len(spans))
        for term in sorted(set(terms)):
            if (count := spaced.count(term)) > max(_COMMON, len(spans)) or not count:
                continue
            at = -1
            places = [at := spaced.find(term, at + 1) for _ in range(count)]
            start, end, title_start, title_end = np.searchsorted(places, bounds)
            found = end - start + title_end - title_start
            having = np.count_nonzero(found)
            total += np.log(1 + (len(spans) - having + 0.5) / (having + 0.5)) * found / (found + _K1)
        return total

    return scores


def _by_meaning(documents: Sequence[Cut], vector: Sequence[float] | None, otherwise: NDArray[Any]) -> NDArray[Any]:
    """Returns each passage's cosine, scaled to run from 0 to 1. One without a vector goes by its words."""
    query, cosines = np.array(vector or (), np.float32), []
    for rows, parts in ((each.vectors, each.parts) for each in documents):
        if rows is None or rows.shape[1] != len(query):
            cosines.append(np.full(len(parts), np.nan))
        else:  # without BLAS, which would wait for its threads
            cosines.append(np.einsum("ij,j", rows, query) / np.sqrt(np.einsum("ij,ij->i", rows, rows) + 1e-30))
    known, scaled = ~np.isnan(joined := np.concatenate(cosines)), otherwise.copy()
    scaled[known] = _from_0_to_1(joined[known]) if known.any() else ()
    return scaled


def _from_0_to_1(scores: NDArray[Any]) -> NDArray[Any]:
    spread = np.ptp(scores)
    return (scores - scores.min()) / spread if spread else (scores > 0).astype(np.float64)
