"""What becomes of one request, under one version of the config."""

import asyncio
import base64
import functools
import hmac
import importlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlencode, urlsplit

from esfusion.config import Config
from esfusion.config.settings import import_plugins
from esfusion.drive import models
from esfusion.engines.identify import engine_of
from esfusion.errors import EsfusionError, OverLimit
from esfusion.proxy import metrics, routes
from esfusion.proxy.driver import ABOUT_BODY, Driver
from esfusion.proxy.exchange import Exchange, RawHeaders, inflated
from esfusion.proxy.upstream import Headers, Upstream
from esfusion.request.body import asks_for_fusion
from esfusion.routing import Forwarded, Fuser, search_endpoint
from esfusion.routing.writes import WriteCall, write_call
from esfusion.wire import JSON, Plan, Refused, Reply, Request, read_reply

_VENDOR_TYPE = re.compile(r"vnd\.elasticsearch\+([\w-]+)(\s*;\s*compatible-with=\d+)?")
_CHALLENGE = (b"www-authenticate", b'Basic realm="esfusion", charset="UTF-8"')
_SNIFF = re.compile(r"/_nodes/(?:[^/]+/)?(?:[\w%,]*(?:,|%2[Cc]))?http(?:(?:,|%2[Cc])[\w%,]*)?/?")
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?")
MOST_ANSWER_BYTES = 8 * 2**20  # about 40,000 documents
_unfinished: set["asyncio.Task[Reply | None]"] = set()


