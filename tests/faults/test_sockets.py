"""The proxy between loopback sockets that a test controls byte by byte."""

import gzip
import json
import socket
import time
from contextlib import ExitStack

import pytest

from benchmarks.proxy import running_proxy
from esfusion.config.limits import Limits
from tests.entries import Failed, http
from tests.indices import rrf, total
from tests.tap import tapping

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}"


class Wires:
    def __init__(self, listener, url, stack):
        self.listener, self.url, self.stack = listener, url, stack

    def call(self, data):
        caller = self.stack.enter_context(socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 20))
        caller.sendall(data)
        return caller

    def accept(self):
        cluster = self.stack.enter_context(self.listener.accept()[0])
        cluster.settimeout(20)
        return cluster


def read_until(connection, marker=None):
    """Up to the marker, or else until the other side closes."""
    data = bytearray()
    while not (marker and marker in data[-70000:]) and (chunk := connection.recv(65536)):
        data += chunk
    return bytes(data)


@pytest.fixture(scope="module")
def _listening():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        with running_proxy("--upstream", f"http://127.0.0.1:{listener.getsockname()[1]}") as process:
            yield listener, process.url


@pytest.fixture
def wires(_listening):
    with ExitStack() as stack:
        wires = Wires(*_listening, stack)
        yield wires
        # Whatever happened, the next request is the next that the cluster sees, and it works.
        caller = wires.call(b"GET /next HTTP/1.1\r\nhost: x\r\n\r\n")
        cluster = wires.accept()
        assert read_until(cluster, b"\r\n\r\n").startswith(b"GET /next ")
        cluster.sendall(OK)
        assert read_until(caller, b"{}").startswith(b"HTTP/1.1 200")


def test_both_directions_stream(wires):
    caller = wires.call(b"POST /_bulk HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\nfirst")
    cluster = wires.accept()
    assert read_until(cluster, b"first").endswith(b"first")  # before the rest is sent
    caller.sendall(b"last")
    assert read_until(cluster, b"last") == b"last"
    cluster.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\nconnection: close\r\n\r\none")
    assert read_until(caller, b"one").endswith(b"one")
    cluster.sendall(b"two")
    assert read_until(caller, b"two") == b"two"


def test_an_offer_to_upgrade_does_not_cost_the_request_its_body(wires):
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    caller = wires.call(b"POST /_search HTTP/1.1\r\n" + offer + b'content-length: 11\r\n\r\n{"size": 1}')
    cluster = wires.accept()
    seen = read_until(cluster, b'{"size": 1}')
    assert seen.endswith(b'{"size": 1}')
    assert b"upgrade" not in seen.lower()
    cluster.sendall(OK)
    assert read_until(caller, b"{}").startswith(b"HTTP/1.1 200")
    assert read_until(wires.call(b"CONNECT example.invalid:1 HTTP/1.1\r\n\r\n")).startswith(b"HTTP/1.1 400")


def test_a_caller_that_leaves_after_a_large_body_is_noticed(wires):
    caller = wires.call(b"POST /_search HTTP/1.1\r\ncontent-length: 70002\r\n\r\n")
    time.sleep(0.05)  # so that the body comes in one piece of its own
    caller.sendall(b" " * 70000 + b"{}")
    cluster = wires.accept()
    read_until(cluster, b"{}")
    caller.close()
    assert cluster.recv(1) == b""


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ("GET /a?q=café HTTP/1.1\r\n\r\n".encode(), b"GET /a?q=caf%C3%A9 "),
        (b"POST /a HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nauthorization: z\r\n\r\n", b"POST /a "),
        (b"POST /a HTTP/1.1\r\ncontent-length: 1\r\n\r\nxjunk\r\n\r\n", b"POST /a "),
    ],
    ids=["not ASCII", "a trailer", "junk after it"],
)
def test_an_untidy_request_gets_the_clusters_answer(wires, sent, seen):
    caller = wires.call(sent)
    cluster = wires.accept()
    head = read_until(cluster, b"\r\n\r\n")
    assert head.startswith(seen)
    assert b"authorization" not in head
    cluster.sendall(OK)
    assert read_until(caller, b"{}").startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "answer",
    [OK.replace(b"OK\r\n", b"OK\r\n" + b"warning: 299 old\r\n" * 500), OK.replace(b"200 OK", b"304 Same")[:-2]],
    ids=["500 warnings", "304 with a length"],
)
def test_an_unusual_answer_is_passed_on(wires, answer):
    caller = wires.call(b"PUT /a/_doc/1 HTTP/1.1\r\nconnection: close\r\n\r\n")
    cluster = wires.accept()
    read_until(cluster, b"\r\n\r\n")
    cluster.sendall(answer)
    got = read_until(caller)
    assert (got[:12], got.count(b"warning")) == (answer[:12], answer.count(b"warning"))


