"""compat against OpenSearch 2.19.1's own `hybrid` query."""

import json

import pytest

from esfusion.cli import main
from esfusion.fusion import opensearch
from esfusion.search.compat import opensearch as sorting
from tests.entries import http
from tests.indices import COLOURS, RED, WORDS, hits, hybrid, match, pipeline, point_in_time, random_docs, total

pytestmark = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
RANKER = {"phase_results_processors": [{"score-ranker-processor": {"combination": {"technique": "rrf"}}}]}


def verify(url, index, *more):
    return main(["verify", "--url", url, "--index", index, *map(str, more)])


def test_random_requests_get_identical_answers(engine, many, request, capsys):
    count = 1000 if request.config.getoption("--thorough") else 150
    assert verify(engine.url, many, "--count", count, "--seed", 7) == 0
    lines = capsys.readouterr().out.splitlines()
    assert int(lines[1].split()[0]) > 0.95 * count
    assert not any("repeatable" in line or "intended" in line for line in lines)


def test_several_indices(engine, make_index):
    names = [make_index(engine, random_docs(300), shared=f"many{shards}", shards=shards) for shards in (1, 3)]
    assert verify(engine.url, ",".join(names), "--count", 40) == 0


@pytest.mark.parametrize("through_proxy", [False, True])
def test_verify_catches_a_rank_that_is_off_by_one(connect, engine, five, monkeypatch, capsys, through_proxy):
    right = opensearch._reciprocal
    monkeypatch.setattr(opensearch, "_reciprocal", lambda n: right(n - 1))
    url = connect("proxy", engine.url, True).url if through_proxy else engine.url
    assert verify(url, five, "--count", 40) == 1
    output = capsys.readouterr().out
    smallest = json.loads(output.partition("The smallest differing request:\n")[2].splitlines()[0])
    assert len(smallest["query"]["hybrid"]["queries"]) == 1
    assert "scores: hit 1: native has" in output
    assert "score-ranker-processor" in str(smallest)


def test_verify_takes_the_users_requests(engine, five, tmp_path, capsys):
    path = tmp_path / "requests.jsonl"
    path.write_text(json.dumps(hybrid(search_pipeline=RANKER), indent=1) + "\r\n\r\n" + json.dumps(hybrid()))
    assert verify(engine.url, five, "--requests", path) == 0
    assert "1 x the cluster did not fuse, and returned marker hits" in capsys.readouterr().out
    path.write_text(json.dumps(hybrid()) + '\n{"query": {"match_all": {}}}')
    assert verify(engine.url, five, "--requests", path) == 3
    assert "line 2: request 2 is not a hybrid search" in capsys.readouterr().err


def same_as_native(entry, engine, index, body, params=None):
    native = http(engine.url, "POST", f"/{index}/_search" if index else "/_search", body, params)
    ours = entry.search(index, body | {"fusion": "compat"}, params)
    for response in (native, ours):
        del response["took"]
        response.pop("pit_id", None)
    return ours == native or pytest.fail(f"native: {native}\ncompat: {ours}")


