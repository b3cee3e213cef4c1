"""Search features, under each kind of profile and syntax, on each engine."""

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
    pipeline,
    point_in_time,
    random_docs,
    rrf,
    scores,
    summed,
    total,
)

pytestmark = pytest.mark.meaning

KINDS = {
    "rrf": lambda **body: summed(fusion="rrf", **body),
    "auto": lambda **body: hybrid(fusion="auto", **body),
    "compat retriever": lambda **body: rrf(options={"rank_window_size": 100}, **{"size": 10} | body),
    "compat hybrid": lambda **body: hybrid(options={"pagination_depth": 100}, search_pipeline=pipeline(), **body),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def body(kind):
    return KINDS[kind]


def test_aggregations_cover_every_match(entry, five, body):
    response = entry.search(five, body(size=1, aggs=COLOURS))
    assert (len(ids(response)), total(response), buckets(response)) == (1, 5, {"red": 3, "blue": 2})
    assert buckets(entry.search(five, body(size=0, aggregations=COLOURS, track_total_hits=False)))["blue"] == 2


@pytest.mark.parametrize("fusion", ["compat", {"method": "rrf", "depth": 1}])
def test_aggregations_reach_beyond_a_window_of_one(entry, five, fusion):
    # Lexical matches 1 to 4. The nearest to [3, 0] is 5.
    response = entry.search(five, rrf(vector=(3, 0), k=2, options={"rank_window_size": 1}, aggs=COLOURS, fusion=fusion))
    assert sum(buckets(response).values()) == total(response) == 5


def test_post_filter_narrows_hits_but_not_facets(entry, five, body):
    response = entry.search(five, body(aggs=COLOURS, post_filter=RED))
    assert (sorted(ids(response)), total(response), buckets(response)) == (["1", "3", "5"], 3, {"red": 3, "blue": 2})


def test_post_filter_shows_just_what_its_facet_counted(entry, many):
    body = summed("absent", k=20, size=20, aggs=COLOURS, fusion={"method": "rrf", "depth": 20})
    response = entry.search(many, body | {"post_filter": RED})
    assert buckets(response) == buckets(entry.search(many, body))
    assert [hit["_source"]["colour"] for hit in hits(response)] == ["red"] * buckets(response)["red"]


@pytest.mark.parametrize("kind", ["rrf", "auto", "compat retriever"])
def test_min_score_is_held_against_the_fused_score(entry, five, body):
    everything = entry.search(five, body())
    least = (scores(everything)[1] + scores(everything)[2]) / 2
    response = entry.search(five, body(min_score=least))
    assert (ids(response), total(response)) == (ids(everything)[:2], 2)
    assert ids(entry.search(five, body(min_score=least, **{"from": 2}))) == []
    assert total(entry.search(five, body(min_score=99))) == 0


def test_a_weak_raw_score_passes_a_threshold_that_the_fused_score_meets(entry, five):
    response = entry.search(
        five, summed("vixen", min_score=0.6, aggs=COLOURS, fusion={"method": "combsum", "explain": True})
    )
    assert by_id(response)["5"]["_fusion"]["legs"][1]["score"] == pytest.approx(0.1)
    assert (sorted(ids(response)), total(response), sum(buckets(response).values())) == (["3", "5"], 2, 2)


def test_top_hits_see_the_fused_order(entry, five):
    for body in (summed(fusion="rrf"), rrf()):
        response = entry.search(five, body | {"aggs": {"best": {"top_hits": {"size": 5}}}})
        assert ids(response["aggregations"]["best"]) == ids(response)
        assert scores(response["aggregations"]["best"]) == pytest.approx(scores(response))


@pytest.mark.parametrize("more", [{}, {"track_total_hits": False}])
@pytest.mark.parametrize("highlighter", ["unified", "plain"])
def test_highlights_are_on_every_hit_that_has_the_words(entry, five, body, more, highlighter):
    response = entry.search(five, body(highlight={"type": highlighter, "fields": {"text": {}}}, **more))
    assert ids(response) == ids(entry.search(five, body()))
    assert by_id(response)["2"]["highlight"] == {"text": ["<em>fox</em> <em>fox</em>"]}
    assert sorted(hit["_id"] for hit in hits(response) if "highlight" in hit) == ["1", "2", "3", "4"]


def test_a_hit_that_only_knn_ranked_is_highlighted_too(entry, five):
    fusion = {"method": "rrf", "depth": 1, "explain": True}
    hit = by_id(entry.search(five, summed(vector=(2, 0), k=1, highlight={"fields": {"text": {}}}, fusion=fusion)))["1"]
    assert [leg["rank"] for leg in hit["_fusion"]["legs"]] == [None, 1]
    assert hit["highlight"] == {"text": ["<em>fox</em>"]}


def test_collapse_shows_each_group_by_its_best_fused_hit(entry, five, body, kind):
    newest = {"fusion": {"compat_version": "3.5"}} if kind == "compat hybrid" else {}
    everything = hits(entry.search(five, body()))
    groups = {}
    for hit in everything:
        groups.setdefault(hit["_source"]["product"], []).append(hit["_id"])
    collapse = {"field": "product", "inner_hits": {"name": "variants", "size": 5}}
    response = entry.search(five, body(size=3, collapse=collapse, **newest))
    assert ids(response) == [members[0] for members in groups.values()]
    assert [hit["fields"]["product"] for hit in hits(response)] == [[name] for name in groups]
    assert [ids(hit["inner_hits"]["variants"]) for hit in hits(response)] == list(groups.values())
    assert total(response) == 5
    second = entry.search(five, body(size=1, collapse={"field": "product"}, **{"from": 1}, **newest))
    assert ids(second) == ids(response)[1:2]


def test_fields_versions_and_stored_fields(entry, engine, five, body):
    for asks in (
        {"fields": ["colour"], "docvalue_fields": ["price"], "_source": False},
        {"version": True},
        {"seq_no_primary_term": True, "_source": {"excludes": ["vec"]}},
        {"stored_fields": "_none_", "docvalue_fields": ["price"]},
        {"stored_fields": []},
    ):
        hit = hits(entry.search(five, body(size=1, **asks)))[0]
        best = ids(entry.search(five, body(size=1)))
        (plain,) = hits(http(engine.url, "POST", f"/{five}/_search", {"query": {"ids": {"values": best}}, **asks}))
        assert hit == plain | {"_score": hit["_score"]}


def test_explain_holds_each_legs_own_explanation(entry, five, body):
    response = entry.search(five, body(explain=True))
    assert ids(response) == ids(entry.search(five, body()))
    hit = by_id(response)["2"]
    assert hit["_explanation"]["value"] == hit["_score"]
    assert "weight(text:fox" in str(hit["_explanation"]["details"][0])
    assert hit["_shard"] == f"[{five}][0]"


@pytest.mark.parametrize("fusion", ["compat", "rrf"])
def test_named_queries(entry, five, fusion):
    children = [
        {"standard": {"query": {"match": {"text": {"query": "fox", "_name": "words"}}}, "_name": "lexical leg"}},
        {"knn": knn(k=1, _name="nearest", filter={"term": {"colour": {"value": "red", "_name": "is red"}}})},
    ]
    body = {"retriever": {"rrf": {"retrievers": children, "_name": "all"}}, "fusion": {"profile": fusion, "depth": 10}}
    found = by_id(entry.search(five, body))
    assert sorted(found["3"]["matched_queries"]) == ["all", "is red", "lexical leg", "nearest", "words"]
    assert sorted(found["4"]["matched_queries"]) == ["all", "lexical leg", "words"]
    with_scores = by_id(entry.search(five, body, {"include_named_queries_score": "true"}))
    assert with_scores["4"]["matched_queries"]["words"] > 0


def test_suggest(entry, five, body):
    response = entry.search(five, body(suggest={"did_you_mean": {"text": "vixin", "term": {"field": "text"}}}))
    assert response["suggest"]["did_you_mean"][0]["options"][0]["text"] == "vixen"
    by_url = entry.search(five, body(), {"suggest_field": "text", "suggest_text": "vixin"})
    assert by_url["suggest"]["text"] == response["suggest"]["did_you_mean"]


def test_track_total_hits(entry, many, body):
    exact = total(entry.search(many, body(track_total_hits=True)))
    assert exact > 101
    assert entry.search(many, body(track_total_hits=101))["hits"]["total"] == {"value": 101, "relation": "gte"}
    assert "total" not in entry.search(many, body(track_total_hits=False))["hits"]
    assert entry.search(many, body(), {"rest_total_hits_as_int": "true"})["hits"]["total"] == exact


def test_without_totals_no_search_counts_the_matches(tapped, tap, many, body):
    tapped.search(many, body(track_total_hits=False))
    with_words = [search for search in tap.searches if "fox" in str(search)]
    assert with_words
    assert all(search["track_total_hits"] is False for search in with_words)


def test_the_callers_point_in_time(entry, engine, make_index, body):
    index = make_index(engine, FIVE)
    before = entry.search(index, body())
    with point_in_time(engine, index) as pit:
        http(engine.url, "DELETE", f"/{index}/_doc/3", params={"refresh": "true"})
        response = entry.search(None, body(pit=pit))
    assert response["hits"] == before["hits"]
    assert response["pit_id"]


def test_an_alias_keeps_its_filter(entry, engine, many, body):
    http(engine.url, "PUT", f"/{many}/_alias/{many}-red", {"filter": RED})
    response = entry.search(f"{many}-red", body(size=100, aggs=COLOURS))
    assert {hit["_source"]["colour"] for hit in hits(response)} == set(buckets(response)) == {"red"}
    assert len(ids(response)) == total(response)


def test_several_indices_and_index_options(entry, engine, five, make_index, body):
    other = make_index(engine, FIVE, shared="twin-of-2", shards=2)
    response = entry.search(f"{five},{other},absent", body(k=10), {"ignore_unavailable": "true"})
    assert len({(hit["_index"], hit["_id"]) for hit in hits(response)}) == total(response) == 10
    assert response["_shards"]["total"] == 3
    assert ids(entry.search("absent-*", body())) == []


def test_custom_routing_can_put_one_id_on_several_shards(entry, engine, make_index, body):
    docs = [{"_id": "same", "routing": name, "text": "fox", "vec": [n, 0]} for n, name in enumerate("abcdefgh")]
    index = make_index(engine, [*docs, {"_id": "other", "text": "fox fox", "vec": [5, 5]}], shared="routed", shards=3)
    stored = {(hit["_id"], hit.get("_routing")) for hit in hits(http(engine.url, "GET", f"/{index}/_search"))}
    response = entry.search(index, body())
    assert {(hit["_id"], hit.get("_routing")) for hit in hits(response)} == stored
    assert total(response) == len(stored) == 4
    for routing in "aahh":
        one = entry.search(index, body(), {"routing": routing})
        assert sorted(ids(one)) == sorted(
            ids(http(engine.url, "GET", f"/{index}/_search", params={"routing": routing}))
        )
        assert one["_shards"]["total"] == 1


def test_url_parameters(entry, five, body):
    whole = entry.search(five, body())
    params = {"from": "1", "size": "2", "_source_includes": "colour,price", "_source_excludes": "price"}
    response = entry.search(five, body(_source=True, aggs=COLOURS, timeout="30s"), params | {"typed_keys": "true"})
    assert ids(response) == ids(whole)[1:3]
    assert all(list(hit["_source"]) == ["colour"] for hit in hits(response))
    assert list(response["aggregations"]) == ["sterms#colours"]
    narrow = entry.search(five, body(size=2), {"filter_path": "hits.hits._id,hits.hits._source.price"})
    assert narrow == {
        "hits": {"hits": [{"_id": h["_id"], "_source": {"price": h["_source"]["price"]}} for h in hits(whole)[:2]]}
    }


def test_preference_reaches_every_search(entry, engine, make_index, body):
    index = make_index(engine, random_docs(300), shared="many3", shards=3)
    params = {"preference": "_shards:1"}
    on_shard = ids(http(engine.url, "POST", f"/{index}/_search", {"size": 300}, params))
    response = entry.search(index, body(), params)
    assert len(ids(response)) == 10
    assert set(ids(response)) <= set(on_shard)
    assert response["_shards"]["total"] == 1


def test_q_in_the_url_is_the_lexical_leg(entry, five):
    response = entry.search(five, {"knn": knn(), "fusion": "rrf"}, {"q": "fox", "df": "text"})
    assert response["hits"] == entry.search(five, summed(fusion="rrf"))["hits"]


def test_profile_output(entry, five, body):
    assert entry.search(five, body(profile=True))["profile"]["shards"][0]["searches"]


def test_sorting_by_score_or_by_a_field(entry, five):
    response = entry.search(five, summed(fusion="rrf", sort=["_score"]))
    assert [hit["sort"] for hit in hits(response)] == [[score] for score in scores(response)]
    assert ids(entry.search(five, summed(fusion="rrf", sort=[{"price": "desc"}]))) == list("54321")
    error = entry.refusal(five, rrf(sort=["price"]))  # as Elasticsearch refuses it
    assert (error.status, "sort" in str(error)) == (400, True)


@pytest.mark.parametrize(
    ("space", "similarity", "expected"), [("l2", 1.5, "ab"), ("cosine", 0.5, "abc"), ("dot", 1.5, "bc")]
)
def test_a_similarity_threshold_means_the_same_on_both_engines(entry, engine, make_index, space, similarity, expected):
    vectors = {"a": [1, 0], "b": [2, 1], "c": [5, 4], "d": [-1, 3]}
    index = make_index(
        engine, [{"_id": name, "vec": vector} for name, vector in vectors.items()], shared=space, space=space
    )
    response = entry.search(
        index, {"query": match(), "knn": knn((1, 0), similarity=similarity, boost=2), "fusion": "rrf"}
    )
    assert (sorted(ids(response)), total(response)) == (list(expected), len(expected))


def test_compat_sums_top_level_query_and_knn_as_elasticsearch_does(entry, engine, five):
    body = {"query": match(), "knn": knn((3, 0), k=2, boost=2), "aggs": COLOURS, "fusion": "compat"}
    lexical = by_id(http(engine.url, "POST", f"/{five}/_search", {"query": match()}))
    expected = {name: hit["_score"] for name, hit in lexical.items()}
    expected |= {"5": 2.0, "1": expected["1"] + 1.0}
    response = entry.search(five, body)
    assert dict(zip(ids(response), scores(response), strict=True)) == pytest.approx(expected)
    assert sum(buckets(response).values()) == 5


def test_what_cannot_be_fused_is_refused_by_name(entry, five):
    assert "[cross-cluster search]" in str(entry.refusal(f"far:{five}", rrf()))
    wrapped = {"retriever": {"text_similarity_reranker": {"retriever": rrf()["retriever"], "field": "text"}}}
    assert "[text_similarity_reranker]" in str(entry.refusal(five, wrapped))
    assert "[terminate_after]" in str(entry.refusal(five, summed(fusion="rrf", terminate_after=1)))


def test_other_endpoints_are_forwarded(tapped, tap, five):
    tap.before = lambda seen: (200, {"forwarded": seen.path})
    for path in ("_search/template", "_async_search", "_explain/1"):
        assert tapped.request("POST", f"/{five}/{path}", hybrid()) == {"forwarded": f"/{five}/{path}"}


def test_words_beside_a_vector_clause_are_highlighted(entry, five):
    leg = {"bool": {"must": knn_query(), "should": match("vixen")}}
    response = entry.search(five, {"query": {"hybrid": {"queries": [leg]}}, "highlight": {"fields": {"text": {}}}})
    assert by_id(response)["5"]["highlight"] == {"text": ["<em>vixen</em>"]}


def test_a_routing_for_each_document(entry, engine, make_index, body):
    docs = [doc | {"routing": doc["_id"]} for doc in random_docs(600)]
    index = make_index(engine, docs, shared="each-routed", shards=5)
    response = entry.search(
        index, body(k=200, size=100, post_filter={"match_all": {}}, aggs={"best": {"top_hits": {}}})
    )
    assert len(set(ids(response))) == 100
