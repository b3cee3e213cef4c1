"""`fuse`: the fusion core for plain Python lists and dicts."""

import math
from collections.abc import Hashable, Iterable, Mapping
from operator import itemgetter
from typing import Any, TypeVar, cast

from esfusion import checks
from esfusion.errors import SettingError
from esfusion.fusion.rule import RULE_SETTINGS, Ranking, Rule, apply_rule, read_rule, weights_for

Id = TypeVar("Id", bound=Hashable)


def fuse(
    legs: Iterable[Mapping[Id, float] | Iterable[Id]], method: str = "rrf", **settings: Any
) -> list[tuple[Id, float]]:
    """Fuses ranked lists into one list of (id, score), best first.

    A leg is a list of ids, best first, or a dict from id to score, where higher is better.
    `method` is `rrf`, `combsum` or `combmnz`. The settings are `k` (60), `normalize` (`minmax`) and `weights`.
    """
    rule = read_rule({**checks.mapping(settings, (), RULE_SETTINGS), "method": method})
    rankings = [_ranking(leg, rule, ("legs", position)) for position, leg in enumerate(legs)]
    weights = weights_for(rule.weights, [f"leg {position}" for position in range(len(rankings))], ())
    return cast(list[tuple[Id, float]], list(apply_rule(rankings, rule, weights).scores.items()))


def _ranking(leg: Any, rule: Rule, path: checks.Path) -> Ranking:
    if isinstance(leg, str | bytes | set | frozenset) or not isinstance(leg, Iterable):
        raise SettingError(path, f"must be a list of ids or a dict of scores, not {checks.shown(leg)}")
    try:
        if isinstance(leg, Mapping):
            return _by_score(leg.items(), path)
        hits = list(leg)
        if hits and isinstance(hits[0], tuple) and len(hits[0]) == 2 and isinstance(hits[0][1], float):
            return _by_score(hits, path)  # what `fuse` itself returns
        if hits and rule.reads_scores:
            raise SettingError(path, f"{rule.method} needs scores; give a dict from id to score, or use rrf")
        return dict.fromkeys(hits, 0.0)
    except TypeError as error:
        raise SettingError(path, f"ids must be hashable and scores must be numbers: {error}") from error


def _by_score(hits: Iterable[tuple[Hashable, float]], path: checks.Path) -> Ranking:
    ranking: dict[Hashable, float] = {}
    for key, score in sorted(hits, key=itemgetter(1), reverse=True):
        if not math.isfinite(score):
            raise SettingError(path, f"the score of {checks.shown(key)} is {score}; scores must be finite")
        ranking.setdefault(key, float(score))
    return ranking
