"""Each kind of input that once caused a 500, a crash or a stall. Some of these would take hours if it came back."""

import gzip
import json
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from esfusion import fuse
from esfusion.config.file import load_config
from esfusion.engines.knn import reads_chunks
from esfusion.engines.source import texts_in
from esfusion.errors import EsfusionError
from esfusion.request.body import asks_for_fusion
from esfusion.request.search import Compound, Leg, Search
from esfusion.request.view import read_view
from esfusion.wildcards import matches
from tests.entries import Failed
from tests.indices import RED, hits, hybrid, ids, knn, knn_query, match, pipeline, random_docs, rrf, scores, summed

HALF = "\ud83e"  # of a surrogate pair


@pytest.fixture
def way():
    return "proxy"


def reason(refusal):
    assert refusal.status == 400
    return refusal.body["error"]["reason"]


@pytest.mark.parametrize("fusion", ["auto", "compat"])
def test_a_score_past_float32_is_refused(entry, five, fusion):
    endless = {"bool": {"should": [{"constant_score": {"filter": each, "boost": 3e38}} for each in (match(), RED)]}}
    body = {"query": {"hybrid": {"queries": [endless, knn_query()]}}, "fusion": fusion}
    assert "score is Infinity" in reason(entry.refusal(five, body))


def test_a_fused_score_past_float32_is_refused_under_compat(entry, five):
    huge = {"constant_score": {"filter": RED, "boost": 3e38}}
    fusion = {"profile": "compat", "compat_version": "3.5", "weights": [1e30, 1]}
    body = hybrid(options={"queries": [huge, match()]}, search_pipeline=pipeline("z_score"), fusion=fusion)
    assert "too large for float32" in reason(entry.refusal(five, body))


def test_a_later_score_that_is_not_a_number_counts_as_0(tapped, tap, five):
    def lose_scores(seen, answer):  # the engines write NaN as null
        for search, response in zip(seen.searches, answer.get("responses", [answer]), strict=False):
            if "rescore" in search or "minimum_should_match" in search.get("query", {}).get("bool", {}):
                for hit in hits(response):
                    hit["_score"] = None

    tap.after = lose_scores
    body = rrf(fusion={"method": "combsum", "complete": True})
    body["retriever"] = {"rescorer": {"retriever": body["retriever"], "rescore": {"query": {"rescore_query": RED}}}}
    assert scores(tapped.search(five, body)) == [0] * 5


def test_top_hits_follow_fused_scores_past_float32(entry, five):
    huge = {"name": "calibrated", "mean": 0, "deviation": 1e-30}
    fusion = {"method": "combsum", "normalize": huge, "weights": [1e30, 1e30]}
    response = entry.search(five, summed(fusion=fusion, aggs={"best": {"top_hits": {"size": 5}}}))
    assert ids(response["aggregations"]["best"]) == ids(response)


def test_tiny_weights_have_a_harmonic_mean():
    assert fuse([{"a": 4}, {"a": 4}], "harmonic_mean", normalize="none", weights=[5e-324] * 2) == [("a", 4)]


def test_half_a_surrogate_pair_in_what_goes_into_a_url(entry, five):
    body = {"query": match(), "knn": knn(field=f"a.{HALF}"), "fusion": {"method": "rrf", "on_leg_failure": "degrade"}}
    assert ids(entry.search(five, body)) == ["4", "3", "2", "1"]
    lines = [{"preference": HALF}, rrf(), {HALF: 1}, rrf()]
    responses = entry.request("POST", f"/{five}/_msearch", lines)["responses"]
    assert [each["status"] for each in responses] == [200, 400]


def test_half_a_surrogate_pair_in_a_pretty_answer(entry, five):
    assert HALF in reason(entry.refusal(five, rrf(options={HALF: 1}), {"pretty": "true"}))


@pytest.mark.parametrize("name", ["typed_keys", "error_trace"])
def test_a_flag_that_an_engine_would_not_answer_is_refused(entry, five, name):
    assert f"[{name}]" in reason(entry.refusal(five, rrf(), {name: "yes"}))


@pytest.mark.parametrize("part", [slice(1, None), slice(-20)], ids=["no start", "no end"])
def test_broken_gzip_is_refused(entry, five, part):
    body = gzip.compress(json.dumps(rrf()).encode())[part]
    assert "not valid gzip" in reason(entry.refusal(five, body, headers={"content-encoding": "gzip"}))


def test_a_deep_msearch_header_fails_only_its_search(entry, five):
    lines = [b'{"unknown": %s}' % (b"[" * 600 + b"]" * 600), {}, {}, rrf()]
    responses = entry.request("POST", f"/{five}/_msearch", lines)["responses"]
    assert [each["status"] for each in responses] == [400, 200]


