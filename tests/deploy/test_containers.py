"""Each container's own command line, config and probes, run as a process before a real engine."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
import urllib3

from esfusion.config.file import load_config
from tests.deploy.files import DEPLOY, compose, instructions, manifest, proxy_pod
from tests.deploy.tools import Refused, free_port, run
from tests.engines import LiveEngine
from tests.entries import http
from tests.indices import FIVE


@dataclass
class Container:
    name: str
    command: list
    mount: str  # where its config folder is
    files: dict
    grace: int
    probes: dict  # by kind: a command or a URL

    def write(self, folder, upstream):
        for file, text in self.files.items():
            (folder / file).write_text(text.replace("http://elasticsearch:9200", upstream))


@pytest.fixture(scope="module", params=["compose", "service", "sidecar"])
def container(request):
    name, entrypoint = request.param, json.loads(instructions("ENTRYPOINT")[0])
    if name == "compose":
        service = compose(DEPLOY / "compose/elasticsearch.yaml")["services"]["esfusion"]
        (volume,) = service["volumes"]
        files = {path.name: path.read_text() for path in Path(volume["source"]).iterdir()}
        probes = {"liveness": json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])}
        grace = int(service["stop_grace_period"].removesuffix("s"))
        return Container(name, entrypoint + service["command"], volume["target"], files, grace, probes)
    (pod, spec), config = proxy_pod(name), manifest(name)["ConfigMap"]
    volume = next(each for each in pod["volumes"] if each.get("configMap") == {"name": config["metadata"]["name"]})
    mount = next(each["mountPath"] for each in spec["volumeMounts"] if each["name"] == volume["name"])
    ports = {each["name"]: each["containerPort"] for each in spec.get("ports", [])}
    probes = {
        key.removesuffix("Probe"): probe["exec"]["command"]
        if "exec" in probe
        else f"http://127.0.0.1:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
        for key, probe in spec.items()
        if key.endswith("Probe")
    }
    grace = pod["terminationGracePeriodSeconds"]
    return Container(name, entrypoint + spec["args"], mount, config["data"], grace, probes)


class Running:
    """A container's words, with this machine's paths and a free loopback port in place of the image's."""

    def __init__(self, container, folder):
        self.container, self.port = container, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        source, target = instructions("COPY")[-1].split()
        self.swaps = {
            "^(esfusion|python)$": rf"{Path(sys.executable).parent}/\1",
            r"^0\.0\.0\.0$": "127.0.0.1",
            r"\b9201\b": str(self.port),
            f"^{container.mount}": str(folder),
            f"^{target}$": str(DEPLOY.parent / source),
        }

    def here(self, word):
        for pattern, instead in self.swaps.items():
            word = re.sub(pattern, instead, word)
        return word

    def passes(self, probe):
        try:
            if isinstance(probe, str):
                return urllib3.request("GET", self.here(probe), retries=False, timeout=30).status == 200
            run(*map(self.here, probe))
        except (Refused, urllib3.exceptions.HTTPError):
            return False
        return True

    def failing(self):
        return {kind for kind, probe in self.container.probes.items() if not self.passes(probe)}


@contextmanager
def started(container, folder, upstream):
    container.write(folder, upstream)
    running = Running(container, folder)
    command = [running.here(word) for word in container.command]
    with subprocess.Popen(command, env=os.environ | {"ESFUSION_UPSTREAM": upstream}) as running.process:
        try:
            deadline = time.monotonic() + 60
            while not running.passes(f"{running.url}/_esfusion/health"):
                assert running.process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield running
        finally:
            running.process.kill()
            running.process.wait()


def test_its_config_loads_and_its_grace_period_outlasts_the_drain(container, tmp_path, monkeypatch):
    monkeypatch.setenv("ESFUSION_UPSTREAM", "http://127.0.0.1:9200")
    container.write(tmp_path, "http://127.0.0.1:9200")
    timeouts = load_config(tmp_path / "config.yaml").timeouts
    assert container.grace > timeouts.notice + timeouts.drain


def test_only_the_sidecar_listens_on_loopback_alone(container):
    hosts = [after for word, after in pairwise(container.command) if word == "--host"]
    assert hosts[-1] == ("127.0.0.1" if container.name == "sidecar" else "0.0.0.0")


def test_it_fuses_a_search_and_passes_its_probes_until_it_ends(container, tmp_path, engines, make_index):
    engine = LiveEngine("elasticsearch", engines("elasticsearch"), is_opensearch=False)
    index = make_index(engine, FIVE, shared="five")
    lexical = {"standard": {"query": {"match": {"text": "fox"}}}}
    nearest = {"knn": {"field": "vec", "query_vector": [0, 0], "k": 4, "num_candidates": 10}}
    body = {"retriever": {"rrf": {"retrievers": [lexical, nearest]}}, "size": 3}
    with started(container, tmp_path, engine.url) as running:
        assert running.failing() == set()
        hits = http(running.url, "POST", f"/{index}/_search", body)["hits"]["hits"]
        assert [hit["_id"] for hit in hits] == ["3", "2", "1"]
    assert running.failing() == container.probes.keys() >= {"liveness"}


def test_a_cluster_outage_fails_only_the_services_readiness(container, tmp_path):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))  # held, and not listening
        with started(container, tmp_path, f"http://127.0.0.1:{down.getsockname()[1]}") as running:
            assert running.failing() == ({"readiness"} if container.name == "service" else set())
