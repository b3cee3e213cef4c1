"""Search pipelines: where they come from, and that nothing in one is lost."""

import uuid

import pytest

from tests.entries import http
from tests.indices import FIVE, RED, hits, hybrid, ids, pipeline, rrf, scores, summed, total

LEXICAL, VECTOR = pipeline(weights=[1.0, 0.0]), pipeline(weights=[0.0, 1.0])
BY_PRICE = {"response_processors": [{"rerank": {"by_field": {"target_field": "price"}}}]}
ONLY_RED = {"request_processors": [{"filter_query": {"query": RED}}]}
WITH_PLUGIN = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
ON_OPENSEARCH = pytest.mark.parametrize("engine", ["opensearch", "opensearch-3"], indirect=True)
FORBIDDEN = (403, {"error": {"type": "security_exception", "reason": "no permissions"}, "status": 403})


@pytest.fixture
def store(engine):
    names = []

    def store(definition, name=None):
        names.append(name or f"test-{uuid.uuid4().hex}")
        http(engine.url, "PUT", f"/_search/pipeline/{names[-1]}", definition)
        return names[-1]

    yield store
    for name in set(names):
        http(engine.url, "DELETE", f"/_search/pipeline/{name}")


def best(response):
    return ids(response)[0]


def test_an_inline_pipeline_works_on_every_engine(entry, five):
    assert best(entry.search(five, hybrid(search_pipeline=LEXICAL))) == "4"
    assert best(entry.search(five, hybrid(search_pipeline=VECTOR))) == "3"


def test_pipelines_from_the_config(configured, five):
    entry = configured(pipelines={"words": LEXICAL, "near": VECTOR}, rules=[{"index": "test-*", "pipeline": "words"}])
    assert entry.search(five, hybrid())["hits"] == entry.search(five, hybrid(search_pipeline=LEXICAL))["hits"]
    assert best(entry.search(five, hybrid(), {"search_pipeline": "near"})) == "3"
    assert "Pipeline other is not defined" in str(entry.refusal(five, hybrid(search_pipeline="other")))


def test_a_pipelines_weights_hold_under_another_profile(entry, five):
    assert ids(entry.search(five, hybrid(search_pipeline=LEXICAL, fusion="rrf"))) == list("43215")
    assert best(entry.search(five, hybrid(search_pipeline=LEXICAL, fusion={"method": "rrf", "weights": [0, 1]}))) == "3"


@pytest.mark.parametrize("fusion", ["compat", "rrf"])
def test_filter_query_holds_on_every_leg(entry, five, fusion):
    response = entry.search(five, hybrid(k=3, search_pipeline=pipeline() | ONLY_RED, fusion=fusion))
    assert (sorted(ids(response)), total(response)) == (["1", "3", "5"], 3)


def test_a_processor_that_cannot_be_applied_is_refused_by_name(entry, five):
    assert "[rerank]" in str(entry.refusal(five, hybrid(search_pipeline=pipeline() | BY_PRICE, fusion="compat")))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"search_pipeline": pipeline(weights=[0.5, 0.6])}, "sum of weights for combination must be equal to 1.0"),
        ({"search_pipeline": pipeline(weights=[0.2, 0.3, 0.5])}, "number of weights [3] must match"),
        ({"search_pipeline": pipeline("minmax")}, "did you mean min_max"),
        ({"search_pipeline": pipeline(), "from": 1}, "pagination_depth param is missing"),
        (
            {"search_pipeline": pipeline(), "from": 6, "options": {"pagination_depth": 9}},
            "Reached end of search result",
        ),
    ],
)
def test_opensearchs_own_errors(entry, five, change, words):
    error = entry.refusal(five, hybrid(**change))
    assert (error.status, words in str(error)) == (400, True)


