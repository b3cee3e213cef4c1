"""`learned`: boosted trees that correct `auto`'s scores for the best hits (LambdaMART, Burges 2010)."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esfusion.errors import SettingError
from esfusion.fusion.fitted import Trees
from esfusion.fusion.neighbours import Likeness

Column = NDArray[np.float64]
FieldValues = Mapping[str, Sequence[float | None]]
ABSENT = -1e9  # below any threshold, so a tree can tell it apart


class LegColumns(NamedTuple):
    """One leg's view of each of the best hits."""

    raw: Sequence[float | None]  # retrieved or completed
    values: Sequence[float]
    ranks: Sequence[int]  # one past its list for a hit that it did not retrieve


def standardized(values: Column) -> Column:
    centred = values - values.sum() / values.size
    scaled: Column = centred / (np.sqrt(centred @ centred / values.size) or 1.0)
    return scaled


def features(
    scores: Sequence[float], legs: Mapping[str, LegColumns], likeness: Likeness | None, fields: FieldValues, words: int
) -> dict[str, Column]:
    """Returns a column for each feature, with a row for each hit. `score` is what the trees add to."""
    base = standardized(np.asarray(scores))
    columns = {"score": base, "behind the best": base.max() - base, "words": np.full(len(base), float(words))}
    standard = {"score": base}
    for name in sorted(legs):
        leg = legs[name]
        lowest = min((score for score in leg.raw if score is not None), default=0.0)
        raw = np.array([lowest if score is None else score for score in leg.raw])
        standard[name] = standardized(raw)
        columns |= {f"{name} raw": raw, f"{name} z": standard[name], f"{name} behind": raw.max() - raw}
        columns |= {f"{name} value": np.asarray(leg.values), f"{name} rank": np.asarray(leg.ranks, dtype=float)}
    alike, near = likeness[:2] if likeness else (np.zeros((len(base), len(base))),) * 2
    for name, column in standard.items():
        trust = np.exp(column - column.max())
        columns[f"{name} of neighbours"] = near @ column
        columns[f"{name} feedback"] = alike @ trust / np.maximum(trust.sum() - trust, 1e-9)
    best = np.argsort(-base, kind="stable")
    columns |= {"like the first": alike[best[0]], "like the first five": alike[best[:5]].sum(axis=0)}
    columns |= {"nearest": alike.max(axis=1), "density": (near * alike).sum(axis=1), "hubness": near.sum(axis=0)}
    for name, values in fields.items():
        columns[f"field {name}"] = np.array([ABSENT if value is None else value for value in values], dtype=float)
    return columns


class Forest:
    """Evaluates all trees on all hits at once, one level at a time."""

    def __init__(self, trees: Trees) -> None:
        self.fields, self._names, self._depth = trees.fields, trees.features, trees.depth
        self._roots, self._feature = np.array(trees.roots, dtype=np.intp), np.array(trees.feature, dtype=np.intp)
        self._left, self._right = np.array(trees.left, dtype=np.intp), np.array(trees.right, dtype=np.intp)
        self._threshold, self._value = np.array(trees.threshold), np.array(trees.value)

    def rescore(self, keys: Sequence[Hashable], columns: Mapping[str, Column]) -> dict[Hashable, float]:
        if lacking := [name for name in self._names if name not in columns]:
            raise SettingError(("fusion", "fitted"), f"the file's trees read {lacking[0]!r}, which is no feature")
        table = np.array([columns[name] for name in self._names])
        hits = table.shape[1]
        flat, rows, nodes = table.ravel(), np.arange(hits)[:, None], self._roots[None, :]
        for _ in range(self._depth):
            beyond = flat.take(self._feature.take(nodes) * hits + rows) > self._threshold.take(nodes)
            nodes = np.where(beyond, self._right.take(nodes), self._left.take(nodes))
        return dict(zip(keys, (columns["score"] + self._value.take(nodes).sum(axis=1)).tolist(), strict=True))
