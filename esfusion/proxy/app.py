"""The ASGI application."""

import functools
import importlib
import logging
import re
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import urlencode

from esfusion.config import Config
from esfusion.config.settings import import_plugins
from esfusion.drive import drive_async, models
from esfusion.errors import EsfusionError
from esfusion.experiment_log import MAX_FEEDBACK_BYTES
from esfusion.proxy.exchange import CallerLeft, Exchange, RawHeaders, Receive, Send
from esfusion.proxy.metrics import drift_metrics
from esfusion.proxy.playground import routes
from esfusion.proxy.upstream import Headers, Upstream
from esfusion.search import Forward, Fuser, search_endpoint
from esfusion.search.single import MEANT_FOR_FUSION
from esfusion.wire import JSON, Plan, Refused, Reply, Request, caller_of

T = TypeVar("T")
log = logging.getLogger("esfusion")

# A search must be read whole to be fused. This holds about 4,000 searches with 384-dimension vectors.
MAX_SEARCH_BYTES = 32 * 2**20
_VENDOR_TYPE = re.compile(r"vnd\.elasticsearch\+([\w-]+)(\s*;\s*compatible-with=\d+)?")
_ABOUT_BODY = ("accept", "accept-encoding", "content-type", "content-length", "content-encoding", "content-md5")


class _Driver:
    """Runs plans for one caller, with its credentials, and gathers the headers that its answer should have."""

    def __init__(self, upstream: Upstream, exchange: Exchange) -> None:
        self._upstream = upstream
        self._headers = [pair for pair in exchange.passed_on if pair[0] not in _ABOUT_BODY]
        self._latest: list[tuple[bytes, bytes]] = []
        self._warnings: dict[tuple[bytes, bytes], None] = {}

    @property
    def response_headers(self) -> list[tuple[bytes, bytes]]:
        return [*self._latest, *self._warnings]

    async def run(self, plan: Plan[T]) -> T:
        return await drive_async(plan, self._send)

    async def _send(self, request: Request) -> Reply:
        reply, headers = await self._upstream.send(request, self._headers)
        self._latest = []
        for pair in headers:
            name = pair[0].lower()
            if name == b"warning":
                self._warnings[pair] = None
            elif not name.startswith((b"content-", b"etag", b"allow")):
                self._latest.append(pair)
        return reply


class Proxy:
    def __init__(self, config: Config) -> None:
        # Each worker process does this for itself, before its first request.
        import_plugins(config.plugins)
        importlib.import_module("esfusion.fusion.neighbours")
        if config.rerankers or config.embedders:
            models().preload([*config.rerankers.values(), *config.embedders.values()])
        self._fuser = Fuser(config)
        self._upstream: Upstream

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        exchange = Exchange(scope, receive, send)
        try:
            return await self._handle(exchange)
        except CallerLeft:
            return None
        except EsfusionError as error:
            log.warning("%s", error)
            # Once a response has begun, only an unfinished one can tell the caller that it is not whole.
            return None if exchange.responding else await exchange.reply(Reply(error.status, error.body()))

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        self._upstream = Upstream(self._fuser.config.upstream)
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._upstream.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _handle(self, exchange: Exchange) -> None:
        if not exchange.path.startswith("/"):
            raise EsfusionError("the request's target must be a path")
        if exchange.path.startswith("/_esfusion/"):
            return await self._own_route(exchange)
        forward = None
        if endpoint := search_endpoint(exchange.method, exchange.path):
            driver = _Driver(self._upstream, exchange)
            plan = await self._plan(exchange, endpoint)
            answer = await driver.run(plan) if plan else None
            if isinstance(answer, Reply):
                return await exchange.reply(answer, driver.response_headers)
            forward = answer
        headers = await self._headers_for_cluster(exchange, endpoint[0] if endpoint else "")
        if forward is None:
            passed = functools.partial(self._fuser.passed, exchange.method, exchange.path)
            return await self._upstream.relay(exchange, exchange.query, headers, await exchange.body(), passed)
        headers = [pair for pair in headers if pair[0] not in ("content-length", "content-encoding")]
        if "content-type" not in exchange.headers:
            headers.append(("content-type", JSON))
        return await self._upstream.relay(exchange, urlencode(forward.params), headers, forward.body or None)

    async def _run(self, exchange: Exchange, plan: Plan[Reply]) -> tuple[Reply, RawHeaders]:
        driver = _Driver(self._upstream, exchange)
        return await driver.run(plan), driver.response_headers

    async def _own_route(self, exchange: Exchange) -> None:
        if f"{exchange.path}/".startswith(f"{routes.PATH}/"):
            return await routes.playground(exchange, self._fuser, self._run)
        if (exchange.method, exchange.path) == ("GET", "/_esfusion/metrics"):
            return await exchange.reply(Reply(200, drift_metrics(self._fuser.config)))
        if (exchange.method, exchange.path) != ("POST", "/_esfusion/feedback"):
            raise EsfusionError("esfusion has no such route", status=404, kind="resource_not_found_exception")
        exchange.require_json()
        self._fuser.feedback((await exchange.hold(MAX_FEEDBACK_BYTES))[0])
        return await exchange.reply(Reply(200, {"acknowledged": True}))

    async def _plan(self, exchange: Exchange, endpoint: tuple[str, str]) -> Plan[Reply | Forward] | None:
        body, whole = await exchange.hold(MAX_SEARCH_BYTES)
        params = exchange.params
        if not whole:
            if body and (MEANT_FOR_FUSION.search(body) or "fusion" in params):
                reason = f"a search to be fused may be at most {MAX_SEARCH_BYTES // 2**20} MiB, uncompressed"
                raise EsfusionError(reason, status=413)
            return None
        if other := re.search("yaml|cbor|smile", exchange.headers.get("accept", "")):
            params.setdefault("format", other[0])
        plan = self._fuser.plan(endpoint, params, body, exchange.headers)
        if plan and body:
            exchange.require_json()
        return plan

    async def _headers_for_cluster(self, exchange: Exchange, target: str) -> Headers:
        """The caller's headers. OpenSearch refuses Elasticsearch's media types, so it gets the plain ones."""
        headers = exchange.passed_on
        if not exchange.uses_vendor_types:
            return headers
        try:
            plan = self._fuser.facts.engine(target, caller_of(exchange.headers))
            plain = (await _Driver(self._upstream, exchange).run(plan)).is_opensearch
        except Refused:
            plain = True  # either engine takes these, and will answer the request itself
        if not plain:
            return headers
        return [(name, _VENDOR_TYPE.sub(r"\1", value) if name in _ABOUT_BODY else value) for name, value in headers]
