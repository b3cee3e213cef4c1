"""Hosted services, plugins and versions that differ from the local engines. `tests.services` stands in for them."""

import struct
import uuid
from contextlib import ExitStack

import pytest

from tests import services
from tests.embedders import CONFIG
from tests.indices import (
    COLOURS,
    RED,
    buckets,
    hits,
    hybrid,
    ids,
    knn,
    knn_query,
    match,
    pipeline,
    random_docs,
    rrf,
    scores,
    summed,
    total,
    vector_field,
)
from tests.tap import tapping

ON_ELASTICSEARCH = pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
ON_OPENSEARCH_2 = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
ON_OPENSEARCH_3 = pytest.mark.parametrize("engine", ["opensearch-3"], indirect=True)
DOCS = random_docs(300)
NO_VECTORS = {"_source": {"excludes": ["vec"]}}


@pytest.fixture
def behind(connect, engine):
    """behind(service) is a new client of that service, which remembers nothing yet."""
    with ExitStack() as stack:

        def behind(service, config=None):
            tap = stack.enter_context(tapping(engine.url))
            tap.before = service
            return connect("sync", tap.url, engine.is_opensearch, config, keep=False)

        yield behind


@pytest.fixture
def direct(connect, engine):
    return connect("sync", engine.url, engine.is_opensearch, CONFIG)


@pytest.fixture
def index(engine, make_index):
    return make_index(engine, DOCS, shared="many1")


@pytest.fixture
def with_meaning(engine, make_index):
    """An index whose `meaning` a service can pass off as a semantic field."""
    docs = [doc | {"meaning": other["text"]} for doc, other in zip(DOCS, reversed(DOCS), strict=True)]
    fields = {"meaning": {"type": "text"}, services.SparseSemanticField.EMBEDDING: {"type": "float"}}
    return make_index(engine, docs, shared="meaning", properties=fields)


def assert_same(response, expected):
    assert hits(expected)
    assert (ids(response), total(response)) == (ids(expected), total(expected))
    assert scores(response) == pytest.approx(scores(expected), rel=1e-4)


# OpenSearch Serverless


@ON_OPENSEARCH_3
def test_a_text_search_finds_hits_where_no_shards_are_counted(behind, direct, engine, five, tmp_path):
    entry, calls = behind(services.OpenSearchServerless(engine), CONFIG), tmp_path / "calls"
    body = {"query": match(f"fox {uuid.uuid4().hex}")}  # new words, so that no vector is cached
    assert_same(entry.search(five, body), direct.search(five, body))

    nothing = entry.search("test-no-such-index-*", {"query": match(f"fox {calls}")})
    assert (hits(nothing), calls.exists()) == ([], False)


# Legs whose k is the request's size


def fused_with(leg, **body):
    children = [{"standard": {"query": match()}}, {"standard": {"query": leg}}]
    return {"retriever": {"rrf": {"retrievers": children, "rank_window_size": 100}}, "_source": False, **body}


def assert_pages_agree(entry, index, body):
    """Returns the long page of which each short one is a part."""
    whole = entry.search(index, body | {"size": 100})
    assert len(hits(whole)) == 100
    for start, size in ((0, 3), (10, 10), (40, 10), (90, 10)):
        page = entry.search(index, body | {"from": start, "size": size})
        assert (ids(page), total(page)) == (ids(whole)[start : start + size], total(whole))
    counted = entry.search(index, body | {"size": 0, "aggs": COLOURS})
    assert total(counted) == sum(buckets(counted).values()) == total(whole)
    return whole


NEAREST = {"field": "vec", "query_vector": [0, 0], "num_candidates": 300}


@ON_ELASTICSEARCH
def test_a_knn_query_without_k_is_as_deep_as_the_window(direct, many):
    assert_pages_agree(direct, many, fused_with({"knn": NEAREST}, fusion="compat"))


@ON_ELASTICSEARCH
@pytest.mark.parametrize("fusion", ["compat", "rrf", "auto"])
@pytest.mark.parametrize(
    "leg",
    [{"semantic": {"field": "meaning", "query": "fox"}}, {"match": {"meaning": "fox"}}],
    ids=["semantic", "match"],
)
def test_a_dense_semantic_text_leg_is_the_same_on_every_page(behind, direct, engine, with_meaning, leg, fusion):
    whole = assert_pages_agree(behind(services.SemanticText(engine)), with_meaning, fused_with(leg, fusion=fusion))
    if fusion != "auto":  # which could also smooth by the vectors of a `knn` leg
        assert_same(
            whole, direct.search(with_meaning, fused_with({"knn": NEAREST | {"k": 100}}, fusion=fusion, size=100))
        )


