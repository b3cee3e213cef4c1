"""Ranked lists, and their fusion under one of esfusion's own profiles.

That takes two steps, `screen` and then `fuse`, because a profile may need scores that the legs did not return. A search
asks the cluster for those in between, and tuning looks them up in a recording.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, islice

from esfusion.config import Profile
from esfusion.engines.documents import DocKey
from esfusion.errors import SettingError
from esfusion.fusion.adaptive import classify, predicted_factors, query_features
from esfusion.fusion.normalize import NEEDS
from esfusion.fusion.ranking import Listed, Ranking, apply_rule, is_flat, ranks, screened, with_completed
from esfusion.fusion.rule import LegRule, Normalizer
from esfusion.request.search import LegTraits
from esfusion.wire import Json

# The documents whose scores are wanted from each leg, by the leg's place.
Missing = Mapping[int, Sequence[DocKey]]
# Each leg's best are looked at even if no other leg found them, since another may be unable to see them.
_FROM_EACH_LEG = 5
# Under `dedup_by`, a leg or a fusion may have found another copy than the one that is shown.
ANOTHER_COPY: Json = {"value": 0.0, "description": "another copy of this document", "details": []}


@dataclass(frozen=True, slots=True)
class Ranked:
    """The list that a leg or a fusion gave."""

    name: str
    scores: dict[DocKey, float]  # best first
    # Gives the engine's kind of explanation for a hit. None for esfusion's own fusion.
    explain: Callable[[DocKey], Json] | None
    parts: Sequence["Part"] = ()
    notes: Json = field(default_factory=dict)  # for the response's `fusion` block under `explain`
    outside: Set[DocKey] = frozenset()  # hits that set the scale of its scores, but are not in the result set

    def top(self, count: int) -> "Ranked":
        """Returns the list cut to this many hits."""
        return self if len(self.scores) <= count else replace(self, scores=dict(islice(self.scores.items(), count)))

    def at_least(self, min_score: float | None) -> "Ranked":
        """Returns the list without the hits below this score."""
        if not min_score:
            return self
        return replace(self, scores={key: score for key, score in self.scores.items() if score >= min_score})

    def noting(self, **notes: object) -> "Ranked":
        return replace(self, notes=self.notes | notes)


@dataclass(frozen=True, slots=True)
class Completed:
    """What a leg says of documents that it did not return."""

    scores: Ranking = field(default_factory=dict)  # of those that it matches
    unseen: Set[DocKey] = frozenset()  # these lack the field that it searches
    explanations: Mapping[DocKey, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """One child of a fusion, and what it gave each document."""

    ranked: Ranked
    values: Ranking  # its scores after ranks or a normalizer, and before its weight
    weight: float
    completed: Completed = field(default_factory=Completed)
    ranks: Sequence[int] | None = None  # if not 1, 2, 3 and so on

    @cached_property
    def rank_of(self) -> dict[DocKey, int]:
        return dict(zip(self.ranked.scores, self.ranks or count(1), strict=False))

    @property
    def raw_scores(self) -> dict[DocKey, float]:
        return {**self.ranked.scores, **self.completed.scores}

    def explain(self, key: DocKey) -> Json:
        assert self.ranked.explain  # only the outermost fusion can be esfusion's own
        return self.completed.explanations.get(key) or self.ranked.explain(key)


@dataclass(frozen=True, slots=True)
class ScreenedLeg:
    """One leg's list, ready to be fused."""

    source: Ranked
    hits: Ranking
    rule: LegRule
    is_arbitrary: bool  # it gave all its hits one score and had more, so it was cut at random


@dataclass(frozen=True, slots=True)
class Screened:
    legs: Sequence[ScreenedLeg]
    missing: Missing
    notes: Json


def screen(
    profile: Profile,
    children: Sequence[Ranked],
    traits: Sequence[LegTraits],
    rules: Sequence[LegRule],
    group_of: Callable[[DocKey], Hashable] | None = None,
) -> Screened:
    """Cuts each list to the depth, applies floors and `dedup_by`, and weighs the legs for this query."""
    lists = [_to_depth(profile, child, leg) for child, leg in zip(children, traits, strict=True)]
    factors, notes = _query_factors(profile, lists, traits)
    rules = [
        _rule_for_query(profile, rule, leg, factor, returned_all=len(child.scores) < profile.depth)
        for rule, leg, factor, child in zip(rules, traits, factors, children, strict=True)
    ]
    kept = screened(lists, profile.rule, rules, group_of)
    legs = [
        ScreenedLeg(child, hits, rule, _is_arbitrary(profile, child, hits, leg))
        for child, hits, rule, leg in zip(children, kept, rules, traits, strict=True)
    ]
    return Screened(legs, _missing(profile, legs), notes)


def fuse(profile: Profile, name: str, lists: Screened, completed: Mapping[int, Completed]) -> Ranked:
    """Combines screened lists into one. `completed` has the scores that were missing, where a leg could give them."""
    legs = [_without_arbitrary_hits(leg, lists.legs) for leg in lists.legs] if profile.rule.stable_ties else lists.legs
    added = [_usable(profile, leg, completed.get(place, Completed())) for place, leg in enumerate(lists.legs)]
    whole = [with_completed(leg.hits, more.scores) for leg, more in zip(legs, added, strict=True)]
    scores, values = apply_rule(whole, profile.rule, [leg.rule for leg in legs])
    parts = [
        Part(replace(leg.source, scores=dict(leg.hits)), value, leg.rule.weight, more, ranks(leg.hits, profile.rule))
        for leg, value, more in zip(legs, values, added, strict=True)
    ]
    if outside := {key for leg in legs for key in leg.source.outside}:
        scores = {key: score for key, score in scores.items() if key not in outside}
    return Ranked(name, scores, None, parts, lists.notes)


