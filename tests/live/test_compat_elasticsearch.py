"""compat against what can be had of Elasticsearch's own fusion."""

import json
import random

import pytest

from esfusion.cli import main
from esfusion.fusion import elasticsearch as arithmetic
from esfusion.fusion.float32 import SMALLEST, f32
from tests.engines import LiveEngine, container, docker_answers
from tests.entries import http
from tests.indices import COLOURS, RED, WORDS, create_index, hits, ids, knn, match, random_docs, rrf, scores, total

ON_ELASTICSEARCH = pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)


@pytest.fixture(scope="module")
def published(data):
    """Known answers from Elastic's documentation and tests."""
    cases = json.loads((data / "spec" / "elasticsearch-vectors.json").read_text())["cases"]
    cases = [case for case in cases if case["engine"] == "retriever"]
    assert len(cases) >= 20
    return cases


def raw_scores(leaf):
    return dict(zip(leaf["ids"], leaf.get("scores") or range(99, 0, -1), strict=False))


def in_the_core(fusion, order):
    window, values = fusion.get("rank_window_size", 10), []
    for child in fusion["children"]:
        ranking = in_the_core(child["fusion"], order) if "fusion" in child else raw_scores(child)
        ranking = dict(list(ranking.items())[:window])
        if fusion["type"] == "rrf":
            values.append(arithmetic.reciprocal_ranks(ranking, fusion.get("rank_constant", 60)))
        else:
            values.append(arithmetic.normalized(ranking, child.get("normalizer", "none")))
    fused = arithmetic.weighted_sum(values, [child.get("weight", 1) for child in fusion["children"]])
    return arithmetic.cut(fused, order.index, window, fusion.get("min_score"))


def test_published_answers_in_the_core(published):
    for case in published:
        fused = list(in_the_core(case["fusion"], case["doc_order"]).items())
        for page in case["pages"]:
            expected = list(zip(page["ids"], map(f32, page["float32_scores"]), strict=True))
            assert fused[page["from"] :][: page["size"]] == expected, case["name"]


def as_retriever(fusion):
    entries = []
    for child in fusion["children"]:
        if "fusion" in child:
            retriever = as_retriever(child["fusion"])
        else:
            each = [
                {"constant_score": {"filter": {"ids": {"values": [name]}}, "boost": score}}
                for name, score in raw_scores(child).items()
            ]
            retriever = {"standard": {"query": {"bool": {"should": each}}}}
        entries.append({"retriever": retriever} | {key: child[key] for key in ("weight", "normalizer") if key in child})
    options = {key: value for key, value in fusion.items() if key not in ("type", "children")}
    return {fusion["type"]: options | {"retrievers": entries}}


def test_published_answers_end_to_end(entry, engine, make_index, published):
    for case in published:
        order = case["doc_order"]
        index = make_index(engine, [{"_id": name} for name in order], shared=f"order{''.join(order)}")
        for page in case["pages"]:
            body = {"retriever": as_retriever(case["fusion"]), "from": page["from"], "size": page["size"]}
            response = entry.search(index, body)
            assert ids(response) == page["ids"], case["name"]
            assert scores(response) == [score or SMALLEST for score in page["float32_scores"]], case["name"]
            assert total(response) == page.get("total", total(response)), case["name"]


def random_request(rng):
    """One child and the rest of a body."""
    words = match(" ".join(rng.sample(WORDS, 2)))
    child = rng.choice(
        [
            {"standard": {"query": words}},
            {"standard": {"query": words, "filter": RED, "_name": "leg"}},
            {"standard": {"query": words, "min_score": 1.2}},
            {"standard": {"query": {"constant_score": {"filter": words}}}},
            {"knn": knn((rng.random(), rng.random()), k=rng.choice([5, 40]), _name="leg")},
        ]
    )
    window = rng.choice([5, 20])
    features = {
        "from": rng.randrange(window + 2),
        "size": rng.randint(0, window),
        "aggs": rng.choice([COLOURS, {"best": {"top_hits": {"size": 30, "_source": False}}}]),
        "post_filter": {"range": {"price": {"lt": 50}}},
        "collapse": {"field": "product", "inner_hits": {"name": "more", "_source": False}},
        "min_score": rng.choice([0.5, 1.5]),
        "track_total_hits": rng.choice([True, 3, 50]),
        "highlight": {"fields": {"text": {}}},
    }
    body = {key: value for key, value in features.items() if rng.random() < 0.3}
    if body.get("track_total_hits") in (3, 50):  # the engine may then lose names and highlights, which compat keeps
        body.pop("highlight", None)
        next(iter(child.values())).pop("_name", None)
    return child, window, body


