"""The kNN leg across two indices: what it finds, under any filter and in any view, and what it never shows."""

import json
import random

import numpy as np
import pytest

from benchmarks.embedding_service import vector_of
from esfusion.search import neighbours
from esfusion.wire import OUTCOME_HEADER
from tests.indices import hits, ids, match, point_in_time, total, vector_field
from tests.live.test_one_reading import files_entered
from tests.vectors.common import BY_MEANING, THREE, one_engine, same_text, two_engines

WORDS = [f"w{number}" for number in range(40)]
FIELDS = {
    "text": {"type": "text"},
    "tenant": {"type": "keyword", "normalizer": "lowercase"},
    "tags": {"type": "text", "fields": {"raw": {"type": "keyword"}}},
    "price": {"type": "integer"},
    "day": {"type": "date", "format": "dd/MM/yyyy"},
}
FILTERS = [
    {"term": {"tenant": "T7"}},
    {"terms": {"tags.raw": ["g1", "g2"]}},
    {"range": {"price": {"gte": 100, "lt": 103}}},
    {"range": {"day": {"lte": "02/01/2026"}}},
    {
        "bool": {
            "should": [{"match": {"tenant": "t1"}}, {"prefix": {"tenant": "t2"}}],
            "must_not": {"term": {"price": 1}},
        }
    },
    {"bool": {"filter": [{"term": {"tenant": "t3"}}, {"match": {"tags": "g3"}}]}},
    {"bool": {"must_not": {"term": {"tenant": "t3"}}}},
]


def catalogue(count):
    rng = random.Random(0)
    return {
        str(n): {
            "text": f"{' '.join(rng.sample(WORDS, 6))} n{n}",
            "tenant": f"T{n % 30}",
            "tags": [f"g{rng.randrange(50)}" for _ in range(2)],
            "price": n,
            "day": f"{n % 28 + 1:02}/01/2026",
        }
        for n in range(count)
    }


def cosine(one, other):
    one, other = vector_of(one), vector_of(other)
    return np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)


def nearest(text, *filters, depth=10):
    """Only the kNN leg finds anything, since no document has the word that the text requires."""
    query = {"bool": {"must": {"match": {"text": {"query": text, "operator": "and"}}}, "filter": list(filters)}}
    return {"query": query, "size": 100, "fusion": BY_MEANING | {"depth": depth}}


@pytest.mark.parametrize(
    "filter_fields", [[], ["tenant", "tags.raw", "price", "day"]], ids=["default", "filter_fields"]
)
def test_under_any_filter_it_finds_what_an_exact_search_of_the_passing_documents_does(
    shop, open_entry, tap, filter_fields
):
    shop.rule["filter_fields"], docs = filter_fields, catalogue(900)
    shop.create(docs, {"number_of_shards": 2}, {"properties": FIELDS})
    shop.embed("--index", shop.rule["index"])
    entry, rng = open_entry(url=tap.url), random.Random(1)
    for number, restriction in enumerate(FILTERS):
        shop.call("PUT", f"_alias/{shop.name}-{number}", {"filter": restriction})
        passing = ids(shop.call("POST", "_search", {"query": restriction, "size": 900}))
        for index, filters in ((shop.name, [restriction]), (f"{shop.name}-{number}", [])):
            text = " ".join([*rng.sample(WORDS, 3), "absent"])
            tap.reset()
            response = entry.search(index, nearest(text, *filters))
            best = sorted((1 + cosine(text, docs[id_]["text"])) / 2 for id_ in passing)[::-1][:10]
            assert [hit["_score"] for hit in hits(response)] == pytest.approx(best, abs=0.01), restriction
            assert set(ids(response)) <= set(passing)
            assert "fusion" not in response
            if filter_fields and number < 4:
                assert sum(b'"knn"' in seen.body and "esfusion-vectors" in seen.path for seen in tap.seen) == 1


