"""Recall and time of filtered searches across two indices, against a filtered kNN search in one."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml

from benchmarks.common import print_table
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.local.engine import ENGINES, run_engine

DIMENSIONS, TOPICS, DEPTH, QUERIES = 32, 1000, 50, 60
SHARES = {"10%": 10, "1%": 100, "0.1%": 1000}
_CENTRES = np.random.default_rng(0).normal(size=(TOPICS, DIMENSIONS))
_OFFSETS = np.random.default_rng(1).normal(size=(2, 4096, DIMENSIONS)) * 0.5


def embed(texts: Sequence[str]) -> Any:
    """Puts each text near one of a thousand topics."""
    sums = np.array([zlib.crc32(text.encode()) for text in texts])
    vectors = _CENTRES[sums % TOPICS] + _OFFSETS[0, sums >> 8 & 4095] + _OFFSETS[1, sums >> 20]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def fill(cluster: Cluster, index: str, count: int, with_vectors: bool) -> None:
    fields = {"text": {"type": "text"}, **{f"in{share}": {"type": "keyword"} for share in SHARES.values()}}
    fields |= {"vec": cluster.engine.vector_mapping(DIMENSIONS)} if with_vectors else {}
    settings = {"number_of_replicas": 0, **(cluster.engine.vector_settings if with_vectors else {})}
    cluster.call("PUT", f"/{index}", {"settings": settings, "mappings": {"properties": fields}})
    for start in range(0, count, 10_000):
        numbers = range(start, min(count, start + 10_000))
        documents = [{"text": f"d{n}", **{f"in{share}": str(n % share) for share in SHARES.values()}} for n in numbers]
        if with_vectors:
            vectors = embed([each["text"] for each in documents]).round(5).tolist()
            documents = [each | {"vec": vector} for each, vector in zip(documents, vectors, strict=True)]
        lines = [line for n, each in zip(numbers, documents, strict=True) for line in ({"index": {"_id": n}}, each)]
        assert not cluster.call("POST", f"/{index}/_bulk", lines, {"filter_path": "errors"})["errors"]
    cluster.call("POST", f"/{index}/_refresh")


def config_of(url: str, index: str, filter_fields: bool) -> dict[str, Any]:
    rule = {"index": index, "text_fields": ["text"], "embedder": "e"}
    rule |= {"filter_fields": [f"in{share}" for share in SHARES.values()]} if filter_fields else {}
    return {"upstream": url, "embedders": {"e": {"function": "benchmarks.filters:embed"}}, "rules": [rule]}


def keep(url: str, index: str) -> list[str]:
    """Runs `esfusion embed`, and returns its time and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.yaml")).write_text(yaml.safe_dump(config_of(url, index, True)))
        command, started, most = [sys.executable, "-m", "esfusion", "embed", "--config", file], time.monotonic(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                most = max(most, psutil.Process(process.pid).memory_info().rss)
                time.sleep(0.2)
    assert process.returncode == 0
    return [f"{time.monotonic() - started:.0f}", f"{most / 2**20:.0f}"]


def measure(url: str, count: int) -> None:
    direct, rows = Cluster(url), []
    ways = {"Default": False, "`filter_fields`": True}
    clusters = {way: Cluster(config=read_config(config_of(url, "bench-two", each))) for way, each in ways.items()}
    vectors = np.vstack([embed([f"d{n}" for n in range(at, min(count, at + 10**5))]) for at in range(0, count, 10**5)])
    for label, share in SHARES.items():
        times, of_twin, of_exact, marked = ({way: [] for way in ("One index", *ways)} for _ in range(4))
        for number in range(-10, QUERIES):  # the first warm up
            text, value = f"q{share}x{number + 10}", number % share
            term, vector = {"term": {f"in{share}": str(value)}}, embed([text])[0]
            exact = {str(value + share * at) for at in np.argsort(-vectors[value::share] @ vector)[:DEPTH]}
            knn = direct.engine.prefilter(direct.engine.knn_query("vec", vector.tolist(), 100), [term])
            query = {"bool": {"must": {"match": {"text": text}}, "filter": term}}
            searches = {"One index": (direct, "bench-one", {"query": knn})}
            searches |= {
                way: (each, "bench-two", {"query": query, "fusion": {"floor": "none"}})
                for way, each in clusters.items()
            }
            found = {}
            for way, (cluster, index, body) in searches.items():
                started = time.perf_counter()
                response = cluster.search(index, body | {"size": DEPTH, "_source": False})
                elapsed, found[way] = time.perf_counter() - started, {hit["_id"] for hit in response["hits"]["hits"]}
                if number >= 0:
                    times[way].append(1000 * elapsed)
                    of_twin[way].append(len(found[way] & found["One index"]) / len(found["One index"]))
                    of_exact[way].append(len(found[way] & exact) / len(exact))
                    marked[way].append("fusion" in response)
        for way, each in times.items():
            shares = (f"{statistics.mean(column[way]):.1%}" for column in (of_twin, of_exact, marked))
            rows.append([label, way, *shares, f"{statistics.median(each):.0f}", f"{np.quantile(each, 0.95):.0f}"])
    print_table(["Filter passes", "Search", "Recall of one index", "Of exact", "Marked", "p50 ms", "p95 ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10**6)
    parser.add_argument("--engine", choices=ENGINES, default="opensearch")
    parser.add_argument("--url", help="a running engine, in place of a local one. The indices stay, and are used again")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster, rows = Cluster(url := args.url or stack.enter_context(run_engine(args.engine))), []
        sizes = {"bench-one": args.documents, "bench-small": args.documents // 10, "bench-two": args.documents}
        for index, count in sizes.items():
            if not cluster.answer("GET", f"/{index}").ok:
                fill(cluster, index, count, with_vectors=index == "bench-one")
                rows += [] if index == "bench-one" else [[f"{count:,}", *keep(url, index)]]
        print_table(["Documents", "Seconds of `embed`", "Its peak MB"], rows)
        measure(url, args.documents)


if __name__ == "__main__":
    main()
