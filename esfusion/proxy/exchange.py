"""One caller's request and its response, over plain ASGI."""

import asyncio
import gzip
import io
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote

import msgspec

from esfusion.config import Config
from esfusion.errors import EsfusionError, OverLimit
from esfusion.wire import JSON, OUR_HEADERS, OUTCOME_HEADER, Reply, dumps

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]
RawHeaders = list[tuple[bytes, bytes]]

VENDOR = "application/vnd.elasticsearch+"
# These are about one connection, so a proxy does not pass them on.
HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
SLOWEST_RATE = 1024  # bytes a second. A caller that keeps up this much is never too slow
NO_TIMEOUT = nullcontext()  # a timer costs a forwarded request a few percent of its time
_WORTH_COMPRESSING = 1024


class CallerLeft(Exception):
    """The caller hung up before its request was whole."""


def too_slow(doing: str) -> OverLimit:
    return OverLimit("timeouts.caller", f"the caller took too long over {doing}", 408, "timeout_exception")


def head_too_large(most: int) -> OverLimit:
    return OverLimit("limits.head_bytes", f"a request's URL and headers may be at most {most:,} bytes", 431)


def overloaded(limit: str, problem: str) -> OverLimit:
    return OverLimit(f"limits.{limit}", f"{problem}; try again shortly", 429, "rejected_execution_exception")


@dataclass(slots=True)
class Load:
    """What one worker's open requests add up to."""

    requests: int = 0
    scrapes: int = 0  # those of them that ask for the metrics
    held_bytes: int = 0


