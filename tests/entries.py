"""The three ways in, behind one interface, so that a test runs through each of them."""

import asyncio
import json
import sys
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode

import elasticsearch
import opensearchpy
import pytest
import urllib3
import yaml

import esfusion
from benchmarks.proxy import running_proxy


class Failed(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status} {json.dumps(body)}")
        self.status, self.body = status, body


def http(url, method, path, body=None, params=None, headers=None):
    """One plain HTTP call. A list is sent as lines, and bytes as they are."""
    lines = isinstance(body, list) or path.endswith("_msearch")
    if isinstance(body, list):
        body = b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in body)
    elif isinstance(body, dict):
        body = json.dumps(body).encode()
    headers = {"content-type": "application/x-ndjson" if lines else "application/json", **(headers or {})}
    target = url + path + (f"?{urlencode(params)}" if params else "")
    response = urllib3.request(method, target, body=body, headers=headers, retries=False, timeout=120)
    answer = json.loads(response.data) if "json" in response.headers.get("content-type", "") else response.data.decode()
    if response.status >= 400:
        raise Failed(response.status, answer)
    return answer


class Entry:
    def search(self, index, body, params=None, headers=None):
        return self.request("POST", f"/{index}/_search" if index else "/_search", body, params, headers)

    def refusal(self, *arguments, **options):
        with pytest.raises(Failed) as caught:
            self.search(*arguments, **options)
        return caught.value


class ProxyEntry(Entry):
    def __init__(self, url):
        self.url = url

    def request(self, method, path, body=None, params=None, headers=None):
        return http(self.url, method, path, body, params, headers)


class ClientEntry(Entry):
    def __init__(self, client, run):
        self.client, self.run = client, run

    def request(self, method, path, body=None, params=None, headers=None):
        lines = isinstance(body, list) or path.endswith("_msearch")
        try:
            if hasattr(self.client, "perform_request"):
                kinds = {"accept": "application/json", "content-type": f"application/{'x-nd' * lines}json"}
                options = {"params": params, "body": body, "headers": kinds | (headers or {})}
                return self.run(self.client.perform_request(method, path, **options)).body
            if isinstance(body, list):
                body = "".join((line.decode() if isinstance(line, bytes) else json.dumps(line)) + "\n" for line in body)
            return self.run(self.client.transport.perform_request(method, path, params, body, headers=headers))
        except elasticsearch.ApiError as error:
            raise Failed(error.status_code, error.body) from error
        except (elasticsearch.ConnectionError, opensearchpy.ConnectionError) as error:
            raise Failed(502, str(error)) from error
        except opensearchpy.TransportError as error:
            raise Failed(error.status_code, error.info) from error


@pytest.fixture(scope="session")
def _loop():
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@pytest.fixture(scope="session")
def _kept():
    with ExitStack() as stack:
        yield {}, stack


@pytest.fixture(scope="session")
def _borrow_proxy(tmp_path_factory):
    """Lends a proxy with a given config. A reload takes far less time than a start, so idle ones are used again."""
    idle = []

    @contextmanager
    def borrow(config):
        proxy = idle.pop() if idle else None
        if not (proxy and proxy.takes(config)):
            proxy = stack.enter_context(running_proxy(folder=tmp_path_factory.mktemp("proxy"), config=config))
        start = len(proxy.log_file.read_text())
        yield ProxyEntry(proxy.url)
        sys.stderr.write(proxy.log_file.read_text()[start:])  # pytest shows it if the test failed
        idle.append(proxy)

    with ExitStack() as stack:
        yield borrow


@pytest.fixture
def connect(request, tmp_path_factory, _loop, _kept, _borrow_proxy):
    """connect(way, url, is_opensearch, config) gives an entry, which other tests may have used.

    With `keep=False` it is a new one, and ends with the test. So is each client of a test that has the `clock`.
    """
    borrowed = {}

    def make(stack, way, url, is_opensearch, config):
        path = None
        if config:
            path = tmp_path_factory.mktemp("config") / "config.yaml"
            path.write_text(yaml.safe_dump(config))
        if way == "proxy":
            arguments = ["--upstream", url, *(["--config", path] if path else [])]
            return ProxyEntry(stack.enter_context(running_proxy(*arguments)).url)
        name = ("Async" if way == "async" else "") + ("OpenSearch" if is_opensearch else "Elasticsearch")
        client = getattr(esfusion, name)(url, fusion_config=path, max_retries=0)
        run = _loop.run_until_complete if way == "async" else lambda result: result
        stack.callback(lambda: run(client.close()))
        return ClientEntry(client, run)

    def connect(way, url, is_opensearch, config=None, keep=True):
        (made, for_session), key = _kept, (way, url, json.dumps(config))
        if not keep or (way != "proxy" and "clock" in request.fixturenames):
            return make(for_test, way, url, is_opensearch, config)
        if way == "proxy" and config:
            if key not in borrowed:
                borrowed[key] = for_test.enter_context(_borrow_proxy(config | {"upstream": url}))
            return borrowed[key]
        if key not in made:
            made[key] = make(for_session, way, url, is_opensearch, config)
        return made[key]

    with ExitStack() as for_test:
        yield connect


@pytest.fixture(params=["sync", "async", "proxy"])
def way(request):
    return request.param


@pytest.fixture
def entry(connect, way, engine):
    return connect(way, engine.url, engine.is_opensearch)


@pytest.fixture
def configured(connect, way, engine):
    """configured(**config) is `entry` with a config file."""
    return lambda **config: connect(way, engine.url, engine.is_opensearch, config)
