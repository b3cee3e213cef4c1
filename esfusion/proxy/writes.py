"""Relays a write as it came, and holds its answer until `embed_writes` has read it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlencode

from esfusion.proxy.driver import Driver
from esfusion.proxy.exchange import Exchange, RawHeaders, inflated
from esfusion.proxy.upstream import Headers, Upstream
from esfusion.routing.writes import WriteCall
from esfusion.wire import Reply, read_reply

MOST_ANSWER_BYTES = 8 * 2**20  # about 40,000 documents
_unfinished: set["asyncio.Task[Reply | None]"] = set()


@dataclass
class _Answer:
    """Holds the cluster's answer. One that is too large to read goes on to the caller as it comes."""

    exchange: Exchange
    most: int  # bytes
    status: int = 0
    headers: RawHeaders = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    has_begun: bool = False

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status, self.headers = status, list(headers)

    async def write(self, data: bytes, more: bool) -> None:
        self.body += data
        if more and (self.has_begun or len(self.body) > self.most):
            await self.pass_on(more)

    async def pass_on(self, more: bool) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self.exchange.start(self.status, self.headers)
        data, self.body = bytes(self.body), bytearray()
        await self.exchange.write(data, more)

    def parsed(self) -> Reply | None:
        named, data = {name.lower(): value for name, value in self.headers}, bytes(self.body)
        data, is_whole = inflated(data, self.most) if b"content-encoding" in named else (data, not self.has_begun)
        is_json = b"json" in named.get(b"content-type", b"")
        return read_reply(self.status, data, "the cluster") if is_whole and is_json else None


async def relay_write(
    call: WriteCall, exchange: Exchange, upstream: Upstream, driver: Driver, headers: Headers
) -> None:
    answer, query = _Answer(exchange, MOST_ANSWER_BYTES), urlencode(call.params) if call.filter_path else exchange.query

    async def carry_out() -> Reply | None:
        await upstream.relay(exchange, query, headers, body, sink=answer)
        if reply := answer.parsed():
            await driver.run(call.follow_up(reply))
        elif answer.status < 300:
            call.writes.miss(1, "the answer to their bulk is too large to read")
        return reply

    # The cluster finishes a write whose caller has left, so its documents still need their vectors.
    body, task = await exchange.body(), asyncio.create_task(carry_out())
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio logs it as unread
    if (reply := await asyncio.shield(task)) and call.filter_path:
        kept = [pair for pair in answer.headers if not pair[0].lower().startswith(b"content-")]
        return await exchange.reply(call.shown(reply), kept)
    return await answer.pass_on(more=False)
