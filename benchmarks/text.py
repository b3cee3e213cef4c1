"""What an application that sends only `match` queries gains and pays, through the proxy with a local embedder."""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import opensearchpy

from benchmarks.common import judged_queries, print_table
from benchmarks.proxy import running_proxy
from esfusion.clients.cluster import Cluster
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.local.engine import run_engine
from esfusion.relevance.inputs.queries import Query
from esfusion.stats.metrics import ndcg

INDEX, CALLERS = "benchmark-text", 16
PLAIN, GIVEN, EMBEDDED, CACHED = (
    "`match`, to the cluster",
    "`auto`, vector given",
    "`match`, by proxy",
    "The same again",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder with the model's vectors")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        load(cluster, INDEX, args.folder, replace=True)
        stack.callback(delete_index, cluster, INDEX)
        rule = {"index": INDEX, "text_fields": ["text"], "vector_field": "embedding", "embedder": "local"}
        config = {"embedders": {"local": {"model": args.model}}, "rules": [rule]}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        proxy = stack.enter_context(running_proxy("--upstream", cluster.url, folder=folder, config=config)).url
        direct, proxied = opensearchpy.OpenSearch(cluster.url), opensearchpy.OpenSearch(proxy, pool_maxsize=CALLERS)

        def search(row: str, query: Query) -> tuple[list[str], float]:
            body: dict[str, Any] = {"query": {"match": {"text": query.text}}, "_source": ["title", "text"]}
            if row == GIVEN:
                knn = {"field": "embedding", "query_vector": list(map(float, query.vector)), "num_candidates": 100}
                body |= {"knn": knn, "fusion": "auto"}
            started = time.perf_counter()
            hits = (direct if row == PLAIN else proxied).search(index=INDEX, body=body)["hits"]["hits"]
            return [hit["_id"] for hit in hits], (time.perf_counter() - started) * 1000

        judged, rng = judged_queries(args.folder), random.Random(0)
        for query, _ in judged:  # warms the JVM, and not the embedder's cache
            search(GIVEN, query)
        results: dict[str, list[tuple[float, float]]] = {row: [] for row in (PLAIN, GIVEN, EMBEDDED, CACHED)}
        for query, grades in judged:
            for row in (*rng.sample([PLAIN, GIVEN, EMBEDDED], 3), CACHED):
                ids, ms = search(row, query)
                results[row].append((ndcg(ids, grades, 10), ms))

        def new_text(place: int) -> None:  # which the embedder's cache does not hold
            query = judged[place % len(judged)][0]
            search(EMBEDDED, replace(query, text=f"{query.text} {place}"))

        with ThreadPoolExecutor(CALLERS) as callers:
            started = time.perf_counter()
            count = len(list(callers.map(new_text, range(2 * len(judged)))))
        print(f"{CALLERS} callers get {count / (time.perf_counter() - started):.0f} text searches a second.\n")
    rows = [
        [row, f"{fmean(gain for gain, _ in each):.4f}", f"{median(ms for _, ms in each):.1f}"]
        for row, each in results.items()
    ]
    print_table(["Search", "nDCG@10", "p50 ms"], rows)


if __name__ == "__main__":
    main()
