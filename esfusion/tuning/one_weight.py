"""Fits one leg's weight from a few judged queries.

Each query's nDCG is taken to be a parabola in the log of the weight. Their mean parabola is shrunk toward one that
peaks at `auto`'s own weight, and the more so the fewer the queries are and the more they disagree.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FACTORS = tuple(2.0**power for power in range(-4, 5))
_LOGS = np.log(FACTORS)
_TO_PARABOLA = np.linalg.pinv(np.vander(_LOGS, 3))  # gives its bend, its slope and its height

_FLATTEST = -0.002
# A prior of this many queries with the usual spread, so that a few which happen to agree do not pass for certainty.
_QUERIES_ASSUMED = 3


class _Prior(NamedTuple):
    """What is usual for a coefficient, on the collections in the manual."""

    mean: float
    between_collections: float  # deviations
    between_queries: float


_SLOPE, _BEND = _Prior(0.0, 0.01, 0.04), _Prior(-0.007, 0.003, 0.015)


class Weight(NamedTuple):
    factor: float  # on the weight that `auto` gives the leg
    certainty: float  # the chance that the best factor is on this side of 1
    gain: float  # in nDCG, as expected


def fit_weight(scores: NDArray[np.float64]) -> Weight:
    """Returns the best guess at the factor. `scores` has a row for each query, with its nDCG at each of `FACTORS`."""
    bends, slopes, _ = _TO_PARABOLA @ scores.T
    slope, bend = _posterior(slopes, _SLOPE), min(_posterior(bends, _BEND).mean, _FLATTEST)
    peak = float(np.clip(-slope.mean / (2 * bend), _LOGS[0], _LOGS[-1]))
    return Weight(math.exp(peak), max(slope.cdf(0), 1 - slope.cdf(0)), slope.mean * peak + bend * peak**2)


def _posterior(values: NDArray[np.float64], prior: _Prior) -> NormalDist:
    count = len(values)
    variance = (values.var() * count + _QUERIES_ASSUMED * prior.between_queries**2) / (count - 1 + _QUERIES_ASSUMED)
    trust = prior.between_collections**2 / (prior.between_collections**2 + variance / count)
    mean = prior.mean + trust * (values.mean() - prior.mean)
    return NormalDist(float(mean), math.sqrt(trust * variance / count))
