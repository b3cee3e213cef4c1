"""TLS to the cluster, and to callers."""

import json
import shutil
import signal
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import elasticsearch
import pytest
import urllib3
import yaml

import esfusion
from esfusion.cli import main
from tests.indices import hits, rrf
from tests.proxies import until
from tests.security.secured import ONE, PASSWORD, Authority, basic, serving, write_config
from tests.tap import Tap

SEARCH = ("POST", f"/{ONE}/_search", rrf(), basic("one"))
NO_ANSWER = urllib3.exceptions.HTTPError


def reload(served, config):
    done = served.log().count("reloaded the config")
    served.path.write_text(yaml.safe_dump(config))
    served.process.send_signal(signal.SIGHUP)
    until(lambda: served.log().count("reloaded the config") > done)


@pytest.fixture
def proxy_with(secured, folder):
    """proxy_with(**config) starts a proxy, and on later calls gives it a new config, which is quicker."""
    running = []

    def proxy_with(**config):
        config = {"upstream": secured.url} | config
        if running:
            reload(running[0], config)
        else:
            running.append(stack.enter_context(serving(folder, config)))
        return running[0]

    with ExitStack() as stack:
        yield proxy_with


@contextmanager
def tls_server(authority, own, status=200, wants_certificate=True):
    """Stands in for a cluster. With 200 it takes a client certificate for a user, as a PKI realm does."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.ca)
    context.load_cert_chain(own["cert"], own["key"])
    context.verify_mode = ssl.CERT_REQUIRED if wants_certificate else ssl.CERT_NONE
    with Tap(None) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = server.url.replace("http:", "https:")
        server.before = lambda seen: (200 if "authorization" in seen.headers else status, {"from": "the cluster"})
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def assert_unreachable(served, *words):
    for answer in (served.call(*SEARCH), served.call("GET", f"/{ONE}/_count", headers=basic("one"))):
        assert (answer.status, answer.kind) == (502, "connection_exception")
        assert [word for word in words if word not in answer.reason] == [], answer.reason


def test_a_cluster_with_an_unknown_ca_is_not_trusted(proxy_with, folder):
    assert_unreachable(proxy_with(), "certificate verify failed", "upstream_tls.ca")
    assert_unreachable(proxy_with(upstream_tls={"ca": Authority(folder).ca}), "certificate verify failed")


@pytest.mark.parametrize(
    ("issued", "cause"),
    [({"name": "another.example"}, "mismatch"), ({"not_after": datetime(2020, 1, 1, tzinfo=UTC)}, "expired")],
)
def test_a_certificate_for_another_host_or_an_expired_one_gets_no_credentials(proxy_with, secured, issued, cause):
    authority = secured.authority
    with tls_server(authority, authority.issue(**issued), wants_certificate=False) as server:
        assert_unreachable(proxy_with(upstream=server.url, upstream_tls={"ca": authority.ca}), cause)
        assert server.seen == []


def test_the_cluster_is_reached_with_its_ca_without_verifying_or_with_a_client_certificate(proxy_with, secured):
    trusting = {"ca": secured.authority.ca}
    for settings in (trusting, {"verify": False}, trusting | secured.authority.issue("proxy")):
        served = proxy_with(upstream_tls=settings)
        assert hits(served.call(*SEARCH).body)
        assert served.call(*SEARCH[:3]).status == 401


def test_a_cluster_that_demands_a_client_certificate_is_shown_it(proxy_with, secured):
    authority = secured.authority
    with tls_server(authority, authority.issue(), status=401) as server:
        assert_unreachable(proxy_with(upstream=server.url, upstream_tls={"ca": authority.ca}))
        served = proxy_with(upstream=server.url, upstream_tls={"ca": authority.ca, **authority.issue("proxy")})
        assert served.call("GET", "/docs/_count", headers=basic("one")).body == {"from": "the cluster"}


def test_the_rights_of_the_proxys_certificate_are_not_lent_to_unknown_callers(proxy_with, secured):
    authority = secured.authority
    with tls_server(authority, authority.issue()) as server:
        config = {"upstream": server.url, "upstream_tls": {"ca": authority.ca, **authority.issue("proxy")}}
        served = proxy_with(**config)
        for request in (SEARCH, SEARCH[:3], ("GET", "/docs/_count"), ("DELETE", "/docs")):
            answer = served.call(*request)
            assert answer.status == 403
            assert "`users` or `tls.client_ca`" in answer.reason
        assert {(seen.method, seen.path) for seen in server.seen} == {("GET", "/")}

        served = proxy_with(**config, users={"app": PASSWORD.format("app")})
        assert served.call("GET", "/docs/_count").status == 401
        assert served.call("GET", "/docs/_count", headers=basic("app")).body == {"from": "the cluster"}
        assert not [seen for seen in server.seen if "authorization" in seen.headers]


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_the_commands_take_upstream_tls_from_the_config(secured, tmp_path, capsys):
    embedders = {"ones": {"function": "tests.security.secured:ones"}}
    config = write_config(tmp_path, {"upstream_tls": {"ca": secured.authority.ca}, "embedders": embedders})
    documents = tmp_path / "documents.jsonl"
    documents.write_text(json.dumps({"id": "only-one", "text": "a quick fox"}) + "\n")
    common = ["--url", secured.url_for("admin"), "--index", "loaded", "--embedder", "ones"]
    for command in (["load", str(documents)], ["search", "fox"]):
        assert main([*command, *common, "--config", str(write_config(tmp_path, {"embedders": embedders}))]) == 2
        refusal = capsys.readouterr().err
        assert PASSWORD.format("admin") not in refusal
        assert "certificate verify failed" in refusal
        assert main([*command, *common, "--config", str(config)]) == 0, capsys.readouterr()
    assert "only-one" in capsys.readouterr().out
    unverified = write_config(tmp_path, {"upstream_tls": {"verify": False}, "embedders": embedders})
    assert main(["search", "fox", *common, "--config", str(unverified)]) == 0


def certificate_of(served, context):
    with context.wrap_socket(
        socket.create_connection(("127.0.0.1", urlsplit(served.url).port)), server_hostname="127.0.0.1"
    ) as connection:
        return connection.getpeercert(binary_form=True)


def test_callers_get_tls_and_sighup_renews_its_certificate(secured, folder):
    authority = Authority(folder)
    first, second, trusting = authority.issue(), authority.issue(), authority.context()
    config = {"upstream": secured.url, "upstream_tls": {"ca": secured.authority.ca}, "tls": first}
    with serving(folder, config) as served:
        assert served.url.startswith("https://")
        with elasticsearch.Elasticsearch(served.url, ca_certs=authority.ca, headers=basic("one")) as client:
            assert hits(client.search(index=ONE, body=rrf()))
            with pytest.raises(NO_ANSWER):
                urllib3.request("GET", served.url.replace("https:", "http:"), retries=False)

            assert certificate_of(served, trusting) == ssl.PEM_cert_to_DER_cert(Path(first["cert"]).read_text())
            for name in first:
                shutil.copy(second[name], first[name])
            reload(served, config)
            assert certificate_of(served, trusting) == ssl.PEM_cert_to_DER_cert(Path(second["cert"]).read_text())
            assert hits(client.search(index=ONE, body=rrf()))

        Path(first["key"]).write_text("half a key")
        served.process.send_signal(signal.SIGHUP)
        until(lambda: "kept the old config" in served.log())
        assert hits(served.call(*SEARCH, tls=trusting).body)


def test_client_ca_admits_only_its_own_certificates_also_after_it_is_replaced(secured, folder):
    authority, other = Authority(folder), Authority(folder)
    ours, theirs = (authority.context(**each.issue("app")) for each in (authority, other))
    config = {"upstream": secured.url, "upstream_tls": {"ca": secured.authority.ca}}
    own = authority.issue()

    def admits_only(welcome, *others):
        assert hits(served.call(*SEARCH, tls=welcome).body)
        assert served.call(*SEARCH[:3], tls=welcome).status == 401  # the cluster still has its say
        for context in others:
            with pytest.raises(NO_ANSWER):
                served.call(*SEARCH, tls=context)

    with serving(folder, config | {"tls": own | {"client_ca": authority.ca}}) as served:
        admits_only(ours, theirs, authority.context())
        reload(served, config | {"tls": own | {"client_ca": other.ca}})
        admits_only(theirs, ours, authority.context())


def test_the_clients_verify_the_cluster_as_the_official_ones_do(secured):
    with esfusion.Elasticsearch(secured.url, max_retries=0) as client, pytest.raises(elasticsearch.SSLError):
        client.search(index=ONE, body=rrf())
