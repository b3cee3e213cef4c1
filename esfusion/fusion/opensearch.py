"""The arithmetic of OpenSearch's `hybrid` query, rounded where it rounds, with its tie order."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from esfusion.fusion.float32 import f32
from esfusion.fusion.normalize import Scores
from esfusion.fusion.ranking import Fused, Ranking

_LEAST = f32(0.001)  # what stands for 0, which the engine keeps for "no match"


class Candidate(NamedTuple):
    key: Hashable
    score: float
    doc: int  # Lucene's number for the document in its shard


# For each shard in shard order, for each leg, its candidates, best first.
Pools = Sequence[Sequence[Sequence[Candidate]]]


class Bound(NamedTuple):
    mode: str = "ignore"  # or "apply" or "clip"
    score: float = 0.0


@dataclass(frozen=True, slots=True)
class Processor:
    """A pipeline's fusion processor. The defaults are those of an empty `normalization-processor`."""

    normalization: str = "min_max"  # or "l2", "z_score", "rrf"
    combination: str = "arithmetic_mean"  # or "geometric_mean", "harmonic_mean", "rrf"
    weights: tuple[float, ...] | None = None
    lower_bounds: tuple[Bound, ...] | None = None
    upper_bounds: tuple[Bound, ...] | None = None
    rank_constant: int = 60
    global_ranks: bool = True  # before 3.5, each shard ranks its own hits from 1


def _min_max(scores: Scores, lower: Bound, upper: Bound) -> Scores:
    least, most = min(scores), max(scores)
    floor, ceiling = f32(lower.score), f32(upper.score)

    def scale(score: float) -> float:
        low, high = least, most
        if (lower.mode == "apply" and score > floor) or (lower.mode == "clip" and most >= floor):
            low = floor
        if (upper.mode == "apply" and score < ceiling) or (upper.mode == "clip" and least <= ceiling):
            high = ceiling
        if most == least:
            return 1.0
        if lower.mode == "clip" and score < low:
            return _LEAST
        if (upper.mode == "clip" and score > high) or high == low:
            return 1.0
        return f32(f32(score - low) / f32(high - low)) or _LEAST

    return [scale(score) for score in scores]


def _l2(scores: Scores) -> Scores:
    norm = f32(math.sqrt(_sum([f32(score * score) for score in scores])))
    return [f32(score / norm) if norm else 0.0 for score in scores]


def _z_score(scores: Scores) -> Scores:
    exact_mean = math.fsum(scores) / len(scores)
    variance = math.fsum((score - exact_mean) ** 2 for score in scores) / max(len(scores) - 1, 1)
    mean, deviation, least, most = f32(exact_mean), f32(math.sqrt(variance)), min(scores), max(scores)

    def scale(score: float) -> float:
        if score == mean:
            return most
        if not deviation:
            return least
        return z if (z := f32(f32(score - mean) / deviation)) > 0 else _LEAST

    return [scale(score) for score in scores]


def _reciprocal(n: int) -> float:
    """Returns 1/n as the engine does, which first rounds it half up to ten decimals."""
    return f32(((2 * 10**10 + n) // (2 * n)) / 1e10)


def _sum(terms: Scores) -> float:
    total = 0.0
    for term in terms:
        total = f32(total + term)
    return total


def _rrf(values: Scores, weights: Scores) -> float:
    return _sum([f32(weight * value) for value, weight in zip(values, weights, strict=True)])


def _arithmetic_mean(values: Scores, weights: Scores) -> float:
    """Takes the weighted mean.

    A leg that lacks the document keeps its weight in the divisor. The other two means skip it.
    """
    counted = _sum([weight for value, weight in zip(values, weights, strict=True) if value >= 0])
    return f32(_rrf([max(value, 0.0) for value in values], weights) / counted) if counted else 0.0


def _geometric_mean(values: Scores, weights: Scores) -> float:
    found = [(value, weight) for value, weight in zip(values, weights, strict=True) if value > 0]
    counted = _sum([weight for _, weight in found])
    logs = _sum([weight * math.log(value) for value, weight in found])
    return f32(math.exp(f32(logs / counted))) if counted else 0.0


def _harmonic_mean(values: Scores, weights: Scores) -> float:
    found = [(value, weight) for value, weight in zip(values, weights, strict=True) if value > 0]
    inverse = _sum([f32(weight / value) for value, weight in found])
    return f32(_sum([weight for _, weight in found]) / inverse) if inverse else 0.0


COMBINATIONS: dict[str, Callable[[Scores, Scores], float]] = {
    "arithmetic_mean": _arithmetic_mean,
    "geometric_mean": _geometric_mean,
    "harmonic_mean": _harmonic_mean,
    "rrf": _rrf,
}


def pooled(shards: Sequence[Sequence[Candidate]]) -> list[Candidate]:
    """Returns one leg's candidates from all shards, best first."""
    return sorted(chain.from_iterable(shards), key=lambda hit: (-hit.score, hit.doc))


def _leg_values(shards: Sequence[Sequence[Candidate]], processor: Processor, leg: int) -> Ranking:
    if processor.normalization == "rrf":
        lists = [pooled(shards)] if processor.global_ranks else shards
        first = processor.rank_constant + 1
        return {hit.key: _reciprocal(n) for hits in lists for n, hit in enumerate(hits, start=first)}
    pool = list(chain.from_iterable(shards))
    scores: Scores = [f32(hit.score) for hit in pool]
    if not pool:
        return {}
    if processor.normalization == "min_max":
        lower, upper = processor.lower_bounds, processor.upper_bounds
        scores = _min_max(scores, lower[leg] if lower else Bound(), upper[leg] if upper else Bound())
    else:
        scores = _l2(scores) if processor.normalization == "l2" else _z_score(scores)
    return {hit.key: score for hit, score in zip(pool, scores, strict=True)}


def _hash_map_order(legs: Sequence[Sequence[Candidate]]) -> list[Hashable]:
    """Returns a shard's candidates in the order of the engine's Java hash map, which decides ties."""
    docs = {hit.key: hit.doc for hits in legs for hit in hits}
    capacity = 16
    while len(docs) > 0.75 * capacity:
        capacity *= 2
    latest_first = reversed(docs)
    return sorted(latest_first, key=lambda key: (docs[key] ^ (docs[key] >> 16)) & (capacity - 1))


def fuse_pools(pools: Pools, processor: Processor, legs: int) -> Fused:
    values = [_leg_values([shard[leg] for shard in pools], processor, leg) for leg in range(legs)]
    weights = [f32(weight) for weight in processor.weights or [1.0] * legs]
    combine = COMBINATIONS[processor.combination]
    keys = chain.from_iterable(map(_hash_map_order, pools))
    scores = {key: combine([leg.get(key, 0.0) for leg in values], weights) for key in keys}
    return Fused(dict(sorted(scores.items(), key=lambda item: -item[1])), values)
