"""Whatever is written between two trips, a response shows nothing that the filters exclude, and the search works."""

import itertools
import json
import random
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.embedders import CONFIG as TEXT_CONFIG
from tests.entries import http
from tests.indices import COLOURS, create_index, ids, knn, knn_query, match, pipeline, random_docs, vector_field

CONFIG = TEXT_CONFIG | {"rerankers": {"length": {"function": "tests.plugin:by_length"}}}
MINE = {"term": {"tenant": "mine"}}
SECRET = "secret"
LEXICAL = {"bool": {"must": match(), "filter": MINE}}
CHILDREN = [{"standard": {"query": match()}}, {"knn": knn(k=15)}]
RRF = {"rrf": {"retrievers": CHILDREN, "filter": MINE, "rank_window_size": 40}}
RESCORE = {"window_size": 30, "query": {"rescore_query": match("dog")}}
IN_CHUNKS = {"knn": {"chunks.vec": {"vector": [0, 0], "k": 15, "filter": MINE}}}


def both_legs(fusion):
    return {"query": LEXICAL, "knn": knn(k=15, filter=MINE), "fusion": fusion}


def hybrid_of(vector_leg, **more):
    return {"query": {"hybrid": {"queries": [LEXICAL, vector_leg], "pagination_depth": 40}}, **more}


SEARCHES = {
    "auto": both_legs({"profile": "auto", "depth": 15}),
    "rrf": both_legs({"method": "rrf", "depth": 15}),
    "one trip": both_legs({"method": "rrf", "depth": 8}),
    "completed": both_legs({"method": "combsum", "complete": True, "depth": 15}),
    "cascade": both_legs({"method": "cascade", "retriever": 1, "depth": 15}),
    "reranked": both_legs({"method": "rrf", "depth": 15, "rerank": {"with": "length"}}),
    "dedup_by": both_legs({"method": "rrf", "depth": 15, "dedup_by": "product"}),
    "text": {"query": LEXICAL, "fusion": {"depth": 15}},
    "nested vectors": hybrid_of({"nested": {"path": "chunks", "query": IN_CHUNKS}}, fusion="auto"),
    "filter around knn": hybrid_of({"bool": {"must": [knn_query(k=15)], "filter": MINE}}, fusion="rrf"),
    "compat sum": both_legs("compat"),
    "compat rrf": {"retriever": RRF, "size": 10},
    "compat rescorer": {"retriever": {"rescorer": {"retriever": RRF, "rescore": RESCORE}}, "size": 10},
    "compat hybrid": hybrid_of(
        knn_query(k=15, filter=MINE), search_pipeline=pipeline(), fusion={"compat_version": "3.5"}
    ),
}
FEATURES = {
    "plain": {},
    "no total": {"track_total_hits": False},
    "buckets": {"aggs": COLOURS},
    "only buckets": {"aggs": COLOURS, "size": 0},
    "top_hits": {"aggs": {"best": {"top_hits": {"size": 50}}}},
    "inner hits": {"collapse": {"field": "product", "inner_hits": {"name": "all", "size": 20}}},
    "highlight": {"highlight": {"fields": {"text": {}}}, "fields": ["colour"]},
    "post_filter": {"post_filter": {"range": {"price": {"gte": 20}}}, "aggs": COLOURS},
    "explain": {"explain": True},
    "later page": {"from": 3},
    "min_score": {"min_score": 0.001, "aggs": COLOURS},
}
CHANGES = ["move", "edit", "delete", "swap the alias", "remake"]


