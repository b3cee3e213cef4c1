"""Normalizers: one leg's raw scores in, comparable scores out, in the same order. A leg is never empty."""

import math
from collections.abc import Callable, Sequence

Scores = Sequence[float]


def none(scores: Scores) -> Scores:
    return scores


def minmax(scores: Scores) -> Scores:
    """Lee 1997. A lone hit, or equal hits, get 1: the leg still votes for what it found."""
    low, high = min(scores), max(scores)
    if low == high:
        return [1.0] * len(scores)
    return [(score - low) / (high - low) for score in scores]


def zscore(scores: Scores) -> Scores:
    """Montague and Aslam 2001, shifted so that the lowest hit is 0 and a missing hit is no better."""
    low = min(scores)
    shifted = [score - low for score in scores]
    mean = math.fsum(shifted) / len(shifted)
    deviation = math.hypot(*[score - mean for score in shifted]) / math.sqrt(len(shifted))
    return [score / deviation for score in shifted] if deviation else [0.0] * len(shifted)


NORMALIZERS: dict[str, Callable[[Scores], Scores]] = {"none": none, "minmax": minmax, "zscore": zscore}
