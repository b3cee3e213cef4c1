"""One process that serves requests, on uvicorn, and the limits on a caller's connection."""

import asyncio
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast
from urllib.parse import quote

import httptools
import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from esfusion.config import Config
from esfusion.errors import EsfusionError, OverLimit
from esfusion.proxy import logs, metrics
from esfusion.proxy.app import Proxy
from esfusion.proxy.exchange import SLOWEST_RATE, head_too_large, overloaded, too_slow
from esfusion.proxy.traffic import Traffic
from esfusion.wire import dumps

_MOST_PIPELINED = 100  # requests that wait behind an open one
_LONGEST_URL = 2**16 - 1  # the parser's limit
_ASCII = bytes(range(128))
log = logging.getLogger("esfusion")


class Connection(HttpToolsProtocol):
    """The application's state has `config`, a function. A request's state gains `connection` and `arrived`."""

    on_lost: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._in_head = self._between = True
        self._unused = 0  # bytes since the last that ended a head or were part of a body
        self._head_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._deaf = False  # the requests so far are answered, and then it closes
        self._await_head()
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # or the kernel's buffer would hide how much a slow caller reads
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**14)

    @property
    def _config(self) -> Config:
        return cast(Config, self.app_state["config"]())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, its timer would keep this object for an hour
        for timer in (self._head_timer, self._write_timer):
            if timer:
                timer.cancel()
        if self.on_lost:
            self.on_lost()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head, self._between = True, False
        self.scope["state"]["connection"] = self

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if len(self.url) > _LONGEST_URL:
            raise head_too_large(_LONGEST_URL)
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise overloaded("in_flight", "too many requests wait on one connection")
        self._in_head, self._unused = False, 0
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        super().on_headers_complete()
        self.headers = []  # for trailers, which must not pass for headers

    def on_body(self, body: bytes) -> None:
        self._unused = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_head:
            super().on_message_complete()
            self._between = self.scope["state"]["arrived"] = True
            if not self.pipeline:  # a large body paused it, and only reading shows that the caller has left
                self.flow.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return None
        self._unset_keepalive_if_required()
        self._unused += len(data)
        if self._between and not (line := data[: data.find(b"\n") + 1]).isascii():
            data = quote(line, _ASCII).encode() + data[len(line) :]  # the engines take such a URL, and people type them
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError as error:
                cause = error.__context__
                return self._refuse(cause if isinstance(cause, OverLimit) else EsfusionError("this is not valid HTTP"))
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(EsfusionError("esfusion makes no tunnels"))
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
        if self._unused > (most := self._config.limits.head_bytes):
            self._refuse(head_too_large(most))
        elif self._in_head and not self._head_timer:
            self._await_head()
        return None

    def _head_without_upgrade(self) -> bytes:
        """Returns the request's head without its offer to upgrade.

        Java's HTTP client offers HTTP/2 with each request, and the parser would take the body for that protocol.
        """
        line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([line, *(b"%s: %s" % pair for pair in self.headers if pair[0] != b"upgrade"), b"", b""])

    def _await_head(self) -> None:
        self._head_timer = self.loop.call_later(self._config.timeouts.caller, self._head_is_late)

    def _head_is_late(self) -> None:
        if self.cycle and not self.cycle.response_complete:  # it waits behind an earlier request
            self._await_head()
        elif self.scope:
            self._refuse(too_slow("sending its request's headers"))
        else:  # a connection that was never used
            self.transport.close()

    def _refuse(self, error: EsfusionError) -> None:
        if isinstance(error, OverLimit):
            metrics.watch(error)
        self._deaf, is_open = True, self.cycle and not self.cycle.response_complete
        if is_open and not self.cycle.more_body:  # an earlier request is whole, and may be with the cluster
            self.cycle.keep_alive = False
            return
        if not (is_open and (self.cycle.response_started or self.pipeline)):
            body = dumps(error.body())
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _await_reader(self) -> None:
        seconds = self._config.timeouts.caller
        due = self.transport.get_write_buffer_size() - seconds * SLOWEST_RATE
        self._write_timer = self.loop.call_later(seconds, self._check_reader, due)

    def _check_reader(self, due: float) -> None:
        if self.transport.get_write_buffer_size() <= due:
            self._await_reader()
        else:
            metrics.watch(too_slow("reading its response"))
            self.transport.abort()  # `close` would wait for it to read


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
