"""Completion, cascades, duplicates, ties, abstention and `auto`, on live engines."""

import random

import pytest

from tests.entries import http
from tests.indices import (
    COLOURS,
    FIVE,
    RED,
    buckets,
    by_id,
    hits,
    hybrid,
    ids,
    knn,
    knn_query,
    match,
    random_docs,
    scores,
    summed,
    total,
    vector_field,
)

pytestmark = pytest.mark.meaning

COMPLETE = {"method": "combsum", "complete": True, "depth": 5, "explain": True}


def raw(response, leg):
    """Each hit's raw score in a leg, if it has one."""
    return {hit["_id"]: score for hit in hits(response) if (score := hit["_fusion"]["legs"][leg]["score"]) is not None}


def completed(response, leg):
    return {
        name: score
        for name, score in raw(response, leg).items()
        if by_id(response)[name]["_fusion"]["legs"][leg]["rank"] is None
    }


def true_scores(entry, index, body, leg):
    return raw(
        entry.search(index, body | {"size": 300, "fusion": {"method": "rrf", "depth": 300, "explain": True}}), leg
    )


def test_a_method_and_normalizers_from_a_request_or_the_config(configured, five):
    profile = {"method": "arithmetic_mean", "normalize": ["rank", {"name": "theoretical"}], "k": 0}
    entry = configured(profiles={"mine": profile})
    for fusion in (profile, "mine"):
        response = entry.search(five, summed(size=2, fusion=fusion))
        assert (ids(response), scores(response)) == (["3", "4"], pytest.approx([(1 / 2 + 1) / 2, (1 + 1 / 82) / 2]))


def test_a_plugin_in_the_config(configured, five):
    entry = configured(plugins=["tests.plugin"], profiles={"last": {"method": "worst_first", "normalize": "rank"}})
    assert ids(entry.search(five, summed("absent", fusion="last"))) == list("45123")


@pytest.mark.parametrize("kept", ["in source", "not in source"])
@pytest.mark.parametrize("space", ["cosine", "dot", "l2"])
@pytest.mark.parametrize("shards", [1, 2])
def test_completed_scores_are_the_legs_own(entry, engine, make_index, space, kept, shards):
    mappings = {"_source": {"excludes": ["vec"]}} if kept == "not in source" else {}
    shared = f"{space}-{len(kept)}-{shards}"
    index = make_index(engine, random_docs(100), shared=shared, space=space, shards=shards, mappings=mappings)
    body = summed("fox dog river", (0.6, -0.8))
    for _ in range(2):
        response = entry.search(index, body | {"fusion": COMPLETE, "size": 6})
        for leg in (0, 1):
            truth = true_scores(entry, index, body, leg)
            assert completed(response, leg)
            assert raw(response, leg) == pytest.approx(
                {name: truth[name] for name in ids(response) if name in truth}, rel=1e-6
            )
    assert ids(entry.search(index, body | {"fusion": "auto"}))


@pytest.mark.parametrize("shards", [1, 2])
def test_completion_of_nested_vectors(entry, engine, make_index, shards):
    docs = [doc | {"chunks": [{"vec": doc["vec"]}, {"vec": [5, 5]}]} for doc in random_docs(60)]
    chunks = {"type": "nested", "properties": {"vec": vector_field(engine, 2)}}
    index = make_index(engine, docs, shared=f"chunks{shards}", properties={"chunks": chunks}, shards=shards)
    for _ in range(2):
        flat, nested = (
            entry.search(index, {"query": match(), "knn": knn() | {"field": name}, "fusion": COMPLETE})
            for name in ("vec", "chunks.vec")
        )
        assert completed(nested, 1)
        assert raw(nested, 1) == pytest.approx(raw(flat, 1))


def test_completion_respects_a_legs_filter_and_threshold(entry, many):
    body = {"query": {"bool": {"must": match(), "filter": {"range": {"price": {"lt": 50}}}}}, "size": 20}
    response = entry.search(many, body | {"knn": knn(filter=RED, similarity=1.1), "fusion": COMPLETE | {"depth": 10}})
    found = by_id(response)
    assert all(found[name]["_source"]["price"] < 50 for name in raw(response, 0))
    assert all(
        found[name]["_source"]["colour"] == "red" and score >= 1 / 2.21 for name, score in raw(response, 1).items()
    )
    assert len(raw(response, 1)) < 20
    everything = entry.search(
        many, body | {"knn": knn(filter=RED, similarity=1.1), "fusion": COMPLETE | {"depth": 300}, "size": 300}
    )
    assert set(raw(response, 1)) >= set(raw(everything, 1)) & set(ids(response)[: response["fusion"]["fused"]])


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
def test_completion_of_a_vector_that_the_cluster_makes(tapped, tap, engine, many):
    """The local engine has no inference, so the relay embeds for it."""
    builder = b'"query_vector_builder":{"text_embedding":{"model_id":"m","model_text":"t"}}'

    def embed(seen):
        body = seen.body.replace(builder, b'"query_vector":[0,0]')
        return (200, http(engine.url, seen.method, seen.path, body, seen.params)) if builder in seen.body else None

    tap.before = embed
    leg = {"field": "vec", "k": 4, "query_vector_builder": {"text_embedding": {"model_id": "m", "model_text": "t"}}}
    response = tapped.search(many, {"query": match(), "knn": leg, "fusion": COMPLETE})
    assert completed(response, 1) == completed(tapped.search(many, summed(fusion=COMPLETE)), 1) != {}


