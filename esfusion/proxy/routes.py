"""The proxy's own routes. Whatever tells of its config goes only to a caller whom the cluster accepts."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import quote

from esfusion.engines.identify import engine_of, probe_search, reached_an_index
from esfusion.errors import EsfusionError
from esfusion.experiments.log import MAX_FEEDBACK_BYTES, experiment_of, read_feedback
from esfusion.proxy import metrics
from esfusion.proxy.driver import Driver
from esfusion.proxy.exchange import Exchange
from esfusion.proxy.playground import routes as playground
from esfusion.routing import Fuser
from esfusion.vectors.survey import survey
from esfusion.wire import Plan, Refused, Reply, Request, ask

PREFIX = "/_esfusion/"
HEALTH, READY, METRICS = (PREFIX + name for name in ("health", "ready", "metrics"))
_SCRAPE_SECONDS = 2
_REST = 50  # times as long as the last survey took, so that surveys cost a large cluster little
_WAIT_SECONDS = 2  # for a survey. After that the scrape gets the last figures


async def serve_esfusion_path(exchange: Exchange, fuser: Fuser, driver: Driver) -> None:
    route = exchange.method, exchange.path
    if f"{exchange.path}/".startswith(f"{playground.PATH}/"):
        return await playground.playground(exchange, fuser, driver)
    if route == ("GET", METRICS):
        reply = await _metrics(fuser, driver, exchange)
    elif route == ("POST", PREFIX + "feedback"):
        exchange.require_json()
        body, whole = await exchange.hold(MAX_FEEDBACK_BYTES)
        if not whole:
            raise EsfusionError(f"feedback may be at most {MAX_FEEDBACK_BYTES:,} bytes", status=413)
        reply = await driver.run(_feedback(fuser, body))
    else:
        raise EsfusionError("esfusion has no such route", status=404, kind="resource_not_found_exception")
    return await exchange.reply(reply, driver.challenges)


def _not_allowed(status: int, needs: str) -> Reply:
    """Returns a refusal in esfusion's words. The cluster's own could name an index from the config."""
    reason = f"this needs credentials with which the cluster allows {needs}"
    return Reply(status, EsfusionError(reason, status=status, kind="security_exception").body())


async def _metrics(fuser: Fuser, driver: Driver, exchange: Exchange) -> Reply:
    """Metrics matter most when the cluster is down. Nobody can vouch for the caller then, so it gets no names."""
    status = 200 if fuser.config.calls_as_itself else None
    with suppress(EsfusionError, TimeoutError):
        async with asyncio.timeout(_SCRAPE_SECONDS):
            health = Request("GET", "/_cluster/health", {"local": "true"})
            status = status or (await driver.run(ask(health, *range(300, 600)))).status
    if status in (401, 403):
        return _not_allowed(status, "`GET /_cluster/health`, which is the right `monitor`")
    if status == 200 and fuser.config.embedders:
        await _surveys.update(fuser, exchange.headers, driver)
    return Reply(200, metrics.exposition(fuser.config, with_names=status == 200))


def _feedback(fuser: Fuser, body: bytes) -> Plan[Reply]:
    experiment = fuser.config.experiments.get(experiment_of(read_feedback(body).search_id))
    # With rights to one of its indices, a caller can have taken part. With none, it cannot tell that it exists.
    targets = [quote(pattern, safe="*") for pattern in experiment.patterns] if experiment else ["_esfusion*"]
    replies = yield [probe_search(target, {}) for target in targets]
    if not (experiment and any(map(reached_an_index, replies))):
        if (status := max(reply.status for reply in replies)) >= 500 or status == 429:
            raise EsfusionError("the cluster cannot say just now whether this caller may search", status=503)
        if any(reply.status == 401 for reply in replies):
            return _not_allowed(401, "a search of the experiment's index")
        raise EsfusionError("feedback.search_id: is not from an experiment in this config that this caller can see")
    fuser.feedback(body)
    return Reply(200, {"acknowledged": True})


class _Surveys:
    """Measures the share of fresh vectors when the metrics are asked for, with the rights of whoever asks."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._next_at = 0.0

    async def update(self, fuser: Fuser, headers: dict[str, str], driver: Driver) -> None:
        """Starts a survey if one is due, and waits a little for it."""
        if (self._task is None or self._task.done()) and time.monotonic() >= self._next_at:
            self._task = asyncio.create_task(self._run(fuser, headers, driver))
        if self._task:
            await asyncio.wait([self._task], timeout=_WAIT_SECONDS)

    async def _run(self, fuser: Fuser, headers: dict[str, str], driver: Driver) -> None:
        started = time.monotonic()
        with suppress(EsfusionError):
            await driver.run(_measure(fuser, headers))
        self._next_at = time.monotonic() + min(600, _REST * (time.monotonic() - started))


def _measure(fuser: Fuser, headers: dict[str, str]) -> Plan[None]:
    for rule in fuser.config.rules:
        for pattern in rule.patterns if rule.adds_a_leg else ():
            with suppress(Refused, EsfusionError):
                engine = yield from engine_of(fuser.call(pattern, headers).facts)
                for found in (yield from survey(engine, pattern, rule)):
                    metrics.FRESH_VECTORS.labels(pattern, found.rule.stored_field).set(found.share)


_surveys = _Surveys()
