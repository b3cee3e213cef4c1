"""What the proxy's own routes, errors, log and metrics give away."""

import json

import pytest

from esfusion.cli import main
from tests.indices import match, rrf, summed
from tests.proxies import until
from tests.security.secured import ONE, PASSWORD, STRANGERS, basic

METRICS, FEEDBACK, SETUP, PLAY = (f"/_esfusion/{name}" for name in ("metrics", "feedback", "ui/setup", "ui/search"))
TRIAL = "/test-trial-split/_search"
MISTAKES = [
    summed(fusion="nonesuch"),
    summed(fusion={"method": "rrf", "rerank": "nonesuch"}),
    {"query": match(), "fusion": "nonesuch"},
]


@pytest.fixture(params=STRANGERS)
def stranger(request):
    """Its headers, and the status that the cluster refuses it with."""
    return STRANGERS[request.param], 403 if request.param == "other rights" else 401


def assert_told_nothing(answer, status):
    assert answer.status == status
    assert "private" not in answer.text
    assert "test-trial" not in answer.text
    assert ("www-authenticate" in answer.headers) == (status == 401)


def test_metrics_need_the_right_to_monitor(proxy, stranger):
    assert proxy.call("POST", f"/{ONE}/_search", summed(fusion="private-arm"), basic("one")).status == 200
    assert 'profile="private-arm"' in proxy.call("GET", METRICS, headers=basic("monitor")).body
    assert_told_nothing(proxy.call("GET", METRICS, headers=stranger[0]), stranger[1])


def test_only_those_who_may_search_an_experiments_index_can_send_it_feedback(proxy, folder, stranger):
    headers, status = stranger
    found = proxy.call("POST", TRIAL, summed(), basic("reader") | {"x-esfusion-key": "u1"})
    search_id = found.body["fusion"]["search_id"]
    real, made_up = (
        proxy.call("POST", FEEDBACK, {"search_id": each, "id": "from-a-stranger"}, headers)
        for each in (search_id, search_id.replace("private-split", "nonesuch"))
    )
    assert_told_nothing(real, 400 if status == 403 else status)
    assert (real.status, real.body) == (made_up.status, made_up.body)

    assert proxy.call("POST", FEEDBACK, {"search_id": search_id, "id": "d1"}, basic("reader")).status == 200
    log = folder / "trials.jsonl"
    until(lambda: log.exists() and log.read_text().count(search_id) > 1)
    assert "from-a-stranger" not in log.read_text()


def test_only_the_purchases_of_those_who_may_search_reach_the_reports_page(proxy, folder, tmp_path):
    found = proxy.call("POST", TRIAL, summed(), basic("reader") | {"x-esfusion-key": "u1"})
    order = {"search_id": found.body["fusion"]["search_id"], "event": "purchase"}
    assert all(proxy.call("POST", FEEDBACK, order | {"value": 9}, each).status >= 400 for each in STRANGERS.values())
    assert proxy.call("POST", FEEDBACK, order | {"value": 1234.5}, basic("reader")).status == 200
    log, page = folder / "trials.jsonl", tmp_path / "report.html"
    until(lambda: log.exists() and "1234.5" in log.read_text())
    assert main(["report", str(log), "--html", str(page)]) == 0
    assert "<td>1</td><td>1,234.50</td>" in page.read_text()


def test_the_playground_serves_only_those_who_may_search(proxy, stranger):
    headers, status = stranger
    search = {"index": ONE, "query": "fox", "fusion": {"profile": "private-arm"}}
    assert "private-arm" in proxy.call("GET", SETUP, headers=basic("one")).body["profiles"]
    assert proxy.call("POST", PLAY, search, basic("one")).status == 200

    # The rule covers the outsider's own index too, so a user with no index at all stands in for it.
    setup = proxy.call("GET", SETUP, headers=basic("monitor") if status == 403 else headers)
    assert_told_nothing(setup, 200 if status == 403 else status)
    assert "test-" not in setup.text
    for asked in (search, search | {"fusion": {"profile": "nonesuch"}}):
        assert_told_nothing(proxy.call("POST", PLAY, asked, headers), status)


@pytest.mark.parametrize("body", MISTAKES)
def test_an_error_lists_the_configs_names_only_to_those_who_may_search(proxy, stranger, body):
    headers, status = stranger
    mistake = proxy.call("POST", f"/{ONE}/_search", body, basic("one"))
    assert mistake.status == 400
    assert "private-" in mistake.reason
    assert_told_nothing(proxy.call("POST", f"/{ONE}/_search", body, headers), status)
    assert "private" not in proxy.call("POST", "/_msearch", [{"index": ONE}, body], headers).text


def test_health_and_readiness_need_no_credentials(proxy):
    assert [proxy.call("GET", f"/_esfusion/{name}").body for name in ("health", "ready")] == [{"status": "ok"}] * 2


def test_no_password_key_or_query_text_is_in_the_log_the_metrics_or_the_proxys_errors(proxy, secured):
    text = "confidential"
    callers = [basic("one"), {"authorization": f"ApiKey {secured.api_key}"}, *STRANGERS.values()]
    failures = []
    for headers in callers:
        for method, path, body in [
            ("POST", f"/{ONE}/_search", rrf(text)),
            ("POST", f"/{ONE}/_search", {"query": match(text)}),
            ("POST", f"/{ONE}/_search", {"query": match(f"{text} broken")}),
            ("POST", f"/{ONE}/_search", {"query": match(f"{text} broken"), "fusion": "auto"}),
            ("POST", f"/{ONE}/_search", {"query": match(f"{text} wide")}),
            ("POST", f"/{ONE}/_search", summed(text, fusion={"depth": 0})),
            ("POST", f"/{ONE}/_msearch", [{}, summed(text, fusion="auto")]),
            ("POST", TRIAL, summed(text)),
            ("GET", f"/{ONE}/_search?q=text:{text}", None),
            ("POST", PLAY, {"index": ONE, "query": f"{text} broken"}),
            ("GET", f"/_esfusion/{text}?q={text}", None),
        ]:
            answer = proxy.call(method, path, body, headers)
            # To a caller without credentials, the cluster quotes the URL of a request that is forwarded.
            failures += [answer] * (answer.status >= 400 and not (answer.status == 401 and "q=text" in path))
    assert {answer.status for answer in failures} == {400, 401, 403, 404, 502}
    metrics = proxy.call("GET", METRICS, headers=basic("monitor") | {"x-opaque-id": "the-last"}).body
    until(lambda: "the-last" in proxy.log())
    lines = [json.loads(line) for line in proxy.log().splitlines()]
    assert {line.get("route") for line in lines} >= {"fused", "forwarded", "own"}

    secrets = [text, PASSWORD.format("one"), "a-wrong-guess"]
    secrets += [headers["authorization"].split()[1] for headers in callers if headers]
    for told in (proxy.log(), metrics, *(answer.text for answer in failures)):
        assert [secret for secret in secrets if secret in told] == []
