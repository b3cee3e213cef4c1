"""What rerankers and embedders share: a deadline, errors that are safe to show, and the user's own function."""

import inspect
import os
import pkgutil
from collections.abc import Callable
from typing import Any, TypeAlias

from esfusion.errors import EsfusionError

# Gives the seconds that remain. Raises TimeoutError once nobody waits for the result.
TimeLeft: TypeAlias = Callable[[], float]

LONGEST_WAIT_SECONDS = 120  # no search waits for a command, so it can sit out a service's rate limit
BATCH, SMALL_BATCH = 32, 8  # texts in one call: the most that TEI takes by default, and what any service takes
CORES = os.cpu_count() or 1


class Failure(Exception):
    """A cause in esfusion's own words. Any other exception's message may quote the query or a key."""


class Busy(Failure):
    """Another try may go better. `wait` is the seconds that the service asked for, if it did."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


def users_function(given: str | Callable[..., Any], arguments: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise EsfusionError(f"cannot import {given}: {type(error).__name__}: {error}") from error
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise EsfusionError(f"its `function` must be a plain function of {arguments}, not async")
    return function
