"""Haystack's Elasticsearch store. It pages until it has `top_k` hits or `hits.total`, even past an empty page."""

import json
from contextlib import closing

import elasticsearch
import pytest
from haystack import Document
from haystack.dataclasses import SparseEmbedding
from haystack_integrations.components.retrievers.elasticsearch import ElasticsearchInferenceHybridRetriever
from haystack_integrations.document_stores.elasticsearch import ElasticsearchDocumentStore

from tests.entries import Failed, http
from tests.frameworks.notes import NO_RRF, NOTES, QUESTION, close_to, elasticsearch_legs, embed, leg, rrf_of

TOP_K = 10  # more than there are notes
WORDS = {"match": {"content": QUESTION}}
SPARSE = {"sparse_vector": {"field": "sparse", "query_vector": {"0": 1.0}}}
ONLY_RED = {"field": "meta.colour", "operator": "==", "value": "red"}


def document(note):
    """Only the four notes nearest to the question have its sparse token, 0."""
    vector = embed(note.text)
    sparse = SparseEmbedding([0 if note.angle <= 40 else 1], [vector[0]])
    return Document(note.id, note.text, meta={"colour": note.colour}, embedding=vector, sparse_embedding=sparse)


def filled_store(url, index):
    store = ElasticsearchDocumentStore(hosts=url, index=index, sparse_vector_field="sparse")
    store.write_documents([document(note) for note in NOTES], refresh=True)
    return closing(store)


def bound(client):
    """Makes a paging loop that would never end fail instead."""
    search, pages = client.search, []

    def counted(**options):
        pages.append(options["from_"])
        assert len(pages) <= 3, f"the loop does not end: it asked for pages from {pages}"
        return search(**options)

    client.search = counted
    return client


def ranking(documents):
    return [(each.id, each.score) for each in documents]


def knn(k):
    return {"field": "embedding", "query_vector": embed(QUESTION), "k": k, "num_candidates": 50}


def rrf(k=4):
    return {"rrf": {"retrievers": [{"standard": {"query": WORDS}}, {"knn": knn(k)}]}}


def with_profile(**settings):
    return {"profiles": {"mine": settings}, "rules": [{"index": "test-*", "profile": "mine"}]}


def legs(cluster, index, k=4):
    return elasticsearch_legs(cluster, index, "content", "embedding", k=k)


@pytest.fixture
def store(route, index):
    with filled_store(route.url, index) as store:
        store._client = bound(route.wrap(store.client))  # the store builds its own, and has no setter
        yield store


@pytest.fixture
def inference(cluster):
    """Plays the inference endpoint, which the cluster lacks. The engine still runs the sparse search."""
    otherwise = cluster.before

    def infer(part):
        return SPARSE if "inference_id" in part.get("sparse_vector", {}) else part

    def before(seen):
        if b"inference_id" not in seen.body:
            return otherwise(seen)
        lines = [json.loads(line, object_hook=infer) for line in seen.body.splitlines()]
        try:
            body = lines if seen.path.endswith("_msearch") else lines[0]
            return 200, http(cluster.upstream, "POST", seen.path, body, seen.params)
        except Failed as refusal:
            return refusal.status, refusal.body

    cluster.before = before


def retriever(store, **options):
    return ElasticsearchInferenceHybridRetriever(document_store=store, inference_id="sparse-model", **options)


def inference_legs(cluster, index, filters=()):
    words = {"multi_match": {"query": QUESTION, "fuzziness": "AUTO", "type": "most_fields"}}
    return [leg(cluster, index, query={"bool": {"must": query, "filter": list(filters)}}) for query in (words, SPARSE)]


@pytest.mark.usefixtures("inference")
@pytest.mark.parametrize("top_k", [4, TOP_K])
@pytest.mark.parametrize("filters", [[], [{"term": {"colour": "red"}}]], ids=["all", "filtered"])
def test_the_hybrid_retriever_returns_the_rrf_of_its_legs(store, cluster, index, filters, top_k):
    documents = retriever(store, top_k=top_k).run(QUESTION, filters=ONLY_RED if filters else None)["documents"]
    assert ranking(documents) == close_to(rrf_of(inference_legs(cluster, index, filters), top_k))


@pytest.mark.usefixtures("inference")
def test_the_async_hybrid_retriever_returns_the_rrf_of_its_legs(store, route, cluster, index, loop):
    store._async_client = bound(route.wrap(store.async_client))
    try:
        documents = loop.run_until_complete(retriever(store, top_k=TOP_K).run_async(QUESTION))["documents"]
    finally:
        loop.run_until_complete(store.close_async())
    assert ranking(documents) == close_to(rrf_of(inference_legs(cluster, index), TOP_K))


@pytest.mark.usefixtures("inference")
def test_the_cluster_alone_refuses_the_hybrid_retriever(cluster, index):
    with filled_store(cluster.url, index) as store, pytest.raises(elasticsearch.ApiError, match=NO_RRF):
        retriever(store).run(QUESTION)


# No retriever of Haystack's takes a threshold or a kNN leg, so the next tests call the loop that all of them use.


@pytest.mark.parametrize(
    ("config", "k"),
    [({}, 4), (with_profile(method="rrf"), len(NOTES))],  # a profile raises k to its depth
    ids=["compat", "rrf"],
)
def test_paging_ends_when_a_threshold_leaves_fewer_than_top_k(store, cluster, index, k):
    documents = store._search_documents(retriever=rrf(), min_score=0.03, size=TOP_K)
    expected = [(name, score) for name, score in rrf_of(legs(cluster, index, k), TOP_K) if score >= 0.03]
    assert 0 < len(expected) < len(NOTES)
    assert ranking(documents) == close_to(expected)


def test_paging_ends_when_a_threshold_leaves_nothing(store):
    assert store._search_documents(retriever=rrf(), min_score=1, size=TOP_K) == []


@pytest.mark.parametrize("config", [with_profile(method="rrf", depth=2, weights=[1, 2])], ids=["depth 2"])
def test_paging_ends_after_the_other_matches_when_the_legs_are_short(store):
    documents = store._search_documents(retriever=rrf(k=2), size=TOP_K)
    fused = [("e", 2 / 61), ("g", 2 / 62), ("a", 1 / 61), ("b", 1 / 62)]
    assert ranking(documents) == close_to([*fused, ("c", 0), ("d", 0), ("f", 0)])
