"""Runs a slow function in a process of its own.

In a thread it would slow the searches that the proxy is serving, and could not be stopped.
"""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from esfusion.errors import EsfusionError, OverLimit

T = TypeVar("T")


async def run_apart(seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """Returns the function's result. Its process ends if time runs out, or if the caller leaves."""
    job = await asyncio.to_thread(pickle.dumps, (function, arguments))
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    try:
        async with asyncio.timeout(seconds):
            output, _ = await asyncio.to_thread(child.communicate, job)
    except TimeoutError:
        raise OverLimit("timeouts.search", f"the work did not finish within {seconds:g} s") from None
    finally:
        child.kill()
    if child.returncode:
        raise EsfusionError("esfusion failed; its log says where", status=500, kind="exception")
    result, problem = pickle.loads(output)
    if problem:
        raise EsfusionError(problem)
    return cast(T, result)


def _work() -> tuple[Any, str | None]:
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        return function(*arguments), None
    except EsfusionError as error:
        return None, str(error)


if __name__ == "__main__":
    pickle.dump(_work(), sys.stdout.buffer)
