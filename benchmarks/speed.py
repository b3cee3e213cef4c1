"""Times fused searches against the usual ways to get them, shuffled within one run."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import opensearchpy

import esfusion
from esfusion.clients.cluster import Cluster
from esfusion.corpus.load import load
from esfusion.local.engine import run_engine

INDEX, DEPTH = "benchmark-speed", 100
SHOWN = {"size": 10, "_source": ["title", "text"]}
BASELINE = "two searches in turn"
Contender = Callable[[dict[str, Any], dict[str, Any]], object]


@contextmanager
def proxy_for(url: str) -> Iterator[str]:
    command = [sys.executable, "-m", "esfusion", "serve", "--upstream", url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[4].rstrip(",")
        finally:
            process.terminate()


def contenders(url: str, proxy: str) -> dict[str, Contender]:
    plain, fusing, proxied = opensearchpy.OpenSearch(url), esfusion.OpenSearch(url), opensearchpy.OpenSearch(proxy)

    def in_turn(*legs: dict[str, Any]) -> object:
        lists = [plain.search(index=INDEX, body=SHOWN | {"query": leg, "size": DEPTH})["hits"]["hits"] for leg in legs]
        return esfusion.fuse([[hit["_id"] for hit in hits] for hits in lists])[:10]

    def hybrid(client: Any, **more: Any) -> Contender:
        return lambda *legs: client.search(
            index=INDEX, body=SHOWN | {"query": {"hybrid": {"queries": legs, "pagination_depth": DEPTH}}, **more}
        )

    return {
        "kNN leg alone": lambda _, knn: plain.search(index=INDEX, body=SHOWN | {"query": knn}),
        BASELINE: in_turn,
        "native hybrid": hybrid(plain, search_pipeline={"phase_results_processors": [{"normalization-processor": {}}]}),
        "esfusion rrf, client": hybrid(fusing, fusion="rrf"),
        "esfusion rrf, proxy": hybrid(proxied, fusion="rrf"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a BEIR folder with vectors, such as SciFact")
    parser.add_argument("--url", help="an OpenSearch with the hybrid query (default: start a local one)")
    args = parser.parse_args()
    texts = [json.loads(line)["text"] for line in (args.data / "queries.jsonl").read_text().splitlines()]
    vectors = np.load(next(args.data.glob("queries*.npy"))).astype(float).round(6).tolist()
    with ExitStack() as stack:
        url = args.url or stack.enter_context(run_engine("opensearch"))
        load(Cluster(url), INDEX, args.data, replace=True)
        stack.callback(Cluster(url).call, "DELETE", f"/{INDEX}")
        field = contenders(url, stack.enter_context(proxy_for(url)))
        times: dict[str, list[float]] = {name: [] for name in field}
        rng = random.Random(0)
        for text, vector in zip(texts, vectors, strict=True):
            knn = {"knn": {"embedding": {"vector": vector, "k": DEPTH, "method_parameters": {"ef_search": DEPTH}}}}
            for name in rng.sample(list(field), len(field)):
                started = time.perf_counter()
                field[name]({"match": {"text": text}}, knn)
                times[name].append(time.perf_counter() - started)
    # The first half warms the JVM.
    medians = {name: statistics.median(each[len(each) // 2 :]) * 1000 for name, each in times.items()}
    print(f"{'':24}{'p50 ms':>8}  faster than {BASELINE}")
    for name, median in medians.items():
        print(f"{name:24}{median:8.2f}  {medians[BASELINE] / median:.2f}x")


if __name__ == "__main__":
    main()
