"""An application that sends only text gets hybrid search."""

import json
import random
import threading

import pytest

import esfusion
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.corpus.fields import rank_three_ways, read_fields
from tests.embedders import CONFIG, RULE
from tests.entries import http
from tests.indices import COLOURS, FIVE, RED, WORDS, buckets, hits, ids, knn, knn_query, match, pipeline, summed, total


@pytest.fixture
def entry(configured):
    return configured(**CONFIG)


def same(response):
    return [(hit["_id"], hit["_score"]) for hit in hits(response)], total(response)


@pytest.mark.parametrize(
    "query",
    [
        match(),
        {"match": {"text": {"query": "fox", "operator": "and"}}},
        {"multi_match": {"query": "fox", "fields": ["te*^2", "colour"]}},
        {"query_string": {"query": "fox red-headed", "default_field": "text"}},
        {"simple_query_string": {"query": "fox!", "fields": ["text"]}},
        {"simple_query_string": {"query": 'fox 27" (new) [sale]', "fields": ["text"]}},
        {"query_string": {"query": r"fox 27\" \(new\)", "fields": ["text"]}},
        {"bool": {"should": [match(), {"match_phrase": {"text": "fox"}}]}},
        {"bool": {"must": match("Fox"), "should": {"match": {"product": {"query": "fox", "boost": 3}}}}},
        {"bool": {"must": match(), "filter": {"match": {"text": {"query": "fox", "operator": "and"}}}}},
        {"bool": {"should": match(), "filter": match()}},
        {"dis_max": {"queries": [match(), {"match_phrase": {"text": "fox"}}]}},
    ],
)
def test_free_text_gets_the_answer_of_auto(entry, five, query):
    expected = entry.search(five, {"query": query, "knn": knn(), "fusion": "auto"})
    assert "5" in ids(expected)
    loosened = {"fusion": {"loosen": True}} if "operator" in str(query) else {}
    assert same(entry.search(five, {"query": query} | loosened)) == same(expected)


def test_a_text_search_keeps_its_features_and_can_choose_a_profile(entry, five):
    body = {"query": {"bool": {"must": match(), "filter": RED}}, "aggs": COLOURS, "highlight": {"fields": {"text": {}}}}
    response = entry.search(five, body | {"fusion": "rrf"})
    assert (ids(response), buckets(response)) == (["3", "1", "5"], {"red": 3})
    assert hits(response)[1]["highlight"] == {"text": ["<em>fox</em>"]}
    assert "5" in ids(entry.search(five, {}, {"q": "fox", "df": "text"}))
    both = entry.request(
        "POST", f"/{five}/_msearch", [{}, {"query": match()}, {}, {"query": match(), "fusion": "native"}]
    )
    assert list(map(total, both["responses"])) == [5, 4]


@pytest.mark.parametrize(
    "body",
    [
        {"query": match(" ")},
        {"query": {"match_all": {}}},
        {"query": {"match": {"colour": "blue"}}},
        {"query": {"match_phrase": {"text": "fox"}}},
        {"query": {"multi_match": {"query": "fox", "type": "phrase"}}},
        {"query": {"bool": {"filter": match()}}},
        {"query": {"bool": {"must": [match(), match("fox dog")]}}},
        *({"query": {"query_string": {"query": q}}} for q in ("text:fox", '"fox"', "fox AND fo*", "fox -dog", "fo?")),
        *({"query": {"simple_query_string": {"query": q}}} for q in ("fox + fox", "fo*", "fox | dog")),
    ],
)
@pytest.mark.parametrize("way", ["proxy"])
def test_any_other_search_is_forwarded_untouched(connect, way, engine, tap, five, body):
    connect(way, tap.url, engine.is_opensearch, CONFIG).search(five, body)
    assert [seen.body for seen in tap.seen if seen.path.endswith("search")] == [json.dumps(body).encode()]


