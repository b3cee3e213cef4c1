"""Keeps the speed of the machine out of a test's outcome."""

import functools
import inspect

import pytest

from esfusion.engines.memory import Memory


class Clock:
    """Stands in for `time.monotonic`. It all but stands still until a test moves it."""

    def __init__(self):
        self._now = 0.0

    def __call__(self):
        self._now += 1e-6  # so that of two readings one is the later
        return self._now

    def advance(self, seconds):
        self._now += seconds


@pytest.fixture
def clock(monkeypatch):
    """The clock by which the clients that this test makes forget what they have learnt of a cluster."""
    clock = Clock()
    monkeypatch.setattr(Memory, "__init__", functools.partialmethod(Memory.__init__, clock=clock))
    return clock


def patiently(seconds):
    """For a test in which something must beat a real timer, such as a proxy's, which no test can move.

    The test takes `seconds`, and scales all its times by it. A busy machine can miss a short limit, so a failed test
    runs again with longer ones, and the last failure stands. A wrong timer fails at every scale.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            for factor in (1, 3):
                try:
                    return test(**arguments, seconds=seconds * factor)
                except Exception as error:
                    print(f"With {seconds * factor:g} s: {error!r}")
            return test(**arguments, seconds=seconds * 10)

        others = [each for name, each in inspect.signature(test).parameters.items() if name != "seconds"]
        run.__signature__ = inspect.Signature(others)  # or pytest would look for a fixture of that name
        return run

    return decorate