@two_engines
def test_a_filter_that_it_cannot_see_through_is_marked_and_doctor_names_the_field(
    shop, open_entry, monkeypatch, tmp_path
):
    monkeypatch.setattr(neighbours, "MOST_HITS", 60)
    docs = {str(n): {"text": f"w1 w2 n{n}" if n < 200 else f"far n{n}", "tenant": "ab"[n >= 200]} for n in range(300)}
    shop.create(docs, mappings={"properties": FIELDS})
    shop.embed()
    body = nearest("w1 w2 absent", {"term": {"tenant": "b"}})
    response = open_entry().client.search(index=shop.name, body=body)
    assert response.meta.headers[OUTCOME_HEADER] == "degraded; reason=narrow_filter"
    (request := tmp_path / "request.json").write_text(json.dumps(body))
    assert "Add tenant to the rule's `filter_fields`" in shop.command("doctor", "--request", request)[1]

    shop.rule["filter_fields"] = ["tenant"]
    assert "narrow_filter" in open_entry().find(body)["fusion"]  # until every entry has the field
    shop.model.reset()
    shop.embed()
    assert shop.model.texts == []
    assert len(hits(response := open_entry().find(body))) == 10
    assert "fusion" not in response

    shop.call("POST", "_update/0", {"doc": {"tenant": "b"}})
    shop.embed()
    assert ids(open_entry().find(body))[0] == "0"


@one_engine
def test_a_filter_field_that_cannot_be_copied_is_named(shop):
    shop.create(catalogue(3), mappings={"properties": FIELDS})
    shop.rule["filter_fields"] = ["tags"]
    for more in ((), ("--dry-run",)):
        status, printed = shop.command("embed", *more)
        assert (status, "List tags.raw instead" in printed) == (2, True)


VIEWS = [{}, {"sort": ["_doc"]}, {"size": 0, "aggs": {"best": {"top_hits": {}}}}, {"_source": False, "explain": True}]


def test_a_deleted_or_edited_document_is_found_in_no_view(shop, open_entry, way):
    shop.create(dict.fromkeys("123", "garden hose"))
    shop.embed()
    shop.call("DELETE", "_doc/1")
    shop.call("PUT", "_doc/2", {"text": "wool socks"}, refresh="true")
    entry = open_entry(way)
    for view in VIEWS:
        response = entry.find(same_text("garden hose", **view))
        assert (total(response), ids(response.get("aggregations", {}).get("best", response))) == (1, ["3"])
    assert entry.request("POST", f"/{shop.name}/_count", same_text("garden hose"))["count"] == 1


def test_documents_that_share_an_id_are_told_apart(shop, open_entry):
    shop.create(settings={"number_of_shards": 4})
    shop.create({"1": "wool socks"}, name=f"{shop.name}-other")
    for number in range(8):
        shop.call("PUT", "_doc/1", {"text": f"w{number} w{number}"}, routing=number, refresh="true")
    stored = hits(shop.call("POST", f"/{shop.name}*/_search"))
    assert len(stored) > 2
    shop.embed("--index", f"{shop.name}*")
    for hit in stored:
        for view in VIEWS[:2]:
            found = hits(open_entry().search(f"{shop.name}*", same_text(hit["_source"]["text"], **view)))
            assert [(each["_index"], each.get("_routing")) for each in found] == [(hit["_index"], hit.get("_routing"))]


@one_engine
def test_old_entries_take_no_neighbours_place(shop, open_entry):
    """One document is edited a hundred times, and then many that are nearer are deleted."""
    shop.rule["embed_writes"] = True
    shop.create({f"far{n}": f"w1 w9 w8 w7 n{n}" for n in range(10)} | {f"near{n}": f"w1 w2 n{n}" for n in range(200)})
    shop.embed()
    entry = open_entry()
    for number in range(100):
        entry.request("PUT", f"/{shop.name}/_doc/far0", {"text": f"w1 w2 v{number}"}, {"refresh": "true"})
    shop.call("POST", "_bulk", [{"delete": {"_id": f"near{n}"}} for n in range(200)], refresh="true")
    for _ in ("before the sweep", "after it"):
        response = entry.find(nearest("w1 w2 absent"))
        assert (sorted(ids(response)), "fusion" in response) == ([f"far{n}" for n in range(10)], False)
        shop.embed()


