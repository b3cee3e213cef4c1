"""Reloads, the emergency switch, and stopping."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme
import urllib3

from tests.clocks import patiently
from tests.entries import Failed, http
from tests.indices import hybrid, ids, match, pipeline, rrf, summed, total
from tests.proxies import operated, until

WORKERS = pytest.mark.parametrize("workers", [1, 2])
ALONE = {"connection": "close"}  # so that any worker may answer


def favouring(leg):
    return {"mine": {"method": "rrf", "weights": {"lexical": 0, "knn": 0} | {leg: 1}}}


def best(proxy, docs):
    return ids(proxy.search(docs, summed(fusion="mine"), headers=ALONE))[0]


def workers_of(proxy):
    return [each for each in psutil.Process(proxy.process.pid).children() if "spawn_main" in " ".join(each.cmdline())]


@WORKERS
def test_a_reload_drops_no_request_and_a_bad_one_keeps_the_old_config(tmp_path, node, docs, workers):
    config = {"upstream": node.url, "profiles": favouring("lexical")}
    with operated(tmp_path, config, workers) as proxy, ThreadPoolExecutor(4) as pool:
        assert best(proxy, docs) == "4"
        node.delay = 0.02
        node.spoil("delay")
        running = [pool.submit(best, proxy, docs) for _ in range(60)]
        for leg in ("knn", "lexical", "knn"):
            proxy.reload(profiles=favouring(leg))
        assert {each.result() for each in running} <= {"3", "4"}
        node.spoil(None)

        mistakes = {
            "profiles: {mine: {metod: rrf}}": "line 1: profiles.mine.metod: unknown setting",
            "a: [": "not valid YAML",
            "listen: 0.0.0.0:1": "listen: changes only with a restart",
            "tls: {cert: no.pem}": "only a restart adds or drops it",
            "upstream_tls: {ca: no.pem}": "upstream_tls.ca: cannot use",
            "embedders: {e: {function: 'no.such:thing'}}": "embedder [e] is not available",
        }
        for text, message in mistakes.items():
            proxy.file.write_text(text)
            proxy.process.send_signal(signal.SIGHUP)
            until(lambda message=message: proxy.said(message))
        until(lambda: proxy.metric("config_reload_ok") == 0)
        for worker in workers_of(proxy):  # their successors must not read the bad file either
            worker.kill()
        until(lambda: len(proxy.said("is replaced")) == (workers if workers > 1 else 0))
        assert {best(proxy, docs) for _ in range(6)} == {"3"}
        assert proxy.metric("config_reload_ok") == 0
        proxy.reload()
        assert (best(proxy, docs), proxy.metric("config_reload_ok")) == ("4", 1)


def test_forward_only_sends_everything_to_the_cluster_without_esfusions_keys(proxy, one_engine, docs):
    native = hybrid(search_pipeline=pipeline())
    expected = http(one_engine.url, "POST", f"/{docs}/_search", native)["hits"]
    proxy.reload(forward_only=True, rules=[{"index": "*", "profile": "rrf"}])
    before = proxy.metric("searches_total")
    assert proxy.search(docs, native)["hits"] == expected
    assert (
        proxy.search(docs, native | {"fusion": "rrf"}, {"fusion": "x"}, {"x-esfusion-profile": "y"})["hits"] == expected
    )
    lines = [{"fusion": "rrf"}, native | {"fusion": {"k": 1}}, {}, {"query": match()}]
    first, second = proxy.request("POST", f"/{docs}/_msearch", lines)["responses"]
    assert (first["hits"], total(second)) == (expected, 4)
    assert "[retriever]" in str(proxy.refusal(docs, rrf()))  # in the cluster's own words
    assert (proxy.metric("searches_total"), proxy.metric("forward_only")) == (before, 1)
    proxy.reload()
    assert total(proxy.search(docs, rrf())) == 5


@WORKERS
@patiently(1)
def test_sigterm_fails_readiness_serves_out_its_notice_and_lets_open_requests_end(
    tmp_path, node, docs, workers, seconds
):
    config = {"upstream": node.url, "timeouts": {"notice": seconds}}
    with operated(tmp_path, config, workers) as proxy, ThreadPoolExecutor(1) as pool:
        proxy.reload()  # every worker is up
        node.delay = 1.5 * seconds
        node.spoil("delay", times=1)
        slow = pool.submit(proxy.search, docs, rrf())
        until(lambda: node.times <= 0)
        proxy.process.terminate()
        until(lambda: proxy.status("/_esfusion/ready") == 503)
        assert total(proxy.search(docs, rrf())) == 5
        assert total(slow.result()) == 5
        assert proxy.process.wait(30) == 0
        assert [line["message"] for line in proxy.log if line["level"] != "info"] == []


def test_a_request_that_outlasts_the_drain_is_told_so(tmp_path, node, docs):
    with operated(tmp_path, {"upstream": node.url, "timeouts": {"drain": 0.2}}) as proxy, ThreadPoolExecutor(1) as pool:
        node.spoil("silence")
        stuck = pool.submit(proxy.search, docs, rrf())
        until(lambda: node.requests)
        proxy.process.terminate()
        with pytest.raises(Failed, match=r"503 .*shutting down"):
            stuck.result()
        assert proxy.process.wait(30) == 0


@WORKERS
def test_a_second_signal_exits_at_once(tmp_path, node, docs, workers):
    config = {"upstream": node.url, "timeouts": {"notice": 600}}
    with operated(tmp_path, config, workers) as proxy:
        proxy.reload()
        children = workers_of(proxy)
        proxy.process.terminate()
        until(lambda: proxy.status("/_esfusion/ready") == 503)
        proxy.process.terminate()
        assert proxy.process.wait(30) == 1
        assert not any(child.is_running() for child in children)


def test_the_proxy_exits_if_no_worker_can_start(tmp_path, node):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with operated(tmp_path, {"upstream": node.url, "upstream_tls": {"ca": "ca.pem"}}, workers=2) as proxy:
        proxy.reload()
        (tmp_path / "ca.pem").write_text("broken")
        for worker in workers_of(proxy):
            worker.kill()
        assert proxy.process.wait(60) == 2
    assert "a worker cannot start: upstream_tls.ca" in (tmp_path / "proxy.log").read_text()


def test_workers_do_not_outlive_a_parent_that_is_killed(tmp_path, node):
    with operated(tmp_path, {"upstream": node.url}, workers=2) as proxy:
        proxy.reload()
        children = workers_of(proxy)
        proxy.process.kill()
        until(lambda: all(not each.is_running() or each.status() == "zombie" for each in children))
        with pytest.raises(urllib3.exceptions.NewConnectionError):
            proxy.status("/_esfusion/health")
        assert len(children) == 2
        assert json.dumps(proxy.log).count("stack") == 0


@WORKERS
def test_a_file_that_is_empty_or_cut_off_neither_opens_the_proxy_nor_moves_it(tmp_path, node, other_node, workers):
    with operated(tmp_path, {"upstream": node.url}, workers) as proxy:
        # What a reload adds is protected as well as what the proxy started with.
        proxy.reload(users={"app": "a-long-enough-password"})
        whole = proxy.file.read_text()
        refused = {
            "": "the file is empty",
            whole.partition("users")[0]: "leaves out `users`",
            whole.partition("\n")[2]: "leaves out `upstream`",
            whole[:-5]: "seems cut off",
        }
        for text, message in refused.items():
            proxy.process.reload(text)
            until(lambda message=message: proxy.said(message))
            assert {proxy.status("/") for _ in range(4)} == {401}
        assert len(proxy.said("reloaded")) == workers

        proxy.reload(upstream=other_node.url, users={"app": "another-long-password"})
        login = urllib3.make_headers(basic_auth="app:another-long-password")
        assert "version" in http(proxy.url, "GET", "/", headers=login)
        assert other_node.requests


def test_a_proxy_that_stops_finishes_its_shadow_searches(tmp_path, node, docs):
    trial = {"type": "shadow", "index": docs, "arms": ["rrf", "auto"], "log": "trial.jsonl"}
    with operated(tmp_path, {"upstream": node.url, "experiments": {"trial": trial}}) as proxy:
        node.delay = 0.4
        node.spoil("delay")
        proxy.search(docs, summed())
        proxy.process.terminate()
        assert proxy.process.wait(30) == 0
    record = json.loads((tmp_path / "trial.jsonl").read_text())
    assert [arm.get("error") for arm in record["arms"]] == [None, None]