# Elasticsearch Serverless

WORDS, NEAR = {"standard": {"query": match()}}, {"knn": knn()}


@ON_ELASTICSEARCH
@pytest.mark.parametrize(
    "retriever",
    [
        {"linear": {"retrievers": [{"retriever": WORDS}, {"retriever": NEAR}], "normalizer": "minmax"}},
        {"rrf": {"retrievers": [{"retriever": WORDS, "weight": 3}, NEAR]}},
        {"rrf": {"query": "fox", "fields": ["text"]}},
        {"rrf": {"retrievers": [WORDS, {"knn": {"field": "vec", "query_vector": [0, 0], "k": 4}}]}},
    ],
    ids=["linear", "weights", "fields", "no num_candidates"],
)
def test_compat_copies_the_newest_elasticsearch_on_serverless(behind, direct, engine, five, retriever):
    body = {"retriever": retriever, "fusion": "compat"}
    expected = direct.search(five, body | {"fusion": {"profile": "compat", "compat_version": "9.5"}})
    assert_same(behind(services.ElasticsearchServerless(engine)).search(five, body), expected)


@ON_ELASTICSEARCH
@pytest.mark.parametrize(
    "body",
    [rrf(), summed(fusion="auto"), hybrid(search_pipeline=pipeline(), fusion="compat")],
    ids=["retriever", "auto", "hybrid"],
)
def test_a_search_goes_on_without_a_preference_that_is_refused(behind, direct, engine, five, body):
    entry = behind(service := services.NoPreference(engine))
    assert_same(entry.search(five, body), direct.search(five, body))

    service.refused.clear()
    assert_same(entry.search(five, body), direct.search(five, body))
    assert service.refused == []
    assert "[preference]" in str(entry.refusal(five, body, {"preference": "the caller's own"}))


# `_source_exclude_vectors`


@ON_ELASTICSEARCH
@pytest.mark.parametrize("fusion", ["compat", "auto"])
@pytest.mark.parametrize(
    ("params", "source", "keys"),
    [
        ({"_source_exclude_vectors": "false", "_source_includes": "text,vec"}, True, {"text", "vec"}),
        ({"_source_exclude_vectors": "true", "_source_excludes": "text,price"}, True, {"colour", "product"}),
        ({"_source_exclude_vectors": "false", "_source": "vec"}, ["text"], {"vec"}),
    ],
    ids=["includes", "excludes", "replaces the body's"],
)
def test_exclude_vectors_in_the_url_shapes_only_the_page(behind, direct, engine, index, fusion, params, source, keys):
    entry, body = behind(services.Elasticsearch92(engine)), rrf(fusion=fusion, _source=source)
    for _ in range(2):
        response = entry.search(index, body, params)
        assert_same(response, direct.search(index, body))
        assert all(hit["_source"].keys() == keys for hit in hits(response))


# OpenSearch's document-level security

ONE_ROLE = [{"range": {"price": {"lt": 80}}}]


@pytest.fixture
def restricted(behind, engine, index):
    """restricted(body) gives the answer under one role, and what it would be if the role only hid documents."""
    entries = [behind(services.DocumentSecurity(engine, ONE_ROLE, boost)) for boost in (1, 0)]
    return lambda body: [entry.search(index, body) for entry in entries]


@ON_OPENSEARCH_2
@pytest.mark.parametrize(
    "feature", [{"post_filter": RED}, {"collapse": {"field": "product"}}], ids=["post_filter", "collapse"]
)
def test_document_security_adds_nothing_to_fused_scores(restricted, feature):
    response, expected = restricted(rrf(k=20, fusion="compat", aggs=COLOURS, **feature))
    assert_same(response, expected)
    assert response["hits"]["max_score"] == pytest.approx(expected["hits"]["max_score"], rel=1e-4)
    assert buckets(response) == buckets(expected)


@ON_OPENSEARCH_2
def test_min_score_cuts_under_document_security(restricted):
    body = rrf(k=20, options={"rank_window_size": 50}, size=50, fusion="compat", min_score=0.0155, aggs=COLOURS)
    response, expected = restricted(body)
    assert len(hits(expected)) < 50
    assert_same(response, expected)
    assert buckets(response) == buckets(expected)