def test_a_request_is_passed_on_unchanged(wires):
    target = b"/a%2Fb/../_doc/%C3%A9+x?q=a+b%20c&&flag"
    caller = wires.call(
        b"DELETE " + target + b" HTTP/1.1\r\nhost: x\r\nx-one: 1\r\nx-one: 2\r\nconnection: x-hop\r\nx-hop: 1\r\n\r\n"
    )
    cluster = wires.accept()
    line, *headers = read_until(cluster, b"\r\n\r\n").strip().split(b"\r\n")
    assert line == b"DELETE " + target + b" HTTP/1.1"
    assert [each for each in headers if not each.lower().startswith((b"host", b"content-length"))] == [
        b"x-one: 1",
        b"x-one: 2",
    ]
    cluster.sendall(b"HTTP/1.1 302 Found\r\nlocation: /elsewhere\r\nset-cookie: a=1\r\n" + OK.partition(b"\r\n")[2])
    assert b"302 Found\r\nlocation: /elsewhere\r\nset-cookie: a=1" in read_until(caller, b"{}")


@pytest.mark.parametrize("method", [b"PUT", b"DELETE", b"POST"])
def test_a_write_that_may_have_arrived_is_not_sent_again(wires, method):
    first = wires.call(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
    cluster = wires.accept()
    read_until(cluster, b"\r\n\r\n")
    cluster.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")  # the connection goes into the pool
    read_until(first, b"{}")
    caller = wires.call(method + b" /a/_doc/1 HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}")
    read_until(cluster, b"{}")
    cluster.close()
    assert read_until(caller, b"502}").startswith(b"HTTP/1.1 502")


def test_a_request_cut_short_is_not_finished_for_the_cluster(wires):
    caller = wires.call(b"POST /_bulk HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n")
    cluster = wires.accept()
    seen = read_until(cluster, b"first")
    caller.close()
    assert not (seen + read_until(cluster)).endswith(b"0\r\n\r\n")


def test_a_response_cut_short_is_not_finished_for_the_caller(wires):
    caller = wires.call(b"GET /a HTTP/1.1\r\nhost: x\r\n\r\n")
    cluster = wires.accept()
    read_until(cluster, b"\r\n\r\n")
    cluster.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n")
    seen = read_until(caller, b"half")
    cluster.close()
    assert not (seen + read_until(caller)).endswith(b"0\r\n\r\n")


def test_a_search_too_large_to_fuse_is_refused_after_gunzip(wires):
    body = gzip.compress(json.dumps(rrf()).encode() + b" " * Limits().search_bytes)
    with pytest.raises(Failed, match=r"413 .* at most 33,554,432 bytes"):
        http(wires.url, "POST", "/a/_search", body, headers={"content-encoding": "gzip"})


def test_a_large_plain_search_is_forwarded(wires):
    body = gzip.compress(b'{"size": 1}' + b" " * Limits().search_bytes)
    wires.call(
        b"POST /_search HTTP/1.1\r\nhost: x\r\ncontent-encoding: gzip\r\ncontent-length: %d\r\n\r\n%s"
        % (len(body), body)
    )
    cluster = wires.accept()
    assert read_until(cluster, body[-20:]).endswith(body)
    cluster.sendall(OK)


def test_a_cluster_that_is_down_and_comes_back(connect, way, engine, five):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        entry = connect(way, f"http://127.0.0.1:{port}", engine.is_opensearch)
        error = entry.refusal(five, rrf())
    assert error.status == 502
    assert "onnect" in str(error)
    with tapping(engine.url, port):
        assert total(entry.search(five, rrf())) == 5
