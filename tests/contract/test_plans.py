"""Speed never changes an answer, and a search pays only for what it uses."""

import itertools

import pytest

import esfusion.search.plan
from esfusion import background
from esfusion.clients.cluster import Cluster
from tests.entries import http
from tests.indices import COLOURS, RED, hybrid, ids, pipeline, random_docs, rrf, summed

FUSIONS = [
    summed("fox dog", fusion="auto"),
    summed("fox dog", fusion={"profile": "auto", "dedup_by": "product", "depth": 30}),
    summed("fox dog", fusion="rrf"),
    summed("fox dog", fusion={"method": "rrf", "depth": 8}),
    rrf("fox dog", k=10),
    summed("fox dog", fusion={"method": "combsum", "complete": True, "depth": 20}),
    rrf("fox dog", k=30, options={"rank_window_size": 30}),
    hybrid("fox dog", k=30, options={"pagination_depth": 30}, search_pipeline=pipeline()),
]
FEATURES = [
    {},
    {"_source": ["price", "text"]},
    {"_source": {"excludes": ["vec"]}, "track_total_hits": 150},
    {"_source": ["pr*"], "track_total_hits": False},
    {"_source": False, "version": True, "from": 20},
    {"post_filter": RED, "aggs": COLOURS},
    {"collapse": {"field": "product"}, "highlight": {"fields": {"text": {}}}},
    {"min_score": 0.02, "seq_no_primary_term": True},
]
pytestmark = pytest.mark.usually_on("opensearch", "elasticsearch")


def answers(engine, index, bodies):
    cluster = Cluster(engine.url)
    cluster.search(index, bodies[0])
    background.finish(None)  # it has learnt the shortcuts
    return [cluster.search(index, body) | {"took": 0} for body in bodies]


def the_long_way(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(esfusion.search.plan, "_QUICK_ATTEMPTS", 0)
        return answers(*arguments)


@pytest.mark.parametrize("shards", [1, 3])
def test_every_plan_gives_the_same_answer(engine, make_index, monkeypatch, shards):
    index = make_index(engine, random_docs(300), shared=f"random{shards}", shards=shards)
    bodies = [fusion | feature for fusion, feature in itertools.product(FUSIONS, FEATURES)]
    for body, quick, careful in zip(
        bodies, answers(engine, index, bodies), the_long_way(monkeypatch, engine, index, bodies), strict=True
    ):
        assert quick == careful, body


@pytest.mark.parametrize("body", [hybrid(fusion="combsum"), summed(fusion="rrf")], ids=["hybrid", "rrf"])
def test_a_deep_search_of_one_shard_takes_two_trips_and_reads_no_stored_field_for_its_legs(
    tapped, tap, engine, make_index, body
):
    index = make_index(engine, random_docs(300), shared="random1", shards=1)
    tapped.search(index, body)  # which shows that there is one shard
    tap.reset()
    tapped.search(index, body)
    assert [search.get("stored_fields") for search in tap.searches[:2]] == ["_none_"] * 2
    assert len([seen for seen in tap.seen if seen.searches]) == 2
    assert not any(word in str(tap.searches) for word in ("script", "['_id']"))


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_pipeline_that_is_changed_through_esfusion_applies_at_once(entry, engine, five):
    name = f"{five}-changing"
    try:
        for weights, best in (([1.0, 0.0], "4"), ([0.0, 1.0], "3")):
            entry.request("PUT", f"/_search/pipeline/{name}", pipeline(weights=weights))
            assert ids(entry.search(five, hybrid(search_pipeline=name)))[0] == best
    finally:
        http(engine.url, "DELETE", f"/_search/pipeline/{name}")
