"""Times a storefront's searches through the proxy, against native hybrid search and the legs alone.

The caller is a bare HTTP connection, so no client's time is added to both sides. The index is made by hand, and every
search excludes the vectors from `_source`. Contenders are shuffled within a run. Each figure is the median of three.
"""

import argparse
import http.client
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import numpy as np

from benchmarks.common import print_table
from benchmarks.corpora import Generated
from benchmarks.proxy import in_checkout, running_proxy
from esfusion import fuse
from esfusion.clients.cluster import Cluster
from esfusion.corpus.records import read_records
from esfusion.corpus.staging import describe
from esfusion.local.engine import run_engine
from esfusion.models.embedder import shortest_decimals
from esfusion.relevance.inputs.dataset import beir_queries

Json = dict[str, Any]
Query = tuple[str, list[float]]
Post = Callable[[Json], bytes]

RUNS, DEPTH, LARGE = 3, 100, Generated(200_000)
PAGE = {"_source": {"excludes": ["embedding"]}}
BRANDS = {"aggs": {"brands": {"terms": {"field": "brand"}}}}
AUTO, NATIVE, IN_TURN, LEGS = "`auto`", "native `hybrid`", "two searches in turn", ("lexical leg", "kNN leg")
# What each search through the proxy adds to the plain one.
VIEWS: dict[str, Json] = {
    AUTO: {},
    "`rrf`": {"fusion": "rrf"},
    "filtered": {},
    "sorted by price": {"sort": ["price"]},
    "faceted": BRANDS,
    "a facet clicked": BRANDS | {"post_filter": {"term": {"brand": "b1"}}},
    "boosted": {},
    "sorted by `_score` and price": {"sort": ["_score", "price"]},
}


def body_of(view: str, text: str, vector: list[float]) -> Json:
    query: Json = {"match": {"text": text}}
    knn: Json = {"field": "embedding", "query_vector": vector, "k": 10, "num_candidates": DEPTH}
    if view == "boosted":
        query = {"function_score": {"query": query, "field_value_factor": {"field": "sales", "modifier": "log2p"}}}
    if view == "filtered":
        knn["filter"] = {"range": {"price": {"lt": 500}}}
        query = {"bool": {"must": query, "filter": knn["filter"]}}
    return PAGE | {"query": query, "knn": knn, "fusion": "auto"} | VIEWS[view]


def without_esfusion(post: Post) -> dict[str, Callable[[Query], object]]:
    """Returns the searches that go straight to the cluster. Every vector search is equally wide."""

    def legs(query: Query, k: int) -> list[Json]:
        nearest = {"vector": query[1], "k": k, "method_parameters": {"ef_search": DEPTH}}
        return [{"match": {"text": query[0]}}, {"knn": {"embedding": nearest}}]

    def native(query: Query) -> object:
        hybrid = {"queries": legs(query, DEPTH), "pagination_depth": DEPTH}
        pipeline = {"phase_results_processors": [{"normalization-processor": {}}]}
        return post(PAGE | {"query": {"hybrid": hybrid}, "search_pipeline": pipeline})

    def in_turn(query: Query) -> object:
        responses = [msgspec.json.decode(post(PAGE | {"query": leg, "size": DEPTH})) for leg in legs(query, DEPTH)]
        return fuse([[hit["_id"] for hit in response["hits"]["hits"]] for response in responses])[:10]

    return {
        LEGS[0]: lambda query: post(PAGE | {"query": legs(query, 10)[0]}),
        LEGS[1]: lambda query: post(PAGE | {"query": legs(query, 10)[1]}),
        NATIVE: native,
        IN_TURN: in_turn,
    }


def make_shop(cluster: Cluster, index: str, data: Path, shards: int, with_vectors: bool = True) -> None:
    """Indexes a collection's documents, each with a made-up brand, price and sales."""
    vectors, rng = np.load(next(data.glob("corpus*.npy"))).astype(np.float32), random.Random(0)
    method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
    fields = {"text": {"type": "text", "analyzer": "english"}, "brand": {"type": "keyword"}}
    fields |= (
        {"embedding": {"type": "knn_vector", "dimension": vectors.shape[1], "method": method}} if with_vectors else {}
    )
    settings = {"number_of_shards": shards, "number_of_replicas": 0, "index.knn": with_vectors, "refresh_interval": -1}
    cluster.call("PUT", f"/{index}", {"settings": settings, "mappings": {"properties": fields}})

    def lines() -> Iterator[Json]:
        records = read_records(next(data.glob("corpus.jsonl*")), ("title", "text"))
        for record, vector in zip(records, vectors, strict=True):
            made_up = {"brand": f"b{rng.randrange(8)}", "price": rng.randrange(1000), "sales": rng.randrange(500)}
            yield {"index": {"_id": record.values["_id"]}}
            texts = {"title": record.values.get("title"), "text": record.values["text"] or record.values["title"]}
            yield texts | made_up | ({"embedding": shortest_decimals(vector)} if with_vectors else {})

    waiting = lines()
    while batch := list(itertools.islice(waiting, 1000)):
        assert not cluster.call("POST", f"/{index}/_bulk", batch)["errors"]
    cluster.call("POST", f"/{index}/_refresh")
    while cluster.call("GET", f"/{index}/_stats/merge")["_all"]["total"]["merges"]["current"]:
        time.sleep(1)
    cluster.call("POST", f"/{index}/_refresh")


