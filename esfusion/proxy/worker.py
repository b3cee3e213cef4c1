"""One process that serves requests, on uvicorn."""

import asyncio
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE

from esfusion.config import Config
from esfusion.errors import EsfusionError
from esfusion.proxy import logs, metrics
from esfusion.proxy.app import Proxy
from esfusion.proxy.connection import Connection
from esfusion.proxy.traffic import Traffic

log = logging.getLogger("esfusion")


class Worker(uvicorn.Server):
    """Serves until `stop`. Whoever runs it handles the signals."""

    def __init__(self, traffic: Traffic, reloads: Iterable[Config | None]) -> None:
        """Sets up a worker. `reloads` yields each new config, or None for a refused one. If it ends, so does this."""
        logs.start_tracing()
        self._proxy, self._reloads = Proxy(traffic), reloads
        settings = uvicorn.Config(
            self._proxy,
            http=Connection,
            interface="asgi3",
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,  # a URL can hold a query
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # The engines never close an idle connection, so their clients do not expect it.
            timeout_keep_alive=3600,
            ssl_context_factory=(lambda *_: self._tls()) if traffic.tls else None,
        )
        super().__init__(settings)

    def _tls(self) -> ssl.SSLContext:
        def use_latest(connection: Any, *_: object) -> None:
            connection.context = self._proxy.traffic.tls

        context = self._proxy.traffic.tls
        assert context
        context.sni_callback = use_latest  # it is called for every handshake
        return context

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def stop(self, *_: object) -> None:
        self.should_exit = self._proxy.stopping = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # Loading a model takes seconds, in which the old config goes on serving.
        threading.Thread(target=self._follow, args=(asyncio.get_running_loop(),), daemon=True).start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timeouts = self._proxy.traffic.config.timeouts
        self.config.timeout_lame_duck = timeouts.notice  # type: ignore[assignment]
        self.config.timeout_graceful_shutdown = timeouts.drain  # type: ignore[assignment]
        await super().shutdown(sockets)

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        for config in self._reloads:
            try:
                if config is None:
                    metrics.RELOADED.set(0)
                elif not self.should_exit:
                    asyncio.run_coroutine_threadsafe(self._proxy.switch_to(Traffic(config)), loop).result()
                    log.info("reloaded the config")
            except Exception as error:  # a file has changed since it was checked
                metrics.RELOADED.set(0)
                logs.log_refused_reload(error)
        self.stop()


def work(config: Config, listener: socket.socket, reloads: Iterable[Config | None], level: int) -> None:
    """Runs one of several workers. Ctrl-C reaches all of them, and their parent counts the signals."""
    logs.start_logging(level)
    try:
        worker = Worker(Traffic(config), reloads)
    except EsfusionError as error:
        log.error("a worker cannot start: %s", error)
        sys.exit(STARTUP_FAILURE)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, worker.stop)
    worker.run([listener])