@two_engines
def test_pages_of_a_point_in_time_hold_while_texts_change(shop, open_entry):
    shop.create(docs := catalogue(120), mappings={"properties": FIELDS})
    shop.embed()
    entry = open_entry()
    with point_in_time(shop.engine, shop.name) as pit:
        body = nearest("w1 w2 absent", depth=20) | {"pit": pit}
        before = hits(entry.search("", body))
        for hit in before[::2]:
            shop.call("PUT", f"_doc/{hit['_id']}", {"text": docs[hit["_id"]]["text"] + " w1"})
        shop.embed()
        assert hits(entry.search("", body)) == before


@one_engine
def test_a_search_whose_lexical_hits_mostly_lack_a_vector_is_marked(shop, open_entry):
    shop.create(THREE)
    shop.embed()
    for id_ in "45":
        shop.call("PUT", f"_doc/{id_}", {"text": f"hose {id_}"}, refresh="true")
    client = open_entry().client
    for view in VIEWS[:2]:
        response = client.search(index=shop.name, body={"query": match("hose"), **view})
        assert (response.meta.headers[OUTCOME_HEADER], total(response)) >= ("degraded; reason=missing_vectors", 3)
        assert "missing_vectors" in response["fusion"]
    assert client.search(index=shop.name, body={"query": match("socks")}).meta.headers[OUTCOME_HEADER] == "fused"


def own_legs(field, vector):
    knn, lexical = {"field": field, "query_vector": vector, "k": 8, "num_candidates": 100}, match("w1 w2")
    tenant = {"terms": {"tenant": ["t1", "t2", "t3"]}}
    rrf = {"rrf": {"retrievers": [{"standard": {"query": lexical}}, {"knn": knn}], "rank_window_size": 30}}
    hybrid = {"hybrid": {"queries": [lexical, {"knn": {field: {"vector": vector, "k": 8}}}]}}
    text = {"query": lexical, "fusion": {"floor": "none"}}
    return [
        *(
            text | {"fusion": text["fusion"] | more}
            for more in ({}, {"complete": True}, {"method": "cascade"}, {"weigh": False})
        ),
        text | {"sort": ["price"], "aggs": {"tenants": {"terms": {"field": "tenant"}}}, "post_filter": tenant},
        text | {"collapse": {"field": "tenant"}, "highlight": {"fields": {"text": {}}}},
        text | {"query": {"function_score": {"query": lexical, "field_value_factor": {"field": "price"}}}},
        text | {"fusion": {"floor": "none", "max_per": {"tenant": 1}}},
        {"query": lexical, "knn": knn | {"filter": tenant, "boost": 2, "_name": "near"}, "fusion": "combsum"},
        {"retriever": rrf},
        {"retriever": {"diversify": {"type": "mmr", "field": field, "lambda": 0.5, "size": 5, "retriever": rrf}}},
        {"query": hybrid, "fusion": "compat"},
        {"query": hybrid},
    ]


def test_every_kind_of_search_answers_as_a_twin_does_whose_documents_hold_the_vectors(shop, open_entry, monkeypatch):
    def spread(text, model="one"):  # with no two cosines alike
        vector = np.random.default_rng(list(text.encode())).normal(size=16)
        return (vector / np.linalg.norm(vector)).astype("<f2").tolist()

    monkeypatch.setattr("benchmarks.embedding_service.vector_of", spread)
    docs, twin = catalogue(70), f"{shop.name}-twin"
    docs = {id_: doc | {"text": doc["text"] + " pad" * int(id_)} for id_, doc in docs.items()}
    shop.create(docs, mappings={"properties": FIELDS})
    mappings = {"properties": FIELDS | {"vec": vector_field(shop.engine, 16, "cosine")}}
    knn = {"index.knn": True} if shop.engine.is_opensearch else {}
    shop.create({id_: doc | {"vec": spread(doc["text"])} for id_, doc in docs.items()}, knn, mappings, name=twin)
    shop.embed()
    entry = open_entry(rules=[shop.rule | {"index": twin}, shop.rule])
    for body in own_legs("vec", spread("w1 w2")):
        ours, theirs = (entry.search(index, body | {"_source": ["price"]}) for index in (shop.name, twin))
        assert (total(ours), ours.get("aggregations"), ours.get("fusion")) == (
            total(theirs),
            theirs.get("aggregations"),
            None,
        ), body
        for one, other in zip(hits(ours), hits(theirs), strict=True):
            assert one | {"_index": twin} == other | {
                "_score": other["_score"] and pytest.approx(other["_score"], rel=0.02)
            }, body


