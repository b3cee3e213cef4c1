"""Keeps several workers running on one socket, and hands each the last good config."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from uvicorn.config import STARTUP_FAILURE

from esfusion.config import Config
from esfusion.errors import EsfusionError

log = logging.getLogger("esfusion")
_CHECK_SECONDS = 0.2  # also the least wait before a worker is replaced
_RETRY_SECONDS = 10


class Supervisor:
    def __init__(self, config: Config, count: int, reloads: Iterable[Config | None]) -> None:
        self._config, self._count, self._reloads = config, count, reloads
        self._workers: dict[BaseProcess, Connection] = {}
        self._lock = threading.Lock()  # so that a new worker misses no reload
        self._start_at = 0.0
        self._refused = False  # the last reload
        self.should_exit = False

    def stop(self) -> None:
        self.should_exit = True

    def kill(self) -> None:
        for process in list(self._workers):
            process.kill()
            process.join()

    def run(self, sockets: list[socket.socket]) -> None:
        with tempfile.TemporaryDirectory(prefix="esfusion-metrics-") as folder:
            self._fill_up(sockets[0], folder)
            threading.Thread(target=self._follow, daemon=True).start()
            while not self.should_exit:
                with self._lock:
                    self._fill_up(sockets[0], folder)
                time.sleep(_CHECK_SECONDS)
            sockets[0].close()  # or it would go on taking connections that no worker accepts
            with self._lock:
                for pipe in self._workers.values():
                    pipe.close()
            for process in self._workers:
                process.join()

    def _fill_up(self, listener: socket.socket, folder: str) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        for process in [each for each in self._workers if not each.is_alive()]:
            log.error("worker %s ended with status %s, and is replaced", process.pid, process.exitcode)
            self._workers.pop(process).close()
            mark_process_dead(process.pid, folder)  # type: ignore[no-untyped-call]
            if process.exitcode == STARTUP_FAILURE:  # a file that the config names has changed
                self._start_at = time.monotonic() + _RETRY_SECONDS
                if not self._workers:  # holding the port would only keep callers waiting
                    raise EsfusionError("no worker can start; the log says why")
        while len(self._workers) < self._count and time.monotonic() >= self._start_at:
            self._start(listener, folder)

    def _start(self, listener: socket.socket, folder: str) -> None:
        context = multiprocessing.get_context("spawn")
        theirs, ours = context.Pipe(duplex=False)
        with theirs:
            process = context.Process(target=_work, args=(self._config, listener, theirs, folder, log.level))
            process.start()
        self._workers[process] = ours
        if self._refused:
            ours.send(None)

    def _follow(self) -> None:
        for config in self._reloads:
            with self._lock:
                self._config, self._refused = config or self._config, config is None
                for pipe in self._workers.values():
                    with suppress(OSError):  # it has ended, and the next starts with this config
                        pipe.send(config)


def _work(config: Config, listener: socket.socket, pipe: Connection, folder: str, level: int) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # the library reads it as it is imported
    from esfusion.proxy.worker import work

    work(config, listener, _received(pipe), level)


def _received(pipe: Connection) -> Iterator[Config | None]:
    """Ends when the parent closes the pipe, which the kernel sees to however the parent ends."""
    with suppress(EOFError):
        while True:
            yield pipe.recv()
