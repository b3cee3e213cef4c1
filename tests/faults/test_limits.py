"""Each limit from both sides: its setting, its refusal and its counter."""

import gzip
import json
import socket
import time
from contextlib import ExitStack, contextmanager

import pytest
import urllib3

import esfusion
from esfusion.config.settings import read_config
from tests.clocks import patiently
from tests.entries import Failed, http
from tests.faults.test_sockets import read_until
from tests.indices import hybrid, ids, knn, match, rrf, summed, total
from tests.proxies import until

GZIP = {"content-encoding": "gzip"}


@contextmanager
def refused(proxy, setting, status):
    before = proxy.refusals(setting)
    with pytest.raises(Failed, match=f"setting for this is {setting}") as caught:
        yield
    assert (caught.value.status, caught.value.body["status"], proxy.refusals(setting)) == (status, status, before + 1)


def padded(body, size):
    return json.dumps(body).encode().ljust(size)


def calling(proxy, data=b""):
    caller = socket.create_connection(("127.0.0.1", urllib3.util.parse_url(proxy.url).port), 20)
    caller.sendall(data)
    return caller


def head(path, length):
    return f"POST {path} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n".encode()


def nested(levels):
    """A query that is so many levels of JSON deep."""
    query = match()
    for _ in range(levels // 2 - 1):
        query = {"bool": {"must": query}}
    return query


@pytest.mark.parametrize("body", [rrf(), hybrid(), summed(fusion="rrf")], ids=["rrf", "hybrid", "key"])
@pytest.mark.parametrize(("pack", "headers"), [(bytes, {}), (gzip.compress, GZIP)], ids=["plain", "gzip"])
def test_search_bytes(proxy, docs, body, pack, headers):
    proxy.reload(limits={"search_bytes": 2000})
    assert total(proxy.search(docs, pack(padded(body, 2000)), headers=headers)) == 5
    with refused(proxy, "limits.search_bytes", 413):
        proxy.search(docs, pack(padded(body, 2001)), headers=headers)


@pytest.mark.parametrize("field", ["colour", "hybrid", "fusion", "rrf", "retrievers"])
def test_a_large_search_that_is_not_hybrid_is_forwarded_whatever_its_fields_are_called(proxy, docs, field):
    proxy.reload(limits={"search_bytes": 2000, "nesting": 10, "msearch_items": 2})
    query = {"bool": {"must": nested(20), "should": {"term": {field: {"value": 'a "fusion": {'}}}}}
    assert total(proxy.search(docs, {"query": query})) == 4
    assert total(proxy.search(docs, padded({"query": query}, 300_000))) == 4
    assert len(proxy.request("POST", f"/{docs}/_msearch", [{}, {"query": query}] * 3)["responses"]) == 3


def test_gzip_in_several_members_is_read_whole_and_a_cut_one_is_not_fused(proxy, docs):
    member = gzip.compress(b"{}\n" + json.dumps(rrf()).encode() + b"\n")
    assert len(proxy.request("POST", f"/{docs}/_msearch", member * 3, headers=GZIP)["responses"]) == 3
    with pytest.raises(Failed, match=r"^400"):
        proxy.request("POST", f"/{docs}/_msearch", member + member[:-30], headers=GZIP)


def test_nesting(proxy, docs):
    proxy.reload(limits={"nesting": 21})
    assert total(proxy.search(docs, summed(fusion="rrf") | {"query": nested(20)})) == 5
    with refused(proxy, "limits.nesting", 400):
        proxy.search(docs, summed(fusion="rrf") | {"query": nested(22)})
    with refused(proxy, "limits.nesting", 400):
        proxy.search(docs, b'{"fusion": "rrf", "query": ' + b"[" * 100_000)


def test_legs(proxy, docs):
    proxy.reload(limits={"legs": 3})
    assert total(proxy.search(docs, summed(fusion="rrf", knn=[knn()] * 2))) == 5
    with refused(proxy, "limits.legs", 400):
        proxy.search(docs, summed(fusion="rrf", knn=[knn()] * 3))


@pytest.mark.parametrize(
    "body",
    [
        lambda depth: summed(fusion={"method": "rrf", "depth": depth}),
        lambda depth: rrf(options={"rank_window_size": depth}),
        lambda depth: hybrid(options={"pagination_depth": depth}, fusion="compat"),
    ],
    ids=["depth", "rank_window_size", "pagination_depth"],
)
def test_depth(proxy, docs, body):
    proxy.reload(limits={"depth": 30})
    assert total(proxy.search(docs, body(30))) == 5
    with refused(proxy, "limits.depth", 400):
        proxy.search(docs, body(31))


def test_msearch_items(proxy, docs):
    proxy.reload(limits={"msearch_items": 3})
    assert [total(each) for each in proxy.request("POST", f"/{docs}/_msearch", [{}, rrf()] * 3)["responses"]] == [5] * 3
    with refused(proxy, "limits.msearch_items", 400):
        proxy.request("POST", f"/{docs}/_msearch", [{}, {}] * 3 + [{}, rrf()])


def test_a_client_has_the_limits_of_its_config(one_engine, docs):
    client = esfusion.OpenSearch(one_engine.url, fusion_config=read_config({"limits": {"legs": 1}}))
    assert "limits.legs" in client.search(index=docs, body=rrf(), ignore=400)["error"]["reason"]


def test_the_defaults_take_what_users_bring(proxy, docs):
    assert total(proxy.search(docs, summed(fusion="rrf", knn=[knn()] * 50) | {"query": nested(60)})) == 5
    assert total(proxy.search(docs, rrf(options={"rank_window_size": 10_000}))) == 5


def test_head_bytes(proxy, docs):
    proxy.reload(limits={"head_bytes": 2000})
    assert total(proxy.search(docs, rrf(), headers={"x-note": "a" * 1500})) == 5
    with refused(proxy, "limits.head_bytes", 431):
        proxy.search(docs, rrf(), headers={"x-note": "a" * 2000})
    with calling(proxy, b"GET / HTTP/1.1\r\nx-endless: " + b"a" * 3000) as caller:  # it is not waited out
        assert read_until(caller).startswith(b"HTTP/1.1 431")
    proxy.reload()
    with refused(proxy, "limits.head_bytes", 431):
        proxy.search(docs, rrf(), {"preference": "a" * 70_000})


def test_pipelined_requests_do_not_pile_up(proxy):
    request = b"GET /_esfusion/health HTTP/1.1\r\n\r\n"
    with calling(proxy, request * 100 + request.replace(b"\r\n", b"\r\nconnection: close\r\n", 1)) as caller:
        assert read_until(caller).count(b"200 OK") == 101
    with calling(proxy, request * 500) as caller:
        assert read_until(caller).count(b"200 OK") == 101


@patiently(1)
def test_a_refusal_reaches_a_caller_that_is_still_sending(proxy, docs, seconds):
    proxy.reload(limits={"search_bytes": 2000}, timeouts={"caller": seconds})
    with refused(proxy, "limits.search_bytes", 413):
        proxy.search(docs, padded(rrf(), 20_000_000), headers={"connection": "close"})
    start = head(f"/{docs}/_search", 9000)
    with calling(proxy, start + padded(rrf(), 3000)) as caller:  # and is not kept for the rest
        assert read_until(caller).startswith(b"HTTP/1.1 413")
    waiting = head("/_esfusion/nothing", 9000).replace(b"\r\n", b"\r\nexpect: 100-continue\r\n", 1)
    with calling(proxy, waiting) as caller:
        assert b"connection: close" in read_until(caller)


def test_in_flight(proxy, docs):
    proxy.reload(limits={"in_flight": 3})
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(calling(proxy, head(f"/{docs}/_search", 10)))
        until(lambda: proxy.metric("requests_in_flight") == 3)
        assert total(proxy.search(docs, rrf())) == 5
        stack.enter_context(calling(proxy, head(f"/{docs}/_search", 10)))
        until(lambda: proxy.metric("requests_in_flight") == 4)
        with refused(proxy, "limits.in_flight", 429):
            proxy.search(docs, rrf())
        assert urllib3.request("GET", proxy.url, retries=False).headers["retry-after"] == "1"
        assert (proxy.status("/_esfusion/health"), proxy.status("/_esfusion/ready")) == (200, 200)
    until(lambda: proxy.metric("requests_in_flight") == 1)
    assert total(proxy.search(docs, rrf())) == 5


def test_a_scrape_of_the_metrics_takes_no_callers_place(proxy, docs, node):
    proxy.reload(upstream=node.url, limits={"in_flight": 1})
    node.spoil("silence", times=1)  # the scrape waits to hear whether the cluster accepts its caller
    with calling(proxy, b"GET /_esfusion/metrics HTTP/1.1\r\n\r\n"):
        until(lambda: node.times <= 0)
        assert total(proxy.search(docs, rrf())) == 5


def test_buffered_bytes(proxy, docs):
    proxy.reload(limits={"buffered_bytes": 10_000})
    assert total(proxy.search(docs, padded(rrf(), 20_000))) == 5  # alone, it is not too much
    with calling(proxy, head(f"/{docs}/_search", 7000) + b" " * 6000):
        until(lambda: proxy.metric("requests_in_flight") == 2)
        assert total(proxy.search(docs, padded(rrf(), 4000))) == 5
        with refused(proxy, "limits.buffered_bytes", 429):
            proxy.search(docs, padded(rrf(), 4001))
        with refused(proxy, "limits.buffered_bytes", 429):
            proxy.search(docs, gzip.compress(padded(rrf(), 5000)), headers=GZIP)
    until(lambda: proxy.metric("requests_in_flight") == 1)
    assert total(proxy.search(docs, padded(rrf(), 9000))) == 5


@pytest.mark.parametrize(
    "start", [b"GET / HTTP/1.1\r\nx-slow: ", head("/_search", 999), head("/_bulk", 999)], ids=["head", "search", "bulk"]
)
@patiently(0.3)
def test_a_caller_that_drips_its_request_is_cut_off(proxy, start, seconds):
    proxy.reload(timeouts={"caller": seconds})
    before, answer = proxy.refusals("timeouts.caller"), b""
    with calling(proxy, start) as caller:
        caller.settimeout(seconds / 5.5)  # so that no drop is sent just as the time is up
        for _ in range(200):
            try:
                answer = caller.recv(1000)
                break
            except TimeoutError:
                caller.sendall(b" ")
    assert answer.startswith(b"HTTP/1.1 408")
    assert proxy.refusals("timeouts.caller") == before + 1


@patiently(0.5)
def test_a_slow_but_steady_caller_and_an_idle_connection_are_not(proxy, docs, seconds):
    proxy.reload(timeouts={"caller": seconds})
    piece = int(1000 * seconds)
    body = padded(rrf(), 8 * piece)
    with calling(proxy, head(f"/{docs}/_search", len(body))) as caller, calling(proxy) as idle:
        idle.sendall(b"GET /_esfusion/health HTTP/1.1\r\n\r\n")
        read_until(idle, b"}")
        for start in range(0, len(body), piece):
            time.sleep(seconds / 5)
            caller.sendall(body[start : start + piece])
        assert caller.recv(100).startswith(b"HTTP/1.1 200")
        idle.sendall(b"GET /_esfusion/health HTTP/1.1\r\n\r\n")
        assert read_until(idle, b"}").startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("body", [rrf(), {"query": match()}], ids=["fused", "forwarded"])
@patiently(1)
def test_a_caller_that_does_not_read_is_cut_off_and_one_that_reads_slowly_is_not(
    proxy, one_engine, make_index, body, seconds
):
    big = [{"_id": "big", "text": "fox", "vec": [0, 0], "blob": "x" * 12_000_000}]
    index = make_index(one_engine, big, shared="big", properties={"blob": {"type": "object", "enabled": False}})
    proxy.reload(timeouts={"caller": 0.3 * seconds})
    before, data = proxy.refusals("timeouts.caller"), json.dumps(body).encode()
    with calling(proxy, head(f"/{index}/_search", len(data)) + data):
        until(lambda: proxy.refusals("timeouts.caller") == before + 1)
    proxy.reload(timeouts={"caller": seconds})
    with calling(proxy, head(f"/{index}/_search", len(data)) + data) as caller:
        for _ in range(25 * seconds):  # 300 kB a second, which is far less than the kernel's buffers hold
            assert caller.recv(30_000)
            time.sleep(0.1)
        assert proxy.refusals("timeouts.caller") == before + 1
    assert ids(http(proxy.url, "POST", f"/{index}/_search", body)) == ["big"]
