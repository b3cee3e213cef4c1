"""Runs the proxy on uvicorn."""

import functools
import signal
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

import uvicorn
from uvicorn.supervisors import Multiprocess

from esfusion.config import Config
from esfusion.errors import EsfusionError
from esfusion.proxy.app import Proxy


def serve(config: Config, workers: int = 1, listening: Callable[[str], None] | None = None) -> None:
    """Serves until Ctrl-C or SIGTERM, and lets open requests finish. `listening` is told the proxy's URL."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise EsfusionError(f"cannot listen on {config.host}:{config.port}: {error.strerror}") from error
    with listener:
        _refuse_loop(config, listener)
        Proxy(config)  # a model or plugin that does not load is reported here, and not by each worker
        settings = uvicorn.Config(
            functools.partial(Proxy, config),
            factory=True,
            workers=workers,
            interface="asgi3",
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,  # a URL can hold a query
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # The engines never close an idle connection, so their clients do not expect it.
            timeout_keep_alive=3600,
            timeout_graceful_shutdown=30,
        )
        if listening:
            host = f"[{config.host}]" if family == socket.AF_INET6 else config.host
            listening(f"http://{host}:{listener.getsockname()[1]}")
        if workers > 1:
            Multiprocess(settings, sockets=[listener]).run()
            return
        # uvicorn raises the signal again once it has stopped.
        before = {each: signal.signal(each, lambda *_: None) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            uvicorn.Server(settings).run([listener])
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)


def _refuse_loop(config: Config, listener: socket.socket) -> None:
    upstream = urlsplit(config.upstream)
    address, port = listener.getsockname()[:2]
    local = ("localhost", "127.0.0.1", "::1")
    same_host = upstream.hostname == config.host or (
        upstream.hostname in local and address in (*local, "0.0.0.0", "::")
    )
    if same_host and upstream.port == port:
        raise EsfusionError(f"upstream: {config.upstream} is the proxy's own address; give the cluster's")
