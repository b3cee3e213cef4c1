"""Measures nDCG@10 of each way to fuse, live, on BEIR folders that have their vectors."""

import argparse
import itertools
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from benchmarks.common import judged_queries, print_table
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import IndexFields, read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.fusion import neighbours
from esfusion.local.engine import run_engine
from esfusion.relevance.inputs.queries import Query
from esfusion.stats.metrics import ndcg

BEAM = 100  # every row's vector search is this wide
ELASTICSEARCH, DEEP = "Elasticsearch's default: RRF, window 10", "`rrf`"
MEAN = {"phase_results_processors": [{"normalization-processor": {}}]}
HEADLINE: dict[str, Any] = {"Lexical leg": None, "Vector leg": None, ELASTICSEARCH: None, DEEP: "rrf", "`auto`": "auto"}
OTHERS: dict[str, Any] = {
    "OpenSearch's default: min-max mean, depth 10": 10,
    "The same at depth 100": 100,
    "`combsum`": "combsum",
    "`combmnz`": "combmnz",
    **{
        f"`combsum`, `{name}`": {"method": "combsum", "normalize": name}
        for name in ("zscore", "sum", "softmax", "l2", "dbsf", "theoretical", "mixture", "excess")
    },
    **{f"`{name}`": {"method": name} for name in ("combmax", "geometric_mean", "harmonic_mean", "cascade")},
    "`combsum`, `zscore`, completed, depth 20": {
        "method": "combsum",
        "normalize": "zscore",
        "complete": True,
        "depth": 20,
    },
}
# What `auto` could have been: its normalizer, how many hits it refines, and its two constants.
CHOICES = list(itertools.product(("excess", "zscore"), (16, 20), (0.0, 0.5), (0.0, 0.3)))


def request(row: str, fusion: Any, fields: IndexFields, query: Query) -> dict[str, Any]:
    match, knn = fields.match(query.text), fields.knn(query.vector, 10) | {"num_candidates": BEAM}
    if row == "Lexical leg":
        return {"query": match}
    if row in ("Vector leg", ELASTICSEARCH):
        legs = [{"standard": {"query": match}}] * (row == ELASTICSEARCH) + [{"knn": knn}]
        return {"retriever": {"rrf": {"retrievers": legs}}}
    if isinstance(fusion, int):
        legs = [match, {"knn": knn | {"k": fusion}}]
        return {
            "query": {"hybrid": {"queries": legs, "pagination_depth": fusion}},
            "search_pipeline": MEAN,
            "fusion": "compat",
        }
    return {"query": match, "knn": knn, "fusion": fusion}


def measure(cluster: Cluster, folder: Path, rows: dict[str, Any], choices: bool) -> dict[Any, float]:
    judged = judged_queries(folder)
    with ExitStack() as stack:
        index = f"benchmark-quality-{folder.name.lower()}"
        load(cluster, index, folder, replace=True)
        stack.callback(delete_index, cluster, index)
        fields = read_fields(cluster, index)

        def score(row: str, fusion: Any) -> float:
            gains = []
            for query, grades in judged:
                response = cluster.search(index, request(row, fusion, fields, query) | {"_source": False})
                gains.append(ndcg([hit["_id"] for hit in response["hits"]["hits"]], grades, 10))
            return fmean(gains)

        scores: dict[Any, float] = {row: score(row, fusion) for row, fusion in rows.items()}
        for choice in CHOICES if choices else ():
            with patch.multiple(neighbours, LIFT=choice[2], FEEDBACK=choice[3]):
                scores[choice] = score("", {"profile": "auto", "normalize": choice[0], "refine": choice[1]})
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="BEIR folders")
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    parser.add_argument("--all", action="store_true", help="every method and normalizer")
    parser.add_argument("--leave-one-out", action="store_true", help="choose auto's settings on the other collections")
    args = parser.parse_args()
    rows = HEADLINE | (OTHERS if args.all else {})
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        results = {folder.name: measure(cluster, folder, rows, args.leave_one_out) for folder in args.folders}

    table = {row: [scores[row] for scores in results.values()] for row in rows}
    for name in results if args.leave_one_out else ():
        pick = max(CHOICES, key=lambda choice: sum(each[choice] for other, each in results.items() if other != name))
        table.setdefault("`auto`, its settings chosen on the other collections", []).append(results[name][pick])
        print(f"Chosen without {name}: {pick}")
    cells = [[row, *(f"{score:.4f}"[1:] for score in (*scores, fmean(scores)))] for row, scores in table.items()]
    print_table(["Method", *results, "Mean"], cells)
    better_leg = fmean(max(scores["Lexical leg"], scores["Vector leg"]) for scores in results.values())
    auto, theirs = (fmean(scores[row] for scores in results.values()) - better_leg for row in ("`auto`", ELASTICSEARCH))
    print(f"Gain over the better leg: auto {auto:.4f}, Elasticsearch's default {theirs:.4f}, ratio {auto / theirs:.2f}")


if __name__ == "__main__":
    main()