@pytest.mark.parametrize("fusion", [pipeline("l2", "geometric_mean", [0.3, 0.7]), RANKER], ids=["l2", "rrf"])
@pytest.mark.parametrize(
    "more",
    [
        {"highlight": {"fields": {"text": {}}}, "fields": ["price"], "version": True},
        {"collapse": {"field": "colour"}},
        {"rescore": {"window_size": 50, "query": {"rescore_query": match("dog")}}},
        {"rescore": {"window_size": 4, "query": {"rescore_query": match("dog"), "query_weight": 0.2}}},
        {"suggest": {"spelling": {"text": "foks", "term": {"field": "text"}}}},
        {"min_score": 0.9, "aggs": COLOURS, "post_filter": RED},
        {"aggs": {"best": {"top_hits": {"size": 2}}}},
        {"sort": ["_score"]},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_whole_response_is_the_same(connect, engine, many, fusion, more):
    body = hybrid("fox river", k=20, options={"pagination_depth": 15}, search_pipeline=fusion, **more)
    assert same_as_native(connect("sync", engine.url, True), engine, many, body)


def test_with_a_point_in_time_an_alias_or_routing(connect, engine, many):
    entry, body = connect("sync", engine.url, True), hybrid("fox river", k=20, search_pipeline=RANKER)
    with point_in_time(engine, many) as pit:
        assert same_as_native(entry, engine, None, body | {"pit": pit})
    http(engine.url, "PUT", f"/{many}/_alias/{many}-red", {"filter": RED})
    assert same_as_native(entry, engine, f"{many}-red", body)
    assert same_as_native(entry, engine, many, body, {"routing": "a,b"})


def test_an_alias_that_is_routed_to_some_shards(connect, engine, make_index):
    index = make_index(engine, random_docs(300), shards=5)
    for routing in ("a,b", "c,d,e", "u8,u9"):
        alias = f"{index}-{routing.replace(',', '')}"
        http(engine.url, "PUT", f"/{index}/_alias/{alias}", {"search_routing": routing})
        for _ in range(2):
            assert same_as_native(connect("sync", engine.url, True), engine, alias, hybrid(search_pipeline=RANKER))


@pytest.mark.parametrize(
    "more",
    [
        {"sort": "price"},
        {"sort": [{"colour": "desc"}, "price"], "from": 3},
        {"sort": {"colour": "asc", "price": "desc"}, "search_after": ["green", 50]},
        {
            "sort": [{"absent": {"unmapped_type": "keyword", "missing": "_first"}}],
            "highlight": {"fields": {"text": {}}},
        },
        {"sort": ["colour"], "aggs": COLOURS, "post_filter": RED, "min_score": 0.9},
        {"sort": ["price"], "search_after": [1000]},
    ],
    ids=str,
)
def test_a_sorted_response_is_the_same_while_the_legs_fit_their_depth(connect, engine, many, more):
    body = hybrid("fox river", k=20, options={"pagination_depth": 300}, search_pipeline=pipeline(), size=40, **more)
    assert same_as_native(connect("sync", engine.url, True), engine, many, body)


def test_a_cursor_visits_what_opensearchs_own_does(connect, engine, many):
    entry, seen = connect("sync", engine.url, True), []
    body = hybrid(k=20, search_pipeline=pipeline(), sort=[{"price": "desc"}, "_id"], size=25)
    while page := hits(native := http(engine.url, "POST", f"/{many}/_search", body)):
        ours = entry.search(many, body | {"fusion": "compat"})
        assert [(hit["_id"], hit["sort"]) for hit in hits(ours)] == [(hit["_id"], hit["sort"]) for hit in page]
        assert total(ours) == total(native)
        seen += page
        body |= {"search_after": page[-1]["sort"]}
    assert len(seen) == total(native) > 50


@pytest.mark.parametrize(
    "more",
    [
        {"search_after": [1]},
        {"sort": ["_score"], "search_after": [1]},
        {"sort": ["price", "_score"]},
        {"sort": ["price"], "track_scores": True},
        {"sort": ["price"], "search_after": [1, 2]},
        {"sort": ["price"], "search_after": [1], "from": 1, "options": {"pagination_depth": 9}},
        {"sort": ["price"], "rescore": {"query": {"rescore_query": RED}}},
        {"sort": ["absent"]},
    ],
    ids=str,
)
def test_a_wrong_sort_is_refused_in_opensearchs_words(connect, engine, five, more):
    entry, body = connect("sync", engine.url, True), hybrid(search_pipeline=pipeline(), **more)
    native = entry.refusal(five, body | {"fusion": "native"})
    ours = entry.refusal(five, body | {"fusion": "compat"})
    assert ours.body["error"]["root_cause"][0]["reason"] == native.body["error"]["root_cause"][0]["reason"]


def test_verify_tells_opensearchs_own_faults_from_a_wrong_sort(engine, many, tmp_path, monkeypatch, capsys):
    path = tmp_path / "requests.jsonl"
    bodies = [hybrid(word, k=20, search_pipeline=pipeline(), sort=["colour"]) for word in WORDS]
    shallow = {"options": {"pagination_depth": 3}, "sort": ["colour", "_doc"], "size": 30}
    bodies += [hybrid(word, k=20, search_pipeline=pipeline(), **shallow) for word in WORDS[:4]]
    bodies.append(hybrid(sort=["price"]))
    bodies.append(hybrid(search_pipeline=pipeline(), sort=["price", "_doc"]))
    path.write_text("\n".join(map(json.dumps, bodies)))
    assert verify(engine.url, many, "--requests", path) == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("scores that it has mixed up", "beyond `pagination_depth`", "marker hits"))
    monkeypatch.setattr(sorting, "_sorted_by_cluster", lambda *_: (yield from ()) or {})
    assert verify(engine.url, many, "--requests", path) == 1
    assert "sort values: hit" in capsys.readouterr().out


@pytest.mark.usually_on("opensearch")
def test_a_later_page_of_no_hits_is_empty(entry, five):
    query = {"hybrid": {"queries": [{"match": {"text": "absent"}}], "pagination_depth": 1}}
    assert entry.search(five, {"query": query, "from": 1, "fusion": "compat"})["hits"]["hits"] == []
