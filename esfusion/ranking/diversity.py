"""Chooses documents by maximal marginal relevance (Carbonell and Goldstein 1998), as Elasticsearch does."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from esfusion.engines.documents import DocKey
from esfusion.errors import EsfusionError

Vector = NDArray[np.float32]


@np.errstate(all="ignore")  # huge values overflow, as they do in the engine
def choose_diverse(
    keys: Sequence[DocKey], packed: Mapping[DocKey, bytes], query: Sequence[float] | None, balance: float, size: int
) -> set[DocKey]:
    """Returns up to `size` of the keys. A `balance` of 1 weighs only likeness to the query, and 0 only variety.

    The first choice is the document nearest to the query, or without a query the first of the list. No other
    document is chosen unless it has a vector.
    """
    vectors = {key: np.frombuffer(vector, np.float32) for key, vector in packed.items()}
    if len(lengths := {len(vector) for vector in (*vectors.values(), query) if vector is not None}) > 1:
        raise EsfusionError(f"[diversify] cannot compare vectors of different dimensions: {sorted(lengths)}")
    having = [key for key in keys if key in vectors]
    rows = np.stack([vectors[key] for key in having])
    relevance = np.zeros(len(having), np.float32) if query is None else _similarities(rows, np.array(query, np.float32))
    latest = keys[0] if query is None else having[int(relevance.argmax())]

    chosen = {latest}
    is_left = np.array([key != latest for key in having])
    redundancy = np.zeros(len(having), np.float32)
    while len(chosen) < size and is_left.any():
        if latest in vectors:
            redundancy = np.maximum(redundancy, _similarities(rows, vectors[latest]))
        gains = np.float32(balance) * relevance - (1 - np.float32(balance)) * redundancy
        best = int(np.flatnonzero(is_left)[gains[is_left].argmax()])
        latest, is_left[best] = having[best], False
        chosen.add(latest)
    return chosen


def _similarities(rows: Vector, vector: Vector) -> Vector:
    """Returns Lucene's scores for the inner products, which are all positive."""
    products = np.einsum("ij,j->i", rows, vector)  # unlike `@`, it gives equal rows equal sums
    scores: Vector = np.where(products < 0, 1 / (1 + np.abs(products)), products + 1)
    return scores
