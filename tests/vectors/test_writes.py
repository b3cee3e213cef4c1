"""`embed_writes`: a write has its document's vector, or none, and otherwise does what it would do anyway."""

import gzip
import json
import random
import threading

import elasticsearch.helpers
import opensearchpy.helpers
import pytest

import esfusion
from benchmarks.embedding_service import vector_of
from esfusion.routing import writes
from tests.entries import Failed, http
from tests.indices import vector_field

one_engine = pytest.mark.usually_on("elasticsearch")
with_scripts = pytest.mark.usually_on("opensearch")
OWN = [1.0] * 16


@pytest.fixture
def open_entry(shop, connect):
    shop.rule["embed_writes"] = True

    def open_entry(way="sync", url=None):
        entry = connect(way, url or shop.engine.url, shop.engine.is_opensearch, shop.config)
        entry.write = lambda method, path, body, **params: entry.request(method, f"/{shop.name}/{path}", body, params)
        return entry

    return open_entry


def statuses(response):
    return [(kind, each["_id"], each["status"]) for item in response["items"] for kind, each in item.items()]


def test_each_kind_of_write_gets_its_vector_and_pays_once(shop, model, open_entry, way):
    shop.create()
    entry = open_entry(way)
    assert entry.write("PUT", "_doc/1", {"text": "kerosene heater"})["result"] == "created"
    entry.write("PUT", "_create/2", {"text": "hose"})
    entry.write("POST", "_doc", {"text": "socks"})
    entry.write("POST", "_update/1", {"doc": {"text": "Pink Garden Flamingo"}})
    entry.write("POST", "_update/4", {"doc": {"text": "hat"}, "doc_as_upsert": True})
    entry.write("POST", "_update/5", {"doc": {"price": 1}, "upsert": {"text": "scarf"}})
    assert list(shop.states().values()) == ["fresh"] * 5

    model.reset()
    entry.write("POST", "_update/1", {"doc": {"price": 9}})
    entry.write("PUT", "_doc/2", {"text": "hose", "price": 2})
    assert entry.write("POST", "_update/4", {"doc": {"text": "hat"}})["result"] == "noop"
    for method, path, body, status in [
        ("PUT", "_create/2", b"{", 400),
        ("POST", "_update/0", {"doc": {"text": "x"}}, 404),
    ]:
        with pytest.raises(Failed) as caught:
            entry.write(method, path, body)
        assert caught.value.status == status
    shop.embed()
    assert model.texts == []
    assert shop.is_all_fresh()


def test_a_bulk_keeps_its_order_and_statuses_and_leaves_other_indices_alone(shop, open_entry, way):
    shop.create({"old": "old"}, mappings={"properties": {"text": {"type": "text"}, "price": {"type": "integer"}}})
    shop.rule["index"] = shop.name
    shop.create(name=(other := f"{shop.name}-other"))
    lines = [
        *({"index": {"_id": "1", "version": 5, "version_type": "external"}}, {"text": "first"}),
        *({"index": {"_id": "1", "version": 4, "version_type": "external"}}, {"text": "too late"}),
        *({"create": {"_id": "old"}}, {"text": "exists"}),
        *({"index": {"_index": other, "_id": "2"}}, {"text": "theirs"}),
        *({"index": {"_id": "3"}}, {"text": "bad", "price": "x"}),
        *({"index": {"_id": "4"}}, {"text": "poison"}),
        *({"index": {"_id": "5"}}, {"text": "five"}, {"update": {"_id": "5"}}, {"doc": {"text": "fifth"}}),
        {"delete": {"_id": "old"}},
    ]
    response = open_entry(way).write("POST", "_bulk", lines)
    assert [status for _, _, status in statuses(response)] == [201, 409, 409, 201, 400, 201, 201, 200, 200]
    assert response["errors"] is True
    assert shop.states() == {"1": "fresh", "4": "missing", "5": "fresh"}
    assert shop.call("GET", "_doc/1")["_version"] == 5
    assert shop.call("GET", f"/{other}/_doc/2")["_source"] == {"text": "theirs"}


