"""What a fused search promises, through the sync client, the async client and the proxy, on each engine."""

import json

import pytest

from tests.entries import Failed, http
from tests.indices import FIVE, RED, hybrid, ids, knn, knn_query, match, rrf, scores, summed, total

SMALL = {"rank_constant": 1, "rank_window_size": 5}


@pytest.mark.parametrize("syntax", [summed, rrf, hybrid])
def test_each_syntax_gives_textbook_rrf(entry, five, syntax):
    response = entry.search(five, syntax(fusion="rrf"))
    assert ids(response) == ["3", "2", "4", "1", "5"]
    assert scores(response) == [1 / 62 + 1 / 61, 1 / 63 + 1 / 62, 1 / 61 + 1 / 65, 1 / 64 + 1 / 63, 1 / 64]
    assert response["hits"]["total"] == {"value": 5, "relation": "eq"}
    assert response["hits"]["max_score"] == scores(response)[0]


def test_the_response_is_an_ordinary_one(entry, engine, five):
    plain = http(engine.url, "POST", f"/{five}/_search", {"query": {"ids": {"values": ["3"]}}})
    for _ in range(2):  # the second knows that the index has one shard, and takes a shorter way
        response = entry.search(five, summed(fusion="combsum", size=1))
        assert list(response) == list(plain)
        assert response["_shards"] == plain["_shards"]
        assert response["timed_out"] is False
        assert isinstance(response["took"], int)
        assert response["hits"]["hits"] == [plain["hits"]["hits"][0] | {"_score": scores(response)[0]}]


def test_rrf_retriever_gets_elasticsearchs_published_answer(entry, five):
    response = entry.search(five, rrf(options=SMALL, size=3))
    assert (ids(response), scores(response), total(response)) == (["3", "2", "4"], [0.8333334, 0.5833334, 0.5], 5)


def test_rank_rrf_equals_the_retriever_and_never_reaches_the_cluster(tapped, tap, five):
    response = tapped.search(five, summed(rank={"rrf": SMALL}, size=3))
    assert response["hits"] == tapped.search(five, rrf(options=SMALL, size=3))["hits"]
    assert not any("rank" in search or "retriever" in search for search in tap.searches)


def test_hybrid_without_a_pipeline_is_fused_by_auto(entry, five):
    response = entry.search(five, hybrid())
    assert sorted(ids(response)) == ["1", "2", "3", "4", "5"]
    assert response["hits"] == entry.search(five, hybrid(fusion="auto"))["hits"]


def test_from_size_and_source(entry, five):
    response = entry.search(five, summed(fusion="rrf", size=2, _source=["colour"], **{"from": 1}))
    assert [(hit["_id"], hit["_source"]) for hit in response["hits"]["hits"]] == [
        ("2", {"colour": "blue"}),
        ("4", {"colour": "blue"}),
    ]
    assert "_source" not in entry.search(five, summed(fusion="rrf", _source=False))["hits"]["hits"][0]
    nothing = entry.search(five, summed(fusion="rrf", size=0))
    assert (ids(nothing), total(nothing)) == ([], 5)


def test_size_above_the_default_window(entry, many):
    assert len(ids(entry.search(many, rrf(size=25, fusion="auto")))) == 25
    assert "[rank_window_size: 10] be greater than or equal to [size: 25]" in str(entry.refusal(many, rrf(size=25)))


@pytest.mark.parametrize("fusion", ["compat", "rrf"])
def test_a_shared_filter_holds_on_both_legs(entry, five, fusion):
    response = entry.search(five, rrf(k=3, options={"filter": RED}, fusion=fusion))
    # 5 shares no word with the query, and is among the 3 nearest only once the filter is applied.
    assert (ids(response), total(response)) == (["3", "1", "5"], 3)


def test_a_legs_own_filter_holds_on_that_leg_alone(entry, five):
    response = entry.search(
        five, {"query": match("vixen"), "knn": knn(filter={"term": {"colour": "blue"}}), "fusion": "rrf"}
    )
    assert ids(response) == ["5", "2", "4"]


def test_bool_around_hybrid_puts_its_filters_into_both_legs(entry, five):
    query = {"bool": {"must": hybrid(k=1)["query"], "filter": RED, "must_not": {"term": {"product": "b"}}}}
    assert ids(entry.search(five, {"query": query, "fusion": {"method": "rrf", "depth": 2}})) == ["1", "5"]


