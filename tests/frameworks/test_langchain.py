"""LangChain's Elasticsearch store and retriever, and its OpenSearch store."""

import warnings
from contextlib import contextmanager

import elasticsearch
import opensearchpy
import pytest
from langchain_core.embeddings import Embeddings
from langchain_elasticsearch import (
    AsyncDenseVectorStrategy,
    AsyncElasticsearchStore,
    DenseVectorStrategy,
    ElasticsearchRetriever,
    ElasticsearchStore,
)

from tests.frameworks.notes import (
    IDS,
    METADATA,
    NO_RRF,
    QUESTION,
    RED,
    TEXTS,
    close_to,
    elasticsearch_legs,
    embed,
    leg,
    min_max_of,
    names,
    pairs,
    rrf_of,
    sent_a_hybrid_query,
)
from tests.indices import pipeline

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the package is being retired
    from langchain_community.vectorstores import OpenSearchVectorSearch

# LangChain's hybrid request spells `_source.excludes` the old way.
pytestmark = pytest.mark.filterwarnings(r"ignore:Deprecated field \[exclude\]")

FILTERS = pytest.mark.parametrize("filters", [[], [RED]], ids=["all", "filtered"])
POST_FILTERS = pytest.mark.parametrize("options", [{}, {"post_filter": RED}], ids=["all", "filtered"])


class Angles(Embeddings):
    def embed_query(self, text):
        return embed(text)

    def embed_documents(self, texts):
        return [embed(text) for text in texts]


def fill(index, **connection):
    store = ElasticsearchStore(index, embedding=Angles(), strategy=DenseVectorStrategy(hybrid=True), **connection)
    store.add_texts(TEXTS, METADATA, IDS)
    return store


def connection(route, name="Elasticsearch"):
    return {"es_url": route.url} if route.is_proxy else {"client": route.client(name)}


def expected(cluster, index, filters=(), k=4):
    return rrf_of(elasticsearch_legs(cluster, index, "text", "vector", filters, k))


def found(documents):
    assert all(document.page_content == TEXTS[IDS.index(document.metadata["name"])] for document in documents)
    return [document.metadata["name"] for document in documents]


def rrf_body(question):
    knn = {"field": "vector", "query_vector": embed(question), "k": 4, "num_candidates": 50}
    children = [{"standard": {"query": {"match": {"text": question}}}}, {"knn": knn}]
    return {"retriever": {"rrf": {"retrievers": children}}, "size": 4}


@pytest.fixture
def store(route, index):
    store = fill(index, **connection(route))
    yield store
    store.close()


@FILTERS
def test_the_elasticsearch_store_returns_the_rrf_of_its_legs(store, cluster, index, filters):
    assert found(store.similarity_search(QUESTION, filter=filters)) == names(expected(cluster, index, filters))


@pytest.mark.usefixtures("store")
def test_the_async_elasticsearch_store_returns_the_rrf_of_its_legs(route, cluster, index, loop):
    strategy = AsyncDenseVectorStrategy(hybrid=True)
    options = connection(route, "AsyncElasticsearch")
    store = AsyncElasticsearchStore(index, embedding=Angles(), strategy=strategy, **options)
    try:
        assert found(loop.run_until_complete(store.asimilarity_search(QUESTION))) == names(expected(cluster, index))
    finally:
        loop.run_until_complete(store.aclose())


@pytest.mark.parametrize("config", [{"rules": [{"index": "test-*", "profile": "rrf"}]}], ids=["rrf"])
def test_a_profile_looks_deeper_than_the_k_that_the_store_asks_for(store, cluster, index):
    deep = names(expected(cluster, index, k=len(IDS)))[:2]
    assert deep != names(rrf_of(elasticsearch_legs(cluster, index, "text", "vector", k=2), size=2))
    assert found(store.similarity_search(QUESTION, k=2)) == deep


@pytest.mark.usefixtures("store")
def test_the_retriever_returns_the_rrf_of_its_legs(route, cluster, index):
    with route.wrap(elasticsearch.Elasticsearch(route.url)) as client:
        documents = ElasticsearchRetriever(index, rrf_body, content_field="text", client=client).invoke(QUESTION)
    assert pairs(document.metadata for document in documents) == close_to(expected(cluster, index))


def test_the_cluster_alone_refuses_the_store_and_the_retriever(cluster, index):
    with elasticsearch.Elasticsearch(cluster.url) as client:
        store = fill(index, client=client)
        with pytest.raises(elasticsearch.ApiError, match=NO_RRF):
            store.similarity_search(QUESTION)
        with pytest.raises(elasticsearch.ApiError, match=NO_RRF):
            ElasticsearchRetriever(index, rrf_body, content_field="text", client=client).invoke(QUESTION)


@contextmanager
def opensearch_store(url, index, route=None):
    """The store builds its own client, so the wrapper replaces that attribute."""
    store = OpenSearchVectorSearch(url, index, Angles(), engine="lucene")
    if route:
        store.client = route.wrap(store.client)
    with store.client:
        yield store


def hybrid_search(store, name, **options):
    results = store.similarity_search_with_score(QUESTION, search_type="hybrid_search", search_pipeline=name, **options)
    return list(zip(found([document for document, _ in results]), (score for _, score in results), strict=True))


def opensearch_expected(cluster, index, options):
    queries = [{"match": {"text": QUESTION}}, {"knn": {"vector_field": {"vector": embed(QUESTION), "k": 4}}}]
    return min_max_of([leg(cluster, index, query=query, size=4, **options) for query in queries], [0.7, 0.3])


@POST_FILTERS
@pytest.mark.parametrize("engine_name", ["opensearch"])
def test_the_opensearch_store_gets_what_the_stored_pipeline_gives(route, cluster, index, stored_pipeline, options):
    with opensearch_store(route.url, index, route) as store:
        store.add_texts(TEXTS, METADATA, IDS)
        store.configure_search_pipelines(stored_pipeline)
        fused = hybrid_search(store, stored_pipeline, **options)
    assert not sent_a_hybrid_query(cluster)
    with opensearch_store(cluster.url, index) as native:
        assert fused == hybrid_search(native, stored_pipeline, **options)
    assert fused == close_to(opensearch_expected(cluster, index, options))


@POST_FILTERS
@pytest.mark.parametrize("engine_name", ["opensearch-3"])
@pytest.mark.parametrize("config", [{"pipelines": {"blend": pipeline(weights=[0.7, 0.3])}}], ids=["blend"])
def test_the_opensearch_store_can_name_a_pipeline_from_the_config_file(route, cluster, index, options):
    with opensearch_store(route.url, index, route) as store:
        store.add_texts(TEXTS, METADATA, IDS)
        assert hybrid_search(store, "blend", **options) == close_to(opensearch_expected(cluster, index, options))


@pytest.mark.usefixtures("without_hybrid")
@pytest.mark.parametrize("engine_name", ["opensearch-3"])
def test_a_cluster_without_the_plugin_refuses_the_opensearch_store(cluster, index):
    with opensearch_store(cluster.url, index) as store:
        store.add_texts(TEXTS, METADATA, IDS)
        with pytest.raises(opensearchpy.RequestError, match=r"unknown query \[hybrid\]"):
            hybrid_search(store, "blend")