class Shop:
    """An alias over an index that two tenants share. Each document of the other tenant says that it is secret."""

    def __init__(self, engine, shards):
        self.engine, self.shards = engine, shards
        self.alias = f"test-shop-{uuid.uuid4().hex[:8]}"
        self.index, self.other = f"{self.alias}-1", f"{self.alias}-2"
        docs = [doc | {"sku": doc["_id"], "chunks": [{"vec": doc["vec"]}]} for doc in random_docs(80)]
        self.docs = [self.theirs(doc) if n % 3 == 0 else doc | {"tenant": "mine"} for n, doc in enumerate(docs)]
        self.mine = [doc for doc in self.docs if doc["tenant"] == "mine"]
        # Under the same ids and sequence numbers, nearly all documents of this one are secret.
        self.swapped = [self.theirs(doc) if n % 7 else doc for n, doc in enumerate(self.docs)]
        self.create(self.index, self.docs, aliased=True)
        self.create(self.other, self.swapped, sku="text")

    @staticmethod
    def theirs(doc):
        return doc | {"tenant": "theirs", "colour": SECRET, "text": f"{doc['text']} {SECRET}"}

    def call(self, *request):
        return http(self.engine.url, *request)

    def create(self, name, docs, sku="keyword", aliased=False):
        chunks = {"type": "nested", "properties": {"vec": vector_field(self.engine, 2)}}
        fields = {"tenant": {"type": "keyword"}, "sku": {"type": sku}, "chunks": chunks}
        create_index(self.engine, name, docs, shards=self.shards, properties=fields)
        if aliased:
            self.call("PUT", f"/{name}/_alias/{self.alias}")

    def write(self, docs):
        lines = []
        for doc in map(dict, docs):
            lines += [{"index": {"_id": doc.pop("_id")}}, doc]
        assert not self.call("POST", f"/{self.index}/_bulk", lines, {"refresh": "true"})["errors"]

    def point_at(self, index):
        actions = [{"remove": {"index": f"{self.alias}-*", "alias": self.alias}}]
        self.call("POST", "/_aliases", {"actions": [*actions, {"add": {"index": index, "alias": self.alias}}]})

    def remake(self, docs):
        self.call("DELETE", f"/{self.index}")
        self.create(self.index, docs, aliased=True)

    def change(self, how, rng):
        some = rng.sample(self.mine, 12)
        if how == "swap the alias":
            self.point_at(self.other)
        elif how == "remake":
            self.remake(self.swapped)
        elif how == "delete":
            lines = [{"delete": {"_id": doc["_id"]}} for doc in some]
            self.call("POST", f"/{self.index}/_bulk", lines, {"refresh": "true"})
        elif how == "edit":
            self.write([doc | {"text": "dog", "price": 1} for doc in some])
        else:
            self.write(map(self.theirs, some))

    def restore(self, how):
        if how == "swap the alias":
            self.point_at(self.index)
        elif how == "remake":
            self.remake(self.docs)
        else:
            self.write(self.mine)


@pytest.fixture(params=[1, 3], ids=["1 shard", "3 shards"])
def shop(request, engine):
    shop = Shop(engine, request.param)
    yield shop
    shop.call("DELETE", f"/{shop.index},{shop.other}")


def during(tap, entry, alias, bodies, trip, change, caller):
    """Runs searches side by side, and makes one change while each of them waits to send this trip."""
    together, sent = threading.Barrier(len(bodies), action=change, timeout=60), Counter()
    lock, waited = threading.Lock(), set()

    def hold(seen):
        search = seen.headers.get("x-opaque-id")
        with lock:
            sent[search] += bool(seen.searches)
            due = sent[search] == trip and search not in waited
            waited.update([search] if due else [])
        if due:
            together.wait()

    def search(number):
        try:
            return entry.search(alias, bodies[number], headers=caller | {"x-opaque-id": str(number)})
        finally:
            if str(number) not in waited:
                together.wait()

    tap.before = hold
    try:
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(search, range(len(bodies)))), len(waited)
    finally:
        tap.reset()


@pytest.mark.usually_on("opensearch", "elasticsearch")
def test_no_response_shows_an_excluded_document(request, connect, engine, tap, shop):
    """Each change meets each search once, or with `--thorough` once for each feature, before its later trips."""
    entry, rng = connect("proxy", tap.url, engine.is_opensearch, CONFIG), random.Random(f"{engine.name}{shop.shards}")
    rounds = range(len(FEATURES)) if request.config.getoption("thorough") else [rng.randrange(len(FEATURES))]
    for number, (shift, how, trip) in enumerate(itertools.product(rounds, CHANGES, (2, 3))):
        features = itertools.islice(itertools.cycle(FEATURES), shift + number, None)
        cases = list(zip(SEARCHES, features, strict=False))
        bodies = [SEARCHES[search] | FEATURES[feature] for search, feature in cases]
        # A new caller, since the change before this one may have turned the shortcuts off.
        caller = {"authorization": f"Basic {shop.alias}-{number}"}
        for search in ("text", "rrf", "compat hybrid"):
            entry.search(shop.alias, SEARCHES[search], headers=caller)
        responses, met = during(tap, entry, shop.alias, bodies, trip, partial(shop.change, how, rng), caller)
        assert met >= (len(SEARCHES) // 2 if trip == 2 else 1)
        for case, response in zip(cases, responses, strict=True):
            assert SECRET not in json.dumps(response), (*case, how, trip)
            assert response["_shards"]["failed"] == 0, (*case, how, trip)
            assert len(set(ids(response))) == len(ids(response))
        shop.restore(how)


@pytest.mark.parametrize(("engine", "shop"), [("opensearch", 3)], indirect=True)
def test_documents_that_move_before_every_trip_stay_out(connect, engine, tap, shop):
    entry, rng = connect("sync", tap.url, engine.is_opensearch, CONFIG), random.Random(1)
    tap.before = lambda seen: shop.change("move", rng) if seen.searches else None
    for search, feature in [("auto", "inner hits"), ("compat sum", "highlight"), ("compat rrf", "top_hits")]:
        assert SECRET not in json.dumps(entry.search(shop.alias, SEARCHES[search] | FEATURES[feature])), search
        shop.restore("move")
