"""`embed_writes`: a write and its answer pass untouched, and its documents get their vectors."""

import gzip
import json
import random
import re
import threading
from contextlib import suppress

import elasticsearch.helpers
import opensearchpy.helpers
import pytest
import urllib3

from esfusion.vectors import writes
from tests.entries import Failed, ProxyEntry
from tests.indices import ids
from tests.vectors.common import THREE, one_engine, same_text, two_engines, wait_until

REFRESH = {"refresh": "true"}


@pytest.fixture(autouse=True)
def _embedding_writes(shop):
    shop.rule["embed_writes"] = True


def test_a_write_that_asks_for_a_refresh_is_found_by_meaning_once_it_is_answered(shop, model, open_entry, way):
    entry = open_entry(way)  # the first write makes the index
    for method, path, body, params, text in [
        ("PUT", "_doc/1", {"text": "heater"}, REFRESH, "heater"),
        ("POST", "_doc", {"text": "hose"}, {"refresh": "wait_for", "filter_path": "result"}, "hose"),
        ("PUT", "_create/a%2Fb", {"text": "socks"}, REFRESH | {"routing": "r"}, "socks"),
        ("POST", "_update/1", {"doc": {"text": "flamingo"}}, REFRESH, "flamingo"),
        ("POST", "_update/2", {"doc": {"text": "lamp"}, "doc_as_upsert": True}, REFRESH, "lamp"),
        ("POST", "_bulk", [{"index": {}}, {"text": "wool hat"}], REFRESH | {"filter_path": "errors"}, "wool hat"),
    ]:
        answer = entry.request(method, f"/{shop.name}/{path}", body, params)
        assert "filter_path" not in params or list(answer) == [params["filter_path"]]
        assert len(ids(entry.find(same_text(text)))) == 1, path
    model.reset()
    entry.request("POST", f"/{shop.name}/_update/1", {"doc": {"price": 5}}, REFRESH)
    assert (model.texts, shop.sources()["1"]) == ([], {"text": "flamingo", "price": 5})


@two_engines
def test_any_other_write_gets_its_vector_once_a_search_can_see_it(shop, open_entry, way):
    shop.create(name=f"{shop.name}-1", aliases={shop.name: {}})
    shop.rule["index"] = shop.name
    entry = open_entry(way)
    entry.request("POST", "/_bulk", [{"index": {"_index": shop.name, "_id": "1"}}, {"text": "heater"}])
    wait_until(lambda: entry.find({"size": 0}) and shop.entries())  # an async client works only while its loop runs

    shop.call("PUT", "_settings", {"refresh_interval": -1})
    entry.request("PUT", f"/{shop.name}/_doc/2", {"text": "hose"})
    entry.request("POST", f"/{shop.name}/_refresh")
    assert ids(entry.find(same_text("hose"))) == ["2"]


@pytest.mark.usually_on("opensearch")
def test_text_that_a_script_or_a_pipeline_makes_is_embedded(shop, open_entry):
    if not shop.engine.is_opensearch:
        pytest.skip("the local Elasticsearch has no ingest processors")
    shop.call("PUT", f"/_ingest/pipeline/{shop.name}", {"processors": [{"set": {"field": "text", "value": "piped"}}]})
    try:
        shop.create(THREE)
        entry = open_entry()
        entry.request("PUT", f"/{shop.name}/_doc/4", {}, REFRESH | {"pipeline": shop.name})
        entry.request("POST", f"/{shop.name}/_update/1", {"script": "ctx._source.text += ' oil'"}, REFRESH)
        assert shop.model.texts == ["piped", "kerosene heater oil"]
    finally:
        shop.call("DELETE", f"/_ingest/pipeline/{shop.name}")


@two_engines
def test_the_official_bulk_helpers(shop, open_entry):
    shop.create()
    helpers, client = opensearchpy.helpers if shop.engine.is_opensearch else elasticsearch.helpers, open_entry().client
    actions = [{"_index": shop.name, "_id": str(n), "text": f"item {n}"} for n in range(300)]
    assert helpers.bulk(client, actions, chunk_size=120) == (300, [])
    client.indices.refresh(index=shop.name)
    assert (shop.is_all_fresh(), len(shop.model.texts)) == (True, 300)


