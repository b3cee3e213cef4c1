"""Combiners: each leg's value for each document it found in, one score for each document out."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain

Values = Sequence[Mapping[Hashable, float]]
Combiner = Callable[[Values, Sequence[float]], Mapping[Hashable, float]]


def combsum(legs: Values, weights: Sequence[float]) -> dict[Hashable, float]:
    """Fox and Shaw 1994. A leg that lacks a document adds nothing."""
    fused: dict[Hashable, float] = {}
    for leg, weight in zip(legs, weights, strict=True):
        for key, value in leg.items():
            fused[key] = fused.get(key, 0.0) + weight * value
    return fused


def combmnz(legs: Values, weights: Sequence[float]) -> dict[Hashable, float]:
    """Fox and Shaw 1994: the sum, times the number of legs that found the document."""
    found = Counter(chain.from_iterable(legs))
    return {key: total * found[key] for key, total in combsum(legs, weights).items()}


# RRF (Cormack, Clarke and Buettcher 2009) is the sum over reciprocal ranks.
COMBINERS: dict[str, Combiner] = {"rrf": combsum, "combsum": combsum, "combmnz": combmnz}
