"""The drop-in classes are the official clients in every other way."""

import asyncio
import copy
import datetime
import socket
import subprocess
import sys

import elasticsearch
import elasticsearch.helpers
import numpy as np
import opensearchpy
import opensearchpy.helpers
import pytest

import esfusion
from tests.indices import FIVE, hybrid, ids, knn, match, rrf, summed

FUSED = ["3", "2", "4", "1", "5"]
WITH_ELASTICSEARCH = pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
WITH_OPENSEARCH = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)


@pytest.fixture
def library(engine):
    return opensearchpy if engine.is_opensearch else elasticsearch


@pytest.fixture
def name(engine):
    return "OpenSearch" if engine.is_opensearch else "Elasticsearch"


@pytest.fixture
def client(name, tap):
    with getattr(esfusion, name)(tap.url, fusion="rrf") as client:
        yield client


def test_they_are_subclasses(library, name):
    assert issubclass(getattr(esfusion, name), getattr(library, name))
    assert issubclass(getattr(esfusion, f"Async{name}"), getattr(library, f"Async{name}"))


def test_wrap_leaves_the_original_as_it_was(library, name, tap, five):
    class Mine(getattr(library, name)):
        def greeting(self):
            return self.word

    original = Mine(tap.url)
    original.word = "hello"
    wrapped = esfusion.wrap(original, fusion="rrf")
    assert isinstance(wrapped, Mine)
    assert wrapped.greeting() == "hello"
    assert ids(wrapped.search(index=five, body=summed())) == FUSED
    assert (
        ids(esfusion.wrap(wrapped, fusion={"method": "rrf", "weights": [1, 0]}).search(index=five, body=summed()))[0]
        == "4"
    )
    assert ids(wrapped.search(index=five, body=summed())) == FUSED
    assert type(original) is Mine
    with pytest.raises(Exception, match="retriever"):
        original.search(index=five, body=rrf())


def test_wrap_an_async_client(library, name, engine, five):
    async def search():
        async with esfusion.wrap(getattr(library, f"Async{name}")(engine.url), fusion="rrf") as client:
            return await asyncio.gather(*(client.search(index=five, body=summed()) for _ in range(5)))

    assert [ids(response) for response in asyncio.run(search())] == [FUSED] * 5


def test_wrap_refuses_anything_else():
    with pytest.raises(TypeError, match="not str"):
        esfusion.wrap("http://127.0.0.1:9200")


def test_a_wrong_profile_fails_at_once(name):
    with pytest.raises(ValueError, match="did you mean auto"):
        getattr(esfusion, name)("http://127.0.0.1:9200", fusion="atuo")


def test_the_helpers_work(client, library, engine, make_index):
    index = make_index(engine, [])
    library.helpers.bulk(client, [doc | {"_index": index} for doc in FIVE], refresh=True)
    assert sorted(hit["_id"] for hit in library.helpers.scan(client, index=index, size=2)) == sorted(FUSED)
    assert ids(client.search(index=index, body=summed())) == FUSED


def test_numpy_vectors_and_dates(client, five):
    body = {"query": match(), "knn": knn() | {"query_vector": np.zeros(2, "float32"), "k": np.int64(4)}}
    body["post_filter"] = {"bool": {"must_not": {"term": {"colour": datetime.date(2020, 1, 1)}}}}
    assert ids(client.search(index=five, body=body)) == FUSED


def test_errors_are_the_official_exceptions(client, library, five):
    bad_request = getattr(library, "BadRequestError", None) or library.RequestError
    with pytest.raises(library.NotFoundError, match="no such index"):
        client.search(index="no-such-index", body=summed())
    with pytest.raises(bad_request, match="dimension"):
        client.search(index=five, body=summed(vector=(1, 2, 3)))
    with pytest.raises(bad_request, match="did you mean depth"):
        client.search(index=five, body=summed(fusion={"dept": 1}))


def test_a_cluster_that_is_down_raises_the_official_error(library, name):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = getattr(esfusion, name)(f"http://127.0.0.1:{closed.getsockname()[1]}", max_retries=0)
        with pytest.raises(library.ConnectionError):
            client.search(index="any", body=rrf())


