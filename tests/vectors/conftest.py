"""An index without vectors, a rule for it, and an embedding service that a test can watch and break."""

import uuid

import pytest
import yaml

from benchmarks.embedding_service import running_service, vector_of
from esfusion.cli import main
from esfusion.corpus import backfill
from tests.entries import http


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
        self.rule = {"index": "kept-*", "text_fields": ["text"], "vector_field": "vec", "embedder": "one"}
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
        knn = {"index.knn": True} if self.engine.is_opensearch else {}
        settings = {"number_of_replicas": 0, **knn, **(settings or {})}
        mappings = {"properties": {"text": {"type": "text"}}} | (mappings or {})
        self.call("PUT", f"/{name or self.name}", {"settings": settings, "mappings": mappings, **more})
        sources = {id_: {"text": doc} if isinstance(doc, str) else doc for id_, doc in dict(docs).items()}
        if sources:
            lines = [line for id_, source in sources.items() for line in ({"index": {"_id": id_}}, source)]
            assert not self.call("POST", f"/{name or self.name}/_bulk", lines)["errors"]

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

    def states(self, field="vec", model="one", text=lambda source: source["text"]):
        """Says of each document whether its vector is "fresh", "stale" or "missing"."""

        def state(source):
            if source.get(field) is None:
                return "missing"
            return "fresh" if source[field] == pytest.approx(vector_of(text(source), model), abs=1e-6) else "stale"

        return {id_: state(source) for id_, source in self.sources().items()}

    def is_all_fresh(self, **options):
        return set(self.states(**options).values()) == {"fresh"}


@pytest.fixture
def shop(engine, model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(backfill, "PAUSES", (0.01, 0.01))
    shop = Shop(engine, model, tmp_path, capsys)
    yield shop
    names = shop.call("GET", f"/{shop.name}*", expand_wildcards="all")
    if names := [name for name in names if name.startswith(shop.name)]:
        shop.call("DELETE", "/" + ",".join(names))