@pytest.mark.usually_on("elasticsearch", "opensearch")
def test_the_official_bulk_helpers(shop, open_entry, monkeypatch):
    monkeypatch.setattr(writes, "_BATCH_ITEMS", 7)
    shop.create()
    kind, helpers = ("OpenSearch", opensearchpy) if shop.engine.is_opensearch else ("Elasticsearch", elasticsearch)
    with getattr(esfusion, kind)(shop.engine.url, fusion_config=shop.config_file) as client:
        actions = [{"_index": shop.name, "_id": n, "text": f"item {n}"} for n in range(30)]
        assert helpers.helpers.bulk(client, actions, chunk_size=20) == (30, [])
        updates = [{"_index": shop.name, "_id": n, "_op_type": "update", "doc": {"text": f"new {n}"}} for n in range(9)]
        assert all(ok for ok, _ in helpers.helpers.parallel_bulk(client, updates, chunk_size=3))
    assert list(shop.states().values()) == ["fresh"] * 30


@one_engine
def test_a_vector_that_the_caller_gives_is_kept_but_one_that_it_sends_back_is_not(shop, model, open_entry):
    shop.create()
    entry = open_entry()
    for id_ in "234":
        entry.write("PUT", f"_doc/{id_}", {"text": "heater"})
    entry.write("PUT", "_doc/1", {"text": "mine", "vec": OWN})
    entry.write("POST", "_update/2", {"doc": {"text": "mine too", "vec": OWN}})
    read = shop.sources()["3"]
    entry.write("PUT", "_doc/3", read | {"text": "flamingo"})
    entry.write("PUT", "_doc/4", read | {"text": "edited", "vec": OWN})
    shop.embed()
    assert [shop.sources()[id_]["vec"] for id_ in "124"] == [OWN] * 3
    assert shop.states()["3"] == "fresh"
    assert set(model.texts) == {"a", "heater", "flamingo"}


@with_scripts
def test_a_write_outlives_the_model_without_a_stale_vector_and_embed_repairs_it(shop, model, open_entry):
    shop.create(dict.fromkeys("1234", "heater"))
    shop.embed()
    entry, read = open_entry(), shop.sources()["1"]
    model.go_down()
    entry.write("PUT", "_doc/1", read | {"text": "one"})
    entry.write("POST", "_update/2", {"doc": {"text": "two"}})
    entry.write("POST", "_update/3", {"script": "ctx._source.text = 'three'"})
    entry.write("PUT", "_doc/4", {"text": "heater", "price": 1})
    assert shop.states() == dict.fromkeys("123", "missing") | {"4": "fresh"}
    model.reset()
    shop.embed()
    assert shop.is_all_fresh()


@one_engine
def test_a_write_does_not_wait_for_a_hung_model(shop, model, open_entry):
    shop.create({"1": "heater"})
    shop.embed()
    shop.embedders["one"]["timeout"] = 0.05
    model.before = lambda texts: release.wait(30) and None
    release = threading.Event()
    try:
        open_entry().write("POST", "_update/1", {"doc": {"text": "flamingo"}})
    finally:
        release.set()
    assert shop.states() == {"1": "missing"}


@with_scripts
def test_text_that_a_script_or_a_pipeline_makes_is_embedded_before_the_answer(shop, model, open_entry):
    shop.call("PUT", f"/_ingest/pipeline/{shop.name}", {"processors": [{"uppercase": {"field": "text"}}]})
    shop.create({"1": "heater"})
    shop.embed()
    entry = open_entry()
    answer = entry.write("POST", "_update/1", {"script": "ctx._source.text += ' flamingo'"})
    entry.write("PUT", "_doc/2", {"text": "quiet"}, pipeline=shop.name, version=7, version_type="external")
    shop.call("DELETE", f"/_ingest/pipeline/{shop.name}")
    assert shop.is_all_fresh()
    assert shop.call("GET", "_doc/2")["_version"] == 7
    condition = {"if_seq_no": answer["_seq_no"], "if_primary_term": answer["_primary_term"]}
    entry.write("POST", "_update/1", {"script": "ctx._source.price = 1"}, **condition)
    assert model.texts == ["a", "heater", "heater flamingo", "QUIET"]


