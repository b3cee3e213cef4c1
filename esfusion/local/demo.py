"""The demo: an engine, an index of real text that gains its vectors, and searches that show what they add."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from esfusion.clients.cluster import Cluster
from esfusion.config.settings import DEFAULT_VECTOR_FIELD, Config, read_config
from esfusion.corpus.backfill import Backfill, Options
from esfusion.corpus.fields import IndexFields, read_fields
from esfusion.corpus.legs import Rankings, rank_three_ways
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index, describe
from esfusion.errors import EsfusionError
from esfusion.local.demo_corpus import cached_vectors, docstrings
from esfusion.local.demo_judgments import JUDGMENTS
from esfusion.local.engine import run_engine
from esfusion.models.embedder import Embedder
from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.compare.comparison import compare
from esfusion.relevance.compare.summary import Comparison
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Searches
from esfusion.relevance.inputs.source import Source
from esfusion.wire import Json, dumps

INDEX = "esfusion-demo"
MODEL = "Xenova/all-MiniLM-L6-v2"
PROFILE = "auto"
PAGE = 10

BY_MEANING = "folders"  # The docstrings say "directory".
NONSENSE = "xqzvk wplrtj"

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
_SOURCE = Source(["The grades are model-labelled, and were written before any ranking was seen."])


@dataclass(frozen=True)
class Example:
    query: str
    wanted: str
    rankings: Rankings

    def ranks(self) -> list[int | None]:
        """Where the lexical, vector and fused lists put the wanted document, if on the page at all."""
        lists = self.rankings.lexical, self.rankings.vector, self.rankings.fused
        return [next((rank for rank, hit in enumerate(hits, 1) if hit.id == self.wanted), None) for hits in lists]


def settings() -> Json:
    """Returns the config file that gives the index hybrid search."""
    rule = {"index": INDEX, "text_fields": ["text"], "embedder": "minilm"}
    return {"embedders": {"minilm": {"model": MODEL}}, "rules": [rule]}


def text_search(text: str, **more: Any) -> Json:
    """Returns a search as an application sends it that knows nothing of vectors."""
    return {"query": {"match": {"text": text}}, **more}


@dataclass(frozen=True)
class Demo:
    """The demo's index. Until `embed` has run, only `search_by_words` works."""

    documents: list[dict[str, str]]
    cluster: Cluster  # under the demo's rule
    embedder: Embedder

    def search_by_words(self, body: Json) -> Json:
        return self.search(body | {"fusion": "lexical"})

    def embed(self, say: Callable[[str], None], progress: Callable[[int, int], None]) -> int:
        """Runs `esfusion embed`, with the model's answers from the cache, and returns how many got a vector."""
        texts = [f"{document['title']} {document['text']}" for document in self.documents]
        known = dict(zip(texts, cached_vectors(texts, self.embedder, progress), strict=True))

        def look_up(batch: list[str]) -> list[Any]:
            return [known[text] if text in known else self.embedder.embed([text])[0] for text in batch]

        (rule,) = self.cluster.config.rules
        assert rule.text
        # It keeps the model's name, so the fingerprints are those that the model itself would give.
        rule = replace(rule, text=replace(rule.text, embedder=replace(rule.text.embedder, function=look_up)))
        cluster = Cluster(config=replace(self.cluster.config, rules=(rule,)))
        backfill = Backfill(cluster, Options(), say, lambda done, total: None)
        backfill.run()
        return backfill.tally.examined

    def search(self, body: Json) -> Json:
        """Returns the `hits` object of the answer that the proxy would give."""
        hits: Json = self.cluster.search(INDEX, body)["hits"]
        return hits

    @cached_property
    def fields(self) -> IndexFields:
        return read_fields(self.cluster, INDEX, vector=DEFAULT_VECTOR_FIELD)

    def examples(self) -> Iterator[Example]:
        vectors = self.embedder.embed(list(EXAMPLES)).tolist()
        for (query, wanted), vector in zip(EXAMPLES.items(), vectors, strict=True):
            rankings = rank_three_ways(self.cluster, INDEX, self.fields, query, vector, size=PAGE, profile=PROFILE)
            yield Example(query, wanted, rankings)

    def comparison(self) -> Comparison:
        """Ours against the engine's fusion, as `compat` copies it: the engine cannot reach a vector index."""
        vectors = self.embedder.embed(list(JUDGMENTS))
        queries = [Query(text, text, vector) for text, vector in zip(JUDGMENTS, vectors, strict=True)]
        arms = Arms(self.cluster, INDEX, Searches(self.fields), {"compat": "compat", PROFILE: PROFILE}, queries)
        return compare(arms, Dataset(queries, JUDGMENTS, source=_SOURCE))

    def proxy_config(self, port: int) -> Config:
        """Returns the config of a proxy for the index. It lends its callers none of the user's credentials."""
        reached = self.cluster.config
        return replace(read_config(settings()), upstream=reached.upstream, upstream_tls=reached.upstream_tls, port=port)


@contextmanager
def open_demo(cluster: Cluster | None) -> Iterator[Demo]:
    """Loads the docstrings, without vectors, into a cluster or into a local engine that ends with the block."""
    is_left_over = cluster is not None and _index_is_ours(cluster)  # a wrong URL shows before the downloads
    documents, embedder = docstrings(), Embedder(MODEL)
    with ExitStack() as stack:
        cluster = cluster or Cluster(stack.enter_context(run_engine("opensearch", port=free_port(9200))))
        if is_left_over:
            delete_index(cluster, INDEX)
        _load_text(cluster, documents)
        ours = read_config(settings())
        config = replace(cluster.config, embedders=ours.embedders, rules=ours.rules)
        yield Demo(documents, Cluster(config=config), embedder)


def _load_text(cluster: Cluster, documents: list[dict[str, str]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "docstrings.jsonl")
        file.write_bytes(b"\n".join(map(dumps, documents)))
        load(cluster, INDEX, file, meta={"demo": True})


def free_port(preferred: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


def _index_is_ours(cluster: Cluster) -> bool:
    """Whether an earlier demo left its index. Anyone else's index of that name is an error."""
    existing = describe(cluster, INDEX)
    if existing and not existing["mappings"].get("_meta", {}).get("esfusion", {}).get("demo"):
        problem = f"this cluster has an index named {INDEX} that the demo did not make, so it is left alone"
        raise EsfusionError(f"{problem}. Run the demo without --url, or on another cluster")
    return existing is not None
