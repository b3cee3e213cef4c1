"""Metrics, logs and spans, and what must stay out of them."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests import embedders
from tests.entries import Failed
from tests.indices import hybrid, knn, match, rrf, summed
from tests.proxies import operated, until
from tests.tap import tapping

SECRET = "zebra-secret"
TRACE = "0af7651916cd43dd8448eb211c80319c"


def test_metrics_add_up_over_all_workers(tmp_path, one_engine, docs):
    config = {"upstream": one_engine.url, "access_log": True, "profiles": {"mine": {"method": "rrf", "depth": 4}}}
    with operated(tmp_path, config, workers=2) as proxy, ThreadPoolExecutor(4) as pool:
        proxy.reload()

        def search(body):
            return proxy.search(docs, body | {"fusion": "mine"}, headers={"connection": "close"})

        done = 0
        while len({line["pid"] for line in proxy.said("request")}) < 2:
            done += len(list(pool.map(search, [summed()] * 20)))
        search(summed(text="nothing"))
        proxy.search(docs, summed(vector=(1, 2, 3), fusion={"profile": "mine", "on_leg_failure": "degrade"}))
        proxy.refusal(docs, summed(vector=(1, 2, 3), fusion="mine"))
        proxy.search(docs, {"query": match()})
        until(lambda: len(proxy.said("request")) == done + 4)

        expected = {
            ("searches_total", "outcome=ok"): done + 1,
            ("searches_total", "outcome=partial"): 1,
            ("searches_total", "outcome=error"): 1,
            ("search_seconds_count", ""): done + 3,
            ("search_sub_requests_sum", ""): sum(line.get("sub_requests", 0) for line in proxy.log),
            ("legs_total", "leg=lexical,outcome=empty"): 1,
            ("legs_total", "leg=knn,outcome=failed"): 2,
            ("legs_total", "leg=knn,outcome=hits"): done + 1,
            ("leg_seconds_count", "leg=knn"): done + 1,
            # The legs find 4, 3, 2, 1 and 3, 2, 1, 5.
            ("leg_overlap_sum", ""): 0.75 * done,
        }
        for (name, labels), value in expected.items():
            labels = dict(pair.split("=") for pair in labels.split(",") if pair)
            assert [proxy.metric(name, profile="mine", **labels) for _ in range(3)] == [value] * 3, (name, labels)
        assert proxy.metric("requests_total", route="fused", status="200") == done + 2
        assert proxy.metric("requests_total", route="forwarded") == 1
        assert proxy.metric("requests_in_flight") == 1


def test_a_search_reports_as_many_sub_requests_as_the_cluster_gets(proxy, one_engine, docs):
    with tapping(one_engine.url) as tap:
        proxy.reload(upstream=tap.url, access_log=True)
        for body in (hybrid(), rrf(), summed(fusion="rrf")):
            tap.reset()
            proxy.search(docs, body, headers={"x-opaque-id": f"id-{id(body)}"})
            (line,) = until(lambda: [each for each in proxy.log if each.get("opaque_id") == f"id-{id(body)}"])  # noqa: B023
            assert line["sub_requests"] == len(tap.searches)
            assert {seen.headers["x-opaque-id"] for seen in tap.seen} == {line["opaque_id"]}
            assert (line["index"], line["endpoint"], line["status"], line["legs"]) == (
                *(docs, "_search", 200, ["lexical", "knn"]),
            )


def test_the_proxys_own_errors_carry_the_opaque_id(proxy, docs):
    response = urllib3.request(
        "POST", f"{proxy.url}/{docs}/_search", json=rrf(fusion="x"), headers={"x-opaque-id": "7"}
    )
    assert (response.status, response.headers["x-opaque-id"]) == (400, "7")


def searches_with_secrets(proxy, docs):
    named = {"standard": {"query": match(SECRET), "_name": SECRET}}
    calls = [
        {"body": summed(text=SECRET, fusion="auto")},
        {"body": {"retriever": {"rrf": {"retrievers": [named, {"knn": knn()}]}}}},
        {"body": summed(fusion="rrf", size=SECRET)},
        {"body": summed(fusion=SECRET)},
        {"body": {"query": match(f"broken {SECRET}")}},  # the embedder raises this text
        {"body": {"query": match(f"wide {SECRET}")}},
        {"body": {"query": match(), "post_filter": {"term": {"price": SECRET}}}},
        {"body": None, "params": {"q": SECRET}},
    ]
    for call in calls:
        try:
            proxy.search(docs, headers={"authorization": f"Basic {SECRET}", "cookie": SECRET}, **call)
        except Failed as error:
            assert error.status < 500 or SECRET not in str(error)  # noqa: PT017
    urllib3.request("GET", f"{proxy.url}/{docs}/_doc/{SECRET}?q={SECRET}", retries=False)


def test_credentials_and_query_text_stay_out_of_logs_and_metrics(proxy, node, docs):
    proxy.reload(upstream=node.url, access_log=True, **embedders.CONFIG)
    for fault in (None, "reset"):
        node.spoil(fault)
        searches_with_secrets(proxy, docs)
    node.spoil(None)
    assert proxy.said("did not fuse a search (degraded")
    assert proxy.said("no whole answer")
    assert SECRET not in json.dumps(proxy.log) + proxy.request("GET", "/_esfusion/metrics")


def test_spans_continue_the_callers_trace_into_the_cluster(tmp_path, one_engine, docs):
    sent = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector, tapping(one_engine.url) as tap:
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with operated(tmp_path, {"upstream": tap.url, **embedders.CONFIG}, env=env) as proxy:
            proxy.search(docs, {"query": match()}, headers={"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"})
            parents = [seen.headers["traceparent"].split("-")[1:3] for seen in tap.seen]
            searches_with_secrets(proxy, docs)
        collector.shutdown()  # the proxy has sent its spans on its way out

    assert SECRET.encode() not in b"".join(sent)
    batches = [each for data in sent for each in ExportTraceServiceRequest.FromString(data).resource_spans]
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    spans = {span.span_id.hex(): span for span in spans if span.trace_id.hex() == TRACE}
    (search,) = (span for span in spans.values() if span.name == "esfusion.search")
    assert spans[search.parent_span_id.hex()].parent_span_id.hex() == "b7ad6b7169203331"
    assert {each.key: each.value.string_value for each in search.attributes}["esfusion.profile"] == "auto"
    children = {name: span.name for name, span in spans.items() if span.parent_span_id == search.span_id}
    assert "esfusion.embedder" in children.values()
    assert sorted(parents) == sorted([TRACE, name] for name, kind in children.items() if kind in ("GET", "POST"))
    assert "esfusion" in str(batches[0].resource)
