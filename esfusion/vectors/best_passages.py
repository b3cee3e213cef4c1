"""Picks the passages of one document that answer a query best, by their words and their meaning together."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esfusion.config.settings import TextRule
from esfusion.engines.source import values_at, vectors_at
from esfusion.vectors.index import Entry
from esfusion.vectors.passages import cut_by_length
from esfusion.vectors.recipe import Recipe, prose_at
from esfusion.wire import Json

# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_STEM = 5  # letters, which stands in for stemming in any language
_K1, _B = 1.2, 0.75  # BM25's usual constants


class Passage(NamedTuple):
    field: str
    start: int
    end: int
    text: str
    vector: Any = None


def passages_of(rule: TextRule, source: Json, entry: Entry | None) -> list[Passage]:
    """Returns a document's stored passages, or if they are not those of its text, new ones without vectors."""
    assert rule.passages
    if entry:
        parts, vectors = entry.details["parts"], list(entry.vectors())
    else:  # the document may hold them itself
        names = (f"{rule.stored_field}.{name}" for name in ("field", "start", "end", "key"))
        parts, vectors = (
            list(zip(*(values_at(source, name) for name in names), strict=False)),
            vectors_at(source, rule.vector_field),
        )
    if not all(
        isinstance(field, str) and isinstance(start, int) and isinstance(end, int) for field, start, end, _ in parts
    ):
        parts = []
    texts = {field: prose_at(source, field) for field in dict.fromkeys([*(part[0] for part in parts), *rule.embedded])}
    found = [Passage(field, start, end, texts[field][start:end]) for field, start, end, _ in parts]
    if found and (entry or [Recipe(rule, ()).passage_key(each.text) for each in found] == [part[3] for part in parts]):
        return (
            [each._replace(vector=row) for each, row in zip(found, vectors, strict=True)]
            if len(vectors) == len(found)
            else found
        )
    return [
        Passage(field, start, end, text[start:end])
        for field, text in texts.items()
        for start, end in cut_by_length(rule.passages, text)
    ]


def best_passages(
    rule: TextRule, passages: Sequence[Passage], query: str, vector: Sequence[float] | None
) -> list[Json]:
    """Returns a hit's `_passages`, the best first. A score is from 0 to 1, and compares passages of one document."""
    assert rule.passages
    signals = [word_scores(query, [each.text for each in passages])] if query and passages else []
    if vector and passages and all(each.vector is not None and len(each.vector) == len(vector) for each in passages):
        signals.append(meaning_scores(vector, [each.vector for each in passages]))
    scores = np.mean([_from_0_to_1(each) for each in signals], axis=0) if signals else np.zeros(len(passages))
    best = [
        (passages[place], float(scores[place])) for place in np.argsort(-scores, kind="stable")[: rule.passages.per_hit]
    ]
    return [
        {"text": each.text, "field": each.field, "start": each.start, "end": each.end, "score": round(score, 4)}
        for each, score in best
    ]


def word_scores(query: str, texts: Sequence[str]) -> NDArray[np.float64]:
    """Returns BM25 among these texts alone, so a word that the whole document is about tells no passage apart."""
    counts = [Counter(_terms(text)) for text in texts]
    lengths = np.array([count.total() for count in counts])
    damping = _K1 * (1 - _B + _B * lengths / max(1, lengths.mean()))
    scores = np.zeros(len(texts))
    for term in sorted(set(_terms(query)).intersection(set().union(*counts))):
        found = np.array([count[term] for count in counts])
        having = np.count_nonzero(found)
        scores += math.log(1 + (len(texts) - having + 0.5) / (having + 0.5)) * found / (found + damping)
    return scores


def meaning_scores(vector: Sequence[float], vectors: Sequence[Sequence[float]]) -> NDArray[np.float64]:
    matrix = np.array(vectors, dtype=np.float64)
    return np.asarray(matrix @ np.array(vector) / np.maximum(np.linalg.norm(matrix, axis=1), 1e-30))


def _terms(text: str) -> list[str]:
    return [word[:_STEM] if word.isalpha() else word for word in _WORD.findall(text.casefold())]


def _from_0_to_1(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    spread = np.ptp(scores)
    return (scores - scores.min()) / spread if spread else (scores > 0).astype(np.float64)
