"""The vector store and the DSL that come with the official Elasticsearch client."""

import elasticsearch
import pytest
from elasticsearch.dsl import AsyncSearch, Search
from elasticsearch.helpers.vectorstore import DenseVectorStrategy, VectorStore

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
    names,
    pairs,
    rrf_of,
)

KNN = {"field": "vector_field", "query_vector": embed(QUESTION), "k": 4, "num_candidates": 50}


def fill(client, index, **strategy):
    strategy = DenseVectorStrategy(hybrid=True, **strategy)
    store = VectorStore(client, index=index, retrieval_strategy=strategy, num_dimensions=2)
    store.add_texts(TEXTS, vectors=[embed(text) for text in TEXTS], metadatas=METADATA, ids=IDS)
    return store


def legs(cluster, index, filters=()):
    return elasticsearch_legs(cluster, index, "text_field", "vector_field", filters)


def with_rank(search):
    return search.query("match", text_field=QUESTION).knn(**KNN).rank(rrf=True)[:4]


def with_retriever(search):
    children = [{"standard": {"query": {"match": {"text_field": QUESTION}}}}, {"knn": KNN}]
    return search.extra(retriever={"rrf": {"retrievers": children}})[:4]


def ranking(response):
    return [(hit.meta.id, hit.meta.score) for hit in response]


@pytest.fixture
def client(route):
    with route.client("Elasticsearch") as client:
        yield client


@pytest.mark.parametrize("filters", [[], [RED]], ids=["all", "filtered"])
def test_the_vector_store_returns_the_rrf_of_its_legs(client, cluster, index, filters):
    hits = fill(client, index).search(query=QUESTION, query_vector=embed(QUESTION), filter=filters)
    assert pairs(hits) == close_to(rrf_of(legs(cluster, index, filters)))


def test_the_vector_stores_constant_and_window_hold(client, cluster, index):
    store = fill(client, index, rrf={"rank_constant": 1, "rank_window_size": 4})
    hits = store.search(query=QUESTION, query_vector=embed(QUESTION))
    words, vectors = legs(cluster, index)
    # The window cuts off the fifth match, e, which then counts only as the nearest vector.
    assert dict(pairs(hits)) == pytest.approx({"b": 1 / 3 + 1 / 5, "c": 1 / 4 + 1 / 4, "a": 1 / 2, "e": 1 / 2})
    assert (names(words[:5]), names(vectors)) == (list("abcde"), list("egcb"))


def test_without_rrf_the_vector_store_gets_the_clusters_own_sum(client, cluster, index):
    hits = fill(client, index, rrf=False).search(query=QUESTION, query_vector=embed(QUESTION))
    words, vectors = map(dict, legs(cluster, index))
    sums = sorted(((name, words.get(name, 0) + vectors.get(name, 0)) for name in IDS), key=lambda pair: -pair[1])
    assert pairs(hits) == close_to(sums[:4])


@pytest.mark.parametrize("build", [with_rank, with_retriever])
def test_the_dsl_returns_the_rrf_of_its_legs(client, cluster, index, build):
    fill(client, index)
    response = build(Search(using=client, index=index)).execute()
    assert ranking(response) == close_to(rrf_of(legs(cluster, index)))
    assert response[0].text_field == TEXTS[IDS.index(response[0].meta.id)]


@pytest.mark.parametrize("build", [with_rank, with_retriever])
def test_the_async_dsl_returns_the_rrf_of_its_legs(client, route, cluster, index, loop, build):
    async def search():
        async with route.client("AsyncElasticsearch") as async_client:
            return await build(AsyncSearch(using=async_client, index=index)).execute()

    fill(client, index)
    assert ranking(loop.run_until_complete(search())) == close_to(rrf_of(legs(cluster, index)))


def test_the_cluster_alone_refuses_the_vector_store_and_the_dsl(cluster, index):
    with elasticsearch.Elasticsearch(cluster.url) as client:
        store = fill(client, index)
        with pytest.raises(elasticsearch.ApiError, match=NO_RRF):
            store.search(query=QUESTION, query_vector=embed(QUESTION))
        for build in (with_rank, with_retriever):
            with pytest.raises(elasticsearch.ApiError, match=NO_RRF):
                build(Search(using=client, index=index)).execute()
