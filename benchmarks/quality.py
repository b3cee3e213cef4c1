"""Measures nDCG@10 of each way to fuse, live, on BEIR folders that have their vectors."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import judged_queries, print_table
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import IndexFields, read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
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
    "`auto` with `weigh: false`": {"profile": "auto", "weigh": False, "depth": 50},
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


def measure(cluster: Cluster, folder: Path, rows: dict[str, Any]) -> dict[str, float]:
    judged, index = judged_queries(folder), f"benchmark-quality-{folder.name.lower()}"
    load(cluster, index, folder, replace=True)
    try:
        fields = read_fields(cluster, index)

        def score(row: str, fusion: Any) -> float:
            gains = []
            for query, grades in judged:
                response = cluster.search(index, request(row, fusion, fields, query) | {"_source": False})
                gains.append(ndcg([hit["_id"] for hit in response["hits"]["hits"]], grades, 10))
            return fmean(gains)

        return {row: score(row, fusion) for row, fusion in rows.items()}
    finally:
        delete_index(cluster, index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="BEIR folders")
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    parser.add_argument("--all", action="store_true", help="every method and normalizer")
    args = parser.parse_args()
    rows = HEADLINE | (OTHERS if args.all else {})
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        results = {folder.name: measure(cluster, folder, rows) for folder in args.folders}

    table = {row: [scores[row] for scores in results.values()] for row in rows}
    table["The better leg"] = list(map(max, table["Lexical leg"], table["Vector leg"]))
    cells = [[row, *(f"{score:.4f}"[1:] for score in (*scores, fmean(scores)))] for row, scores in table.items()]
    gains = [auto - leg for auto, leg in zip(table["`auto`"], table["The better leg"], strict=True)]
    cells.append(["`auto` less the better leg", *(f"{gain:+.4f}" for gain in (*gains, fmean(gains)))])
    print_table(["Method", *results, "Mean"], cells)


if __name__ == "__main__":
    main()
