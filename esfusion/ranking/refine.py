"""`refine`: a second look at the best candidates, with their vectors and their text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from esfusion.config import Profile
from esfusion.engines.documents import DocKey
from esfusion.engines.source import texts_in, values_at
from esfusion.fusion.ranking import Ranking, is_flat, on_top
from esfusion.ranking.exact import exact_match
from esfusion.ranking.lists import Completed, Part, Ranked, as_others_rank
from esfusion.ranking.scoring import Missing
from esfusion.ranking.traits import LegTraits, text_of
from esfusion.syntax.words import Words
from esfusion.wire import Json

if TYPE_CHECKING:
    from esfusion.fusion.neighbours import Likeness

# Each leg's best are looked at even if no other leg found them, since another may be unable to see them.
_FROM_EACH_LEG = 5
# Scores below a leg's list say less than those in it.
_BELOW_THE_LIST = 0.5
_LEAST_SCORE = 0.01  # of a weighed hit, which leaves room below it for the deeper ranks


@dataclass(frozen=True, slots=True)
class Head:
    """The best candidates, which get the second look."""

    keys: Sequence[DocKey]
    missing: Missing


@dataclass(frozen=True, slots=True)
class Evidence:
    """What the second look goes by."""

    sources: Mapping[DocKey, Json]
    completed: Mapping[int, Completed]
    vectors: Mapping[DocKey, bytes | None] | None  # None without a vector leg


def head_of(profile: Profile, fused: Ranked, legs: Sequence[LegTraits]) -> Head | None:
    """Returns the candidates to refine, or None if the fused order stands as it is."""
    voting = _voting(fused)
    # A leg that gives every hit one score is a filter, unless weighing can tell its hits by their words.
    ordering = [
        at for at, part in voting.items() if not is_flat(part.ranked.scores) or (profile.weighs and legs[at].words)
    ]
    if not profile.refine or len(ordering) < 2:
        return None
    if profile.weighs:
        return Head(
            list(dict.fromkeys(key for part in voting.values() for key in islice(part.values, profile.refine))), {}
        )
    each_legs_best = (islice(part.values, _FROM_EACH_LEG) for part in voting.values())
    best = dict.fromkeys(chain(islice(fused.scores, profile.refine), *each_legs_best))
    keys = [key for key in best if key in fused.scores]
    if profile.rule.method not in ("combsum", "learned"):  # only a sum can take in what is found later
        return Head(keys, {})
    return Head(keys, {place: [key for key in keys if key not in part.values] for place, part in voting.items()})


def refine(profile: Profile, fused: Ranked, legs: Sequence[LegTraits], head: Head, evidence: Evidence) -> Ranked:
    """Rescores the head, which stays ahead of the rest of the list."""
    from esfusion.fusion.neighbours import likeness_of  # NumPy is slow to import
    from esfusion.ranking.weighing import weigh

    vectors = evidence.vectors or {}
    likeness = likeness_of([vectors.get(key) for key in head.keys])
    if evidence.vectors is not None and not likeness:
        fused = fused.noting(not_smoothed="too few of the best hits have vectors that the cluster can return")
    if profile.weighs:
        sources = {key: evidence.sources.get(key, {}) for key in head.keys}
        scores, parts = weigh(fused.parts, legs, profile.refine, sources, vectors, likeness)
        lowest = min(scores.values())
        # A hit that is below the cut-off has had its say in the weights.
        scores = {key: score - lowest + _LEAST_SCORE for key, score in scores.items() if key in fused.scores}
    else:
        scores, parts = _completed_and_smoothed(fused, legs, head, evidence, likeness)
    if profile.rule.method == "learned":
        scores = _learned(profile, scores, parts, legs, likeness, evidence.sources)
    scores = _exact_match_first(profile, scores, fused, legs, evidence.sources)
    return replace(fused, scores=on_top(fused.scores, scores, keep_rest=not profile.weighs), parts=parts)


def _completed_and_smoothed(
    fused: Ranked, legs: Sequence[LegTraits], head: Head, evidence: Evidence, likeness: "Likeness | None"
) -> tuple[dict[DocKey, float], list[Part]]:
    """Returns the head's scores with the legs' missing scores added, and moved toward those of similar hits."""
    from esfusion.fusion.neighbours import changes

    scores, parts = {key: fused.scores[key] for key in head.keys}, list(fused.parts)
    for place, found in evidence.completed.items():
        blank = _blank(head.missing[place], found, legs[place].words, evidence.sources)
        gains, parts[place] = _complete(head.missing[place], parts[place], fused.parts, found | Completed(unseen=blank))
        scores |= {key: scores[key] + gain for key, gain in gains.items()}
    if likeness:
        moves = changes(list(scores.values()), likeness)
        scores = {key: score + move for (key, score), move in zip(scores.items(), moves, strict=True)}
    return scores, parts


def _voting(fused: Ranked) -> dict[int, Part]:
    return {place: part for place, part in enumerate(fused.parts) if part.weight and part.values}


def _blank(
    asked: Sequence[DocKey], found: Completed, words: Words | None, sources: Mapping[DocKey, Json]
) -> set[DocKey]:
    """Returns the documents whose searched text is empty. To the cluster it is there, with nothing in it to find."""
    if not words:
        return set()
    texts = {key: texts_in(sources.get(key, {}), words.fields) for key in asked if key not in found.scores}
    return {key for key, each in texts.items() if each and not "".join(each).strip()}


def _complete(
    missed: Sequence[DocKey], part: Part, parts: Sequence[Part], found: Completed
) -> tuple[dict[DocKey, float], Part]:
    """Returns what one leg adds to the score of each document that it missed, and its part with those in it."""
    found = replace(found, scores={key: found.scores[key] for key in missed if key in found.scores})
    values = _extrapolated(part, found.scores)
    unmatched = min([0.0, *values.values()])
    gains = {
        key: part.weight
        * (as_others_rank(part.values, parts, key) if key in found.unseen else values.get(key, unmatched))
        for key in missed
    }
    return gains, replace(part, values={**part.values, **values}, completed=part.completed | found)


def _extrapolated(part: Part, scores: Ranking) -> dict[DocKey, float]:
    """Puts raw scores on the scale of a leg's normalized ones."""
    raw = part.raw_scores
    best, worst = next(iter(part.values)), list(part.values)[-1]
    span = raw[best] - raw[worst]
    slope = (part.values[best] - part.values[worst]) / span if span else 0.0
    gaps = {key: slope * (score - raw[worst]) for key, score in scores.items()}
    return {key: part.values[worst] + gap * (1 if gap > 0 else _BELOW_THE_LIST) for key, gap in gaps.items()}


