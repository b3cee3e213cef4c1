"""The three kinds of reranker behind one call, whose scores are checked and whose errors are safe to show."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from esfusion.config.models import RerankerSpec, ScoreFunction
from esfusion.errors import EsfusionError

# Gives the seconds that remain. Raises TimeoutError once nobody waits for the result.
TimeLeft: TypeAlias = Callable[[], float]
Reranker: TypeAlias = Callable[[str, list[str], TimeLeft], Iterable[float]]


class Failure(Exception):
    """A cause in esfusion's own words. Any other exception's message may quote the query or a key."""


def load(spec: RerankerSpec) -> Reranker:
    if spec.function is not None:
        function = _import(spec.function) if isinstance(spec.function, str) else spec.function
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise EsfusionError("its `function` must be a plain function of a query and a list of texts, not async")
        return lambda query, texts, time_left: function(query, texts)
    if spec.url is not None:
        from esfusion.models.service import RerankService

        return RerankService(spec).score
    from esfusion.models.cross_encoder import CrossEncoder

    return CrossEncoder(str(spec.model)).score


def checked(result: Iterable[float], count: int) -> list[float]:
    if isinstance(result, Mapping | set | bytes) or not isinstance(result, Iterable):
        raise Failure(f"gave a {type(result).__name__} instead of a list of scores")
    scores = list(result)
    if len(scores) != count:
        raise Failure(f"gave {len(scores)} scores for {count} texts")
    try:
        if all(map(math.isfinite, scores)):
            return [float(score) for score in scores]
    except (TypeError, OverflowError):
        pass
    raise Failure("gave a score that is not a finite number")


def _import(name: str) -> ScoreFunction:
    try:
        function: ScoreFunction = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise EsfusionError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    return function
