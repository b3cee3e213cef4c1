"""Small indices on the live engines, and the searches that tests send them."""

import random
import uuid
from contextlib import contextmanager

import pytest

from tests.entries import http

WORDS = ["red", "fox", "quick", "brown", "dog", "lazy", "river", "stone", "cloud", "tiger", "apple", "north"]


def vector_field(engine, dims, space="l2"):
    if engine.is_opensearch:
        method = {
            "name": "hnsw",
            "engine": "lucene",
            "space_type": {"cosine": "cosinesimil", "dot": "innerproduct"}.get(space, space),
        }
        return {"type": "knn_vector", "dimension": dims, "method": method}
    similarity = {"l2": "l2_norm", "dot": "max_inner_product"}.get(space, space)
    return {"type": "dense_vector", "dims": dims, "similarity": similarity, "index_options": {"type": "hnsw"}}


def create_index(engine, name, docs, *, shards=1, dims=2, space="l2", properties=None, settings=None, mappings=None):
    """A document's `_id` and `routing` go into its action line."""
    fields = {
        "text": {"type": "text"},
        **{key: {"type": "keyword"} for key in ("colour", "product")},
        "price": {"type": "integer"},
        "vec": vector_field(engine, dims, space),
        **(properties or {}),
    }
    settings = {"number_of_shards": shards, "number_of_replicas": 0, **(settings or {})}
    settings |= {"index.knn": True} if engine.is_opensearch else {}
    http(engine.url, "PUT", f"/{name}", {"settings": settings, "mappings": {"properties": fields, **(mappings or {})}})
    lines = []
    for doc in map(dict, docs):
        lines += [{"index": {key: doc.pop(key) for key in ("_id", "routing") if key in doc}}, doc]
    if lines:
        answer = http(engine.url, "POST", f"/{name}/_bulk", lines, {"refresh": "true"})
        assert not answer["errors"], answer


@pytest.fixture(scope="session")
def make_index():
    """make_index(engine, docs, **options) gives the name of an index that lasts for the session.

    With `shared`, tests that only read get the same index each time.
    """
    made = {}

    def make(engine, docs, shared=None, **options):
        key = (engine.url, shared or uuid.uuid4())
        if key not in made:
            made[key] = f"test-{shared or 'own'}-{uuid.uuid4().hex[:8]}"
            create_index(engine, made[key], docs, **options)
        return made[key]

    yield make
    for engine_url in {url for url, _ in made}:
        names = [name for (url, _), name in made.items() if url == engine_url]
        for start in range(0, len(names), 50):  # as many as fit in a URL, since each request costs the same
            http(engine_url, "DELETE", "/" + ",".join(names[start : start + 50]), params={"ignore_unavailable": "true"})


# "fox" ranks these 4, 3, 2, 1. The vector [0, 0] ranks them 3, 2, 1, 5, 4.
FIVE = [
    {"_id": "1", "text": "fox", "vec": [2, 0], "colour": "red", "product": "a", "price": 10},
    {"_id": "2", "text": "fox fox", "vec": [1, 0], "colour": "blue", "product": "a", "price": 20},
    {"_id": "3", "text": "fox fox fox", "vec": [0, 0], "colour": "red", "product": "b", "price": 30},
    {"_id": "4", "text": "fox fox fox fox", "vec": [9, 0], "colour": "blue", "product": "c", "price": 40},
    {"_id": "5", "text": "vixen", "vec": [3, 0], "colour": "red", "product": "c", "price": 50},
]


def random_docs(count, seed=1):
    rng = random.Random(seed)
    return [
        {
            "_id": f"d{n}",
            "text": " ".join(rng.choices(WORDS, k=rng.randint(1, 9))),
            "vec": [round(rng.uniform(-1, 1), 4), round(rng.uniform(-1, 1), 4)],
            "colour": rng.choice(["red", "blue", "green"]),
            "product": f"p{rng.randrange(count // 4)}",
            "price": rng.randrange(100),
        }
        for n in range(count)
    ]


MANY = random_docs(300)


@pytest.fixture
def five(engine, make_index):
    return make_index(engine, FIVE, shared="five")


@pytest.fixture(params=[1, 3], ids=["1 shard", "3 shards"])
def many(request, engine, make_index):
    return make_index(engine, MANY, shared=f"many{request.param}", shards=request.param)


def match(text="fox"):
    return {"match": {"text": text}}


def knn(vector=(0, 0), k=4, **more):
    return {"field": "vec", "query_vector": list(vector), "k": k, "num_candidates": max(k, 100), **more}


def knn_query(vector=(0, 0), k=4, **more):
    return {"knn": {"vec": {"vector": list(vector), "k": k, **more}}}


def summed(text="fox", vector=(0, 0), k=4, **body):
    return {"query": match(text), "knn": knn(vector, k), **body}


def rrf(text="fox", vector=(0, 0), k=4, options=None, **body):
    children = [{"standard": {"query": match(text)}}, {"knn": knn(vector, k)}]
    return {"retriever": {"rrf": {"retrievers": children, **(options or {})}}, **body}


def hybrid(text="fox", vector=(0, 0), k=4, options=None, **body):
    return {"query": {"hybrid": {"queries": [match(text), knn_query(vector, k)], **(options or {})}}, **body}


def pipeline(normalization="min_max", combination="arithmetic_mean", weights=None):
    combining = {"technique": combination} | ({"parameters": {"weights": weights}} if weights else {})
    processor = {"normalization": {"technique": normalization}, "combination": combining}
    return {"phase_results_processors": [{"normalization-processor": processor}]}


def hits(response):
    return response["hits"]["hits"]


def by_id(response):
    return {hit["_id"]: hit for hit in hits(response)}


@contextmanager
def point_in_time(engine, index):
    path, key = ("_search/point_in_time", "pit_id") if engine.is_opensearch else ("_pit", "id")
    pit = http(engine.url, "POST", f"/{index}/{path}", params={"keep_alive": "1m"})[key]
    try:
        yield {"id": pit, "keep_alive": "1m"}
    finally:
        http(engine.url, "DELETE", f"/{path}", {key: [pit] if engine.is_opensearch else pit})


def ids(response):
    return [hit["_id"] for hit in response["hits"]["hits"]]


def scores(response):
    return [hit["_score"] for hit in response["hits"]["hits"]]


def total(response):
    return response["hits"]["total"]["value"]


def buckets(response, name="colours"):
    return {bucket["key"]: bucket["doc_count"] for bucket in response["aggregations"][name]["buckets"]}


COLOURS = {"colours": {"terms": {"field": "colour"}}}
RED = {"term": {"colour": "red"}}
