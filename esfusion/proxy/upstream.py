"""The proxy's pooled connections to the cluster, and what it does when a node fails."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from urllib.parse import unquote, urlencode

import aiohttp
from yarl import URL

from esfusion import tracing
from esfusion.config import Config
from esfusion.config.access import UpstreamTls
from esfusion.errors import EsfusionError, OverLimit
from esfusion.proxy import metrics
from esfusion.proxy.exchange import HOP_BY_HOP, NO_TIMEOUT, CallerLeft, Exchange, RawHeaders
from esfusion.responses import parser_for
from esfusion.wire import JSON, Reply, Request, read_reply

log = logging.getLogger("esfusion")

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15.0  # seconds between looks at a node that is down
_QUIET_SECONDS = 2.0  # a node that has owed an answer for this long is asked whether it is there
_TICK = 0.25
Headers = Sequence[tuple[str, str]]
Body = bytes | AsyncIterator[bytes] | None

_READ_BY_POST = re.compile(r"(/_all|/[^/_][^/]*)?/_(search|msearch|count|mget|field_caps)(/template)?/?(\?|$)")
_UNAVAILABLE = (502, 503, 504)  # from a node that has left its cluster, or from a gateway in front of it
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_VETTED_SECONDS, _READY_SECONDS = 10.0, 2.0


@dataclass(slots=True, eq=False)
class Node:
    url: str
    label: str  # its place in `upstream`. Metrics do not name hosts
    current: bool = True  # until a reload, after which its place may be another's
    failures: int = 0  # in a row
    look_at: float = 0.0
    heard_at: float = 0.0
    vetted_until: float = 0.0  # until then, it is known not to treat the proxy's certificate as a login
    # The requests that wait for it, oldest first, each with its start and whether it may be sent elsewhere.
    waits: dict[asyncio.Timeout, tuple[float, bool]] = field(default_factory=dict)

    def show(self, up: bool) -> None:
        if self.current:
            metrics.NODE_UP.labels(self.label).set(up)

    def answered(self) -> None:
        self.heard_at = time.monotonic()
        if self.failures:
            self.failures = 0
            self.show(up=True)
            log.info("a node is back", extra={"about": {"node": self.url}})

    def failed(self, cause: str) -> None:
        if not self.failures:
            self.show(up=False)
            log.warning(f"the node {self.url} is down", extra={"about": {"node": self.url, "cause": cause}})
        if not self.failures or self.look_at <= time.monotonic():  # many requests can meet one failure
            self.look_at = time.monotonic() + wait_after(self.failures)
            self.failures += 1

    def is_quiet(self, now: float) -> bool:
        oldest = next((started for started, _ in self.waits.values()), now)
        return now - max(oldest, self.heard_at) > _QUIET_SECONDS


def wait_after(failures: int) -> float:
    return min(_LONGEST_WAIT, _FIRST_WAIT * 2.0 ** min(failures, 16))


class Nodes:
    def __init__(self, urls: Sequence[str]) -> None:
        self.all = [Node(url, str(place)) for place, url in enumerate(urls)]
        self._turn = 0

    def take_over(self, before: "Nodes") -> None:
        """Copies the nodes' health from before a reload, so that no request goes to one that is known to be down."""
        down = {node.url: node for node in before.all if node.failures}
        for node in before.all:
            node.current = before is self
        for node in self.all:
            if old := down.get(node.url):
                node.failures, node.look_at = old.failures, old.look_at
            node.show(up=not node.failures)

    def in_turn(self) -> list[Node]:
        """Returns the nodes in the order to try.

        Those that are up take turns at being first, and the rest come last.
        """
        up = [node for node in self.all if not node.failures]
        self._turn += 1
        first = self._turn % len(up) if up else 0
        return [*up[first:], *up[:first], *(node for node in self.all if node.failures)]

    async def watch(self, probe: Callable[[Node], Awaitable[object]]) -> None:
        """Brings nodes back, and finds silent ones, without risking a caller's request on either."""
        async with asyncio.TaskGroup() as group:
            for node in self.all:
                group.create_task(self._watch(node, probe))

    async def _watch(self, node: Node, probe: Callable[[Node], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            if not (now >= node.look_at if node.failures else node.is_quiet(now)):
                continue
            await probe(node)
            if node.failures and not all(each.failures for each in self.all):
                for wait, (_, movable) in node.waits.items():
                    if movable and not wait.expired():
                        wait.reschedule(0)


class Sink(Protocol):
    """Where a response is streamed to. That is usually the caller's `Exchange`."""

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None: ...

    async def write(self, data: bytes, more: bool) -> None: ...


class _Outgoing(NamedTuple):
    method: str
    target: str
    headers: Headers
    body: Body
    buffered: bool  # the response is read whole, so it is not too late to ask again if it breaks off

    @property
    def may_repeat(self) -> bool:
        return isinstance(self.body, bytes | None) and _only_reads(self.method, self.target)


def _only_reads(method: str, target: str) -> bool:
    """Tells whether a request is safe to repeat. A scroll moves on each time."""
    reads = method in ("GET", "HEAD") or (method == "POST" and bool(_READ_BY_POST.match(target)))
    return reads and "/_search/scroll" not in (plain := unquote(target)) and "scroll=" not in plain


class Upstream:
    """Reads the files that the config names. Use it inside `async with`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        has_tls = config.upstream_tls != UpstreamTls() or any(url.startswith("https:") for url in config.upstream)
        self._tls = config.upstream_tls.context() if has_tls else None  # the system's CAs take a megabyte
        self._signer = None
        if config.sigv4:
            from esfusion.signing import Signer

            self._signer = Signer(config.sigv4)
        self._may_lend = config.upstream_tls.cert is not None and not config.knows_callers

    async def __aenter__(self) -> "Upstream":
        self.nodes = Nodes(self._config.upstream)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            timeout=aiohttp.ClientTimeout(total=None, connect=self._config.timeouts.connect),
            # The session serves every caller, so it must keep nothing of any.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_field_size=2**17,
            max_headers=2**14,  # each deprecation has a `Warning`, and a write that worked must not become a 502
        )
        # aiohttp would send a PUT or DELETE again when the connection drops, though it may have arrived.
        self._session._retry_connection = False
        self._watching = asyncio.create_task(self.nodes.watch(self.probe))
        self._probes: list[asyncio.Task[int | str]] = []
        return self

    def stop_watching(self) -> None:
        self._watching.cancel()

    async def __aexit__(self, *_: object) -> None:
        for task in (self._watching, *self._probes):
            task.cancel()
        await self._session.close()

    async def probe(self, node: Node) -> int | str:
        """Returns the status with which a node answers someone without credentials, or why it does not."""
        try:
            async with asyncio.timeout(self._config.timeouts.connect):
                async with self._session.get(URL(node.url + "/", encoded=True), allow_redirects=False) as response:
                    await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            node.failed(cause := _cause(error))
            return cause
        if response.status >= 500:
            node.failed(cause := f"it answers with status {response.status}")
            return cause
        node.answered()
        return response.status

    async def is_reachable(self) -> bool:
        """Asks only if no node has answered just now, and waits no longer than a readiness probe would."""
        if any(not node.failures and time.monotonic() - node.heard_at < 1 for node in self.nodes.all):
            return True
        if all(probe.done() for probe in self._probes):  # anyone may ask, so they share these
            self._probes = [asyncio.create_task(self.probe(node)) for node in self.nodes.all]
        with suppress(TimeoutError):
            for probe in asyncio.as_completed(self._probes, timeout=_READY_SECONDS):
                if isinstance(await probe, int):
                    return True
        return False

    async def send(self, request: Request, headers: Headers) -> tuple[Reply, RawHeaders]:
        """Sends one of a plan's requests, with the caller's headers."""
        target = request.path + (f"?{urlencode(request.params)}" if request.params else "")
        # Compressing would cost the cluster more than the search.
        headers = [*headers, ("accept", JSON), ("accept-encoding", "identity"), ("content-type", request.media_type)]
        node, response, data = await self._ask(_Outgoing(request.method, target, headers, request.body, True))
        return read_reply(response.status, data, self._name(node), parser_for(request)), _end_to_end(response)

    async def relay(
        self,
        exchange: Exchange,
        query: str,
        headers: Headers,
        body: Body,
        answered: Callable[[], None] = lambda: None,
        sink: Sink | None = None,
    ) -> None:
        """Streams a request to the cluster, and its response to the caller. `answered` is called in between."""
        target = exchange.path + (f"?{query}" if query else "")
        if not isinstance(body, bytes | None) and _only_reads(exchange.method, target):  # so that it can fail over
            body = await exchange.whole_body(self._config.limits.search_bytes) or body
        if self._signer and not isinstance(body, bytes | None):
            from esfusion.signing import MOST_BYTES

            if (body := await exchange.whole_body(MOST_BYTES)) is None:
                raise EsfusionError(f"AWS takes a request of at most {MOST_BYTES // 2**20} MiB", status=413)
        seconds, sink = self._config.timeouts.forward, sink or exchange
        try:
            async with asyncio.timeout(seconds):
                node, response, _ = await self._ask(_Outgoing(exchange.method, target, headers, body, False))
                async with response:
                    answered()
                    await sink.start(response.status, _end_to_end(response))
                    more = True
                    while more:
                        data = await response.content.readany()
                        more = not response.content.at_eof()
                        await sink.write(data, more)
        except aiohttp.ClientError as error:
            raise self._failure(node, _cause(error), sent=True) from error
        except TimeoutError:
            problem = f"the cluster did not answer within {seconds:g} s, and may yet carry out the request"
            raise OverLimit("timeouts.forward", problem, 504, "timeout_exception") from None

    async def _ask(self, request: _Outgoing) -> tuple[Node, aiohttp.ClientResponse, bytes]:
        """Tries each node at most once, and after one that may have got the request only if it may be repeated."""
        nodes, may_repeat = self.nodes.in_turn(), request.may_repeat
        if may_repeat and len(nodes) == 1:  # it may have closed a pooled connection just as that was taken
            nodes = nodes * 2
        for place, node in enumerate(nodes, start=1):
            others = [each for each in nodes[place:] if each is not node]
            sent, cause = False, await self._vet(node) if self._may_lend else None
            try:
                if cause is None:
                    response, data = await self._attempt(node, request, may_repeat)
                    elsewhere = may_repeat and any(not each.failures for each in others)
                    if not (elsewhere and response.status in _UNAVAILABLE):
                        return node, response, data
                    response.release()
                    continue
            except (aiohttp.ClientError, TimeoutError) as error:
                if isinstance(error.__cause__, CallerLeft | OverLimit):  # from the stream of the caller's body
                    raise error.__cause__ from None
                sent, cause = not isinstance(error, _NOT_SENT), _cause(error)
            metrics.series(metrics.UPSTREAM, node.label, "broken" if sent else "unreachable").inc()
            if not sent:
                node.failed(cause)
            if place == len(nodes) or not (may_repeat if sent else others):
                raise self._failure(node, cause, sent)
        raise AssertionError("the last node's answer or failure stands")

    async def _attempt(self, node: Node, request: _Outgoing, may_repeat: bool) -> tuple[aiohttp.ClientResponse, bytes]:
        url, headers, body = node.url + request.target, request.headers, request.body
        with tracing.span(request.method, "CLIENT"):
            if carried := tracing.carried():
                headers = [*(pair for pair in headers if pair[0] not in carried), *carried.items()]
            if self._signer:
                assert isinstance(body, bytes | None)
                url, headers = await asyncio.to_thread(self._signer.signed, request.method, url, headers, body or b"")
            # `Nodes` ends the wait if the node proves to be gone.
            async with asyncio.timeout(None) if len(self.nodes.all) > 1 else NO_TIMEOUT as wait:
                if wait:
                    node.waits[wait] = time.monotonic(), may_repeat
                try:
                    response = await self._session.request(
                        request.method, URL(url, encoded=True), headers=headers, data=body, allow_redirects=False
                    )
                    data = await response.read() if request.buffered else b""
                finally:
                    if wait:
                        del node.waits[wait]
            tracing.describe({"server.address": response.url.host, "http.response.status_code": response.status})
        if response.status not in _UNAVAILABLE:
            node.answered()
        outcome = "unavailable" if response.status in _UNAVAILABLE else "answered"
        metrics.series(metrics.UPSTREAM, node.label, outcome).inc()
        return response, data

    async def _vet(self, node: Node) -> str | None:
        """Checks that a node does not take the proxy's client certificate for a user.

        Returns why the node could not be asked, if it could not.
        """
        if node.vetted_until > time.monotonic() or not node.url.startswith("https:"):
            return None
        status = await self.probe(node)
        if status == 401:
            node.vetted_until = time.monotonic() + _VETTED_SECONDS
        elif isinstance(status, int):
            reason = (
                "the cluster admits the proxy by its client certificate alone, and the proxy does not lend its rights "
                "to callers that it does not know; give it `users` or `tls.client_ca`"
            )
            raise EsfusionError(reason, status=403, kind="security_exception")
        return status if isinstance(status, str) else None

    def _name(self, node: Node) -> str:
        """Names a node for an error. Only a caller on this machine is told its address; the log tells the operator."""
        return f"the cluster at {node.url}" if self._config.on_loopback else "the cluster"

    def _failure(self, node: Node, cause: str, sent: bool) -> EsfusionError:
        reason = f"esfusion cannot reach {self._name(node)}"
        if sent:
            reason = f"esfusion got no whole answer from {self._name(node)}, which may have carried out the request"
        if sent or self._config.on_loopback:
            reason += f": {cause}"
        return EsfusionError(reason, status=502, kind="connection_exception")


def _cause(error: Exception) -> str:
    """Describes why a request failed. A message that may quote a URL, and with it a query, is left out."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error.certificate_error}; `upstream_tls.ca` names the CA to trust"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error.os_error)
    return "it did not answer in time" if isinstance(error, TimeoutError) else type(error).__name__


def _end_to_end(response: aiohttp.ClientResponse) -> RawHeaders:
    dropped = HOP_BY_HOP | {"content-length"} if response.status in (204, 304) else HOP_BY_HOP  # no body follows
    return [(name, value) for name, value in response.raw_headers if name.decode("latin-1").lower() not in dropped]
