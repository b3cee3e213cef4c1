"""Normalizers: one leg's raw scores in, best first, and comparable scores out. A leg is never empty."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from esfusion.fusion.fitted import interpolated

Scores = Sequence[float]

FEWEST_FOR_MIXTURE = 10
REACH = 4  # deviations that quantiles span on either side of the median


def none(scores: Scores) -> Scores:
    return scores


def minmax(scores: Scores, lower: float | None = None, upper: float | None = None) -> Scores:
    """Scales the scores to run from 0 to 1 (Lee 1997).

    A bound stands in for the leg's own lowest or highest score, and scores beyond it are clipped. A lone hit, or equal
    hits, get 1: the leg still votes for what it found.
    """
    low = min(scores) if lower is None else lower
    high = max(scores) if upper is None else upper
    if high <= low:  # with a bound, the whole leg lies beyond it
        return [1.0 if lower is None or score >= low else 0.0 for score in scores]
    span = high - low
    if lower is None and upper is None:
        return [(score - low) / span for score in scores]
    return [min(max((score - low) / span, 0.0), 1.0) for score in scores]


def _standardized(scores: Scores) -> Scores:
    """Returns each score's distance from the mean, in population deviations. Equal scores give 0."""
    low = min(scores)
    shifted = [score - low for score in scores]  # so that equal scores have a mean of exactly their own
    mean = math.fsum(shifted) / len(shifted)
    centred = [score - mean for score in shifted]
    deviation = math.hypot(*centred) / math.sqrt(len(centred))
    return [score / deviation for score in centred] if deviation else [0.0] * len(centred)


def zscore(scores: Scores, clip: float | None = None) -> Scores:
    """Returns z-scores (Montague and Aslam 2001), shifted so that the lowest hit is 0 and a missing hit no better."""
    values = _standardized(scores)
    if clip is not None:
        values = [min(max(value, -clip), clip) for value in values]
    low = min(values)
    return [value - low for value in values]


def dbsf(scores: Scores) -> Scores:
    """Maps three deviations below the mean to 0, and three above to 1 (Mazzeschi 2023). Equal scores give 0.5."""
    return [min(max(0.5 + value / 6, 0.0), 1.0) for value in _standardized(scores)]


def share(scores: Scores) -> Scores:
    """Divides each score by the leg's sum (Montague and Aslam 2001). Scores are shifted only if one is negative."""
    return excess(scores, min(0.0, *scores))


def excess(scores: Scores, floor: float | None = None) -> Scores:
    """Returns each hit's share of all that the leg's hits have above its lowest score, or above `floor`.

    Each leg then has one vote to spread (Montague and Aslam 2001). One that finds a few hits far ahead of the rest
    gives them most of it.
    """
    low = min(scores) if floor is None else floor
    above = [score - low if score > low else 0.0 for score in scores]
    whole = math.fsum(above)
    return [each / whole for each in above] if whole else [1 / len(above)] * len(above)


def softmax(scores: Scores, temperature: float = 1.0) -> Scores:
    """Returns each score's exponential, as a share of the sum of them all (Bridle 1990)."""
    high = max(scores)
    return share([math.exp((score - high) / temperature) for score in scores])


def l2(scores: Scores) -> Scores:
    """Divides each score by the length of the leg's scores as a vector, as OpenSearch's `l2` does."""
    length = math.hypot(*scores)
    return [score / length for score in scores] if length else [0.0] * len(scores)


def theoretical(scores: Scores, minimum: float = 0.0) -> Scores:
    """Scales from the least score there can be to the leg's best (Bruch, Gai and Ingber 2023).

    The engines never give a score below 0. A raw cosine has a `minimum` of -1.
    """
    return minmax(scores, lower=minimum)


def mixture(scores: Scores) -> Scores:
    """Returns each hit's probability of relevance (Manmatha, Rath and Feng 2001).

    The scores of relevant documents are taken to be Gaussian, and those of the others exponential. With too few hits,
    or equal ones, the result is `minmax`.
    """
    values = minmax(scores)
    if len(set(values)) < FEWEST_FOR_MIXTURE:
        return values
    count = len(values)
    relevant = [0.9 if rank < count / 10 else 0.01 for rank in range(count)]
    for _ in range(30):  # expectation-maximization
        weight = min(max(sum(relevant), 0.5), count - 0.5)
        mean = sum(p * x for p, x in zip(relevant, values, strict=True)) / weight
        # The floors keep either part from collapsing onto one score.
        variance = max(sum(p * (x - mean) ** 2 for p, x in zip(relevant, values, strict=True)) / weight, 0.01)
        scale = max(sum((1 - p) * x for p, x in zip(relevant, values, strict=True)) / (count - weight), 0.01)
        odds = math.log(weight / (count - weight) * scale / math.sqrt(2 * math.pi * variance))
        relevant = [1 / (1 + math.exp((x - mean) ** 2 / (2 * variance) - x / scale - odds)) for x in values]
    # Far above its mean the Gaussian falls below the exponential again, but a higher score is never worse.
    return list(accumulate(relevant[::-1], max))[::-1]


def calibrated(scores: Scores, mean: float, deviation: float) -> Scores:
    """Scales as `dbsf` does, but by the statistics of past queries and with no upper limit.

    A weak list then stays weak.
    """
    return [max(0.5 + (score - mean) / (6 * deviation), 0.0) for score in scores]


def quantile(scores: Scores, quantiles: Scores, target: str = "uniform") -> Scores:
    """Returns where each score falls among those of past queries (Fernandez, Vallet and Castells 2006).

    `quantiles` are at even steps of a Gaussian's deviations, which resolves the rare high scores that matter.
    """
    steps = range(len(quantiles))
    shifted = [2 * REACH * interpolated(score, quantiles, steps) / steps[-1] for score in scores]
    return shifted if target == "gaussian" else [(1 + math.erf((z - REACH) / math.sqrt(2))) / 2 for z in shifted]


# `rank`, which is 1 / (k + rank), is applied by the rule, since it depends on how ties are ranked.
NORMALIZERS: dict[str, Callable[..., Scores] | None] = {
    **{each.__name__: each for each in (none, minmax, zscore)},
    "sum": share,
    "rank": None,
    **{each.__name__: each for each in (softmax, l2, dbsf, theoretical, mixture, excess, calibrated, quantile)},
}
# Each normalizer's options, with their least values.
OPTIONS = {
    "minmax": {"lower": -1e30, "upper": -1e30},
    "zscore": {"clip": 1e-9},
    "softmax": {"temperature": 1e-9},
    "theoretical": {"minimum": -1e30},
    "excess": {"floor": -1e30},
    "calibrated": {"mean": -1e30, "deviation": 1e-30},
}
# The options that have no default. A fitted file has them for each leg.
NEEDS = {"calibrated": ("mean", "deviation"), "quantile": ("quantiles",)}
