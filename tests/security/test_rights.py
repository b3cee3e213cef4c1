"""The cluster alone decides who sees what, through both clients and the proxy."""

import asyncio
import json

import pytest

from esfusion.config.experiment import TYPES
from tests.indices import COLOURS, RED, buckets, hits, hybrid, ids, match, pipeline, rrf, scores, summed, total
from tests.proxies import until
from tests.security.secured import ONE, RED_ONLY, ROLES, STRANGERS, THREE, basic

BUILDER = {"text_embedding": {"model_id": "abc", "model_text": "fox"}}
SEARCHES = {
    "rrf retriever": rrf(),
    "hybrid query": hybrid(search_pipeline=pipeline()),
    "auto": summed(fusion="auto"),
    "text": {"query": match()},
    "named model": summed(fusion="rrf") | {"knn": {"field": "vec", "k": 4, "query_vector_builder": BUILDER}},
}
MORE_SEARCHES = {
    "completed": summed(fusion={"method": "combsum", "complete": True, "depth": 5, "explain": True}),
    "cascade": summed(fusion={"method": "cascade"}),
    "deduplicated": summed(fusion={"method": "rrf", "dedup_by": "product"}),
    "reranked": summed(fusion={"method": "rrf", "rerank": "private-reranker"}),
    "faceted": summed(fusion="auto", aggs=COLOURS, post_filter=RED, highlight={"fields": {"text": {}}}),
    "collapsed": summed(fusion="combmnz", collapse={"field": "product"}),
    "past the depth": summed(fusion={"method": "rrf", "depth": 3}) | {"from": 8},
    "degrading": summed(fusion={"profile": "auto", "on_leg_failure": "degrade"}),
}
EVERY_SEARCH = SEARCHES | MORE_SEARCHES
PLAIN = {"query": {"match_all": {}}}


def assert_refused_as_by_the_cluster(answer, own):
    assert own.status in (401, 403)
    assert (answer.status, answer.kind) == (own.status, own.kind)
    assert "private" not in answer.text
    assert not [name for name in answer.headers if name.startswith("x-esfusion")]
    if own.status == 401:  # the async client keeps one of several headers of a name
        assert answer.headers["www-authenticate"] in own.headers["www-authenticate"]


def outcome(response):
    return ids(response), scores(response), total(response), response.get("aggregations")


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_stranger_gets_the_clusters_refusal_right_after_a_reader_got_hits(ask, secured, stranger):
    own = secured.call("POST", f"/{THREE}/_search", PLAIN, STRANGERS[stranger])
    for body in (*SEARCHES.values(), MORE_SEARCHES["degrading"]):
        assert hits(ask(basic("reader"), f"/{THREE}/_search", body).body)
        assert_refused_as_by_the_cluster(ask(STRANGERS[stranger], f"/{THREE}/_search", body), own)


def test_the_proxy_passes_on_every_way_to_log_in(proxy, secured):
    own = secured.call("POST", f"/{ONE}/_search", PLAIN).headers["www-authenticate"]
    assert "Basic" in own
    assert "ApiKey" in own
    assert proxy.call("POST", f"/{ONE}/_search", rrf()).headers["www-authenticate"] == own


