"""Faults on the proxy's sockets to a real engine, with one node and with two."""

import json
import socket
import uuid

import elasticsearch
import opensearchpy
import pytest
import urllib3

import esfusion
from esfusion.proxy.upstream import wait_after
from tests.clocks import patiently
from tests.entries import Failed, http
from tests.indices import ids, match, summed, total
from tests.proxies import until
from tests.tap import tapping
from tests.toxic import toxic

FUSED, HYBRID, PLAIN = ["3", "2", "4", "1", "5"], summed(fusion="rrf"), {"query": match()}
KINDS = pytest.mark.parametrize("body", [HYBRID, PLAIN], ids=["fused", "forwarded"])


def works(proxy, docs):
    return ids(proxy.search(docs, HYBRID)) == FUSED and total(proxy.search(docs, PLAIN)) == 4


@KINDS
@pytest.mark.parametrize("fault", ["delay", "fragmentation"])
def test_a_slow_or_fragmented_answer_is_the_same_answer(proxy, node, docs, fault, body):
    proxy.reload(upstream=node.url)
    expected = proxy.search(docs, body)["hits"]
    node.spoil(fault)
    assert proxy.search(docs, body)["hits"] == expected
    node.spoil(None)
    assert works(proxy, docs)


@pytest.mark.parametrize(("body", "setting"), [(HYBRID, "search"), (PLAIN, "forward")], ids=["fused", "forwarded"])
def test_silence_ends_at_the_deadline_and_frees_the_connection(proxy, node, docs, body, setting):
    proxy.reload(upstream=node.url, timeouts={setting: 0.3})
    before = proxy.refusals(f"timeouts.{setting}")
    node.spoil("silence")
    error = proxy.refusal(docs, body)
    assert (error.status, error.body["error"]["type"]) == (504, "timeout_exception")
    assert f"timeouts.{setting}" in str(error)
    until(lambda: node.open_connections == 0)
    node.spoil(None)
    assert proxy.refusals(f"timeouts.{setting}") == before + 1
    proxy.reload(upstream=node.url)
    assert works(proxy, docs)


@KINDS
@pytest.mark.parametrize("fault", ["reset", "truncation"])
def test_a_broken_answer_never_passes_for_a_whole_one(proxy, node, docs, fault, body):
    proxy.reload(upstream=node.url)
    node.spoil(fault)
    if (fault, body) == ("truncation", PLAIN):  # its headers are already with the caller
        with pytest.raises(urllib3.exceptions.ProtocolError):
            proxy.search(docs, body)
    else:
        assert proxy.refusal(docs, body).status == 502
    assert len(node.requests) <= 2
    node.spoil(None)
    assert works(proxy, docs)


@pytest.mark.parametrize("fault", ["reset", "truncation"])
def test_one_broken_answer_does_not_fail_a_fused_search(proxy, node, docs, fault):
    proxy.reload(upstream=node.url)
    node.spoil(fault, times=1)
    assert ids(proxy.search(docs, HYBRID)) == FUSED


def test_one_deadline_covers_all_trips(proxy, node, docs):
    proxy.reload(upstream=node.url, timeouts={"search": 0.5})
    node.delay = 0.3  # each trip would be in time
    node.spoil("delay")
    assert proxy.refusal(docs, HYBRID).status == 504


@patiently(1)
def test_the_later_items_of_an_msearch_do_not_pay_for_the_earlier(proxy, node, docs, seconds):
    proxy.reload(upstream=node.url, timeouts={"search": seconds})
    node.spoil(None)
    assert works(proxy, docs)
    node.delay = seconds / 10
    node.spoil("delay")  # six rounds of two or three trips
    answers = proxy.request("POST", f"/{docs}/_msearch", [{}, HYBRID] * 48)["responses"]
    assert [ids(each) for each in answers] == [FUSED] * 48


@pytest.mark.parametrize("per_call", [False, True])
@pytest.mark.parametrize("engine", ["opensearch", "elasticsearch"], indirect=True)
@patiently(0.5)
def test_a_clients_timeout_covers_all_trips(engine, five, per_call, seconds):
    library, name = (opensearchpy, "timeout") if engine.is_opensearch else (elasticsearch, "request_timeout")
    kind = esfusion.OpenSearch if engine.is_opensearch else esfusion.Elasticsearch
    with toxic(engine.url) as node, kind(node.url, **{name: 60 if per_call else seconds}) as client:
        node.delay = 0.6 * seconds
        node.spoil("delay")
        options = {"request_timeout": seconds} if per_call else {}
        search = client.search if engine.is_opensearch else client.options(**options).search
        with pytest.raises(library.ConnectionTimeout):
            search(index=five, body=HYBRID, **options if engine.is_opensearch else {})
        node.spoil(None)
        assert ids(client.search(index=five, body=HYBRID)) == FUSED


