"""Experiments on live traffic, through each entry point."""

import asyncio
import json
import threading
import time
import uuid

import pytest
import urllib3

from esfusion.cli import main
from tests import embedders
from tests.entries import Failed, http
from tests.indices import COLOURS, buckets, hits, hybrid, ids, match, rrf, scores, summed

PROFILES = {"words": {"method": "rrf", "weights": [1, 0]}, "near": {"method": "rrf", "weights": [0, 1]}}


class Running:
    def __init__(self, entry, log):
        self.entry, self.log = entry, log

    def search(self, index, body, key=None):
        return self.entry.search(index, body, headers={"X-Esfusion-Key": key} if key else None)

    def click(self, search_id, name):
        if hasattr(self.entry, "client"):
            return self.entry.client.feedback(search_id, name)
        return http(self.entry.url, "POST", "/_esfusion/feedback", {"search_id": search_id, "id": name})

    def records(self, count):
        """Waits for the log's writer."""
        deadline = time.monotonic() + 20
        while len(lines := self.log.read_text().splitlines() if self.log.exists() else []) < count:
            assert time.monotonic() < deadline, lines
            # An async client's background tasks need its loop to turn.
            self.entry.run(asyncio.sleep(0.01)) if "Async" in str(getattr(self.entry, "client", "")) else time.sleep(
                0.01
            )
        return [json.loads(line) for line in lines]


@pytest.fixture
def start(connect, way, engine, tap, tmp_path):
    def start(kind, arms=("words", "near"), **more):
        log = tmp_path / "logs" / "trial.jsonl"
        experiment = {"type": kind, "index": "test-*", "arms": list(arms), "log": str(log), **more}
        config = {"profiles": PROFILES, "experiments": {"trial": experiment}}
        config |= embedders.CONFIG if "lexical" in arms else {}
        keep = way == "proxy" and kind != "shadow"  # a shadow search must not outlive its test
        return Running(connect(way, tap.url, engine.is_opensearch, config, keep=keep), log)

    return start


ON_ONE_ENGINE = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)


def test_a_split_is_sticky_and_logs_no_secrets(start, tap, five, capsys):
    running, keys = start("split"), [f"user-{n}" for n in range(12)]
    arms = {}
    for key in keys * 2:
        response = running.search(five, summed(), key)
        arm = arms.setdefault(key, response["fusion"]["profile"])
        assert (response["fusion"]["profile"], ids(response)[0]) == (arm, {"words": "4", "near": "3"}[arm])
    assert set(arms.values()) == {"words", "near"}
    running.click(response["fusion"]["search_id"], "3")
    records = running.records(25)
    assert (records[-1]["record"], records[-1]["search_id"]) == ("click", records[-2]["search_id"])
    assert not any(word in running.log.read_text() for word in ("user-", "fox", "colour"))
    assert not any("x-esfusion-key" in seen.headers for seen in tap.seen)
    assert main(["report", str(running.log)]) == 0
    assert "trial: split" in capsys.readouterr().out


@ON_ONE_ENGINE
def test_what_does_not_take_part(start, five):
    running = start("split", log_query_text=True)
    assert "fusion" not in running.search(five, summed(fusion="rrf"), "key")
    assert "fusion" not in running.search(five, {"query": match()}, "key")
    assert ids(running.search(five, summed())) == list("43215")  # no key, so the control
    running.search(five, summed(), "key")
    assert [record["query"] for record in running.records(1)] == ["fox"]
    with pytest.raises((Failed, ValueError), match="not from an experiment in this config"):
        running.click(f"other.{uuid.uuid4().hex[:24]}", "1")


@pytest.mark.parametrize("way", ["proxy"])
@ON_ONE_ENGINE
def test_the_response_headers_name_the_arm(start, five):
    url = f"{start('split').entry.url}/{five}/_search?filter_path=hits.hits._id"
    headers = urllib3.request("POST", url, json=summed(), headers={"X-Esfusion-Key": "k"}).headers
    assert headers["X-Esfusion-Profile"] in PROFILES
    assert headers["X-Esfusion-Search-Id"].startswith("trial.")


def test_interleaved_pages_draw_on_both_arms_and_join_up(start, many):
    running = start("interleave")
    whole = running.search(many, summed(size=20, aggs=COLOURS), "key")
    paged = [
        hit for first in (0, 10) for hit in hits(running.search(many, summed(aggs=COLOURS, **{"from": first}), "key"))
    ]
    assert paged == hits(whole)
    assert len(set(ids(whole))) == 20
    assert scores(whole) == sorted(scores(whole), reverse=True)
    assert sum(buckets(whole).values()) > 100
    record = running.records(3)[0]
    assert [name for _, name, _ in record["shown"]] == ids(whole)
    assert [team for *_, team in record["shown"]].count(0) == 10


