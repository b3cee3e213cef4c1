"""Searches of an index whose vectors esfusion keeps: passages, and a change of model."""

import json

import pytest

from tests.embedders import read_by_reranker
from tests.entries import Failed
from tests.indices import hits, ids, match
from tests.vectors.common import THREE, one_engine

FILLER = " ".join(f"Nothing of note happened on day {n}." for n in range(30))
LONG = {
    "minutes": f"{FILLER} The flamingo budget was approved. {FILLER}",
    "notes": f"A flamingo flew by \U0001f9a9. {FILLER}",
    "other": FILLER,
}


def shown(response):
    return {key for hit in hits(response) for key in hit.get("_source", {})}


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
    entry, count = open_entry(), next(len(each.vectors()) for each in shop.entries() if each.id == "notes")
    model.reset()
    entry.request(
        "POST",
        f"/{shop.name}/_update/notes",
        {"doc": {"text": "Zebras came first. " + LONG["notes"]}},
        {"refresh": "true"},
    )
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
    assert sorted(model.texts) == sorted(THREE.values())
    profiles = {"new": {"profile": "auto", "vector_field": "next"}}
    entry = open_entry(profiles=profiles)
    entry.request("PUT", f"/{shop.name}/_doc/4", {"text": "flamingo"}, {"refresh": "true"})
    assert shop.is_all_fresh()
    assert shop.is_all_fresh(field="next", model="two")

    for field in ("vec", "next"):  # with the wrong model's query, no vector would be the same as the query's
        nearest = {"method": "combsum", "normalize": "none", "weights": [0, 1], "vector_field": field}
        response = entry.find({"query": match("flamingo"), "fusion": nearest})
        assert (hits(response)[0]["_score"], shown(response)) == (pytest.approx(1, abs=1e-3), {"text"})
    with pytest.raises(Failed, match=r"vector_field.*valid choices: vec, next"):
        entry.find({"query": match("flamingo"), "fusion": {"vector_field": "text"}})

    trial = {"type": "interleave", "index": "kept-*", "arms": ["auto", "new"], "log": str(tmp_path / "log.jsonl")}
    model.reset()
    assert "2" in ids(
        open_entry(profiles=profiles, experiments={"models": trial}).find({"query": match(f"hose {shop.name} x")})
    )
    assert model.models == {"one", "two"}

    shop.more = {"profiles": profiles}
    (queries := tmp_path / "queries.txt").write_text(f"flamingo\nhose {shop.name}\n")  # one that no cache holds
    model.reset()
    status, printed = shop.command("compare", queries, "--profiles", "auto,new")
    assert (status, model.models) == (0, {"one", "two"}), printed
