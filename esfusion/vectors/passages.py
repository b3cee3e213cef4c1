"""Cuts long texts into passages that end with a sentence, overlap, and fit the model."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from esfusion.config.models import EmbedderSpec, Passages
from esfusion.vectors.index import digest
from esfusion.wire import Measure, Plan, ask

Span = tuple[int, int]

# The marks are those of Latin, Arabic and Devanagari text, and then those of Chinese and Japanese, which need no space.
_SENTENCE_END = re.compile(r"[.!?\u2026\u061f\u0964][\"')\]\u201d\u2019\u00bb]*\s+|[\u3002\uff01\uff1f]+\s*|\n\s*")
_WORD_END = re.compile(r"\s+")
# These three are in passages' lengths.
_LEAST_FILL, _LEAST_REST = 0.6, 0.3  # of a passage, and of the last one before an anchor, where there is a choice
_REACH = 2.0  # on each side of an anchor, which makes one for every few passages
_MARGIN = 1.02  # some tokenizers take a few more tokens for a text than for its sentences one by one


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