@pytest.mark.parametrize("way", ["sync"])
@pytest.mark.parametrize("field", ["text.words", "everything"])
def test_a_sub_field_or_a_catch_all_field_gains_the_leg_whether_or_not_it_is_listed(
    configured, engine, make_index, field
):
    text = {"type": "text", "copy_to": "everything", "fields": {"words": {"type": "text", "analyzer": "simple"}}}
    index = make_index(engine, FIVE, shared="copied", properties={"text": text, "everything": {"type": "text"}})
    listing, body = CONFIG | {"rules": [RULE | {"text_fields": ["text", field]}]}, {"query": {"match": {field: "fox"}}}
    assert [total(configured(**config).search(index, body)) for config in (CONFIG, listing)] == [5, 5]


@pytest.mark.parametrize("way", ["sync"])
def test_a_boost_inside_one_of_several_required_texts_stays_in_the_lexical_leg(entry, five):
    def boosted(query):  # lifts the hit that only its vector finds
        return {"function_score": {"query": query, "functions": [{"filter": match("vixen"), "weight": 1000}]}}

    inside, around = {"bool": {"must": [boosted(match()), match()]}}, boosted({"bool": {"must": [match(), match()]}})
    assert [ids(entry.search(five, {"query": query})).index("5") for query in (inside, around)] == [4, 0]


@pytest.mark.usually_on("opensearch")
def test_the_filter_of_one_boosted_alternative_does_not_narrow_the_added_leg(entry, five):
    blue = {"bool": {"must": match(), "filter": {"term": {"colour": "blue"}}}}
    query = {"bool": {"should": [{"function_score": {"query": blue, "weight": 9}}, match()]}}
    found = ids(entry.search(five, {"query": query}))
    assert (set(found[:2]), set(found)) == ({"2", "4"}, set("12345"))


def random_query(rng, text, depth=0):
    def restriction():
        return rng.choice(
            [
                {"term": {"colour": rng.choice(["red", "blue"])}},
                {"range": {"price": {"lt": rng.randrange(100)}}},
                {"match_phrase": {"text": rng.choice(WORDS)}},
            ]
        )

    def some():
        return [random_query(rng, text, depth + 1) for _ in range(rng.randrange(3))]

    kind = rng.random()
    if depth and (depth > 2 or kind < 0.6):
        return text if kind < 0.3 else restriction()
    if kind > 0.9:
        return rng.choice([{"dis_max": {"queries": [text, *some()]}}, {"function_score": {"query": text}}])
    clauses = {"must": some(), "should": some()}
    clauses |= {place: restriction() for place in ("filter", "must_not") if rng.random() < 0.4}
    clauses |= {"minimum_should_match": rng.choice([0, 1, 2, "100%", -1])} if rng.random() < 0.3 else {}
    return {"bool": clauses}


@pytest.mark.parametrize("way", ["sync"])
def test_no_search_returns_what_its_restrictions_exclude(entry, engine, many, request):
    """The cluster says what is allowed: the hits of the same query, with text that matches everything."""
    gained, count = 0, 100 if request.config.getoption("--thorough") else 30
    for seed in (f"{request.node.name} {number}" for number in range(count)):  # other queries on each engine and index
        query, allowed = (random_query(random.Random(seed), text) for text in (match(), {"match_all": {}}))
        page = {"size": 300, "_source": False}
        plain, most = (
            set(ids(http(engine.url, "POST", f"/{many}/_search", {"query": q} | page))) for q in (query, allowed)
        )
        found = set(ids(entry.search(many, {"query": query} | page)))
        assert plain <= found <= most, query
        assert (found > plain) or len(most - plain) < 60, query
        gained += found > plain
    assert gained > 0.15 * count


def builder(text="fox", model="origin"):
    section = knn() | {"query_vector_builder": {"text_embedding": {"model_id": model, "model_text": text}}}
    del section["query_vector"]
    return section


NEURAL = {"neural": {"vec": {"query_text": "fox", "model_id": "abc", "k": 4}}}


@pytest.mark.parametrize("fusion", ["compat", "auto", "rrf"])
def test_legs_that_name_the_model_get_its_vector(entry, five, fusion):
    def retriever(leg):
        return {"retriever": {"rrf": {"retrievers": [{"standard": {"query": match()}}, {"knn": leg}]}}}

    def hybrid(leg):
        return {"query": {"hybrid": {"queries": [match(), leg]}}, "search_pipeline": pipeline()}

    for asking, given in ((retriever(builder()), retriever(knn())), (hybrid(NEURAL), hybrid(knn_query()))):
        assert same(entry.search(five, asking | {"fusion": fusion})) == same(
            entry.search(five, given | {"fusion": fusion})
        )


