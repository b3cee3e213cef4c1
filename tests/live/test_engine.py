import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import urllib3

from esfusion.errors import EsfusionError
from esfusion.local.engine import ENGINES, run_engine
from esfusion.local.install import install
from tests.engines import unavailable


def call(method, url, body=None):
    response = urllib3.request(method, url, json=body, timeout=60)
    assert response.status < 300, response.data
    return response.json()


@contextmanager
def two_vectors(url, is_opensearch):
    index = f"{url}/test-engine-{uuid.uuid4().hex}"
    if is_opensearch:
        vector = {"type": "knn_vector", "dimension": 2, "method": {"name": "hnsw", "engine": "lucene"}}
    else:
        vector = {"type": "dense_vector", "dims": 2}
    settings = {"index.knn": True} if is_opensearch else {}
    call("PUT", index, {"settings": settings, "mappings": {"properties": {"v": vector}}})
    try:
        call("PUT", f"{index}/_doc/east", {"v": [1, 0], "text": "sunrise"})
        call("PUT", f"{index}/_doc/north?refresh=true", {"v": [0, 1], "text": "ice"})
        yield index
    finally:
        call("DELETE", index)


def ids(index, body):
    return [hit["_id"] for hit in call("POST", f"{index}/_search", body)["hits"]["hits"]]


def test_every_engine_finds_nearest_neighbours(engine):
    if engine.is_opensearch:
        body = {"query": {"knn": {"v": {"vector": [0.1, 1], "k": 2}}}}
    else:
        body = {"knn": {"field": "v", "query_vector": [0.1, 1], "k": 2}}
    with two_vectors(engine.url, engine.is_opensearch) as index:
        assert ids(index, body) == ["north", "east"]


def test_the_default_engine_has_native_hybrid_search(engines):
    legs = [{"match": {"text": "sunrise"}}, {"knn": {"v": {"vector": [0, 1], "k": 1}}}]
    pipeline = {"phase_results_processors": [{"normalization-processor": {}}]}
    with two_vectors(engines("opensearch"), True) as index:
        found = ids(index, {"query": {"hybrid": {"queries": legs}}, "search_pipeline": pipeline})
    assert sorted(found) == ["east", "north"]


@pytest.mark.thorough
def test_a_local_engine_is_alone_on_loopback_and_keeps_data_when_asked():
    try:
        install(ENGINES["opensearch"])
    except EsfusionError as error:
        unavailable(str(error))
    # Not tmp_path, which is closed to the user that root runs an engine as.
    with tempfile.TemporaryDirectory() as data:
        Path(data).chmod(0o755)
        with run_engine("opensearch", data=data) as url:
            [node] = call("GET", f"{url}/_nodes/http,transport")["nodes"].values()
            bound = node["http"]["bound_address"] + node["transport"]["bound_address"]
            assert {address.rpartition(":")[0] for address in bound} == {"127.0.0.1"}
            call("PUT", f"{url}/notes/_doc/1", {"text": "kept"})
        with pytest.raises(urllib3.exceptions.HTTPError):
            urllib3.request("GET", url, retries=False)
        with run_engine("opensearch", data=data) as url:
            assert call("GET", f"{url}/notes/_source/1") == {"text": "kept"}
