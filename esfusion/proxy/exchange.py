"""One caller's request and its response, over plain ASGI."""

import gzip
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote

import msgspec

from esfusion.errors import EsfusionError
from esfusion.wire import JSON, OUR_HEADERS, Reply, dumps

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]
RawHeaders = list[tuple[bytes, bytes]]

VENDOR = "application/vnd.elasticsearch+"
# These are about one connection, so a proxy does not pass them on.
HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
_WORTH_COMPRESSING = 1024


class CallerLeft(Exception):
    """The caller hung up before its request was whole."""


class Exchange:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["raw_path"].decode("latin-1")
        self.query: str = scope["query_string"].decode("latin-1")
        pairs = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in scope["headers"]]
        self.headers = dict(pairs)
        private = {"host", "expect", *self.headers.get("connection", "").lower().replace(",", " ").split()}
        self.passed_on = [
            pair
            for pair in pairs
            if pair[0] not in HOP_BY_HOP and pair[0] not in private and not pair[0].startswith(OUR_HEADERS)
        ]
        self.responding = False
        self._receive, self._send = receive, send
        self._held = b""
        self._more = True

    @property
    def params(self) -> dict[str, str]:
        return dict(parse_qsl(self.query, keep_blank_values=True))

    @property
    def uses_vendor_types(self) -> bool:
        return VENDOR in self.headers.get("accept", "") or VENDOR in self.headers.get("content-type", "")

    def require_json(self) -> None:
        """The engines insist on this too, so that a form on some web page cannot make a browser send a request."""
        media_type = self.headers.get("content-type", "")
        if "json" not in media_type.partition(";")[0]:
            raise EsfusionError(f"Content-Type header [{media_type}] is not supported; send {JSON}", status=406)

    async def _next(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise CallerLeft
        self._more = message.get("more_body", False)
        return bytes(message.get("body", b""))

    async def hold(self, limit: int) -> tuple[bytes, bool]:
        """Reads ahead up to about `limit` bytes. Returns them decompressed, and whether that is the whole body."""
        chunks, size = [], 0
        while self._more and size <= limit:
            chunks.append(await self._next())
            size += len(chunks[-1])
        data = self._held = b"".join(chunks)
        if data and self.headers.get("content-encoding", "identity").lower() != "identity":
            try:
                data = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(data, limit + 1)  # gzip or deflate
            except zlib.error:
                return b"", False
        return data, not self._more and len(data) <= limit

    async def body(self) -> bytes | AsyncIterator[bytes] | None:
        """The body as it was sent: whole if it has all come, else as a stream."""
        if self._more and not self._held:
            self._held = await self._next()
        return self._stream() if self._more else self._held or None

    async def _stream(self) -> AsyncIterator[bytes]:
        first, self._held = self._held, b""
        yield first
        while self._more:
            yield await self._next()

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        headers = list(headers)
        # Elasticsearch's clients refuse a server that does not say this, and OpenSearch never does.
        elastic_client = "x-elastic-client-meta" in self.headers or self.uses_vendor_types
        if elastic_client and not any(name.lower() == b"x-elastic-product" for name, _ in headers):
            headers.append((b"x-elastic-product", b"Elasticsearch"))
        self.responding = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def reply(self, reply: Reply, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        accept = self.headers.get("accept", "")
        media_type = accept.partition(",")[0] if accept.startswith(VENDOR + "json") else JSON
        if isinstance(reply.body, str):
            data, media_type = reply.body.encode(), "text/plain; charset=UTF-8"
        else:
            data = dumps(reply.body)
            if "pretty" in self.query and self.params.get("pretty", "false") != "false":
                data = msgspec.json.format(data) + b"\n"
        ours = [(name.encode(), quote(value, ",").encode()) for name, value in (reply.headers or {}).items()]
        headers = [*headers, *ours, (b"content-type", media_type.encode())]
        accepted = self.headers.get("accept-encoding", "").replace(" ", "").lower().split(",")
        if len(data) > _WORTH_COMPRESSING and any(each.startswith("gzip") and each != "gzip;q=0" for each in accepted):
            data = gzip.compress(data, compresslevel=1)
            headers.append((b"content-encoding", b"gzip"))
        await self.start(reply.status, [*headers, (b"content-length", b"%d" % len(data))])
        await self.write(data, more=False)
