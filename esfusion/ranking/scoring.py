"""From each leg's hits to one scored list, under any profile but `compat`.

What it needs beyond the hits it asks of an `Asker`. When serving that is the cluster, and when tuning a recording,
so the ranking that is tuned is the ranking that is served.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain

from esfusion.config import Profile
from esfusion.errors import SettingError
from esfusion.fusion.adaptive import classify, predicted_factors, query_features
from esfusion.fusion.normalize import NEEDS
from esfusion.fusion.ranking import Listed, Ranking, apply_rule, is_flat, ranks, screened, with_completed
from esfusion.fusion.rule import LegRule, Normalizer
from esfusion.ranking.refine import refined
from esfusion.ranking.traits import Asker, LegTraits, text_of
from esfusion.search.legs import Part, Ranked
from esfusion.search.retrievers import cut_to
from esfusion.wire import Plan


def scored(
    profile: Profile,
    name: str,
    children: Sequence[Ranked],
    legs: Sequence[LegTraits],
    rules: Sequence[LegRule],
    asker: Asker,
) -> Plan[Ranked]:
    rule = profile.rule
    cut_short = [len(child.scores) >= profile.depth for child in children]
    lists = [_list_of(profile, child, leg) for child, leg in zip(children, legs, strict=True)]
    rules = _for_this_query(profile, lists, legs, rules, asker)
    group_of = (lambda key: asker.value_of(key, profile.dedup_by)) if profile.dedup_by else None
    lists = screened(lists, rule, rules, group_of)

    # A leg that gave all its hits one score was cut at random, so it must be asked about the other candidates.
    arbitrary = [short and is_flat(each) for short, each in zip(cut_short, lists, strict=True)]
    if rule.method == "cascade":
        asked = [at != rule.retriever for at in range(len(lists))]
        candidates = list(lists[rule.retriever])
    else:
        asked = [flat or (profile.complete and bool(each)) for flat, each in zip(arbitrary, lists, strict=True)]
        candidates = list(dict.fromkeys(chain.from_iterable(lists))) if any(asked) else []
    wanted = {at: [key for key in candidates if key not in lists[at]] for at, ask in enumerate(asked) if ask}
    found = (yield from asker.complete(wanted)) if wanted else {}

    completed = [found[at].scores if at in found else {} for at in range(len(legs))]
    for at, (each, leg) in enumerate(zip(lists, legs, strict=True)):
        if arbitrary[at] and not profile.complete:
            completed[at] = {key: score for key, score in completed[at].items() if score in each.values()}
        if arbitrary[at] and rule.stable_ties:
            others = {key for other, flat in zip(lists, arbitrary, strict=True) if not flat for key in other}
            lists[at] = {key: score for key, score in each.items() if key in others}
        # A lexical leg that returned all of its matches is known to give the others 0.
        if rules[at].normalizer == Normalizer("excess") and leg.kind == "lexical" and not cut_short[at]:
            rules[at] = rules[at]._replace(normalizer=Normalizer("excess", {"floor": 0.0}))
    scores, values = apply_rule(list(map(with_completed, lists, completed)), rule, rules)
    parts = [
        Part(Ranked(child.name, dict(each), child.explain), value, leg_rule.weight, more, ranks(each, rule))
        for child, each, value, leg_rule, more in zip(children, lists, values, rules, completed, strict=True)
    ]
    fused = Ranked(name, scores, None, parts)
    if profile.refine:
        fused = yield from refined(profile, fused, legs, asker)
    if profile.probability:
        fused = replace(fused, scores={key: profile.probability.at(score) for key, score in fused.scores.items()})
    return fused


def _list_of(profile: Profile, child: Ranked, leg: LegTraits) -> Ranking:
    kept: dict[Hashable, float] = cut_to(child, profile.depth).scores
    if leg.is_sorted:
        return Listed(kept)
    if profile.rule.stable_ties and len(child.scores) > profile.depth and not is_flat(child.scores):
        # Which of the hits that tie at the cut came first depends on the order of indexing.
        beyond = list(child.scores.values())[profile.depth]
        return {key: score for key, score in kept.items() if score != beyond}
    return kept


def _for_this_query(
    profile: Profile, lists: Sequence[Ranking], legs: Sequence[LegTraits], rules: Sequence[LegRule], asker: Asker
) -> list[LegRule]:
    """The rules with this query's weights, and with the statistics that a file has for each leg."""
    rules, factors = list(rules), [1.0] * len(legs)
    if profile.classes:
        asker.notes["class"] = name = classify(text_of(legs), profile.classes)
        factors = [profile.classes[name].factors.get(leg.kind, 1.0) for leg in legs]
    if profile.stored:
        fitted, by_id = profile.stored.fitted, {leg.id: each for leg, each in zip(legs, lists, strict=True)}
        if fitted.weighting:
            predicted = predicted_factors(fitted.weighting, query_features(text_of(legs), by_id))
            factors = [factor * predicted.get(leg.id, 1.0) for factor, leg in zip(factors, legs, strict=True)]
        for leg_id, each in by_id.items():
            profile.stored.recent[leg_id].append(next(iter(each.values()), 0.0))
    for at, (rule, leg) in enumerate(zip(rules, legs, strict=True)):
        name, options = rule.normalizer
        if lacking := [key for key in NEEDS.get(name, ()) if key not in options]:
            if not profile.stored:
                raise SettingError(("fusion", "normalize"), f"{name} needs a profile that esfusion calibrate wrote")
            options = {**options, **{key: getattr(profile.stored.fitted.legs[leg.id], key) for key in lacking}}
        if lacking or factors[at] != 1:
            rules[at] = rule._replace(weight=rule.weight * factors[at], normalizer=Normalizer(name, options))
    if profile.explain:
        asker.notes["weights"] = [rule.weight for rule in rules]
    return rules