@one_engine
def test_an_update_of_one_text_field_meets_someone_elses_of_another(shop, open_entry, tap):
    shop.rule["text_fields"] = ["title", "text"]
    shop.create({"1": {"title": "a", "text": "b"}})
    shop.embed()

    def meanwhile(seen):
        if "_update" in seen.path:
            shop.call("POST", "_update/1", {"doc": {"text": "theirs"}})

    tap.before = meanwhile
    open_entry(url=tap.url).write("POST", "_update/1", {"doc": {"title": "ours"}})
    assert shop.sources()["1"]["vec"] == pytest.approx(vector_of("ours theirs"))


@one_engine
def test_the_vector_that_another_config_keeps_does_not_outlive_its_text(shop, open_entry):
    shop.create({"1": "heater", "2": "hose"})
    first = dict(shop.rule)
    shop.rule |= {"embedder": "two", "vector_field": "next"}
    shop.embed()
    shop.rule = first
    entry = open_entry()
    entry.write("POST", "_update/1", {"doc": {"text": "flamingo"}})
    entry.write("POST", "_update/2", {"doc": {"text": "hose"}})
    assert shop.states("next", "two") == {"1": "missing", "2": "fresh"}


@one_engine
def test_a_vector_that_the_cluster_refuses_does_not_cost_the_write(shop, open_entry):
    only_unit_vectors = vector_field(shop.engine, 16) | {"similarity": "dot_product"}
    shop.create(mappings={"properties": {"vec": only_unit_vectors}})
    assert statuses(open_entry().write("POST", "_bulk", [{"index": {"_id": "1"}}, {"text": "x y"}])) == [
        ("index", "1", 201)
    ]
    assert shop.states() == {"1": "missing"}


@one_engine
def test_an_index_that_the_write_makes_and_an_alias_with_routing(shop, open_entry):
    entry = open_entry()
    entry.write("PUT", "_doc/1", {"text": "first"})
    assert shop.is_all_fresh()
    shop.create(settings={"number_of_shards": 4}, name=f"{shop.name}-4", aliases={f"{shop.name}-r": {"routing": "r"}})
    for _ in range(2):
        entry.request("PUT", f"/{shop.name}-r/_doc/1", {"text": "routed"})
    assert shop.model.texts.count("routed") == 1


@one_engine
def test_a_caller_who_may_not_read_the_mapping_leaves_no_stale_vector(shop, open_entry, tap):
    shop.create({"1": "heater"})
    shop.embed()
    tap.before = lambda seen: "_update" not in seen.path and (403, {"error": "no"})
    open_entry(url=tap.url).write("POST", "_update/1", {"doc": {"text": "flamingo"}})
    assert shop.states() == {"1": "missing"}


@one_engine
def test_random_bulks_do_what_they_do_without_esfusion(shop, open_entry):
    shop.rule |= {"index": shop.name, "text_fields": ["title", "text"]}
    shop.create()
    shop.create(name=(plain := f"{shop.name}-plain"))
    entry, rng = open_entry(), random.Random(1)

    def doc():
        return {
            key: rng.choice(["x", "y", "z z", None]) for key in rng.sample(["title", "text", "tag"], rng.randint(1, 3))
        }

    for _ in range(25):
        lines = []
        for kind in rng.choices(["index", "create", "update", "update", "delete"], k=8):
            update = {"doc": doc(), **rng.choice([{}, {"doc_as_upsert": True}, {"upsert": doc()}])}
            lines += [{kind: {"_id": rng.choice("1234")}}, *{"delete": [], "update": [update]}.get(kind, [doc()])]
        assert statuses(entry.write("POST", "_bulk", lines)) == statuses(shop.call("POST", f"/{plain}/_bulk", lines))
        for id_, source in shop.sources().items():
            text = " ".join(filter(None, (source.get("title"), source.get("text"))))
            assert source.pop("vec", None) == (pytest.approx(vector_of(text)) if text else None), lines
            source.pop("vec_fingerprint", None)
            assert source == shop.call("GET", f"/{plain}/_doc/{id_}")["_source"]


