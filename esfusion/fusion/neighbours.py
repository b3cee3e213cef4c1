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
    alike: NDArray[np.float64]  # each pair's similarity, and 0 for a document with itself
    near: NDArray[np.float64]  # each row shares 1 among a document's nearest
    has_vector: NDArray[np.bool_]
    units: NDArray[np.float32]  # each document's vector, of length 1
    spread: float  # the deviation of the pairs' plain cosines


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
    units = _unit(np.frombuffer(b"".join(present), np.float32).reshape(count, -1))
    centre = units.sum(axis=0) / count
    centred = units - centre
    products = _products(centred, centred)
    toward_centre, lengths = _products(centred, centre[None, :]), np.maximum(np.sqrt(products.diagonal()), 1e-6)
    alike = products / (lengths * lengths[:, None])
    diagonal, others = alike.reshape(-1)[:: count + 1], _pairs(alike)
    unit, spread = _deviation(others), _deviation(_pairs(products + toward_centre + toward_centre.T))
    if not (unit > 1e-6 and spread > 0):
        return None
    alike -= others.sum() / others.size
    alike /= unit
    diagonal[:] = -np.inf
    is_neighbour = alike >= np.sort(alike)[:, -NEIGHBOURS, None]
    near = np.where(is_neighbour, np.exp(np.minimum(alike, 4.0)), 0.0)
    near /= near.sum(axis=1)[:, None]
    diagonal[:] = 0.0
    has_vector = np.array(list(map(bool, vectors)))
    if count == len(vectors):
        return Likeness(alike, near, has_vector, units, spread)
    pairs, rows = np.zeros((2, len(vectors), len(vectors))), np.zeros((len(vectors), units.shape[1]), np.float32)
    pairs[np.ix_(np.arange(2), has_vector, has_vector)], rows[has_vector] = (alike, near), units
    return Likeness(pairs[0], pairs[1], has_vector, rows, spread)


def changes(scores: Sequence[float], likeness: Likeness) -> list[float]:
    """Returns what to add to each score."""
    given = np.asarray(scores)
    moves = LIFT * behind_neighbours(given, likeness) + FEEDBACK * like_the_best(given, likeness)
    result: list[float] = impute_median(moves, likeness.has_vector).tolist()
    return result


def impute_median(moves: NDArray[np.float64], known: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Replaces each move that is not `known` with the median of those that are."""
    return moves if known.all() or not known.any() else np.where(known, moves, np.median(moves[known]))


def like_the_best(scores: NDArray[np.float64], likeness: Likeness) -> NDArray[np.float64]:
    """Returns each document's likeness to the others, the better ones counting for more, on the scores' scale.

    This is pseudo-relevance feedback (Rocchio 1971).
    """
    if not (spread := _deviation(scores)):
        return np.zeros(len(scores))
    trust = np.exp((scores - scores.max()) / spread) * likeness.has_vector
    moves: NDArray[np.float64] = spread * (likeness.alike @ trust) / (trust.sum() - trust)
    return moves


def behind_neighbours(scores: NDArray[np.float64], likeness: Likeness) -> NDArray[np.float64]:
    """Returns how far each document's score is behind those of its nearest.

    This is score regularization (Diaz 2005), but upward only, so a best hit that stands alone is not dragged down.
    """
    behind: NDArray[np.float64] = (likeness.near * np.maximum(scores - scores[:, None], 0.0)).sum(axis=1)
    return behind


def cosines_to(query: Sequence[float], likeness: Likeness) -> NDArray[np.float64] | None:
    """Returns each document's cosine to a vector, or None if that is not of their kind."""
    direction = np.frombuffer(packed([query]) or b"", np.float32)
    if len(direction) != likeness.units.shape[1]:
        return None
    return _products(likeness.units, _unit(direction[None, :]))[:, 0]


def _products(rows: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns each row's dot product with each of the others.

    It is done pair by pair. BLAS would share a matrix product among threads, and wait for them on a busy machine.
    """
    products = np.matmul(rows[:, None, None, :], others[None, :, :, None])
    return np.asarray(products[:, :, 0, 0], np.float64)


def _pairs(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns a square table's values without its diagonal."""
    count = len(table)
    return table.reshape(-1)[1:].reshape(count - 1, count + 1)[:, :-1].reshape(-1)


def _deviation(values: NDArray[np.float64]) -> float:
    centred = values - values.sum() / values.size
    return math.sqrt(centred @ centred / values.size)


def _unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    unit: NDArray[np.float32] = rows / np.maximum(lengths, 1e-6)
    return unit
