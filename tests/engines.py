"""Real engines for tests: at a URL from the environment, else in Docker, else local ones.

`python -m tests.engines` downloads the local ones ahead of a run.
"""

import os
import shutil
import tempfile
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from xmlrpc.client import ServerProxy

import pytest
import urllib3

from esfusion.local.engine import ENGINES, run_engine
from esfusion.local.install import install

# An engine that lives for minutes spends more time in Java's optimizing compiler than that wins back. And it shares
# its cores with the tests, so the simplest collector is the cheapest.
_FRUGAL = ("-XX:TieredStopAtLevel=1", "-XX:-UseG1GC", "-XX:+UseSerialGC")
for _name, _recipe in ENGINES.items():
    ENGINES[_name] = replace(_recipe, jvm_options=(*_recipe.jvm_options, *_FRUGAL))


@dataclass(frozen=True)
class LiveEngine:
    name: str
    url: str
    is_opensearch: bool


@pytest.fixture(scope="session")
def engines(pytestconfig):
    """A function from an engine's name to its URL. Each engine starts on first use, and at most once."""

    def borrow(name):
        with ServerProxy(pytestconfig.workerinput["engines"]) as first_process:  # see parallel.py
            return nullcontext(first_process.url_of(name))

    with engine_pool(borrow if hasattr(pytestconfig, "workerinput") else start_engine) as url_of:
        yield url_of


@pytest.fixture(scope="session", params=list(ENGINES))
def engine(request, engines):
    """Each engine in turn."""
    return LiveEngine(request.param, engines(request.param), ENGINES[request.param].is_opensearch)


def unavailable(reason):
    """Skips the test. In CI it fails, because a skipped suite would pass for a green one."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def start_engine(name):
    recipe = ENGINES[name]
    return container(recipe.version, recipe.is_opensearch) if docker_answers() else _local(name)


@contextmanager
def _local(name):
    with folder_in_memory() as data, run_engine(name, data=data) as url:
        yield url


@contextmanager
def folder_in_memory():
    """For an engine's data, since each write and each new index waits for the disk. Yields None if there is no room."""
    memory = Path("/dev/shm")
    if not os.access(memory, os.W_OK) or shutil.disk_usage(memory).free < 2**32:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="esfusion-test-", dir=memory) as folder:
        Path(folder).chmod(0o755)  # as root, the engine runs as another user
        yield folder


@contextmanager
def engine_pool(start=start_engine):
    urls, failures = {}, {}

    def url_of(name):
        recipe = ENGINES[name]  # A wrong name is the test's bug, and must not become a skip.
        if name not in urls and name not in failures:
            try:
                urls[name] = _given(name) or stack.enter_context(start(name))
            except Exception as error:
                failures[name] = f"{recipe.title} is not available: {error}"
        if name in failures:
            unavailable(failures[name])
        return urls[name]

    with ExitStack() as stack:
        yield url_of


def url_variable(name):
    return f"ESFUSION_TEST_{name.upper().replace('-', '_')}_URL"


def _given(name):
    variable = url_variable(name)
    url = os.environ.get(variable, "").rstrip("/")
    if url:
        try:
            status = urllib3.request("GET", f"{url}/_cluster/health", retries=False, timeout=30).status
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{variable} does not answer: {error}") from error
        if status != 200:
            raise ConnectionError(f"{variable} answers with status {status}")
    return url


def docker_answers():
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def container(version, is_opensearch, env=None):
    """The official image, without security."""
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import HttpWaitStrategy

    heap = "-Xms1g -Xmx1g"
    env = (env or {}) | {"discovery.type": "single-node", "cluster.routing.allocation.disk.threshold_enabled": "false"}
    if is_opensearch:
        image = "opensearchproject/opensearch"
        env |= {"DISABLE_SECURITY_PLUGIN": "true", "DISABLE_INSTALL_DEMO_CONFIG": "true", "OPENSEARCH_JAVA_OPTS": heap}
    else:
        image = "elasticsearch"
        env |= {"xpack.security.enabled": "false", "ES_JAVA_OPTS": heap}
    engine = DockerContainer(f"{image}:{version}", env=env, ports=[9200])
    with engine.waiting_for(HttpWaitStrategy(9200, "/_cluster/health").with_startup_timeout(300)):
        yield f"http://{engine.get_container_host_ip()}:{engine.get_exposed_port(9200)}"


if __name__ == "__main__":
    for _recipe in ENGINES.values():
        install(_recipe)