def test_compat_copies_the_version_it_is_told(entry, many):
    ranker = {"phase_results_processors": [{"score-ranker-processor": {"combination": {"rank_constant": 1}}}]}
    old, new = (
        entry.search(many, hybrid("absent", k=10, search_pipeline=ranker, fusion={"compat_version": version}))
        for version in ("2.19", "3.5")
    )
    shards = old["_shards"]["total"]
    assert scores(old)[:shards] == [0.016393442] * shards  # the constant is ignored, and each shard ranks from 1
    assert scores(new)[:3] == [0.5, 0.33333334, 0.25]
    filtered = hybrid(options={"filter": RED}, search_pipeline=pipeline(), fusion={"compat_version": "2.19"})
    assert "[hybrid.filter] is not supported by OpenSearch 2.19" in str(entry.refusal(many, filtered))


@WITH_PLUGIN
def test_named_and_default_pipelines_are_chosen_as_opensearch_chooses(entry, engine, store, make_index):
    name = store(LEXICAL)
    index = make_index(engine, FIVE, settings={"index.search.default_pipeline": name})
    other = store(VECTOR)
    assert best(entry.search(index, hybrid())) == "4"
    assert best(entry.search(index, hybrid(search_pipeline=other))) == "3"
    assert best(entry.search(index, hybrid(search_pipeline=other), {"search_pipeline": name})) == "4"
    assert (
        entry.search(index, hybrid(search_pipeline="_none"))["hits"]
        == entry.search(index, hybrid(search_pipeline="_none", fusion="auto"))["hits"]
    )


@ON_OPENSEARCH
@pytest.mark.parametrize(
    "body", [hybrid(k=3), rrf(k=3), summed(k=3, fusion="rrf")], ids=["hybrid", "retriever", "summed"]
)
def test_a_default_pipelines_processors_apply_to_every_syntax(entry, engine, store, make_index, body):
    renaming = {"response_processors": [{"rename_field": {"field": "price", "target_field": "cost"}}]}
    index = make_index(engine, FIVE, settings={"index.search.default_pipeline": store(ONLY_RED | renaming)})
    for _ in range(2):
        response = entry.search(index, body)
        assert sorted((hit["_id"], hit["_source"]["cost"]) for hit in hits(response)) == [
            ("1", 10),
            ("3", 30),
            ("5", 50),
        ]
    assert total(entry.search(index, body | {"search_pipeline": "_none", "size": 5})) >= 4


@WITH_PLUGIN
def test_what_compat_cannot_reproduce_is_left_to_a_cluster_that_can(entry, engine, five):
    by_lowest_score = hybrid(search_pipeline=pipeline(), sort=[{"_score": "asc"}])
    for body in (hybrid(search_pipeline=pipeline() | BY_PRICE), by_lowest_score):
        assert entry.search(five, body)["hits"] == http(engine.url, "POST", f"/{five}/_search", body)["hits"]


@WITH_PLUGIN
def test_a_pipeline_that_the_caller_may_not_read_is_never_guessed_at(tapped, tap, store, five):
    tap.before = lambda seen: FORBIDDEN if "/pipeline/" in seen.path else None
    assert best(tapped.search(five, hybrid(), {"search_pipeline": store(LEXICAL)})) == "4"
    assert tap.searches == [hybrid()]
    assert tapped.refusal(five, hybrid(fusion="compat"), {"search_pipeline": store(LEXICAL)}).status == 403
    response = tapped.search(five, hybrid(fusion="rrf"), {"search_pipeline": store(pipeline() | ONLY_RED)})
    assert sorted(ids(response)) == ["1", "3", "5"]


@WITH_PLUGIN
def test_native_gets_the_pipeline_of_a_rule(configured, five):
    entry = configured(pipelines={"words": LEXICAL, "near": VECTOR}, rules=[{"index": "test-*", "pipeline": "words"}])
    assert entry.search(five, hybrid(fusion="native"))["hits"] == entry.search(five, hybrid())["hits"]


def test_compat_sorts_a_hybrid_query_by_a_field_on_either_engine(entry, five):
    body = hybrid(k=4, search_pipeline=pipeline(), sort=[{"price": "desc"}], size=2, fusion="compat")
    first = entry.search(five, body)
    second = entry.search(five, body | {"search_after": hits(first)[-1]["sort"]})
    assert [(hit["_id"], hit["sort"]) for hit in hits(first) + hits(second)] == [
        (str(n), [10 * n]) for n in (5, 4, 3, 2)
    ]
