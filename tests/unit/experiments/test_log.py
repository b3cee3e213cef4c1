import fcntl
import gzip
import json
import subprocess
import sys

import pytest

from esfusion.config.experiment import read_experiment
from esfusion.errors import EsfusionError
from esfusion.experiments.log import (
    ArmRun,
    ExperimentLog,
    LogReader,
    click_record,
    experiment_of,
    new_search_id,
    read_feedback,
    search_record,
)

SEARCH = new_search_id("v1.2-trial")
PRELUDE = f"""
import os, sys
from esfusion.experiments.log import *
log = ExperimentLog(sys.argv[1])
def click(id): log.write(click_record({SEARCH!r}, id))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trial.jsonl"


def program(path, code):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code, path], stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate(timeout=30)
    assert process.returncode == 0, errors
    return errors


def store(path, *ids):
    log = ExperimentLog(path)
    for id in ids:
        log.write(click_record(SEARCH, id))
    log.close()


def ids(*paths):
    return [record.id for record in LogReader(paths)]


@pytest.mark.parametrize("log_query_text", [False, True])
def test_a_search_is_logged_privately_and_read_back(path, log_query_text):
    settings = {"type": "interleave", "index": "*", "arms": ["a", "b"], "log": "x", "log_query_text": log_query_text}
    hit = ("docs", "line\nbreak \ud83d")
    record = search_record(
        read_experiment("v1.2-trial", settings, ["a", "b"], ()),
        SEARCH,
        answered=None,
        arms=[ArmRun("a", 1.2345, 7, (hit,)), ArmRun("b", 9, error="timeout")],
        key="alice",
        query="rash",
        seed=0,
        shown=[(hit, 0)],
    )
    log = ExperimentLog(path)
    log.write(record)
    log.close()
    assert list(LogReader([path])) == [record]
    assert "alice" not in path.read_text()
    assert ("rash" in path.read_text()) == log_query_text
    assert path.stat().st_mode & 0o777 == 0o600


def test_processes_share_a_file_and_flush_at_exit(path):
    code = "for n in range(1500): click(f'{os.getpid()}-{n}' + 'x' * 400)"
    for process in [program(path, code) for _ in range(4)]:
        finish(process)
    assert len({json.loads(line)["id"] for line in path.read_text().splitlines()}) == len(ids(path)) == 6000


def test_a_fork_neither_repeats_nor_loses_records(path):
    code = """
import multiprocessing
for n in range(500): click(str(n))
child = multiprocessing.get_context("fork").Process(target=click, args=["child"])
child.start()
child.join()
"""
    finish(program(path, code))
    assert sorted(ids(path)) == sorted(["child", *map(str, range(500))])


def test_endless_traffic_holds_up_neither_close_nor_exit(path):
    code = """
import threading, time
def traffic():
    while True: click("more"); time.sleep(0.001)
threading.Thread(target=traffic, daemon=True).start()
log.close()
click("last")
"""
    finish(program(path, code))
    assert "last" in ids(path)


def test_a_full_disk_tears_one_line_and_the_loss_is_told(path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
for id in "abc": click(id)
log.close()
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
click("d")
"""
    assert "has dropped 2 records" in finish(program(path, code))
    reader = LogReader([path])
    assert [(record.id, record.dropped_before) for record in reader] == [("a", 0), ("d", 2)]
    assert reader.torn == 1


def test_a_crash_at_any_byte_costs_only_its_own_record(path):
    store(path, "é")
    line = path.read_bytes()
    path.write_bytes(b"\n".join(line[:cut] for cut in range(1, len(line) - 1)))
    store(path, "after")
    reader = LogReader([path])
    assert ([record.id for record in reader], reader.torn) == (["after"], len(line) - 2)


def test_a_stalled_file_drops_records_and_never_holds_the_caller(path, caplog):
    log = ExperimentLog(path, max_waiting=5)
    with path.open("a") as other_writer:
        fcntl.flock(other_writer, fcntl.LOCK_EX)
        for number in range(100):
            log.write(click_record(SEARCH, str(number)))
        assert ids(path) == []
    log.close()
    assert log.dropped == 100 - len(ids(path)) >= 90
    assert f"dropped {log.dropped} records: they came faster" in caplog.text


def test_an_unwritable_log_warns_with_the_cause(tmp_path, caplog):
    store(tmp_path, "a")
    assert "dropped 1 records" in caplog.text
    assert "Is a directory" in caplog.text


def test_a_rotated_log_goes_on_in_a_new_file_and_both_are_read(path):
    log = ExperimentLog(path)
    log.write(click_record(SEARCH, "old"))
    log.close()
    moved = path.rename(path.with_suffix(".1"))
    log.write(click_record(SEARCH, "new"))
    log.close()
    packed = moved.with_suffix(".gz")
    packed.write_bytes(gzip.compress(moved.read_bytes()))
    assert (ids(path), ids(packed, path)) == (["new"], ["old", "new"])
    packed.write_bytes(packed.read_bytes()[:-12])
    with pytest.raises(EsfusionError, match=r"cannot read .*trial\.gz"):
        ids(packed)


def test_a_newer_format_is_refused(path):
    path.write_text('[]\n{"version": 2, "record": "hover"}\n')
    with pytest.raises(EsfusionError, match=r"line 2: .*format version 2.*upgrade"):
        ids(path)


def test_feedback_finds_its_experiment():
    click = read_feedback(json.dumps({"search_id": SEARCH, "id": "é" * 256, "index": "docs"}).encode())
    assert (experiment_of(click.search_id), click.id, click.index) == ("v1.2-trial", "é" * 256, "docs")
    assert read_feedback({"search_id": SEARCH, "id": "7", "index": None}).index is None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "must be JSON"),
        (b"[" * 8000, "must be JSON"),
        (b" " * 8193, "at most 8192 bytes"),
        (b"[]", "must be an object"),
        ({"search_id": SEARCH}, "needs .* the `id`"),
        ({"search_id": SEARCH, "id": 7}, "feedback.id: must be text"),
        ({"search_id": SEARCH, "id": "é" * 257}, "feedback.id: must be at most 512 bytes"),
        ({"search_id": SEARCH, "id": "7", "indx": "docs"}, "did you mean index"),
        ({"search_id": SEARCH, "id": "7", "value": 5}, "feedback.value: a click has none; name the `event`"),
        ({"search_id": SEARCH, "event": "purchase", "value": "5,90"}, "feedback.value: must be a finite number"),
        ({"search_id": SEARCH, "event": "purchase", "value": float("nan")}, "feedback.value: must be a finite number"),
        ({"search_id": SEARCH, "event": " "}, "feedback.event: must be text"),
        ({"search_id": SEARCH, "event": "e" * 101}, "feedback.event: must be at most 100 bytes"),
        ({"event": "purchase"}, "needs the `search_id`"),
        ({"search_id": "trial", "id": "7"}, "not the id of a search"),
    ],
)
def test_wrong_feedback_is_refused_with_the_cause(body, message):
    with pytest.raises(EsfusionError, match=message):
        read_feedback(body)