@ON_ELASTICSEARCH
def test_paging_counting_and_features_equal_the_retriever_engines(connect, engine, many, request):
    """`rescorer` is free and runs on the same engine as `rrf`. Set to change nothing, it equals a plain `linear`."""
    entry, rng = connect("sync", engine.url, False), random.Random(3)
    for _ in range(1000 if request.config.getoption("--thorough") else 150):
        child, window, body = random_request(rng)
        rescore = {"window_size": window, "query": {"rescore_query": {"match_none": {}}}}
        native = http(
            engine.url,
            "POST",
            f"/{many}/_search",
            body | {"retriever": {"rescorer": {"retriever": child, "rescore": rescore}}},
        )
        ours = entry.search(
            many, body | {"retriever": {"linear": {"retrievers": [{"retriever": child}], "rank_window_size": window}}}
        )
        assert (ours["hits"], ours.get("aggregations")) == (native["hits"], native.get("aggregations")), (
            child,
            window,
            body,
        )


def test_ties_across_shards_go_by_shard_and_then_by_lucenes_order(entry, engine, many):
    in_order = ids(http(engine.url, "POST", f"/{many}/_search", {"size": 300, "_source": False}))
    response = entry.search(many, rrf(k=30, options={"rank_window_size": 30}))
    keys = [(-hit["_score"], in_order.index(hit["_id"])) for hit in hits(response)]
    assert len(set(scores(response))) < 25
    assert keys == sorted(keys)


def test_a_rescorer_below_and_above_a_fusion(entry, five):
    rescore = {"window_size": 3, "query": {"rescore_query": {"constant_score": {"filter": {"term": {"price": 20}}}}}}
    below = {"rescorer": {"retriever": {"standard": {"query": match()}}, "rescore": rescore}}
    response = entry.search(five, {"retriever": {"rrf": {"retrievers": [below], "rank_window_size": 3}}})
    assert (ids(response), total(response)) == (["2", "4", "3"], 4)
    above = {
        "retriever": {"rescorer": {"retriever": rrf(options={"rank_constant": 1})["retriever"], "rescore": rescore}}
    }
    response = entry.search(five, above)
    assert (ids(response), scores(response)) == (["2", "3", "4"], [1.5833334, 0.8333334, 0.5])
    assert ids(entry.search(five, above | {"fusion": "rrf"}))[:3] == ["2", "3", "4"]


def test_children_that_sort_or_collapse(entry, five):
    def alone(child):
        return ids(entry.search(five, {"retriever": {"rrf": {"retrievers": [{"standard": child}]}}}))

    assert alone({"sort": {"price": "desc"}}) == list("54321")
    assert alone({"query": match(), "collapse": {"field": "colour"}}) == ["4", "3"]
    assert alone({"filter": RED}) == ["1", "3", "5"]


def test_sub_searches_and_a_list_of_knn(entry, five):
    blue = {"term": {"colour": "blue"}}
    old = {
        "sub_searches": [{"query": match()}, {"query": match("vixen")}],
        "knn": [knn(filter=blue)],
        "rank": {"rrf": {"window_size": 4}},
    }
    children = [{"standard": {"query": match()}}, {"standard": {"query": match("vixen")}}, {"knn": knn(filter=blue)}]
    new = {"retriever": {"rrf": {"retrievers": children, "rank_window_size": 4}}}
    assert entry.search(five, old)["hits"] == entry.search(five, new)["hits"]


