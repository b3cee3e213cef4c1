"""Rescores the best candidates by how they resemble each other.

Relevant documents tend to be alike (Jardine and van Rijsbergen 1971), which neither leg can see. Similarities are
taken about the candidates' centre and in their own deviations, so no constant depends on the embedding model.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 5
LIFT = 0.5  # how much of the way to its better neighbours a document moves
FEEDBACK = 0.3  # in deviations of the scores, for each deviation of likeness to the best candidates


def changes(scores: Sequence[float], vectors: Sequence[Sequence[Sequence[float]]]) -> list[float] | None:
    """What to add to each score, or None if there is too little to go by. A document may have several vectors."""
    count, given = len(scores), np.asarray(scores)
    if count <= 2 * NEIGHBOURS or not (spread := _deviation(given)):
        return None
    row = struct.Struct(f"{len(vectors[0][0])}f")  # several times quicker than NumPy at reading lists
    try:
        packed = b"".join([row.pack(*(each[0] if len(each) == 1 else np.mean(each, axis=0))) for each in vectors])
    except (struct.error, OverflowError, TypeError, ValueError):  # such as indices with vectors of different lengths
        return None
    centred = _unit(np.frombuffer(packed, np.float32).reshape(count, -1))
    centred = _unit(centred - centred.sum(axis=0) / count)
    alike = (centred @ centred.T).astype(np.float64)
    diagonal = alike.reshape(-1)[:: count + 1]
    others = alike.reshape(-1)[1:].reshape(count - 1, count + 1)[:, :-1].reshape(-1)
    if (unit := _deviation(others)) < 1e-6:
        return None
    alike -= others.sum() / others.size
    alike /= unit

    # Pseudo-relevance feedback (Rocchio 1971): likeness to the others, the better ones counting for more.
    diagonal[:] = 0.0
    trust = np.exp((given - max(scores)) / spread)
    like_the_best = alike @ trust / (trust.sum() - trust)

    # Score regularization (Diaz 2005), but upward only, so a best hit that stands alone is not dragged down.
    diagonal[:] = -np.inf
    near = np.exp(np.minimum(alike, 4.0)) * (alike >= np.sort(alike)[:, -NEIGHBOURS, None])
    behind = (near * np.maximum(given - given[:, None], 0.0)).sum(axis=1) / near.sum(axis=1)
    result: list[float] = (LIFT * behind + FEEDBACK * spread * like_the_best).tolist()
    return result


def _deviation(values: NDArray[np.float64]) -> float:
    centred = values - values.sum() / values.size
    return math.sqrt(centred @ centred / values.size)


def _unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    unit: NDArray[np.float32] = rows / np.maximum(lengths, 1e-6)
    return unit