def test_a_vector_search_alone_gets_its_vector_too(entry, engine, five):
    assert ids(entry.search(five, {"query": NEURAL} if engine.is_opensearch else {"knn": builder()})) == list("3215")


def test_another_model_is_left_to_the_cluster(entry, five):
    assert entry.refusal(five, {"query": match(), "knn": builder(model="other"), "fusion": "auto"}).status >= 400


def test_a_rule_that_does_not_fit_the_index_gives_the_lexical_answer_and_says_why(entry, configured, five):
    mistaken = configured(**CONFIG | {"rules": [RULE | {"vector_field": "price"}]})
    for searcher, text, words in (
        (entry, "wide fox", "embedder [origin] makes vectors of 3 dimensions"),
        (mistaken, "fox", "there are no vectors in [price]"),
    ):
        response = searcher.search(five, {"query": match(text)})
        assert (ids(response), words in response["fusion"]["errors"]["knn"]["reason"]) == (list("4321"), True)
        assert words in str(searcher.refusal(five, {"query": match(text), "fusion": "auto"}))
    assert entry.refusal("test-missing", {"query": match()}).status == 404
    assert total(entry.search("test-missing*", {"query": match()})) == 0


def test_indices_of_which_one_has_no_vectors_get_the_plain_search(entry, engine, make_index, five):
    plain = make_index(engine, [{"text": "fox"}], shared="no-vectors", properties={"vec": {"type": "float"}})
    assert total(entry.search(f"{five},{plain}", {"query": match()})) == 5  # four and one, without the vixen


def test_a_pattern_that_matches_no_index_finds_nothing_without_an_embedding(entry):
    body = {"query": match(), "knn": builder("broken fox"), "fusion": "auto"}
    assert total(entry.search("test-missing*", body)) == 0
    assert entry.search("test-missing*", body, {"rest_total_hits_as_int": "true"})["hits"]["total"] == 0


def test_an_error_about_a_field_named_dimensions_is_not_blamed_on_the_embedder(entry, engine, make_index):
    index = make_index(engine, FIVE, shared="dimensions", properties={"dimensions": {"type": "text"}})
    refusal = str(entry.refusal(index, {"query": match(), "aggs": {"a": {"terms": {"field": "dimensions"}}}}))
    assert ("fielddata" in refusal, "embedder" in refusal) == (True, False)


@pytest.mark.parametrize("fusion", [{"on_leg_failure": "error"}, {"profile": "auto"}, {"method": "cascade"}])
def test_a_failed_embedder_fails_a_search_that_insists_unless_it_may_degrade(entry, five, fusion):
    failed = entry.refusal(five, {"query": match("broken fox"), "fusion": fusion})
    assert (failed.status, "embedder [origin] raised RuntimeError" in str(failed)) == (502, True)
    assert "broken" not in str(failed)
    degraded = entry.search(five, {"query": match("broken fox"), "fusion": fusion | {"on_leg_failure": "degrade"}})
    assert (ids(degraded), degraded["fusion"]["failed_legs"]) == (list("4321"), ["knn"])


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_caller_costs_no_embedding_and_a_repeat_costs_none(connect, way, engine, tap, five, tmp_path, status):
    entry, calls = connect(way, tap.url, engine.is_opensearch, CONFIG), tmp_path / "calls"
    for _ in range(2):
        entry.search(five, {"query": match(f"fox {calls}")})
    refusal = {"error": {"type": "security_exception", "reason": "no"}, "status": status}
    tap.before = lambda seen: (status, refusal) if seen.path.endswith("search") else None
    for body in ({"query": match(f"dog {calls}")}, summed(fusion="rrf") | {"knn": builder(f"dog {calls}")}):
        assert entry.refusal(five, body).status == status
    assert calls.read_text() == f"fox {calls}\n"


def test_the_lexical_leg_does_not_wait_for_the_embedding(engine, tap, five):
    sent = threading.Event()
    tap.before = lambda seen: sent.set() if b'"match":' in seen.body else None
    waits = {"origin": {"function": lambda texts: [[0, 0]] * len(texts) if sent.wait(30) else None, "timeout": 60}}
    client = esfusion.OpenSearch if engine.is_opensearch else esfusion.Elasticsearch
    with client(tap.url, fusion_config=read_config(CONFIG | {"embedders": waits})) as client:
        assert total(client.search(index=five, body={"query": match()})) == 5


