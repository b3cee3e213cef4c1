"""A real engine whose shards fail, whose documents change between trips, or that grants few rights."""

import itertools
import threading
import uuid

import pytest

from esfusion.responses import gap_in
from tests.entries import http
from tests.indices import (
    FIVE,
    RED,
    create_index,
    hits,
    hybrid,
    ids,
    knn,
    match,
    pipeline,
    random_docs,
    rrf,
    summed,
    total,
)

REFINED = {"profile": "auto", "weigh": False}  # which takes two trips
BODIES = pytest.mark.parametrize(
    "body",
    [summed(fusion="rrf"), rrf(), hybrid(search_pipeline=pipeline())],
    ids=["rrf", "compat retriever", "compat hybrid"],
)
FORBIDDEN = (403, {"error": {"type": "security_exception", "reason": "no permissions"}, "status": 403})
pytestmark = pytest.mark.usually_on("opensearch", "elasticsearch")


def fetches(seen):
    return any("constant_score" in str(search) for search in seen.searches)


@BODIES
def test_a_shard_that_fails_the_knn_leg_shows(entry, engine, five, make_index, body):
    # The query vector has the wrong length for this index alone.
    wider = make_index(engine, [{"_id": "w", "text": "fox", "vec": [1, 2, 3]}], shared="wider", dims=3)
    response = entry.search(f"{five},{wider}", body)
    assert response["_shards"] | {"failures": None} == {
        "total": 2,
        "successful": 1,
        "skipped": 0,
        "failed": 1,
        "failures": None,
    }
    assert response["_shards"]["failures"][0]["index"] == wider
    assert response["fusion"] == {"partial_legs": ["knn"]}
    assert {"1", "2", "3", "4", "5"} <= set(ids(response))
    assert entry.refusal(f"{five},{wider}", body, {"allow_partial_search_results": "false"}).status >= 400


@pytest.mark.parametrize("broken", [knn((1, 2, 3)), knn(filter={"no_such_query": {}})], ids=["fails", "does not parse"])
@pytest.mark.parametrize("profile", ["rrf", "compat"])
def test_a_failed_leg_is_an_error_unless_degrade_is_set(entry, five, broken, profile):
    body = {"query": match(), "knn": broken, "rank": {"rrf": {}}}
    assert entry.refusal(five, body | {"fusion": profile}).status == 400
    response = entry.search(five, body | {"fusion": {"profile": profile, "on_leg_failure": "degrade"}})
    assert (ids(response), total(response), response["fusion"]["failed_legs"]) == (list("4321"), 4, ["knn"])


def test_a_leg_that_timed_out_shows(tapped, tap, five):
    def time_out(seen, answer):
        if "responses" in answer and not fetches(seen):
            answer["responses"][0]["timed_out"] = True

    tap.after = time_out
    response = tapped.search(five, summed(fusion="rrf"))
    assert (response["timed_out"], response["fusion"]) == (True, {"partial_legs": ["lexical"]})


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("profile", ["rrf", "compat"])
@pytest.mark.parametrize("change", ["deleted", "filtered out", "always changing"])
@pytest.mark.meaning
def test_a_document_that_changes_between_trips(tapped, tap, engine, make_index, shards, profile, change):
    index = make_index(engine, FIVE, shards=shards)
    body = rrf(options={"filter": RED, "rank_window_size": 50}, fusion=profile)  # too deep for one trip
    assert "3" in ids(tapped.search(index, body))

    def write(seen):
        if fetches(seen):
            if change != "always changing":
                tap.before = None
            doc = {"text": "fox fox fox", "vec": [0, 0], "colour": "blue" if change == "filtered out" else "red"}
            method, sent = ("DELETE", None) if change == "deleted" else ("PUT", doc)
            http(engine.url, method, f"/{index}/_doc/3", sent, {"refresh": "true"})

    tap.before = write
    response = tapped.search(index, body)
    assert sorted(ids(response)) == (["1", "3", "5"] if change == "always changing" else ["1", "5"])
    assert total(response) == len(ids(response))
    assert {hit["_source"]["colour"] for hit in hits(response)} == {"red"}