class Exchange:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, send: Send, config: Config, load: Load) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["raw_path"].decode("latin-1")
        self.query: str = scope["query_string"].decode("latin-1")
        pairs = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in scope["headers"]]
        self.headers = dict(pairs)
        private = {"host", "expect", *self.headers.get("connection", "").lower().replace(",", " ").split()}
        kept = (pair for pair in pairs if pair[0] not in HOP_BY_HOP and pair[0] not in private)
        self.passed_on = [pair for pair in kept if not pair[0].startswith(OUR_HEADERS)]
        self.scheme: str = scope["scheme"]
        self.head_bytes = len(self.path) + len(self.query) + sum(len(name) + len(value) for name, value in pairs)
        self.outcome: str | None = None  # of a forwarded search, for the response's header
        self.status: int | None = None  # once the response has begun
        self.ended = False  # the response is whole
        self.lingers = False  # the response is whole, but the caller is still sending its request
        self.route = "forwarded"  # or "fused", "embedded" or "own"
        self.notes: dict[str, Any] = {}  # for the access log
        self.held_bytes = 0
        self._config, self._load, self._state = config, load, scope["state"]
        self._patience = config.timeouts.caller
        self._receive, self._send = receive, send
        self._held = b""
        self._more, self._asked = True, False

    @property
    def params(self) -> dict[str, str]:
        return dict(parse_qsl(self.query, keep_blank_values=True))

    @property
    def uses_vendor_types(self) -> bool:
        return VENDOR in self.headers.get("accept", "") or VENDOR in self.headers.get("content-type", "")

    def require_json(self) -> None:
        """Raises unless the body is declared as JSON, so that a form on some web page cannot send the request."""
        media_type = self.headers.get("content-type", "")
        if "json" not in media_type.partition(";")[0]:
            raise EsfusionError(f"Content-Type header [{media_type}] is not supported; send {JSON}", status=406)

    async def _next(self) -> bytes:
        started, self._asked = time.monotonic(), True
        try:
            async with NO_TIMEOUT if "arrived" in self._state else asyncio.timeout(self._patience):
                message = await self._receive()
        except TimeoutError:
            raise too_slow("sending its request's body") from None
        if message["type"] == "http.disconnect":
            raise CallerLeft
        self._more = message.get("more_body", False)
        data = bytes(message.get("body", b""))
        left = self._patience - (time.monotonic() - started) + len(data) / SLOWEST_RATE
        self._patience = min(left, self._config.timeouts.caller)
        return data

    def _keep(self, data: bytes) -> bytes:
        """Counts bytes that stay in memory until the request ends. One request alone is never too much."""
        self.held_bytes += len(data)
        self._load.held_bytes += len(data)
        if data and self._load.held_bytes > max(self._config.limits.buffered_bytes, self.held_bytes):
            raise overloaded("buffered_bytes", "esfusion holds too many large requests")
        return data

    async def _read_ahead(self, limit: int) -> bytes:
        chunks, size = [self._held], len(self._held)
        while self._more and size <= limit:
            chunks.append(self._keep(await self._next()))
            size += len(chunks[-1])
        self._held = b"".join(chunks)
        return self._held

    async def hold(self, limit: int) -> tuple[bytes, bool]:
        """Reads ahead up to about `limit` bytes. Returns them decompressed, and whether that is the whole body."""
        data, intact = await self._read_ahead(limit), True
        if data and self.headers.get("content-encoding", "identity").lower() != "identity":
            data, intact = inflated(data, limit + 1)
            self._keep(data)
            # The engines answer this by closing the connection.
            if not (intact or self._more or len(data) > limit) and self.headers["content-encoding"] == "gzip":
                raise EsfusionError("the request's body is not valid gzip", kind="parse_exception")
        return data, intact and not self._more and len(data) <= limit

    async def whole_body(self, limit: int) -> bytes | None:
        """Returns the body as it was sent, or None if it is longer than `limit`."""
        data = await self._read_ahead(limit)
        return data if len(data) <= limit else None

    async def body(self) -> bytes | AsyncIterator[bytes] | None:
        """Returns the body as it was sent: whole if it has all come, else as a stream."""
        if self._more and not self._held:
            self._held = await self._next()
        return self.stream() if self._more else self._held or None

    async def stream(self) -> AsyncIterator[bytes]:
        """Yields the body as it was sent, beginning with what was read ahead."""
        first, self._held = self._held, b""
        yield first
        while self._more:
            yield await self._next()

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        headers, due = list(headers), {}
        if self.outcome and status not in (401, 403):  # a stranger learns nothing of the rules
            headers.append((OUTCOME_HEADER.encode(), self.outcome.encode()))
        # Elasticsearch's clients refuse a server that does not say this, and OpenSearch never does.
        if "x-elastic-client-meta" in self.headers or self.uses_vendor_types:
            due[b"x-elastic-product"] = b"Elasticsearch"
        if "x-opaque-id" in self.headers:  # the engines send it back
            due[b"x-opaque-id"] = self.headers["x-opaque-id"].encode()
        if due:
            present = {name.lower() for name, _ in headers}
            headers += [pair for pair in due.items() if pair[0] not in present]
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self.ended = not more

    async def reply(self, reply: Reply, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        accept = self.headers.get("accept", "")
        media_type = accept.partition(",")[0] if accept.startswith(VENDOR + "json") else JSON
        if isinstance(reply.body, str):
            data, media_type = reply.body.encode(), "text/plain; charset=UTF-8"
        else:
            data = dumps(reply.body)
            if "pretty" in self.query and self.params.get("pretty", "false") != "false":
                with suppress(msgspec.DecodeError):  # half of a surrogate pair
                    data = msgspec.json.format(data) + b"\n"
        ours = [(name.encode(), quote(value, ",; =").encode()) for name, value in (reply.headers or {}).items()]
        ours += [(b"warning", warning.encode()) for warning in reply.warnings]
        headers = [*headers, *ours, (b"content-type", media_type.encode())]
        accepted = self.headers.get("accept-encoding", "").replace(" ", "").lower().split(",")
        if len(data) > _WORTH_COMPRESSING and any(each.startswith("gzip") and each != "gzip;q=0" for each in accepted):
            data = gzip.compress(data, compresslevel=1)
            headers.append((b"content-encoding", b"gzip"))
        unread = self._more and ("transfer-encoding" in self.headers or self.headers.get("content-length", "0") != "0")
        # A caller that still waits to be asked for its body may or may not send it.
        if unread and (reply.status == 408 or ("expect" in self.headers and not self._asked)):
            headers, unread = [*headers, (b"connection", b"close")], False
        await self.start(reply.status, [*headers, (b"content-length", b"%d" % len(data))])
        await self.write(data, more=unread)
        self.ended, self.lingers = True, unread

    async def linger(self) -> None:
        """Discards the rest of a refused request. Closing on it would reset the connection, and lose the refusal."""
        with suppress(CallerLeft):
            while self._more:
                await self._next()
        await self.write(b"", more=False)


def inflated(data: bytes, limit: int) -> tuple[bytes, bool]:
    """Decompresses up to `limit` bytes of gzip or deflate, and tells whether the data ended there, as it should."""
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    try:
        plain = inflater.decompress(data, limit)
        if inflater.unused_data:  # gzip may come in several members
            plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit)
    except (zlib.error, OSError, EOFError):
        return b"", False
    return plain, inflater.eof
