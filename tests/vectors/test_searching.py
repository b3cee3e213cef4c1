"""Searches of an index whose vectors esfusion keeps: hidden fields, passages, and a change of model."""

import json
import re
import time

import pytest

from benchmarks.embedding_service import vector_of
from tests.embedders import read_by_reranker
from tests.entries import Failed
from tests.indices import hits, ids, match, point_in_time, vector_field

one_engine = pytest.mark.usually_on("elasticsearch")
THREE = {"1": "kerosene heater", "2": "garden hose", "3": "wool socks"}
FILLER = " ".join(f"Nothing of note happened on day {n}." for n in range(30))
LONG = {
    "minutes": f"{FILLER} The flamingo budget was approved. {FILLER}",
    "notes": f"A flamingo flew by \U0001f9a9. {FILLER}",
    "other": FILLER,
}


@pytest.fixture
def open_entry(shop, connect):
    def open_entry(way="sync", **more):
        entry = connect(way, shop.engine.url, shop.engine.is_opensearch, shop.config | more)
        entry.find = lambda body, **params: entry.search(shop.name, body, params)
        return entry

    return open_entry


def shown(response):
    return {key for hit in hits(response) for key in hit.get("_source", {})}


def test_own_fields_stay_out_of_hits_unless_they_are_named(shop, open_entry, way):
    fields = {"text": {"type": "text"}, "kind": {"type": "keyword"}}
    shop.create({id_: {"text": text, "kind": "a"} for id_, text in THREE.items()}, mappings={"properties": fields})
    shop.embed()
    entry, plain = open_entry(way), {"text", "kind"}
    for query in ({"query": match("heater")}, {"query": match("heater"), "fusion": "native"}, {}):
        for body, params, expected in [
            ({}, {}, plain),
            ({"_source": True}, {}, plain),
            ({"_source": "*"}, {}, plain),
            ({"_source": {"excludes": "kind"}}, {}, {"text"}),
            ({"_source": ["text", "vec"]}, {}, {"text", "vec"}),
            ({"_source": ["vec*"]}, {}, {"vec", "vec_fingerprint"}),
            ({"_source": False}, {}, set()),
            ({"stored_fields": []}, {}, set()),
            ({}, {"_source_excludes": "kind"}, {"text"}),
            ({}, {"_source": "true"}, plain),
            ({}, {"_source": "vec"}, {"vec"}),
        ]:
            assert shown(entry.find(query | body, **params)) == expected, (query, body, params)
    assert shown(entry.request("GET", f"/{shop.name}/_search")) == plain
    with point_in_time(shop.engine, shop.name) as pit:
        assert shown(entry.search("", {"pit": pit})) == plain
    inner = {"aggs": {"top_hits": {"top_hits": {}}}, "collapse": {"field": "kind", "inner_hits": {"name": "all"}}}
    several = entry.request(
        "POST", "/_msearch", [{"index": shop.name}, inner, {"index": shop.name}, {"query": match("hose")}]
    )
    assert [each["status"] for each in several["responses"]] == [200, 200]
    assert "vec" not in json.dumps(several)


@one_engine
def test_an_application_that_wrote_its_own_vectors_keeps_seeing_them(shop, open_entry):
    docs = {id_: {"text": text, "vec": vector_of(text)} for id_, text in THREE.items()}
    shop.create(docs, mappings={"properties": {"text": {"type": "text"}, "vec": vector_field(shop.engine, 16)}})
    shop.call("POST", "_refresh")
    assert shown(open_entry().find({"query": match("hose")})) == shown(open_entry().find({})) == {"text", "vec"}
    shop.embed()
    assert shown(open_entry(access_log=True).find({})) == {"text", "vec"}  # a new client, which remembers nothing


def test_a_document_ranks_by_its_best_passage_and_shows_its_best_ones(shop, model, open_entry, way):
    shop.rule["passages"] = {"characters": 80, "overlap": 0, "per_hit": 2}
    shop.create(LONG)
    shop.embed()
    entry = open_entry(way)
    response = entry.find({"query": match("flamingo budget approved"), "fusion": {"floor": "none"}})
    assert (ids(response)[0], shown(response)) == ("minutes", {"text"})
    for hit in hits(response):
        first, second = hit["_passages"]
        assert 1 >= first["score"] >= second["score"] >= 0
        assert all(hit["_source"]["text"][each["start"] : each["end"]] == each["text"] for each in (first, second))
        assert ("flamingo" in first["text"]) == (hit["_id"] != "other")
        assert "_seq_no" not in hit
    by_meaning = {"method": "combsum", "weights": [0, 1], "floor": "none"}
    assert ids(entry.find({"query": match("flamingo budget approved"), "fusion": by_meaning}))[0] == "minutes"
    only_notes = {"bool": {"must": match("budget"), "filter": {"ids": {"values": ["notes"]}}}}
    (hit,) = hits(entry.find({"query": only_notes, "fusion": {"floor": "none"}, "_source": False}))
    assert (hit["_id"], len(hit["_passages"]), "_source" in hit) == ("notes", 2, False)


@one_engine
def test_only_changed_passages_are_embedded_again_and_a_stale_one_is_never_shown(shop, model, open_entry):
    shop.rule |= {"passages": {"characters": 120}, "embed_writes": True}
    shop.create(LONG)
    shop.embed()
    entry, count = open_entry(), len(shop.sources()["notes"]["vec"])
    model.reset()
    entry.request("POST", f"/{shop.name}/_update/notes", {"doc": {"text": "Zebras came first. " + LONG["notes"]}})
    shop.call("POST", "_update/other", {"doc": {"text": "A heron stood there. " + FILLER}}, refresh="true")
    assert 0 < len(model.texts) < count / 2

    (hit, *_) = hits(entry.find({"query": match("heron")}))
    assert hit["_passages"][0]["text"].startswith("A heron stood there.")
    model.reset()
    shop.embed()
    assert 0 < len([text for text in model.texts if "day" in text]) < count / 2


