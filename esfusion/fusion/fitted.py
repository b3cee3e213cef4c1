"""What `tune` and `calibrate` fit, as plain data. These types are also the format of their files."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec

FORMAT_VERSION = 1
Sorted = Annotated[list[float], msgspec.Meta(min_length=2)]
FEWEST = 30  # queries, below which nothing is said
# With many queries even a harmless shift is significant, so it must also be this large.
_LEAST_DISTANCE = 0.2


class LegScores(msgspec.Struct, forbid_unknown_fields=True):
    """How one leg scored the queries that a file was fitted on."""

    best: Sorted  # each query's best score, thinned out evenly
    queries: Annotated[int, msgspec.Meta(ge=1)]
    # These are of all its hits.
    mean: float
    deviation: Annotated[float, msgspec.Meta(gt=0)]
    quantiles: Sorted


class Trees(msgspec.Struct, forbid_unknown_fields=True):
    """Boosted trees as one table of nodes. A leaf leads to itself on both sides."""

    fields: list[str]  # the documents' numeric fields among the features
    features: list[str]
    roots: list[int]
    depth: int
    feature: list[int]
    threshold: list[float]
    left: list[int]
    right: list[int]
    value: list[float]

    def __post_init__(self) -> None:
        count = len(self.feature)
        columns = (self.threshold, self.left, self.right, self.value)
        if any(len(column) != count for column in columns) or not 0 <= self.depth <= 64:
            raise ValueError("its trees' columns differ in length")
        if not all(0 <= node < count for node in (*self.roots, *self.left, *self.right)):
            raise ValueError("a tree leads to a node that is not there")
        if not all(0 <= feature < len(self.features) for feature in self.feature):
            raise ValueError("a tree reads a feature that is not there")


class Weighting(msgspec.Struct, forbid_unknown_fields=True):
    """For each leg, the log of its weight's factor as a linear function of the query's features."""

    intercepts: dict[str, float]
    slopes: dict[str, list[float]]


class Probability(msgspec.Struct, forbid_unknown_fields=True):
    """The chance that a hit is relevant, at some fused scores."""

    scores: Sorted
    chances: Sorted

    def __post_init__(self) -> None:
        if len(self.scores) != len(self.chances):
            raise ValueError("it needs one chance for each score")

    def at(self, score: float) -> float:
        return interpolated(score, self.scores, self.chances)


class Fitted(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    legs: dict[str, LegScores]  # by what each leg is, such as "knn:embedding", so their order does not matter
    trees: Trees | None = None
    weighting: Weighting | None = None
    probability: Probability | None = None


def interpolated(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    """Returns y at x, on the lines between these points. Beyond the points it stays level."""
    above = bisect_right(xs, x)
    if above == 0:
        return ys[0]
    if above == len(xs):
        return ys[-1]
    share = (x - xs[above - 1]) / (xs[above] - xs[above - 1])
    return ys[above - 1] + share * (ys[above] - ys[above - 1])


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
