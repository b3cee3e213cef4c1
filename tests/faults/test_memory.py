"""What esfusion remembers of a cluster makes a search cheaper, and never costs a result."""

import itertools
import json
import uuid

import pytest

from tests.entries import http
from tests.indices import COLOURS, FIVE, hybrid, knn, match, pipeline, random_docs, rrf, summed, total

BODIES = [
    summed(fusion="auto"),
    summed(fusion={"method": "rrf", "on_leg_failure": "degrade"}, aggs=COLOURS),
    rrf(k=30, options={"rank_window_size": 30}),
    hybrid(search_pipeline=pipeline()),
]
ON_OPENSEARCH = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
_callers = itertools.count()
pytestmark = pytest.mark.usually_on("opensearch", "elasticsearch")


def someone_new():
    return {"authorization": f"Basic caller{next(_callers)}"}


@pytest.fixture
def entry(connect, engine, tap):
    return connect("sync", tap.url, engine.is_opensearch)


def answer(response):
    return response["hits"], response["_shards"], response.get("aggregations"), response.get("fusion")


@pytest.mark.parametrize("keeps_the_first", [False, True], ids=["moves", "grows"])
def test_an_alias_that_comes_to_an_index_of_more_shards(entry, engine, make_index, keeps_the_first):
    first, second = (make_index(engine, random_docs(300), shared=f"random{shards}", shards=shards) for shards in (1, 3))
    for body in BODIES:
        alias, headers = f"test-alias-{uuid.uuid4().hex[:8]}", someone_new()
        http(engine.url, "PUT", f"/{first}/_alias/{alias}")
        entry.search(alias, body, headers=headers)
        http(engine.url, "PUT", f"/{second}/_alias/{alias}")
        if not keeps_the_first:
            http(engine.url, "DELETE", f"/{first}/_alias/{alias}")
        expected = entry.search(alias, body, headers=someone_new())
        for _ in range(2):
            assert answer(entry.search(alias, body, headers=headers)) == answer(expected)


@ON_OPENSEARCH
def test_a_callers_mistake_does_not_turn_the_quick_path_off(entry, tap, five):
    headers = someone_new()
    entry.search(five, summed(fusion="rrf"), headers=headers)
    wrong = {"query": {"range": {"price": {"gte": "sequin"}}}, "knn": knn(), "fusion": "rrf"}
    assert "sequin" in str(entry.refusal(five, wrong, headers=headers))
    tap.reset()
    entry.search(five, summed(fusion="rrf"), headers=headers)
    assert tap.searches[0]["stored_fields"] == "_none_"


def test_another_engine_at_the_same_address(connect, engines, engine, tap, make_index):
    other = "elasticsearch" if engine.is_opensearch else "opensearch"
    index = make_index(engine, FIVE)
    entry = connect("proxy", tap.url, engine.is_opensearch)
    headers = someone_new()
    tap.upstream = engines(other)
    try:
        assert entry.refusal(index, summed(fusion="rrf"), headers=headers).status == 404
        entry.search("absent-*", summed(fusion="rrf"), headers=headers)
    finally:
        tap.upstream = engine.url
    assert total(entry.search(index, summed(fusion="rrf"), headers=headers)) == 5


@ON_OPENSEARCH
@pytest.mark.parametrize(
    "name",
    [
        *("X-Forwarded-For", "X-Correlation-Id", "CF-Ray", "Sentry-Trace", "X-Real-IP", "Forwarded", "X-Amz-Cf-Id"),
        *("X-Cloud-Trace-Context", "X-Request-Start", "Uber-Trace-Id", "X-Varnish", "Idempotency-Key", "X-Unheard-Of"),
    ],
)
def test_a_header_that_changes_with_each_request_costs_no_look_ups(connect, engine, tap, make_index, name):
    index, headers = make_index(engine, random_docs(300), shared="random3", shards=3), someone_new()
    entry = connect("proxy", tap.url, engine.is_opensearch)
    entry.search(index, summed(fusion="rrf", search_pipeline="_none"), headers=headers | {name: uuid.uuid4().hex})
    tap.reset()
    for _ in range(3):
        entry.search(index, summed(fusion="rrf", search_pipeline="_none"), headers=headers | {name: uuid.uuid4().hex})
    assert len(tap.seen) == 6


@ON_OPENSEARCH
@pytest.mark.parametrize("name", ["Authorization", "Cookie", "X-Forwarded-User", "X-Proxy-Roles", "X-Unheard-Of"])
def test_a_pipeline_that_one_caller_read_is_not_used_for_another(entry, engine, tap, five, name):
    stored = f"test-{uuid.uuid4().hex}"
    http(engine.url, "PUT", f"/_search/pipeline/{stored}", pipeline())
    refusal = (403, {"error": {"type": "security_exception", "reason": "no"}, "status": 403})
    tap.before = lambda seen: refusal if "/pipeline/" in seen.path and seen.headers[name.lower()] == "b" else None
    body = hybrid(search_pipeline=stored, fusion="compat")
    assert total(entry.search(five, body, headers={name: "a"})) == 5
    assert entry.refusal(five, body, headers={name: "b"}).status == 403
    http(engine.url, "DELETE", f"/_search/pipeline/{stored}")


@ON_OPENSEARCH
@pytest.mark.parametrize(
    "body",
    [
        {"retriever": {"rrf": {"retrievers": [{"standard": {"query": match()}}] * 100, "rank_window_size": 10_000}}},
        {"query": match(), "knn": [knn(k=10_000)] * 20, "fusion": "auto"},
        {"query": match(), "knn": [knn()] * 40, "fusion": {"method": "combsum", "complete": True}},
    ],
    ids=["window", "k", "completed"],
)
def test_legs_that_are_each_within_the_limits_cannot_ask_for_too_much_together(entry, tap, five, body):
    error = entry.refusal(five, body)
    assert (error.status, "limits.candidates" in str(error)) == (400, True)
    assert "fox" not in json.dumps(tap.searches)
