"""Combiners: each leg's value for each document it found in, one score for each document out.

No leg is empty and no weight is 0. A document that is left out of the result scores 0.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain

Values = Sequence[Mapping[Hashable, float]]
Weights = Sequence[float]
Combiner = Callable[[Values, Weights], Mapping[Hashable, float]]


def combsum(legs: Values, weights: Weights) -> dict[Hashable, float]:
    """Adds up the weighted values (Fox and Shaw 1994). A leg that lacks a document adds nothing."""
    fused: dict[Hashable, float] = {}
    for leg, weight in zip(legs, weights, strict=True):
        weighted = leg if weight == 1 else {key: weight * value for key, value in leg.items()}
        in_both = {key: fused[key] + weighted[key] for key in fused.keys() & weighted.keys()}
        fused.update(weighted)
        fused.update(in_both)
    return fused


def combmnz(legs: Values, weights: Weights) -> dict[Hashable, float]:
    """Multiplies the sum by the number of legs that found the document (Fox and Shaw 1994)."""
    found = Counter(chain.from_iterable(legs))
    return {key: total * found[key] for key, total in combsum(legs, weights).items()}


def combmax(legs: Values, weights: Weights) -> dict[Hashable, float]:
    """Takes the best of the weighted values (Fox and Shaw 1994)."""
    fused: dict[Hashable, float] = {}
    for leg, weight in zip(legs, weights, strict=True):
        for key, value in leg.items():
            fused[key] = max(fused.get(key, -math.inf), weight * value)
    return fused


def arithmetic_mean(legs: Values, weights: Weights) -> dict[Hashable, float]:
    """Takes the weighted mean, which is the convex combination of Bruch, Gai and Ingber 2023."""
    whole = sum(weights)
    return {key: total / whole for key, total in combsum(legs, weights).items()}


def _mean(legs: Values, weights: Weights, into: Callable[[float], float]) -> dict[Hashable, float]:
    """Returns the arithmetic mean of `into(value)`, for the documents to which every leg gives more than 0."""
    everywhere = [key for key in legs[0] if all(leg.get(key, 0.0) > 0 for leg in legs)]
    return arithmetic_mean([{key: into(leg[key]) for key in everywhere} for leg in legs], weights)


def geometric_mean(legs: Values, weights: Weights) -> dict[Hashable, float]:
    """Takes the weighted geometric mean. Unlike in OpenSearch, a missing hit counts as 0 and makes the mean 0."""
    return {key: math.exp(mean) for key, mean in _mean(legs, weights, math.log).items()}


def harmonic_mean(legs: Values, weights: Weights) -> dict[Hashable, float]:
    """Takes the weighted harmonic mean. Unlike in OpenSearch, a missing hit counts as 0 and makes the mean 0."""
    shares = [weight / max(weights) for weight in weights]  # or tiny ones could round the mean to 0
    return {key: 1 / mean for key, mean in _mean(legs, shares, lambda value: 1 / value).items()}


COMBINERS: dict[str, Combiner] = {
    "rrf": combsum,  # of reciprocal ranks: Cormack, Clarke and Buettcher 2009
    **{each.__name__: each for each in (combsum, combmnz, combmax, arithmetic_mean, geometric_mean, harmonic_mean)},
    "cascade": combsum,  # over one leg's documents: Wang, Lin and Metzler 2011
    "learned": combsum,  # the trees then correct these scores
}
