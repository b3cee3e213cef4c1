"""Runs models in the background, so that a slow or broken one costs only the searches that ask for it."""

import atexit
import math
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from esfusion import forks
from esfusion.config.models import EmbedderSpec, ModelSpec, RerankerSpec
from esfusion.errors import EsfusionError
from esfusion.models import rerankers
from esfusion.models.base import BATCH, CORES, Busy, Failure, TimeLeft
from esfusion.wire import Embed, ModelStep, Reply, Rerank

MAX_QUEUED = 1024  # searches, for each model: as many as a worker takes requests
MAX_QUEUED_BEHIND = 1024  # steps that give way to searches
FUNCTION_THREADS, SERVICE_THREADS = 4, 16
THREADS_BEHIND = 4  # for documents. They are further threads, so that no search waits for one
GIVE_WAY_SECONDS = 0.5  # before each batch, so that a stream of searches slows documents and does not stop them
# A failed load may have been a failed download: worth another try, but not one for each search.
RELOAD_SECONDS = 30.0
EXIT_SECONDS, FORK_SECONDS = 5.0, 30.0

Model = Callable[[Any, TimeLeft], list[Any]]  # takes the steps of its kind
_TRIES_WHEN_ASKED_TO_WAIT = 3
_LOCAL_THREAD = "esfusion-local-model"
_exiting = threading.Event()


@atexit.register
def _stop_local_runs() -> None:
    """The process aborts if a thread is inside onnxruntime as Python ends, so the current text is waited for."""
    _exiting.set()
    _await_local_threads(EXIT_SECONDS)


def _await_local_threads(seconds: float) -> None:
    for thread in threading.enumerate():
        if thread.name == _LOCAL_THREAD and thread.is_alive():
            thread.join(seconds)


if sys.platform != "win32":
    # A search that timed out may have left a model loading, and a child must not inherit half of an import.
    os.register_at_fork(before=lambda: _await_local_threads(FORK_SECONDS))


class Models:
    """Loads each model once, when it is first needed. An idle pool has no threads, so there is nothing to close."""

    def __init__(self) -> None:
        self._lanes: dict[ModelSpec, _Lane] = {}

    def submit(self, step: ModelStep) -> "ModelTask":
        """Starts or queues a step. It never blocks or raises: a failure is the job's EsfusionError.

        Wait while the job has time `remaining`, then cancel it. It can be cancelled until it is done.
        """
        job = ModelTask(step)
        if step.texts:
            self._lane(step.spec).add(job)
        else:
            job.finish([])
        return job

    def preload(self, specs: Iterable[ModelSpec]) -> None:
        """Blocks until the models are loaded. It does not call a service."""
        for spec in specs:
            try:
                self._lane(spec).load()
            except Failure as failure:
                raise _error(spec, str(failure)) from None

    def _lane(self, spec: ModelSpec) -> "_Lane":
        # Models that differ only in name and timeout share one copy of the model.
        source = replace(spec, name="", timeout=0)
        return self._lanes.get(source) or self._lanes.setdefault(source, _Lane(source))


def _error(spec: ModelSpec, cause: str, status: int = 502, kind: str | None = None) -> EsfusionError:
    kind = kind or ("embedding_exception" if isinstance(spec, EmbedderSpec) else "rerank_exception")
    return EsfusionError(f"{spec.role} [{spec.name}] {cause}", status=status, kind=kind)


def _load(spec: ModelSpec) -> Model:
    if isinstance(spec, RerankerSpec):
        return rerankers.load(spec)
    from esfusion.models.embedder import Embedder

    assert isinstance(spec, EmbedderSpec)
    return Embedder(spec).serve


def timed_out(spec: ModelSpec) -> EsfusionError:
    """Also for a caller that stops waiting."""
    return _error(spec, f"did not finish within its timeout of {spec.timeout:g} s", 504, "timeout_exception")


class ModelTask(Future[list[Any]]):
    """A step on its way through a model."""

    def __init__(self, step: ModelStep) -> None:
        super().__init__()
        self.step, self.spec = step, step.spec
        self.is_for_a_search = isinstance(step, Rerank) or (isinstance(step, Embed) and step.role == "query")
        self.retry_after: float | None = None  # the seconds that a busy service asked for
        self.allow(self.spec.timeout)

    def allow(self, seconds: float) -> None:
        """Moves the deadline to this long from now."""
        self._deadline = time.monotonic() + seconds

    def remaining(self) -> float:
        return 0 if self.cancelled() or _exiting.is_set() else self._deadline - time.monotonic()

    def time_left(self) -> float:
        if (seconds := self.remaining()) <= 0:
            raise TimeoutError
        return seconds

    def finish(self, outcome: list[Any] | EsfusionError) -> None:
        # The future is pending until now, which lets a caller cancel work that has begun.
        if self.set_running_or_notify_cancel():
            if isinstance(outcome, EsfusionError):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def reply(self) -> Reply:
        """Returns the outcome for a plan. A job that is not done has timed out."""
        error = self.exception() if self.done() else timed_out(self.spec)
        if not isinstance(error, EsfusionError):
            return Reply(200, self.result())
        headers = None if self.retry_after is None else {"retry-after": str(math.ceil(self.retry_after))}
        return Reply(error.status, error.body(), headers)