@ON_OPENSEARCH_2
@pytest.mark.parametrize(
    "body",
    [
        hybrid(fusion={"method": "rrf", "floor": [0.65, 0.99]}),
        {"retriever": {"rrf": {"retrievers": [{"standard": {"query": match(), "min_score": 0.65}}, NEAR]}}},
    ],
    ids=["floor", "a child's min_score"],
)
def test_a_legs_threshold_cuts_under_document_security(restricted, body):
    response, expected = restricted(body)
    assert total(expected) < total(restricted(rrf())[1])
    assert_same(response, expected)


@ON_OPENSEARCH_2
def test_top_hits_and_groups_keep_the_fused_order_under_document_security(restricted):
    collapse = {"field": "colour", "inner_hits": {"name": "group", "size": 2}}
    response, expected = restricted(rrf(k=20, fusion="rrf", collapse=collapse, aggs={"top": {"top_hits": {}}}))
    assert_same(response, expected)
    assert ids(response["aggregations"]["top"]) == ids(expected["aggregations"]["top"])
    assert ids(hits(response)[0]["inner_hits"]["group"]) == ids(hits(expected)[0]["inner_hits"]["group"])


@ON_OPENSEARCH_2
def test_a_document_that_two_roles_allow_keeps_its_fused_score_and_place(behind, engine, index):
    entry = behind(services.DocumentSecurity(engine, [*ONE_ROLE, RED]))
    fusion = {"profile": "compat", "explain": True}
    response = entry.search(index, rrf(k=20, options={"rank_window_size": 60}, min_score=0.001, fusion=fusion))
    fused = [sum(1 / (60 + leg["rank"]) for leg in hit["_fusion"]["legs"] if leg["rank"]) for hit in hits(response)]
    assert scores(response) == pytest.approx(fused, rel=1e-4)
    assert scores(response) == sorted(scores(response), reverse=True)


# Vectors that `_source` does not hold as numbers


def assert_smoothed_alike(entry, target, expected, body=None):
    """Searches twice, since the first search may teach esfusion where the vectors are."""
    for _ in range(2):
        response = entry.search(target, body or SMOOTHED)
        assert "not_smoothed" not in response["fusion"]
        assert_same(response, expected)
    return response


SMOOTHED = hybrid("fox dog", fusion={"explain": True})


@ON_ELASTICSEARCH
def test_auto_smooths_where_only_some_indices_keep_vectors_in_the_source(direct, engine, make_index):
    first = make_index(engine, DOCS[:150], shared="half-a")
    kept = make_index(engine, DOCS[150:], shared="half-b-kept")
    left_out = make_index(engine, DOCS[150:], shared="half-b-left-out", mappings=NO_VECTORS)
    assert_smoothed_alike(direct, f"{first},{left_out}", direct.search(f"{first},{kept}", SMOOTHED))


@ON_ELASTICSEARCH
def test_auto_smooths_by_nested_vectors_that_the_source_leaves_out(behind, direct, engine, make_index):
    docs = [
        {"_id": doc["_id"], "text": doc["text"], "chunks": [{"vec": doc["vec"]}, {"vec": other["vec"]}]}
        for doc, other in zip(DOCS[:150], DOCS[150:], strict=True)
    ]
    chunks = {"type": "nested", "properties": {"vec": vector_field(engine, 2)}}
    index = make_index(engine, docs, shared="two-chunks", properties={"chunks": chunks})
    body = {"query": match("fox dog"), "knn": knn(field="chunks.vec"), "fusion": {"profile": "auto", "explain": True}}
    response = assert_smoothed_alike(behind(services.Elasticsearch92(engine)), index, direct.search(index, body), body)
    assert "vec" not in str([hit["_source"] for hit in hits(response)])


@ON_ELASTICSEARCH
def test_auto_smooths_by_byte_vectors_written_in_hex(direct, engine, make_index):
    field = {"vec": vector_field(engine, 2) | {"element_type": "byte"}}
    numbers = [doc | {"vec": [round(value * 127) for value in doc["vec"]]} for doc in DOCS]
    texts = [doc | {"vec": struct.pack("2b", *doc["vec"]).hex()} for doc in numbers]
    expected = direct.search(make_index(engine, numbers, shared="bytes", properties=field), SMOOTHED)
    assert_smoothed_alike(direct, make_index(engine, texts, shared="hex", properties=field), expected)


