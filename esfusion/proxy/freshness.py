"""Measures the share of fresh vectors when the metrics are asked for, with the rights of whoever asks."""

import asyncio
import time
from contextlib import suppress

from esfusion.engines.identify import engine_of
from esfusion.errors import EsfusionError
from esfusion.proxy import metrics
from esfusion.proxy.driver import Driver
from esfusion.routing import Fuser
from esfusion.vectors.survey import survey
from esfusion.wire import Plan, Refused

_REST = 50  # times as long as the last survey took, so that surveys cost a large cluster little
_WAIT_SECONDS = 2  # after that the scrape gets the last figures


class _Surveys:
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


update = _Surveys().update