def test_the_query_and_fields_shorthand(entry, five):
    lexical = {"multi_match": {"query": "fox", "type": "most_fields", "fields": ["text^2", "colour"]}}
    spelled = {"retriever": {"rrf": {"retrievers": [{"standard": {"query": lexical}}], "filter": RED}}}
    short = {"retriever": {"rrf": {"query": "fox", "fields": ["text^2", "colour"], "filter": RED}}}
    assert entry.search(five, short)["hits"] == entry.search(five, spelled)["hits"]
    assert ids(entry.search(five, {"retriever": {"linear": {"query": "vixen", "normalizer": "minmax"}}})) == ["5"]


@ON_ELASTICSEARCH
def test_semantic_fields_become_a_fusion_of_their_own(tapped, tap, five):
    """The local engine has no inference, so the mapping is dressed up. A `match` on each is what gets sent."""

    def dress_up(seen, answer):
        if seen.path.endswith("/_mapping"):
            for name in ("colour", "product"):
                answer[five]["mappings"]["properties"][name]["type"] = "semantic_text"

    tap.after = dress_up
    body = {"retriever": {"rrf": {"query": "red", "fields": ["text", "colour^3", "product"]}}}
    assert ids(tapped.search(five, body, headers={"authorization": "Basic semantic"})) == ["1", "3", "5"]
    assert [search["query"] for search in tap.searches if search.get("size") == 10] == [
        {"multi_match": {"query": "red", "type": "most_fields", "fields": ["text"]}},
        {"match": {"colour": {"query": "red"}}},
        {"match": {"product": {"query": "red"}}},
    ]


def test_explanations_use_elasticsearchs_words(entry, five):
    hit = hits(entry.search(five, rrf(options={"rank_constant": 1, "rank_window_size": 5}, explain=True)))[2]
    assert hit["_explanation"]["description"] == (
        "rrf score: [0.5] computed for initial ranks [1, 0] with rankConstant: [1] "
        "as sum of [1 / (rank + rankConstant)] for each query"
    )
    assert [(detail["value"], detail["description"]) for detail in hit["_explanation"]["details"]] == [
        (
            1,
            "rrf score: [0.5], for rank [1] in query at index [0] computed as [1 / (1 + 1)], "
            "for matching query with score",
        ),
        (0.0, "rrf score: [0], result not found in query at index [1]"),
    ]


@pytest.mark.parametrize("engine", ["opensearch-3", "elasticsearch"], indirect=True)
def test_verify_says_when_the_cluster_has_no_fusion(engine, five, capsys):
    assert main(["verify", "--url", engine.url, "--index", five]) == 2
    assert "The cluster has no fusion of its own" in capsys.readouterr().out


@ON_ELASTICSEARCH
def test_verify_makes_retrievers_that_compat_answers(connect, engine, tap, many, capsys):
    """The proxy stands in for a licensed cluster. This shows that the command works, not that compat is right."""
    proxy = connect("proxy", engine.url, False).url

    def licensed(seen):
        if "fusion" in seen.params:
            return 400, {"error": "unrecognized parameter: [fusion]"}
        if seen.path == "/":
            return 200, {"version": {"number": "9.2.0"}}
        return (200, http(proxy, "POST", seen.path, seen.body, seen.params)) if b'"retriever"' in seen.body else None

    tap.before = licensed
    assert main(["verify", "--url", tap.url, "--index", many, "--count", "60"]) == 0
    assert "60  identical" in capsys.readouterr().out


@pytest.mark.parametrize("version", ["8.19.4", "9.2.0"])
def test_verify_on_the_official_image_with_a_trial_licence(version):
    if not docker_answers():
        pytest.skip("needs Docker, the only source of a licensed Elasticsearch")
    with container(version, is_opensearch=False, env={"xpack.license.self_generated.type": "trial"}) as url:
        for shards in (1, 3):
            create_index(LiveEngine(version, url, False), f"test-{shards}", random_docs(300), shards=shards)
            assert main(["verify", "--url", url, "--index", f"test-{shards}", "--count", "500"]) == 0


def test_a_groups_inner_hits_include_those_below_min_score(entry, five):
    collapse = {"field": "product", "inner_hits": {"name": "more"}}
    response = entry.search(five, rrf(options={"rank_constant": 1}, min_score=0.55, collapse=collapse))
    assert [ids(hit["inner_hits"]["more"]) for hit in response["hits"]["hits"]] == [["3"], ["2", "1"]]