def test_a_leg_that_cannot_be_completed_still_works_and_explain_says_so(entry, many):
    collapsing = {"standard": {"query": match(), "collapse": {"field": "product"}}}
    response = entry.search(
        many, {"retriever": {"rrf": {"retrievers": [collapsing, {"knn": knn()}]}}, "fusion": COMPLETE}
    )
    assert response["fusion"]["not_completed"] == {"lexical": "it has [collapse]"}
    assert (len(ids(response)), completed(response, 0), len(completed(response, 1))) == (10, {}, 5)


def test_cascade(entry, engine, many):
    cascade = {"method": "cascade", "depth": 15, "explain": True}
    response = entry.search(many, summed(size=20, aggs=COLOURS, fusion=cascade))
    lexical = http(engine.url, "POST", f"/{many}/_search", {"query": match(), "size": 15})
    distance = true_scores(entry, many, summed(), 1)
    assert ids(response) == sorted(ids(lexical), key=lambda name: -distance[name])
    assert (total(response), sum(buckets(response).values())) == (15, 15)
    reverse = entry.search(many, summed(size=20, fusion=cascade | {"retriever": 1}))
    assert set(ids(reverse)) == set(sorted(distance, key=lambda name: -distance[name])[:15])
    assert list(raw(reverse, 0).values()) == sorted(raw(reverse, 0).values(), reverse=True) != []


def test_dedup_by_merges_copies_before_ranks_are_counted(entry, engine, make_index):
    loose = [{"_id": name, "text": "fox and more", "vec": [20, n]} for n, name in enumerate("xy")]
    index = make_index(engine, [*FIVE, *loose], shared="copies")
    fusion = {"method": "rrf", "k": 0, "dedup_by": "product"}
    response = entry.search(index, summed(fusion=fusion))
    # Lexical: c, b, a, x, y. Vector: b, a, c, x, y.
    assert (ids(response), total(response)) == (list("342xy"), 5)
    assert scores(response) == pytest.approx([1 / 2 + 1, 1 + 1 / 3, 1 / 3 + 1 / 2, 2 / 4, 2 / 5])
    assert total(entry.search(index, summed(fusion=fusion, size=2))) == 5
    assert "fields" not in hits(response)[0]


@pytest.mark.parametrize("profile", ["rrf", "auto"])
def test_paging_with_dedup_by_gives_each_group_once_and_ends(entry, many, profile):
    body = summed(fusion={"profile": profile, "dedup_by": "product", "depth": 10})
    groups = {
        hit["_source"]["product"]
        for hit in hits(entry.search(many, summed(size=300, fusion={"profile": profile, "depth": 10})))
    }
    found = []
    while len(found) < total(response := entry.search(many, body | {"from": len(found), "size": 9})):
        assert hits(response)
        found += hits(response)
    assert sorted(hit["_source"]["product"] for hit in found) == sorted(groups)
    assert found == hits(entry.search(many, body | {"size": 300}))


@pytest.mark.parametrize("depth", [100, 4])
@pytest.mark.parametrize("leg", [match(), {"constant_score": {"filter": match()}}], ids=["some ties", "all ties"])
def test_stable_ties_do_not_depend_on_the_order_of_indexing(entry, engine, make_index, leg, depth):
    docs = [{"_id": str(n), "text": "fox" if n > 1 else "fox fox", "vec": [n % 4, 0]} for n in range(8)]
    indices = [make_index(engine, each, shared=f"order{n}") for n, each in enumerate((docs, docs[::-1]))]
    body = {"query": leg, "knn": knn(), "size": 4, "fusion": {"method": "rrf", "stable_ties": True, "depth": depth}}
    first, second = ([(hit["_id"], hit["_score"]) for hit in hits(entry.search(index, body))] for index in indices)
    assert first == second


@pytest.mark.parametrize("profile", ["rrf", "combsum", "auto"])
@pytest.mark.parametrize("leg", [{"match_all": {}}, {"bool": {"filter": {"range": {"price": {"gte": 0}}}}}])
def test_a_leg_that_is_only_a_filter_imposes_no_order(entry, many, profile, leg):
    alone = entry.search(many, summed("absent", fusion="rrf"))
    assert ids(entry.search(many, {"query": leg, "knn": knn(), "fusion": profile})) == ids(alone)


