"""Runs the proxy: its socket, its signals and its reloads.

A reload can find a file that is still being written, or one from a broken template. Such a file is often valid, so
nothing that protects the cluster is given up because a file does not mention it.
"""

import logging
import os
import queue
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from esfusion.config import Config
from esfusion.config.file import load_config
from esfusion.errors import EsfusionError, SettingError
from esfusion.proxy.logs import log_refused_reload, start_logging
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


class ConfigFile:
    """A config file that is read more than once."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)
        self._known_lines: set[bytes] = set()
        self._last_line = b""  # empty if the file ended with a line break

    def load(self) -> Config:
        """Reads the file, unless it is being written or was cut off inside a line."""
        text = self._text()
        config = load_config(self._path)
        if self._text() != text:
            raise EsfusionError(f"{self._path} changed while it was being read")
        lines = [line.rstrip() for line in text.split(b"\n")]
        if self._is_cut_off(lines[-1]):
            raise EsfusionError(f"{self._path} seems cut off. If its last line is whole, end it with a line break")
        self._known_lines.update(lines)
        self._last_line = lines[-1]
        return config

    def _is_cut_off(self, last: bytes) -> bool:
        """Tells whether a config may have been cut off in its last value.

        What is left of a password, of the name of its variable or of an address is still a valid value.
        """
        if not (last and self._known_lines) or last == self._last_line:
            return False
        is_inside_a_variable = b"${" in last.rpartition(b"}")[2]
        return is_inside_a_variable or any(line != last and line.startswith(last) for line in self._known_lines)

    def _text(self) -> bytes:
        try:
            return self._path.read_bytes() if self._path.is_file() else b""  # a pipe can be read only once
        except OSError:  # `load_config` says why
            return b""


def check_reload(running: Config, new: Config) -> None:
    """Raises an error if `new` needs a restart, does not load, or gives something up by leaving it out."""
    if running.stated and not new.stated:
        raise EsfusionError("the file is empty. To ask for every default, write `version: 1` in it")
    if (new.host, new.port) != (running.host, running.port):
        raise SettingError(("listen",), "changes only with a restart")
    if _tls_kind(new) != _tls_kind(running):
        problem = "a reload renews its files, but only a restart adds or drops it or its `client_ca`"
        raise SettingError(("tls",), problem)
    Traffic(new)
    if left_out := list(_left_out(running, new)):
        keys = ", ".join(f"`{key}`" for key in left_out)
        raise EsfusionError(f"the file leaves out {keys}. A reload can change those, but only a restart drops them")


def _tls_kind(config: Config) -> str:
    if config.tls is None:
        return "none"
    return "mutual" if config.tls.client_ca else "server"


def _left_out(running: Config, new: Config) -> Iterator[str]:
    """Yields each protecting key that is in use, and that `new` would put back to its default."""
    if running.users and not new.users:
        yield "users"
    if new.upstream != running.upstream and "upstream" not in new.stated:
        yield "upstream"
    if running.upstream_tls.ca and not new.upstream_tls.ca and new.upstream_tls.verify:
        yield "upstream_tls.ca"
    if running.upstream_tls.cert and not new.upstream_tls.cert:
        yield "upstream_tls.cert"
    if running.sigv4 and not new.sigv4:
        yield "sigv4"
    if running.sigv4 and new.sigv4 and new.sigv4.service != running.sigv4.service and "sigv4.service" not in new.stated:
        yield "sigv4.service"
    if running.playground is False and new.playground is None:
        yield "playground"
