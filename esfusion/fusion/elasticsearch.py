"""The arithmetic of Elasticsearch's `rrf` and `linear` retrievers, rounded where it rounds."""

import math
from collections.abc import Callable, Hashable, Sequence

from esfusion.fusion.float32 import f32
from esfusion.fusion.normalize import Scores, none
from esfusion.fusion.ranking import Ranking

_FLAT = f32(1e-6)


def _minmax(scores: Scores) -> Scores:
    low = min(scores)
    span = f32(max(scores) - low)
    return [1.0 if span < _FLAT else f32(f32(score - low) / span) for score in scores]


def _l2_norm(scores: Scores) -> Scores:
    squares = 0.0
    for score in scores:  # not sum(), which compensates for rounding from Python 3.12
        squares += f32(score * score)
    norm = math.sqrt(squares)
    return scores if norm < _FLAT else [f32(score / norm) for score in scores]


NORMALIZERS: dict[str, Callable[[Scores], Scores]] = {"none": none, "minmax": _minmax, "l2_norm": _l2_norm}


def reciprocal_ranks(ranking: Ranking, constant: int) -> Ranking:
    # The retriever does not check its constant, and Java divides by zero without complaint.
    return {key: f32(1 / n) if n else math.inf for n, key in enumerate(ranking, start=constant + 1)}


def normalized(ranking: Ranking, normalizer: str) -> Ranking:
    scores = NORMALIZERS[normalizer]([f32(score) for score in ranking.values()]) if ranking else []
    return {key: 0.0 if math.isnan(score) else score for key, score in zip(ranking, scores, strict=True)}


def weighted_sum(children: Sequence[Ranking], weights: Sequence[float]) -> dict[Hashable, float]:
    """Adds up the children's weighted values in request order. The result is not sorted."""
    fused: dict[Hashable, float] = {}
    for child, weight in zip(children, map(f32, weights), strict=True):
        for key, value in child.items():
            fused[key] = f32(fused.get(key, 0.0) + f32(weight * value))
    return fused


def cut(
    scores: Ranking, position: Callable[[Hashable], float], window: int, min_score: float | None = None
) -> dict[Hashable, float]:
    """Returns the fused list. Ties go by `position`, a document's place in shard and then Lucene order."""
    best = sorted(scores, key=lambda key: (-scores[key], position(key)))[:window]
    return {key: scores[key] for key in best if min_score is None or scores[key] >= f32(min_score)}