def calibrate(profile: Profile, ranked: Ranked) -> Ranked:
    """Turns scores into probabilities of relevance, if the profile was fitted for that."""
    if not profile.probability:
        return ranked
    return replace(ranked, scores={key: profile.probability.at(score) for key, score in ranked.scores.items()})


@dataclass(frozen=True, slots=True)
class Head:
    """The best candidates, which get the second look."""

    keys: Sequence[DocKey]
    missing: Missing


def head_of(profile: Profile, fused: Ranked, legs: Sequence[LegTraits]) -> Head | None:
    """Returns the candidates to refine, or None if the fused order stands as it is."""
    voters = voting(fused)
    # A leg that gives every hit one score is a filter, unless weighing can tell its hits by their words.
    is_read = [profile.weighs and leg.text for leg in legs]
    ordering = [at for at, part in voters.items() if is_read[at] or not is_flat(part.ranked.scores)]
    if not profile.refine or len(ordering) < 2:
        return None
    if profile.weighs:
        weighed = dict.fromkeys(key for part in voters.values() for key in islice(part.values, profile.refine))
        return Head(list(weighed), {})
    each_legs_best = (islice(part.values, _FROM_EACH_LEG) for part in voters.values())
    best = dict.fromkeys(chain(islice(fused.scores, profile.refine), *each_legs_best))
    keys = [key for key in best if key in fused.scores]
    if profile.rule.method not in ("combsum", "learned"):  # only a sum can take in what is found later
        return Head(keys, {})
    return Head(keys, {place: [key for key in keys if key not in part.values] for place, part in voters.items()})


def words_of(legs: Sequence[LegTraits]) -> str:
    return next((leg.text.words for leg in legs if leg.text), "")


def voting(fused: Ranked) -> dict[int, Part]:
    """Returns the legs that have a say in a fused list, by their places."""
    return {place: part for place, part in enumerate(fused.parts) if part.weight and part.values}


def _is_arbitrary(profile: Profile, child: Ranked, hits: Ranking, leg: LegTraits) -> bool:
    if profile.weighs and leg.text and not profile.rule.stable_ties:  # weighing finds the other ties by their words
        return False
    return len(child.scores) >= profile.depth and is_flat(hits)


def _to_depth(profile: Profile, child: Ranked, leg: LegTraits) -> Ranking:
    kept = child.top(profile.depth).scores
    if leg.is_sorted:
        return Listed(kept)
    if profile.rule.stable_ties and len(child.scores) > profile.depth and not is_flat(child.scores):
        # Which of the hits that tie at the cut came first depends on the order of indexing.
        beyond = list(child.scores.values())[profile.depth]
        return {key: score for key, score in kept.items() if score != beyond}
    return kept


def _query_factors(profile: Profile, lists: Sequence[Ranking], legs: Sequence[LegTraits]) -> tuple[list[float], Json]:
    """Returns what to multiply each leg's weight by for this query, and notes on why."""
    factors, notes = [1.0] * len(legs), {}
    if profile.classes:
        notes["class"] = classify(words_of(legs), profile.classes)
        factors = [profile.classes[notes["class"]].factors.get(leg.kind, 1.0) for leg in legs]
    if profile.stored and (weighting := profile.stored.fitted.weighting):
        by_id = {leg.id: hits for leg, hits in zip(legs, lists, strict=True)}
        predicted = predicted_factors(weighting, query_features(words_of(legs), by_id))
        factors = [factor * predicted.get(leg.id, 1.0) for factor, leg in zip(factors, legs, strict=True)]
    return factors, notes


def _rule_for_query(profile: Profile, rule: LegRule, leg: LegTraits, factor: float, returned_all: bool) -> LegRule:
    name, options = rule.normalizer
    if lacking := [key for key in NEEDS.get(name, ()) if key not in options]:
        if not profile.stored:
            raise SettingError(("fusion", "normalize"), f"{name} needs a profile that esfusion calibrate wrote")
        options = {**options, **{key: getattr(profile.stored.fitted.legs[leg.id], key) for key in lacking}}
    if name == "excess" and not options and leg.kind == "lexical" and returned_all:
        options = {"floor": 0.0}  # which is what it is known to give all other documents
    return rule._replace(weight=rule.weight * factor, normalizer=Normalizer(name, options))


def _missing(profile: Profile, legs: Sequence[ScreenedLeg]) -> Missing:
    if profile.rule.method == "cascade":
        asked = [place for place in range(len(legs)) if place != profile.rule.retriever]
        candidates = list(legs[profile.rule.retriever].hits)
    else:
        asked = [place for place, leg in enumerate(legs) if leg.is_arbitrary or (profile.complete and leg.hits)]
        candidates = list(dict.fromkeys(chain.from_iterable(leg.hits for leg in legs))) if asked else []
    return {place: [key for key in candidates if key not in legs[place].hits] for place in asked}


def _usable(profile: Profile, leg: ScreenedLeg, completed: Completed) -> Completed:
    """Returns the completed scores that count.

    A leg whose hits all tie returned an arbitrary few of its matches, and was asked about the other candidates for
    that reason alone. Only those that tie with its hits then join its list.
    """
    if profile.complete or not leg.is_arbitrary:
        return completed
    tied = next(iter(leg.hits.values()))
    return replace(completed, scores={key: score for key, score in completed.scores.items() if score == tied})


def _without_arbitrary_hits(leg: ScreenedLeg, legs: Sequence[ScreenedLeg]) -> ScreenedLeg:
    if not leg.is_arbitrary:
        return leg
    others = {key for other in legs if not other.is_arbitrary for key in other.hits}
    return replace(leg, hits={key: score for key, score in leg.hits.items() if key in others})
