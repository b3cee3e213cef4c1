"""Lets one plan at a time do some work, while others wait for it."""

import time
from concurrent.futures import Future

from esfusion.wire import Plan, Wait


class Turn:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self._ended = Future[None]()
        self._ended.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it for the others

    def end(self) -> None:
        self._ended.set_result(None)

    def wait(self, until: float) -> Plan[bool]:
        """Waits for the turn to end, and tells whether it did so by this time of `time.monotonic`."""
        if not self._ended.done() and time.monotonic() < until:
            yield [Wait(self._ended, until)]
        return self._ended.done()