def _exact_match_first(
    profile: Profile,
    scores: dict[DocKey, float],
    fused: Ranked,
    legs: Sequence[LegTraits],
    sources: Mapping[DocKey, Json],
) -> dict[DocKey, float]:
    lexical = [(part, words) for place, part in _voting(fused).items() if (words := legs[place].words)]
    if not lexical:
        return scores
    part, words = lexical[0]
    hits = islice(part.ranked.scores, profile.refine if profile.weighs else None)
    exact = exact_match(words, {key: sources.get(key, {}) for key in hits if key in scores})
    if exact is None:
        return scores
    return {exact: max(scores.values())} | {key: score for key, score in scores.items() if key != exact}


def _learned(
    profile: Profile,
    scores: Mapping[DocKey, float],
    parts: Sequence[Part],
    legs: Sequence[LegTraits],
    likeness: "Likeness | None",
    sources: Mapping[DocKey, Json],
) -> dict[DocKey, float]:
    """Rescores the head with the profile's boosted trees."""
    from esfusion.fusion.learned import LegColumns, features

    assert profile.stored
    forest, columns = profile.stored.forest, {}
    for part, leg in zip(parts, legs, strict=True):
        values = [part.values.get(key, 0.0) for key in scores]
        places = [part.rank_of.get(key, profile.depth + 1) for key in scores]
        columns[leg.id] = LegColumns(list(map(part.raw_scores.get, scores)), values, places)
    fields = {name: [number_at(sources.get(key, {}), name) for key in scores] for name in forest.fields}
    table = features(list(scores.values()), columns, likeness, fields, len(text_of(legs).split()))
    return forest.rescore(list(scores), table)


def number_at(source: Json, name: str) -> float | None:
    """Returns a field's first value as a number. The engines also take one that is written as text."""
    value: Any = next(values_at(source, name), None)
    try:
        number = float(value[0] if isinstance(value, list) else value)
    except (TypeError, ValueError):
        return None
    return number if abs(number) < 1e300 else None
