"""Vectors and text in `nested` chunks."""

import pytest

from tests.entries import http
from tests.indices import RED, by_id, hits, ids, pipeline, total, vector_field

pytestmark = pytest.mark.meaning

PARENTS = {
    "a": ("red", [("fox", [9, 9]), ("dog", [8, 8]), ("cat", [0, 0])]),
    "b": ("blue", [("owl", [1, 0]), ("bee", [2, 0]), ("ant", [3, 0])]),
    "c": ("red", [("fox fox", [20, 20])]),
    "d": ("blue", [("elk", [4, 4])]),
}
WORDS = {"nested": {"path": "chunks", "query": {"match": {"chunks.text": "fox"}}, "inner_hits": {"name": "words"}}}
NEAREST = {"field": "chunks.vec", "query_vector": [0, 0], "k": 2, "num_candidates": 10}


def near(**more):
    query = {"knn": {"chunks.vec": {"vector": [0, 0], "k": 2, **more}}}
    return {"nested": {"path": "chunks", "query": query, "score_mode": "max", "inner_hits": {"name": "near"}}}


@pytest.fixture
def chunked(engine, make_index):
    docs = [
        {"_id": name, "colour": colour, "chunks": [{"text": text, "vec": vec} for text, vec in chunks]}
        for name, (colour, chunks) in PARENTS.items()
    ]
    chunks = {"type": "nested", "properties": {"text": {"type": "text"}, "vec": vector_field(engine, 2)}}
    return make_index(engine, docs, shared="chunked", properties={"chunks": chunks})


def chunks_of(hit, name):
    return [inner["_source"]["text"] for inner in hits(hit["inner_hits"][name])]


@pytest.mark.parametrize(
    "body",
    [
        {"query": WORDS, "knn": NEAREST | {"inner_hits": {"name": "near"}}, "fusion": "rrf"},
        {"query": WORDS, "knn": NEAREST | {"inner_hits": {"name": "near"}}, "rank": {"rrf": {}}},
        {"query": {"hybrid": {"queries": [WORDS, near()]}}},
        {
            "query": {"hybrid": {"queries": [WORDS, near()]}},
            "search_pipeline": pipeline(),
            "fusion": {"compat_version": "3.5"},
        },
    ],
    ids=["rrf", "compat rank", "auto", "compat hybrid"],
)
def test_one_parent_carries_the_chunks_of_both_legs(entry, chunked, body):
    response = entry.search(chunked, body)
    assert ids(response).count("a") == 1
    parent = by_id(response)["a"]
    assert (chunks_of(parent, "words"), chunks_of(parent, "near")[0]) == (["fox"], "cat")


def test_inner_hits_come_through_a_fusion_inside_a_fusion(entry, chunked):
    inner = {"rrf": {"retrievers": [{"standard": {"query": WORDS}}, {"knn": NEAREST}]}}
    body = {"retriever": {"rrf": {"retrievers": [inner, {"standard": {"query": RED}}]}}}
    for fusion in ("compat", "rrf"):
        found = by_id(entry.search(chunked, body | {"fusion": fusion}))
        assert [chunks_of(found[name], "words") for name in "abc"] == [["fox"], [], ["fox fox"]]


def test_all_chunks_come_with_the_scores_of_the_leg_alone(entry, engine, chunked):
    leg = (
        {"query": near(expand_nested_docs=True)}
        if engine.is_opensearch
        else {"knn": NEAREST | {"inner_hits": {"name": "near"}}}
    )
    alone = by_id(http(engine.url, "POST", f"/{chunked}/_search", leg))["b"]
    body = (
        {"query": {"hybrid": {"queries": [WORDS, leg["query"]]}}} if engine.is_opensearch else {"query": WORDS, **leg}
    )
    fused = by_id(entry.search(chunked, body | {"fusion": "rrf"}))["b"]
    assert chunks_of(fused, "near") == ["owl", "bee", "ant"]
    assert fused["inner_hits"]["near"] == alone["inner_hits"]["near"]


@pytest.mark.parametrize(
    "body", [{"query": WORDS, "knn": NEAREST}, {"query": {"hybrid": {"queries": [WORDS, near()]}}}]
)
def test_a_filter_on_the_parent_applies_inside_a_nested_vector_search(entry, chunked, body):
    blue = {"request_processors": [{"filter_query": {"query": {"term": {"colour": "blue"}}}}]}
    response = entry.search(chunked, body | {"search_pipeline": blue, "fusion": {"method": "rrf", "depth": 2}})
    assert (ids(response), total(response)) == (["b", "d"], 2)


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_filter_on_chunks_survives_a_filter_on_parents(entry, chunked):
    leg = near(filter={"match": {"chunks.text": "bee elk dog"}})
    body = {
        "query": {"hybrid": {"queries": [WORDS, leg]}},
        "post_filter": {"term": {"colour": "blue"}},
        "fusion": "rrf",
    }
    response = entry.search(chunked, body)
    assert [(hit["_id"], chunks_of(hit, "near")) for hit in hits(response)] == [("b", ["bee"]), ("d", ["elk"])]


@pytest.mark.parametrize("fusion", ["compat", "rrf"])
@pytest.mark.parametrize(
    "not_blue",
    [
        {"bool": {"must_not": {"term": {"colour": "blue"}}}},
        {"bool": {"must_not": {"nested": {"path": "chunks", "query": {"match": {"chunks.text": "owl elk"}}}}}},
        {"nested": {"path": "chunks", "query": {"match": {"chunks.text": "fox"}}, "inner_hits": {}}},
    ],
    ids=["must_not", "must_not nested", "nested"],
)
@pytest.mark.parametrize("leg", [{"knn": NEAREST}, {"standard": {"query": near()}}], ids=["section", "query"])
def test_any_shared_filter_holds_on_a_nested_vector_leg(entry, chunked, fusion, not_blue, leg):
    words = {"standard": {"query": {"term": {"colour": "none"}}}}
    body = {"retriever": {"rrf": {"retrievers": [leg, words, words], "filter": not_blue}}, "fusion": fusion}
    found = ids(entry.search(chunked, body))
    assert found[0] == "a"
    assert set(found) <= {"a", "c"}
