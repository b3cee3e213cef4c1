"""An index without vectors, a rule for it, and an embedding service that a test can watch and break."""

import subprocess
import sys
import uuid
from contextlib import contextmanager

import numpy as np
import pytest
import yaml

from benchmarks.embedding_service import running_service, vector_of
from esfusion.cli import main
from esfusion.config.settings import VECTOR_INDICES, read_config
from esfusion.corpus import backfill
from esfusion.vectors.entries import EVERYTHING
from esfusion.vectors.index import Entry, entries_search
from esfusion.vectors.recipe import vector_index_of
from tests.entries import Failed, http


@pytest.fixture(scope="session")
def _service():
    with running_service() as service:
        yield service


@pytest.fixture
def model(_service):
    _service.reset()
    yield _service
    _service.reset()


class Shop:
    """A name under which a test makes its indices, and what it does with them."""

    def __init__(self, engine, model, folder, capsys):
        self.engine, self.model, self._folder, self._capsys = engine, model, folder, capsys
        self.name = f"kept-{uuid.uuid4().hex[:8]}"
        self.rule = {"index": f"{self.name}*", "text_fields": ["text"], "vector_field": "vec", "embedder": "one"}
        self.embedders = {name: {"url": model.url, "model": name} for name in ("one", "two")}
        self.more = {}  # for the config

    @property
    def config(self):
        return {"embedders": self.embedders, "rules": [self.rule], **self.more}

    @property
    def config_file(self):
        (file := self._folder / "config.yaml").write_text(yaml.safe_dump(self.config | {"upstream": self.engine.url}))
        return str(file)

    def call(self, method, path="", body=None, **params):
        """Calls the cluster itself. A path that does not start with a slash is inside the index."""
        path = path if path.startswith("/") else f"/{self.name}/{path}".rstrip("/")
        return http(self.engine.url, method, path, body, params)

    def create(self, docs=(), settings=None, mappings=None, name=None, **more):
        """`docs` has each id's text, or its whole source."""
        settings = {"number_of_replicas": 0, **(settings or {})}
        mappings = {"properties": {"text": {"type": "text"}}} | (mappings or {})
        self.call("PUT", f"/{name or self.name}", {"settings": settings, "mappings": mappings, **more})
        sources = {id_: {"text": doc} if isinstance(doc, str) else doc for id_, doc in dict(docs).items()}
        if sources:
            lines = [line for id_, source in sources.items() for line in ({"index": {"_id": id_}}, source)]
            assert not self.call("POST", f"/{name or self.name}/_bulk", lines, refresh="true")["errors"]

    def command(self, name, *arguments):
        """Returns the exit status, and all that the command printed."""
        status = main([name, "--config", self.config_file, "--index", self.name, *map(str, arguments)])
        printed = self._capsys.readouterr()
        return status, printed.out + printed.err

    def embed(self, *arguments):
        status, printed = self.command("embed", *arguments)
        assert status == 0, printed
        return printed

    def sources(self):
        self.call("POST", "_refresh")
        return {hit["_id"]: hit["_source"] for hit in self.call("POST", "_search", {"size": 5000})["hits"]["hits"]}

    def vector_index(self, field=None):
        return vector_index_of(read_config(self.config).rules[0].text.with_vectors(field)).name

    def entries(self, field=None):
        """Returns what the vector index holds, which is nothing if there is none."""
        try:
            self.call("POST", f"/{self.vector_index(field)}/_refresh")
            search = entries_search({"exists": {"field": "key"}}, 10_000, EVERYTHING)
            return Entry.all_in(self.call("POST", f"/{self.vector_index(field)}/_search", search)["hits"]["hits"])
        except Failed:
            return []

    def states(self, field=None, model="one", text=lambda source: source["text"]):
        """Says of each document whether its live vectors are "fresh", "stale" or "missing"."""
        live = [entry for entry in self.entries(field) if not entry.gone_at]

        def state(id_, source):
            if not (vectors := [entry.vector() for entry in live if entry.id == id_]):
                return "missing"
            due = np.array(vector_of(text(source) or "", model))
            return (
                "fresh" if any(np.allclose(each, due / np.linalg.norm(due), atol=5e-4) for each in vectors) else "stale"
            )

        return {id_: state(id_, source) for id_, source in self.sources().items()}

    def footprint(self):
        """Returns all of the application's indices that a write to them would change."""
        shards = self.call(
            "GET", f"/{self.name}*/_stats/docs", level="shards", filter_path="indices.*.shards.*.seq_no.max_seq_no"
        )
        return self.call("GET", f"/{self.name}*"), shards

    @contextmanager
    def following(self, *arguments):
        """Runs `esfusion embed --follow` in a process of its own."""
        command = [sys.executable, "-m", "esfusion", "embed", "--config", self.config_file, "--follow", *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.terminate()

    def is_all_fresh(self, **options):
        return set(self.states(**options).values()) == {"fresh"}


@pytest.fixture
def shop(engine, model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(backfill, "PAUSES", (0.01, 0.01))
    shop = Shop(engine, model, tmp_path, capsys)
    yield shop
    names = shop.call("GET", f"/{shop.name}*,{VECTOR_INDICES}{shop.name}*", expand_wildcards="all")
    if names := [name for name in names if name.removeprefix(VECTOR_INDICES).startswith(shop.name)]:
        shop.call("DELETE", "/" + ",".join(names))


@pytest.fixture
def open_entry(shop, connect):
    """open_entry(way, **config) gives a new entry under the shop's config, whose `find` searches the shop."""

    def open_entry(way="sync", url=None, **more):
        entry = connect(way, url or shop.engine.url, shop.engine.is_opensearch, shop.config | more, keep=way == "proxy")
        entry.find = lambda body, **params: entry.search(shop.name, body, params)
        return entry

    return open_entry
