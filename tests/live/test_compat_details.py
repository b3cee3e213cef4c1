"""compat in the small things that Elastic's own tests of `rrf` look at: totals, explanations and warnings."""

import json
import re

import elasticsearch
import pytest
import urllib3

from tests.entries import http
from tests.indices import FIVE, by_id, hits, knn, match, rrf

pytestmark = pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)

AS_INT = {"rest_total_hits_as_int": "true"}
RANK = {"rank": {"rrf": {"rank_constant": 1}}, "fusion": "compat"}
SUB_SEARCHES = {"sub_searches": [{"query": match()}, {"query": match("vixen")}]}


@pytest.fixture
def client(connect, engine):
    return connect("sync", engine.url, False)


@pytest.fixture
def proxy(connect, engine):
    return connect("proxy", engine.url, False)


@pytest.fixture
def commented(engine, make_index):
    """Each source also holds something that looks like a total."""
    extra = {"comments": [{"text": "fox"}, {"text": "fox den"}], "hits": {"total": {"value": 7, "relation": "eq"}}}
    comments = {"type": "nested", "properties": {"text": {"type": "text"}}}
    return make_index(engine, [doc | extra for doc in FIVE], shared="commented", properties={"comments": comments})


@pytest.mark.parametrize("fusion", ["compat", "auto"])
@pytest.mark.parametrize("way", ["sync", "proxy"])
def test_rest_total_hits_as_int_reaches_every_total(entry, commented, fusion):
    comments = {"nested": {"path": "comments", "query": {"match": {"comments.text": "fox"}}, "inner_hits": {}}}
    top = {"top": {"top_hits": {"size": 1}}}
    body = {
        "retriever": {"rrf": {"retrievers": [{"standard": {"query": comments}}, {"knn": knn()}]}},
        "collapse": {"field": "product", "inner_hits": {"name": "group"}},
        "aggs": top | {"colours": {"terms": {"field": "colour"}, "aggs": top}},
        "fusion": fusion,
    }
    (in_msearch,) = entry.request("POST", f"/{commented}/_msearch", [{}, body], AS_INT)["responses"]
    for response in (entry.search(commented, body, AS_INT), in_msearch):
        assert response["hits"]["total"] == 5
        groups = {hit["fields"]["product"][0]: hit["inner_hits"]["group"]["hits"]["total"] for hit in hits(response)}
        assert groups == {"a": 2, "b": 1, "c": 2}
        assert [hit["inner_hits"]["comments"]["hits"]["total"] for hit in hits(response)] == [2, 2, 2]
        aggs = response["aggregations"]
        assert aggs["top"]["hits"]["total"] == 5
        assert [bucket["top"]["hits"]["total"] for bucket in aggs["colours"]["buckets"]] == [3, 2]
        assert hits(response)[0]["_source"]["hits"] == {"total": {"value": 7, "relation": "eq"}}


def test_inner_totals_are_counted_where_the_outer_one_is_not(client, five):
    body = rrf(fusion="compat", track_total_hits=False, aggs={"top": {"top_hits": {"size": 1}}})
    response = client.search(five, body, AS_INT)
    assert (response["hits"]["total"], response["aggregations"]["top"]["hits"]["total"]) == (-1, 5)


def knn_explanations(engine, index):
    """The engine's own words for each hit of a `knn` child. A `rescorer` is a compound that needs no licence."""
    rescore = {"window_size": 10, "query": {"rescore_query": {"match_none": {}}}}
    body = {"retriever": {"rescorer": {"retriever": {"knn": knn()}, "rescore": rescore}}, "explain": True}
    response = http(engine.url, "POST", f"/{index}/_search", body)
    return {hit["_id"]: hit["_explanation"]["details"][0] for hit in hits(response)}


