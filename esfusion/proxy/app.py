"""The ASGI application of one worker. It admits requests, sees each to its end, and swaps the config under them."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

from esfusion import background, tracing
from esfusion.errors import EsfusionError, OverLimit
from esfusion.proxy import logs, metrics, routes
from esfusion.proxy.exchange import CallerLeft, Exchange, Load, Receive, Send, head_too_large, overloaded
from esfusion.proxy.traffic import Traffic
from esfusion.wire import Reply

log = logging.getLogger("esfusion")

_LEFT = 499  # as nginx counts a request whose caller has gone
_SPARE_FOR_METRICS = 8  # requests in flight, so that an overload can be seen
_MEASURE_SECONDS = 5


class Proxy:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self.stopping = False
        self._load = Load()
        self._lives: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            scope["state"]["config"] = lambda: self.traffic.config
            return await self._live(receive, send)
        traffic = self.traffic
        exchange = Exchange(scope, receive, send, traffic.config, self._load)
        connection = scope["state"]["connection"]
        if exchange.path in (routes.HEALTH, routes.READY) and exchange.method in ("GET", "HEAD"):
            well = exchange.path == routes.HEALTH or (not self.stopping and await traffic.upstream.is_reachable())
            await exchange.reply(Reply(200 if well else 503, {"status": "ok" if well else "unavailable"}))
        else:
            with tracing.span(exchange.method, "SERVER", exchange.headers):
                await self._serve(traffic, exchange, connection)
        if exchange.lingers:
            try:
                await exchange.linger()
            except (OverLimit, asyncio.CancelledError):
                await exchange.write(b"", more=False)
                connection.transport.close()
        return None

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await self.switch_to(self.traffic)
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await background.finish_async(self.traffic.upstream)
        for life in self._lives:
            life.cancel()
        await asyncio.wait(self._lives)
        await send({"type": "lifespan.shutdown.complete"})

    async def switch_to(self, traffic: Traffic) -> None:
        """Sends new requests to `traffic`. Open ones end under the config that they began with."""
        began = asyncio.Event()
        self._lives.add(life := asyncio.create_task(self._keep_open(traffic, began)))
        life.add_done_callback(self._lives.discard)
        await began.wait()
        metrics.RELOADED.set(1)

    async def _keep_open(self, traffic: Traffic, began: asyncio.Event) -> None:
        async with traffic.upstream:
            traffic.upstream.nodes.take_over(self.traffic.upstream.nodes)
            self.traffic = traffic
            began.set()
            while self.traffic is traffic or traffic.open_requests:
                metrics.measure(self.traffic.config)
                await asyncio.sleep(_MEASURE_SECONDS)
            traffic.upstream.stop_watching()
            await background.finish_async(traffic.upstream, background.LIFE_SECONDS)

    async def _serve(self, traffic: Traffic, exchange: Exchange, connection: Any) -> None:
        started, load, task = time.perf_counter(), self._load, asyncio.current_task()
        left, is_scrape = False, exchange.path == routes.METRICS

        def leave() -> None:
            nonlocal left
            if task and not exchange.ended:
                left = task.cancel()  # the cluster cancels a search whose connection closes

        connection.on_lost = leave
        load.requests += 1
        load.scrapes += is_scrape
        traffic.open_requests += 1
        metrics.IN_FLIGHT.inc()
        try:
            self._admit(traffic, exchange)
            await traffic.handle(exchange)
        except CallerLeft:
            left = True
        except asyncio.CancelledError:
            if not left:
                reason = "esfusion has stopped waiting, since it is shutting down; the cluster may have the request"
                await _fail(exchange, EsfusionError(reason, status=503, kind="node_closed_exception"))
        except EsfusionError as error:
            await _fail(exchange, error)
        except Exception:
            log.exception("a request met a fault in esfusion")
            await _fail(exchange, EsfusionError("esfusion failed; its log says where", status=500, kind="exception"))
        finally:
            if connection.on_lost is leave:
                connection.on_lost = None
            load.requests -= 1
            load.scrapes -= is_scrape
            load.held_bytes -= exchange.held_bytes
            traffic.open_requests -= 1
            metrics.IN_FLIGHT.dec()
            # A response that broke off is a failure, whatever status it began with.
            status = exchange.status if exchange.ended and exchange.status else _LEFT if left else 502
            seconds = time.perf_counter() - started
            metrics.series(metrics.REQUESTS, exchange.route, status).inc()
            metrics.series(metrics.REQUEST_SECONDS, exchange.route).observe(seconds)
            if traffic.config.access_log or tracing.is_on():
                logs.log_request(exchange, status, seconds, traffic.config.access_log)

    def _admit(self, traffic: Traffic, exchange: Exchange) -> None:
        limits = traffic.config.limits
        if exchange.head_bytes > limits.head_bytes:
            raise head_too_large(limits.head_bytes)
        # Scrapes use the spare places first, so that watching a busy proxy does not make it refuse a search.
        spare = _SPARE_FOR_METRICS if exchange.path == routes.METRICS else min(self._load.scrapes, _SPARE_FOR_METRICS)
        if self._load.requests > limits.in_flight + spare:
            raise overloaded("in_flight", f"esfusion has {limits.in_flight:,} requests in flight")


async def _fail(exchange: Exchange, error: EsfusionError) -> None:
    exchange.notes["error"] = error.kind
    if isinstance(error, OverLimit):
        metrics.watch(error)
    # The other messages may quote the request, and are the caller's business alone.
    if isinstance(error, OverLimit) or error.status >= 500 or error.kind == "security_exception":
        log.warning("%s", error, extra={"about": {"opaque_id": exchange.headers.get("x-opaque-id")}})
    # Once a response has begun, only an unfinished one can tell the caller that it is not whole.
    if exchange.status is None:
        headers = [(b"retry-after", b"1")] if error.status == 429 else []
        await exchange.reply(Reply(error.status, error.body()), headers)