@one_engine
def test_vectors_do_not_make_a_request_too_large_for_the_cluster(shop, open_entry, tap, monkeypatch):
    monkeypatch.setattr(writes, "_SENT_BYTES", 3000)
    shop.rule["passages"] = {"characters": 20}
    shop.create()
    tap.before = lambda seen: seen.path.endswith("_bulk") and len(seen.body) > 3000 and (413, {})
    texts = ["Short."] * 20 + ["Many passages. " * 40, "Short."]
    lines = [line for n, text in enumerate(texts) for line in ({"index": {"_id": n}}, {"text": text})]
    response = open_entry(url=tap.url).write("POST", "_bulk", lines)
    assert (response["errors"], statuses(response)) == (False, [("index", str(n), 201) for n in range(22)])
    assert [id_ for id_, source in shop.sources().items() if "vec" not in source] == ["20"]
    status, printed = shop.command("embed", "--url", tap.url)
    assert (status, "id '20', has no vector: the cluster refused it: with its vectors" in printed) == (1, True)


def large_bulk(*runs):
    """Returns a body with this many documents of 100 kB for each index in turn."""
    names = [name for name, count in runs for _ in range(count)]
    lines = [
        ({"index": {"_index": name, "_id": n}}, {"text": f"item {n}", "pad": " " * 100_000})
        for n, name in enumerate(names)
    ]
    return b"".join(json.dumps(line).encode() + b"\n" for pair in lines for line in pair)


@pytest.fixture
def proxied(shop, open_entry):
    """The proxy's URL, and the name of an index without a rule."""
    shop.rule["index"] = shop.name
    for name in (shop.name, f"{shop.name}-other"):
        shop.create(name=name, mappings={"dynamic": False})
    return open_entry("proxy").url, name


@one_engine
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_large_bulk_goes_through_the_proxy_in_parts(shop, proxied, is_compressed):
    url, other = proxied
    body, headers = large_bulk((other, 50), (shop.name, 50)), {}
    if is_compressed:
        body, headers = gzip.compress(body[:999], 1) + gzip.compress(body[999:], 1), {"content-encoding": "gzip"}
    response = http(url, "POST", "/_bulk", body, {"filter_path": "errors,items.*._id"}, headers)
    assert response == {"errors": False, "items": [{"index": {"_id": str(n)}} for n in range(100)]}
    assert list(shop.states().values()) == ["fresh"] * 50


@one_engine
def test_a_malformed_bulk_is_refused_whole_or_from_the_part_that_is(shop, proxied):
    url, other = proxied
    for body in (large_bulk((shop.name, 1)) + b"{nonsense\n", large_bulk((other, 50)) + b"{nonsense\n"):
        with pytest.raises(Failed, match="400"):
            http(url, "POST", "/_bulk", body)
    shop.call("POST", f"/{shop.name}*/_refresh")
    assert shop.call("GET", f"/{shop.name}*/_count")["count"] == 0
    found = statuses(http(url, "POST", "/_bulk", large_bulk((shop.name, 60)) + b"{nonsense\n"))
    assert [id_ for _, id_, _ in found] == [str(n) for n in range(60)]
    assert {id_ for _, id_, status in found if status == 201} == shop.states().keys() != {id_ for _, id_, _ in found}