def measure(urls: dict[str, str], index: str, data: Path, rounds: int) -> list[dict[str, float]]:
    """Returns, for each run, each contender's median milliseconds."""
    queries = itertools.cycle([(q.text, np.asarray(q.vector, float).round(6).tolist()) for q in beir_queries(data)])
    with ExitStack() as stack:

        def poster(url: str) -> Post:
            connection = stack.enter_context(closing(http.client.HTTPConnection(url.removeprefix("http://"))))

            def post(body: Json) -> bytes:
                sent = msgspec.json.encode(body)
                connection.request("POST", f"/{index}/_search", sent, {"content-type": "application/json"})
                answer = (response := connection.getresponse()).read()
                assert response.status == 200, answer
                return answer

            return post

        def through(post: Post, view: str) -> Callable[[Query], object]:
            return lambda query: post(body_of(view, *query))

        posts = {name: poster(url) for name, url in urls.items()}
        contenders = without_esfusion(posts["cluster"]) | {view: through(posts["proxy"], view) for view in VIEWS}
        if "baseline" in posts:
            contenders |= {f"{view}, in the baseline": through(posts["baseline"], view) for view in (AUTO, "`rrf`")}
        rng, runs = random.Random(0), []
        for _ in range(1 + RUNS):
            times = {name: list[float]() for name in contenders}
            for name in (name for _ in range(rounds) for name in rng.sample(list(times), len(times))):
                query, started = next(queries), time.perf_counter()
                contenders[name](query)
                times[name].append(time.perf_counter() - started)
            runs.append({name: median(seconds) * 1000 for name, seconds in times.items()})
    return runs[1:]  # the first warms the JVM


def report(cases: dict[str, list[dict[str, float]]]) -> None:
    def row(label: str, figure: Callable[[dict[str, float]], float], digits: int = 2) -> list[str]:
        return [label, *(f"{median(map(figure, runs)):.{digits}f}" for runs in cases.values())]

    names = list(next(iter(cases.values()))[0])
    print_table(["Median ms", *cases], [row(name, lambda ms, name=name: ms[name], 1) for name in names])
    ratios = [
        row("native `hybrid` / `auto`", lambda ms: ms[NATIVE] / ms[AUTO]),
        row("two searches in turn / `auto`", lambda ms: ms[IN_TURN] / ms[AUTO]),
        row("`auto` / the slower leg", lambda ms: ms[AUTO] / max(ms[leg] for leg in LEGS)),
    ]
    unit = next((name for name in names if name.endswith("baseline")), AUTO)
    ratios += [row(f"{view} / {unit}", lambda ms, view=view: ms[view] / ms[unit]) for view in VIEWS if view != unit]
    print_table(["Ratio", *cases], ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a BEIR folder with vectors, such as SciFact")
    parser.add_argument("--url", help="an OpenSearch on this machine; default: start one")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of another version, to time beside it")
    parser.add_argument("--rounds", type=int, default=150, help="searches for each contender in each run")
    parser.add_argument("--large", action="store_true", help=f"also {LARGE.documents:,} generated documents")
    parser.add_argument("--keep", action="store_true", help="keep the indices, and use those that are there")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        urls = {"cluster": cluster.url, "proxy": stack.enter_context(running_proxy("--upstream", cluster.url)).url}
        if args.baseline:
            there = in_checkout(args.baseline)
            urls["baseline"] = stack.enter_context(running_proxy("--upstream", cluster.url, **there)).url
        cases = {"1 shard": (args.data, 1), "3 shards": (args.data, 3)}
        if args.large:
            folder = LARGE.write(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            cases[f"{LARGE.documents:,} documents, 3 shards"] = folder, 3
        results = {}
        for name, (data, shards) in cases.items():
            index = f"benchmark-shop-{data.name.lower()}-{shards}"
            if not args.keep:
                stack.callback(cluster.call, "DELETE", f"/{index}")
            if not (args.keep and describe(cluster, index)):
                make_shop(cluster, index, data, shards)
            results[name] = measure(urls, index, data, args.rounds)
    report(results)


if __name__ == "__main__":
    main()
