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
from esfusion.corpus.backfill import Backfill, Options, Tally
from esfusion.corpus.fields import IndexFields, read_fields
from esfusion.corpus.legs import Rankings, rank_three_ways
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index, describe
from esfusion.errors import EsfusionError
from esfusion.local.demo_corpus import docstrings, judgments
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

BY_MEANING = "folders"  # The docstrings say "directory".
NONSENSE = "xqzvk wplrtj"

# Queries and the docstring that answers each, model-labelled. They were picked to show how each leg fails.
EXAMPLES = {
    "change file ownership": "shutil.chown",  # other words than the docstring's, which the lexical leg cannot match
    "Ratcliff Obershelp": "difflib.SequenceMatcher",  # names, which mean little to the embedder
}
_SOURCE = Source(["The grades are model-labelled, and were written before any ranking was seen."])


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

    def embed(self, say: Callable[[str], None], progress: Callable[[int, int], None]) -> Tally:
        backfill = Backfill(self.cluster, Options(), say, progress)
        backfill.run()
        return backfill.tally

    def build_index(self) -> None:
        """Drops the index and fills a new one with text alone, as an application does that knows nothing of vectors."""
        application = Cluster(config=replace(self.cluster.config, rules=()))
        delete_index(application, INDEX)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "docstrings.jsonl")
            file.write_bytes(b"\n".join(map(dumps, self.documents)))
            load(application, INDEX, file, meta={"demo": True})

    def search(self, body: Json) -> Json:
        """Returns the `hits` object of the answer that the proxy would give."""
        hits: Json = self.cluster.search(INDEX, body)["hits"]
        return hits

    @cached_property
    def fields(self) -> IndexFields:
        return read_fields(self.cluster, INDEX, vector=DEFAULT_VECTOR_FIELD)

    def each_leg(self, query: str) -> Rankings:
        vector = self.embedder.embed([query])[0].tolist()
        return rank_three_ways(self.cluster, INDEX, self.fields, query, vector, size=3, profile=PROFILE)

    def comparison(self) -> Comparison:
        """Ours against the engine's fusion, as `compat` copies it: the engine cannot reach a vector index."""
        grades = judgments()
        queries = [
            Query(text, text, vector) for text, vector in zip(grades, self.embedder.embed([*grades]), strict=True)
        ]
        arms = Arms(self.cluster, INDEX, Searches(self.fields), {"compat": "compat", PROFILE: PROFILE}, queries)
        return compare(arms, Dataset(queries, grades, source=_SOURCE))

    def proxy_config(self, port: int) -> Config:
        """Returns the config of a proxy for the index. It lends its callers none of the user's credentials."""
        reached = self.cluster.config
        return replace(read_config(settings()), upstream=reached.upstream, upstream_tls=reached.upstream_tls, port=port)


@contextmanager
def open_demo(cluster: Cluster | None) -> Iterator[Demo]:
    """Loads the docstrings, without vectors, into a cluster or into a local engine that ends with the block."""
    if cluster:  # a wrong URL shows before the downloads
        _refuse_anothers_index(cluster)
    documents, embedder, ours = docstrings(), Embedder(MODEL), read_config(settings())
    with ExitStack() as stack:
        cluster = cluster or Cluster(stack.enter_context(run_engine("opensearch", port=free_port(9200))))
        demo = Demo(
            documents, Cluster(config=replace(cluster.config, embedders=ours.embedders, rules=ours.rules)), embedder
        )
        demo.build_index()
        yield demo


def free_port(preferred: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


def _refuse_anothers_index(cluster: Cluster) -> None:
    existing = describe(cluster, INDEX)
    if existing and not existing["mappings"].get("_meta", {}).get("esfusion", {}).get("demo"):
        problem = f"this cluster has an index named {INDEX} that the demo did not make, so it is left alone"
        raise EsfusionError(f"{problem}. Run the demo without --url, or on another cluster")
