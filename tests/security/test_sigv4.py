"""Signed requests, through a relay that checks each as AWS would, to a real OpenSearch."""

import gzip
import json
import os
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import opensearchpy
import pytest
from botocore.credentials import Credentials

import esfusion
from benchmarks.proxy import serve_command
from esfusion.cli import main
from tests.engines import LiveEngine
from tests.entries import http
from tests.indices import FIVE, hybrid, ids, pipeline, rrf, scores, summed
from tests.security.aws import KEY_ID, REGION, SECRET, TOKEN, signature, signed_only
from tests.security.secured import PASSWORD, basic, serving, write_config

SEARCHES = [rrf(), hybrid(search_pipeline=pipeline()), summed(fusion="auto")]
APP = basic("app")
SIGNING = {"sigv4": {"region": REGION}, "users": {"app": PASSWORD.format("app")}}


@pytest.fixture(scope="module", autouse=True)
def _made_up_credentials():
    """botocore finds these or none, and never asks a metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
        keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": TOKEN}
        for name, value in (files | keys | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def opensearch(engines):
    return LiveEngine("opensearch", engines("opensearch"), True)


@pytest.fixture(scope="module")
def index(opensearch, make_index):
    return make_index(opensearch, FIVE, shards=2)


@pytest.fixture(scope="module")
def expected(opensearch, index):
    with esfusion.OpenSearch(opensearch.url) as unsigned:
        return [ranking(unsigned.search(index=index, body=body)) for body in SEARCHES]


@pytest.fixture(scope="module")
def aws(opensearch):
    with signed_only(opensearch.url) as tap:
        yield tap


@pytest.fixture(scope="module")
def signing(aws, folder, _made_up_credentials):
    # The signature covers the host's name, so both must spell it alike.
    with serving(folder, SIGNING | {"upstream": aws.url.replace("127.0.0.1", "LocalHost")}) as served:
        yield served


def ranking(response):
    assert len(ids(response)) == 5
    return ids(response), scores(response)


def send(url, method, target, body=None, headers=None):
    """The target goes out as it is written, and an iterator in chunks."""
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request(method, target, body, {"content-type": "application/json", **(headers or {})})
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize(
    ("target", "published"),
    [
        ("/", "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"),
        ("/?Param2=value2&Param1=value1", "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500"),
    ],
)
def test_the_checker_agrees_with_the_test_suite_of_aws(target, published):
    headers = {"host": "example.amazonaws.com", "x-amz-date": "20150830T123600Z"}
    assert signature("GET", target, headers, sorted(headers), b"", "us-east-1", "service") == published


def test_the_relay_refuses_what_is_unsigned_wrongly_signed_or_changed(aws, index):
    path, body = f"/{index}/_search?q=fox", b"{}"

    def signed(secret=SECRET, region=REGION):
        return opensearchpy.Urllib3AWSV4SignerAuth(Credentials(KEY_ID, secret), region)("POST", aws.url + path, body)

    assert send(aws.url, "POST", path.replace("fox", "dog"), body, signed())[0] == 403
    assert send(aws.url, "POST", path, b"{ }", signed())[0] == 403
    for headers in ({}, signed(secret="another"), signed(region="us-east-1")):
        assert send(aws.url, "POST", path, body, headers)[0] == 403
    assert send(aws.url, "POST", path, body, signed())[0] == 200


CLIENTS = {
    "urllib3": ("OpenSearch", opensearchpy.Urllib3HttpConnection, opensearchpy.Urllib3AWSV4SignerAuth),
    "requests": ("OpenSearch", opensearchpy.RequestsHttpConnection, opensearchpy.RequestsAWSV4SignerAuth),
    "async": ("AsyncOpenSearch", opensearchpy.AsyncHttpConnection, opensearchpy.AWSV4SignerAsyncAuth),
}


@pytest.mark.parametrize("variant", ["plain", "wrapped, with gzip and a session token", "wrong secret"])
@pytest.mark.parametrize("kind", CLIENTS)
def test_the_clients_fuse_with_the_official_signers(aws, index, expected, run, kind, variant):
    name, connection, signer = CLIENTS[kind]
    wrapped = "wrapped" in variant
    credentials = Credentials(KEY_ID, "another" if "wrong" in variant else SECRET, TOKEN if wrapped else None)
    options = {"connection_class": connection, "http_auth": signer(credentials, REGION), "http_compress": wrapped}
    client = getattr(opensearchpy if wrapped else esfusion, name)(aws.url, **options)
    client = esfusion.wrap(client) if wrapped else client
    try:
        if "wrong" in variant:
            with pytest.raises(opensearchpy.AuthorizationException):
                run(client.search(index=index, body=rrf()))
            return
        for target in (index, f"{index}*,none-*"):
            assert [ranking(run(client.search(index=target, body=body))) for body in SEARCHES] == expected
        lines = [line for body in SEARCHES for line in ({"index": index}, body)]
        assert list(map(ranking, run(client.msearch(body=lines))["responses"])) == expected
    finally:
        run(client.close())


def test_the_proxy_signs_fused_searches_with_its_session_token(signing, aws, index, expected):
    aws.seen.clear()
    for path in (f"/{index}/_search", f"/{index}*,none-*/_search?preference=a+b%2Fc*"):
        assert [ranking(signing.call("POST", path, body, APP).body) for body in SEARCHES] == expected
    lines = [line for body in (*SEARCHES, {"size": 5}) for line in ({"index": index}, body)]
    assert list(map(ranking, signing.call("POST", "/_msearch", lines, APP).body["responses"]))[:3] == expected
    assert {seen.headers["x-amz-security-token"] for seen in aws.seen} == {TOKEN}


@pytest.mark.parametrize(
    "target",
    [
        "/{}/_count?q=text:fox+AND+colour:red",
        "/{}/_count?q=text%3Afox%20%2Bcolour%3ared&pretty",
        "/{}/_count?q=text:%22fox%20fox%22~1+OR+text:f%C3%BC*&&analyze_wildcard=true&routing=",
        "/{}/_count?q=price:%5B10+TO+30%5D&df=a=b&preference=~x/y,z",
        "/{}/_count?q=fox&q=vixen",
        "/{}*,-none*/_count/",
        "/{}%2Cnone-%2A/_count",
        "/{}/_doc/a%2Fb%20c+d%25%C3%BC%3F%23",
        "/{}/_doc/a:b@c=d;e~f'(g)",
    ],
)
def test_odd_paths_and_queries_are_signed_and_keep_their_meaning(signing, opensearch, index, target):
    own = send(opensearch.url, "GET", target.format(index))
    assert own[0] in (200, 404)
    assert send(signing.url, "GET", target.format(index), headers=APP) == own


def test_a_gzipped_search_is_signed(signing, index, expected):
    zipped = APP | {"content-encoding": "gzip"}
    fused, plain = (
        json.loads(send(signing.url, "POST", f"/{index}/_search", gzip.compress(json.dumps(body).encode()), zipped)[1])
        for body in (rrf(), {"size": 2})
    )
    assert ranking(fused) == expected[0]
    assert len(ids(plain)) == 2


@pytest.mark.parametrize("how", ["with a length", "in chunks", "gzipped in chunks"])
def test_a_streamed_bulk_is_signed_and_arrives_whole(signing, opensearch, make_index, how):
    index, count = make_index(opensearch, []), 200
    data = (b'{"index":{}}\n{"text":"%s"}\n' % (b"fox " * 1000)) * count
    headers = APP | {"content-type": "application/x-ndjson"} | ({"content-encoding": "gzip"} if "gzip" in how else {})
    data = gzip.compress(data, 0) if "gzip" in how else data
    body = (data[at : at + 9999] for at in range(0, len(data), 9999)) if "chunks" in how else data
    assert send(signing.url, "POST", f"/{index}/_bulk?refresh", body, headers)[0] == 200
    assert http(opensearch.url, "GET", f"/{index}/_count")["count"] == count
    assert send(signing.url, "HEAD", f"/{index}", headers=APP)[0] == 200


def test_a_caller_without_the_proxys_password_reaches_nothing(signing, aws, index):
    aws.seen.clear()
    for headers in ({}, basic("app", "a-wrong-guess"), basic("another", PASSWORD.format("app"))):
        for request in [
            ("POST", f"/{index}/_search", rrf()),
            ("GET", "/", None),
            ("GET", "/_esfusion/metrics", None),
            ("GET", "/_esfusion/ui/setup", None),
        ]:
            answer = signing.call(*request, headers)
            assert (answer.status, answer.headers["www-authenticate"][:5]) == (401, "Basic")
    assert aws.seen == []
    assert signing.call("GET", "/_esfusion/metrics", headers=APP).status == 200
    assert signing.call("GET", "/_esfusion/ready").status == 200


def test_the_proxys_password_and_a_callers_aws_headers_are_not_passed_on(signing, aws, index):
    headers = APP | {"X-Amz-Security-Token": "from-the-caller", "X-Amz-Date": "20150830T123600Z"}
    for body in (rrf(), {"size": 1}):
        assert signing.call("POST", f"/{index}/_search", body, headers).status == 200
    login = APP["authorization"].split()[1]
    assert [head for head in aws.heads if login in head or "from-the-caller" in head] == []
    assert [secret for secret in (login, SECRET, TOKEN) if secret in signing.log()] == []


def test_sigv4_without_a_way_to_know_callers_or_without_credentials_stops_the_start(aws, tmp_path, monkeypatch):
    def refusal(config):
        path = write_config(tmp_path, config | {"upstream": aws.url})
        ended = subprocess.run(serve_command("--config", path), capture_output=True, text=True, timeout=60)
        assert ended.returncode == 2
        return ended.stderr

    assert "needs `users` or `tls.client_ca`" in refusal({"sigv4": SIGNING["sigv4"], "tls": {"cert": "cert.pem"}})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "found no AWS credentials" in refusal(SIGNING)


def test_the_doctor_signs_as_the_proxy_does(aws, index, tmp_path, capsys, monkeypatch):
    command = ["doctor", "--config", str(write_config(tmp_path, SIGNING)), "--upstream", aws.url, "--index", index]
    assert main(command) == 0
    assert f"ok    profile auto on {index}: a fused search returns 5 hits" in capsys.readouterr().out
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    assert main(command) == 1
    assert "fail  cluster: the proxy itself may not search" in capsys.readouterr().out


def test_the_commands_sign_with_a_config_that_has_no_users(aws, index, tmp_path, capsys, monkeypatch):
    embedders = {"ones": {"function": "tests.security.secured:ones"}}
    config = str(write_config(tmp_path, {"upstream": aws.url, "sigv4": SIGNING["sigv4"], "embedders": embedders}))
    monkeypatch.setenv("ESFUSION_API_KEY", "unused")
    assert main(["search", "fox", "--config", config, "--index", f"{index}*,{index}", "--embedder", "ones"]) == 0
    assert "vixen" in capsys.readouterr().out
    assert main(["doctor", "--config", config]) == 1
    assert "fail  sigv4: gives the proxy's own rights to every caller" in capsys.readouterr().out