@pytest.mark.parametrize("more", [{}, {"query": match(), "fusion": "native"}], ids=["alone", "native"])
def test_a_search_that_only_the_cluster_could_answer_is_refused_by_name(shop, open_entry, more):
    shop.create(THREE)
    shop.embed()
    body = {"knn": {"field": "vec", "query_vector": vector_of("hose"), "k": 3}} | more
    assert "the vectors of [vec] are in esfusion's own index" in str(open_entry().refusal(shop.name, body))


@one_engine
def test_a_faceted_text_search_enters_few_files(shop, open_entry, clock):
    shop.create(catalogue(80), mappings={"properties": FIELDS})
    shop.embed()
    query = {"bool": {"must": match("w1 w2"), "filter": {"range": {"price": {"gte": 1}}}}}
    entry, body = open_entry("async"), {"query": query, "aggs": {"tenants": {"terms": {"field": "tenant"}}}}
    entry.find(body)
    _, files = files_entered(lambda: entry.find(body))
    assert "search/neighbours.py" in files
    assert len(files) <= 45, " ".join(files)


@one_engine
def test_a_search_without_lexical_hits_is_marked_if_most_documents_lack_a_vector(shop, open_entry):
    shop.rule["embed_writes"] = True
    shop.create(THREE)
    (entry := open_entry()).request("PUT", f"/{shop.name}/_doc/4", {"text": "hat"}, {"refresh": "true"})
    assert "missing_vectors" in entry.find({"query": match("absent")})["fusion"]


@two_engines
def test_a_rebuild_that_maps_a_filter_field_anew_loses_no_neighbour(shop, open_entry):
    shop.rule["filter_fields"], docs = ["tenant"], {"1": {"text": "hose", "tenant": "Nine"}}
    shop.create(docs, mappings={"properties": FIELDS | {"tenant": {"type": "keyword"}}})
    shop.embed()
    shop.call("DELETE")
    shop.create(docs, mappings={"properties": FIELDS})
    response = open_entry().find(nearest("absent", {"term": {"tenant": "nine"}}))
    assert (ids(response), "fusion" in response) == (["1"], False)

    shop.call("DELETE")
    shop.create(docs, mappings={"properties": FIELDS, "_source": {"excludes": ["ten*"]}})
    assert "is left out of `_source`" in shop.command("embed")[1]


@one_engine
def test_an_index_with_a_small_result_window_is_embedded_swept_and_searched(shop, open_entry):
    shop.create(catalogue(150), {"max_result_window": 30}, {"properties": FIELDS})
    shop.embed()
    shop.call("DELETE", "_doc/1")
    assert "Set aside the vectors of 1 document" in shop.embed()
    assert len(ids(open_entry().find(nearest("w1 absent", {"range": {"price": {"lt": 75}}}) | {"size": 20}))) == 10


@two_engines
def test_a_narrow_filter_in_a_scroll_with_the_total_as_a_number(shop, open_entry):
    shop.create(catalogue(120), mappings={"properties": FIELDS})
    shop.embed()
    response = open_entry().find(
        nearest("w1 absent", {"term": {"tenant": "t3"}}), rest_total_hits_as_int="true", scroll="1s"
    )
    assert (response["hits"]["total"], sorted(ids(response))) == (4, ["3", "33", "63", "93"])


@one_engine
def test_a_knn_leg_on_a_missing_index_gets_the_clusters_answer(shop, open_entry):
    shop.create(THREE)
    shop.embed()
    leg = {"field": "vec", "query_vector": vector_of("garden hose", "one"), "k": 3}
    assert open_entry().refusal(f"{shop.name}-gone", {"query": match(), "knn": leg, "fusion": "rrf"}).status == 404
