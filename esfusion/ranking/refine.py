"""`refine`: a second look at the best candidates, with their vectors and their text. `auto` weighs its legs here.

It needs NumPy, which is slow to import, so a search imports this module only when it comes to it.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from esfusion.config import Profile
from esfusion.engines.documents import DocKey
from esfusion.engines.source import text_at, text_keys, texts_in, values_at
from esfusion.fusion import weighing
from esfusion.fusion.learned import LegColumns, features
from esfusion.fusion.neighbours import Likeness, changes, likeness_of
from esfusion.fusion.normalize import excess
from esfusion.fusion.ranking import Ranking, is_flat, on_top
from esfusion.fusion.weighing import Votes, lexical_votes, vector_votes
from esfusion.ranking.fuse import Completed, Head, Part, Ranked, voting, words_of
from esfusion.request.search import LegTraits
from esfusion.request.text import Text, first_code
from esfusion.wire import Json

_BELOW_THE_LIST = 0.5  # scores below a leg's list say less than those in it
_LEAST_SCORE = 0.01  # of a weighed hit, which leaves room below it for the deeper ranks
_LONGEST_NAME = 4  # in words. In a longer query, only a code can be an exact match
_MOST_HOLDERS = 3  # of a name that is rare
_LONGEST_TITLE = 200  # in characters
_JUST_AHEAD = 1 + 1e-5


class Evidence(NamedTuple):
    """What the second look goes by."""

    sources: Mapping[DocKey, Json]
    completed: Mapping[int, Completed]
    vectors: Mapping[DocKey, bytes | None] | None  # None without a vector leg


def refine(profile: Profile, fused: Ranked, legs: Sequence[LegTraits], head: Head, evidence: Evidence) -> Ranked:
    """Rescores the head, which stays ahead of the rest of the list."""
    vectors, sources = evidence.vectors or {}, {key: evidence.sources.get(key, {}) for key in head.keys}
    likeness = likeness_of([vectors.get(key) for key in head.keys])
    if evidence.vectors is not None and not likeness:
        fused = fused.noting(not_smoothed="too few of the best hits have vectors that the cluster can return")
    if profile.weighs:
        scores, parts = _weighed(fused.parts, legs, profile.refine, sources, vectors, likeness)
        lowest = min(scores.values())
        # A hit that is below the cut-off has had its say in the weights.
        scores = {key: score - lowest + _LEAST_SCORE for key, score in scores.items() if key in fused.scores}
    else:
        scores, parts = _completed_and_smoothed(fused, legs, head, evidence, likeness)
    if profile.rule.method == "learned":
        scores = _learned(profile, scores, parts, legs, likeness, sources)
    scores = _exact_match_first(profile, scores, fused, legs, sources)
    return replace(fused, scores=on_top(fused.scores, scores, keep_rest=not profile.weighs), parts=parts)


def _weighed(
    parts: Sequence[Part],
    legs: Sequence[LegTraits],
    best: int,
    sources: Mapping[DocKey, Json],
    vectors: Mapping[DocKey, bytes | None],
    likeness: Likeness | None,
) -> tuple[dict[DocKey, float], list[Part]]:
    """Returns a score for each document in `sources`, and the parts with their new weights.

    Only each leg's `best` hits count, so these scores are the same at any greater depth.
    """
    keys, total, weighed = list(sources), np.zeros(len(sources)), []
    with_vectors = next((leg for leg in legs if leg.kind == "knn"), None)
    for part, leg in zip(parts, legs, strict=True):
        if not (part.weight and part.values):
            weighed.append(part)
            continue
        listed = _best_values(part, best)
        texts = [" ".join(texts_in(source, leg.text.paths)).strip() if leg.text else "" for source in sources.values()]
        sees = map(vectors.get, keys) if leg is with_vectors else texts
        known = listed | {key: _as_others_rank(listed, parts, key) for key in _unseen(keys, sees, listed.keys())}
        values = np.array([known.get(key, 0.0) for key in keys])
        is_listed = np.array([key in listed for key in keys])
        if leg.is_sorted or leg.kind not in ("lexical", "knn") or (is_flat(part.ranked.scores) and not leg.text):
            votes = Votes("its scores do not tell how sure it is", values)
        elif leg.kind == "lexical":
            texts = [_with_titles(text, source, leg.text) for text, source in zip(texts, sources.values(), strict=True)]
            votes = lexical_votes(values, is_listed, _drop(part, best), words_of([leg]), texts, likeness)
        else:
            vector = leg.vector if isinstance(leg.vector, Sequence) else None
            votes = vector_votes(values, is_listed, likeness if leg is with_vectors else None, vector)
        weight, gains = votes.tally(weighing.FITTED)
        total += part.weight * gains
        ranked, weight = part.ranked.noting(why=votes.why), part.weight * float(weight)
        weighed.append(Part(ranked, {**part.values, **listed}, weight, part.completed, part.ranks))
    # Rounding errors differ with the depth, and must not decide between equal hits.
    return dict(zip(keys, total.round(10).tolist(), strict=True)), weighed


def _short_texts(source: Json, text: Text) -> list[str]:
    """Returns the titles and codes in other fields than those searched, since the mapping may copy them there."""
    others = (text_at(source, key) for key in text_keys(source) if key not in text.paths)
    return [each for each in others if len(each) <= _LONGEST_TITLE]


def _with_titles(searched: str, source: Json, text: Text | None) -> str:
    """Leaves out what looks like an id, in which any number may turn up."""
    titles = [each for each in _short_texts(source, text) if " " in each or each.isalpha()] if text else []
    return " ".join([*titles, searched]).strip()


def _best_values(part: Part, best: int) -> dict[DocKey, float]:
    """Returns the values of a leg's best hits, as its normalizer gives them if there are no others."""
    values = dict(islice(part.values.items(), best))
    if len(values) < best:
        return values
    if len(set(values.values())) == 1:  # the list was cut inside a tie, so these are no better than those left out
        return dict.fromkeys(values, 0.0)
    return dict(zip(values, excess(list(values.values())), strict=True))


