"""Valid profiles and search pipelines, which a request and a config file both can hold."""

from typing import Any

from benchmarks.fuzz.mutations import Dice
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.normalize import NEEDS, NORMALIZERS
from esfusion.wire import Json

_NORMALIZERS = (
    *(name for name in NORMALIZERS if name not in NEEDS),
    {"name": "minmax", "lower": 0.1, "upper": 2.0},
    {"name": "zscore", "clip": 2.0},
    {"name": "softmax", "temperature": 0.5},
    {"name": "theoretical", "minimum": -1.0},
    {"name": "excess", "floor": 0.2},
    {"name": "calibrated", "mean": 1.0, "deviation": 0.5},
    {"name": "quantile", "quantiles": [0.1, 0.5, 2], "target": "gaussian"},
)


def profile(dice: Dice, legs: int, reranker: bool) -> Json:
    def by_leg(*options: Any) -> Any:
        return dice.one(*options) if dice.sometimes(0.6) else [dice.one(*options) for _ in range(legs)]

    shared = dice.some(
        0.3,
        k=(1, 20, 60),
        depth=(1, 5, 12, 30),
        weights=lambda: [dice.one(0, 0.3, 1, 1.0, 2.5, 1e30, 1e-300) for _ in range(legs)],
        on_leg_failure=("error", "degrade", "degrade"),
        explain=True,
    )
    if dice.sometimes(0.15):
        return {"profile": "compat", **shared, **dice.some(0.5, compat_version=("2.19", "3.1", "3.5", "8.19", "9.2"))}
    method = dice.choice([name for name in COMBINERS if name != "learned"])
    stated: Json = dice.one({"method": method}, {"method": method}, {"profile": "auto"}) | shared
    stated |= dice.some(0.6, normalize=lambda: by_leg(*_NORMALIZERS))
    stated |= dice.some(
        0.15,
        ties=("shared", "distinct"),
        stable_ties=True,
        floor=lambda: by_leg(None, 0.2, 0.7),
        min_hits=lambda: by_leg(0, 1, 4),
        dedup_by=("product", "price"),
        complete=method != "rrf",
        retriever=lambda: dice.randrange(legs),
        refine=(0, 5, 20),
        classes=(True, {"navigational": {"weights": {"lexical": 2.0, "knn": 0.5}, "patterns": ["red *", "*fox*"]}}),
        probability=False,
    )
    stated |= dice.some(0.02, weights={"lexical": 1, "knn": 2})
    rerank = ("sorter", {"with": "sorter", "top": 5, "fields": ["text"], "query": "fox"})
    return stated | dice.some(0.2 * reranker, rerank=rerank)


def pipeline(dice: Dice, legs: int) -> Json:
    weighted = dice.some(0.5, parameters={"weights": [0.5, *[0.5 / (legs - 1)] * (legs - 1)]})
    bounds = {
        f"{side}_bounds": [{"mode": dice.one("apply", "clip", "ignore"), key: score} for _ in range(legs)]
        for side, key, score in dice.sample([("lower", "min_score", 0.3), ("upper", "max_score", 1.2)], dice.one(1, 2))
    }
    normalization = dice.one({"technique": "min_max"}, {"technique": "l2"}, {"parameters": bounds}, {})
    combination = {"technique": dice.one("arithmetic_mean", "geometric_mean", "harmonic_mean"), **weighted}
    processor = dice.one(
        *[{"normalization-processor": {"normalization": normalization, "combination": combination, "tag": "t"}}] * 4,
        {"normalization-processor": {"normalization": {"technique": "z_score"}}},
        {"score-ranker-processor": {"combination": {"technique": "rrf", "rank_constant": 20}}},
    )
    renamed = {"rename_field": {"field": "colour", "target_field": "color", "ignore_missing": True}}
    return {"phase_results_processors": [processor]} | dice.some(
        0.15,
        description="fuses",
        request_processors=[{"filter_query": {"query": {"range": {"price": {"gte": 10}}}}}],
        response_processors=([{"hybrid_score_explanation": {}}], [renamed]),
    )