@pytest.mark.parametrize(
    "body",
    [
        rrf(),
        {
            "retriever": {
                "linear": {"retrievers": [{"retriever": each} for each in rrf()["retriever"]["rrf"]["retrievers"]]}
            }
        },
        {"query": match(), "knn": knn(), **RANK},
    ],
    ids=["rrf", "linear", "rank"],
)
def test_a_knn_childs_explanation_ends_in_the_engines_leaf(client, engine, five, body):
    found, expected = (
        by_id(client.search(five, body | {"fusion": "compat", "explain": True})),
        knn_explanations(engine, five),
    )
    assert len(expected) == 4
    for name, theirs in expected.items():
        (ours,) = found[name]["_explanation"]["details"][1]["details"]
        assert theirs["details"][0]["description"].startswith("found vector with calculated similarity: ")
        assert (ours["value"], ours["details"]) == (theirs["value"], theirs["details"])


NAMED = {"match": {"text": {"query": "fox", "_name": "words"}}}


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ({"query": NAMED, "knn": knn(_name="near")}, [" [words]", " [near]"]),
        ({"query": {"bool": {"must": NAMED, "_name": "outer"}}, "knn": knn()}, [" [outer]", ""]),
        ({"sub_searches": [{"query": NAMED}, {"query": {"knn": knn(_name="near")}}]}, [" [words]", " [near]"]),
        (
            {"sub_searches": [{"query": {"bool": {"must": NAMED}}}, {"query": {"knn": knn(_name="near")}}]},
            ["", " [near]"],
        ),
    ],
    ids=["query and knn", "the root's name", "sub_searches", "not an inner name"],
)
def test_rank_rrf_explains_each_query_under_its_name(client, five, body, names):
    found = by_id(client.search(five, body | RANK | {"explain": True}))
    assert [child["description"] for child in found["3"]["_explanation"]["details"]] == [
        f"rrf score: [0.33333334], for rank [2] in query at index [0]{names[0]} computed as [1 / (2 + 1)], "
        "for matching query with score",
        f"rrf score: [0.5], for rank [1] in query at index [1]{names[1]} computed as [1 / (1 + 1)], "
        "for matching query with score",
    ]
    absent = found["5"]["_explanation"]["details"][0]
    assert absent["description"] == f"rrf score: [0], result not found in query at index [0]{names[0]}"
    assert "words" in found["3"]["matched_queries"]


def deprecated(field):
    return f"Deprecated field [{field}] used, replaced by [retriever]"


def warnings_of(proxy, path, *lines):
    data = "".join(json.dumps(line) + "\n" for line in lines)
    kind = "application/x-ndjson" if path.endswith("_msearch") else "application/json"
    response = urllib3.request("POST", proxy.url + path, body=data, headers={"content-type": kind}, retries=False)
    assert response.status == 200
    headers = response.headers.getlist("warning")
    return sorted(re.fullmatch(r'299 Elasticsearch-\d+\.\d+\.\d+\S* "(.*)"', header)[1] for header in headers)


def test_the_proxy_warns_of_rank_and_sub_searches_as_the_engine_does(proxy, five):
    ranked, both = {"query": match(), "knn": knn(), **RANK}, [deprecated("rank"), deprecated("sub_searches")]
    assert warnings_of(proxy, f"/{five}/_search", ranked) == [deprecated("rank")]
    assert warnings_of(proxy, f"/{five}/_search", SUB_SEARCHES | RANK) == both
    assert warnings_of(proxy, f"/{five}/_msearch", {}, ranked, {}, SUB_SEARCHES | RANK) == both

    assert warnings_of(proxy, f"/{five}/_search", rrf(fusion="compat")) == []
    older = ranked | {"fusion": {"profile": "compat", "compat_version": "8.15"}}
    assert warnings_of(proxy, f"/{five}/_search", older) == []


def test_the_client_warns_of_rank_and_sub_searches(client, five):
    with pytest.warns(elasticsearch.ElasticsearchWarning) as caught:
        client.search(five, SUB_SEARCHES | RANK)
    assert sorted(str(each.message) for each in caught) == [deprecated("rank"), deprecated("sub_searches")]
