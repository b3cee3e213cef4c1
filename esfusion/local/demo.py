"""The demo: an engine, an index of real text that gains its vectors, and searches that show what they add."""

import ast
import json
import socket
import sysconfig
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
from esfusion.corpus.fields import IndexFields, Rankings, rank_three_ways, read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index, describe
from esfusion.errors import EsfusionError
from esfusion.local.engine import run_engine
from esfusion.models.embedder import Embedder
from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.compare.comparison import Comparison, compare
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import Source
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Searches
from esfusion.wire import Json, dumps

# Well-known modules, for about 2,000 docstrings: few enough to embed while the user watches.
MODULES = """
    argparse ast asyncio base64 bisect bz2 calendar cmd codecs collections colorsys concurrent configparser
    contextlib copy csv dataclasses difflib dis doctest email enum filecmp fileinput fnmatch fractions ftplib
    functools getpass gettext glob graphlib gzip hashlib heapq hmac html http imaplib inspect ipaddress json
    keyword linecache locale logging lzma mimetypes os pickle pkgutil platform poplib pprint queue random re
    sched secrets selectors shelve shlex shutil smtplib socket socketserver ssl stat statistics string
    subprocess tarfile tempfile textwrap threading timeit tokenize traceback tracemalloc unittest urllib uuid
    warnings weakref webbrowser zipfile
"""
SHORTEST, LONGEST = 40, 400  # characters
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


def docstrings() -> list[dict[str, str]]:
    """A document for each public function, class and method. The modules are parsed, never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    found: dict[str, str] = {}
    for module in MODULES.split():
        for file in sorted([*library.glob(f"{module}.py"), *library.glob(f"{module}/*.py")]):
            name = ".".join(file.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
            if "._" not in name:
                found.update(_documented(name, ast.parse(file.read_bytes())))
    if not found:
        raise EsfusionError(f"the demo indexes the standard library's source, and {library} has none")
    # The tokenizer would keep a dotted name as one word.
    return [{"_id": name, "title": name.replace(".", " "), "text": text} for name, text in found.items()]


def _documented(name: str, parent: ast.Module | ast.ClassDef) -> Iterator[tuple[str, str]]:
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name[0] != "_":
            text = " ".join((ast.get_docstring(node) or "").split())
            if len(text) >= SHORTEST:
                yield (f"{name}.{node.name}", text if len(text) <= LONGEST else text[:LONGEST].rpartition(" ")[0])
            if isinstance(node, ast.ClassDef):
                yield from _documented(f"{name}.{node.name}", node)


def judgments() -> dict[str, dict[str, float]]:
    """Returns queries with their model-labelled grades: 2 answers the query, and 1 comes close.

    They were written from the docstrings before any ranking of them was seen. Do not change one to suit a result.
    """
    return dict(json.loads(Path(__file__).with_name("demo_judgments.json").read_bytes()))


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
