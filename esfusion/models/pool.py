"""Runs models in the background, so that a slow or broken one costs only the searches that ask for it."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from esfusion import forks
from esfusion.config.models import EmbedderSpec, ModelSpec, RerankerSpec
from esfusion.errors import EsfusionError
from esfusion.models import rerankers
from esfusion.models.base import Failure, TimeLeft

MAX_QUEUED = 64  # for each model
# One run of a local model already uses every core.
LOCAL_THREADS, FUNCTION_THREADS, SERVICE_THREADS = 1, 4, 16
# A failed load may have been a failed download: worth another try, but not one for each search.
RELOAD_SECONDS = 30.0
EXIT_SECONDS, FORK_SECONDS = 5.0, 30.0

Model = Callable[[str, list[str], TimeLeft], list[float]]
_LOCAL_THREAD = "esfusion-local-model"
_exiting = threading.Event()


@atexit.register
def _stop_local_runs() -> None:
    """The process aborts if a thread is inside onnxruntime as Python ends, so the current batch is waited for."""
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

    def submit(self, spec: ModelSpec, query: str, texts: list[str]) -> Future[list[float]]:
        """A reranker's score for each text, or an embedder's vector for the query.

        It never blocks or raises: a failure is the future's EsfusionError.
        Wait at most `spec.timeout`, then cancel the future. It can be cancelled until it is done.
        """
        job = _Job(spec, query, list(texts), time.monotonic() + spec.timeout)
        if texts:
            self._lane(spec).add(job)
        else:
            job.finish([])
        return job.future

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


@dataclass(slots=True, eq=False, repr=False)
class _Job:
    spec: ModelSpec
    query: str
    texts: list[str]
    deadline: float
    future: Future[list[float]] = field(default_factory=Future)

    def remaining(self) -> float:
        return 0 if self.future.cancelled() or _exiting.is_set() else self.deadline - time.monotonic()

    def time_left(self) -> float:
        if (seconds := self.remaining()) <= 0:
            raise TimeoutError
        return seconds

    def finish(self, outcome: list[float] | EsfusionError) -> None:
        # The future is pending until now, which lets a caller cancel work that has begun.
        if self.future.set_running_or_notify_cancel():
            if isinstance(outcome, EsfusionError):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class _Lane:
    """One model, with its own queue and threads."""

    def __init__(self, source: ModelSpec) -> None:
        self._source = source
        self._thread_name = _LOCAL_THREAD if source.is_local else "esfusion-model"
        self._model: Model | None = None
        self._load_failure, self._failed_at = "", 0.0
        self._start_idle()
        forks.in_child(self, _Lane._start_idle)

    def _start_idle(self) -> None:
        source = self._source
        self._queue: deque[_Job] = deque()
        self._free = LOCAL_THREADS if source.is_local else SERVICE_THREADS if source.url else FUNCTION_THREADS
        self._lock = threading.Lock()  # guards the two above, and is never held for long
        self._loading = threading.Lock()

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

    def add(self, job: _Job) -> None:
        with self._lock:
            # Cleared here as well, because hung threads never come back for them.
            stale = [queued for queued in self._queue if queued.remaining() <= 0]
            for queued in stale:
                self._queue.remove(queued)
            start, full = self._free > 0, len(self._queue) >= MAX_QUEUED
            if start:
                self._free -= 1
            elif not full:
                self._queue.append(job)
        for queued in stale:
            queued.finish(timed_out(queued.spec))
        if not (self._start(job) if start else not full):
            cause = "is overloaded: too many searches are waiting for it"
            job.finish(_error(job.spec, cause, 429, "rejected_execution_exception"))

    def _start(self, job: _Job) -> bool:
        try:
            # Not an executor's threads, which the interpreter waits for at exit.
            threading.Thread(target=self._work, args=(job,), name=self._thread_name, daemon=True).start()
        except RuntimeError:  # the system has no thread to give
            with self._lock:
                self._free += 1
            return False
        return True

    def _work(self, job: _Job) -> None:
        while True:
            job.finish(self._run(job))
            with self._lock:
                if not self._queue:
                    self._free += 1
                    return
                job = self._queue.popleft()

    def _run(self, job: _Job) -> list[float] | EsfusionError:
        """Errors are returned, not raised, so that none is chained to an exception that quotes the query."""
        try:
            model = self.load()
            job.time_left()
            return model(job.query, job.texts, job.time_left)
        except Failure as failure:
            return _error(job.spec, str(failure))
        except BaseException as error:  # even a function's sys.exit() must not cost a thread
            if isinstance(error, TimeoutError) and job.remaining() <= 0:
                return timed_out(job.spec)
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            return _error(job.spec, f"raised {type(error).__name__} in {frame.f_code.co_name}, line {line}")
