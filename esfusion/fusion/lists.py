"""The fusion core for plain Python: `fuse` for lists and dicts, and the registering of one's own methods."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any, TypeVar, cast

from esfusion import checks
from esfusion.errors import EsfusionError, SettingError
from esfusion.fusion.combine import COMBINERS, Values, Weights
from esfusion.fusion.normalize import NEEDS, NORMALIZERS, Scores
from esfusion.fusion.ranking import Listed, Ranking, apply_rule, by_falling_score, on_top, screened
from esfusion.fusion.rule import RULE_SETTINGS, LegRule, leg_rules, read_rule

Id = TypeVar("Id", bound=Hashable)
RERANK_TOP = 20
_BUILT_IN = frozenset({*COMBINERS, *NORMALIZERS, "auto", "compat", "native"})


def fuse(
    legs: Iterable[Mapping[Id, float] | Iterable[Id]],
    method: str = "rrf",
    *,
    dedup_by: Mapping[Id, Hashable] | Callable[[Id], Hashable] | None = None,
    rerank: Callable[[list[Id]], Iterable[float]] | None = None,
    rerank_top: int = RERANK_TOP,
    **settings: Any,
) -> list[tuple[Id, float]]:
    """Fuses ranked lists into one list of (id, score), best first.

    A leg is a list of ids, best first, or a dict from id to score, where higher is better.
    `dedup_by` gives an id's canonical id, or None. `rerank` gives new scores for the best ids.
    The other settings are a profile's: `k`, `normalize`, `weights`, `ties`, `stable_ties`, `floor`, `min_hits`
    and `retriever`.
    """
    rule = read_rule({**checks.mapping(settings, (), RULE_SETTINGS), "method": method})
    if rule.method == "learned":
        raise SettingError(("method",), "learned needs a cluster's vectors, and a profile that esfusion tune wrote")
    given = list(legs)
    rules = leg_rules(rule, [f"leg {place}" for place in range(len(given))], ())
    rankings = [_ranking(leg, rules[place], ("legs", place)) for place, leg in enumerate(given)]
    group_of: Any = dedup_by.get if isinstance(dedup_by, Mapping) else dedup_by
    if group_of is not None and not callable(group_of):
        raise SettingError(("dedup_by",), "must be a dict, or a function, from an id to its canonical id")
    scores = apply_rule(screened(rankings, rule, rules, group_of), rule, rules).scores
    if rerank and scores:
        best: list[Any] = list(islice(scores, checks.whole(rerank_top, ("rerank_top",), 1)))
        new = [float(score) for score in rerank(best)]
        if len(new) != len(best) or not all(map(math.isfinite, new)):
            raise SettingError(("rerank",), f"must return a finite score for each of the {len(best)} ids")
        scores = on_top(scores, dict(zip(best, new, strict=True)))
    return cast(list[tuple[Id, float]], list(scores.items()))


def _ranking(leg: Any, rule: LegRule, path: checks.Path) -> Ranking:
    if isinstance(leg, str | bytes | set | frozenset) or not isinstance(leg, Iterable):
        raise SettingError(path, f"must be a list of ids or a dict of scores, not {checks.shown(leg)}")
    if lacking := [key for key in NEEDS.get(rule.normalizer.name, ()) if key not in rule.normalizer.options]:
        raise SettingError(("normalize",), f"{rule.normalizer.name} needs `{'` and `'.join(lacking)}`")
    try:
        if isinstance(leg, Mapping):
            return _by_score(list(leg), list(leg.values()), path)
        hits = list(leg)
        if hits and isinstance(hits[0], tuple) and len(hits[0]) == 2 and isinstance(hits[0][1], float):
            return _by_score([key for key, _ in hits], [score for _, score in hits], path)  # what `fuse` itself returns
        ranking = Listed(dict.fromkeys(hits, 0.0))
    except TypeError as error:
        raise SettingError(path, f"ids must be hashable and scores must be numbers: {error}") from error
    if hits and (rule.floor is not None or (rule.weight and rule.normalizer.name != "rank")):
        raise SettingError(path, "this rule needs scores; give a dict from id to score, or use rrf without a floor")
    return ranking


def _by_score(keys: Sequence[Hashable], scores: Sequence[float], path: checks.Path) -> Ranking:
    if not all(map(math.isfinite, scores)):
        key, score = next(hit for hit in zip(keys, scores, strict=True) if not math.isfinite(hit[1]))
        raise SettingError(path, f"the score of {checks.shown(key)} is {score}; scores must be finite")
    ranking = by_falling_score(keys, list(map(float, scores)))
    if len(ranking) < len(keys):  # a repeated id keeps its best score
        ranking.update(sorted(zip(keys, map(float, scores), strict=True), key=itemgetter(1)))
    return ranking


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
