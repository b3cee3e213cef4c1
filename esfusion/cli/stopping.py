"""How a command that changes the cluster stops early."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from esfusion.cli.printing import say


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that clean-up runs. An error's notes, on what is left behind, are printed."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            say(note)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