def test_an_experiment_compares_the_search_as_it_came_with_the_hybrid_one(connect, way, engine, five, tmp_path):
    split = {"type": "split", "index": "test-*", "arms": ["native", "auto"], "log": str(tmp_path / "log")}
    entry = connect(way, engine.url, engine.is_opensearch, CONFIG | {"experiments": {"e": split}}, keep=way == "proxy")
    responses = [entry.search(five, {"query": match()}, headers={"x-esfusion-key": str(key)}) for key in range(8)]
    assert {(each["fusion"]["profile"], total(each)) for each in responses} == {("native", 4), ("auto", 5)}


def test_the_commands_still_search_the_lexical_leg_alone(engine, five):
    cluster = Cluster(engine.url, read_config(CONFIG))
    fields = read_fields(cluster, five, text=["text"])
    found = rank_three_ways(cluster, five, fields, "fox", [1.0] * fields.dimensions, size=10, profile="auto")
    assert (len(found.lexical), len(found.vector), len(found.fused)) == (len(FIVE) - 1, len(FIVE), len(FIVE))


def test_a_whole_answer_does_not_say_that_it_ended_early(entry, five):
    assert "terminated_early" not in entry.search(five, {"query": match(), "aggs": COLOURS, "post_filter": RED})


def test_a_text_search_that_chooses_a_profile_gets_it_or_a_400(entry, five):
    text = {"query": match(), "fusion": "rrf"}
    for more in ({"size": 0}, {"min_score": 0.01}, {"sort": ["price"]}):
        assert total(entry.search(five, text | more)) == 5
    for more, words in (
        ({"terminate_after": 1}, "[terminate_after]"),
        ({"query": {"bool": {"must": [match(), match("old dog")]}}}, "two texts"),
        ({"query": RED, "min_score": 0.5}, "[min_score]"),
    ):
        assert words in str(entry.refusal(five, text | more))
    assert total(entry.search(five, text | {"query": RED})) == 3  # with no text, there is nothing to choose


@pytest.mark.parametrize("body", [{"query": match()}, summed()])
def test_an_empty_choice_is_refused(entry, five, body):
    assert "fusion: is empty" in str(entry.refusal(five, body, {"fusion": ""}))
    assert "fusion: is empty" in str(entry.refusal(five, body, headers={"X-Esfusion-Profile": ""}))


def test_a_filter_on_another_field_holds_even_if_it_repeats_the_text(entry, five):
    query = {"bool": {"must": match("blue"), "filter": {"match": {"colour": "blue"}}}}
    assert sorted(ids(entry.search(five, {"query": query}))) == ["2", "4"]


def test_text_in_nested_objects_gains_the_leg_under_their_filters(configured, engine, make_index):
    reviews = [("fox", "yes"), ("owl", "yes"), ("fox", "no")]
    docs = [{"_id": str(n), "vec": [n, 0], "reviews": {"text": t, "shown": s}} for n, (t, s) in enumerate(reviews)]
    index = make_index(engine, docs, shared="reviews", properties={"reviews": {"type": "nested"}})
    entry = configured(**CONFIG | {"rules": [RULE | {"text_fields": ["reviews.text"]}]})
    inner = {"bool": {"must": {"match": {"reviews.text": "fox"}}, "filter": {"term": {"reviews.shown": "yes"}}}}
    for more in ({}, {"sort": ["_doc"]}):
        query = {"nested": {"path": "reviews", "query": inner, "inner_hits": {}}}
        response = entry.search(index, {"query": query} | more)
        assert [(hit["_id"], total(hit["inner_hits"]["reviews"])) for hit in hits(response)] == [("0", 1), ("1", 0)]


@pytest.mark.parametrize("engine", ["elasticsearch", "opensearch-3"], indirect=True)
def test_combined_fields_gains_the_leg(entry, five):
    assert "5" in ids(entry.search(five, {"query": {"combined_fields": {"query": "fox", "fields": ["text"]}}}))
