import copy
import re

import pytest

from esfusion.config.pipeline import read_pipeline
from esfusion.engines.elasticsearch import Elasticsearch
from esfusion.engines.native import NotNative
from esfusion.engines.opensearch import OpenSearch
from esfusion.request.parse import read_search, syntax_of

MATCH = {"match": {"text": "fox"}}
KNN = {"field": "v", "query_vector": [1], "k": 10, "num_candidates": 20}
LEGS = [{"standard": {"query": MATCH}}, {"knn": KNN}]
HYBRID = {"query": {"hybrid": {"queries": [MATCH, {"knn": {"v": {"vector": [1], "k": 10}}}]}}}
OLD, NEW, ELASTIC = OpenSearch((2, 19)), OpenSearch((3, 5)), Elasticsearch((8, 19))


def parsed(body):
    return read_search(syntax_of(body, {}), body, {})


def native(body, engine, has_pipeline=False):
    before = copy.deepcopy(body)
    written = engine.native_body(parsed(body), has_pipeline)
    assert body == before
    return written


def weighted(kind, **more):
    entries = [{"retriever": leg, "weight": weight, **more} for leg, weight in zip(LEGS, (1, 3), strict=True)]
    return {"retriever": {kind: {"retrievers": entries}}}


def piped(**processor):
    return HYBRID | {"search_pipeline": {"phase_results_processors": [{"normalization-processor": processor}]}}


def test_a_search_without_a_fusion_gets_the_users_pipeline_or_the_engines_default():
    assert native(HYBRID, OLD, has_pipeline=True) == HYBRID
    assert native(HYBRID | {"search_pipeline": "mine"}, OLD, has_pipeline=True)["search_pipeline"] == "mine"
    fusion = read_pipeline(native({"query": MATCH, "knn": KNN}, OLD)["search_pipeline"]).fusion
    assert (fusion.normalization, fusion.combination) == ("min_max", "arithmetic_mean")
    assert parsed(native(HYBRID, ELASTIC)).root.kind == "rrf"
    assert native({"query": MATCH, "knn": KNN}, ELASTIC) == {"query": MATCH, "knn": [KNN]}


@pytest.mark.parametrize("engine", [OLD, NEW])
def test_the_constant_window_and_filter_reach_opensearch(engine):
    rrf = {"retrievers": LEGS, "rank_constant": 7, "rank_window_size": 40, "filter": {"term": {"a": 1}}}
    body = native({"retriever": {"rrf": rrf}}, engine)
    assert read_pipeline(body["search_pipeline"], engine.version).fusion.rank_constant == 7
    assert body["query"]["hybrid"]["pagination_depth"] == 40
    assert all("'term'" in str(leg) for leg in body["query"]["hybrid"]["queries"])


def test_weights_carry_over_in_both_directions():
    for body in (weighted("rrf"), weighted("linear", normalizer="minmax")):
        assert read_pipeline(native(body, NEW)["search_pipeline"]).fusion.weights == (0.25, 0.75)
    root = parsed(native(piped(combination={"parameters": {"weights": [0.3, 0.7]}}), ELASTIC)).root
    assert (root.kind, root.weights, root.normalizers) == ("linear", (0.3, 0.7), ("minmax", "minmax"))


@pytest.mark.parametrize(
    ("body", "engine", "name"),
    [
        (weighted("rrf"), OLD, "rrf.weight"),
        (weighted("rrf"), ELASTIC, "rrf.weight"),
        (weighted("linear"), NEW, "linear.normalizer"),
        ({"query": MATCH, "knn": KNN | {"similarity": 0.5}}, NEW, "knn.similarity"),
        ({"retriever": {"rrf": {"retrievers": [*LEGS, weighted("rrf")["retriever"]]}}}, NEW, "retrievers"),
        (piped(combination={"technique": "harmonic_mean"}), ELASTIC, "harmonic_mean"),
        (HYBRID | {"search_pipeline": "mine"}, ELASTIC, "search_pipeline"),
    ],
)
def test_what_the_cluster_cannot_express_is_refused_by_name(body, engine, name):
    with pytest.raises(NotNative, match=re.escape(f"[{name}]")):
        native(body, engine)
