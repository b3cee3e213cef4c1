"""On a real collection, the built-in profiles are the textbook formulas and rank as published."""

import json
import math
import uuid
from collections import defaultdict

import numpy as np
import pytest

from benchmarks import quality
from esfusion.clients.cluster import Cluster
from esfusion.corpus.load import load
from tests.entries import http
from tests.indices import ids, scores

DEPTH = 100
# An approximate search may answer differently each time. A beam wider than the collection makes it exact.
EXACT = 6000
THOROUGH = pytest.mark.thorough
# nDCG@10 of an independent NumPy prototype, with OpenSearch's `english` BM25 and exact cosine.
REFERENCE = {"rrf": 0.7182, "combsum": 0.7311, "combmnz": 0.7342}


@pytest.fixture(scope="module")
def judged(data):
    folder = data / "datasets" / "scifact"
    relevant = defaultdict(set)
    for line in (folder / "qrels" / "test.tsv").read_text().splitlines()[1:]:
        query, doc, _ = line.split("\t")
        relevant[query].add(doc)
    queries = map(json.loads, (folder / "queries.jsonl").read_text().splitlines())
    pairs = zip(queries, np.load(folder / "queries.f16.npy").tolist(), strict=True)
    return [(query["text"], vector, relevant[query["_id"]]) for query, vector in pairs if query["_id"] in relevant]


@pytest.fixture(scope="module")
def scifact(engine, data):
    index = f"test-scifact-{uuid.uuid4().hex[:8]}"
    assert load(Cluster(engine.url), index, data / "datasets" / "scifact").documents == 5183
    # A merge that is still running would reorder tied documents at the next refresh, between two tests.
    http(engine.url, "PUT", f"/{index}/_settings", {"refresh_interval": -1})
    yield index
    http(engine.url, "DELETE", f"/{index}")


def hybrid(text, vector, profile, beam=DEPTH):
    knn = {"field": "embedding", "query_vector": vector, "k": DEPTH, "num_candidates": beam}
    return {"query": {"match": {"text": text}}, "knn": knn, "fusion": profile, "_source": False}


def legs_run_apart(engine, index, text, vector):
    body = hybrid(text, vector, None, EXACT)
    nearest = {
        "query": {"knn": {"embedding": {"vector": vector, "k": DEPTH, "method_parameters": {"ef_search": EXACT}}}}
    }
    legs = [{"query": body["query"]}, nearest if engine.is_opensearch else {"knn": body["knn"]}]
    responses = [http(engine.url, "POST", f"/{index}/_search", leg | {"size": DEPTH, "_source": False}) for leg in legs]
    return [dict(zip(ids(response), scores(response), strict=True)) for response in responses]


def textbook(method, legs):
    terms = defaultdict(list)
    for leg in legs:
        for rank, (doc, score) in enumerate(leg.items(), start=1):
            low, high = min(leg.values()), max(leg.values())
            terms[doc].append(1 / (60 + rank) if method == "rrf" else (score - low) / (high - low))
    return {doc: sum(values) * (len(values) if method == "combmnz" else 1) for doc, values in terms.items()}


@pytest.fixture(scope="module")
def expected(engine, scifact, judged, request):
    step = 1 if request.config.getoption("--thorough") else 10
    return [(text, vector, legs_run_apart(engine, scifact, text, vector)) for text, vector, _ in judged[::step]]


@pytest.mark.parametrize("method", REFERENCE)
@pytest.mark.usually_on("opensearch")
@pytest.mark.meaning
def test_a_profile_is_the_textbook_formula_on_the_legs_run_apart(entry, scifact, expected, method):
    for text, vector, legs in expected:
        formula = textbook(method, legs)
        response = entry.search(scifact, hybrid(text, vector, method, EXACT) | {"size": 50})
        assert scores(response) == pytest.approx([formula[doc] for doc in ids(response)], rel=1e-12)
        assert scores(response) == pytest.approx(sorted(formula.values(), reverse=True)[:50], rel=1e-12)


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize(
    "method", [each if each == "rrf" else pytest.param(each, marks=THOROUGH) for each in REFERENCE]
)
@pytest.mark.parametrize("engine", ["opensearch", "opensearch-3"], indirect=True)
def test_quality_is_that_of_the_reference(connect, engine, scifact, judged, method):
    entry = connect("proxy", engine.url, True)
    gains = [ndcg(entry.search(scifact, hybrid(text, vector, method)), relevant) for text, vector, relevant in judged]
    print(f"{engine.name} {method} nDCG@10 {np.mean(gains):.4f}")
    assert np.mean(gains) == pytest.approx(REFERENCE[method], abs=0.005)


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_loaded_index_gives_the_reference_bm25_quality(engine, scifact, judged):
    def search(text):
        return http(engine.url, "POST", f"/{scifact}/_search", {"query": {"match": {"text": text}}, "_source": False})

    assert np.mean([ndcg(search(text), relevant) for text, _, relevant in judged]) == pytest.approx(0.6826, abs=0.002)


def ndcg(response, relevant):
    ideal = sum(1 / math.log2(rank + 2) for rank in range(min(10, len(relevant))))
    return sum(1 / math.log2(rank + 2) for rank, doc in enumerate(ids(response)) if doc in relevant) / ideal


@pytest.mark.parametrize("collection", ["xquad-ru", "cosqa"])
@THOROUGH
@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_auto_keeps_up_with_a_leg_that_is_far_the_better(engine, data, collection):
    rows = {"Lexical leg": None, "Vector leg": None, "`auto`": "auto"}
    *legs, auto = quality.measure(Cluster(engine.url), data / "datasets" / collection, rows).values()
    assert max(legs) - min(legs) > 0.25
    assert auto > max(legs) - 0.015
