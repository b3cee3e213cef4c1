"""A relay in front of a real engine. It records what reaches the cluster, and lets a test interfere."""

import functools
import gzip
import json
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest
import urllib3


@dataclass
class Seen:
    method: str
    path: str
    params: dict
    headers: dict
    body: bytes

    @property
    def searches(self):
        body = gzip.decompress(self.body) if self.headers.get("content-encoding") == "gzip" else self.body
        if self.path.endswith("/_msearch"):
            return [json.loads(line) for line in body.splitlines()[1::2]]
        search = json.loads(body) if self.path.endswith("/_search") and body else None
        return [] if search is None else [search]


class Tap(ThreadingHTTPServer):
    """`before(seen)` may return (status, body) in place of the engine. `after(seen, answer)` may edit its JSON."""

    request_queue_size = 128

    def __init__(self, upstream, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.upstream, self.pool = upstream, urllib3.PoolManager(maxsize=16, retries=False)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.seen, self.before, self.after = [], None, None

    @property
    def searches(self):
        return [search for seen in self.seen for search in seen.searches]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        tap = self.server
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        seen = Seen(self.command, path, dict(parse_qsl(query)), headers, body)
        tap.seen.append(seen)
        if instead := tap.before and tap.before(seen):
            status, data = instead[0], json.dumps(instead[1]).encode()
            answer = {"content-type": "application/json", "x-elastic-product": "Elasticsearch"}
        else:
            sent = {name: value for name, value in headers.items() if name != "accept-encoding"}
            response = tap.pool.request(self.command, tap.upstream + self.path, body=body or None, headers=sent)
            status, data = response.status, response.data
            answer = {
                k: v for k, v in response.headers.items() if k.lower() not in ("content-length", "transfer-encoding")
            }
            if tap.after and data:
                tap.after(seen, parsed := json.loads(data))
                data = json.dumps(parsed).encode()
        self.send_response(status)
        for name, value in (answer | {"content-length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = relay

    def log_message(self, *_):
        pass


@contextmanager
def tapping(upstream, port=0):
    with Tap(upstream, port) as tap:
        threading.Thread(target=tap.serve_forever, args=(0.02,), daemon=True).start()
        yield tap
        tap.shutdown()


@pytest.fixture(scope="session")
def _taps():
    """One tap for each engine, so that the entries that were connected to it can be kept."""
    with ExitStack() as stack:
        yield functools.cache(lambda url: stack.enter_context(tapping(url)))


@pytest.fixture
def tap(_taps, engine):
    relay = _taps(engine.url)
    relay.reset()
    yield relay
    relay.reset()


@pytest.fixture
def tapped(connect, way, engine, tap):
    """An entry whose requests pass the tap."""
    return connect(way, tap.url, engine.is_opensearch)
