"""What esfusion itself costs: the proxy against a static upstream, `fuse`, and start-up."""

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
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import httptools
import uvloop

import esfusion
from benchmarks.common import print_table
from benchmarks.proxy import running_proxy
from esfusion.clients.cluster import Cluster
from esfusion.wire import Reply, Request, dumps

GIGABYTE, CHUNK = 2**30, bytes(2**20)


def _request(path: str, body: bytes, method: str = "POST") -> bytes:
    head = (
        f"{method} {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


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
        self.transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(answer), answer)
        )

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


def _record(cluster: Cluster, index: str, body: dict[str, Any], answers: dict[bytes, bytes]) -> list[bytes]:
    """Keeps the cluster's answers to a search, and returns the calls that it makes once its facts are known."""
    recorder, calls = Cluster(cluster.url), []

    def send(request: Request) -> Reply:
        path = request.path + (f"?{urlencode(request.params)}" if request.params else "")
        reply = cluster.send(request)
        answers[request.body or path.encode()] = dumps(reply.body)
        calls.append(_request(path, request.body or b"", request.method))
        return reply

    recorder.send = send  # type: ignore[method-assign]
    for _ in range(2):
        calls.clear()
        recorder.search(index, body)
    return calls


def _proxy(cluster: Cluster, index: str, query: tuple[str, list[float]]) -> None:
    match, knn = (
        {"match": {"text": query[0]}},
        {"field": "embedding", "query_vector": query[1], "k": 10, "num_candidates": 100},
    )
    bodies = {
        "forwarded": {"query": match},
        "`compat`, window 10": {"retriever": {"rrf": {"retrievers": [{"standard": {"query": match}}, {"knn": knn}]}}},
        "`rrf`": {"query": match, "knn": knn, "fusion": "rrf"},
        "`auto`": {"query": match, "knn": knn, "fusion": "auto"},
    }
    answers: dict[bytes, bytes] = {}
    bodies = {name: body | {"_source": ["title", "text"]} for name, body in bodies.items()}
    calls = {name: _record(cluster, index, body, answers) for name, body in bodies.items()}
    with _static(answers) as (upstream, loop), running_proxy("--upstream", upstream) as proxy:

        async def rate(request: bytes) -> float:
            answered: list[int] = []
            callers = [
                await loop.create_connection(lambda: _Caller(request, answered), "127.0.0.1", urlsplit(proxy.url).port)
                for _ in range(16)
            ]
            await asyncio.sleep(3)
            for transport, _ in callers:
                transport.abort()
            assert set(answered) == {200}
            return len(answered) / 3

        def exchange(connection: socket.socket, requests: list[bytes]) -> None:
            for request in requests:
                connection.sendall(request)
                _receive(connection)

        rows = []
        with _connect(upstream) as direct, _connect(proxy.url) as through:
            for name, body in bodies.items():
                whole = [_request(f"/{index}/_search", dumps(body))]
                ms = _medians(
                    {
                        "direct": lambda n=name: exchange(direct, calls[n]),
                        "proxy": lambda w=whole: exchange(through, w),
                    },
                    1000,
                )
                per_second = asyncio.run_coroutine_threadsafe(rate(whole[0]), loop).result()
                rows.append([name, f"{ms['proxy'] - ms['direct']:.2f}", f"{per_second:,.0f}", _megabytes(proxy.pid)])
            through.sendall(b"POST /_bulk HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % GIGABYTE)
            for _ in range(GIGABYTE // len(CHUNK)):
                through.sendall(CHUNK)
            _receive(through)
            rows.append(["1 GB up, then 1 GB down", "", "", _megabytes(proxy.pid)])
    print_table(["Through one worker", "Added ms", "Searches a second", "Peak MB so far"], rows)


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


def report(cluster: Cluster, index: str, query: tuple[str, list[float]]) -> None:
    _proxy(cluster, index, query)
    _fuse()
    _start_up()
