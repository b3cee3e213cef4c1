"""From text to hits, against what one would build without esfusion: fastembed, and then OpenSearch's `hybrid` query.

esfusion's index has no vectors until `embed` has run, and the other side's twin has them in its documents. Both use one
model. The caller is a bare HTTP connection, it pauses between searches, and no text is in any cache.
"""

import argparse
import http.client
import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import yaml

from benchmarks.common import delete_with_vectors, print_table
from benchmarks.proxy import in_checkout, running_proxy
from benchmarks.storefront import BRANDS, DEPTH, PAGE, RUNS, Json, body_of, make_shop
from esfusion.clients.cluster import Cluster
from esfusion.corpus.records import read_records
from esfusion.corpus.staging import describe
from esfusion.local.engine import run_engine
from esfusion.relevance.inputs.dataset import beir_queries

MODEL, TOKENS, PREFIX = "Xenova/all-MiniLM-L6-v2", 256, "benchmark-text"
CALLERS, PAUSE_SECONDS, BACKFILLED = 16, 0.03, 800
PLAIN, OWN_VECTOR, NATIVE = "A text search", "With its own vector", "fastembed and `hybrid`"
MANY = f"{CALLERS} callers"
VIEWS: dict[str, Callable[[Json], Json]] = {
    PLAIN: lambda query: {"query": query},
    "Sorted": lambda query: {"query": query, "sort": ["price"]},
    "Faceted": lambda query: {"query": query} | BRANDS,
    "Filtered": lambda query: {"query": {"bool": {"must": query, "filter": {"range": {"price": {"lt": 500}}}}}},
}
Search = Callable[[str, list[float]], object]  # of a text. Only one contender uses its vector
_of_thread = threading.local()


def fastembed_model() -> Any:
    """Returns the same ONNX file as esfusion's, cut at the same length."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), dim=384)
    model = TextEmbedding(MODEL)
    model.embed(["loads it"])
    model.model.tokenizer.enable_truncation(TOKENS)
    return model


def post(url: str, index: str, body: Json) -> bytes:
    connections = vars(_of_thread)
    if url not in connections:
        connections[url] = http.client.HTTPConnection(url.removeprefix("http://"))
    sent = msgspec.json.encode(body)
    connections[url].request("POST", f"/{index}/_search", sent, {"content-type": "application/json"})
    answer = (response := connections[url].getresponse()).read()
    assert response.status == 200, answer
    assert response.getheader("x-esfusion", "fused").startswith("fused"), response.getheader("x-esfusion")
    return answer


def config_for(cluster: Cluster, *rules: Json) -> Json:
    shared = {"text_fields": ["text"], "embedder": "local"}
    return {
        "upstream": cluster.url,
        "embedders": {"local": {"model": MODEL}},
        "rules": [shared | rule for rule in rules],
    }


def embed(config: Json, folder: Path) -> None:
    (file := folder / "embed.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([sys.executable, "-m", "esfusion", "embed", "--config", file], check=True, capture_output=True)


def contests(urls: dict[str, str], index: str, twin: str, model: Any) -> Iterator[tuple[str, str, Search, Search]]:
    """Yields what is timed and against what, and the two searches."""

    def native(text: str, _: object) -> object:
        nearest = {"vector": next(iter(model.query_embed(text))).round(8).tolist(), "k": DEPTH}
        hybrid = {"queries": [{"match": {"text": text}}, {"knn": {"embedding": nearest}}], "pagination_depth": DEPTH}
        pipeline = {"phase_results_processors": [{"normalization-processor": {}}]}
        return post(urls["cluster"], twin, PAGE | {"query": {"hybrid": hybrid}, "search_pipeline": pipeline})

    def through(url: str, target: str, view: str) -> Search:
        if view == OWN_VECTOR:
            return lambda text, vector: post(url, twin, body_of("`auto`", text, vector))
        hidden = PAGE if target == twin else {}
        return lambda text, _: post(url, target, VIEWS[view]({"match": {"text": text}}) | hidden)

    for name in (PLAIN, MANY):
        yield name, NATIVE, through(urls["proxy"], index, PLAIN), native
    for view in (*VIEWS, OWN_VECTOR) if "baseline" in urls else ():
        yield view, "The baseline", through(urls["proxy"], index, view), through(urls["baseline"], twin, view)


def new_queries(data: Path) -> Iterator[tuple[str, list[float]]]:
    """Spaces at its end make a text new to a cache, and change nothing for a model."""
    queries = [(query.text, [round(float(each), 6) for each in query.vector]) for query in beir_queries(data)]
    return ((text + " " * times, vector) for times in itertools.count() for text, vector in queries)


def measure(searches: list[Search], queries: Iterator[Any], rounds: int, at_once: bool) -> list[list[float]]:
    """Returns, for each run, each side's median milliseconds, or with many callers those that pass for each search."""

    def with_many_callers(search: Search) -> float:
        batch = list(itertools.islice(queries, 4 * rounds))
        with ThreadPoolExecutor(CALLERS) as callers:
            started = time.perf_counter()
            list(callers.map(lambda query: search(*query), batch))
            return (time.perf_counter() - started) * 1000 / len(batch)

    def in_turns() -> list[float]:
        times = {search: list[float]() for search in searches}
        for search in (search for _ in range(rounds) for search in rng.sample(searches, len(searches))):
            time.sleep(PAUSE_SECONDS)
            query, started = next(queries), time.perf_counter()
            search(*query)
            times[search].append((time.perf_counter() - started) * 1000)
        return list(map(median, times.values()))

    rng = random.Random(0)
    for search in searches:  # warms the JVM
        with_many_callers(search)
    return [list(map(with_many_callers, searches)) if at_once else in_turns() for _ in range(RUNS)]