def test_an_empty_leg_and_no_hits_at_all(entry, five):
    assert ids(entry.search(five, summed("absent", fusion="combmnz"))) == ["3", "2", "1", "5", "4"]
    nothing = entry.search(five, rrf(options={"filter": {"term": {"colour": "mauve"}}}, fusion="combsum"))
    assert nothing["hits"] == {"total": {"value": 0, "relation": "eq"}, "max_score": None, "hits": []}


def test_three_legs_with_weights(entry, five):
    body = {"query": match(), "knn": [knn(), knn((9, 0))], "fusion": {"method": "rrf", "k": 0, "weights": [1, 0, 2]}}
    assert dict(zip(ids(response := entry.search(five, body)), scores(response), strict=True)) == pytest.approx(
        {"4": 1 + 2, "5": 2 / 2, "3": 1 / 2 + 2 / 5, "1": 1 / 4 + 2 / 3, "2": 1 / 3 + 2 / 4}
    )


def test_weights_in_the_request_hold_unless_the_profile_has_some(entry, five):
    children = [{"retriever": {"standard": {"query": match()}}, "weight": 0}, {"knn": knn()}]
    body = {"retriever": {"rrf": {"retrievers": children}}}
    assert ids(entry.search(five, body | {"fusion": "rrf"})) == ["3", "2", "1", "5", "4"]
    assert ids(entry.search(five, body | {"fusion": {"method": "rrf", "weights": [1, 0]}})) == ["4", "3", "2", "1", "5"]


def test_one_id_in_two_indices_is_two_documents(entry, engine, five, make_index):
    other = make_index(engine, FIVE, shared="twin")
    response = entry.search(f"{five},{other}", summed(fusion="rrf", size=20))
    assert len({(hit["_index"], hit["_id"]) for hit in response["hits"]["hits"]}) == total(response) == 10


def test_legs_share_one_trip_and_only_the_page_is_fetched(tapped, tap, many):
    tapped.search(many, summed(fusion="rrf"))
    sources = []
    tap.reset()
    tap.after = lambda seen, answer: seen.searches and sources.append(json.dumps(answer).count('"_source"'))
    assert len(ids(tapped.search(many, summed(fusion="rrf")))) == 10
    trips = [seen for seen in tap.seen if seen.searches]
    assert len(trips) == 2
    assert [search["size"] for search in trips[0].searches] == [100, 100]
    assert sum(sources) == 10


def test_k_is_raised_to_the_depth_and_never_lowered(entry, many):
    body = summed("absent", k=2, size=60, fusion={"method": "rrf", "depth": 20})
    assert len(ids(entry.search(many, body))) == 20
    response = entry.search(many, body | {"knn": knn(k=50)})
    assert total(response) == len(ids(response)) == 50
    assert sum(score > 0 for score in scores(response)) == 20


def test_explain_adds_up(entry, five):
    response = entry.search(five, summed(fusion={"method": "combmnz", "explain": True, "weights": [0.3, 0.7]}))
    by_id = {hit["_id"]: hit for hit in response["hits"]["hits"]}
    assert by_id["5"]["_fusion"]["legs"][0] == {"name": "lexical", "rank": None, "score": None, "contribution": None}
    assert by_id["3"]["_fusion"]["legs"][1] == {"name": "knn", "rank": 1, "score": 1.0, "contribution": 0.7}
    for hit in by_id.values():
        parts = sum(leg["contribution"] or 0 for leg in hit["_fusion"]["legs"]) + hit["_fusion"]["adjustment"]
        assert parts == pytest.approx(hit["_score"])
    assert response["fusion"]["method"] == "combmnz"


def test_a_document_comes_back_as_it_was_stored(entry, engine, make_index):
    odd = {"big": 123456789012345678901234567890, "half": "cut \ud83d", "text": "<b>é</b>\u2028"}
    docs = [{"_id": "a/b c", "text": "fox", "vec": [0, 0], "odd": odd}]
    index = make_index(engine, docs, shared="odd", properties={"odd": {"type": "object", "enabled": False}})
    (hit,) = entry.search(index, summed("fox \ud83d", fusion="rrf"))["hits"]["hits"]
    assert (hit["_id"], hit["_source"]["odd"]) == ("a/b c", odd)