@pytest.mark.parametrize("engine", ["opensearch", "elasticsearch"], indirect=True)
@pytest.mark.parametrize("way", ["sync"])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("change", ["deleted", "filtered out at the same version"])
@pytest.mark.parametrize(
    "fusion", [REFINED, {"method": "combsum", "complete": True}, {"profile": "compat", "depth": 50}], ids=str
)
def test_no_trip_of_any_plan_lets_a_changed_document_in(tapped, tap, engine, make_index, shards, change, fusion):
    index = make_index(engine, FIVE, shards=shards, shared=f"changing{shards}")
    body = hybrid(search_pipeline=pipeline(), fusion=fusion, track_total_hits=False)
    body["query"] = {"bool": {"must": body["query"], "filter": RED}}
    path, doc = f"/{index}/_doc/3", {"text": "fox fox fox", "vec": [0, 0], "colour": "red"}
    for trip in itertools.count(1):
        version = http(engine.url, "PUT", path, doc, {"refresh": "true"})["_version"]
        tap.reset()
        assert "3" in ids(tapped.search(index, body))

        def write(seen, trip=trip, version=version):
            if seen.searches and sum(bool(each.searches) for each in tap.seen) == trip + 1:
                tap.before = None
                same = {} if change == "deleted" else {"version": version, "version_type": "external_gte"}
                method, sent = ("DELETE", None) if change == "deleted" else ("PUT", doc | {"colour": "blue"})
                http(engine.url, method, path, sent, {"refresh": "true"} | same)

        tap.reset()
        tap.before = write
        response = tapped.search(index, body)
        if tap.before:  # the plan has no more trips
            assert trip > 1
            return
        # By a later trip it may have been read whole, as it was when it matched.
        assert set(ids(response)) - ({"3"} if trip > 1 else set()) == {"1", "5"}
        assert {hit["_source"]["colour"] for hit in hits(response)} == {"red"}


@pytest.mark.parametrize("profile", ["rrf", "compat"])
@pytest.mark.parametrize(("size", "vanished"), [(10, None), (40, {"vanished_hits": 1})])
@pytest.mark.parametrize("way", ["sync"])
def test_a_page_that_loses_a_hit_on_every_attempt_is_filled_or_says_so(
    tapped, tap, engine, make_index, profile, size, vanished
):
    docs = [{"_id": str(n), "text": "fox " * (40 - n), "vec": [n, 0]} for n in range(40)]
    index, deleted = make_index(engine, docs), []

    def delete_the_best(seen):
        if fetches(seen):
            http(engine.url, "DELETE", f"/{index}/_doc/{len(deleted)}", params={"refresh": "true"})
            deleted.append(seen)

    tap.before = delete_the_best
    response = tapped.search(index, rrf(k=40, options={"rank_window_size": 50}, size=size, fusion=profile))
    assert len(deleted) == 3
    assert ids(response) == [str(n) for n in range(3, 40)][:size]
    assert response.get("fusion") == vanished


def test_an_index_that_keeps_no_sequence_numbers(tapped, tap, five):
    refusal = {"error": {"type": "illegal_argument_exception", "reason": "no seq_no here"}, "status": 400}

    def refuse(seen, answer):
        for place, search in enumerate(seen.searches if "responses" in answer else ()):
            if search.get("seq_no_primary_term"):
                answer["responses"][place] = refusal

    expected = tapped.search(five, summed(fusion="rrf"))["hits"]
    tap.after = refuse
    assert tapped.search(five, summed(fusion="rrf"), headers={"authorization": "Basic anew"})["hits"] == expected


@BODIES
def test_a_shard_without_a_live_copy_shows(entry, engine, five, body):
    nowhere = {"index.routing.allocation.require._name": "no-such-node"}
    name = f"{five}-red"
    http(engine.url, "PUT", f"/{name}", {"settings": nowhere}, {"wait_for_active_shards": "0"})
    try:
        shards = entry.search(f"{five},{name}", body)["_shards"]
        assert gap_in(http(engine.url, "POST", f"/{five},{name}/_search", {}))  # the commands see it in a plain search
    finally:
        http(engine.url, "DELETE", f"/{name}")
    assert (shards["total"], shards["successful"], shards["failed"]) == (2, 1, 1)


@pytest.mark.parametrize("fusion", [REFINED, {"method": "combsum", "complete": True}], ids=str)
def test_a_leg_that_fails_on_its_second_trip_is_not_hidden(tapped, tap, five, fusion):
    def reject(seen, answer):
        for place, search in enumerate(seen.searches if "responses" in answer else ()):
            if search.get("query", {}).get("bool", {}).get("minimum_should_match") and "text" in str(search):
                error = {"type": "rejected_execution_exception", "reason": "the queue is full"}
                answer["responses"][place] = {"error": error, "status": 429}

    tap.after, body = reject, summed(k=2, fusion=fusion | {"depth": 2})
    assert tapped.refusal(five, body).status == 429
    body["fusion"]["on_leg_failure"] = "degrade"
    assert tapped.search(five, body)["fusion"] == {"partial_legs": ["lexical"]}