def test_a_leg_can_abstain(entry, five):
    assert ids(entry.search(five, summed("vixen", fusion="combsum")))[0] == "5"
    assert ids(entry.search(five, summed("vixen", fusion={"method": "combsum", "min_hits": 2})))[0] == "3"
    floored = entry.search(five, summed("vixen", fusion={"method": "combsum", "floor": [9, 0.4]}))
    assert (ids(floored), total(floored)) == (["3", "2"], 2)


def catalogue(count=200):
    rng = random.Random(5)
    return [
        {
            "_id": f"d{n}",
            "text": f"spare part XK-{4000 + n // 4}-{'ABCD'[n % 4]} error {'blue ' * (n % 7)}",
            "vec": [rng.gauss() for _ in range(16)],
        }
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("XK-4021-B", "d85"),
        ("xk-4030-d", "d123"),
        ("E7731", "code"),
        ("error E7731", "code"),
        ("how to fix error E7731 on a part", "code"),
        ("Ratcliff", "name"),
    ],
)
def test_auto_keeps_an_exact_match_first(entry, engine, make_index, text, wanted):
    far = [-9.0] * 16
    docs = [
        *catalogue(),
        {"_id": "code", "text": "error E7731 " + "filler " * 30, "vec": far},
        {"_id": "name", "text": "by Ratcliff", "vec": far},
    ]
    index = make_index(engine, docs, shared="catalogue", dims=16)
    for lure in (84, 86, 122, 7):  # the vector leg is sure of a sibling, or of anything
        assert ids(entry.search(index, summed(text, docs[lure]["vec"], fusion="auto")))[0] == wanted


@pytest.mark.parametrize("lacks", ["vector", "text", "words"])
def test_auto_does_not_bury_a_document_that_a_leg_cannot_see(entry, engine, make_index, lacks):
    rng = random.Random(2)
    # Both legs agree on these, so each of the best has two good votes.
    docs = [
        {
            "_id": f"d{n}",
            "text": "fox " + "and " * (3 + n),
            "vec": [1 + n / 20, *(rng.gauss(0, 0.05) for _ in range(7))],
        }
        for n in range(150)
    ]
    odd = {
        "vector": {"text": "fox and and"},
        "text": {"vec": [0.95] + [0] * 7},
        "words": {"text": "", "vec": [0.95] + [0] * 7},
    }
    index = make_index(engine, [*docs, {"_id": "odd", **odd[lacks]}], shared=f"lacks-{lacks}", dims=8)
    body = summed("a fox is what I want", [0] * 8, size=30)
    assert ids(entry.search(index, body | {"fusion": "combsum"})).index("odd") > 10
    assert ids(entry.search(index, body | {"fusion": "auto"})).index("odd") < 5


def test_auto_explains_itself_with_three_legs_one_of_them_sparse(entry, many):
    sparse = {
        "bool": {
            "should": [{"term": {"text": {"value": word, "boost": boost}}} for word, boost in (("fox", 90), ("dog", 7))]
        }
    }
    body = {
        "query": {"hybrid": {"queries": [match("river"), knn_query(), sparse]}},
        "fusion": {"explain": True},
        "size": 40,
    }
    response = entry.search(many, body)
    assert [leg["name"] for leg in response["fusion"]["legs"]] == ["lexical", "knn", "lexical_2"]
    assert all(leg["weight"] > 0 and leg["why"] for leg in response["fusion"]["legs"])
    assert scores(response) == sorted(scores(response), reverse=True)
    for hit in hits(response):
        parts = sum(leg["contribution"] or 0 for leg in hit["_fusion"]["legs"]) + hit["_fusion"]["adjustment"]
        assert parts == pytest.approx(hit["_score"])
    two = entry.search(many, {"query": {"hybrid": {"queries": [match("river"), sparse]}}})
    assert any({"river", "fox"} <= set(hit["_source"]["text"].split()) for hit in hits(two))


def test_auto_smooths_without_vectors_in_the_source_where_the_cluster_can_return_them(entry, engine, make_index):
    with_vectors, without = (
        make_index(engine, random_docs(100), shared=f"l2-{len(kept)}-1", mappings=mappings)
        for kept, mappings in (("in source", {}), ("not in source", {"_source": {"excludes": ["vec"]}}))
    )
    body = hybrid("fox dog", fusion={"explain": True})
    for _ in range(2):
        response = entry.search(without, body)
        if "not_smoothed" in response["fusion"]:
            assert engine.is_opensearch
        else:
            assert scores(response) == pytest.approx(scores(entry.search(with_vectors, body)), rel=1e-4)