@one_engine
def test_passages_outlive_the_model_and_are_never_those_of_a_later_document(shop, model, connect, tap):
    shop.rule["passages"] = {"characters": 80}
    shop.create(LONG)
    shop.embed()
    assert "minutes" in shop.command("search", "flamingo budget")[1]
    entry = connect("sync", tap.url, shop.engine.is_opensearch, shop.config)
    model.go_down()

    def meanwhile(seen):
        if b'"ids"' in seen.body:
            shop.call("PUT", "_doc/minutes", {"text": "Another tenant's budget."}, refresh="true")

    tap.before = meanwhile
    response = entry.search(shop.name, {"query": match("the budget")})
    assert response["fusion"]["failed_legs"] == ["knn"]
    assert "budget was approved" in hits(response)[0]["_passages"][0]["text"]
    assert "tenant" not in json.dumps(response)


@one_engine
def test_a_reranker_reads_the_best_passages(shop, open_entry):
    shop.rule["passages"] = {"characters": 80, "per_hit": 1}
    shop.create(LONG)
    shop.embed()
    entry = open_entry(rerankers={"r": {"function": "tests.embedders:noting_reranker"}})
    response = entry.find({"query": match("flamingo"), "fusion": {"rerank": {"with": "r"}}})
    assert sorted(read_by_reranker) == sorted(hit["_passages"][0]["text"] for hit in hits(response))


@one_engine
def test_a_second_model_is_kept_beside_the_first_and_chosen_by_a_profile(shop, model, open_entry, tmp_path):
    shop.create(THREE)
    shop.embed()
    shop.rule |= {"also": [{"embedder": "two", "vector_field": "next"}], "embed_writes": True}
    model.reset()
    shop.embed()
    assert sorted(model.texts) == sorted(["a", *THREE.values()])
    profiles = {"new": {"profile": "auto", "vector_field": "next"}}
    entry = open_entry(profiles=profiles)
    entry.request("PUT", f"/{shop.name}/_doc/4", {"text": "flamingo"})
    assert shop.is_all_fresh()
    assert shop.is_all_fresh(field="next", model="two")

    for field in ("vec", "next"):  # with the wrong model's query, no vector would be the same as the query's
        nearest = {"method": "combsum", "normalize": "none", "weights": [0, 1], "vector_field": field}
        response = entry.find({"query": match("flamingo"), "fusion": nearest})
        assert (hits(response)[0]["_score"], shown(response)) == (pytest.approx(1, abs=1e-4), {"text"})
    with pytest.raises(Failed, match=r"vector_field.*valid choices: vec, next"):
        entry.find({"query": match("flamingo"), "fusion": {"vector_field": "text"}})

    trial = {"type": "interleave", "index": "kept-*", "arms": ["auto", "new"], "log": str(tmp_path / "log.jsonl")}
    model.reset()
    assert "2" in ids(open_entry(profiles=profiles, experiments={"models": trial}).find({"query": match("green hose")}))
    assert model.models == {"one", "two"}

    shop.more = {"profiles": profiles}
    (queries := tmp_path / "queries.txt").write_text(f"flamingo\nhose {shop.name}\n")  # one that no cache holds
    model.reset()
    status, printed = shop.command("compare", queries, "--profiles", "auto,new")
    assert (status, model.models) == (0, {"one", "two"}), printed


@one_engine
def test_a_query_is_not_held_against_another_models_vectors(shop, model, open_entry):
    shop.create(THREE)
    shop.embed()
    shop.rule["embedder"] = "two"
    entry = open_entry()
    model.reset()
    response = entry.find({"query": match("hose")})
    assert (ids(response), response["fusion"]["failed_legs"]) == (["2"], ["knn"])
    neural = {
        "knn": {
            "field": "vec",
            "k": 3,
            "query_vector_builder": {"text_embedding": {"model_id": "two", "model_text": "x"}},
        }
    }
    for body in ({"query": match("hose"), "fusion": "auto"}, neural):
        with pytest.raises(Failed, match="holds vectors of another model"):
            entry.find(body)
    assert model.texts == []
    shop.embed()
    time.sleep(1)  # for which the answer is remembered
    assert len(hits(entry.find({"query": match("hose"), "fusion": {"floor": "none"}}))) == 3


def test_a_cluster_that_forbids_expensive_queries_is_fused(shop, connect, tap):
    """Other tests share the cluster, so its setting is left alone, and the tap refuses what it would."""

    def refuse_expensive_queries(seen):
        if re.search(rb'"(prefix|wildcard|regexp|fuzzy|fuzziness|script)":|"range":\{"vec_', seen.body):
            return 400, {"error": {"type": "exception", "reason": "search.allow_expensive_queries is false"}}
        return None

    shop.create(THREE)
    shop.embed()
    tap.before = refuse_expensive_queries
    body = {"query": match("hose"), "fusion": {"profile": "auto", "floor": "none"}}
    assert len(hits(connect("sync", tap.url, shop.engine.is_opensearch, shop.config).search(shop.name, body))) == 3
    shop.rule["embedder"] = "two"
    refusal = connect("sync", tap.url, shop.engine.is_opensearch, shop.config).refusal(shop.name, body)
    assert "holds vectors of another model" in str(refusal)
