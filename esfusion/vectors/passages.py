"""Cuts a long text into passages, and finds those that answer a query best.

All the documents' passages are scored as one collection, so their scores compare. A document may be a book, so no
Python code runs for each word, and only the best passages are ever cut out of their text.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from stringzilla import Str

from esfusion.config.models import EmbedderSpec, Passages
from esfusion.config.settings import TextRule
from esfusion.engines.source import vectors_at
from esfusion.fusion.weighing import MARKS_AS_SPACES, UNSPACED
from esfusion.vectors.index import Entry, digest
from esfusion.vectors.recipe import Recipe, parts_in, prose_at, title_and_others
from esfusion.wire import Json, Measure, Plan, ask

Span = tuple[int, int]

# The marks are those of Latin, Arabic and Devanagari text, and then those of Chinese and Japanese, which need no space.
_SENTENCE_END = re.compile(r"[.!?\u2026\u061f\u0964][\"')\]\u201d\u2019\u00bb]*\s+|[\u3002\uff01\uff1f]+\s*|\n\s*")
_WORD_END = re.compile(r"\s+")
# These three are in passages' lengths.
_LEAST_FILL, _LEAST_REST = 0.6, 0.3  # of a passage, and of the last one before an anchor, where there is a choice
_REACH = 2.0  # on each side of an anchor, which makes one for every few passages
_MARGIN = 1.02  # some tokenizers take a few more tokens for a text than for its sentences one by one
_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")  # without spaces, each character counts as a word
_MOST_WORDS, _STEM, _SHORTEST_STEM = 32, 5, 4  # a word's first letters stand in for stemming in any language
_K1 = 1.2  # BM25's usual constant. Passages are of about one length
_COMMON = 200  # a term tells nothing if it is there this often, and more often than there are passages
# The shares in a passage's score. `python -m benchmarks.passages` measures what they find.
_MEANING, _WORDS, _PAIRS, _DOCUMENT = 0.4, 0.4, 0.12, 0.08


def _shares_of_limit(spec: EmbedderSpec, texts: Sequence[str]) -> Plan[list[float]]:
    """Returns how much of the model's input each text takes. Above 1, the model reads only its beginning."""
    if spec.is_local:
        return list((yield from ask(Measure(spec, texts))).body)
    return [spec.share_of_bytes(text) for text in texts]


def cut(spec: EmbedderSpec, settings: Passages, titled: Sequence[tuple[str, str]]) -> Plan[list[list[Span]]]:
    """Returns where the passages of each text start and end, which leave room for its title.

    Raises `Refused` if a local model cannot be loaded.
    """
    pieces = [_split(text, (0, len(text)), _SENTENCE_END) for _, text in titled]
    shares = {"": 0.0}

    def weight(title: str, piece: str) -> float:  # 1 fills a passage
        return max(shares[piece] * _MARGIN / max(1 - shares[title] * _MARGIN, 0.5), len(piece) / settings.characters)

    def unmeasured() -> list[str]:
        each = (text[a:z] for (_, text), spans in zip(titled, pieces, strict=True) for a, z in spans)
        return list({*each, *(title for title, _ in titled)} - {*shares})

    while new := unmeasured():
        shares |= zip(new, (yield from _shares_of_limit(spec, new)), strict=True)
        pieces = [
            [part for a, z in spans for part in (_smaller(text, (a, z)) if weight(title, text[a:z]) > 1 else [(a, z)])]
            for (title, text), spans in zip(titled, pieces, strict=True)
        ]
    return [
        _pack(text, spans, [weight(title, text[a:z]) for a, z in spans], settings)
        for (title, text), spans in zip(titled, pieces, strict=True)
    ]


def cut_by_length(settings: Passages, text: str) -> list[Span]:
    """Cuts a text that no embedder will read, so only its characters count."""
    pieces = _split(text, (0, len(text)), _SENTENCE_END)
    while any(end - start > settings.characters for start, end in pieces):
        smaller = (_smaller(text, (a, z)) if z - a > settings.characters else [(a, z)] for a, z in pieces)
        pieces = [part for parts in smaller for part in parts]
    return _pack(text, pieces, [(end - start) / settings.characters for start, end in pieces], settings)


def _split(text: str, span: Span, ends: re.Pattern[str]) -> list[Span]:
    marks = [span[0], *(found.end() for found in ends.finditer(text, *span)), span[1]]
    return [(start, end) for start, end in pairwise(marks) if start < end]


def _smaller(text: str, span: Span) -> list[Span]:
    """Splits a sentence that is too long into words, and a word into halves."""
    start, end = span
    if len(words := _split(text, span, _WORD_END)) > 1 or end - start == 1:
        return words
    return [(start, (start + end) // 2), ((start + end) // 2, end)]


def _pack(text: str, pieces: list[Span], weights: list[float], settings: Passages) -> list[Span]:
    """Joins pieces into passages.

    Filling each to the limit would let one edit shift them all. So the text itself chooses where they end, by its
    sentences' checksums, and after an edit the passages soon end where they did before, and keep their vectors.
    """
    before = [0.0, *accumulate(weights)]  # the weight of all pieces before each
    checksums = ["", *(digest(16, text[start:end]) for start, end in pieces)]
    passages = []
    first = covered = 0
    for anchor in _anchors(before, checksums):
        while covered < anchor:
            while first < covered and before[covered + 1] - before[first] > 1:  # the overlap leaves no room
                first += 1
            most = max(covered + 1, bisect_right(before, before[first] + 1) - 1)
            ends = [end for end in range(covered + 1, most) if before[end] - before[first] >= _LEAST_FILL]
            roomy = [end for end in (*ends, most) if most < anchor and before[anchor] - before[end] >= _LEAST_REST]
            covered = anchor if most >= anchor else min(roomy or [*ends, most][:1], key=checksums.__getitem__)
            passages.append(_trimmed(text, pieces[first][0], pieces[covered - 1][1]))
            first = _start_of_overlap(before, first, covered, settings.overlap / settings.characters)
    return [(start, end) for start, end in passages if start < end]


def _anchors(before: list[float], checksums: list[str]) -> Iterator[int]:
    """Yields the ends that no passage crosses: each with the lowest checksum far and wide, and then the text's own."""
    last = len(before) - 1
    for end in range(1, last):
        near = range(bisect_left(before, before[end] - _REACH), bisect_right(before, before[end] + _REACH))
        is_inside = before[end] >= _LEAST_FILL and before[last] - before[end] >= _LEAST_FILL
        if is_inside and all(checksums[end] < checksums[other] for other in near if other not in (0, end)):
            yield end
    yield last


def _start_of_overlap(before: list[float], first: int, end: int, share: float) -> int:
    """Returns the first of a passage's pieces that the next repeats: those that fit, or else one of modest length.

    The overlap is a share of a passage, since a model's limit may hold far fewer characters than the setting allows.
    """
    start = max(first + 1, min(end, bisect_left(before, before[end] - share - 1e-9)))
    is_modest = before[end] - before[end - 1] <= 0.5
    return end - 1 if share and start == end > first + 1 and is_modest else start


def _trimmed(text: str, start: int, end: int) -> Span:
    passage = text[start:end]
    return end - len(passage.lstrip()), start + len(passage.rstrip())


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