@pytest.mark.parametrize("stranger", STRANGERS)
@pytest.mark.parametrize("path", ["/_msearch", f"/{ONE}/_msearch"])
def test_a_strangers_msearch_is_refused_as_the_cluster_would(ask, secured, stranger, path):
    lines = [line for body in (*SEARCHES.values(), PLAIN) for line in ({"index": ONE}, body)]
    assert all(map(hits, ask(basic("reader"), path, lines).body["responses"]))
    own = secured.call("POST", path, [{"index": ONE}, PLAIN] * (len(lines) // 2), STRANGERS[stranger])
    answer = ask(STRANGERS[stranger], path, lines)
    if own.status == 200:
        refusals = [
            [(item["status"], item["error"]["type"]) for item in each.body["responses"]] for each in (answer, own)
        ]
        assert refusals[0] == refusals[1] == [(403, "security_exception")] * (len(lines) // 2)
    else:
        assert_refused_as_by_the_cluster(answer, own)


def test_each_msearch_item_is_judged_by_its_own_index(ask):
    lines = [line for index in (ONE, THREE, ONE) for line in ({"index": index}, SEARCHES["auto"])]
    assert [item["status"] for item in ask(basic("one"), "/_msearch", lines).body["responses"]] == [200, 403, 200]


def test_a_pattern_finds_only_the_indices_that_the_caller_may_read(ask):
    for body in SEARCHES.values():
        assert hits(ask(basic("admin"), "/test-o*,test-three/_search", body).body)
        assert {hit["_index"] for hit in hits(ask(basic("one"), "/test-*/_search", body).body)} == {ONE}
        assert hits(ask(basic("outsider"), "/test-th*/_search", body).body) == []


def test_a_strangers_text_never_reaches_the_embedder(ask, tmp_path):
    calls = tmp_path / "calls"
    body = {"query": match(f"fox {calls}")}
    assert [ask(headers, f"/{ONE}/_search", body).status for headers in STRANGERS.values()] == [401, 401, 403]
    assert not calls.exists()
    assert hits(ask(basic("one"), f"/{ONE}/_search", body).body)
    assert len(calls.read_text().splitlines()) == 1


@pytest.mark.parametrize("kind", TYPES)
def test_a_stranger_learns_nothing_of_an_experiment_and_is_not_logged(ask, secured, folder, run, kind):
    path, log, key = f"/test-trial-{kind}/_search", folder / "trials.jsonl", {"x-esfusion-key": "u1"}

    def logged():
        run(asyncio.sleep(0.01))  # the async client's shadow runs on it
        return [json.loads(line)["search_id"] for line in log.read_text().splitlines()] if log.exists() else []

    def take_part():
        answer = ask(basic("reader") | key, path, summed())
        assert "private" in answer.headers["x-esfusion-profile"]
        until(lambda: answer.headers["x-esfusion-search-id"] in logged())
        return len(logged())

    before = take_part()
    for headers in STRANGERS.values():
        own = secured.call("POST", path, PLAIN, headers)
        for keyed in (key, {}):
            for body in (summed(), SEARCHES["text"]):
                assert_refused_as_by_the_cluster(ask(headers | keyed, path, body), own)
    assert take_part() == before + 1


@pytest.mark.parametrize(("index", "user"), [(ONE, "one"), (THREE, "three")], ids=["1 shard", "3 shards"])
def test_the_right_to_read_is_enough_for_the_superusers_hits(ask, secured, index, user):
    by_key = {"authorization": f"ApiKey {secured.api_key}"}
    expected = []
    for name, body in EVERY_SEARCH.items():
        answers = [ask(headers, f"/{index}/_search", body) for headers in (basic("admin"), basic(user), by_key)]
        assert [answer.status for answer in answers] == [200] * 3, (name, [answer.body for answer in answers])
        expected.append(outcome(answers[0].body))
        assert hits(answers[0].body), name
        assert [outcome(answer.body) for answer in answers[1:]] == [expected[-1]] * 2, name
    lines = [line for body in EVERY_SEARCH.values() for line in ({}, body)]
    assert list(map(outcome, ask(basic(user), f"/{index}/_msearch", lines).body["responses"])) == expected


def test_a_user_of_a_filtered_alias_sees_nothing_outside_its_filter(ask, secured):
    red = secured.admin("POST", f"/{THREE}/_count", {"query": RED})["count"]
    for name, body in EVERY_SEARCH.items():
        body = body | {"aggs": COLOURS}
        assert len(buckets(ask(basic("admin"), f"/{THREE}/_search", body).body)) == 3, name
        response = ask(basic("red"), f"/{RED_ONLY}/_search", body).body
        assert {hit["_source"]["colour"] for hit in hits(response)} <= {"red"}, name
        assert list(buckets(response)) == ["red"], name
        assert 0 < total(response) <= red, name
        assert ask(basic("red"), f"/{THREE}/_search", body).status == 403, name


def test_rights_that_are_taken_away_are_gone_at_the_next_search(ask, secured):
    key = secured.add_api_key("one")
    secured.admin("PUT", "/_security/role/leaver", ROLES["one"])
    callers = [secured.add_user("leaver", "leaver"), {"authorization": f"ApiKey {key['encoded']}"}]

    def statuses():
        return [{ask(headers, f"/{ONE}/_search", body).status for body in SEARCHES.values()} for headers in callers]

    assert statuses() == [{200}, {200}]
    secured.admin("PUT", "/_security/role/leaver", ROLES["outsider"])
    secured.admin("DELETE", "/_security/api_key", {"ids": [key["id"]]})
    assert statuses() == [{403}, {401}]
