import random
import subprocess
import sys
import threading
import traceback
from concurrent.futures import wait
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from esfusion.config.models import EmbedderSpec, RerankerSpec
from esfusion.errors import EsfusionError
from esfusion.models import pool, rerankers
from esfusion.models.pool import FUNCTION_THREADS, MAX_QUEUED, Models
from esfusion.wire import Embed, Rerank


def lengths(query, texts):
    return np.array([len(text) for text in texts], dtype=np.float32)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pool, "time", clock)
    return clock


@pytest.fixture
def hung(clock):
    """A pool in which every thread of one function waits for `release`."""
    started, release, seen = threading.Semaphore(0), threading.Event(), []

    def function(query, texts):
        seen.append(query)
        started.release()
        release.wait()
        return [1]

    models, spec = Models(), RerankerSpec(function=function)
    for _ in range(FUNCTION_THREADS):
        models.submit(Rerank(spec, "hung", ["a"]))
        assert started.acquire(timeout=30)
    yield SimpleNamespace(
        models=models, ask=lambda q: models.submit(Rerank(spec, q, ["a"])), release=release.set, seen=seen
    )
    release.set()


def test_each_of_many_searches_gets_its_own_scores_as_floats():
    models, spec, rng = Models(), RerankerSpec(function=lengths, timeout=60), random.Random(0)
    for _ in range(10):
        asked = [[rng.randrange(9) for _ in range(rng.randrange(5))] for _ in range(MAX_QUEUED)]
        futures = [models.submit(Rerank(spec, "q", ["x" * n for n in sizes])) for sizes in asked]
        assert [future.result(30) for future in futures] == asked
        assert {type(score) for future in futures for score in future.result()} == {float}


def test_a_model_loads_once_and_off_the_callers_thread(monkeypatch):
    threads, load = [], rerankers.load
    monkeypatch.setattr(rerankers, "load", lambda spec: threads.append(threading.current_thread()) or load(spec))
    models, spec = Models(), RerankerSpec(function=lengths)
    futures = [models.submit(Rerank(replace(spec, name=str(n), timeout=60 + n), "q", ["a"])) for n in range(20)]
    assert [future.result(30) for future in futures] == [[1]] * 20
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_a_failed_load_is_explained_and_tried_again_later(clock, tmp_path, monkeypatch):
    models, spec = Models(), RerankerSpec("mine", function="late_reranker:score")
    with pytest.raises(EsfusionError, match=r"\[mine\] is not available: cannot import late_reranker:score"):
        models.preload([spec])
    (tmp_path / "late_reranker.py").write_text("def score(query, texts): return [7]")
    monkeypatch.syspath_prepend(tmp_path)
    assert "cannot import" in str(models.submit(Rerank(spec, "q", ["a"])).exception(30))
    clock.now += pool.RELOAD_SECONDS
    assert models.submit(Rerank(spec, "q", ["a"])).result(30) == [7]


def test_an_async_function_is_refused():
    async def score(query, texts): ...

    with pytest.raises(EsfusionError, match="not async"):
        Models().preload([RerankerSpec(function=score)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, t: [1], "1 scores for 2 texts"),
        (lambda q, t: [1, float("nan")], "not a finite number"),
        (lambda q, t: [1, q], "not a finite number"),
        (lambda q, t: None, "NoneType instead of a list"),
        (lambda q, t: {0: 0.5, 1: 0.2}, "dict instead of a list"),
        (lambda q, t: {}[q], "raised KeyError in <lambda>, line"),
        (lambda q, t: sys.exit(q), "raised SystemExit"),
    ],
)
def test_a_broken_function_gives_an_error_without_the_query(function, message):
    error = Models().submit(Rerank(RerankerSpec(function=function), "SECRET", ["a", "b"])).exception(30)
    assert error.status == 502
    assert message in str(error)
    assert "SECRET" not in "".join(traceback.format_exception(error))


def test_a_full_queue_fails_at_once_and_spares_other_models(hung):
    queued = [hung.ask("queued") for _ in range(MAX_QUEUED)]
    assert not any(future.done() for future in queued)
    assert hung.ask("one more").exception(0).status == 429
    assert hung.models.submit(Rerank(RerankerSpec(function=lengths), "q", ["ab"])).result(30) == [2]
    hung.release()
    assert [future.result(30) for future in queued] == [[1]] * MAX_QUEUED


def test_late_and_cancelled_work_never_runs(hung, clock):
    late = hung.ask("late")
    clock.now += 4
    cancelled, wanted = hung.ask("cancelled"), hung.ask("wanted")
    assert cancelled.cancel()
    clock.now += 2
    hung.release()
    assert not wait([late, cancelled, wanted], 30).not_done
    assert late.exception().status == 504
    assert set(hung.seen) == {"hung", "wanted"}


def test_late_work_frees_its_place_even_while_the_threads_hang(hung, clock):
    queued = [hung.ask("late") for _ in range(MAX_QUEUED)]
    clock.now += 6
    assert not hung.ask("new").done()
    assert {future.exception(0).status for future in queued} == {504}


def test_a_hung_function_needs_no_heavy_package_and_lets_the_process_exit():
    code = """
import sys, threading
from esfusion.config.models import RerankerSpec
from esfusion.models.pool import Models
from esfusion.wire import Rerank
started = threading.Event()
Models().submit(Rerank(RerankerSpec(function=lambda q, t: started.set() or threading.Event().wait()), "q", ["a"]))
started.wait()
print(sorted({"numpy", "onnxruntime", "urllib3"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"


def test_a_query_goes_ahead_of_documents(monkeypatch):
    role, prefix = "document", "d:"
    monkeypatch.setattr(pool, "GIVE_WAY_SECONDS", 30)
    seen, started = [], threading.Semaphore(0)
    release = {"q:query": threading.Event(), prefix + "text": threading.Event()}

    def function(texts):
        seen.append(texts[0])
        started.release()
        release[texts[0]].wait(30)
        return [[1.0]] * len(texts)

    models, spec = Models(), EmbedderSpec(function=function, query_prefix="q:", document_prefix="d:", timeout=60)
    behind = [models.submit(Embed(spec, ["text"] * 64, role)) for _ in range(8)]
    assert all(started.acquire(timeout=30) for _ in range(pool.THREADS_BEHIND))
    query = models.submit(Embed(spec, ["query"], "query"))
    assert started.acquire(timeout=30)
    release[prefix + "text"].set()
    assert not started.acquire(timeout=0.1)  # no further batch begins while the query runs
    assert seen[-1] == "q:query"
    release["q:query"].set()
    assert [len(job.result(30)) for job in (query, *behind)] == [1] + [64] * 8
