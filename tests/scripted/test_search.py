"""Trips, totals, a changing index and failed legs, with each reply scripted."""

import pytest

from tests.indices import FIVE, RED, hits, ids, knn, match, random_docs, rrf, summed, total
from tests.scripted.cluster import ScriptedCluster, error

# By RRF, of the rankings 4, 3, 2, 1 and 3, 2, 1, 5, 4.
FUSED = ["3", "2", "4", "1", "5"]
SHALLOW = {"method": "rrf", "depth": 4}
MANY = random_docs(80)


@pytest.fixture(params=["opensearch", "elasticsearch"])
def kind(request):
    return request.param


def warm(docs, kind="opensearch"):
    """Returns a cluster of which esfusion has learnt all that it remembers."""
    cluster = ScriptedCluster(docs, kind)
    cluster.search(summed(fusion="rrf"))
    return cluster


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("fusion", ["rrf", SHALLOW])
def test_the_scripted_cluster_agrees_with_a_real_one(connect, engine, five, fusion):
    body = summed(fusion=fusion, post_filter=RED)
    real, scripted = connect("sync", engine.url, engine.is_opensearch).search(five, body), warm(FIVE).search(body)
    assert (ids(scripted), total(scripted)) == (ids(real), total(real))


@pytest.mark.parametrize(
    ("body", "trips"),
    [
        (summed(fusion="auto"), 1),
        (summed(fusion={"profile": "auto", "depth": 40}), 1),
        (summed(fusion="auto", **{"from": 32}), 2),
        (summed(fusion={"profile": "auto", "weigh": False}), 2),
        (summed(fusion="rrf"), 2),
        (summed(fusion={"method": "rrf", "depth": 12}), 1),
        (summed(fusion={"method": "combsum", "complete": True, "depth": 30}), 3),
        (rrf(), 1),
        (rrf(k=50, options={"rank_window_size": 50}, size=10), 2),
    ],
)
def test_the_number_of_trips(kind, body, trips):
    cluster = warm(MANY, kind)
    assert len(hits(cluster.search(body))) == 10
    assert [len(requests) for requests in cluster.trips] == [1] * trips


def test_only_the_first_search_asks_about_the_cluster_until_the_answer_is_old(kind):
    cluster = ScriptedCluster(FIVE, kind)

    def look_ups():
        assert ids(cluster.search(summed(fusion="rrf"))) == FUSED
        return [request.path for trip in cluster.trips for request in trip if request.method == "GET"]

    assert "/" in look_ups()
    assert look_ups() == []
    cluster.clock.advance(3600)
    assert "/" in look_ups()


def matches(depth):
    """Returns the ids of every lexical match and of the nearest neighbours."""
    nearest = sorted(MANY, key=lambda doc: doc["vec"][0] ** 2 + doc["vec"][1] ** 2)[:depth]
    return {doc["_id"] for doc in MANY if "fox" in doc["text"].split() or doc in nearest}


@pytest.mark.parametrize("profile", ["auto", "rrf"])
@pytest.mark.parametrize("depth", [4, 30])
@pytest.mark.parametrize("page", [{}, {"size": 0}, {"from": 35}])
def test_the_total_is_every_lexical_match_and_each_neighbour_once(kind, profile, depth, page):
    response = warm(MANY, kind).search(summed(fusion={"profile": profile, "depth": depth}, **page))
    assert response["hits"]["total"] == {"value": len(matches(depth)), "relation": "eq"}


@pytest.mark.parametrize("fusion", ["auto", "rrf", SHALLOW])
def test_the_total_is_as_the_caller_asks_for_it(fusion):
    cluster = warm(FIVE)

    def found(params=None, **body):
        return cluster.search(summed(fusion=fusion, **body), params)["hits"]

    assert found(track_total_hits=3)["total"] == {"value": 3, "relation": "gte"}
    assert found(track_total_hits=5)["total"] == {"value": 5, "relation": "eq"}
    assert found(post_filter=RED)["total"] == {"value": 3, "relation": "eq"}
    assert "total" not in found(track_total_hits=False)


