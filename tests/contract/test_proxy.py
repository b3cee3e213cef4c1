"""What only the proxy does: HTTP."""

import gzip
import json
import shutil
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import elasticsearch
import elasticsearch.helpers
import opensearchpy
import opensearchpy.helpers
import pytest
import urllib3

from benchmarks.proxy import running_proxy
from esfusion.cli import main
from tests.entries import Failed, http
from tests.indices import FIVE, hybrid, ids, match, rrf, summed, total
from tests.tap import tapping

FUSED = ["3", "2", "4", "1", "5"]
JSON = {"content-type": "application/json"}


@pytest.fixture
def proxy(connect, engine):
    return connect("proxy", engine.url, engine.is_opensearch).url


@pytest.mark.parametrize("library", [elasticsearch, opensearchpy], ids=lambda library: library.__name__)
@pytest.mark.parametrize("compress", [False, True])
def test_either_official_client_works_on_either_engine(proxy, engine, make_index, library, compress):
    kind = getattr(library, "OpenSearch", None) or library.Elasticsearch
    index = make_index(engine, [])
    with kind(proxy, http_compress=compress) as client:
        library.helpers.bulk(client, [doc | {"_index": index} for doc in FIVE], refresh=True)
        assert client.exists(index=index, id="1")
        assert client.count(index=index)["count"] == 5
        assert ids(client.search(index=index, body=hybrid(fusion="rrf"))) == FUSED
        assert ids(client.search(index=index, body={"query": match("vixen"), "fusion": "rrf"})) == ["5"]
        lines = [{}, summed(fusion="rrf"), {}, {"query": match("vixen")}]
        assert [ids(each) for each in client.msearch(index=index, body=lines)["responses"]] == [FUSED, ["5"]]
        with pytest.raises(library.NotFoundError):
            client.search(index="no-such-index", body=rrf())


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl(proxy, five):
    command = ["curl", "-sS", "--compressed", "-XGET", f"{proxy}/{five}/_search?pretty&fusion=rrf"]
    output = subprocess.check_output([*command, "-H", "Content-Type: application/json", "-d", json.dumps(summed())])
    assert ids(json.loads(output)) == FUSED
    assert output.count(b"\n") > 50


def test_gzip_and_vendor_types_on_a_fused_search(proxy, many):
    vendor = "application/vnd.elasticsearch+json; compatible-with=8"
    headers = {"accept": vendor, "content-type": vendor, "content-encoding": "gzip", "accept-encoding": "gzip"}
    body = gzip.compress(json.dumps(rrf()).encode())
    response = urllib3.request("POST", f"{proxy}/{many}/_search", body=body, headers=headers | {"x-opaque-id": "me"})
    assert len(ids(response.json())) == 10
    assert [
        response.headers[name] for name in ("content-type", "content-encoding", "x-elastic-product", "x-opaque-id")
    ] == [*(vendor, "gzip", "Elasticsearch", "me")]


def test_a_search_in_the_source_parameter(proxy, five):
    params = {"source": json.dumps(summed(fusion="rrf")), "source_content_type": "application/json"}
    assert ids(http(proxy, "GET", f"/{five}/_search", params=params)) == FUSED


def test_a_form_post_cannot_search(proxy, five):
    response = urllib3.request(
        "POST", f"{proxy}/{five}/_search", body=json.dumps(rrf()), headers={"content-type": "text/plain"}
    )
    assert response.status == 406


@pytest.mark.parametrize("engine", ["opensearch", "elasticsearch"], indirect=True)  # 3.x rewrites sources itself
def test_sources_keep_every_digit(proxy, engine, make_index):
    index = make_index(engine, [])
    source = b'{"text": "fox", "vec": [0, 0], "amount": 1.10, "pi": 3.14159265358979323846264338}'
    http(engine.url, "PUT", f"/{index}/_doc/1", source, {"refresh": "true"})
    for body in (rrf(), summed(fusion="rrf"), hybrid()):
        answer = urllib3.request("POST", f"{proxy}/{index}/_search", json=body).data
        assert source.replace(b" ", b"") in answer.replace(b" ", b"")


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "/{}/_doc/1?pretty"), ("HEAD", "/{}"), ("GET", "/{}/_doc/a%2Fb%20c")]
)
def test_other_responses_are_the_clusters_own(proxy, engine, five, method, path):
    direct, through = (
        urllib3.request(method, url + path.format(five), headers={"accept-encoding": "gzip"}, decode_content=False)
        for url in (engine.url, proxy)
    )
    direct.headers.discard("transfer-encoding")
    assert (through.status, through.data, through.headers) == (direct.status, direct.data, direct.headers)


