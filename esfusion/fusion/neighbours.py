"""Rescores the best candidates by how they resemble each other.

Relevant documents tend to be alike (Jardine and van Rijsbergen 1971), which neither leg can see. Similarities are
taken about the candidates' centre and in their own deviations, so no constant depends on the embedding model.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 5
LIFT = 0.5  # how much of the way to its better neighbours a document moves
FEEDBACK = 0.3  # in deviations of the scores, for each deviation of likeness to the best candidates


class Likeness(NamedTuple):
    alike: NDArray[np.float64]  # of each pair, and 0 for a document with itself
    near: NDArray[np.float64]  # each row shares 1 among a document's nearest


def packed(vectors: Sequence[Sequence[float]]) -> bytes | None:
    """Returns a document's vector as float32. Several, as a nested field has, give their mean."""
    try:
        vector = vectors[0] if len(vectors) == 1 else np.mean(vectors, axis=0)
        return struct.pack(f"{len(vector)}f", *vector)  # several times quicker than NumPy at reading a list
    except (struct.error, OverflowError, TypeError, ValueError):
        return None


def likeness_of(vectors: Sequence[bytes | None]) -> Likeness | None:
    """Measures how alike the documents are, or returns None if too few have a vector.

    One without a vector is like no other.
    """
    present = [vector for vector in vectors if vector]
    count = len(present)
    if count <= 2 * NEIGHBOURS or len(set(map(len, present))) > 1:
        return None
    centred = _unit(np.frombuffer(b"".join(present), np.float32).reshape(count, -1))
    centred = _unit(centred - centred.sum(axis=0) / count)
    alike = (centred @ centred.T).astype(np.float64)
    diagonal = alike.reshape(-1)[:: count + 1]
    others = alike.reshape(-1)[1:].reshape(count - 1, count + 1)[:, :-1].reshape(-1)
    if not (unit := _deviation(others)) > 1e-6:
        return None
    alike -= others.sum() / others.size
    alike /= unit
    diagonal[:] = -np.inf
    is_neighbour = alike >= np.sort(alike)[:, -NEIGHBOURS, None]
    near = np.where(is_neighbour, np.exp(np.minimum(alike, 4.0)), 0.0)
    near /= near.sum(axis=1)[:, None]
    diagonal[:] = 0.0
    if count == len(vectors):
        return Likeness(alike, near)
    whole, has = np.zeros((2, len(vectors), len(vectors))), [place for place, each in enumerate(vectors) if each]
    whole[np.ix_([0, 1], has, has)] = alike, near
    return Likeness(*whole)


def changes(scores: Sequence[float], likeness: Likeness) -> list[float]:
    """Returns what to add to each score. A document without a vector gets what is typical of the others."""
    given = np.asarray(scores)
    if not (spread := _deviation(given)):
        return [0.0] * len(scores)
    has_vector = likeness.near.any(axis=1)
    # Pseudo-relevance feedback (Rocchio 1971): likeness to the others, the better ones counting for more.
    trust = np.where(has_vector, np.exp((given - max(scores)) / spread), 0.0)
    like_the_best = likeness.alike @ trust / (trust.sum() - trust)
    # Score regularization (Diaz 2005), but upward only, so a best hit that stands alone is not dragged down.
    behind = (likeness.near * np.maximum(given - given[:, None], 0.0)).sum(axis=1)
    moves = LIFT * behind + FEEDBACK * spread * like_the_best
    if not has_vector.all():
        moves[~has_vector] = np.median(moves[has_vector])
    result: list[float] = moves.tolist()
    return result


def _deviation(values: NDArray[np.float64]) -> float:
    centred = values - values.sum() / values.size
    return math.sqrt(centred @ centred / values.size)


def _unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    unit: NDArray[np.float32] = rows / np.maximum(lengths, 1e-6)
    return unit
