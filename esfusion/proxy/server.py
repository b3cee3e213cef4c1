"""Runs the proxy: its socket, its signals and its reloads."""

import logging
import os
import queue
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from esfusion.config import Config
from esfusion.errors import EsfusionError
from esfusion.proxy.logs import log_refused_reload, start_logging
from esfusion.proxy.reloading import check_reload
from esfusion.proxy.supervisor import Supervisor
from esfusion.proxy.traffic import Traffic
from esfusion.proxy.worker import Worker

log = logging.getLogger("esfusion")


def serve(
    config: Config,
    workers: int = 1,
    listening: Callable[[str], None] | None = None,
    reload: Callable[[], Config] | None = None,
) -> None:
    """Serves until Ctrl-C or SIGTERM. `listening` is told the proxy's URL, and SIGHUP calls `reload`."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise EsfusionError(f"cannot listen on {config.host}:{config.port}: {error.strerror}") from error
    with listener, ExitStack() as stack:

        def on(number: int, handler: Callable[..., None]) -> None:
            stack.callback(signal.signal, number, signal.signal(number, handler))

        hangups = queue.SimpleQueue[int]()  # the one queue that a signal handler may use
        if reload and sys.platform != "win32":  # before the models load, or a reload would end the process
            on(signal.SIGHUP, lambda number, _: hangups.put(number))
        address = listener.getsockname()[:2]
        _refuse_loop(config, address)
        traffic = Traffic(config)  # what does not load is reported here, and not by each worker
        start_logging(logging.INFO if reload else logging.WARNING)
        _allow_many_sockets()
        reloads = _reloads(config, address, reload or (lambda: config), hangups)
        server = Supervisor(config, workers, reloads) if workers > 1 else Worker(traffic, reloads)

        def stop(*_: object) -> None:
            if not server.should_exit:
                return server.stop()
            if isinstance(server, Supervisor):
                server.kill()
                sys.exit(1)
            os._exit(1)

        on(signal.SIGINT, stop)
        on(signal.SIGTERM, stop)
        if listening:
            host = f"[{config.host}]" if family == socket.AF_INET6 else config.host
            listening(f"{'https' if config.tls else 'http'}://{host}:{address[1]}")
        server.run([listener])
        log.info("stopped")


def _reloads(
    running: Config, address: tuple[str, int], reload: Callable[[], Config], hangups: queue.SimpleQueue[int]
) -> Iterator[Config | None]:
    """Yields, for each SIGHUP, a config that is known to work, or None."""
    while hangups.get():
        config = None
        try:
            new = reload()
            check_reload(running, new)
            _refuse_loop(new, address)
            config = running = new
        except Exception as error:
            log_refused_reload(error)
        yield config


def _allow_many_sockets() -> None:
    """Raises the limit on open files. Each request in flight takes two or more, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else hard), hard))


def _refuse_loop(config: Config, address: tuple[str, int]) -> None:
    local = ("localhost", "127.0.0.1", "::1")
    for url in config.upstream:
        node = urlsplit(url)
        same_host = node.hostname == config.host or (node.hostname in local and address[0] in (*local, "0.0.0.0", "::"))
        if same_host and node.port == address[1]:
            raise EsfusionError(f"upstream: {url} is the proxy's own address; give the cluster's")