def test_a_chunked_bulk(proxy, engine, make_index):
    index = make_index(engine, [])
    chunks = (b'{"index": {}}\n{"text": "%s"}\n' % (b"word " * 2000) for _ in range(200))
    response = urllib3.request("POST", f"{proxy}/{index}/_bulk?refresh", body=chunks, headers=JSON, timeout=60)
    assert response.json()["errors"] is False
    assert http(proxy, "GET", f"/{index}/_count")["count"] == 200


def test_the_callers_credentials_are_on_every_sub_request_and_on_no_one_elses(connect, engine, tap, five):
    entry = connect("proxy", tap.url, engine.is_opensearch)
    credentials = {"authorization": "ApiKey ann", "es-security-runas-user": "bob", "cookie": "session=1"}
    entry.search(five, hybrid(), headers=credentials)
    assert len(tap.seen) >= 3
    assert all(credentials.items() <= seen.headers.items() for seen in tap.seen)
    tap.reset()
    entry.search(five, hybrid())
    assert not any(credentials.keys() & seen.headers.keys() for seen in tap.seen)


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
@pytest.mark.parametrize("workers", [1, 2])
def test_it_serves_with_workers_and_stops_on_sigterm(engine, five, workers):
    with running_proxy("--upstream", engine.url, "--workers", workers) as process:
        assert [total(http(process.url, "POST", f"/{five}/_search", rrf())) for _ in range(4)] == [5] * 4
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_busy_port_is_named(proxy, capsys):
    assert main(["serve", "--port", proxy.rpartition(":")[2]]) == 2
    assert "cannot listen on 127.0.0.1:" in capsys.readouterr().err


@pytest.mark.parametrize("library", [elasticsearch, opensearchpy], ids=lambda library: library.__name__)
def test_a_client_that_sniffs_stays_with_the_proxy(proxy, five, library):
    kind = getattr(library, "OpenSearch", None) or library.Elasticsearch
    with kind(proxy, sniff_on_start=True) as client:
        assert ids(client.search(index=five, body=hybrid(fusion="rrf"))) == FUSED


@pytest.mark.parametrize(
    "path", ["/_nodes/http", "/_nodes/_all/http", "/_nodes/http%2Csettings", "/_nodes/_local/os,http"]
)
def test_each_clients_way_to_sniff_gets_the_proxys_address(proxy, engine, path):
    (node,) = http(proxy, "GET", path)["nodes"].values()
    assert f"http://{node['http']['publish_address']}" == proxy
    (node,) = http(proxy, "GET", "/_nodes")["nodes"].values()
    assert f"http://{node['http']['publish_address']}" == engine.url
    assert "total_opened" in str(http(proxy, "GET", "/_nodes/stats/http"))


@pytest.mark.parametrize(
    "fusion",
    [
        {"upstream": "http://127.0.0.1:1"},
        {"plugins": ["os"]},
        {"fitted": "fitted.json"},
        {"rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"},
        {"rerank": {"with": {"url": "http://127.0.0.1:1"}}},
        {"rerank": {"with": {"function": "os:getcwd"}}},
        {"rerank": {"with": "x", "model": "./folder"}},
        {"embedder": {"model": "./folder"}},
        {"method": "os:getcwd"},
        {"method": "combsum", "normalize": {"name": "os:getcwd"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_request_cannot_name_a_url_a_file_or_a_model(proxy, five, fusion):
    ways = [(summed(fusion=fusion), {}), (summed(), {"x-esfusion-profile": json.dumps(fusion)})]
    for body, headers in ways:
        with pytest.raises(Failed, match=r"^400 .*fusion\."):
            http(proxy, "POST", f"/{five}/_search", body, headers=headers)


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_request_cannot_choose_its_upstream(connect, engine, tap):
    with tapping(engine.url) as elsewhere:
        url, host = connect("proxy", f"{tap.url}/prefix", True).url, elsewhere.url.removeprefix("http://")
        tap.before = lambda seen: (200, {})
        statuses = []
        for target in (f"http://{host}/a", f"//{host}/a", f"/@{host}/a", "/../a", "/b/%2e%2e/%2E./a"):
            with closing(HTTPConnection(url.removeprefix("http://"))) as caller:
                caller.request("GET", target, headers={"host": host, "x-forwarded-host": host})
                statuses.append(caller.getresponse().status)
    assert (statuses, elsewhere.seen) == ([200, 200, 200, 400, 400], [])
    assert all(seen.path.startswith("/prefix/") for seen in tap.seen)
