"""The proxy's pooled connections to the cluster."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from esfusion.errors import EsfusionError
from esfusion.proxy.exchange import HOP_BY_HOP, CallerLeft, Exchange, RawHeaders
from esfusion.responses import parser_for
from esfusion.wire import JSON, Reply, Request, read_reply

Headers = Sequence[tuple[str, str]]


class Upstream:
    """Create it inside the event loop that uses it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            # A reindex or a snapshot may take hours to answer.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=5),
            # The session serves every caller, so it must keep nothing of any.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        )
        # aiohttp would send a PUT or DELETE again when the connection drops, though it may have arrived.
        self._session._retry_connection = False

    async def close(self) -> None:
        await self._session.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error.__cause__, CallerLeft):
                raise error.__cause__ from None
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            reason = f"esfusion got no whole answer from the cluster at {self.url}: {cause}"
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                reason = f"esfusion cannot reach the cluster at {self.url}: {cause}"
            raise EsfusionError(reason, status=502, kind="connection_exception") from error

    async def _open(
        self, method: str, target: str, headers: Headers, body: bytes | AsyncIterator[bytes] | None, reads: bool
    ) -> aiohttp.ClientResponse:
        url = URL(self.url + target, encoded=True)
        try:
            return await self._session.request(method, url, headers=headers, data=body, allow_redirects=False)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            # The cluster may have closed a pooled connection just as it was taken.
            if not reads or isinstance(error, aiohttp.ClientConnectorError):
                raise
            return await self._open(method, target, headers, body, reads=False)

    async def send(self, request: Request, headers: Headers) -> tuple[Reply, RawHeaders]:
        """One of a plan's requests, with the caller's headers."""
        target = request.path + (f"?{urlencode(request.params)}" if request.params else "")
        # Compressing would cost the cluster more than the search.
        headers = [*headers, ("accept", JSON), ("accept-encoding", "identity"), ("content-type", request.media_type)]
        with self._reaching():
            async with await self._open(request.method, target, headers, request.body, reads=True) as response:
                data = await response.read()
        reply = read_reply(response.status, data, self.url, parser_for(request))
        return reply, _end_to_end(response)

    async def relay(
        self,
        exchange: Exchange,
        query: str,
        headers: Headers,
        body: bytes | AsyncIterator[bytes] | None,
        answered: Callable[[], None] = lambda: None,
    ) -> None:
        """Streams a request to the cluster, and its response to the caller. `answered` is called in between."""
        target = exchange.path + (f"?{query}" if query else "")
        reads = exchange.method in ("GET", "HEAD") and isinstance(body, bytes | None) and "scroll" not in target
        with self._reaching():
            async with await self._open(exchange.method, target, headers, body, reads) as response:
                answered()
                await exchange.start(response.status, _end_to_end(response))
                more = True
                while more:
                    data = await response.content.readany()
                    more = not response.content.at_eof()
                    await exchange.write(data, more)


def _end_to_end(response: aiohttp.ClientResponse) -> RawHeaders:
    return [(name, value) for name, value in response.raw_headers if name.decode("latin-1").lower() not in HOP_BY_HOP]
