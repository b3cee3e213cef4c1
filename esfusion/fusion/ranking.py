"""Applies a rule to ranked lists: screens each, gives its hits values, combines them and orders the result."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain, groupby, repeat
from operator import sub
from typing import Any, NamedTuple

from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.normalize import NORMALIZERS
from esfusion.fusion.rule import LegRule, Rule

# One leg's documents, best first, with their raw scores.
Ranking = Mapping[Hashable, float]
GroupOf = Callable[[Hashable], Hashable]


class Listed(dict[Hashable, float]):
    """A ranking whose order does not come from its scores, so equal scores are not ties."""


class Fused(NamedTuple):
    scores: dict[Hashable, float]  # best first
    values: Sequence[Ranking]  # for each leg, what it gave each document before its weight


def is_flat(ranking: Ranking) -> bool:
    """Tells whether a leg gave several hits one score, as a filter does. Their order then means nothing."""
    scores: Any = ranking.values()
    return len(scores) > 1 and not isinstance(ranking, Listed) and next(iter(scores)) == next(reversed(scores))


def by_falling_score(keys: Sequence[Hashable], scores: Sequence[float]) -> dict[Hashable, float]:
    """Returns a ranking, in which equal scores keep their order.

    It sorts places and not pairs, since many new pairs set off the garbage collector again and again.
    """
    order = sorted(range(len(keys)), key=scores.__getitem__, reverse=True)
    return dict(zip(map(keys.__getitem__, order), map(scores.__getitem__, order), strict=True))


def _like(ranking: Ranking, hits: Iterable[tuple[Hashable, float]]) -> Ranking:
    return Listed(hits) if isinstance(ranking, Listed) else dict(hits)


def screened(
    rankings: Sequence[Ranking], rule: Rule, legs: Sequence[LegRule], group_of: GroupOf | None = None
) -> list[Ranking]:
    """Returns what is left to fuse after floors, the merging of copies and abstentions.

    `group_of` gives a document's canonical id, or None. A group goes by its best-ranked copy in any leg, and has the
    score of its best copy in each.
    """
    kept = []
    for ranking, leg in zip(rankings, legs, strict=True):
        if leg.floor is not None:
            ranking = _like(ranking, (hit for hit in ranking.items() if hit[1] >= leg.floor))
        if rule.stable_ties and not isinstance(ranking, Listed):
            ranking = dict(sorted(ranking.items(), key=lambda hit: (-hit[1], repr(hit[0]))))
        kept.append(ranking)
    if group_of:
        standing: dict[Hashable, Hashable] = {}
        keys = _by_best_rank(kept, [ranks(ranking, rule) for ranking in kept])
        best_copy = {key: key if (group := group_of(key)) is None else standing.setdefault(group, key) for key in keys}
        for place, ranking in enumerate(kept):
            merged: dict[Hashable, float] = {}
            for key, score in ranking.items():
                merged.setdefault(best_copy[key], score)
            kept[place] = _like(ranking, merged.items())
    return [ranking if len(ranking) >= leg.min_hits else {} for ranking, leg in zip(kept, legs, strict=True)]


def with_completed(ranking: Ranking, scores: Ranking) -> Ranking:
    """Returns the ranking with further documents in their places."""
    return by_falling_score([*ranking, *scores], [*ranking.values(), *scores.values()]) if scores else ranking


def ranks(ranking: Ranking, rule: Rule) -> Sequence[int]:
    """Returns each hit's rank, from 1. Hits that share a rank take the best of their places, as in 1, 2, 2, 4."""
    if isinstance(ranking, Listed) or not (rule.shared_ranks or is_flat(ranking)):
        return range(1, len(ranking) + 1)
    shared: list[int] = []
    for _, tied in groupby(ranking.values()):
        shared += [len(shared) + 1] * len(list(tied))
    return shared


def apply_rule(rankings: Sequence[Ranking], rule: Rule, legs: Sequence[LegRule]) -> Fused:
    """Fuses screened rankings."""
    if rule.method == "cascade":
        retrieved = rankings[rule.retriever]
        rankings = [_like(each, (hit for hit in each.items() if hit[0] in retrieved)) for each in rankings]
    places = [ranks(ranking, rule) for ranking in rankings]
    values = [_values(*each, rule.k) for each in zip(rankings, places, legs, strict=True)]
    # A leg of weight 0 brings its documents along, but has no say in their order.
    voters = [at for at, leg in enumerate(legs) if leg.weight and rankings[at]]
    weights = [legs[at].weight for at in voters]
    scores = COMBINERS[rule.method]([values[at] for at in voters], weights) if voters else {}
    # Ties go to the strongest single rank, then to the earlier leg. The sort that follows is stable.
    ordering = [at for at in voters if not is_flat(rankings[at])]
    first = _by_best_rank([rankings[at] for at in ordering], [places[at] for at in ordering])
    rest = sorted((each for at, each in enumerate(rankings) if at not in voters), key=is_flat)
    keys = list(dict.fromkeys(chain(first, *(rankings[at] for at in voters if at not in ordering), *rest)))
    totals = list(map(scores.get, keys, repeat(0.0)))
    return Fused(_best_first(keys, totals), values)


def _by_best_rank(rankings: Sequence[Ranking], places: Sequence[Sequence[int]]) -> Iterable[Hashable]:
    """Returns each leg's documents in the order of their ranks, so one that several legs found comes again."""
    keys, all_places = list(chain(*rankings)), list(chain(*places))
    return map(keys.__getitem__, sorted(range(len(keys)), key=all_places.__getitem__))


def _values(ranking: Ranking, places: Sequence[int], leg: LegRule, k: float) -> Ranking:
    normalize = NORMALIZERS[leg.normalizer.name]
    if normalize is None or not ranking:
        return dict(zip(ranking, [1 / (k + rank) for rank in places], strict=True))
    return dict(zip(ranking, normalize(list(ranking.values()), **leg.normalizer.options), strict=True))


def _best_first(keys: list[Hashable], totals: list[float]) -> dict[Hashable, float]:
    """Sorts by falling total. Sums that differ only by rounding, such as a+b+c and c+b+a, are made equal."""
    ranked = by_falling_score(keys, totals)
    falling = list(ranked.values())
    smallest_gap = min(filter(None, map(sub, falling, falling[1:])), default=math.inf)
    if smallest_gap > max(falling, default=0.0) * 1e-15:
        return ranked
    above = math.inf
    for key, total in ranked.items():
        if above - total > total * 1e-15:
            above = total
        ranked[key] = above
    return by_falling_score(keys, [ranked[key] for key in keys])


def on_top(fused: Ranking, head: Ranking, keep_rest: bool = False) -> dict[Hashable, float]:
    """Returns the list with new scores for its best documents, which stay ahead of the rest.

    Equal ones keep their order. Scores stay at 0 or above and never rise. If need be the rest is scaled down, or with
    `keep_rest` the new scores are shifted up.
    """
    if not head:
        return dict(fused)
    rest = {key: score for key, score in fused.items() if key not in head}
    next_best, lowest = max(rest.values(), default=0.0), min(head.values())
    floor = next_best if keep_rest else 0.0
    best = by_falling_score(list(head), list(head.values()))
    if lowest < floor:
        best, lowest = {key: floor + (score - lowest) for key, score in best.items()}, floor
    if next_best > lowest:
        rest = {key: min(score * lowest / next_best, lowest) for key, score in rest.items()}
    return best | rest
