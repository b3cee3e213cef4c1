"""Times a storefront's searches through the proxy, on an index made by hand. All are shuffled within one run."""

import argparse
import gzip
import http.client
import itertools
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import print_table
from benchmarks.proxy import running_proxy
from esfusion.clients.cluster import Cluster
from esfusion.local.engine import run_engine
from esfusion.relevance.inputs.dataset import beir_queries

Json = dict[str, Any]

BRANDS = {"aggs": {"brands": {"terms": {"field": "brand"}}}}
PLAIN = "plain"
# Each view's further keys, and whether it boosts the text by popularity.
VIEWS: dict[str, tuple[Json, bool]] = {
    PLAIN: ({}, False),
    "plain, `rrf`": ({"fusion": "rrf"}, False),
    "filtered": ({}, False),
    "sorted by price": ({"sort": ["price"]}, False),
    "faceted": (BRANDS, False),
    "a facet clicked": (BRANDS | {"post_filter": {"term": {"brand": "b1"}}}, False),
    "boosted": ({}, True),
    "sorted by `_score` and price": ({"sort": ["_score", "price"]}, False),
}
IN_BASELINE = (PLAIN, "plain, `rrf`", "filtered")


def body_of(view: str, text: str, vector: list[float]) -> Json:
    more, is_boosted = VIEWS[view]
    query: Json = {"match": {"text": text}}
    knn: Json = {"field": "embedding", "query_vector": vector, "k": 10, "num_candidates": 100}
    if is_boosted:
        query = {"function_score": {"query": query, "field_value_factor": {"field": "sales", "modifier": "log2p"}}}
    if view == "filtered":
        knn["filter"] = {"range": {"price": {"lt": 500}}}
        query = {"bool": {"must": query, "filter": knn["filter"]}}
    return {"query": query, "knn": knn, "_source": ["title", "text"], "fusion": "auto"} | more


@contextmanager
def shop(cluster: Cluster, data: Path, shards: int) -> Iterator[str]:
    """Yields an index of the collection's documents, each with a made-up brand, price and sales."""
    index, vectors, rng = f"benchmark-views-{shards}", np.load(next(data.glob("corpus*.npy"))), random.Random(0)
    method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
    fields = {
        "text": {"type": "text", "analyzer": "english"},
        "brand": {"type": "keyword"},
        "embedding": {"type": "knn_vector", "dimension": vectors.shape[1], "method": method},
    }
    settings = {"number_of_shards": shards, "number_of_replicas": 0, "index.knn": True, "refresh_interval": -1}
    cluster.call("PUT", f"/{index}", {"settings": settings, "mappings": {"properties": fields}})
    try:
        lines: list[Json] = []
        with gzip.open(data / "corpus.jsonl.gz") as corpus:
            for record, vector in zip(map(json.loads, corpus), vectors.astype(np.float32), strict=True):
                made_up = {"brand": f"b{rng.randrange(8)}", "price": rng.randrange(1000), "sales": rng.randrange(500)}
                document = {"title": record["title"], "text": record["text"], "embedding": vector, **made_up}
                lines += [{"index": {"_id": record["_id"]}}, document]
        for start in range(0, len(lines), 1000):
            assert not cluster.call("POST", f"/{index}/_bulk", lines[start : start + 1000])["errors"]
        cluster.call("POST", f"/{index}/_refresh")
        yield index
    finally:
        cluster.call("DELETE", f"/{index}")


def measure(proxies: dict[str, str], index: str, data: Path, rounds: int) -> dict[tuple[str, str], float]:
    """Returns the median milliseconds of each view on each proxy."""
    queries = itertools.cycle([(q.text, np.asarray(q.vector, float).round(6).tolist()) for q in beir_queries(data)])
    connections = {name: http.client.HTTPConnection(url.removeprefix("http://")) for name, url in proxies.items()}
    times = {(name, view): list[float]() for name in proxies for view in (VIEWS if name == "this" else IN_BASELINE)}
    rng = random.Random(0)
    for _ in range(2 * rounds):
        for name, view in rng.sample(list(times), len(times)):
            body, started = json.dumps(body_of(view, *next(queries))), time.perf_counter()
            connections[name].request("POST", f"/{index}/_search", body, {"content-type": "application/json"})
            response = connections[name].getresponse()
            answer = response.read()
            times[name, view].append(time.perf_counter() - started)
            assert response.status == 200, answer
    return {key: statistics.median(seconds[rounds:]) * 1000 for key, seconds in times.items()}  # the rest warm the JVM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a BEIR folder with vectors, such as SciFact")
    parser.add_argument("--url", help="an OpenSearch on this machine; default: start one")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of another version, to time beside it")
    parser.add_argument("--rounds", type=int, default=150, help="timed searches for each view")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        proxies = {"this": stack.enter_context(running_proxy("--upstream", cluster.url)).url}
        if args.baseline:
            there = {"cwd": args.baseline, "env": os.environ | {"PYTHONPATH": str(args.baseline)}}
            proxies["baseline"] = stack.enter_context(running_proxy("--upstream", cluster.url, **there)).url
        columns = []
        for shards in (1, 3):
            with shop(cluster, args.data, shards) as index:
                columns.append(measure(proxies, index, args.data, args.rounds))
    unit = ("baseline" if args.baseline else "this", PLAIN)
    rows = [
        [view if name == "this" else f"{view}, in the baseline"]
        + [cell for ms in columns for cell in (f"{ms[name, view]:.1f}", f"{ms[name, view] / ms[unit]:.2f}")]
        for name, view in columns[0]
    ]
    print_table(["Search", "1 shard, ms", "Ratio", "3 shards, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