def _drop(part: Part, best: int) -> float:
    """Returns the share of its best score that a leg's list falls by. One that ends sooner falls to 0."""
    scores = list(islice(part.ranked.scores.values(), best))
    last = max(scores[-1], 0.0) if len(scores) == best else 0.0
    return 1 - last / scores[0] if scores[0] > 0 else 0.0


def _unseen(keys: Sequence[DocKey], searched: Iterable[object], listed: Set[DocKey]) -> list[DocKey]:
    """Returns the documents that lack what a leg searches, unless its own hits seem to: then sources do not hold it."""
    lacking = [key for key, value in zip(keys, searched, strict=True) if not value]
    return lacking if listed.isdisjoint(lacking) else []


def _as_others_rank(values: Ranking, parts: Sequence[Part], key: DocKey) -> float:
    """Returns, for a document that a leg cannot see, the leg's value at the rank where the others put it."""
    rank = max((other.rank_of.get(key, 0) for other in parts if other.weight), default=0)
    return next(islice(values.values(), rank - 1, None), 0.0) if rank else 0.0


def _completed_and_smoothed(
    fused: Ranked, legs: Sequence[LegTraits], head: Head, evidence: Evidence, likeness: Likeness | None
) -> tuple[dict[DocKey, float], list[Part]]:
    """Returns the head's scores with the legs' missing scores added, and moved toward those of similar hits."""
    scores, parts = {key: fused.scores[key] for key in head.keys}, list(fused.parts)
    for place, found in evidence.completed.items():
        blank = _blank(head.missing[place], found, legs[place].text, evidence.sources)
        found = replace(found, unseen=found.unseen | blank)
        gains, parts[place] = _complete(head.missing[place], parts[place], fused.parts, found)
        scores |= {key: scores[key] + gain for key, gain in gains.items()}
    if likeness:
        moves = changes(list(scores.values()), likeness)
        scores = {key: score + move for (key, score), move in zip(scores.items(), moves, strict=True)}
    return scores, parts


