"""Whether two groups differ, from one figure for each of their independent members."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from esfusion.stats.paired import ALPHA

Figures = NDArray[np.float64]
CAP_PERCENTILE = 99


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
