"""The retrievers that act on one list: `pinned`, `diversify` and `text_similarity_reranker`."""

import math
import random

import pytest

from tests.indices import COLOURS, FIVE, RED, buckets, hits, ids, knn, match, rrf, scores, total

pytestmark = pytest.mark.meaning
PROFILES = pytest.mark.parametrize("fusion", ["compat", "auto"])
ONE_ENGINE = pytest.mark.usually_on("opensearch")
RERANKERS = {
    "rerankers": {"length": {"function": "tests.plugin:by_length"}, "down": {"url": "http://127.0.0.1:1/rerank"}}
}
LEXICAL = {"standard": {"query": match()}}  # 4, 3, 2, 1
NEAREST = {"knn": knn(k=3)}  # 3, 2, 1
FUSED = rrf(k=3)["retriever"]  # 3, 2, 1, 4


def pinned(pins, child=FUSED, **more):
    return {"pinned": {"ids": list(pins), "retriever": child, **more}}


def reranked(child=FUSED, **more):
    spec = {"inference_id": "length", "inference_text": "fox", "field": "text", "retriever": child}
    return {"text_similarity_reranker": spec | more}


def diverse(child, **more):
    return {"diversify": {"type": "mmr", "field": "vec", "lambda": 0.3, "size": 3, "retriever": child} | more}


def fusion_of(*children, **more):
    return {"rrf": {"retrievers": list(children), **more}}


@PROFILES
def test_pins_come_first_and_count_even_if_no_leg_finds_them(entry, five, fusion):
    organic = entry.search(five, {"retriever": fusion_of(LEXICAL, {"knn": knn(k=3, filter=match())}), "fusion": fusion})
    retriever = pinned(["5", "absent", "1"], fusion_of(LEXICAL, {"knn": knn(k=3, filter=match())}))
    response = entry.search(five, {"retriever": retriever, "fusion": fusion, "aggs": COLOURS})
    others = [hit for hit in hits(organic) if hit["_id"] != "1"]
    assert (ids(response)[:2], hits(response)[2:]) == (["5", "1"], others)
    assert scores(response)[:2] == pytest.approx([1.7014126e38, 1.7014122e38], rel=1e-7)
    assert (total(organic), total(response), buckets(response)) == (4, 5, {"red": 3, "blue": 2})


@PROFILES
def test_a_pin_must_pass_the_filters(entry, five, fusion):
    only_red = {"request_processors": [{"filter_query": {"query": RED}}]}
    for body in (
        {"retriever": pinned("45", filter=RED)},
        {"retriever": fusion_of(pinned("45", LEXICAL), NEAREST, filter=RED)},
        {"retriever": pinned("45"), "search_pipeline": only_red},
    ):
        response = entry.search(five, body | {"fusion": fusion, "aggs": COLOURS})
        assert (sorted(ids(response)), buckets(response)) == (["1", "3", "5"], {"red": 3})
    assert ids(entry.search(five, {"retriever": pinned("45"), "post_filter": RED, "fusion": fusion})) == list("531")


@ONE_ENGINE
def test_a_filter_of_the_child_holds_for_pins_except_under_compat(entry, five):
    body = {"retriever": pinned("4", fusion_of(LEXICAL, NEAREST, filter=RED))}
    assert ids(entry.search(five, body)) == list("4315")
    assert ids(entry.search(five, body | {"fusion": "rrf"})) == list("315")


@ONE_ENGINE
def test_docs_pin_an_id_of_one_index(entry, engine, five, make_index):
    other = make_index(engine, FIVE[3:])
    retriever = {"pinned": {"docs": [{"_index": other, "_id": "5"}, {"_id": "4"}], "retriever": FUSED}}
    response = entry.search(f"{five},{other}", {"retriever": retriever, "size": 3})
    assert (hits(response)[0]["_index"], ids(response)) == (other, list("544"))


@ONE_ENGINE
def test_under_compat_a_pin_inside_a_fusion_is_only_first_in_its_child(entry, five):
    response = entry.search(five, {"retriever": fusion_of(pinned("5", LEXICAL), NEAREST)})
    assert (ids(response), scores(response)[3]) == (list("32154"), pytest.approx(1 / 61))


