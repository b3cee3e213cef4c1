"""What the clients share: a Python call's arguments in the form that the search plan takes, and its connections."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl

import urllib3

from esfusion.config import Config
from esfusion.engines.dialect import Engine
from esfusion.responses import parser_for
from esfusion.routing import Forwarded, Fuser, search_endpoint
from esfusion.routing.writes import write_call
from esfusion.search.index_info import LIKELY_ENGINE
from esfusion.wire import OUR_HEADERS, Plan, Reply, Request, dumps, loads, takes_lines

ConfigSource = Config | str | os.PathLike[str] | None


def make_fuser(fusion: Any, config: ConfigSource, engine: type[Engine] | None = None) -> Fuser:
    """`engine` is the kind that the client was made for."""
    if config is not None and not isinstance(config, Config):
        from esfusion.config.file import load_config

        config = load_config(config)
    fuser = Fuser(config or Config(), fusion)
    if engine:
        fuser.memory.of({}).put(LIKELY_ENGINE, engine)
    return fuser


def plan_call(
    fuser: Fuser, method: str, url: str, params: Any, headers: Mapping[str, Any], body: Any, serializer: Any
) -> Plan[Reply | Forwarded] | None:
    """`serializer` is the client's own, so a body means just what it would without esfusion."""
    path, _, query = url.partition("?")
    endpoint = search_endpoint(method, path)
    if not (endpoint or fuser.embeds_writes):
        return None
    texts = dict(parse_qsl(query, keep_blank_values=True))
    texts |= {key: _text(value) for key, value in (params or {}).items() if value is not None}
    lowered = {str(name).lower(): _text(value) for name, value in headers.items()}
    if endpoint:
        return fuser.plan(endpoint, texts, _encode_body(path, body, serializer), lowered)
    call = write_call(fuser, method, path, texts, lowered)
    return call.plan(method, path, _encode_body(path, body, serializer)) if call else None


def is_search(method: str, url: str) -> bool:
    return search_endpoint(method, url.partition("?")[0]) is not None


def _encode_body(path: str, body: Any, serializer: Any) -> bytes:
    if takes_lines(path) and not isinstance(body, str | bytes | None):
        return b"".join(_encode(line, serializer).rstrip(b"\n") + b"\n" for line in body)
    raw = _encode(body, serializer)
    # The official clients end a bulk's last line.
    return raw + b"\n" if path.endswith("_bulk") and not raw.endswith(b"\n") else raw


def is_ours(header: Any) -> bool:
    return str(header).lower().startswith(OUR_HEADERS)


def without_ours(headers: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (headers or {}).items() if not is_ours(name)}


class Deadline:
    """Makes a client's timeout cover all of a search's requests, as it covers the one request of any other search."""

    def __init__(self, timeout: Any, retries: int, *, is_shared: bool) -> None:
        """`retries` counts those that the client makes after a timeout, each of which has that much time again."""
        self._timeout = timeout
        # Each request of a write has the whole timeout, so that a slow model cannot fail it.
        is_shared = is_shared and isinstance(timeout, int | float)
        self._end = time.monotonic() + timeout * (1 + retries) if is_shared else None

    @property
    def next_timeout(self) -> Any:
        # With no time left the request fails at once, with the client's own exception.
        return self._timeout if self._end is None else min(self._timeout, max(self._end - time.monotonic(), 1e-6))


class Feedback:
    """What both kinds of client add to the official API."""

    _fuser: Fuser

    def feedback(
        self,
        search_id: str,
        id: str | None = None,
        index: str | None = None,
        *,
        event: str = "click",
        value: float | Decimal | None = None,
        event_id: str | int | None = None,
    ) -> None:
        """Logs a click on a hit of an experiment's search, or another event such as a purchase and its value.

        An event that is sent again with the same `event_id` counts once. It does not wait, so async clients do not
        await it.
        """
        about = {"event": event, "value": float(value) if isinstance(value, Decimal) else value, "event_id": event_id}
        self._fuser.feedback({"search_id": search_id, "id": id, "index": index, **about})


@functools.cache
def with_mixin(mixin: Any, base: Any) -> type:
    """The class for a wrapped copy of a client, which may be the application's own subclass."""
    return base if issubclass(base, mixin) else type(base.__name__, (mixin, base), {"__module__": mixin.__module__})


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return value.decode() if isinstance(value, bytes) else str(value)


def _encode(body: Any, serializer: Any) -> bytes:
    # An official serializer writes plain JSON values as they are, only ten times more slowly.
    if isinstance(body, dict) and type(serializer).__module__.startswith(("elastic", "opensearchpy")):
        with suppress(TypeError, ValueError, RecursionError):
            if loads(quick := dumps(body)) == body:
                return quick
    text = b"" if body is None else body if isinstance(body, str | bytes) else serializer.dumps(body)
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


class _Parser:
    """Lets an official transport read the replies to esfusion's own requests with the quicker parser."""

    def __init__(self, theirs: Any, parse: Callable[[bytes], Any]) -> None:
        self._theirs, self._parse = theirs, parse

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def loads(self, data: bytes | str, mimetype: str | None = None) -> Any:
        try:
            return self._parse(data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data)
        except ValueError:
            return self._theirs.loads(data, mimetype)


@functools.cache
def _view_class(base: Any, attribute: str, parse: Callable[[bytes], Any]) -> type:
    return type(base.__name__, (base,), {attribute: property(lambda self: _Parser(vars(self)[attribute], parse))})


def transport_for(transport: Any, attribute: str, request: Request) -> Any:
    """The same transport, with all of its state, but another parser under `attribute`."""
    if attribute not in vars(transport):
        return transport
    view: Any = object.__new__(_view_class(transport.__class__, attribute, parser_for(request)))
    view.__dict__ = vars(transport)
    return view


def empty_pool(pool: urllib3.HTTPConnectionPool) -> None:
    """Forgets a pool's connections in a forked child, without a word to the server, since the parent still uses them.

    The search that loads a model before a server forks leaves one. Children that shared it would mix up their answers.
    """
    if pool.pool is not None:
        size = pool.pool.maxsize
        pool.pool = pool.QueueCls(size)
        for _ in range(size):
            pool.pool.put(None)  # a place for a connection


def drop_connections(nodes: Iterable[Any]) -> None:
    """Empties the pools of an official sync client's nodes, which use either urllib3 or requests."""
    for node in nodes:
        if isinstance(getattr(node, "pool", None), urllib3.HTTPConnectionPool):
            empty_pool(node.pool)
        for adapter in getattr(getattr(node, "session", None), "adapters", {}).values():
            adapter.close()  # it makes new pools as they are needed
