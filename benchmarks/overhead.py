"""What esfusion itself costs: the proxy against a static upstream, `fuse`, and start-up."""

import argparse
import asyncio
import random
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httptools
import numpy as np
import urllib3
import uvloop

import esfusion
from benchmarks.common import print_table
from benchmarks.proxy import in_checkout, running_proxy
from benchmarks.storefront import Query, make_shop
from esfusion.clients.cluster import Cluster
from esfusion.local.engine import run_engine
from esfusion.relevance.inputs.dataset import beir_queries
from esfusion.wire import dumps

INDEX = "benchmark-overhead"
GIGABYTE, CHUNK = 2**30, bytes(2**20)


def _request(path: str, body: bytes, method: str = "POST") -> bytes:
    head = (
        f"{method} {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _response(body: bytes, headers: bytes = b"") -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n%scontent-length: %d\r\n\r\n%s" % (
        headers,
        len(body),
        body,
    )


class _Static(asyncio.Protocol):
    """Answers each request with the response that a real cluster gave to the same body."""

    def __init__(self, answers: dict[bytes, bytes]) -> None:
        self.answers, self.parser, self.body, self.url = answers, httptools.HttpRequestParser(self), b"", b""

    def connection_made(self, transport: Any) -> None:
        self.transport, self.writable = transport, asyncio.Event()
        self.resume_writing, self.pause_writing = self.writable.set, self.writable.clear
        self.writable.set()

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self.url = url

    def on_body(self, body: bytes) -> None:
        self.body += body if self.url != b"/_bulk" else b""

    def on_message_complete(self) -> None:
        if self.url == b"/_bulk":
            self.pouring = asyncio.ensure_future(self._pour())
            return
        answer, self.body = self.answers[self.body or self.url], b""
        self.transport.write(_response(answer))

    async def _pour(self) -> None:
        self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % GIGABYTE)
        for _ in range(GIGABYTE // len(CHUNK)):
            await self.writable.wait()
            self.transport.write(CHUNK)
            await asyncio.sleep(0)


class _Caller(asyncio.Protocol):
    """Sends its request again as soon as it is answered."""

    def __init__(self, request: bytes, answered: list[int]) -> None:
        self.request, self.answered, self.parser = request, answered, httptools.HttpResponseParser(self)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_complete(self) -> None:
        self.answered.append(self.parser.get_status_code())
        self.transport.write(self.request)


@contextmanager
def _static(answers: dict[bytes, bytes]) -> Iterator[tuple[str, asyncio.AbstractEventLoop]]:
    loop = uvloop.new_event_loop()
    server = loop.run_until_complete(loop.create_server(lambda: _Static(answers), "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", loop
    loop.call_soon_threadsafe(loop.stop)


def _connect(url: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", urlsplit(url).port or 80), timeout=60)


def _receive(connection: socket.socket) -> None:
    head, _, body = connection.recv(1 << 20).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head + body
    left = int(re.findall(rb"content-length: (\d+)", head)[0]) - len(body)
    while left:
        left -= len(connection.recv(min(left, 1 << 20)))


def _medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Milliseconds, from shuffled rounds of which the first fifth warm up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in (name for n in range(rounds) for name in random.Random(n).sample(list(calls), len(calls))):
        started = time.perf_counter()
        calls[name]()
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[rounds // 5 :]) * 1000 for name, each in times.items()}


def _megabytes(pid: int) -> str:
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return f"{int(kilobytes) / 1024:.0f}"


@contextmanager
def _recording(cluster: Cluster, answers: dict[bytes, bytes]) -> Iterator[tuple[str, list[bytes]]]:
    """Yields the URL of a relay that keeps the cluster's answers, and a list that gets the requests it relays."""
    calls: list[bytes] = []

    class Relay(BaseHTTPRequestHandler):
        def relay(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {"content-type": self.headers.get("content-type", "application/json")}
            answer = urllib3.request(self.command, cluster.url + self.path, body=body or None, headers=headers).data
            answers[body or self.path.encode()] = answer
            calls.extend([_request(self.path, body)] if body else [])
            self.wfile.write(_response(answer, b"connection: close\r\n"))

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", calls
        server.shutdown()


def _exchange(connection: socket.socket, requests: list[bytes]) -> None:
    for request in requests:
        connection.sendall(request)
        _receive(connection)


def _proxy(cluster: Cluster, index: str, query: Query, baseline: Path | None) -> None:
    match = {"match": {"text": query[0]}}
    knn = {"field": "embedding", "query_vector": query[1], "k": 10, "num_candidates": 100}
    bodies = {
        "forwarded": {"query": match},
        "`compat`, window 10": {"retriever": {"rrf": {"retrievers": [{"standard": {"query": match}}, {"knn": knn}]}}},
        "`rrf`": {"query": match, "knn": knn, "fusion": "rrf"},
        "`auto`": {"query": match, "knn": knn, "fusion": "auto"},
    }
    path = f"/{index}/_search"
    searches = {name: _request(path, dumps(body | {"_source": ["title", "text"]})) for name, body in bodies.items()}
    versions = {"this": {}} | ({"baseline": in_checkout(baseline)} if baseline else {})
    answers: dict[bytes, bytes] = {}
    calls: dict[tuple[str, str], list[bytes]] = {}
    with _recording(cluster, answers) as (relay, relayed):
        for version, options in versions.items():
            with running_proxy("--upstream", relay, **options) as proxy, _connect(proxy.url) as through:
                for name, search in list(searches.items()) * 2:  # the second time, it knows the index
                    relayed.clear()
                    _exchange(through, [search])
                    calls[version, name] = list(relayed)

    with ExitStack() as stack:
        upstream, loop = stack.enter_context(_static(answers))
        proxies = {
            key: stack.enter_context(running_proxy("--upstream", upstream, **more)) for key, more in versions.items()
        }
        direct, proxy = stack.enter_context(_connect(upstream)), proxies["this"]
        through = {version: stack.enter_context(_connect(each.url)) for version, each in proxies.items()}
        rows = []
        for name, search in searches.items():
            timed: dict[str, Callable[[], object]] = {}
            for version in versions:
                timed[version] = partial(_exchange, through[version], [search])
                timed[f"{version}, direct"] = partial(_exchange, direct, calls[version, name])
            ms = _medians(timed, 600)
            added = [ms[version] - ms[f"{version}, direct"] for version in versions]
            per_second = asyncio.run_coroutine_threadsafe(_rate(proxy.url, search), loop).result()
            against = f"{added[0] / added[1]:.2f}" if baseline else ""
            rows.append([name, f"{added[0]:.2f}", against, f"{per_second:,.0f}", _megabytes(proxy.pid)])
        bulk = stack.enter_context(_connect(proxy.url))
        bulk.sendall(b"POST /_bulk HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % GIGABYTE)
        for _ in range(GIGABYTE // len(CHUNK)):
            bulk.sendall(CHUNK)
        _receive(bulk)
        rows.append(["1 GB up, then 1 GB down", "", "", "", _megabytes(proxy.pid)])
    print_table(
        ["Through one worker", "Added ms", "Ratio to the baseline", "Searches a second", "Peak MB so far"], rows
    )


async def _rate(url: str, request: bytes) -> float:
    """Returns how many answers a second sixteen callers get."""
    answered: list[int] = []
    connect = partial(asyncio.get_running_loop().create_connection, lambda: _Caller(request, answered))
    callers = [await connect("127.0.0.1", urlsplit(url).port) for _ in range(16)]
    await asyncio.sleep(3)
    for transport, _ in callers:
        transport.abort()
    assert set(answered) == {200}
    return len(answered) / 3


def _fuse() -> None:
    import ranx

    rng, rows = random.Random(0), []
    for size in (100, 1000, 10_000, 100_000):
        legs = [{f"d{doc}": rng.random() for doc in rng.sample(range(2 * size), size)} for _ in range(2)]
        calls: dict[str, Callable[[], object]] = {"ours": lambda legs=legs: esfusion.fuse(legs)}
        if size == 100:
            runs = [ranx.Run({"q": leg}) for leg in legs]
            calls["ranx"] = lambda runs=runs: ranx.fuse(runs, method="rrf", norm=None)
        ms = _medians(calls, max(5, 50_000 // size))
        rows.append([f"2 x {size:,}", f"{ms['ours']:.3f}", f"{ms['ranx'] / ms['ours']:.1f}" if "ranx" in ms else ""])
    print_table(["`fuse`, RRF", "ms", "Times faster than ranx, warm"], rows)


def _start_up() -> None:
    commands = {
        "Python alone": ["-c", "pass"],
        "`import esfusion`": ["-c", "import esfusion"],
        "`esfusion --help`": ["-m", "esfusion", "--help"],
    }
    ms = _medians(
        {name: lambda a=each: subprocess.check_output([sys.executable, *a]) for name, each in commands.items()}, 15
    )
    print_table(["A whole process", "ms"], [[name, f"{each:.0f}"] for name, each in ms.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a BEIR folder with vectors, such as SciFact")
    parser.add_argument("--url", help="an OpenSearch; default: start one")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of another version, to time beside it")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        stack.callback(cluster.call, "DELETE", f"/{INDEX}")
        make_shop(cluster, INDEX, args.data, shards=1)
        query = beir_queries(args.data)[0]
        _proxy(cluster, INDEX, (query.text, np.asarray(query.vector, float).round(6).tolist()), args.baseline)
    _fuse()
    _start_up()


if __name__ == "__main__":
    main()
