"""What keeping vectors costs, against what an application would otherwise do. Each part takes under two minutes."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import urllib3
import yaml

from benchmarks.common import delete_with_vectors, print_table
from benchmarks.corpora import instant
from benchmarks.proxy import running_proxy
from esfusion.clients.cluster import Cluster
from esfusion.local.engine import ENGINES, run_engine

MODEL = "Xenova/all-MiniLM-L6-v2"
_WORDS = """heater garden hose socks wool flamingo kettle lamp table chair river stone cloud tiger apple north winter
summer light heavy small large green yellow cheap sturdy folding electric wooden metal with for and the""".split()  # noqa: SIM905


def texts_of(count: int, words: int = 30) -> list[str]:
    rng = random.Random(count)
    return [f"{n} " + " ".join(rng.choices(_WORDS, k=rng.randint(words // 2, words * 3 // 2))) for n in range(count)]


class Bench:
    def __init__(self, url: str, folder: Path, stack: ExitStack) -> None:
        self.url, self.cluster, self.folder, self._stack = url, Cluster(url), folder, stack
        self.prefix = f"bench-{uuid.uuid4().hex[:8]}"

    def index(self, texts: list[str], dimensions: int | None = None) -> str:
        """Makes an index of texts without vectors."""
        name, engine = f"{self.prefix}-{uuid.uuid4().hex[:8]}", self.cluster.engine
        fields = {"text": {"type": "text"}} | ({"vec": engine.vector_mapping(dimensions)} if dimensions else {})
        settings = {"number_of_replicas": 0, **engine.vector_settings}
        self.cluster.call("PUT", f"/{name}", {"settings": settings, "mappings": {"properties": fields}})
        self._stack.callback(delete_with_vectors, self.cluster, name, self.prefix)
        for start in range(0, len(texts), 5000):
            numbered = enumerate(texts[start : start + 5000], start)
            lines = [line for n, text in numbered for line in ({"index": {"_id": n}}, {"text": text})]
            self.cluster.call("POST", f"/{name}/_bulk", lines)
        self.cluster.call("POST", f"/{name}/_refresh")
        return name

    def config(self, embedder: str) -> dict[str, Any]:
        spec = {"model": embedder} if embedder == MODEL else {"function": f"benchmarks.corpora:{embedder}"}
        rule = {"index": f"{self.prefix}-*", "text_fields": ["text"], "vector_field": "vec", "embedder": "e"}
        return {"upstream": self.url, "embedders": {"e": spec}, "rules": [rule | {"embed_writes": True}]}

    @contextmanager
    def embedding(self, index: str, embedder: str) -> Iterator[subprocess.Popen[bytes]]:
        (file := self.folder / "embed.yaml").write_text(yaml.safe_dump(self.config(embedder)))
        command = [sys.executable, "-m", "esfusion", "embed", "--config", str(file), "--index", index]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.terminate()

    def embed(self, index: str, embedder: str) -> None:
        with self.embedding(index, embedder) as process:
            assert process.wait() == 0


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def instant_model(bench: Bench) -> list[Any]:
    if bench.cluster.engine.name == "OpenSearch":
        from opensearchpy import OpenSearch as Client
        from opensearchpy import helpers
    else:
        from elasticsearch import Elasticsearch as Client
        from elasticsearch import helpers

    def scan_and_update(index: str) -> None:
        client = Client(bench.url)
        updates = (
            {"_op_type": "update", "_index": index, "_id": hit["_id"], "doc": {"vec": vector.tolist()}}
            for hit in helpers.scan(client, index=index)
            for vector in instant([hit["_source"]["text"]])
        )
        helpers.bulk(client, updates)
        client.indices.refresh(index=index)

    texts = texts_of(8000)
    scan_and_update(bench.index(texts[:1000], 384))  # warms the engine up
    ours = _seconds(bench.embed, bench.index(texts), "instant")
    theirs = _seconds(scan_and_update, bench.index(texts, 384))
    return ["Documents a second with an instant model, against scan and bulk", len(texts) / ours, len(texts) / theirs]


def bulk(bench: Bench) -> list[Any]:
    def send(url: str, index: str, body: bytes) -> None:
        headers = {"content-type": "application/json"}
        assert not urllib3.request("POST", f"{url}/{index}/_bulk", body=body, headers=headers, timeout=60).json()[
            "errors"
        ]

    def body_of(documents: list[dict[str, Any]], start: int) -> bytes:
        lines = [line for n, each in enumerate(documents, start) for line in ({"index": {"_id": n}}, each)]
        return b"".join(msgspec.json.encode(line, enc_hook=lambda array: array.tolist()) + b"\n" for line in lines)

    texts, through, direct = texts_of(6000), bench.index([]), bench.index([], 384)
    ours, theirs = [], []
    with running_proxy(folder=bench.folder, config=bench.config("instant")) as proxy:
        for start in range(0, len(texts), 500):
            part = texts[start : start + 500]
            with_vectors = [{"text": text, "vec": vector} for text, vector in zip(part, instant(part), strict=True)]
            ours.append(_seconds(send, proxy.url, through, body_of([{"text": text} for text in part], start)))
            theirs.append(_seconds(send, bench.url, direct, body_of(with_vectors, start)))
    what = "Milliseconds for a bulk of 500 by the proxy, against one sent direct with its vectors"
    return [what, 1000 * statistics.median(ours), 1000 * statistics.median(theirs)]


def searches(bench: Bench) -> list[Any]:
    """Each search has a new text, so its vector is never cached."""
    index, queries = bench.index(texts_of(6000, words=120)), iter(texts_of(100_000, words=6))

    def p95(url: str, seconds: float) -> float:
        times, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            started = time.perf_counter()
            answer = urllib3.request(
                "POST", f"{url}/{index}/_search", json={"query": {"match": {"text": next(queries)}}}
            )
            times.append(time.perf_counter() - started)
            assert answer.status == 200
            time.sleep(0.02)
        return 1000 * statistics.quantiles(times, n=20)[-1]

    with running_proxy(folder=bench.folder, config=bench.config(MODEL)) as proxy:
        with bench.embedding(index, MODEL) as process:
            time.sleep(8)
            p95(proxy.url, 5)  # warms up
            during = p95(proxy.url, 12)
            assert process.poll() is None, "the backfill has ended too soon"
        time.sleep(2)
        return ["A text search's p95 ms during a backfill, against none", during, p95(proxy.url, 10)]


PARTS = {each.__name__: each for each in (instant_model, bulk, searches)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--engine", choices=ENGINES, default="opensearch")
    parser.add_argument("--url", help="a running engine, in place of a local one")
    args = parser.parse_args()
    rows = []
    with ExitStack() as outer:
        url = args.url or outer.enter_context(run_engine(args.engine))
        for name in args.parts:
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                what, ours, other = PARTS[name](Bench(url, Path(folder), stack))
            rows.append([what, f"{ours:,.1f}", f"{other:,.1f}", f"{ours / other:.2f}"])
    print_table(["What", "esfusion", "Other", "Ratio"], rows)


if __name__ == "__main__":
    main()
