"""Decides whether a config may take the running one's place.

A reload can find a file that is still being written, or one from a broken template. Such a file is often valid, so
nothing that protects the cluster is given up because a file does not mention it.
"""

from collections.abc import Iterator
from pathlib import Path

from esfusion.config import Config
from esfusion.config.file import load_config
from esfusion.errors import EsfusionError, SettingError
from esfusion.proxy.traffic import Traffic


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
