"""Real frameworks, unchanged, on live engines. They are listed in requirements.txt."""

import asyncio
import os
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import elasticsearch
import opensearchpy
import pytest
import yaml

import esfusion
from esfusion.local.engine import ENGINES
from tests.entries import http
from tests.tap import tapping

# Before the frameworks are imported, which is when Haystack starts its telemetry.
os.environ.update(HAYSTACK_TELEMETRY_ENABLED="false", LANGSMITH_TRACING_V2="false")


def answer_info(seen):
    """The local Elasticsearch has no `GET /`, and a framework that builds its own client asks for it first."""
    if (seen.method, seen.path) == ("GET", "/"):
        return 200, {"version": {"number": ENGINES["elasticsearch"].version}}
    return None


@pytest.fixture(scope="session")
def _relays(engines):
    taps = {}
    with ExitStack() as stack:

        def relay(name):
            if name not in taps:
                taps[name] = stack.enter_context(tapping(engines(name)))
            return taps[name]

        yield relay


@pytest.fixture
def engine_name():
    """Tests of an OpenSearch integration give this another value."""
    return "elasticsearch"


@pytest.fixture
def cluster(_relays, engine_name):
    """The engine without esfusion, behind a tap."""
    tap = _relays(engine_name)
    tap.reset()
    tap.before = answer_info if engine_name == "elasticsearch" else None
    return tap


@pytest.fixture
def index(cluster):
    """A name for the framework to create its index under."""
    name = f"test-framework-{uuid.uuid4().hex[:8]}"
    yield name
    http(cluster.upstream, "DELETE", f"/{name}", params={"ignore_unavailable": "true"})


@pytest.fixture
def config():
    """What the config file holds. There is none by default."""
    return {}


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@dataclass
class Route:
    """How an application adopts esfusion: it changes either its client or its URL."""

    url: str
    is_proxy: bool
    config_file: Path | None = None

    def client(self, name):
        """The drop-in class of this name, or the official one for the proxy."""
        if self.is_proxy:
            return getattr(opensearchpy if name.endswith("OpenSearch") else elasticsearch, name)(self.url)
        return getattr(esfusion, name)(self.url, fusion_config=self.config_file)

    def wrap(self, client):
        """For an official client of `url`."""
        return client if self.is_proxy else esfusion.wrap(client, fusion_config=self.config_file)


@pytest.fixture(params=["wrapper", "proxy"])
def route(request, connect, cluster, engine_name, config, tmp_path):
    if request.param == "proxy":
        return Route(connect("proxy", cluster.url, ENGINES[engine_name].is_opensearch, config).url, True)
    if not config:
        return Route(cluster.url, False)
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return Route(cluster.url, False, path)


@pytest.fixture
def stored_pipeline(cluster):
    """A name for a search pipeline, which is removed afterwards. LangChain allows no hyphen in it."""
    name = f"test_framework_{uuid.uuid4().hex[:8]}"
    yield name
    with opensearchpy.OpenSearch(cluster.upstream) as client:
        client.search_pipeline.delete(id=name, ignore=404)


@pytest.fixture
def without_hybrid(cluster):
    plugins = http(cluster.upstream, "GET", "/_cat/plugins", params={"format": "json"})
    if any("neural-search" in plugin["component"] for plugin in plugins):
        pytest.skip("this cluster has the hybrid query, which the local OpenSearch 3 lacks")
