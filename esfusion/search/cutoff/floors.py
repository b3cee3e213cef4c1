"""Remembers each caller's floor, and keeps it up to date in the background.

Measuring takes 64 searches, so callers pass measurements on. But one is used only after its deciding probes have been
run again with the caller's own rights, so a floor is always the score of a document that this caller may see.
"""

import logging
import time
from collections.abc import Hashable
from contextlib import suppress

from esfusion.engines.memory import LONG, Fact, Facts
from esfusion.errors import EsfusionError
from esfusion.search.cutoff.probing import Measurement, Prober
from esfusion.search.cutoff.turns import Turn
from esfusion.search.session import LearntQuirk
from esfusion.wire import Background, Plan, Refused

log = logging.getLogger("esfusion")

WAIT_SECONDS = 2.0  # for a caller's first floor, from when its probes began
CHECK_SECONDS = 5.0  # between two checks that a floor still holds, and between two tries if probing fails
MEASURE_SECONDS = 60.0  # between two measurements while it holds, since a check runs only a few probes

_DAY = 86_400.0
_OF_CALLER = Fact[Measurement]("caller's floor", _DAY)
_OF_LOGIN = Fact[Measurement]("latest floor of a login", _DAY, is_hint=True)
_OF_ANYONE = Fact[Measurement]("latest floor", _DAY, is_shared=True)
_CHECKED = Fact[bool]("floor was checked", CHECK_SECONDS)
_MEASURING = Fact[Turn]("turn to measure a floor", 30.0, is_shared=True)
_FAILED_AT = Fact[float]("when probing failed", LONG, is_hint=True)
_FAILURES = (Refused, EsfusionError, LearntQuirk)


class Floors:
    """The floor of one caller on one target. `pit` is the id of the search's point in time, if it has one."""

    def __init__(self, facts: Facts, prober: Prober, pit: Hashable = None) -> None:
        self._facts, self._prober, self._pit = facts, prober, pit
        self._subject = prober.subject
        self._own = (prober.subject, pit)

    def current(self) -> Plan[Measurement | None]:
        """Returns the measurement to search with, or None if there is none yet."""
        known = self._facts.get(_OF_CALLER, self._own)
        if not known:
            return (yield from self._first())
        # A point in time keeps its floor, so that its pages agree.
        if self._pit is None and not self._facts.get(_CHECKED, self._own):
            self._facts.put(_CHECKED, True, self._own)
            yield [Background(self._refresh())]
        return known

    def _first(self) -> Plan[Measurement | None]:
        """Borrows a measurement, or waits a short time for a new one."""
        give_up = time.monotonic() + WAIT_SECONDS
        while True:
            checked, holds = yield from self._check()
            if holds:
                return checked
            turn = yield from self._start_measuring()
            # Probes that have failed, or have had their time, hold up no further search.
            if not turn or self._has_failed() or not (yield from turn.wait(min(give_up, turn.began + WAIT_SECONDS))):
                return checked
            measured = self._facts.get(_OF_CALLER, self._own)
            if measured or self._has_failed() or time.monotonic() >= give_up:
                return measured or checked

    def _refresh(self) -> Plan[None]:
        _, holds = yield from self._check()
        if not holds:
            yield from self._start_measuring()

    def _check(self) -> Plan[tuple[Measurement | None, bool]]:
        """Repeats known measurements for this caller, and tells whether a recent one came out the same."""
        places = ((_OF_CALLER, self._own), (_OF_LOGIN, self._subject), (_OF_ANYONE, self._subject))
        known = [each for fact, about in places if (each := self._facts.get(fact, about))]
        recent = {each.made_at: each for each in known if time.monotonic() - each.made_at < MEASURE_SECONDS}
        repeated = None
        with suppress(*_FAILURES):
            for earlier in list(recent.values()) or known[:1]:
                repeated = yield from self._prober.repeat(earlier)
                if recent and repeated.agrees_with(earlier):
                    self._keep(earlier)
                    return earlier, True
        return repeated, False

    def _start_measuring(self) -> Plan[Turn | None]:
        """Returns the turn of whoever is measuring this target, or None if nobody can now."""
        failed_at = self._facts.get(_FAILED_AT, self._subject)
        if failed_at is not None and time.monotonic() - failed_at < CHECK_SECONDS:
            return None
        turn = Turn()
        if (holder := self._facts.claim(_MEASURING, turn, self._subject)) is not turn:
            return holder
        (started,) = yield [Background(self._measure(turn))]
        if not started.ok:
            self._end(turn)
            yield from Turn().wait(time.monotonic() + WAIT_SECONDS / 20)  # for the measurements of other targets
        return turn

    def _measure(self, turn: Turn) -> Plan[None]:
        measured = None
        try:
            measured = yield from self._prober.measure()
        except _FAILURES as error:
            cause = error.reply.cause["type"] if isinstance(error, Refused) else type(error).__name__
            log.warning("could not measure the cut-off of an added kNN leg: %s", cause)
        finally:  # also when the connection fails, or the time of a background plan is up
            if measured:
                self._keep(measured)
                self._facts.put(_OF_ANYONE, measured, self._subject)
                self._facts.forget(_FAILED_AT, self._subject)
            else:
                self._facts.put(_FAILED_AT, time.monotonic(), self._subject)
            self._end(turn)

    def _keep(self, measured: Measurement) -> None:
        self._facts.put(_OF_CALLER, measured, self._own)
        self._facts.put(_CHECKED, True, self._own)
        self._facts.put(_OF_LOGIN, measured, self._subject)

    def _end(self, turn: Turn) -> None:
        self._facts.forget(_MEASURING, self._subject)
        turn.end()

    def _has_failed(self) -> bool:
        return self._facts.get(_FAILED_AT, self._subject) is not None
