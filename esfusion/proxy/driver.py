"""Runs plans for one caller."""

import asyncio
from typing import TypeVar

from esfusion.config import Config
from esfusion.drive import drive_async
from esfusion.errors import OverLimit
from esfusion.proxy import metrics
from esfusion.proxy.exchange import Exchange, RawHeaders
from esfusion.proxy.upstream import Upstream
from esfusion.routing.call import Outcome
from esfusion.search.report import Report
from esfusion.wire import Plan, Reply, Request

T = TypeVar("T")
ABOUT_BODY = ("accept", "accept-encoding", "content-type", "content-length", "content-encoding", "content-md5")


class Driver:
    """Sends a plan's requests with the caller's credentials, and gathers the headers that its answer should have."""

    def __init__(self, upstream: Upstream, exchange: Exchange, config: Config) -> None:
        self._upstream, self._exchange, self._seconds = upstream, exchange, config.timeouts.search
        self._vector_login = None if config.sigv4 else config.vector_authorization
        self._latest: RawHeaders = []
        self._warnings: dict[tuple[bytes, bytes], None] = {}
        self._deadline: asyncio.Timeout | None = None

    @property
    def response_headers(self) -> RawHeaders:
        return [*self._latest, *self._warnings]

    @property
    def challenges(self) -> RawHeaders:
        """How the cluster's last answer asked for credentials, if it did."""
        return [pair for pair in self._latest if pair[0].lower() == b"www-authenticate"]

    async def run(self, plan: Plan[T]) -> T:
        """Runs a plan. One deadline covers all of its requests, their retries and its models."""
        try:
            async with asyncio.timeout(self._seconds) as self._deadline:
                return await drive_async(plan, self._send, self._upstream, self._deadline)
        except TimeoutError:
            problem = f"the search did not finish within {self._seconds:g} s"
            raise OverLimit("timeouts.search", problem, 504, "timeout_exception") from None
        finally:
            self._deadline = None

    def watch(self, event: Report | Outcome | OverLimit) -> None:
        metrics.watch(event)
        if isinstance(event, Report) and self._deadline:
            self._exchange.notes["search"] = event
            # The items of an `_msearch` run a few at a time, and the later ones are not to pay for their wait.
            if "/_msearch" in self._exchange.path and not self._deadline.expired():
                self._deadline.reschedule(asyncio.get_running_loop().time() + self._seconds)

    async def _send(self, request: Request) -> Reply:
        sent = [pair for pair in self._exchange.passed_on if pair[0] not in ABOUT_BODY]
        if request.is_for_vectors:  # nothing of the caller's goes with the proxy's login, and nothing comes back
            own = [("authorization", self._vector_login)] if self._vector_login else None
            return (await self._upstream.send(request, own or sent))[0]
        reply, headers = await self._upstream.send(request, sent)
        self._latest = []
        for pair in headers:
            name = pair[0].lower()
            if name == b"warning" and request.method != "GET":  # a look-up's warnings are not about the caller's search
                self._warnings[pair] = None
            elif not name.startswith((b"content-", b"etag", b"allow", b"warning")):
                self._latest.append(pair)
        return reply
