"""Whether rankers differ: from their scores on the same queries, or from one figure for each member of two groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from esfusion.errors import needs_extra

with needs_extra("compare"):
    from scipy.special import stdtr, stdtrit

ALPHA = 0.05
_TIE = 1e-9
Figures = NDArray[np.float64]
CAP_PERCENTILE = 99


@dataclass(frozen=True)
class Difference:
    """One ranker's scores less the baseline's. `low` and `high` bound the mean at 95%, uncorrected."""

    mean: float
    low: float
    high: float
    wins: int
    ties: int
    losses: int
    p: float

    @property
    def significant(self) -> bool:
        return self.p < ALPHA

    def reversed(self) -> "Difference":
        """Returns the baseline's scores less the ranker's."""
        return Difference(-self.mean, -self.high, -self.low, self.losses, self.ties, self.wins, self.p)


def interval(values: Sequence[float], least: float = 0.0) -> tuple[float, float, float]:
    """Returns the mean of values between `least` and 1, and its 95% confidence interval by Student's t."""
    mean, error = _mean_and_error(values)
    margin = float(stdtrit(len(values) - 1, 1 - ALPHA / 2)) * error if len(values) > 1 else math.inf
    return mean, max(least, mean - margin), min(1.0, mean + margin)


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    count = len(values)
    mean = math.fsum(values) / count
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / max(1, count - 1) / count)


def difference(baseline: Sequence[float], scores: Sequence[float]) -> Difference:
    """Compares two rankers by a two-sided paired t-test."""
    gains = [score - base for base, score in zip(baseline, scores, strict=True)]
    wins = sum(1 for gain in gains if gain > _TIE)
    losses = sum(1 for gain in gains if gain < -_TIE)
    mean, error = _mean_and_error(gains)
    p = 2 * float(stdtr(len(gains) - 1, -abs(mean) / error)) if error else 0.0
    # A few equal gains have no variance, and would pass for certainty. Chance alone gives them all one sign this often.
    by_chance = min(1.0, 2.0 ** (1 - min(wins + losses, 1000)))
    return Difference(*interval(gains, -1.0), wins, len(gains) - wins - losses, losses, max(p, by_chance))


def corrected(differences: Mapping[str, Difference]) -> dict[str, Difference]:
    """Corrects each p for the number of differences, by Holm's method."""
    found, p = dict(differences), 0.0
    for place, name in enumerate(sorted(found, key=lambda name: found[name].p)):
        p = min(1.0, max(p, (len(found) - place) * found[name].p))
        found[name] = replace(found[name], p=p)
    return found


def welch(control: Figures, other: Figures, tests: int = 1, is_skewed: bool = False) -> dict[str, float]:
    """Returns the difference of the means, its interval and p, by Welch's t-test.

    Bonferroni's correction for that many `tests` widens the interval as well, so the two always agree.

    With skewed figures, such as revenue, a small group that happens to lack large ones has both a low mean and a low
    variance, and Welch's test mistakes that for evidence. The error is then at least that of the pooled variance.
    """
    mean = float(other.mean() - control.mean())
    parts = [(float(group.var(ddof=1)) / len(group), len(group) - 1) for group in (control, other)]
    error = math.sqrt(sum(variance for variance, _ in parts))
    if error < 1e-12:  # every member of a group did the same
        return {"mean": mean, "low": mean, "high": mean, "p": 1.0 if abs(mean) < 1e-9 else 0.0}
    freedom = error**4 / sum(variance**2 / count for variance, count in parts)
    if is_skewed:
        pooled = sum(float(group.var()) * len(group) for group in (control, other)) / (len(control) + len(other) - 2)
        error = max(error, math.sqrt(pooled * (1 / len(control) + 1 / len(other))))
    margin = float(stdtrit(freedom, 1 - ALPHA / 2 / tests)) * error
    p = min(1.0, tests * 2 * float(stdtr(freedom, -abs(mean) / error)))
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "p": p}


def cap_for(groups: Sequence[Figures]) -> float:
    """Returns the size at which to winsorize some amounts, of which most may be 0. All groups share it."""
    sizes = np.abs(np.concatenate(groups))
    return float(np.percentile(sizes[sizes > 0], CAP_PERCENTILE, method="lower")) if sizes.any() else 0.0
