"""Runs a plan, given a way to send one request."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypeVar, cast

from esfusion import background, tracing
from esfusion.wire import Background, ModelStep, Plan, Reply, Request, Step, Wait

if TYPE_CHECKING:
    from esfusion.models.pool import Models, ModelTask

T = TypeVar("T")
AsyncSend = Callable[[Request], Awaitable[Reply]]
_THREADS = 8  # fewer than the connections that the official clients keep for a node
_DONE, _NO_ROOM = Reply(200, None), Reply(429, None)


@functools.cache
def models() -> "Models":
    """One pool for the process, so that each model is loaded once however many clients there are."""
    from esfusion.models.pool import Models

    return Models()


@contextmanager
def _submitted(step: ModelStep) -> Iterator["ModelTask"]:
    job = models().submit(step)
    try:
        with tracing.span(f"esfusion.{step.spec.role}"):
            yield job
    finally:
        job.cancel()


def _run_model(step: ModelStep) -> Reply:
    with _submitted(step) as job:
        while not job.done() and (seconds := job.remaining()) > 0:
            wait([job], seconds)
        return job.reply()


async def _run_model_async(step: ModelStep) -> Reply:
    with _submitted(step) as job:
        ended = asyncio.wrap_future(job)
        ended.add_done_callback(lambda _: ended.cancelled() or ended.exception())  # or asyncio logs it as unread
        while not job.done() and (seconds := job.remaining()) > 0:
            await asyncio.wait([ended], timeout=seconds)
        return job.reply()


def drive(plan: Plan[T], send: Callable[[Request], Reply], owner: object = None) -> T:
    """Runs a plan to its end. `owner` holds the connections, and finishes the background plans before it closes."""

    def run(step: Step) -> Reply:
        if isinstance(step, Request):
            return send(step)
        if isinstance(step, Background):
            return _DONE if background.start(step, owner, lambda plan: drive(plan, send, owner)) else _NO_ROOM
        if isinstance(step, Wait):
            wait([step.done], step.until - time.monotonic())
            return _DONE
        return _run_model(step)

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


async def _wait_async(step: Wait, deadline: asyncio.Timeout | None) -> None:
    def postpone(seconds: float) -> None:
        if deadline and not deadline.expired() and (when := deadline.when()):
            deadline.reschedule(when + seconds)

    longest, done = step.until - time.monotonic(), asyncio.wrap_future(step.done)
    postpone(longest)
    try:
        await asyncio.wait([done], timeout=longest)
    finally:
        done.cancel()
    postpone(min(0.0, time.monotonic() - step.until))


async def drive_async(
    plan: Plan[T], send: AsyncSend, owner: object = None, deadline: asyncio.Timeout | None = None
) -> T:
    """Runs a plan to its end, as `drive` does. The `deadline` around it is put off by as long as the plan pauses."""

    async def run(step: Step) -> Reply:
        if isinstance(step, Request):
            return await send(step)
        if isinstance(step, Background):
            started = background.start_async(step, owner, lambda plan: drive_async(plan, send, owner))
            return _DONE if started else _NO_ROOM
        if isinstance(step, Wait):
            await _wait_async(step, deadline)
            return _DONE
        return await _run_model_async(step)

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