class Traffic:
    def __init__(self, config: Config) -> None:
        """Loads all that the config names, so what is wrong with it shows here and no request waits for it."""
        config.check_lending()
        import_plugins(config.plugins)
        importlib.import_module("esfusion.ranking.refine")
        if (config.rerankers or config.embedders) and not config.forward_only:
            models().preload([*config.rerankers.values(), *config.embedders.values()])
        self.config = config
        self.tls = config.tls.context() if config.tls else None
        self.upstream = Upstream(config)
        self.open_requests = 0
        self._fuser = Fuser(config, serves_strangers=True)
        self._logins = [base64.b64encode(f"{name}:{word}".encode()) for name, word in config.users.items()]
        self._has_prefix = any(urlsplit(url).path for url in config.upstream)

    async def handle(self, exchange: Exchange) -> None:
        if self._logins and not self._log_in(exchange):
            error = EsfusionError("esfusion needs a user name and a password", status=401, kind="security_exception")
            return await exchange.reply(Reply(401, error.body()), [_CHALLENGE])
        # A gateway would resolve `..`, and so let a caller out of the upstream's prefix.
        leaves_prefix = self._has_prefix and re.search(r"/\.\.([/\\;]|$)", unquote(exchange.path))
        if not exchange.path.startswith("/") or leaves_prefix:
            raise EsfusionError("the request's target must be a path in the cluster")
        driver = Driver(self.upstream, exchange, self.config)
        if exchange.path.startswith(routes.PREFIX):
            exchange.route = "own"
            return await routes.serve_esfusion_path(exchange, self._fuser, driver)
        if _is_sniff(exchange):
            reply = await driver.run(_sniffed(exchange))
            return await exchange.reply(reply, driver.response_headers)
        return await self._fuse_or_forward(exchange, driver)

    async def _fuse_or_forward(self, exchange: Exchange, driver: Driver) -> None:
        forward, endpoint = None, search_endpoint(exchange.method, exchange.path)
        if endpoint and (plan := await self._plan(exchange, endpoint, driver)):
            exchange.route = "fused"
            answer = await driver.run(plan)
            if isinstance(answer, Reply):
                return await exchange.reply(answer, driver.response_headers)
            exchange.route, forward = "forwarded", answer
        headers = await self._headers_for_cluster(exchange, endpoint[0] if endpoint else "", driver)
        if self._fuser.embeds_writes:
            request = exchange.method, exchange.path, exchange.params, exchange.headers
            if call := write_call(self._fuser, *request, metrics.WRITES_WITHOUT_VECTOR.inc):
                exchange.route = "embedded"
                return await relay_write(call, exchange, self.upstream, driver, headers)
        if forward is None:
            passed = functools.partial(self._fuser.passed, exchange.method, exchange.path)
            return await self.upstream.relay(exchange, exchange.query, headers, await exchange.body(), passed)
        headers = [pair for pair in headers if pair[0] not in ("content-length", "content-encoding", "content-md5")]
        if "content-type" not in exchange.headers:
            headers.append(("content-type", JSON))
        exchange.outcome = forward.outcome
        return await self.upstream.relay(exchange, urlencode(forward.params), headers, forward.body or None)

    def _log_in(self, exchange: Exchange) -> bool:
        """Checks a caller against `users`. The cluster then gets the proxy's own credentials, if it has any."""
        scheme, _, login = exchange.headers.get("authorization", "").partition(" ")
        exchange.passed_on = [pair for pair in exchange.passed_on if pair[0] != "authorization"]
        if self.config.authorization:
            exchange.passed_on.append(("authorization", self.config.authorization))
        return scheme.lower() == "basic" and any(hmac.compare_digest(login.encode(), each) for each in self._logins)

    async def _plan(
        self, exchange: Exchange, endpoint: tuple[str, str], driver: Driver
    ) -> Plan[Reply | Forwarded] | None:
        most = self.config.limits.search_bytes
        body, whole = await exchange.hold(most)
        params = exchange.params
        if not whole:
            if len(body) > most and not self.config.forward_only and asks_for_fusion(body, params, exchange.headers):
                raise OverLimit("limits.search_bytes", f"a search to be fused may be at most {most:,} bytes", 413)
            return None
        if other := re.search("yaml|cbor|smile", exchange.headers.get("accept", "")):
            params.setdefault("format", other[0])
        plan = self._fuser.plan(endpoint, params, body, exchange.headers, driver.watch)
        if plan and body and not re.search("yaml|cbor|smile", exchange.headers.get("content-type", "")):
            exchange.require_json()
        return plan

    async def _headers_for_cluster(self, exchange: Exchange, target: str, driver: Driver) -> Headers:
        """Returns the caller's headers. OpenSearch refuses Elasticsearch's media types, so it gets the plain ones."""
        headers = exchange.passed_on
        if not exchange.uses_vendor_types:
            return headers
        with suppress(Refused):  # either engine takes the plain ones, and will answer the request itself
            engine = await driver.run(engine_of(self._fuser.memory.of(exchange.headers, target)))
            if engine.takes_vendor_media_types:
                return headers
        return [(name, _VENDOR_TYPE.sub(r"\1", value) if name in ABOUT_BODY else value) for name, value in headers]


def _is_sniff(exchange: Exchange) -> bool:
    path = exchange.path
    return exchange.method == "GET" and bool(_SNIFF.fullmatch(path)) and not path.startswith("/_nodes/stats/")


def _sniffed(exchange: Exchange) -> Plan[Reply]:
    """A client that sniffs asks where the nodes listen, and then goes there. It is told that all are at the proxy."""
    if not (host := _HOST.fullmatch(exchange.headers.get("host", ""))):
        raise EsfusionError("a request for the nodes' addresses needs a Host header, to say where the proxy is")
    secure = exchange.headers.get("x-forwarded-proto", exchange.scheme) == "https"
    address = f"{host[1]}:{host[2] or (443 if secure else 80)}"
    params = {key: value for key, value in exchange.params.items() if key not in ("format", "pretty")}
    (reply,) = yield [Request("GET", exchange.path, params)]
    if not reply.ok:
        return reply
    for node in reply.body.get("nodes", {}).values():
        if http := node.get("http"):
            node["http"] = http | {"publish_address": address, "bound_address": [address]}
    return reply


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
