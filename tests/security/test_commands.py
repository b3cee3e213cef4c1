"""How the commands find a secured cluster and log in to it."""

import base64
import json
import os
import socket
from urllib.parse import urlsplit

import pytest

from esfusion.cli import main
from tests.indices import WORDS, hits, rrf
from tests.proxies import until
from tests.security.secured import ONE, PASSWORD, basic, serving, write_config

INDEX = "for-commands"
VARIABLES = ("API_KEY", "USER", "PASSWORD", "CLOUD_ID")


def by_letters(texts):
    return [[text.count(letter) + 0.1 for letter in "aeiour"] for text in texts]


@pytest.fixture(scope="module")
def key(secured):
    role = {"cluster": ["manage"], "indices": [{"names": [f"{INDEX}*"], "privileges": ["all"]}]}
    return secured.admin("POST", "/_security/api_key", {"name": "team", "role_descriptors": {"team": role}})["encoded"]


@pytest.fixture
def config(secured):
    return {
        "upstream": secured.url,
        "upstream_tls": {"ca": secured.authority.ca},
        "embedders": {"letters": {"function": "tests.security.test_commands:by_letters"}},
        "rules": [{"index": INDEX, "text_fields": ["text"], "vector_field": "embedding", "embedder": "letters"}],
    }


@pytest.fixture
def command(tmp_path, capsys, monkeypatch, key):
    def command(config, *words, status=0, **variables):
        for name in VARIABLES:
            monkeypatch.setenv(f"ESFUSION_{name}", variables.get(name.lower(), ""))
        path = write_config(tmp_path, config) if isinstance(config, dict) else config
        found = main([*map(str, words), *(["--config", str(path)] if path else [])])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        assert key not in printed
        assert "pw-of" not in printed
        return printed

    return command


@pytest.mark.parametrize("login", ["key", "password"])
@pytest.mark.thorough
def test_every_command_needs_only_the_config_and_the_environment(command, config, key, login, tmp_path):
    variables = {"api_key": key} if login == "key" else {"user": "admin", "password": PASSWORD.format("admin")}
    texts = [f"{first} {second}" for first in WORDS[:3] for second in WORDS]
    documents, queries, qrels, out = (tmp_path / name for name in ("d.jsonl", "q.jsonl", "qrels", "out.yaml"))
    for file in (documents, queries):
        file.write_text("".join(json.dumps({"_id": str(n), "text": text}) + "\n" for n, text in enumerate(texts)))
    qrels.write_text("".join(f"{n} 0 {n} 1\n" for n in range(10)))

    def run(*words, config=config, status=0):
        return command(config, *words, "--index", INDEX, status=status, **variables)

    assert "embedder  config:letters" in run("load", documents, "--replace")
    assert "quick fox" in run("search", "quick fox")
    assert "nDCG" in run("compare", queries, "--judgments", qrels, "--profiles", "compat,auto")
    assert "Wrote profiles.calibrated" in run("calibrate", queries, "--out", out)
    assert "No drift" in run("drift", queries, config=out)
    assert "Keeping auto" in run("tune", queries, "--judgments", qrels, "--out", out)
    assert "a fused search returns" in run("doctor", config=out)
    assert "licen" in run("verify", status=2)  # it got as far as trying the cluster's own fusion
    assert key not in out.read_text()


def test_missing_and_wrong_credentials_are_told_apart_and_a_url_comes_first(command, config, secured):
    search = ("search", "fox", "--index", ONE, "--embedder", "origin")
    config["embedders"]["origin"] = {"function": "tests.embedders:origin"}
    assert "wants credentials (status 401). Set ESFUSION_USER" in command(config, *search, status=2)
    assert "does not accept the credentials" in command(config, *search, status=2, api_key="d3Jvbmc6a2V5")
    assert "set both" in command(config, *search, status=2, user="admin")
    assert "Fused" in command(config, *search, "--url", secured.url_for("admin"), api_key="d3Jvbmc6a2V5", cloud_id="x")
    assert "name the cluster with --url" in command(None, *search, status=2)


def test_a_cloud_id_comes_before_the_config_and_a_node_that_is_down_is_passed_over(command, config, secured):
    # The id's two parts join to 127.0.0.1.
    cloud_id = "shop:" + base64.b64encode(f"0.0.1:{urlsplit(secured.url).port}$127$kibana".encode()).decode()
    admin = {"user": "admin", "password": PASSWORD.format("admin")}
    search = ("search", "fox", "--index", ONE, "--embedder", "origin")
    config["embedders"]["origin"] = {"function": "tests.embedders:origin"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"https://127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot reach" in command(config | {"upstream": down}, *search, status=2, **admin)
        assert "Fused" in command(config | {"upstream": down}, *search, cloud_id=cloud_id, **admin)
        assert "Fused" in command(config | {"upstream": [down, secured.url]}, *search, **admin)


def test_the_proxy_lends_its_credentials_only_to_its_own_users(secured, folder, command):
    env = os.environ | {"ESFUSION_API_KEY": secured.api_key}
    config = {"upstream": secured.url, "upstream_tls": {"ca": secured.authority.ca}}
    requests = [("POST", f"/{ONE}/_search", rrf()), ("POST", f"/{ONE}/_search", {"size": 1})]
    with serving(folder, config, env) as proxy:
        assert [proxy.call(*request).status for request in requests] == [401, 401]
        assert hits(proxy.call(*requests[0], basic("one")).body)
        until(lambda: "credentials are not used" in proxy.log())
    with serving(folder, config | {"users": {"app": PASSWORD.format("app")}}, env) as proxy:
        for request in requests:
            assert [proxy.call(*request, headers).status for headers in ({}, basic("admin"))] == [401, 401]
            assert hits(proxy.call(*request, basic("app")).body)
        assert proxy.call("POST", f"/{ONE}/_refresh", headers=basic("app")).status == 403  # the key may only read
        assert secured.api_key not in proxy.log()
    refusal = command(config, "serve", "--port", 0, "--upstream", secured.url_for("admin"), status=2)
    assert "must hold no credentials, unless the proxy has `users`" in refusal
