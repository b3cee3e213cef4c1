"""`weigh`: scores the best hits anew, with each leg's weight set for this query."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from itertools import islice

import numpy as np

from esfusion.engines.documents import DocKey
from esfusion.engines.source import has_text
from esfusion.fusion import weighing
from esfusion.fusion.neighbours import Likeness
from esfusion.fusion.ranking import is_flat
from esfusion.fusion.weighing import Votes, lexical_votes, vector_votes
from esfusion.ranking.lists import Part, as_others_rank
from esfusion.ranking.traits import LegTraits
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
        unseen = _unseen(leg, listed.keys(), sources, vectors if leg is with_vectors else {})
        known = listed | {key: as_others_rank(listed, parts, key) for key in unseen}
        values = np.array([known.get(key, 0.0) for key in keys])
        is_listed = np.array([key in listed for key in keys])
        if is_flat(part.ranked.scores) or leg.is_sorted or leg.kind not in ("lexical", "knn"):
            votes = Votes(1.0, "its scores do not tell how sure it is", values)
        elif leg.kind == "lexical":
            votes = lexical_votes(values, is_listed, _drop(part, best), likeness, weighing.FITTED)
        else:
            votes = vector_votes(
                values, is_listed, likeness if leg is with_vectors else None, leg.vector, weighing.FITTED
            )
        total += part.weight * (votes.weight * votes.values + votes.smoothing)
        ranked = part.ranked.noting(why=votes.why)
        weighed.append(
            replace(part, ranked=ranked, weight=part.weight * votes.weight, values={**part.values, **listed})
        )
    return dict(zip(keys, total.tolist(), strict=True)), weighed


def _best_values(part: Part, best: int) -> dict[DocKey, float]:
    """Returns the values of a leg's best hits, as its normalizer gives them if there are no others."""
    values = dict(islice(part.values.items(), best))
    last = min(values.values())
    above = sum(values.values()) - last * len(values)
    if len(values) < best or not above > 0:
        return values
    return {key: (value - last) / above for key, value in values.items()}


def _drop(part: Part, best: int) -> float:
    """Returns the share of its best score that a leg's list falls by. One that ends sooner falls to 0."""
    scores = list(islice(part.ranked.scores.values(), best))
    return 1 - max(scores[-1], 0.0) / scores[0] if len(scores) == best and scores[0] > 0 else 1.0


def _unseen(
    leg: LegTraits, listed: Set[DocKey], sources: Mapping[DocKey, Json], vectors: Mapping[DocKey, bytes | None]
) -> list[DocKey]:
    """Returns the documents that lack what a leg searches, if the leg's own hits show that sources would hold it."""

    def is_seen(key: DocKey) -> bool:
        return has_text(sources[key], leg.words.fields) if leg.words else bool(vectors.get(key))

    lacking = [key for key in sources if key not in listed and not is_seen(key)]
    return lacking if lacking and all(is_seen(key) for key in listed if key in sources) else []