def test_a_retriever_without_children_is_refused_in_an_experiment(configured, five, tmp_path_factory):
    log = str(tmp_path_factory.getbasetemp() / "odd.jsonl")
    entry = configured(experiments={"e": {"type": "split", "index": "*", "arms": ["native", "rrf"], "log": log}})
    assert "must provide [retrievers]" in reason(entry.refusal(five, {"retriever": {"linear": {}}}))


@pytest.mark.parametrize("engine", ["opensearch", "elasticsearch"], indirect=True)  # the third has no fusion
def test_a_native_arm_answers_whatever_the_batch_size(configured, engine, make_index, tmp_path_factory):
    log = str(tmp_path_factory.getbasetemp() / "odd.jsonl")
    entry = configured(experiments={"e": {"type": "split", "index": "*", "arms": ["native", "rrf"], "log": log}})
    index = make_index(engine, random_docs(300), shared="many3", shards=3)
    body = summed(collapse={"field": "product"})
    assert ids(entry.search(index, body, {"batched_reduce_size": "2"})) == ids(entry.search(index, body))


def test_a_hybrid_search_under_a_header_that_is_no_object_is_refused(entry, five):
    responses = entry.request("POST", f"/{five}/_msearch", [b'"a"', hybrid(), b"{} // fine", hybrid()])["responses"]
    assert [each["status"] for each in responses] == [400, 200]


def test_compat_takes_weights_that_are_all_0(entry, five):
    assert set(scores(entry.search(five, hybrid(fusion={"profile": "compat", "weights": [0, 0]})))) == {0}


def test_a_fusion_inside_explains_a_hit_of_which_it_found_another_copy(entry, five):
    first, second = ({"standard": {"query": {"ids": {"values": [each]}}}} for each in "12")
    body = rrf(options={"retrievers": [first, {"rrf": {"retrievers": [second]}}]}, explain=True)
    (hit,) = hits(entry.search(five, body | {"fusion": {"method": "rrf", "dedup_by": "product"}}))
    assert "another copy" in json.dumps(hit["_explanation"])


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)  # OpenSearch gives no such values
def test_hits_are_not_grouped_by_a_vector(entry, five):
    assert "[vec]" in str(entry.refusal(five, rrf(fusion="rrf", collapse={"field": "vec"})))
    assert "grouped by [vec]" in reason(entry.refusal(five, rrf(fusion={"method": "rrf", "dedup_by": "vec"})))


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)  # Elasticsearch adds them up itself
def test_a_sum_of_raw_scores_past_float32_is_refused(entry, five):
    body = {"query": {"constant_score": {"filter": RED, "boost": 3e38}}, "knn": knn(boost=3e38), "fusion": "compat"}
    assert "not finite" in reason(entry.refusal(five, body))


def test_a_childs_empty_sort_is_no_sort(entry, five):
    body = rrf(fusion="rrf")
    expected = ids(entry.search(five, body))
    body["retriever"]["rrf"]["retrievers"][0]["standard"]["sort"] = []
    assert ids(entry.search(five, body)) == expected


def many_legs(count, **options):
    return {"retriever": {"rrf": {"retrievers": [{"standard": {}}] * count, **options}}}