@pytest.mark.parametrize("fusion", ["auto", "rrf", "combsum"])
def test_a_pin_moves_no_other_hit_wherever_it_is_written(entry, many, fusion):
    rng = random.Random(fusion)
    lexical, near = {"standard": {"query": match("fox river")}}, {"knn": knn((0.2, 0.1), k=30)}
    organic = entry.search(many, {"retriever": fusion_of(lexical, near), "fusion": fusion, "size": 40})
    pins = rng.sample(sorted({f"d{number}" for number in rng.sample(range(300), 3)} | {ids(organic)[7]}), 3)
    expected = [*pins, *(name for name in ids(organic) if name not in pins)]
    for retriever in (pinned(pins, fusion_of(lexical, near)), fusion_of(pinned(pins, lexical), near)):
        pages = [
            entry.search(many, {"retriever": retriever, "fusion": fusion, "from": start, "size": 20})
            for start in (0, 20)
        ]
        assert ids(pages[0]) + ids(pages[1]) == expected[:40]


@ONE_ENGINE
def test_pins_stay_ahead_of_rerankers_and_stand_for_their_group(configured, five):
    entry = configured(**RERANKERS)
    by_profile = {"retriever": pinned("1"), "fusion": {"method": "rrf", "rerank": "length"}}
    assert ids(entry.search(five, by_profile)) == list("14325")
    assert ids(entry.search(five, {"retriever": reranked(pinned("1")), "fusion": "rrf"})) == list("14325")
    for more in ({"fusion": {"method": "rrf", "dedup_by": "product"}}, {"collapse": {"field": "product"}}):
        assert ids(entry.search(five, {"retriever": pinned("15"), **more})) == list("153")


@PROFILES
def test_a_stage_around_one_leg_keeps_that_legs_scores(configured, five, fusion):
    entry = configured(**RERANKERS)
    plain = entry.search(five, {"query": match()})
    response = entry.search(five, {"retriever": pinned("5", LEXICAL), "fusion": fusion})
    assert (ids(response), scores(response)[1:]) == (list("54321"), pytest.approx(scores(plain)))
    assert ids(entry.search(five, {"retriever": pinned("4", NEAREST), "fusion": fusion}))[:4] == list("4321")
    assert ids(entry.search(five, {"retriever": reranked(NEAREST, rank_window_size=3), "fusion": fusion}))[0] == "3"


@PROFILES
def test_the_reranker_scores_its_window_as_elasticsearch_does(configured, five, fusion):
    entry, child = configured(**RERANKERS), fusion_of({"knn": knn((2, 0), k=4)})  # 1, 2, 5, 3
    response = entry.search(five, {"retriever": reranked(child, rank_window_size=3), "fusion": fusion})
    assert (ids(response)[:3], scores(response)[:3]) == (list("251"), [8, 6, 4])
    assert ids(response)[3:] == ([] if fusion == "compat" else ["3", "4"])
    negative = entry.search(five, {"retriever": reranked(inference_text="dog"), "fusion": fusion})
    assert scores(negative)[0] == pytest.approx(math.exp(-1))


@ONE_ENGINE
@PROFILES
def test_the_rerankers_min_score_is_for_the_models_scores(configured, five, fusion):
    body = {"retriever": reranked(min_score=7.5), "fusion": fusion, "explain": True}
    response = configured(**RERANKERS).search(five, body)
    assert (ids(response), total(response)) == (list("43"), 2)
    assert "reranker [length]" in hits(response)[0]["_explanation"]["description"]


@ONE_ENGINE
@pytest.mark.parametrize("fusion", ["compat", "rrf"])
def test_a_reranker_inside_a_fusion_gives_its_child_new_ranks(configured, five, fusion):
    retriever = fusion_of(reranked({"knn": knn((2, 0), k=5)}))
    assert ids(configured(**RERANKERS).search(five, {"retriever": retriever, "fusion": fusion})) == list("43251")


@ONE_ENGINE
def test_a_reranker_that_fails_is_an_error_unless_failures_are_allowed(configured, five):
    entry = configured(**RERANKERS)
    assert entry.refusal(five, {"retriever": reranked(inference_id="down")}).status >= 500
    response = entry.search(five, {"retriever": reranked(inference_id="down", allow_rerank_failures=True)})
    assert (ids(response), response["fusion"]["failed_legs"]) == (list("3214"), ["text_similarity_reranker"])


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
def test_what_only_the_cluster_can_run_on_one_leg_is_forwarded(tapped, tap, five):
    builder = {"text_embedding": {"model_id": "the-clusters", "model_text": "fox"}}
    for retriever in (
        pinned("5", reranked(LEXICAL, inference_id="the-clusters")),
        pinned("5", {"rule": {"retriever": LEXICAL, "ruleset_ids": ["a"], "match_criteria": {}}}),
        diverse(LEXICAL, query_vector_builder=builder),
    ):
        tap.before = lambda seen: (200, {"forwarded": True}) if "retriever" in str(seen.body) else None
        assert tapped.search(five, {"retriever": retriever}) == {"forwarded": True}


