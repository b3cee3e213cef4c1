"""An index whose documents hold esfusion's vectors. The release before vector indices embedded the fixture."""

import json
import re
from pathlib import Path

import pytest

from tests.entries import Failed
from tests.indices import hits, ids, match, point_in_time, vector_field
from tests.services import replaced
from tests.vectors.common import one_engine, same_text

STORED = json.loads((Path(__file__).parents[1] / "fixtures" / "index-with-fingerprint-1.json").read_text())


@pytest.fixture(autouse=True)
def _embedded_before(shop):
    mappings = replaced(
        STORED["mappings"], lambda each: vector_field(shop.engine, 16, "cosine") if "dims" in each else each
    )
    mappings["properties"]["kind"] = {"type": "keyword"}
    documents = {id_: source | {"kind": "a"} for id_, source in STORED["documents"].items()}
    shop.create(documents, {"index.knn": True} if shop.engine.is_opensearch else {}, mappings)
    shop.rule |= STORED["rule"]


def shown(response):
    return {key for hit in hits(response) for key in hit.get("_source", {})}


def test_its_vectors_serve_until_embed_has_copied_all_of_them_without_the_model(shop, model, open_entry):
    shop.call("POST", "_update/2", {"doc": {"text": "pink flamingo"}}, refresh="true")
    passages = {"query": match("flamingo budget"), "fusion": {"vector_field": "parts", "floor": "none"}}
    before, footprint = open_entry().find(passages), shop.footprint()
    assert "budget was approved" in hits(before)[0]["_passages"][0]["text"]
    model.reset()
    shop.embed("--slice", "1/2")
    assert ids(open_entry().find(same_text("garden hose"))) == ["2"]  # by the vector that the document holds

    model.texts[:] = [text for text in model.texts if text != "garden hose"]
    shop.embed("--slice", "2/2")
    assert (model.texts, shop.footprint()) == (["pink flamingo"] * 2, footprint)
    entry = open_entry()
    assert [ids(entry.find(same_text(text))) for text in ("garden hose", "pink flamingo")] == [[], ["2"]]
    assert hits(entry.find(passages))[0]["_passages"] == [
        pytest.approx(each, abs=0.01) for each in hits(before)[0]["_passages"]
    ]
    assert shown(entry.find({"query": match("socks")})) == {"text", "kind"}

    texts = {id_: source["text"] for id_, source in shop.sources().items()}
    shop.call("DELETE")
    shop.create(texts)  # without the old fields
    assert ids(entry.find(same_text("wool socks"))) == ["3"]


def test_own_fields_stay_out_of_hits_unless_they_are_named(shop, open_entry, way):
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
def test_a_query_is_not_held_against_another_models_vectors(shop, model, open_entry):
    shop.rule |= {"embedder": "two", "also": []}
    entry = open_entry()
    response = entry.find({"query": match("hose")})
    assert (ids(response), response["fusion"]["failed_legs"]) == (["2"], ["knn"])
    builder = {"text_embedding": {"model_id": "two", "model_text": "x"}}
    for body in (
        {"query": match("hose"), "fusion": "auto"},
        {"knn": {"field": "vec", "k": 3, "query_vector_builder": builder}},
    ):
        with pytest.raises(Failed, match="holds vectors of another model"):
            entry.find(body)
    assert model.texts == []
    entry.find({"query": match("hose")})
    shop.embed()
    assert len(hits(entry.find({"query": match("hose"), "fusion": {"floor": "none"}}))) == 4


def test_a_cluster_that_forbids_expensive_queries_is_fused(shop, connect, tap):
    """Other tests share the cluster, so its setting is left alone, and the tap refuses what it would."""

    def refuse_expensive_queries(seen):
        if re.search(rb'"(prefix|wildcard|regexp|fuzzy|fuzziness|script)":|"range":\{"vec_', seen.body):
            return 400, {"error": {"type": "exception", "reason": "search.allow_expensive_queries is false"}}
        return None

    tap.before = refuse_expensive_queries
    body = {"query": match("hose"), "fusion": {"profile": "auto", "floor": "none"}}
    assert len(hits(connect("sync", tap.url, shop.engine.is_opensearch, shop.config).search(shop.name, body))) == 4
    shop.rule |= {"embedder": "two", "also": []}
    refusal = connect("sync", tap.url, shop.engine.is_opensearch, shop.config).refusal(shop.name, body)
    assert "holds vectors of another model" in str(refusal)


@one_engine
def test_a_search_of_the_old_vectors_is_marked_once_writes_have_passed_them_by(shop, open_entry):
    open_entry().request("PUT", f"/{shop.name}/_doc/2", {"text": "hat"}, {"refresh": "true"})
    assert "missing_vectors" in open_entry().find({"query": match("hose")})["fusion"]
