"""Relays a write as it came, and holds its answer until `embed_writes` has read it."""

import asyncio
import gzip
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlencode

from esfusion.proxy.driver import Driver
from esfusion.proxy.exchange import Exchange, RawHeaders
from esfusion.proxy.upstream import Headers, Upstream
from esfusion.routing.writes import WriteCall
from esfusion.wire import Reply, read_reply

_unfinished: set["asyncio.Task[Reply | None]"] = set()


@dataclass
class _Answer:
    status: int = 0
    headers: RawHeaders = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status, self.headers = status, list(headers)

    async def write(self, data: bytes, more: bool) -> None:
        self.body += data

    def parsed(self) -> Reply | None:
        named, data = {name.lower(): value for name, value in self.headers}, bytes(self.body)
        encoding = named.get(b"content-encoding")
        if self.status >= 300 or b"json" not in named.get(b"content-type", b"") or encoding not in (None, b"gzip"):
            return None
        return read_reply(self.status, gzip.decompress(data) if encoding else data, "the cluster")


async def relay_write(
    call: WriteCall, exchange: Exchange, upstream: Upstream, driver: Driver, headers: Headers
) -> None:
    answer, query = _Answer(), urlencode(call.params) if call.filter_path else exchange.query

    async def carry_out() -> Reply | None:
        await upstream.relay(exchange, query, headers, body, sink=answer)
        if reply := answer.parsed():
            await driver.run(call.follow_up(reply))
        return reply

    # The cluster finishes a write whose caller has left, so its documents still need their vectors.
    body, task = await exchange.body(), asyncio.create_task(carry_out())
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio logs it as unread
    if (reply := await asyncio.shield(task)) and call.filter_path:
        kept = [pair for pair in answer.headers if not pair[0].lower().startswith(b"content-")]
        return await exchange.reply(call.shown(reply), kept)
    await exchange.start(answer.status, answer.headers)
    return await exchange.write(bytes(answer.body), more=False)
