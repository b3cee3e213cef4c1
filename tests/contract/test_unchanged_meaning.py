"""What a request or a cluster's setting means without esfusion, it means with it."""

import json

import pytest

from tests.embedders import CONFIG, RULE, asked_of_reranker, read_by_reranker
from tests.entries import Failed, http
from tests.indices import COLOURS, hits, ids, knn, match, random_docs, scores, summed, total

RERANKERS = {name: {"function": f"tests.embedders:{name}"} for name in ("noting_reranker", "unimpressed", "by_logit")}
PINNED = {"pinned": {"ids": ["5"], "organic": match()}}
pytestmark = pytest.mark.meaning


@pytest.fixture
def entry(configured):
    return configured(**CONFIG, rerankers=RERANKERS)


@pytest.mark.parametrize("way", ["sync"])
@pytest.mark.parametrize("own_leg", [{}, {"knn": knn()}], ids=["text", "own legs"])
@pytest.mark.parametrize("rules", [[RULE], []], ids=["rule", "no rule"])
def test_the_users_words_are_the_text_and_not_those_of_a_clause_before_them(
    connect, way, engine, five, tmp_path, rules, own_leg
):
    log = tmp_path / "log"
    trial = {"type": "split", "index": "test-*", "arms": ["auto", "rrf"], "log": str(log), "log_query_text": True}
    config = CONFIG | {"rules": rules, "rerankers": RERANKERS, "experiments": {"e": trial}}
    entry = connect(way, engine.url, engine.is_opensearch, config, keep=False)
    body = {"query": {"bool": {"must": [{"match": {"colour": "red"}}, match("quick fox")]}}, **own_leg}
    if not (rules or own_leg):
        assert ids(entry.search(five, body)) == ["3", "1"]
        return
    entry.search(five, body | {"fusion": {"profile": "auto", "rerank": "noting_reranker"}})
    assert (asked_of_reranker, "fox" in read_by_reranker) == (["quick fox"], True)
    if rules:
        entry.search(five, body, headers={"x-esfusion-key": "a"})
        entry.client.close()
        assert [json.loads(line)["query"] for line in log.read_text().splitlines()] == ["quick fox"]


@pytest.mark.parametrize("reranker", ["unimpressed", "by_logit"])
def test_min_score_is_held_against_a_rerankers_own_scores(entry, five, reranker):
    boosted = {"function_score": {"query": match(), "weight": 3}}
    fusion = {"profile": "auto", "rerank": {"with": reranker, "top": 4}}
    for body in ({"query": match()}, {"query": boosted}, summed()):
        assert total(entry.search(five, body | {"min_score": 0.01, "fusion": fusion})) == 0


def test_a_boost_multiplies_a_rerankers_scores(entry, five):
    fusion = {"profile": "auto", "rerank": "noting_reranker"}
    plain = entry.search(five, {"query": match(), "fusion": fusion})
    boosted = entry.search(five, {"query": {"function_score": {"query": match(), "weight": 2}}, "fusion": fusion})
    assert scores(plain) == [15, 11, 7, 5, 3]
    assert scores(boosted) == pytest.approx([30, 22, 14, 10, 6])


@pytest.mark.parametrize("text", ["fox", "quick brown fox jumps high"])
def test_the_next_sort_key_decides_between_documents_that_are_alike(entry, engine, make_index, text):
    twin = {"text": "quick brown fox jumps high", "vec": [0.1, 0], "product": "twins"}
    others = [doc | {"text": doc["text"].replace("fox", "owl")} for doc in random_docs(40)]
    docs = [*(twin | {"_id": f"twin{price}", "price": price} for price in (1, 9, 5)), *others]
    index = make_index(engine, docs, shared="twins")
    for order, expected in (("desc", ["twin9", "twin5", "twin1"]), ("asc", ["twin1", "twin5", "twin9"])):
        body = {"query": match(text), "sort": ["_score", {"price": order}]}
        assert ids(entry.search(index, body))[:3] == expected
        assert ids(entry.search(index, body | {"collapse": {"field": "product"}}))[0] == expected[0]


UBI = {"ubi": {"query_id": "q1", "user_query": "fox"}}


