"""The three kinds of reranker behind one call, whose scores are checked."""

import math
from collections.abc import Callable, Iterable, Mapping

from esfusion.config.models import RerankerSpec
from esfusion.models.base import Failure, TimeLeft, users_function
from esfusion.wire import Rerank


def load(spec: RerankerSpec) -> Callable[[Rerank, TimeLeft], list[float]]:
    score = _scorer(spec)
    return lambda step, time_left: _checked(score(step.query, list(step.texts), time_left), len(step.texts))


def _scorer(spec: RerankerSpec) -> Callable[[str, list[str], TimeLeft], Iterable[float]]:
    if spec.function is not None:
        function = users_function(spec.function, "a query and a list of texts")
        return lambda query, texts, time_left: function(query, texts)
    if spec.url is not None:
        from esfusion.models.service import RerankService

        return RerankService(spec).score
    from esfusion.models.cross_encoder import CrossEncoder

    return CrossEncoder(spec).score


def _checked(result: Iterable[float], count: int) -> list[float]:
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
