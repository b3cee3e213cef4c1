"""Runs a plan, given a way to send one request."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypeVar, cast

from esfusion import tracing
from esfusion.errors import EsfusionError
from esfusion.wire import Background, ModelCall, Plan, Reply, Request, Step

if TYPE_CHECKING:
    from esfusion.models.pool import Models

T = TypeVar("T")
_THREADS = 8  # fewer than the connections that the official clients keep for a node
# Background work that finds this many others running is dropped, so a slow arm cannot pile up.
_background = threading.BoundedSemaphore(4)
BACKGROUND_SECONDS = 30
_tasks: set["asyncio.Future[None]"] = set()  # the event loop does not keep them alive
_STARTED = Reply(202, None)


@functools.cache
def models() -> "Models":
    """One pool for the process, so that each model is loaded once however many clients there are."""
    from esfusion.models.pool import Models

    return Models()


@contextmanager
def _submitted(call: ModelCall) -> Iterator[Future[list[float]]]:
    from esfusion.models.pool import timed_out

    future = models().submit(call.spec, call.query, call.texts)
    try:
        with tracing.span(f"esfusion.{call.spec.role}"):
            yield future
    except TimeoutError:
        raise timed_out(call.spec) from None
    finally:
        future.cancel()


def _ended(task: "asyncio.Future[None]") -> None:
    _tasks.discard(task)
    _background.release()
    if not task.cancelled():
        task.exception()  # the plan has logged its own failure


def drive(plan: Plan[T], send: Callable[[Request], Reply]) -> T:
    def in_background(plan: Plan[None]) -> None:
        with suppress(Exception):  # the plan has logged its own failure
            drive(plan, send)
        _background.release()

    def run(step: Step) -> Reply:
        if isinstance(step, Request):
            return send(step)
        if isinstance(step, Background):
            if _background.acquire(blocking=False):
                threading.Thread(target=in_background, args=(step.plan,), name="esfusion-shadow", daemon=True).start()
            return _STARTED
        try:
            with _submitted(step) as future:
                return Reply(200, future.result(step.spec.timeout))
        except EsfusionError as error:
            return Reply(error.status, error.body())

    replies: Any = None
    with closing(plan):
        while True:
            try:
                batch = plan.send(replies)
            except StopIteration as end:
                return cast(T, end.value)
            if len(batch) == 1:
                replies = [run(batch[0])]
                continue
            with ThreadPoolExecutor(_THREADS) as pool:
                sent = [pool.submit(copy_context().run, run, step) for step in batch]
                replies = [future.result() for future in sent]


async def drive_async(plan: Plan[T], send: Callable[[Request], Awaitable[Reply]]) -> T:
    async def run(step: Step) -> Reply:
        if isinstance(step, Request):
            return await send(step)
        if isinstance(step, Background):
            if _background.acquire(blocking=False):
                task = asyncio.ensure_future(asyncio.wait_for(drive_async(step.plan, send), BACKGROUND_SECONDS))
                _tasks.add(task)
                task.add_done_callback(_ended)
            return _STARTED
        try:
            with _submitted(step) as future:
                return Reply(200, await asyncio.wait_for(asyncio.wrap_future(future), step.spec.timeout))
        except EsfusionError as error:
            return Reply(error.status, error.body())

    replies: Any = None
    with closing(plan):
        while True:
            try:
                batch = plan.send(replies)
            except StopIteration as end:
                return cast(T, end.value)
            if len(batch) == 1:
                replies = [await run(batch[0])]
                continue
            tasks = [asyncio.ensure_future(run(step)) for step in batch]
            try:
                replies = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