@pytest.fixture
def logged(tap):
    """Stands in for the UBI plugin, and lists the ids of each response that it would log."""
    responses = []

    def plugin(seen):
        if not any("ext" in search for search in seen.searches):
            return None
        assert seen.path.endswith("/_search")  # some versions log an item of an `_msearch` twice
        (search,) = seen.searches
        ubi = search.pop("ext")["ubi"]
        response = http(tap.upstream, "POST", seen.path, search, seen.params)
        responses.append(ids(response))
        return 200, response | {"ext": {"ubi": {"query_id": ubi["query_id"]}}}

    tap.before = plugin
    return responses


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("view", [{}, {"from": 2, "size": 2}, {"aggs": COLOURS}, {"sort": ["price"]}])
def test_a_search_with_ubi_is_fused_and_its_page_is_logged_once(connect, way, engine, tap, logged, five, view):
    entry, body = connect(way, tap.url, engine.is_opensearch, CONFIG), {"query": match(), **view}
    expected, response = entry.search(five, body), entry.search(five, body | {"ext": UBI})
    assert (total(response), response["ext"]) == (5, {"ubi": {"query_id": "q1"}})
    assert logged == [ids(response)] == [ids(expected)]


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("kind", ["shadow", "interleave", "split"])
def test_an_experiment_has_ubi_log_only_the_page_that_is_shown(connect, engine, tap, logged, five, tmp_path, kind):
    trial = {"type": kind, "index": "test-*", "arms": ["lexical", "auto"], "log": str(tmp_path / "log")}
    entry = connect("sync", tap.url, engine.is_opensearch, CONFIG | {"experiments": {"e": trial}}, keep=False)
    response = entry.search(five, {"query": match(), "ext": UBI}, headers={"x-esfusion-key": "a"})
    entry.client.close()  # which waits for the shadow
    assert logged == [ids(response)]


@pytest.mark.parametrize(
    "config",
    [{"rules": [RULE | {"profile": "lexical"}]}, {"rules": [RULE | {"profile": "native"}]}, {"forward_only": True}],
    ids=["lexical", "native", "forward_only"],
)
def test_a_pin_works_wherever_esfusion_steps_aside(configured, five, config):
    entry = configured(**CONFIG | config)
    assert ids(entry.search(five, {"query": PINNED})) == list("54321")
    assert entry.request("POST", f"/{five}/_count", {"query": PINNED})["count"] == 5
    (response,) = entry.request("POST", f"/{five}/_msearch", [{}, {"query": PINNED}])["responses"]
    assert ids(response) == list("54321")


@pytest.mark.parametrize("window", [1000, 30])
def test_esfusion_asks_for_no_more_hits_than_the_index_allows(entry, engine, make_index, window):
    index = make_index(engine, random_docs(300), shared=f"window{window}", settings={"max_result_window": window})
    pinned = {"pinned": {"ids": ["d7"], "retriever": {"standard": {"query": match("fox dog")}}}}
    for fusion in ({"profile": "auto"}, {"profile": "rrf"}):
        assert len(hits(entry.search(index, {"query": match("fox dog"), "fusion": fusion}))) == 10
        assert ids(entry.search(index, {"retriever": pinned, "fusion": fusion}))[0] == "d7"
        for limit in ({"dedup_by": "product"}, {"max_per": {"product": 1}}):
            page = hits(entry.search(index, {"query": match("fox dog"), "fusion": fusion | limit}))
            assert len({hit["_source"]["product"] for hit in page}) == 10
    refusal = entry.refusal(index, {"query": match(), "sort": ["price"], "from": window, "fusion": "auto"})
    assert "Result window is too large" in str(refusal)


def test_an_empty_highlight_is_taken(entry, five):
    assert ids(entry.search(five, {"query": match(), "highlight": {}, "fusion": "auto"})) == ids(
        entry.search(five, {"query": match()})
    )


def test_a_required_match_beside_optional_text_in_another_field_restricts(configured, five):
    entry = configured(**CONFIG | {"rules": [RULE | {"text_fields": ["text", "colour"]}]})
    query = {"bool": {"should": match(), "must": {"match": {"colour": "blue"}}}}
    assert sorted(ids(entry.search(five, {"query": query}))) == ["2", "4"]


def test_the_best_score_of_a_later_page_is_that_of_a_hit_which_passes_the_post_filter(entry, five):
    body = {"query": match(), "post_filter": {"term": {"colour": "blue"}}}
    first, second = (entry.search(five, body | {"from": start})["hits"]["max_score"] for start in (0, 1))
    assert second == pytest.approx(first)


def test_a_count_with_a_parameter_of_searches_is_refused_by_the_cluster(entry, five):
    with pytest.raises(Failed, match=r"400.*track_total_hits"):
        entry.request("POST", f"/{five}/_count", {"query": match()}, {"track_total_hits": "false"})


def test_a_failed_reranker_fails_a_text_search_and_is_not_taken_for_its_knn_leg(configured, five):
    careful = {"careful": {"profile": "auto", "rerank": "broken"}}
    more = {
        "rerankers": {"broken": {"function": "math:sqrt"}},
        "profiles": careful,
        "rules": [RULE | {"profile": "careful"}],
    }
    assert "reranker" in str(configured(**CONFIG | more).refusal(five, {"query": match()}))
