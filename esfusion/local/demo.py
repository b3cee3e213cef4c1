"""The demo: an engine, an index of real text, and queries that one leg alone gets wrong."""

import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from esfusion.clients.cluster import Cluster
from esfusion.config.settings import Config, read_config
from esfusion.corpus.fields import IndexFields, read_fields
from esfusion.corpus.legs import Hit, Rankings, rank_three_ways
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index, describe
from esfusion.errors import EsfusionError
from esfusion.local.demo_corpus import MODEL, docstrings, embedded_folder
from esfusion.local.demo_judgments import JUDGMENTS
from esfusion.local.engine import run_engine
from esfusion.models.embedder import Embedder
from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.compare.comparison import compare
from esfusion.relevance.compare.verdict import Comparison
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Searches
from esfusion.relevance.native import NoNativeFusion

INDEX = "esfusion-demo"
PROFILE = "auto"
PAGE = 10

# Queries and the docstring that answers each, model-labelled. They were picked to show how each leg fails.
EXAMPLES = {
    # Other words than the docstring's, which the lexical leg cannot match.
    "change file ownership": "shutil.chown",
    "randomly reorder a list": "random.Random.shuffle",
    "nested folder creation": "os.makedirs",
    # Numbers, names and rare terms, which mean little to the embedder.
    "RFC 3171": "ipaddress.IPv4Address.is_multicast",
    "Ratcliff Obershelp": "difflib.SequenceMatcher",
    "reciprocals": "statistics.harmonic_mean",
}


@dataclass(frozen=True)
class Example:
    query: str
    wanted: str
    rankings: Rankings

    def ranks(self) -> list[int | None]:
        """Where the lexical, vector and fused lists put the wanted document, if on the page at all."""

        def rank(hits: list[Hit]) -> int | None:
            return next((rank for rank, hit in enumerate(hits, start=1) if hit.id == self.wanted), None)

        return [rank(self.rankings.lexical), rank(self.rankings.vector), rank(self.rankings.fused)]


@dataclass(frozen=True)
class Demo:
    url: str
    documents: int
    cluster: Cluster
    fields: IndexFields
    embedder: Embedder

    def examples(self) -> Iterator[Example]:
        vectors = self.embedder.embed(list(EXAMPLES)).tolist()
        for (query, wanted), vector in zip(EXAMPLES.items(), vectors, strict=True):
            rankings = rank_three_ways(self.cluster, INDEX, self.fields, query, vector, size=PAGE, profile=PROFILE)
            yield Example(query, wanted, rankings)

    def comparison(self) -> Comparison:
        """The cluster's own fusion against ours, or `compat` in its place if the cluster has none."""
        vectors = self.embedder.embed(list(JUDGMENTS))
        queries = [Query(text, text, vector) for text, vector in zip(JUDGMENTS, vectors, strict=True)]
        try:
            arms = Arms(self.cluster, INDEX, Searches(self.fields), ["native", PROFILE], queries)
        except NoNativeFusion:
            arms = Arms(self.cluster, INDEX, Searches(self.fields), ["compat", PROFILE], queries)
        return compare(arms, Dataset(queries, JUDGMENTS))

    def config(self, port: int) -> Config:
        """A proxy that makes the index's text searches hybrid."""
        fields = {"text_fields": list(self.fields.text), "vector_field": self.fields.vector}
        rule = {"index": INDEX, **fields, "embedder": "minilm"}
        config = read_config({"embedders": {"minilm": {"model": MODEL}}, "rules": [rule]})
        reached = self.cluster.config
        return replace(config, upstream=reached.upstream, upstream_tls=reached.upstream_tls, port=port)

    def request(self) -> dict[str, Any]:
        """A search of text alone, whose answer the lexical leg misses."""
        return {"query": self.fields.match(next(iter(EXAMPLES))), "size": 3, "_source": ["text"]}


@contextmanager
def open_demo(cluster: Cluster | None, progress: Callable[[int, int], None]) -> Iterator[Demo]:
    """Loads the demo's index into a cluster, or into a local engine that ends with the block."""
    if cluster:
        _index_is_ours(cluster)  # a wrong URL or a taken name shows before the slow part
    documents = docstrings()
    embedder = Embedder(MODEL)
    with ExitStack() as stack:
        with _embedding(documents, embedder, progress) as finish:
            cluster = cluster or Cluster(stack.enter_context(run_engine("opensearch", port=free_port(9200))))
            folder = finish()
        if _index_is_ours(cluster):
            delete_index(cluster, INDEX)
        load(cluster, INDEX, folder, embedder=embedder, meta={"demo": True})
        yield Demo(cluster.url, len(documents), cluster, read_fields(cluster, INDEX), embedder)


def free_port(preferred: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


@contextmanager
def _embedding(
    documents: list[dict[str, str]], embedder: Embedder, progress: Callable[[int, int], None]
) -> Iterator[Callable[[], Path]]:
    """Embeds while the block starts the engine, and yields a function that waits for the result."""
    waiting, left = threading.Event(), threading.Event()

    def step(done: int, total: int) -> None:
        if left.is_set():
            raise CancelledError
        if waiting.is_set():  # until then the terminal shows the engine's downloads
            progress(done, total)

    def finish() -> Path:
        waiting.set()
        return future.result()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(embedded_folder, documents, embedder, step)
        try:
            yield finish
        finally:
            left.set()


def _index_is_ours(cluster: Cluster) -> bool:
    """Whether an earlier demo left its index. Anyone else's index of that name is an error."""
    existing = describe(cluster, INDEX)
    if existing and not existing["mappings"].get("_meta", {}).get("esfusion", {}).get("demo"):
        raise EsfusionError(
            f"this cluster has an index named {INDEX} that the demo did not make, so it is left alone. "
            "Run the demo without --url, or on another cluster"
        )
    return existing is not None