@ON_ONE_ENGINE
@pytest.mark.parametrize("body", [summed(), hybrid()], ids=["summed", "hybrid"])
def test_native_as_an_arm_is_the_engines_default_fusion(start, engine, five, body):
    running = start("shadow", arms=("native", "auto"))
    default = {"search_pipeline": {"phase_results_processors": [{"normalization-processor": {}}]}}
    assert (
        scores(running.search(five, body))[0]
        == scores(http(engine.url, "POST", f"/{five}/_search", hybrid(**default)))[0]
    )
    assert [arm["profile"] for arm in running.records(1)[0]["arms"]] == ["native", "auto"]


@ON_ONE_ENGINE
@pytest.mark.parametrize("kind", ["shadow", "interleave"])
def test_lexical_as_an_arm_is_the_clusters_answer_to_the_text_search(start, engine, five, kind):
    running, body = start(kind, arms=("lexical", "rrf")), {"query": match()}
    running.search(five, body, "key")
    ranked = {arm["profile"]: [name for _, name in arm["hits"]] for arm in running.records(1)[0]["arms"]}
    assert ranked["lexical"] == ids(http(engine.url, "POST", f"/{five}/_search", body)) == list("4321")
    assert ranked["rrf"] == ids(running.search(five, body | {"fusion": "rrf"})) != ranked["lexical"]


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
@pytest.mark.parametrize("kind", ["split", "interleave"])
def test_an_arm_that_cannot_answer_does_not_break_the_search(start, five, kind):
    running = start(kind, arms=("native", "rrf"))
    assert all(len(ids(running.search(five, rrf(), f"user-{n}"))) == 5 for n in range(6))
    assert any(arm.get("error") for record in running.records(6) for arm in record["arms"])


@ON_ONE_ENGINE
def test_a_shadow_that_hangs_or_fails_is_bounded_and_never_delays_the_answer(start, tap, five):
    running, release, waiting = start("shadow", arms=("words", "auto")), threading.Event(), []

    def hold_the_shadow(seen):
        if any(search["size"] == 20 for search in seen.searches):  # the depth of auto
            waiting.append(seen)
            release.wait(20)
            return 500, {"error": {"type": "broken"}, "status": 500}
        return None

    tap.before = hold_the_shadow
    try:
        assert [ids(running.search(five, summed())) for _ in range(10)] == [list("43215")] * 10
    finally:
        release.set()
    records = running.records(4)
    assert len(waiting) == len(records) == 4
    assert [[arm.get("error") for arm in record["arms"]] for record in records] == [[None, "broken"]] * 4


@pytest.mark.parametrize("way", ["sync", "async"])
@pytest.mark.parametrize("engine", ["opensearch", "elasticsearch"], indirect=True)
@pytest.mark.parametrize("hangs", [False, True], ids=["slow", "hung"])
def test_closing_a_client_ends_its_shadow_searches_and_keeps_their_records(start, way, tap, five, hangs, monkeypatch):
    running, release = start("shadow", arms=("words", "auto")), threading.Event()
    client, held = running.entry.client, threading.Event()
    monkeypatch.setattr("esfusion.background.CLOSE_SECONDS", 0.1 if hangs else 60)

    def hold_the_shadow(seen):
        if any(search["size"] == 20 for search in seen.searches):  # the depth of auto
            held.set()
            release.wait(60 if hangs else 0.2)

    async def leave_block():
        async with client:
            pass

    tap.before = hold_the_shadow
    try:
        running.search(five, summed())
        if hangs:  # an async client's loop must turn meanwhile
            assert running.entry.run(asyncio.to_thread(held.wait, 60)) if way == "async" else held.wait(60)
        if way == "async":
            running.entry.run(leave_block())
        else:
            with client:
                pass
        (record,) = map(json.loads, running.log.read_text().splitlines())
        sent = len(tap.seen)
    finally:
        release.set()
    assert [arm.get("error") for arm in record["arms"]] == [None, "connection_exception" if hangs else None]
    running.entry.run(asyncio.sleep(0.2)) if way == "async" else time.sleep(0.2)
    assert (len(tap.seen), len(running.log.read_text().splitlines())) == (sent, 1)
