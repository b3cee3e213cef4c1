"""Pages repeat, join up and end."""

import pytest

from tests.entries import http
from tests.indices import RED, hits, hybrid, ids, knn, match, pipeline, rrf, scores, summed, total

pytestmark = pytest.mark.meaning


def pages(entry, index, body, size):
    """Every hit, by the loop that frameworks use: until the total is reached, or a page is empty."""
    found, start = [], 0
    while True:
        response = entry.search(index, body | {"from": start, "size": size})
        found += hits(response)
        start += size
        if start >= total(response) or not hits(response):
            return found, total(response)


@pytest.mark.parametrize(
    "body",
    [
        rrf(k=30, options={"rank_window_size": 50}),
        hybrid(k=30, options={"pagination_depth": 50}, search_pipeline=pipeline()),
        summed(k=30, fusion={"method": "rrf", "depth": 50}),
        summed(k=30, fusion="auto"),
    ],
    ids=["compat retriever", "compat hybrid", "rrf", "auto"],
)
def test_three_pages_equal_one_request(entry, many, body):
    joined = [hit for start in (0, 10, 20) for hit in hits(entry.search(many, body | {"from": start, "size": 10}))]
    assert joined == hits(entry.search(many, body | {"size": 30}))


@pytest.mark.parametrize("more", [{}, {"post_filter": RED}], ids=["", "post_filter"])
@pytest.mark.parametrize("fusion", [{"method": "rrf", "depth": 20}, {"profile": "auto", "depth": 20}])
def test_paging_goes_through_every_match_once(entry, engine, many, fusion, more):
    body = summed(k=25, fusion=fusion, **more)
    found, counted = pages(entry, many, body, 17)
    names = [hit["_id"] for hit in found]
    assert len(names) == len(set(names)) == counted
    assert set(names) >= set(ids(http(engine.url, "POST", f"/{many}/_search", {"query": match(), "size": 300, **more})))
    assert [hit["_score"] for hit in found] == sorted((hit["_score"] for hit in found), reverse=True)
    assert found == hits(entry.search(many, body | {"size": 300}))


def test_collapsed_paging_goes_through_every_group_once(entry, many):
    body = summed(k=10, fusion={"method": "rrf", "depth": 10})
    groups = dict.fromkeys(hit["_source"]["product"] for hit in hits(entry.search(many, body | {"size": 300})))
    found, _ = pages(entry, many, body | {"collapse": {"field": "product"}}, 7)
    assert [hit["fields"]["product"][0] for hit in found] == list(groups)


def test_compat_stops_at_its_window_and_explain_says_so(entry, many):
    body = rrf(options={"rank_window_size": 20}, fusion={"explain": True})
    found, counted = pages(entry, many, body, 8)
    assert (len(found), counted > 100) == (20, True)
    about = entry.search(many, body)["fusion"]
    assert (about["reachable"], about["matched"]) == (20, counted)


def test_the_total_of_disjoint_shallow_legs_is_what_paging_yields(entry, five):
    body = {"query": match(), "knn": knn((3, 0), k=1, filter={"term": {"price": 50}}), "fusion": {"depth": 2}}
    found, counted = pages(entry, five, body, 2)
    assert len(found) == counted == 5


def test_paging_ends_at_max_result_window(entry, five):
    assert ids(entry.search(five, summed(fusion="rrf", **{"from": 9990}))) == []
    assert "max_result_window" in str(entry.refusal(five, summed(fusion="rrf", **{"from": 9991})))


def test_ties_are_broken_as_each_profile_says_on_every_run(entry, engine, make_index):
    order = {"1": (4, 4), "2": (3, 5), "3": (2, 3), "4": (1, 2), "5": (0, 1)}
    docs = [{"_id": name, "text": "fox " * count, "vec": [place, 0]} for name, (count, place) in order.items()]
    index = make_index(engine, docs, shared="ties")
    for _ in range(3):
        response = entry.search(index, rrf(k=5, options={"rank_constant": 1, "rank_window_size": 5}))
        assert (ids(response), scores(response)) == (list("14235"), [0.7, 0.53333336, 0.5, 0.5, 0.5])
        assert ids(entry.search(index, summed(k=5, fusion={"method": "rrf", "k": 1}))) == list("14523")