@KINDS
def test_a_caller_that_leaves_cancels_its_upstream_work(proxy, node, docs, body):
    proxy.reload(upstream=node.url)
    before, data = proxy.metric("requests_total", status="499"), json.dumps(body).encode()
    node.stop(), node.start(), node.requests.clear(), node.spoil("silence")
    with socket.create_connection(("127.0.0.1", urllib3.util.parse_url(proxy.url).port)) as caller:
        head = f"POST /{docs}/_search HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
        caller.sendall(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
        until(lambda: node.requests)
    until(lambda: node.open_connections == 0, seconds=10)  # well before any deadline
    node.spoil(None)
    assert proxy.metric("requests_total", status="499") == before + 1
    assert len([each for each in node.requests if "health" not in each]) == 1


def test_nodes_take_turns_and_a_dead_one_costs_no_request(proxy, node, other_node, one_engine, make_index, docs):
    proxy.reload(upstream=[node.url, other_node.url])
    index = make_index(one_engine, [])
    assert all(works(proxy, docs) for _ in range(3))
    assert min(len(node.requests), len(other_node.requests)) >= 3
    node.stop()
    until(lambda: node.open_connections == 0)
    chunks = [b'{"index": {}}\n{"text": "%s"}\n' % (b"word " * 20000)] * 5  # too long to be held
    for _ in range(2):
        options = {"body": iter(chunks), "headers": {"content-type": "application/x-ndjson"}, "retries": False}
        assert not urllib3.request("POST", f"{proxy.url}/{index}/_bulk?refresh", **options).json()["errors"]
        assert works(proxy, docs)
    assert proxy.request("GET", f"/{index}/_count")["count"] == 10
    proxy.reload(upstream=[node.url, other_node.url])
    assert (proxy.metric("node_up", node="0"), proxy.metric("node_up", node="1")) == (0, 1)
    assert proxy.status("/_esfusion/ready") == 200

    node.start()
    until(lambda: proxy.metric("node_up", node="0") == 1)
    node.requests.clear()
    assert works(proxy, docs)
    assert any("search" in each for each in node.requests)


def test_a_read_moves_on_from_a_node_that_has_gone_silent(proxy, node, other_node, docs):
    proxy.reload(upstream=[node.url, other_node.url], timeouts={"connect": 2})
    node.spoil("silence")
    assert all(works(proxy, docs) for _ in range(3))
    assert len([each for each in node.requests if each != "GET /"]) <= 1
    assert proxy.metric("node_up", node="0") == 0


def test_a_large_read_fails_over_too(proxy, node, other_node, docs):
    proxy.reload(upstream=[node.url, other_node.url])
    node.spoil("reset")
    for _ in range(2):
        assert proxy.request("POST", f"/{docs}/_mget", b'{"ids": ["1"]}'.ljust(400_000))["docs"][0]["found"]
    assert node.requests


def test_a_lone_node_that_goes_silent_shows_as_down_until_another_takes_its_place(proxy, node, other_node):
    proxy.reload(upstream=node.url, timeouts={"connect": 0.3})
    node.spoil("silence")
    assert (proxy.status("/_esfusion/ready"), proxy.metric("node_up")) == (503, 0)
    proxy.reload(upstream=other_node.url)
    assert (proxy.status("/_esfusion/ready"), proxy.metric("node_up")) == (200, 1)


def test_a_read_moves_on_from_a_node_that_has_left_its_cluster(proxy, one_engine, docs):
    blocked = (503, {"error": {"type": "cluster_block_exception", "reason": "state not recovered"}, "status": 503})
    with tapping(one_engine.url) as lost, tapping(one_engine.url) as other:
        proxy.reload(upstream=[lost.url, other.url])
        lost.before = lambda seen: blocked
        assert all(works(proxy, docs) for _ in range(2))
        other.before = lost.before
        error = proxy.refusal(docs, PLAIN)
        assert (error.status, error.body) == blocked  # the cluster's last word stands


@pytest.mark.parametrize("fault", ["reset", "silence"])
@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/{}/_doc", {"text": "once"}),
        ("PUT", "/{}/_doc/1", {"text": "once"}),
        ("POST", "/{}/_doc/_search", {"text": "once"}),
        ("POST", "/{}/_bulk", [{"index": {}}, {"text": "once"}]),
        ("DELETE", "/{}/_doc/1", None),
        ("POST", "/{}/_search?scroll=1s", {}),
        ("GET", "/_search/scroll?scroll_id=x", None),
    ],
)
def test_what_may_have_arrived_goes_to_no_other_node(
    proxy, node, other_node, one_engine, make_index, fault, method, path, body
):
    node.spoil(fault), other_node.spoil(fault)

    @patiently(0.2 if fault == "silence" else 60)
    def arrivals(seconds):
        proxy.reload(upstream=[node.url, other_node.url], timeouts={"forward": seconds})
        with pytest.raises(Failed, match=r"may (have carried|yet carry) out"):
            proxy.request(method, path.format(make_index(one_engine, [], shared="written")), body)
        return until(lambda: node.requests + other_node.requests)

    assert len(arrivals()) == 1


def test_readiness_follows_the_cluster_and_health_does_not(proxy, node, docs):
    proxy.reload(upstream=node.url)
    node.stop()
    assert (proxy.status("/_esfusion/health"), proxy.status("/_esfusion/ready")) == (200, 503)
    assert node.url in str(proxy.refusal(docs, HYBRID))
    assert proxy.metric("node_up", node="0") == 0  # metrics do not need the cluster
    node.start()
    assert proxy.status("/_esfusion/ready") == 200
    assert works(proxy, docs)


def test_the_wait_for_a_dead_node_doubles_up_to_a_cap():
    assert [wait_after(failures) for failures in (0, 1, 2, 3, 4, 5, 10**6)] == [0.5, 1, 2, 4, 8, 15, 15]


@pytest.mark.parametrize("way", ["proxy"])
@pytest.mark.parametrize("fusion", ["auto", "rrf", "compat"])
def test_no_search_opens_a_point_in_time(tapped, tap, many, fusion):
    """So none is left open, however a search ends."""
    body = summed(fusion=fusion, rank={"rrf": {"rank_window_size": 60}}, size=10, **{"from": 30})
    assert len(ids(tapped.search(many, body, headers={"authorization": uuid.uuid4().hex}))) == 10
    assert not any("pit" in seen.path or "point_in_time" in seen.path or "scroll" in seen.params for seen in tap.seen)
    assert http(tap.upstream, "GET", f"/{many}/_stats/search")["_all"]["total"]["search"]["scroll_total"] == 0
