"""Trains LambdaMART with LightGBM, and turns its trees into plain data."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightgbm
import numpy as np

from esfusion.fusion.fitted import Trees
from esfusion.fusion.learned import Column

TREES = 120
# Small trees and a slow rate, since a few hundred queries are soon learnt by heart.
SETTINGS: dict[str, Any] = {
    "num_leaves": 4,
    "learning_rate": 0.04,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.5,
    "lambda_l2": 5.0,
}

# One query's features, and the grade of each of its hits.
Example = tuple[Mapping[str, Column], Sequence[float]]


def train(examples: Sequence[Example], fields: Sequence[str], cutoff: int, seed: int) -> Trees:
    names = sorted(examples[0][0])
    grades = np.concatenate([np.maximum(each, 0) for _, each in examples])
    levels, labels = np.unique([0, *grades], return_inverse=True)
    table = np.concatenate([np.array([columns[name] for name in names]).T for columns, _ in examples])
    scores = np.concatenate([columns["score"] for columns, _ in examples])
    data = lightgbm.Dataset(table, labels[1:], group=[len(each) for _, each in examples], init_score=scores)
    # The gain is the grade itself, as in the nDCG that judges the result.
    fixed = {"objective": "lambdarank", "label_gain": levels.tolist(), "lambdarank_truncation_level": cutoff + 10}
    fixed |= {"seed": seed, "deterministic": True, "force_col_wise": True, "num_threads": 1}  # to be repeatable
    fixed |= {"use_missing": False, "verbose": -1}
    trees = Trees(list(fields), names, [], 0, [], [], [], [], [])
    for tree in lightgbm.train(SETTINGS | fixed, data, TREES).dump_model()["tree_info"]:
        trees.roots.append(_add(trees, tree["tree_structure"], 0))
    return trees


def _add(trees: Trees, node: Mapping[str, Any], depth: int) -> int:
    place, trees.depth = len(trees.feature), max(trees.depth, depth)
    trees.feature.append(node.get("split_feature", 0))
    trees.threshold.append(node.get("threshold", 0.0))
    trees.value.append(node.get("leaf_value", 0.0))
    trees.left.append(place)
    trees.right.append(place)
    if "left_child" in node:
        trees.left[place] = _add(trees, node["left_child"], depth + 1)
        trees.right[place] = _add(trees, node["right_child"], depth + 1)
    return place
