"""A fusion rule, and the one function that applies it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from esfusion import checks
from esfusion.errors import SettingError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.normalize import NORMALIZERS

# One leg's documents, best first, with their raw scores.
Ranking = Mapping[Hashable, float]


@dataclass(frozen=True, slots=True)
class Rule:
    method: str = "rrf"
    normalize: str = "minmax"
    k: float = 60
    weights: tuple[float, ...] | None = None

    @property
    def reads_scores(self) -> bool:
        return self.method != "rrf"


RULE_SETTINGS = ("method", "normalize", "k", "weights")


def read_rule(settings: Mapping[str, Any], path: checks.Path = ()) -> Rule:
    """The rule in these settings, checked. Keys that are not a rule's are left to the caller."""
    weights = settings.get("weights")
    if weights is not None:
        where = (*path, "weights")
        weights = tuple(checks.number(weight, where) for weight in checks.listed(weights, where))
    return Rule(
        method=checks.one_of(settings.get("method", "rrf"), (*path, "method"), COMBINERS),
        normalize=checks.one_of(settings.get("normalize", "minmax"), (*path, "normalize"), NORMALIZERS),
        k=checks.number(settings.get("k", 60), (*path, "k")),
        weights=weights,
    )


def weights_for(weights: Sequence[float] | None, names: Sequence[str], path: checks.Path) -> Sequence[float]:
    if weights is None:
        return [1.0] * len(names)
    if len(weights) != len(names):
        problem = f"got {len(weights)} weights for {len(names)} legs ({', '.join(names)})"
        raise SettingError((*path, "weights"), f"{problem}; give one weight per leg")
    return weights


class Fused(NamedTuple):
    scores: dict[Hashable, float]  # best first
    values: Sequence[Ranking]  # for each leg, what it gave each document before its weight


def apply_rule(rankings: Sequence[Ranking], rule: Rule, weights: Sequence[float]) -> Fused:
    values = [_values(ranking, rule) for ranking in rankings]
    # A leg of weight 0 brings its documents along, but has no say in their order.
    voters = [leg for leg, weight in zip(values, weights, strict=True) if weight]
    scores = COMBINERS[rule.method](voters, [weight for weight in weights if weight])
    # Ties go to the strongest single rank, then to the earlier leg. That is the order of first sight when
    # the legs are read rank by rank, and the sort is stable.
    gap = object()
    seen = dict.fromkeys(chain(chain.from_iterable(zip_longest(*voters, fillvalue=gap)), *values))
    seen.pop(gap, None)
    keys = list(seen)
    totals = [scores.get(key, 0.0) for key in keys]
    return Fused({keys[place]: totals[place] for place in _best_first(totals)}, values)


def _values(ranking: Ranking, rule: Rule) -> Ranking:
    if not rule.reads_scores:
        return {key: 1 / (rule.k + rank) for rank, key in enumerate(ranking, start=1)}
    scores = list(ranking.values())
    return dict(zip(ranking, NORMALIZERS[rule.normalize](scores), strict=True)) if scores else {}


def _best_first(totals: list[float]) -> list[int]:
    """Places by falling total. Sums that differ only by rounding, such as a+b+c and c+b+a, are made equal."""
    order = sorted(range(len(totals)), key=totals.__getitem__, reverse=True)
    above, levelled = float("inf"), False
    for place in order:
        total = totals[place]
        if 0 < above - total <= total * 1e-15:
            totals[place], levelled = above, True
        else:
            above = total
    return _best_first(totals) if levelled else order