@two_engines
def test_random_writes_get_what_a_twin_without_esfusion_gets(shop, open_entry, way):
    twin, rng = f"twin-{shop.name}", random.Random(0)
    shop.create()
    shop.create(name=twin)
    entries = {shop.name: open_entry(way), twin: ProxyEntry(shop.engine.url)}

    def item():
        about, text = (
            {"_id": str(rng.randrange(6))},
            {"text": f"item {rng.randrange(9)}", "price": rng.choice([1, "x"])},
        )
        kinds = [
            [{"index": about}, text],
            [{"create": about}, text],
            [{"update": about}, {"doc": text}],
            [{"delete": about}],
        ]
        return rng.choice([*kinds, [{"index": about | {"version": 3, "version_type": "external_gte"}}, text]])

    def outcome(index, lines):
        answer = entries[index].request(
            "POST", f"/{index}/_bulk", lines, REFRESH | {"filter_path": "-took,-**.index_uuid"}
        )
        return json.dumps(answer).replace(index, "INDEX")

    try:
        for _ in range(8):
            lines = [json.dumps(line).encode() for _ in range(6) for line in item()]
            assert outcome(shop.name, lines) == outcome(twin, lines)
            assert set(shop.states().values()) <= {"fresh"}
        with pytest.raises(Failed, match="version_conflict"):
            entries[shop.name].request("PUT", f"/{shop.name}/_doc/x", {}, {"if_seq_no": "1", "if_primary_term": "1"})
    finally:
        shop.call("DELETE", f"/{twin}")


@one_engine
def test_the_proxy_passes_the_bytes_of_a_write_and_of_its_answer(shop, open_entry, tap):
    shop.create()
    body = gzip.compress(b'{"index": {"_id": 1}}\n{"text" : "hose", "price": 1.10}\n')
    headers = {"content-type": "application/x-ndjson", "content-encoding": "gzip", "accept-encoding": "gzip"}
    url = f"{open_entry('proxy', tap.url).url}/{shop.name}/_bulk?refresh&pretty"
    response = urllib3.request("POST", url, body=body, headers=headers)
    assert [seen.body for seen in tap.seen if seen.path == f"/{shop.name}/_bulk"] == [body]
    assert b'"errors" : false' in response.data
    assert shop.is_all_fresh()


@one_engine
def test_a_write_outlives_the_model_and_the_vector_index_and_embed_repairs_it(shop, model, open_entry, tap, caplog):
    shop.create(THREE)
    shop.embed()
    entry = open_entry(url=tap.url)
    model.go_down()
    assert entry.request("PUT", f"/{shop.name}/_doc/1", {"text": "flamingo"}, REFRESH)["result"] == "updated"
    assert "1 written documents have no vector" in caplog.text
    model.reset()
    tap.before = lambda seen: "esfusion-vectors" in seen.path and 1 / 0  # which breaks the connection
    assert entry.request("PUT", f"/{shop.name}/_doc/4", {"text": "hat"}, REFRESH)["result"] == "created"
    tap.before = None
    assert ids(entry.find(same_text("kerosene heater"))) == []
    shop.embed()
    assert shop.is_all_fresh()


@one_engine
def test_only_the_first_write_waits_for_a_hung_model(shop, model, open_entry):
    shop.create()
    shop.embedders["one"]["timeout"], answer = 0.2, threading.Event()
    entry, asked = open_entry(), []
    model.before = lambda texts: asked.append(texts) or (answer.wait(30) and None)
    try:
        for number in range(20):
            entry.request("PUT", f"/{shop.name}/_doc/{number}", {"text": f"item {number}"}, REFRESH)
        assert 0 < len(asked) < 10
    finally:
        answer.set()


@one_engine
def test_the_queue_is_bounded(shop, open_entry, monkeypatch, caplog):
    monkeypatch.setattr(writes, "MOST_WAITING", 5)
    shop.create(settings={"refresh_interval": -1})
    entry = open_entry()
    entry.request("POST", f"/{shop.name}/_bulk", [{"index": {}}, {"text": "hose"}] * 8)
    entry.request("POST", f"/{shop.name}/_refresh")
    assert (len(shop.entries()), "3 written documents have no vector" in caplog.text) == (5, True)


@one_engine
def test_a_write_whose_caller_leaves_gets_its_vector_and_one_in_yaml_is_counted(shop, open_entry):
    shop.create()
    proxy = open_entry("proxy")
    url = f"{proxy.url}/{shop.name}/_doc"
    shop.call("PUT", "_settings", {"refresh_interval": "2s"})
    with suppress(urllib3.exceptions.ReadTimeoutError):
        urllib3.request("PUT", f"{url}/1?refresh=wait_for", json={"text": "hose"}, timeout=0.1, retries=False)
    wait_until(shop.entries)

    def missed():
        return float(
            re.search(r"\nesfusion_writes_without_vector_total (\S+)", proxy.request("GET", "/_esfusion/metrics"))[1]
        )

    before = missed()
    assert urllib3.request("PUT", f"{url}/2?format=yaml", json={"text": "hat"}).status == 201
    assert missed() == before + 1


@one_engine
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_an_answer_that_is_too_large_to_read_passes_whole(shop, open_entry, encoding):
    shop.create()
    body = b'{"delete": {"_id": "%s"}}\n' % (b"x" * 500) * 15_000
    headers = {"content-type": "application/x-ndjson", "accept-encoding": encoding}
    response = urllib3.request(
        "POST", f"{open_entry('proxy').url}/{shop.name}/_bulk", body=body, headers=headers, timeout=60
    )
    assert len(response.json()["items"]) == 15_000
