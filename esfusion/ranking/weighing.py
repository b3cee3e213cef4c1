"""`weigh`: scores the best hits anew, with each leg's weight set for this query."""

from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice

import numpy as np

from esfusion.engines.documents import DocKey
from esfusion.engines.source import texts_in
from esfusion.fusion import weighing
from esfusion.fusion.neighbours import Likeness
from esfusion.fusion.normalize import excess
from esfusion.fusion.ranking import is_flat
from esfusion.fusion.weighing import Votes, lexical_votes, vector_votes
from esfusion.ranking.lists import Part, as_others_rank
from esfusion.ranking.traits import LegTraits, text_of
from esfusion.wire import Json


def weigh(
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
        texts = [_text(source, leg.words.fields) if leg.words else "" for source in sources.values()]
        sees = map(vectors.get, keys) if leg is with_vectors else texts
        known = listed | {key: as_others_rank(listed, parts, key) for key in _unseen(keys, sees, listed.keys())}
        values = np.array([known.get(key, 0.0) for key in keys])
        is_listed = np.array([key in listed for key in keys])
        if leg.is_sorted or leg.kind not in ("lexical", "knn") or (is_flat(part.ranked.scores) and not leg.words):
            votes = Votes(1.0, "its scores do not tell how sure it is", values)
        elif leg.kind == "lexical":
            drop = _drop(part, best)
            votes = lexical_votes(values, is_listed, drop, text_of([leg]), texts, likeness, weighing.FITTED)
        else:
            own = likeness if leg is with_vectors else None
            votes = vector_votes(values, is_listed, own, leg.vector, weighing.FITTED)
        total += part.weight * (votes.weight * votes.values + votes.bonus)
        ranked, weight = part.ranked.noting(why=votes.why), part.weight * votes.weight
        weighed.append(Part(ranked, {**part.values, **listed}, weight, part.completed, part.ranks))
    return dict(zip(keys, total.tolist(), strict=True)), weighed


def _best_values(part: Part, best: int) -> dict[DocKey, float]:
    """Returns the values of a leg's best hits, as its normalizer gives them if there are no others."""
    values = dict(islice(part.values.items(), best))
    if len(values) < best:
        return values
    if len(set(values.values())) == 1:  # the list was cut inside a tie, so these are no better than those left out
        return dict.fromkeys(values, 0.0)
    return dict(zip(values, excess(list(values.values())), strict=True))


def _drop(part: Part, best: int) -> float | None:
    """Returns the share of its best score that a leg's list falls by, or None if the list ends sooner."""
    scores = list(islice(part.ranked.scores.values(), best))
    if len(scores) < best:
        return None
    return 1 - max(scores[-1], 0.0) / scores[0] if scores[0] > 0 else 0.0


def _text(source: Json, fields: Sequence[str]) -> str:
    return " ".join(texts_in(source, fields)).lstrip()


def _unseen(keys: Sequence[DocKey], searched: Iterable[object], listed: Set[DocKey]) -> list[DocKey]:
    """Returns the documents that lack what a leg searches, unless its own hits seem to: then sources do not hold it."""
    lacking = [key for key, value in zip(keys, searched, strict=True) if not value]
    return lacking if listed.isdisjoint(lacking) else []