# The text ranks these in order. The first three point the same way.
ALIKE = [
    {"_id": name, "text": "fox " * (6 - place), "vec": vector, "colour": "red"}
    for place, (name, vector) in enumerate(
        [("a", [1, 0]), ("b", [0.999, 0.045]), ("c", [0.995, 0.1]), ("d", [0.7, 0.714]), ("e", [0, 1])]
    )
] + [{"_id": "f", "text": "fox", "colour": "red"}]


@pytest.fixture
def alike(engine, make_index):
    return make_index(engine, ALIKE, shared="alike")


@PROFILES
def test_diversify_drops_near_copies_and_keeps_the_order(entry, alike, fusion):
    for child in (LEXICAL, fusion_of(LEXICAL, {"knn": knn((1, 0), k=5)})):
        response = entry.search(alike, {"retriever": diverse(child), "fusion": fusion, "aggs": COLOURS})
        assert ids(response) == list("ade")
        # Elasticsearch counts all that the child matches.
        assert total(response) == (6 if fusion == "compat" else 3)


@ONE_ENGINE
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lambda": 1, "query_vector": [0, 1]}, "cde"),
        ({"lambda": 0, "query_vector": [0.6, 0.8], "size": 2}, "ad"),
        ({"rank_window_size": 3, "size": 2}, "ac"),
        ({"size": 10}, "abcde"),
    ],
)
def test_diversify_takes_its_settings(entry, alike, settings, expected):
    assert ids(entry.search(alike, {"retriever": diverse(LEXICAL, **settings)})) == list(expected)


@ONE_ENGINE
@pytest.mark.parametrize("fusion", ["compat", "rrf"])
def test_stages_nest(entry, alike, fusion):
    retriever = pinned("f", fusion_of(diverse(LEXICAL, size=2)))
    assert ids(entry.search(alike, {"retriever": retriever, "fusion": fusion}))[:3] == list("fae")


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
def test_diversify_reads_vectors_that_the_source_lacks(entry, engine, make_index):
    index = make_index(engine, ALIKE, mappings={"_source": {"excludes": ["vec"]}})
    assert ids(entry.search(index, {"retriever": diverse(LEXICAL)})) == list("ade")


@ONE_ENGINE
def test_diversify_takes_its_query_vector_from_the_rules_embedder(configured, alike):
    entry = configured(
        embedders={"up": {"function": "tests.plugin:upward"}},
        rules=[{"index": "*", "embedder": "up", "vector_field": "vec"}],
    )
    builder = {"text_embedding": {"model_id": "up", "model_text": "fox"}}
    retriever = diverse(LEXICAL, query_vector_builder=builder, **{"lambda": 1})
    assert ids(entry.search(alike, {"retriever": retriever})) == list("cde")


@ONE_ENGINE
@pytest.mark.parametrize(
    ("retriever", "words"),
    [
        (pinned([]), "Either 'ids' or 'docs' must be provided"),
        (pinned("1", docs=[{"_id": "2"}]), "Both 'ids' and 'docs'"),
        (pinned(map(str, range(101))), "Max of 100"),
        (pinned("1", {"standard": {"sort": "price"}}), "only supports sorting by score"),
        (diverse(FUSED, type="random"), "unknown result diversification type [random]"),
        (diverse(FUSED, size=11), "[size] of 11 cannot be greater than the [rank_window_size] of 10"),
        (diverse(FUSED, **{"lambda": None}), "must have a [lambda] between 0.0 and 1.0"),
        (diverse(FUSED, field="text"), "Failed to retrieve vectors for field [text]"),
        (diverse(FUSED, query_vector=[1, 2, 3]), "different dimensions: [2, 3]"),
        (diverse(FUSED, query_vector=[1, "x"]), "[query_vector] must be a number"),
        (reranked(inference_id="absent"), "names none of the config's rerankers"),
        (reranked(inference_text=None), "Required [inference_text]"),
        (reranked(rank_window_size=20), "smaller than or equal to its sub retriever's rrf"),
        (reranked(LEXICAL, rank_window_size=201), "at most 200"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_wrong_stage_is_refused_with_its_cause(configured, five, retriever, words):
    error = configured(**RERANKERS).refusal(five, {"retriever": retriever, "fusion": "compat"})
    assert (error.status, words in str(error)) == (400, True), error