def _blank(asked: Sequence[DocKey], found: Completed, text: Text | None, sources: Mapping[DocKey, Json]) -> set[DocKey]:
    """Returns the documents whose searched text is empty. To the cluster it is there, with nothing in it to find."""
    if not text:
        return set()
    texts = {key: texts_in(sources.get(key, {}), text.paths) for key in asked if key not in found.scores}
    return {key for key, each in texts.items() if each and not "".join(each).strip()}


def _complete(
    missed: Sequence[DocKey], part: Part, parts: Sequence[Part], found: Completed
) -> tuple[dict[DocKey, float], Part]:
    """Returns what one leg adds to the score of each document that it missed, and its part with those in it."""
    found = replace(found, scores={key: found.scores[key] for key in missed if key in found.scores})
    values = _extrapolated(part, found.scores)
    unmatched = min([0.0, *values.values()])
    unseen = {key: _as_others_rank(part.values, parts, key) for key in missed if key in found.unseen}
    gains = {key: part.weight * unseen.get(key, values.get(key, unmatched)) for key in missed}
    known = part.completed
    both = Completed({**known.scores, **found.scores}, explanations={**known.explanations, **found.explanations})
    return gains, replace(part, values={**part.values, **values}, completed=both)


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
    """Puts the hit first that a code or a rare name asks for. No vector's opinion should put another ahead of it."""
    part, text = next(((part, legs[at].text) for at, part in voting(fused).items() if legs[at].text), (None, None))
    if not (part and text):
        return scores
    hits = islice(part.ranked.scores, profile.refine if profile.weighs else None)
    holders = _exact_matches(text, {key: sources[key] for key in hits if key in scores})
    equals = [key for key in holders if math.isclose(scores[key], scores[holders[0]])]
    best_other = max((score for key, score in scores.items() if key not in equals), default=0.0)
    return scores | {key: max(scores[key], best_other * _JUST_AHEAD, best_other / _JUST_AHEAD) for key in equals}


def _exact_matches(text: Text, sources: Mapping[DocKey, Json]) -> list[DocKey]:
    """Returns the hits that hold the query, or its code, as typed, if they are few."""
    terms = text.words.casefold().split()
    phrases = [terms] if 0 < len(terms) <= _LONGEST_NAME else []
    if len(terms) > 1 and (code := first_code(terms)):
        phrases.append([code])

    def searched(source: Json) -> str:
        return "\0".join([*texts_in(source, text.paths), *_short_texts(source, text)]).casefold()

    texts = {key: searched(source) for key, source in sources.items()} if phrases else {}
    for phrase in phrases:
        # A word that no hit holds may be of any length, and a long one is slow to compile.
        if likely := {key: held for key, held in texts.items() if all(term in held for term in phrase)}:
            # A code may go on after a dash, a dot or a slash, and is then another code.
            whole = re.compile(r"(?<!\w)(?<!\w[-./])" + r"\s+".join(map(re.escape, phrase)) + r"(?![-./]?\w)")
            if 0 < len(holders := [key for key, held in likely.items() if whole.search(held)]) <= _MOST_HOLDERS:
                return holders
    return []


def _learned(
    profile: Profile,
    scores: Mapping[DocKey, float],
    parts: Sequence[Part],
    legs: Sequence[LegTraits],
    likeness: Likeness | None,
    sources: Mapping[DocKey, Json],
) -> dict[DocKey, float]:
    """Rescores the head with the profile's boosted trees."""
    assert profile.stored
    forest, columns = profile.stored.forest, {}
    for part, leg in zip(parts, legs, strict=True):
        values = [part.values.get(key, 0.0) for key in scores]
        places = [part.rank_of.get(key, profile.depth + 1) for key in scores]
        columns[leg.id] = LegColumns(list(map(part.raw_scores.get, scores)), values, places)
    fields = {name: [number_at(sources[key], name) for key in scores] for name in forest.fields}
    table = features(list(scores.values()), columns, likeness, fields, len(words_of(legs).split()))
    return forest.rescore(list(scores), table)


def number_at(source: Json, name: str) -> float | None:
    """Returns a field's first value as a number. The engines also take one that is written as text."""
    value: Any = next(values_at(source, name), None)
    try:
        number = float(value[0] if isinstance(value, list) else value)
    except (TypeError, ValueError):
        return None
    return number if abs(number) < 1e300 else None
