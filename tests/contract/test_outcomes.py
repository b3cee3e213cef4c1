"""Each search that a rule or a choice concerns says what became of it, and an added leg never breaks one."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
import yaml

import esfusion
from esfusion.cli import main
from esfusion.config.settings import read_config
from tests.embedders import CONFIG, RULE
from tests.entries import http
from tests.indices import RED, hybrid, ids, knn_query, match, rrf, summed
from tests.proxies import operated

OUTCOMES = [
    ({"query": match()}, "fused"),
    ({"query": match(), "sort": ["_score", "price"]}, "fused"),
    (rrf(), "fused"),
    ({"query": match("broken fox")}, "degraded; reason=embedder"),
    ({"query": match("wide fox")}, "degraded; reason=embedder"),
    ({"query": RED}, "forwarded; reason=no_text"),
    ({}, "forwarded; reason=no_text"),
    ({"query": match(), "fusion": "native"}, "forwarded; reason=native"),
    ({"query": {"bool": {"must": [match(), match("old dog")]}}}, "forwarded; reason=two_texts"),
    ({"query": match(), "terminate_after": 1}, "forwarded; reason=unsupported"),
]
ON_OPENSEARCH = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)


def outcome(url, path, body):
    data = "".join(json.dumps(line) + "\n" for line in (body if isinstance(body, list) else [body]))
    response = urllib3.request("POST", url + path, body=data, headers={"content-type": "application/json"})
    assert response.status == 200, response.data
    return response.headers.get("x-esfusion")


@ON_OPENSEARCH
def test_the_proxy_says_what_became_of_each_search_and_counts_the_reasons(engine, five, make_index, tmp_path):
    plain = make_index(engine, [{"text": "fox"}], shared="no-vectors", properties={"vec": {"type": "float"}})
    with operated(tmp_path, CONFIG | {"upstream": engine.url, "rules": [RULE | {"index": [five, plain]}]}) as proxy:
        for body, expected in OUTCOMES:
            assert outcome(proxy.url, f"/{five}/_search", body) == expected, body
        mixed = {"query": {"bool": {"should": [match(), knn_query()]}}}
        assert outcome(proxy.url, f"/{five}/_search", mixed) == "forwarded; reason=has_vectors"
        assert outcome(proxy.url, f"/{plain}/_search", {"query": match()}) == "degraded; reason=no_vectors"
        assert outcome(proxy.url, f"/{five}/_count", {"query": match()}) == "fused"
        assert outcome(proxy.url, f"/{five}/_count", {"query": RED}) == "forwarded; reason=no_text"
        lines = [{}, {"query": match()}, {}, {}, {}, hybrid()]
        assert outcome(proxy.url, f"/{five}/_msearch", lines) == "fused, forwarded; reason=no_text"
        assert outcome(proxy.url, f"/{five}/_msearch", [{}, {}]) == "forwarded; reason=no_text"
        assert outcome(proxy.url, "/no-rule-*/_search", {"query": match()}) is None
        assert proxy.metric("outcomes_total", outcome="forwarded", reason="no_text") == 5
        assert proxy.metric("outcomes_total", outcome="degraded") == 3
        assert proxy.metric("outcomes_total", outcome="fused") == 6


def test_the_clients_say_the_same(engine, five):
    kind = esfusion.OpenSearch if engine.is_opensearch else esfusion.Elasticsearch
    with kind(engine.url, fusion_config=read_config(CONFIG)) as client:
        for body, expected in OUTCOMES:
            assert client.search(index=five, body=body).meta.headers["X-Esfusion"] == expected, body
    with kind(engine.url, fusion="rrf") as client:
        assert client.search(index=five, body=summed()).meta.headers["X-Esfusion"] == "fused"
        assert client.count(index=five).meta.headers["X-Esfusion"] == "forwarded; reason=nothing_to_fuse"


@pytest.mark.meaning
def test_without_its_embedder_a_search_gets_the_clusters_own_answer(configured, engine, five):
    body = {"query": {"function_score": {"query": match("broken fox"), "weight": 2}}, "min_score": 0.1}
    response = configured(**CONFIG).search(five, body)
    assert response["hits"] == http(engine.url, "POST", f"/{five}/_search", body)["hits"]
    assert response["fusion"]["failed_legs"] == ["knn"]


@ON_OPENSEARCH
def test_a_burst_of_text_searches_waits_its_turn(engine, five):
    def slow(texts):
        time.sleep(0.03)
        return [[0, 0] for _ in texts]

    config = read_config(CONFIG | {"embedders": {"origin": {"function": slow, "timeout": 60}}})
    with esfusion.OpenSearch(engine.url, fusion_config=config, timeout=60) as client, ThreadPoolExecutor(200) as pool:
        searches = pool.map(lambda n: client.search(index=five, body={"query": match(f"fox w{n}")}), range(200))
        assert {response.meta.headers["X-Esfusion"] for response in searches} == {"fused"}


def kettles(texts):
    return [[1.0, 0.0] if "kettle" in text.lower() else [0.0, 1.0] for text in texts]


@ON_OPENSEARCH
def test_requests_that_applications_have_sent(engine, data):
    files = sorted((data / "faults/requests").glob("*.json"))
    assert files
    for file in files:
        case, index = json.loads(file.read_text()), f"test-reported-{file.stem}-{time.time_ns()}"
        config = yaml.safe_load((case["config"] or "{}").replace("shop", index))
        config |= {"embedders": {"tiny": {"function": kettles}}} if "embedders" in config else {}
        for profile in config.get("profiles", {}).values():  # as the changelog says for a box that requires every word
            profile |= {"loosen": True} if "100%" in str(case["request"]) else {}
        http(engine.url, "PUT", f"/{index}", case["index"])
        lines = [line for doc in case["documents"] for line in ({"index": {"_id": doc["_id"]}}, doc["_source"])]
        http(engine.url, "POST", f"/{index}/_bulk", lines, {"refresh": "true"})
        with esfusion.OpenSearch(engine.url, fusion_config=read_config(config)) as client:
            assert ids(client.search(index=index, body=case["request"]["body"])) == case["right"]["ids"], file.name
        http(engine.url, "DELETE", f"/{index}")


@ON_OPENSEARCH
@pytest.mark.parametrize(
    ("saved", "status", "words"),
    [
        ({"query": match(), "sort": ["price"]}, 0, "fused, by the profile auto, of 4 from the lexical leg and 5 from"),
        ({"query": RED}, 0, "forwarded; reason=no_text: it ranks by no free text"),
        ({"query": {"match": {"text.english": "fox"}}}, 0, "text_fields. Those are: text. If its text is in another"),
        ({"query": match(), "terminate_after": 1}, 0, "[terminate_after] is not supported"),
        ({"query": match("broken fox")}, 1, "degraded; reason=embedder"),
        ({"query": match(), "fusion": "rff"}, 1, "is refused with 400: fusion: unknown profile 'rff'"),
        ({"path": "/test-nowhere-*/_count?q=a:b"}, 0, "forwarded; reason=no_text"),
        ({"path": "/no-rule/_search", "body": {"query": match()}}, 0, "no rule covers it"),
    ],
)
def test_doctor_explains_a_request(engine, five, tmp_path, capsys, saved, status, words):
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG | {"upstream": engine.url}))
    (file := tmp_path / "search.json").write_text(json.dumps(saved))
    assert main(["doctor", "--config", str(config), "--index", five, "--request", str(file)]) == status
    assert words in " ".join(capsys.readouterr().out.split())
