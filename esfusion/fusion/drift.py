"""Tells whether a leg still scores as it did when a file was fitted."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from esfusion.fusion.fitted import LegScores

FEWEST = 30  # queries, below which nothing is said
# With many queries even a harmless shift is significant, so it must also be this large.
_LEAST_DISTANCE = 0.2


class Drift(NamedTuple):
    distance: float  # Kolmogorov-Smirnov: 0 for the same distribution, 1 for two that do not overlap
    limit: float
    queries: int

    @property
    def moved(self) -> bool:
        return self.queries >= FEWEST and self.distance > self.limit


def drift(fitted: LegScores, best_scores: Iterable[float]) -> Drift:
    """Measures how far the best scores of recent queries are from those that were fitted."""
    now, then = sorted(best_scores), fitted.best
    if not now:
        return Drift(0.0, 1.0, 0)
    distance = max(abs(bisect_right(now, x) / len(now) - bisect_right(then, x) / len(then)) for x in (*now, *then))
    by_chance = 1.95 * math.sqrt(1 / len(now) + 1 / fitted.queries)  # exceeded one time in a thousand
    return Drift(distance, max(_LEAST_DISTANCE, by_chance), len(now))