class _Queue:
    """Jobs that wait, and the threads that work through them."""

    def __init__(
        self, run: Callable[[ModelTask], list[Any] | EsfusionError], threads: int, most: int, thread_name: str
    ) -> None:
        self._run, self._threads, self._most, self._thread_name = run, threads, most, thread_name
        self._jobs: deque[ModelTask] = deque()
        self._free = threads
        self._lock = threading.Lock()  # guards the two above, and is never held for long
        self.idle = threading.Event()
        self.idle.set()

    def add(self, job: ModelTask) -> None:
        with self._lock:
            # Cleared here as well, because hung threads never come back for them.
            stale = [queued for queued in self._jobs if queued.remaining() <= 0]
            for queued in stale:
                self._jobs.remove(queued)
            start, full = self._free > 0, len(self._jobs) >= self._most
            if start:
                self._free -= 1
                self.idle.clear()
            elif not full:
                self._jobs.append(job)
        for queued in stale:
            queued.finish(timed_out(queued.spec))
        if not (self._start(job) if start else not full):
            cause = f"is overloaded: too many {'searches' if job.is_for_a_search else 'documents'} are waiting for it"
            job.finish(_error(job.spec, cause, 429, "rejected_execution_exception"))

    def renew_deadlines(self) -> None:
        """Gives the waiting jobs their time again, since the queue is moving."""
        with self._lock:
            for job in self._jobs:
                job.allow(job.spec.timeout + GIVE_WAY_SECONDS)

    def _start(self, job: ModelTask) -> bool:
        try:
            # Not an executor's threads, which the interpreter waits for at exit.
            threading.Thread(target=self._work, args=(job,), name=self._thread_name, daemon=True).start()
        except RuntimeError:  # the system has no thread to give
            with self._lock:
                self._release_thread()
            return False
        return True

    def _release_thread(self) -> None:
        self._free += 1
        if self._free == self._threads:
            self.idle.set()

    def _work(self, job: ModelTask) -> None:
        while True:
            job.finish(self._run(job))
            with self._lock:
                if not self._jobs:
                    return self._release_thread()
                job = self._jobs.popleft()


class _Lane:
    """One model, with a queue for searches and another for the work that gives way to them."""

    def __init__(self, source: ModelSpec) -> None:
        self._source = source
        self._model: Model | None = None
        self._load_failure, self._failed_at = "", 0.0
        self._resting_until = 0.0  # after a service's refusal, and 0 once it has answered again
        self._start_idle()
        forks.in_child(self, _Lane._start_idle)

    def _start_idle(self) -> None:
        if self._source.is_local:
            name, threads, threads_behind = _LOCAL_THREAD, CORES, 1  # one step of documents takes every core
        else:
            name, threads_behind = "esfusion-model", THREADS_BEHIND
            threads = SERVICE_THREADS if self._source.url else FUNCTION_THREADS
        self._searches = _Queue(self._run, threads, MAX_QUEUED, name)
        self._behind = _Queue(self._run, threads_behind, MAX_QUEUED_BEHIND, name)
        self._loading, self._trying_again = threading.Lock(), threading.Lock()

    def load(self) -> Model:
        with self._loading:
            if self._model is not None:
                return self._model
            if not self._load_failure or time.monotonic() - self._failed_at >= RELOAD_SECONDS:
                try:
                    self._model = _load(self._source)
                    return self._model
                except EsfusionError as error:
                    self._load_failure, self._failed_at = str(error), time.monotonic()
            raise Failure(f"is not available: {self._load_failure}")

    def add(self, job: ModelTask) -> None:
        (self._searches if job.is_for_a_search else self._behind).add(job)

    def _run(self, job: ModelTask) -> list[Any] | EsfusionError:
        """Errors are returned, not raised, so that none is chained to an exception that quotes the query."""
        try:
            model = self.load()
            job.time_left()
            return model(job.step, job.time_left) if job.is_for_a_search else self._run_behind(model, job)
        except Failure as failure:
            if isinstance(failure, Busy) and failure.wait is not None:
                job.retry_after, self._resting_until = failure.wait, time.monotonic() + failure.wait
            return _error(job.spec, str(failure))
        except BaseException as error:  # even a function's sys.exit() must not cost a thread
            if isinstance(error, TimeoutError) and job.remaining() <= 0:
                return timed_out(job.spec)
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            return _error(job.spec, f"raised {type(error).__name__} in {frame.f_code.co_name}, line {line}")

    def _run_behind(self, model: Model, job: ModelTask) -> list[Any]:
        """Runs a step batch by batch, each after the searches. Its timeout is for one batch, and not for its wait."""

        def next_batch() -> float:
            job.time_left()
            job.allow(job.spec.timeout + GIVE_WAY_SECONDS)
            self._behind.renew_deadlines()
            self._searches.idle.wait(GIVE_WAY_SECONDS)
            return job.time_left()

        if self._source.is_local:  # it asks for the time before each text
            return model(job.step, next_batch)
        results = []
        for start in range(0, len(job.step.texts), BATCH):
            step = replace(job.step, texts=job.step.texts[start : start + BATCH])
            for tries_left in reversed(range(_TRIES_WHEN_ASKED_TO_WAIT)):
                # Until a service that refused has answered again, it gets one batch at a time.
                with self._trying_again if self._resting_until else nullcontext():
                    self._rest(job)
                    next_batch()
                    rested = self._resting_until
                    try:
                        results += model(step, job.time_left)
                        if self._resting_until == rested:  # no other batch was refused meanwhile
                            self._resting_until = 0.0
                        break
                    except Busy as busy:
                        if busy.wait is None or not tries_left:
                            raise
                        self._resting_until = time.monotonic() + busy.wait
        return results

    def _rest(self, job: ModelTask) -> None:
        """Sits out the wait that the service has asked for, if the job has the time."""
        while (wait := self._resting_until - time.monotonic()) > 0:
            if wait >= job.remaining():
                raise Busy(f"has asked for a wait, of which {wait:.1f} s remain", wait)
            time.sleep(wait)