def figures(runs: list[list[float]]) -> list[str]:
    times = (f"{median(side):.1f}" for side in zip(*runs, strict=True))
    return [*times, ", ".join(f"{ratio:.2f}" for ratio in sorted(theirs / ours for ours, theirs in runs))]


def backfill(cluster: Cluster, data: Path, folder: Path) -> list[str]:
    """Each side is a whole process, which loads its model. fastembed only makes the vectors, and stores none."""
    records = itertools.islice(read_records(next(data.glob("corpus.jsonl*")), ("title", "text")), 10 * BACKFILLED)
    texts, index, runs = [each.values["text"] or each.values["title"] for each in records], f"{PREFIX}-backfill", []
    texts = texts[:BACKFILLED] if median(map(len, texts)) > 500 else texts
    (file := folder / "texts.json").write_text(json.dumps(texts))
    code = f"import json, benchmarks.text as it; list(it.fastembed_model().embed(json.load(open({str(file)!r}))))"
    for _ in range(RUNS):
        lines = [line for number, text in enumerate(texts) for line in ({"index": {"_id": number}}, {"text": text})]
        cluster.call("POST", f"/{index}/_bulk", lines, params={"refresh": "true"})
        started = time.perf_counter()
        embed(config_for(cluster, {"index": index}), folder)
        halfway = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
        runs.append([each * 1000 / len(texts) for each in (halfway - started, time.perf_counter() - halfway)])
        delete_with_vectors(cluster, index, index)
    return [f"{data.name}, {len(texts):,} documents", "`embed`", "fastembed alone", *figures(runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a BEIR folder with the vectors of {MODEL}")
    parser.add_argument("--shards", type=int, nargs="*", default=[1, 3])
    parser.add_argument("--backfill", action="store_true", help="also time `embed`")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of another version, to time beside it")
    parser.add_argument("--rounds", type=int, default=80, help="searches for each contender in each run")
    parser.add_argument("--url", help="an OpenSearch on this machine; default: start one")
    parser.add_argument("--keep", action="store_true", help="keep the indices, and use those that are there")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        folder, other = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        stem, queries, model, rows = f"{PREFIX}-{args.data.name.lower()}", new_queries(args.data), fastembed_model(), []
        config = config_for(cluster, {"index": f"{stem}-plain-*"})
        urls = {"cluster": cluster.url, "proxy": stack.enter_context(running_proxy(folder=folder, config=config)).url}
        if args.baseline:
            there = config_for(cluster, {"index": f"{stem}-twin-*", "vector_field": "embedding"})
            urls["baseline"] = stack.enter_context(
                running_proxy(folder=other, config=there, **in_checkout(args.baseline))
            ).url
        if args.shards and not args.keep:
            stack.callback(delete_with_vectors, cluster, f"{stem}-*", stem)
        for shards in args.shards:
            index, twin = f"{stem}-plain-{shards}", f"{stem}-twin-{shards}"
            if not (args.keep and describe(cluster, twin)):
                make_shop(cluster, index, args.data, shards, with_vectors=False)
                embed(config, folder)
                make_shop(cluster, twin, args.data, shards)
            for name, against, *searches in contests(urls, index, twin, model):
                runs = measure(searches, queries, args.rounds, at_once=name == MANY)
                rows.append([f"{args.data.name}, {shards} shard{'s' * (shards > 1)}", name, against, *figures(runs)])
        rows += [backfill(cluster, args.data, folder)] if args.backfill else []
    print_table(["Case", "esfusion", "Against", "ms", "Their ms", "Times as fast, in each run"], rows)


if __name__ == "__main__":
    main()