def test_per_call_credentials_are_on_every_sub_request(client, engine, tap, five):
    if engine.is_opensearch:
        client.search(index=five, body=hybrid(), http_auth=("ann", "secret"), opaque_id="trace")
    else:
        client.options(basic_auth=("ann", "secret"), opaque_id="trace").search(index=five, body=hybrid())
    assert len(tap.seen) >= 3
    assert {(seen.headers["authorization"], seen.headers["x-opaque-id"]) for seen in tap.seen} == {
        ("Basic YW5uOnNlY3JldA==", "trace")
    }


def test_a_profile_in_the_constructors_headers(name, tap, five):
    client = getattr(esfusion, name)(tap.url, headers={"X-Esfusion-Profile": "rrf"}, http_compress=True)
    assert ids(client.search(index=five, body=summed())) == FUSED
    client.count(index=five)
    assert not any("x-esfusion-profile" in seen.headers for seen in tap.seen)


def test_msearch_by_the_clients_own_method(client, five):
    lines = [{}, summed(), {}, {"query": match("vixen")}]
    assert [ids(each) for each in client.msearch(index=five, body=lines)["responses"]] == [FUSED, ["5"]]


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['opensearchpy'] = None; from esfusion import OpenSearch"
    assert "[opensearch] extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@WITH_ELASTICSEARCH
def test_options_keep_the_fusion(client, five):
    clone = client.options(request_timeout=30).options(max_retries=1)
    response = clone.search(index=five, query=match(), knn=knn(), source_includes=["colour"], size=2, from_=1)
    assert isinstance(clone, esfusion.Elasticsearch)
    assert (response.meta.status, ids(response.body)) == (200, FUSED[1:3])
    assert response["hits"]["hits"][0]["_source"] == {"colour": "blue"}
    assert ids(client.options(fusion={"method": "rrf", "weights": [1, 0]}).search(index=five, body=summed()))[0] == "4"


@WITH_ELASTICSEARCH
def test_ignore_status(client, five):
    tolerant = client.options(ignore_status=[400, 404])
    assert tolerant.search(index="no-such-index", body=summed()).meta.status == 404
    assert tolerant.search(index=five, body=summed(fusion="nope"))["status"] == 400


@WITH_ELASTICSEARCH
def test_the_elasticsearch_dsl(client, five):
    dsl = pytest.importorskip("elasticsearch.dsl", reason="the client has it from 8.18")
    search = dsl.Search(using=client, index=five).query("match", text="fox")
    assert [hit.meta.id for hit in search.knn("vec", 4, 10, query_vector=[0, 0])] == FUSED


@WITH_OPENSEARCH
def test_the_opensearch_dsl_and_raw_calls(client, five):
    assert [hit.meta.id for hit in opensearchpy.Search(using=client, index=five).update_from_dict(rrf())] == FUSED
    assert ids(client.transport.perform_request("GET", f"/{five}/_search?size=2", body=hybrid())) == FUSED[:2]
    wrapped = esfusion.wrap(opensearchpy.OpenSearch(client.transport.hosts), fusion="rrf")
    assert ids(wrapped.http.post(f"/{five}/_search", body=hybrid())) == FUSED
    assert ids(copy.copy(client).search(index=five, body=hybrid(), size=2, from_=1, _source=False)) == FUSED[1:3]


@WITH_OPENSEARCH
def test_the_users_transport_class_and_per_call_options_hold(engine, five):
    timeouts = []

    class Mine(opensearchpy.Transport):
        def perform_request(self, *arguments, **options):
            timeouts.append(options["params"]["request_timeout"])
            return super().perform_request(*arguments, **options)

    client = esfusion.OpenSearch(engine.url, transport_class=Mine)
    assert isinstance(client.transport, Mine)
    assert client.search(index="no-such-index", body=rrf(), ignore=404, request_timeout=7)["status"] == 404
    assert ids(client.search(index=five, body=rrf(fusion="rrf"), request_timeout=7)) == FUSED
    assert all(0 < timeout <= 7 for timeout in timeouts)
    assert timeouts[-1] < timeouts[-2]  # the two trips share the time
    forwarded = client.search(index="no-such-index", body=hybrid(fusion="native"), ignore=404, request_timeout=7)
    assert (forwarded["status"], timeouts[-1]) == (404, 7)


def test_a_value_that_the_client_would_not_send_is_not_turned_into_another(client, library, five):
    with pytest.raises(
        (library.SerializationError, library.ApiError if library is elasticsearch else library.RequestError)
    ):
        client.search(index=five, body=rrf(post_filter={"range": {"price": {"lte": float("nan")}}}))