@ON_ELASTICSEARCH
def test_auto_smooths_by_elasticsearchs_base64_vectors(behind, direct, engine, index):
    assert_smoothed_alike(behind(services.ElasticsearchBase64(engine)), index, direct.search(index, SMOOTHED))


@ON_OPENSEARCH_3
def test_auto_smooths_by_opensearchs_base64_vectors(behind, direct, engine, index):
    assert_smoothed_alike(behind(services.OpenSearchBase64(engine, DOCS)), index, direct.search(index, SMOOTHED))


@ON_OPENSEARCH_3
def test_auto_smooths_by_opensearchs_doc_values(behind, direct, engine, index, make_index):
    left_out = make_index(engine, DOCS, shared="left-out", mappings=NO_VECTORS)
    assert_smoothed_alike(behind(services.OpenSearch37(engine, DOCS)), left_out, direct.search(index, SMOOTHED))


@ON_OPENSEARCH_3
def test_auto_smooths_where_opensearch_hides_vectors_by_default(behind, direct, engine, index):
    entry = behind(services.DefaultExcludes(engine, DOCS))
    response = assert_smoothed_alike(entry, index, direct.search(index, SMOOTHED))
    assert not any("vec" in hit["_source"] or "fields" in hit for hit in hits(response))


# A sparse `semantic` field


@ON_OPENSEARCH_3
@pytest.mark.parametrize(
    ("fusion", "options"),
    [
        ("rrf", {}),
        ({"profile": "auto", "weigh": False, "depth": 50}, {}),
        ("rrf", {"filter": RED}),
        ("compat", {"filter": RED}),
    ],
)
def test_neural_on_a_sparse_field_is_a_lexical_leg(behind, direct, engine, with_meaning, fusion, options):
    def body(leg):
        query = {"hybrid": {"queries": [match(), leg], **options}}
        return {"query": query, "search_pipeline": pipeline(), "fusion": fusion}

    entry = behind(service := services.SparseSemanticField(engine))
    expected = direct.search(with_meaning, body({"match": {"meaning": "river"}}))
    for _ in range(2):
        service.refused.clear()
        assert_same(entry.search(with_meaning, body({"neural": {"meaning": {"query_text": "river"}}})), expected)
    assert service.refused == []


# OpenSearch's other vector engines


@ON_OPENSEARCH_2
def test_auto_stops_sending_nmslib_what_it_refuses(behind, direct, engine, index):
    entry, body = behind(service := services.Nmslib(engine)), hybrid("fox dog")
    first = entry.search(index, body)
    service.refused.clear()
    assert_same(entry.search(index, body), first)
    assert (service.refused, total(first)) == ([], total(direct.search(index, body)))


@ON_OPENSEARCH_2
@pytest.mark.parametrize(
    "body",
    [
        {"query": {"bool": {"must": match(), "filter": RED}}},
        hybrid(options={"filter": RED}),
        {"query": {"hybrid": {"queries": [match(), knn_query()]}}, "post_filter": RED},
        rrf(k=5, options={"filter": RED}, fusion="compat"),
    ],
    ids=["text", "hybrid filter", "post_filter", "retriever filter"],
)
def test_filters_hold_on_nmslib(behind, engine, five, body):
    response = behind(services.Nmslib(engine), CONFIG).search(five, body)
    assert (sorted(ids(response)), total(response)) == (["1", "3", "5"], 3)  # only the vector leg finds 5


@ON_OPENSEARCH_2
@pytest.mark.parametrize(
    "body", [{"query": match()}, summed(fusion="auto"), rrf(fusion="compat")], ids=["text", "knn", "retriever"]
)
def test_num_candidates_is_left_out_for_faiss_ivf(behind, direct, engine, five, body):
    entry = behind(service := services.FaissIvf(engine), CONFIG)
    for _ in range(2):
        service.refused.clear()
        assert_same(entry.search(five, body), direct.search(five, body))
    assert service.refused == []


# OpenSearch that calls itself 7.10.2


@ON_OPENSEARCH_2
def test_compat_copies_opensearch_2_where_it_says_7_10(behind, direct, engine, five):
    ranker = {"combination": {"technique": "rrf", "parameters": {"rank_constant": 1}}}  # 3.1 refuses it there
    body = hybrid(search_pipeline={"phase_results_processors": [{"score-ranker-processor": ranker}]}, fusion="compat")
    assert_same(behind(services.CompatibilityMode(engine)).search(five, body), direct.search(five, body))