def test_the_callers_body_is_left_as_it_was(entry, five):
    body = rrf(options={"filter": RED}, fusion={"method": "rrf"})
    before = json.dumps(body)
    entry.search(five, body)
    assert json.dumps(body) == before


def test_msearch_of_a_hybrid_a_plain_and_two_bad_searches(entry, engine, five):
    plain = {"query": match("vixen")}
    lines = [
        *({}, hybrid(fusion={"method": "combsum", "weights": [1, 0]})),
        *({"index": five}, plain),
        *({}, {"query": {"no_such_query": {}}}),
        *({}, b'{"query": {"hybrid": '),
        *({"index": "no-such-index"}, rrf()),
        *({"index": [five], "fusion": "rrf"}, summed(size=1)),
    ]
    first, second, *bad, last = entry.request("POST", f"/{five}/_msearch", lines)["responses"]
    assert (first["status"], ids(first)) == (200, ["4", "3", "2", "1", "5"])
    assert second["hits"] == http(engine.url, "POST", f"/{five}/_search", plain)["hits"]
    assert [(item["status"], "error" in item) for item in bad] == [(400, True), (400, True), (404, True)]
    assert ids(last) == ["3"]


@pytest.mark.parametrize("syntax", [rrf, hybrid])
@pytest.mark.parametrize(
    ("index", "change", "status", "words"),
    [
        ("no-such-index", {}, 404, "no such index [no-such-index]"),
        (None, {"vector": (1, 2, 3)}, 400, "dimension"),
        (None, {"fusion": "rff"}, 400, "did you mean rrf?"),
        (None, {"fusion": {"normalise": "minmax"}}, 400, "fusion.normalise: unknown setting; did you mean normalize?"),
        (None, {"fusion": {"method": "rrf", "weights": [1, 2, 3]}}, 400, "got 3 weights for 2 legs (lexical, knn)"),
        (None, {"fusion": "rrf", "sort": ["no_such_field"]}, 400, "[no_such_field]"),
        (None, {"fusion": "rrf", "search_after": [1]}, 400, "Sort must contain at least one field"),
        (None, {"fusion": "rrf", "no_such_key": 1}, 400, "no_such_key"),
        (None, {"size": -1}, 400, "[size] parameter cannot be negative"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_the_next_search_works(entry, five, syntax, index, change, status, words):
    error = entry.refusal(index or five, syntax(**change))
    assert (error.status, error.body["status"]) == (status, status)
    assert words in str(error)
    assert error.body["error"]["root_cause"][0]["reason"]
    assert total(entry.search(five, syntax())) == 5


@pytest.mark.parametrize("body", [b'{"retriever": {"rrf": {"retrievers": [', b'{"query": {"match_all": {}'])
def test_malformed_json(entry, five, body):
    error = entry.refusal(five, body)
    assert error.status == 400
    assert "not valid JSON" in str(error) or "end-of-input" in str(error) or "end of file" in str(error)
    assert total(entry.search(five, rrf())) == 5


def test_an_unknown_url_parameter_is_not_dropped(entry, five):
    assert "no_such_parameter" in str(entry.refusal(five, rrf(), {"no_such_parameter": "1"}))


def test_other_requests_are_untouched(tapped, tap, five):
    bodies = [{"query": match()}, {"query": knn_query()}, summed()]
    for body in bodies:
        try:
            tapped.search(five, body)
        except Failed as error:  # each engine lacks the other's syntax
            if error.status != 400:
                raise
    assert tap.searches == bodies
    assert len(tap.seen) == 3


def test_comments_are_allowed_and_a_repeated_key_is_refused(entry, five):
    body = json.dumps(summed("fox // /*", fusion="rrf")).encode()
    assert total(entry.search(five, b"{ /* why */ // because\n" + body[1:])) == 5
    twice = body[:-1] + b', "post_filter": {"term": {"colour": "red"}}, "post_filter": {"match_all": {}}}'
    assert "Duplicate field 'post_filter'" in str(entry.refusal(five, twice))


def test_a_hybrid_query_where_it_cannot_be_fused_is_refused(entry, five):
    body = {"query": {"constant_score": {"filter": hybrid()["query"]}}, "fusion": "rrf"}
    assert "[hybrid] is not supported" in str(entry.refusal(five, body))


def test_the_index_can_be_a_url_parameter(entry, five):
    assert entry.search(None, rrf(), {"index": five})["hits"] == entry.search(five, rrf())["hits"]