def test_a_leg_that_only_rescores_and_fails_is_not_hidden(entry, five):
    body = summed(vector=(1, 2, 3), fusion={"method": "cascade"})
    assert entry.refusal(five, body).status == 400
    body["fusion"]["on_leg_failure"] = "degrade"
    response = entry.search(five, body)
    assert (ids(response), response["fusion"]["failed_legs"]) == (list("4321"), ["knn"])


@BODIES
@pytest.mark.meaning
@pytest.mark.usually_on("opensearch")
def test_an_index_made_anew_with_other_shards(entry, engine, make_index, body):
    index = make_index(engine, random_docs(60))
    for shards in (3, 2, 1, 2):
        entry.search(index, body)
        http(engine.url, "DELETE", f"/{index}")
        create_index(engine, index, random_docs(60), shards=shards)
        twin = make_index(engine, random_docs(60), shared=f"sixty{shards}", shards=shards)
        assert ids(entry.search(index, body)) == ids(entry.search(twin, body))


@BODIES
@pytest.mark.meaning
def test_a_shrunk_index_whose_sequence_numbers_repeat(entry, engine, make_index, body):
    source = make_index(engine, random_docs(60), shards=2)
    http(engine.url, "PUT", f"/{source}/_settings", {"index.blocks.write": True})
    http(engine.url, "POST", f"/{source}/_shrink/{source}-one", {"settings": {"index.number_of_shards": 1}})
    try:
        first, *later = (entry.search(f"{source}-one", body)["hits"] for _ in range(3))
        assert later == [first, first]
    finally:
        http(engine.url, "DELETE", f"/{source}-one")


@BODIES
@pytest.mark.meaning
def test_a_caller_who_may_only_search(tapped, tap, engine, many, body):
    expected = tapped.search(many, body)["hits"]
    tap.before = lambda seen: None if seen.path.endswith(("/_search", "/_field_caps")) else FORBIDDEN
    assert tapped.search(many, body, headers={"authorization": "Basic reader"})["hits"] == expected


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_search_needs_no_master(tapped, tap, engine, make_index):
    name = f"test-{uuid.uuid4().hex}"
    http(engine.url, "PUT", f"/_search/pipeline/{name}", pipeline(weights=[0.9, 0.1]))
    index = make_index(engine, FIVE, settings={"index.search.default_pipeline": name})
    expected = http(engine.url, "POST", f"/{index}/_search", hybrid())["hits"]["hits"]
    assert hits(tapped.search(index, hybrid())) == expected
    tapped.request("PUT", f"/{index}/_settings", {"refresh_interval": "2s"})  # so that the pipeline is asked for again

    def without_master(seen):
        if seen.method == "GET" and seen.path != "/" and "local" not in seen.params:
            assert seen.params["cluster_manager_timeout"]  # or it would wait for 30 s
            return 503, {"error": {"type": "cluster_manager_not_discovered_exception", "reason": None}, "status": 503}
        return None

    tap.reset()
    tap.before = without_master
    assert hits(tapped.search(index, hybrid())) == expected
    assert any(name in seen.path for seen in tap.seen)
    http(engine.url, "DELETE", f"/_search/pipeline/{name}")


def test_legs_sent_apart_are_sent_at_once(tapped, tap, five):
    both_legs = threading.Barrier(2, timeout=20)

    def wait_for_the_other(seen):
        if seen.path.endswith("/_msearch"):
            return FORBIDDEN
        if any(search.get("size") == 100 for search in seen.searches):
            both_legs.wait()
        return None

    tap.before = wait_for_the_other
    assert total(tapped.search(five, summed(fusion="rrf"), headers={"authorization": "Basic another"})) == 5
    assert not both_legs.broken


def test_the_clusters_refusal_of_a_caller_is_passed_on(tapped, tap, five):
    tapped.search(five, rrf())
    tap.before = lambda seen: FORBIDDEN
    error = tapped.refusal(five, rrf(), headers={"authorization": "Basic stranger"})
    assert (error.status, error.body) == FORBIDDEN
