"""Lets a user add a method or a normalizer, which is then valid wherever the built-in ones are."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain

from esfusion.errors import EsfusionError
from esfusion.fusion.combine import COMBINERS, Values, Weights
from esfusion.fusion.normalize import NORMALIZERS, Scores

_BUILT_IN = frozenset({*COMBINERS, *NORMALIZERS, "auto", "compat", "native"})


def register_method(name: str, function: Callable[[Sequence[float | None], Weights], float]) -> None:
    """Adds a fusion method, in which `function(values, weights)` returns one document's score.

    `values` has each leg's normalized score for it, or None. Legs that are empty or weigh 0 are left out.
    """

    def combine(legs: Values, weights: Weights) -> dict[Hashable, float]:
        keys = list(dict.fromkeys(chain.from_iterable(legs)))
        scores = _checked(name, len(keys), lambda: [function([leg.get(key) for leg in legs], weights) for key in keys])
        return dict(zip(keys, scores, strict=True))

    COMBINERS[_new(name)] = combine


def register_normalizer(name: str, function: Callable[[Scores], Iterable[float]]) -> None:
    """Adds a normalizer, in which `function(scores)` gets one leg's raw scores, best first, and returns as many."""
    NORMALIZERS[_new(name)] = lambda scores: _checked(name, len(scores), lambda: function(scores))


def _new(name: str) -> str:
    if name in _BUILT_IN:
        raise ValueError(f"{name} is built in; choose another name")
    return name


def _checked(name: str, count: int, compute: Callable[[], Iterable[float]]) -> list[float]:
    try:
        scores = [float(score) for score in compute()]
    except Exception as error:
        raise EsfusionError(f"the function {name} raised {error!r}", status=500, kind="exception") from error
    if len(scores) != count or not all(map(math.isfinite, scores)):
        raise EsfusionError(f"the function {name} must give a finite score for each hit", status=500, kind="exception")
    return scores
