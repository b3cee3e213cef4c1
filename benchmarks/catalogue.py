"""Measures what a shopper sees with the added leg and without it, live, on a BEIR folder of products with vectors.

*Sorted* is the expected nDCG@10 of the whole result set in an order that ignores relevance, as an order by price does.
"""

import argparse
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.common import judged_queries, print_table
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.local.engine import run_engine
from esfusion.stats.metrics import ndcg

INDEX = "benchmark-catalogue"


class Seen(NamedTuple):
    ranked: float
    in_any_order: float
    total: int


def most_words(text: str) -> dict[str, Any]:
    return {"match": {"text": {"query": text, "minimum_should_match": "2<75%"}}}


def seen(cluster: Cluster, index: str, text: str, grades: Mapping[str, int], profile: str) -> Seen:
    body: dict[str, Any] = {"query": most_words(text), "_source": False, "track_total_hits": True, "fusion": profile}
    page = cluster.search(index, body)["hits"]
    only_judged = {"post_filter": {"ids": {"values": list(grades)}}, "size": len(grades), "sort": "_doc"}
    judged, total = cluster.search(index, body | only_judged)["hits"]["hits"], page["total"]["value"]

    def discounted(gains: list[float]) -> float:
        return sum(gain / math.log2(2 + place) for place, gain in enumerate(gains[:10]))

    mean_grade = sum(grades[hit["_id"]] for hit in judged) / max(total, 1)
    in_any_order = discounted([mean_grade] * min(total, 10)) / (discounted(sorted(grades.values())[::-1]) or 1)
    return Seen(ndcg([hit["_id"] for hit in page["hits"]], grades, 10), in_any_order, total)


def report(cluster: Cluster, index: str, folder: Path) -> None:
    results = [
        (query.text, *(seen(cluster, index, query.text, grades, profile) for profile in ("lexical", "auto")))
        for query, grades in judged_queries(folder)
    ]
    groups = {
        "With matches": [each for each in results if each[1].total],
        "Without": [each for each in results if not each[1].total],
        "With a number": [each for each in results if any(map(str.isdecimal, each[0]))],
    }
    rows = []
    for name, group in groups.items():
        alone, fused = (Seen(*map(fmean, zip(*(each[side] for each in group), strict=True))) for side in (1, 2))
        scores = (f"{score:.4f}" for score in (alone.ranked, fused.ranked, alone.in_any_order, fused.in_any_order))
        rows.append([name, len(group), *scores, f"{fused.total - alone.total:.1f}"])
    print_table(["Queries", "Count", "Ranked: engine", "esfusion", "Sorted: engine", "esfusion", "Hits added"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.catalogue", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="the one that made its vectors")
    parser.add_argument("--query-prefix", default="")
    parser.add_argument("--url", help="a cluster (default: start a local OpenSearch)")
    args = parser.parse_args()
    embedder = {"model": args.model, "query_prefix": args.query_prefix, "timeout": 60}
    rule = {"index": INDEX, "text_fields": ["text"], "vector_field": "embedding", "embedder": "model"}
    config = read_config({"embedders": {"model": embedder}, "rules": [rule]})
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")), config)
        load(cluster, INDEX, args.folder, replace=True)
        stack.callback(delete_index, cluster, INDEX)
        report(cluster, INDEX, args.folder)


if __name__ == "__main__":
    main()