def test_pages_past_the_fused_list_show_every_match_once():
    cluster, fusion = warm(MANY), {"method": "rrf", "depth": 15}
    pages = [ids(cluster.search(summed(fusion=fusion, **{"from": start}))) for start in range(0, 60, 10)]
    assert sorted(id_ for page in pages for id_ in page) == sorted(matches(15))


def before_second_trip(cluster, change):
    cluster.before_trip = lambda number: change() if number == 1 else None


@pytest.mark.parametrize("known", [ScriptedCluster, warm], ids=["by id", "by sequence number"])
@pytest.mark.parametrize("fusion", [{"profile": "auto", "weigh": False}, "rrf"])
@pytest.mark.parametrize("change", ["deleted", "rewritten"])
def test_a_change_between_trips_gives_the_answer_of_the_new_index(known, fusion, change):
    cluster = known(FIVE)

    def after_the_legs(body, reply):
        if "knn" in str(body):
            cluster.spoil = lambda body, reply: reply
            if change == "deleted":
                del cluster.docs["3"]
            else:
                cluster.write(FIVE[2] | {"text": "vixen", "vec": [20, 0]})
        return reply

    cluster.spoil = after_the_legs
    response = cluster.search(summed(fusion=fusion))
    assert ids(response)[0] != "3"
    assert response["hits"] == cluster.search(summed(fusion=fusion))["hits"]


def test_a_document_that_stops_passing_the_filter_is_never_shown():
    cluster = warm(FIVE)
    before_second_trip(cluster, lambda: cluster.write(FIVE[2] | {"colour": "blue"}))
    body = {"query": {"bool": {"must": match(), "filter": RED}}, "knn": knn(filter=RED), "fusion": "rrf"}
    response = cluster.search(body)
    assert (ids(response), total(response)) == (["1", "5"], 2)


def test_a_search_ends_though_its_best_hit_changes_before_every_trip():
    cluster = warm(FIVE)
    cluster.before_trip = lambda number: cluster.write(FIVE[2])
    assert ids(cluster.search(summed(fusion="rrf"))) == FUSED
    assert len(cluster.trips) == 6  # two attempts that start again, and one that does not


def test_the_next_hit_fills_in_when_hits_keep_being_deleted():
    cluster = warm(FIVE)
    doomed = {1: "3", 3: "2", 5: "4"}  # the best hit of each attempt
    cluster.before_trip = lambda number: cluster.docs.pop(doomed.get(number), None)
    assert ids(cluster.search(summed(fusion="rrf", size=2))) == ["1", "5"]


def failing(word, failure):
    return lambda body, reply: failure if word in str(body) else reply


@pytest.mark.parametrize("fusion", ["auto", "rrf", SHALLOW])
def test_a_failed_leg_fails_the_search_with_its_own_error(kind, fusion):
    cluster = warm(FIVE, kind)
    cluster.spoil = failing("knn", error(429, "rejected_execution_exception"))
    reply = cluster.run(summed(fusion=fusion))
    assert (reply.status, reply.cause["type"]) == (429, "rejected_execution_exception")


@pytest.mark.parametrize("profile", ["auto", "rrf"])
@pytest.mark.parametrize(("word", "leg", "left"), [("knn", "knn", "4321"), ("fox", "lexical", "32154")])
def test_under_degrade_the_other_leg_answers_and_the_response_says_so(kind, profile, word, leg, left):
    cluster = warm(FIVE, kind)
    cluster.spoil = failing(word, error(503))
    response = cluster.search(summed(fusion={"profile": profile, "on_leg_failure": "degrade"}))
    assert (ids(response), total(response)) == (list(left), len(left))
    assert response["fusion"]["failed_legs"] == [leg]


def test_a_search_fails_under_degrade_too_if_no_leg_is_left():
    cluster = warm(FIVE)
    cluster.spoil = lambda body, reply: error(503)
    assert cluster.run(summed(fusion={"profile": "rrf", "on_leg_failure": "degrade"})).status == 503


def test_a_leg_that_timed_out_marks_the_response():
    cluster = warm(FIVE)

    def time_out(body, reply):
        reply.body["timed_out"] = "knn" in str(body)
        return reply

    cluster.spoil = time_out
    response = cluster.search(summed(fusion="rrf"))
    assert (ids(response), response["timed_out"], response["fusion"]) == (FUSED, True, {"partial_legs": ["knn"]})
