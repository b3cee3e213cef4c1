"""Searches of an index whose vectors esfusion keeps: passages, and a change of model."""

import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from esfusion.search.passages import _best_of_all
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


def test_the_best_passages_of_all_hits_are_merged_and_their_scores_compare(shop, open_entry, way):
    shop.rule["passages"] = {"characters": 120, "overlap": 50}
    shop.create(LONG)
    shop.embed()
    body = {"query": match("flamingo budget approved"), "_source": False, "fusion": {"passages": 3, "floor": "none"}}
    response = open_entry(way).find(body)
    best = response["passages"]
    assert [set(each) for each in best] == [{"_index", "_id", "field", "start", "end", "text", "score"}] * 3
    assert all(LONG[each["_id"]][each["start"] : each["end"]] == each["text"] for each in best)
    assert ["budget was approved" in each["text"] for each in best] == [True, False, False]
    assert [each["score"] for each in best] == sorted((each["score"] for each in best), reverse=True)
    scores = {hit["_id"]: hit["_passages"][0]["score"] for hit in hits(response)}
    assert best[0]["score"] == scores["minutes"] > scores["notes"] > scores["other"]
    assert open_entry(way).find(body | {"post_filter": {"match_none": {}}})["passages"] == []
    assert open_entry(way).find(body | {"query": match("???")})["passages"] == []


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 40), st.integers(1, 12), st.floats(0, 1))), st.integers(1, 4)
)
def test_no_two_of_the_best_passages_overlap_and_each_is_its_documents_text(spans, wanted):
    text, found = string.ascii_letters, [{"_id": id_, "_passages": []} for id_ in range(2)]
    for id_, start, length, score in spans:
        place = {"field": "text", "start": start, "end": start + length}
        found[id_]["_passages"].append(place | {"text": text[start : start + length], "score": score})
    best = _best_of_all(found, wanted, 24)
    letters = [(each["_id"], letter) for each in best for letter in each["text"]]
    assert (len(set(letters)), len(best) <= wanted) == (len(letters), True)
    assert all(text[each["start"] : each["end"]][:24] == each["text"] for each in best)
    assert [each["score"] for each in best[:1]] == sorted(span[3] for span in spans)[-1:]


@one_engine
def test_passages_need_a_rule_that_has_them(shop, open_entry):
    shop.create(THREE)
    shop.embed()
    with pytest.raises(Failed, match="needs a rule for the index that has `passages`"):
        open_entry().find({"query": match("heater"), "fusion": {"passages": 3}})


@one_engine
def test_a_reranker_scores_each_passage_and_min_score_drops_the_others(shop, open_entry):
    shop.rule |= {"passages": {"characters": 20, "overlap": 0}, "text_fields": ["text", "notes"]}
    long = " And so it goes on." * 12
    shop.create(
        {
            "1": {"text": "A fox. \n The fox is quick.\n" + long},
            "2": {"text": "Fox."},
            "3": {"notes": "A fox, and it's big"},
        }
    )
    shop.embed()
    entry = open_entry(rerankers={"r": {"function": "tests.plugin:by_length"}})
    body = {"query": {"multi_match": {"query": "fox", "fields": ["*"]}}, "_source": ["text"], "min_score": 10}
    response = entry.find(body | {"fusion": {"rerank": {"with": "r"}, "passages": 5}})
    assert sorted(ids(response)) == ["1", "3"]
    assert {(each["_id"], each["text"]) for each in response["passages"]} == {
        ("1", "The fox is quick."),
        ("1", "And so it goes on."),
    }
    assert all(each["score"] == len(each["text"]) for each in response["passages"])
    assert "big" not in json.dumps(response)
    del body["min_score"]
    in_order = entry.find(body | {"fusion": {"rerank": {"with": "r"}, "passages": 5}, "sort": ["_doc"]})
    assert in_order["passages"][0]["score"] == 18


@one_engine
def test_each_passage_is_embedded_and_found_with_its_documents_title(shop, model, open_entry):
    shop.rule |= {"passages": {"characters": 120}, "text_fields": ["text", "title"]}
    manual = f"{FILLER} Descale it with vinegar. {FILLER}"
    shop.create({name: {"title": f"{name} manual", "text": manual} for name in ("Kettle", "Iron", "Steamer", "Urn")})
    shop.embed()
    assert all(" manual\n" in text for text in model.texts if text != "a")
    for name in ("Kettle", "Iron", "Steamer", "Urn"):
        query = {"multi_match": {"query": f"descale the {name}", "fields": ["title", "text"]}}
        (best,) = open_entry().find({"query": query, "fusion": {"passages": 1}})["passages"]
        assert (best["_id"], best["field"], "Descale" in best["text"]) == (name, "text", True)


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
