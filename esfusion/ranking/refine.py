"""What `auto` adds: a second look at the best candidates, with their missing scores and their vectors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from esfusion.config import Profile
from esfusion.engines.source import texts_in, values_at
from esfusion.fusion.ranking import Ranking, is_flat, on_top
from esfusion.ranking.exact import exact_match
from esfusion.ranking.traits import Asker, Completed, LegTraits, text_of
from esfusion.search.legs import Part, Ranked
from esfusion.syntax.words import Words
from esfusion.wire import Json, Plan

if TYPE_CHECKING:
    from esfusion.fusion.neighbours import Likeness

# Each leg's best are looked at even if no other leg found them, since another may be unable to see them.
_FROM_EACH_LEG = 5
# Scores below a leg's list say less than those in it.
_BELOW_THE_LIST = 0.5


def refined(profile: Profile, fused: Ranked, legs: Sequence[LegTraits], asker: Asker) -> Plan[Ranked]:
    from esfusion.fusion.neighbours import changes, likeness_of  # NumPy is slow to import

    voting = {at: part for at, part in enumerate(fused.parts) if part.weight and part.values}
    if sum(not is_flat(part.ranked.scores) for part in voting.values()) < 2:  # one leg's order stands
        return fused
    best = chain(
        islice(fused.scores, profile.refine), *(islice(part.values, _FROM_EACH_LEG) for part in voting.values())
    )
    head = {key: fused.scores[key] for key in best if key in fused.scores}
    adds = profile.rule.method in ("combsum", "learned")  # only a sum can take in what is found later
    missing = {at: [key for key in head if key not in part.values] for at, part in voting.items() if adds}
    evidence = yield from asker.look_at(head, missing)

    parts = list(fused.parts)
    for at, found in evidence.completed.items():
        words = legs[at].words
        unmatched = (key for key in missing[at] if key not in found.scores)
        blank = {key for key in unmatched if _is_blank(asker.source_of(key), words)} if words else set()
        parts[at] = _complete(head, at, fused.parts, Completed(found.scores, found.unseen | blank))
    likeness = None
    if evidence.vectors is not None and (likeness := likeness_of([evidence.vectors.get(key) for key in head])):
        moves = changes(list(head.values()), likeness)
        head = {key: score + move for (key, score), move in zip(head.items(), moves, strict=True)}
    elif evidence.vectors is not None:
        asker.notes["not_smoothed"] = "too few of the best hits have vectors that the cluster can return"
    if profile.rule.method == "learned":
        head = _learned(profile, head, parts, legs, likeness, asker)
    for at, words in islice(((at, words) for at in voting if (words := legs[at].words)), 1):
        sources = {key: asker.source_of(key) for key in parts[at].ranked.scores if key in head}
        if (exact := exact_match(words, sources)) is not None:
            head = {exact: max(head.values())} | {key: score for key, score in head.items() if key != exact}
    return replace(fused, scores=on_top(fused.scores, head, keep_rest=True), parts=parts)


def _is_blank(source: Json, words: Words) -> bool:
    """To the cluster an empty text is there, but there is nothing in it to find."""
    texts = texts_in(source, words.fields)
    return bool(texts) and not any(text.strip() for text in texts)


def _complete(head: dict[Hashable, float], at: int, parts: Sequence[Part], found: Completed) -> Part:
    """Adds to the head what one leg says of the documents that it missed, and returns its part with that."""
    part = parts[at]
    missed = [key for key in head if key not in part.values]
    scores = {key: found.scores[key] for key in missed if key in found.scores}
    values = _extrapolated(part, scores)
    least = min([0.0, *values.values()])  # for a document that the leg does not match at all
    for key in missed:
        head[key] += part.weight * (
            _as_others_rank(part, parts, key) if key in found.unseen else values.get(key, least)
        )
    return replace(part, values={**part.values, **values}, completed={**part.completed, **scores})


def _as_others_rank(part: Part, parts: Sequence[Part], key: Hashable) -> float:
    """For a document that a leg cannot see: what that leg gives at the rank where the other legs put it."""
    rank = max((other.ranks_by_key().get(key, 0) for other in parts if other.weight), default=0)
    return next(islice(part.values.values(), rank - 1, None), 0.0) if rank else 0.0


def _extrapolated(part: Part, scores: Ranking) -> dict[Hashable, float]:
    """Raw scores on the scale of a leg's normalized ones."""
    raw = {**part.ranked.scores, **part.completed}
    best, worst = next(iter(part.values)), list(part.values)[-1]
    span = raw[best] - raw[worst]
    slope = (part.values[best] - part.values[worst]) / span if span else 0.0
    above = {key: slope * (score - raw[worst]) for key, score in scores.items()}
    return {key: part.values[worst] + gap * (1 if gap > 0 else _BELOW_THE_LIST) for key, gap in above.items()}


def _learned(
    profile: Profile,
    head: Mapping[Hashable, float],
    parts: Sequence[Part],
    legs: Sequence[LegTraits],
    likeness: "Likeness | None",
    asker: Asker,
) -> dict[Hashable, float]:
    from esfusion.fusion.learned import LegColumns, features

    assert profile.stored
    forest, columns = profile.stored.forest, {}
    for part, leg in zip(parts, legs, strict=True):
        raw, ranks = {**part.ranked.scores, **part.completed}, part.ranks_by_key()
        values, places = (
            [part.values.get(key, 0.0) for key in head],
            [ranks.get(key, profile.depth + 1) for key in head],
        )
        columns[leg.id] = LegColumns(list(map(raw.get, head)), values, places)
    fields = {name: [number_at(asker.source_of(key), name) for key in head] for name in forest.fields}
    table = features(list(head.values()), columns, likeness, fields, len(text_of(legs).split()))
    return forest.rescore(list(head), table)


def number_at(source: Json, name: str) -> float | None:
    """A field's first value as a number. The engines also take one that is written as text."""
    value: Any = next(values_at(source, name), None)
    try:
        number = float(value[0] if isinstance(value, list) else value)
    except (TypeError, ValueError):
        return None
    return number if abs(number) < 1e300 else None
