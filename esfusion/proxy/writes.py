"""Carries a write that gets vectors through the proxy. A bulk of any size is read and sent part by part."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from esfusion.config import Config
from esfusion.errors import EsfusionError, OverLimit
from esfusion.proxy import metrics
from esfusion.proxy.driver import ABOUT_BODY, Driver
from esfusion.proxy.exchange import Exchange
from esfusion.proxy.upstream import Headers, Upstream
from esfusion.routing.writes import PART_BYTES, WriteCall
from esfusion.vectors.bulk import BulkReader, Item
from esfusion.wire import JSON, Plan, read_reply

T = TypeVar("T")
_INFLATED_AT_ONCE = 2**18
_ENCODINGS = ("identity", "gzip", "deflate")
_unfinished: set["asyncio.Task[object]"] = set()


class ProxiedWrite:
    def __init__(self, call: WriteCall, exchange: Exchange, upstream: Upstream, config: Config) -> None:
        self._call, self._exchange, self._upstream, self._config = call, exchange, upstream, config
        self._driver = Driver(upstream, exchange, config.timeouts.forward)
        self._reader = BulkReader()
        self._waiting: deque[Item] = deque()  # read, and not yet sent
        self._waiting_bytes = 0

    async def carry(self, headers: Headers) -> bool:
        """Answers the request, or returns False if it is to be forwarded as it came. `headers` are for the cluster."""
        call, exchange = self._call, self._exchange
        most = self._config.limits.buffered_bytes if call.single else PART_BYTES
        body, whole = await exchange.hold(most)
        if call.single and len(body) > most:
            raise _too_large(most)
        if not whole and (call.single or exchange.headers.get("content-encoding", "gzip") not in _ENCODINGS):
            return False
        plan = call.plan(body) if whole else None
        if whole and not plan:
            return False
        del body
        exchange.route = "embedded"
        try:
            if plan:
                await exchange.reply(await self._run(plan), self._driver.response_headers)
            else:
                await self._carry_in_parts(headers)
        finally:
            metrics.WRITES_WITHOUT_VECTOR.inc(call.writes.missed)
        return True

    async def _run(self, plan: Plan[T]) -> T:
        """Runs a plan to its end even if the caller leaves, since a document may still have a stale vector."""
        task = asyncio.create_task(self._driver.run(plan))
        _unfinished.add(task)
        task.add_done_callback(_forget)
        return await asyncio.shield(task)

    async def _carry_in_parts(self, headers: Headers) -> None:
        call, exchange = self._call, self._exchange
        body = _decompressed(exchange)
        more = await self._read(body, PART_BYTES)
        begins_with_others = more and not any(map(call.writes.concerns, self._waiting))
        # A signed request cannot stream.
        if begins_with_others and not self._config.sigv4 and await self._stream_others(body, headers):
            return None
        while self._waiting and not call.refusal:
            part, self._waiting, self._waiting_bytes = list(self._waiting), deque(), 0
            await self._run(call.send_part(part))
            del part
            await self._read(body, PART_BYTES)
        if call.refusal:
            return await exchange.reply(call.refusal, self._driver.response_headers)
        await exchange.start(200, [*self._driver.response_headers, (b"content-type", JSON.encode())])
        for piece in call.pieces():
            await exchange.write(piece, more=True)
        return await exchange.write(b"", more=False)

    async def _read(self, body: AsyncIterator[bytes], size: int) -> bool:
        """Reads on until items of this size are waiting. Returns False once the body has ended."""
        while self._waiting_bytes < size:
            data = await anext(body, None)
            for item in self._reader.finish() if data is None else self._reader.feed(data):
                self._waiting.append(item)
                self._waiting_bytes += item.size
            if data is None:
                return False
            if self._reader.held_bytes > (most := self._config.limits.buffered_bytes):
                raise _too_large(most)
            self._exchange.holds_at_least(self._waiting_bytes + self._reader.held_bytes)
        return True

    async def _stream_others(self, body: AsyncIterator[bytes], headers: Headers) -> bool:
        """Streams the items of other indices in one request, up to the first of ours. Tells whether that was all."""

        async def others() -> AsyncIterator[bytes]:
            while self._waiting:
                lines = []
                while self._waiting and not self._call.writes.concerns(self._waiting[0]):
                    item = self._waiting.popleft()
                    self._waiting_bytes -= item.size
                    lines += [item.action, item.body]
                yield b"".join(lines)
                if self._waiting:
                    answer.is_kept = not answer.status  # unless the cluster has refused the request already
                    return
                await self._read(body, 1)

        plain = [pair for pair in headers if pair[0] not in ABOUT_BODY or pair[0] == "content-type"]
        answer = _Answer(self._exchange)
        await self._upstream.relay(self._exchange, self._exchange.query, plain, others(), sink=answer)
        if answer.is_kept and answer.status == 200:
            self._call.add_as_asked(b"".join(answer.pieces))
        elif answer.is_kept:
            self._call.refusal = read_reply(answer.status, b"".join(answer.pieces), "the cluster")
        return not answer.is_kept


@dataclass
class _Answer:
    """Passes the cluster's response on to the caller, or keeps it if it answers only the start of the request."""

    exchange: Exchange
    is_kept: bool = False
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = status
        if not self.is_kept:
            await self.exchange.start(status, headers)

    async def write(self, data: bytes, more: bool) -> None:
        if self.is_kept:
            self.pieces.append(data)
        else:
            await self.exchange.write(data, more)


def _forget(task: "asyncio.Task[object]") -> None:
    _unfinished.discard(task)
    if not task.cancelled():
        task.exception()  # or asyncio logs it as unread, if the caller has left


def _too_large(most: int) -> OverLimit:
    return OverLimit("limits.buffered_bytes", f"a document that is to be embedded may be at most {most:,} bytes", 413)


async def _decompressed(exchange: Exchange) -> AsyncIterator[bytes]:
    if exchange.headers.get("content-encoding", "identity") == "identity":
        async for data in exchange.stream():
            yield data
        return
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    try:
        async for data in exchange.stream():
            while data:
                if inflater.eof:  # gzip may come in several members
                    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
                yield inflater.decompress(data, _INFLATED_AT_ONCE)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error:
        pass
    if not inflater.eof:
        reason = "the request's body is not valid gzip. Its first documents may have been written"
        raise EsfusionError(reason, kind="parse_exception")