TOO_MUCH = {
    "filters for many children": (lambda: many_legs(50_000, filter=[{}] * 50_000), "limits.legs"),
    "shorthands": (lambda: rrf(options={"retrievers": [{"rrf": {"query": "a"}}] * 101}), "limits.legs"),
    "kNN clauses": (lambda: hybrid(options={"queries": [{"bool": {"should": [knn_query()] * 101}}]}), "limits.legs"),
    "a long filter": (lambda: many_legs(100, filter=match("a" * 10**6)), "limits.search_bytes"),
    "a long post_filter": (lambda: many_legs(100) | {"post_filter": match("a" * 10**6)}, "limits.search_bytes"),
    "many filters": (lambda: many_legs(100, filter=[RED] * 2000), "limits.search_bytes"),
    "many values": (lambda: rrf(stats=[[]] * 300_000), "limits.search_bytes"),
    "fields to rerank": (lambda: rrf(fusion={"rerank": {"with": "r", "fields": ["a"] * 101}, "method": "rrf"}), "100"),
    "vectors": (
        lambda: hybrid(options={"filter": [{"neural": {"vec": {"model_id": "e", "query_text": "a"}}}] * 101}),
        "limits.legs",
    ),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_search_that_would_stall_the_worker_is_refused(configured, five, name):
    entry = configured(
        embedders={"e": {"function": "benchmarks.fuzz.models:embed"}},
        rerankers={"r": {"function": "benchmarks.fuzz.models:rerank"}},
        rules=[{"index": "*", "embedder": "e", "vector_field": "vec"}],
    )
    body, limit = TOO_MUCH[name]
    assert limit in reason(entry.refusal(five, body()))


def test_a_plain_search_of_many_values_is_forwarded(entry, five):
    body = {"query": {"bool": {"filter": [{"terms": {"price": [10] * 60_000}}] * 10, "_name": "knn"}}}
    assert ids(entry.search(five, body)) == ["1"]


def test_a_long_url_counts_for_each_search_of_an_msearch(entry, five):
    with pytest.raises(Failed, match=r"limits\.search_bytes"):
        entry.request("POST", f"/{five}/_msearch", [{}, {}] * 10_000, {"fusion": json.dumps({"weights": [1] * 2000})})


def test_filter_path_may_be_long_but_not_endless(entry, five):
    assert ids(entry.search(five, rrf(), {"filter_path": "**." * 250 + "_id"})) == ids(entry.search(five, rrf()))
    assert "[filter_path]" in reason(entry.refusal(five, rrf(), {"filter_path": "**." * 1200 + "_id"}))


def test_many_nodes_of_one_name_get_distinct_names():
    legs = [Leg(match(), name=name) for name in ("a_3", *["a"] * 100_000)]
    names = Search("retriever", Compound("rrf", tuple(legs)), read_view({}, {}), {}).names
    assert [names[leg] for leg in legs[:4]] == ["a_3", "a", "a_2", "a_4"]
    assert len(set(names.values())) == len(names)


def test_long_names_and_texts_are_read_once():
    assert texts_in({"a": "fox"}, ["a." * 10**6, "*b" * 10**6]) == ["fox"]
    assert asks_for_fusion(b'{"a": "' + b'\\"' * 500_000 + b'fusion":', {}, {})
    many = {"terms": {"colour": ["red"] * 500_000}}
    assert reads_chunks([many, {"term": {"last.a": 1}}], [*map(str, range(100_000)), "last"])


@given(st.text("ab*", max_size=6), st.text("ab", max_size=6))
def test_a_pattern_matches_as_in_fnmatch(pattern, text):
    assert matches(pattern, text) == fnmatchcase(text, pattern)


def exploding(first, level):
    return f"- &x0 {first}\n" + "".join(f"- &x{n + 1} {level % ', '.join([f'*x{n}'] * 9)}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: !!bool a", "line 1: not valid YAML: this is no valid bool"),
        ("\nversion: !!timestamp a", "line 2: not valid YAML: this is no valid timestamp"),
        ("version: !!int ''", "this is no valid int"),
        ("version: " + "1:" * 200 + "1.5", "must be a whole number"),
        (r'listen: "\UFFFFFFFF"', "not valid YAML"),
        ("limits: {[a]: 1}", "limits: has a list or an object as a key"),
        ("profiles: &a {p: *a}", "profiles.p: is an alias of a value that holds it"),
        ("version:\n" + exploding("[a]", "[%s]"), "once its aliases are written out"),
        ("version:\n" + exploding("{a: b}", "{<<: [%s]}"), "once its aliases are written out"),
        ("rerankers: [{api_key: hunter2}]", "not a list"),
        ("rerankers: {r: {url: http://a.invalid, api_key:hunter2}}", "api_key:...: unknown setting"),
        ("users: {me: *hunter2}", "found undefined alias"),
        ("users: {me: !hunter2 }", "the tag"),
        ("users: {me: !!int hunter2}", "this is no valid int"),
    ],
    ids=lambda text: text[:30],
)
def test_odd_yaml_is_refused_without_showing_a_secret(tmp_path, text, message):
    (file := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(EsfusionError) as caught:
        load_config(file)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")


def test_aliases_and_merge_keys_still_work(tmp_path):
    (file := tmp_path / "config.yaml").write_text("profiles:\n  a: &a {method: rrf, k: 7}\n  b: {<<: *a, depth: 9}")
    profile = load_config(file).profiles["b"]
    assert (profile.rule.k, profile.depth) == (7, 9)


@pytest.mark.usually_on("opensearch")
def test_a_boost_that_overflows_can_be_explained(entry, five):
    rescore = {"query": {"rescore_query": {"constant_score": {"filter": {"match_all": {}}, "boost": 3e38}}}}
    rescore["query"]["rescore_query_weight"] = 3e38
    response = entry.search(five, summed(rescore=rescore, fusion={"profile": "auto", "explain": True}))
    assert [len(hit["_fusion"]["legs"]) for hit in response["hits"]["hits"]] == [2] * 5


@pytest.mark.parametrize("pit", [{}, []])
def test_an_empty_point_in_time_is_refused(entry, five, pit):
    assert entry.refusal(five, summed(fusion="rrf", pit=pit)).status == 400
