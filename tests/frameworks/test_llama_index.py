"""LlamaIndex's Elasticsearch and OpenSearch stores."""

import asyncio
import math
from contextlib import closing, contextmanager

import elasticsearch
import opensearchpy
import pytest
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.vector_stores.elasticsearch import AsyncDenseVectorStrategy, ElasticsearchStore
from llama_index.vector_stores.opensearch import OpensearchVectorClient, OpensearchVectorStore

from tests.entries import http
from tests.frameworks.notes import (
    IDS,
    NO_RRF,
    NOTES,
    QUESTION,
    RED,
    TEXTS,
    close_to,
    elasticsearch_legs,
    embed,
    leg,
    min_max_of,
    rrf_of,
    sent_a_hybrid_query,
)
from tests.indices import pipeline

FILTERS = pytest.mark.parametrize("filters", [[], [RED]], ids=["all", "filtered"])
WEIGHTS = [0.4, 0.6]


def nodes():
    return [TextNode(id_=n.id, text=n.text, metadata={"colour": n.colour}, embedding=embed(n.text)) for n in NOTES]


def question(filters=()):
    only_red = MetadataFilters(filters=[MetadataFilter(key="colour", value="red")]) if filters else None
    return VectorStoreQuery(embed(QUESTION), similarity_top_k=4, query_str=QUESTION, mode="hybrid", filters=only_red)


def ranking(result):
    assert [node.text for node in result.nodes] == [TEXTS[IDS.index(name)] for name in result.ids]
    assert all(map(math.isfinite, result.similarities))
    assert result.similarities == sorted(result.similarities, reverse=True)
    return list(zip(result.ids, result.similarities, strict=True))


@pytest.fixture
def nested_loop(loop):
    """The Elasticsearch store patches asyncio for the whole process, with nest_asyncio. This undoes it afterwards."""
    modules = [asyncio, asyncio.events, asyncio.futures, asyncio.tasks]
    saved = [(each, dict(vars(each))) for each in (*modules, type(loop), type(asyncio.get_event_loop_policy()))]
    yield loop
    for each, before in saved:
        for name, value in list(vars(each).items()):
            if name not in before:
                delattr(each, name)
            elif value is not before[name]:
                setattr(each, name, before[name])


def elasticsearch_store(index, **connection):
    return closing(ElasticsearchStore(index, retrieval_strategy=AsyncDenseVectorStrategy(hybrid=True), **connection))


@FILTERS
def test_the_elasticsearch_store_returns_the_rrf_of_its_legs_sync_and_async(
    route, cluster, index, nested_loop, filters
):
    if route.is_proxy:
        connection = {"es_url": route.url}
    else:
        connection = {"es_client": route.wrap(elasticsearch.AsyncElasticsearch(route.url))}
    with elasticsearch_store(index, **connection) as store:
        store.add(nodes())
        fused = ranking(store.query(question(filters)))
        assert ranking(nested_loop.run_until_complete(store.aquery(question(filters)))) == fused
    expected = rrf_of(elasticsearch_legs(cluster, index, "content", "embedding", filters))
    high, low = expected[0][1], expected[-1][1]  # the store rescales each page
    assert fused == close_to((name, (score - low) / (high - low)) for name, score in expected)


@pytest.mark.usefixtures("nested_loop")
def test_the_cluster_alone_refuses_the_elasticsearch_store(cluster, index):
    with elasticsearch_store(index, es_url=cluster.url) as store:
        store.add(nodes())
        with pytest.raises(elasticsearch.ApiError, match=NO_RRF):
            store.query(question())


@contextmanager
def opensearch_store(url, index, name, loop, route=None):
    clients = {}
    if route and not route.is_proxy:
        clients = {"os_client": route.client("OpenSearch"), "os_async_client": route.client("AsyncOpenSearch")}
    client = OpensearchVectorClient(url, index, 2, engine="lucene", search_pipeline=name, **clients)
    try:
        yield OpensearchVectorStore(client)
    finally:
        loop.run_until_complete(client.aclose())  # only those that it built
        if clients:
            clients["os_client"].close()
            loop.run_until_complete(clients["os_async_client"].close())


def sync_and_async(store, loop, filters):
    fused = ranking(store.query(question(filters)))
    assert ranking(loop.run_until_complete(store.aquery(question(filters)))) == fused
    return fused


def opensearch_expected(cluster, index, filters):
    words = {"bool": {"must": {"match": {"content": QUESTION}}, "filter": filters}}
    vectors = {"knn": {"embedding": {"vector": embed(QUESTION), "k": 4, "filter": {"bool": {"filter": filters}}}}}
    return min_max_of([leg(cluster, index, query=query, size=4) for query in (words, vectors)], WEIGHTS)


@FILTERS
@pytest.mark.parametrize("engine_name", ["opensearch"])
def test_the_opensearch_store_gets_what_the_stored_pipeline_gives(
    route, cluster, index, stored_pipeline, loop, filters
):
    http(cluster.upstream, "PUT", f"/_search/pipeline/{stored_pipeline}", pipeline(weights=WEIGHTS))
    with opensearch_store(route.url, index, stored_pipeline, loop, route) as store:
        store.add(nodes())
        fused = sync_and_async(store, loop, filters)
    assert not sent_a_hybrid_query(cluster)
    with opensearch_store(cluster.url, index, stored_pipeline, loop) as native:
        assert fused == ranking(native.query(question(filters)))
    assert fused == close_to(opensearch_expected(cluster, index, filters))


@FILTERS
@pytest.mark.parametrize("engine_name", ["opensearch-3"])
@pytest.mark.parametrize("config", [{"pipelines": {"blend": pipeline(weights=WEIGHTS)}}], ids=["blend"])
def test_the_opensearch_store_can_name_a_pipeline_from_the_config_file(route, cluster, index, loop, filters):
    with opensearch_store(route.url, index, "blend", loop, route) as store:
        store.add(nodes())
        assert sync_and_async(store, loop, filters) == close_to(opensearch_expected(cluster, index, filters))


@pytest.mark.usefixtures("without_hybrid")
@pytest.mark.parametrize("engine_name", ["opensearch-3"])
def test_a_cluster_without_the_plugin_refuses_the_opensearch_store(cluster, index, loop):
    with opensearch_store(cluster.url, index, "blend", loop) as store:
        store.add(nodes())
        with pytest.raises(opensearchpy.RequestError, match=r"unknown query \[hybrid\]"):
            store.query(question())
