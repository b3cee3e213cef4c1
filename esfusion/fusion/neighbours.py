"""Rescores the best candidates by how they resemble each other.

Relevant documents tend to be alike (Jardine and van Rijsbergen 1971), which neither leg can see. Similarities are
taken about the candidates' centre and in their own deviations, so no constant depends on the embedding model.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 5
LIFT = 0.5  # how much of the way to its better neighbours a document moves
FEEDBACK = 0.3  # in deviations of the scores, for each deviation of likeness to the best candidates


def changes(scores: Sequence[float], vectors: Sequence[Sequence[Sequence[float]]]) -> list[float] | None:
    """What to add to each score, or None if there is too little to go by. A document may have several vectors."""
    count, given = len(scores), np.asarray(scores)
    if count <= 2 * NEIGHBOURS or not (spread := given.std()):
        return None
    try:
        rows = np.array([each[0] if len(each) == 1 else np.mean(each, axis=0) for each in vectors], dtype=np.float32)
    except (TypeError, ValueError):  # indices with vectors of different lengths
        return None
    centred = _unit(rows)
    centred = _unit(centred - centred.mean(axis=0))
    alike = (centred @ centred.T).astype(np.float64)
    others = alike[~np.eye(count, dtype=bool)]
    if others.std() < 1e-6:
        return None
    alike = (alike - others.mean()) / others.std()

    # Pseudo-relevance feedback (Rocchio 1971): likeness to the others, the better ones counting for more.
    np.fill_diagonal(alike, 0.0)
    trust = np.exp((given - given.max()) / spread)
    like_the_best = alike @ trust / (trust.sum() - trust)

    # Score regularization (Diaz 2005), but upward only, so a best hit that stands alone is not dragged down.
    np.fill_diagonal(alike, -np.inf)
    near = np.exp(np.minimum(alike, 4.0)) * (alike >= np.sort(alike)[:, -NEIGHBOURS, None])
    behind = (near * np.maximum(given - given[:, None], 0.0)).sum(axis=1) / near.sum(axis=1)
    result: list[float] = (LIFT * behind + FEEDBACK * spread * like_the_best).tolist()
    return result


def _unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    unit: NDArray[np.float32] = rows / np.maximum(lengths, 1e-6)
    return unit
