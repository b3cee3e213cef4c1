"""Keeps track of the plans that run beside searches, so that they are few and end with the connections they use.

A plan's `owner` is whatever holds those connections. The owner calls `finish` or `finish_async` before it closes them.
"""

import asyncio
import atexit
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from esfusion import forks
from esfusion.experiments.log import flush_logs
from esfusion.wire import Background, Plan

LIFE_SECONDS = 30
CLOSE_SECONDS = 5


@dataclass(eq=False)
class _Job:
    plan: Plan[None]
    owner: object
    task: "asyncio.Task[None] | None" = None  # None in a thread
    ended: threading.Event = field(default_factory=threading.Event)
    _stepping: threading.Lock = field(default_factory=threading.Lock)

    @property
    def kind(self) -> str:
        """The function that made the plan. Each has its own places, so slow shadow searches keep nothing else out."""
        return str(getattr(self.plan, "__qualname__", ""))

    def steps(self) -> Plan[None]:
        """Yields the plan's steps until it ends, runs out of time or is stopped by another thread."""
        end = time.monotonic() + LIFE_SECONDS
        replies: Any = None
        try:
            while time.monotonic() < end:
                with self._stepping:
                    batch = self.plan.send(replies)
                replies = yield batch
        except StopIteration:
            return
        finally:
            self.stop()

    def stop(self) -> None:
        """Ends the plan where it waits, which runs its `finally` blocks."""
        with self._stepping:
            self.plan.close()


class _Jobs:
    def __init__(self) -> None:
        self._running: list[_Job] = []
        self._lock = threading.Lock()
        self._inherited: list[_Job] = []
        forks.in_child(self, _Jobs._leave_to_the_parent)

    def _leave_to_the_parent(self) -> None:
        self._inherited += self._running  # collecting them would run their `finally` blocks a second time
        self._running, self._lock = [], threading.Lock()

    def admit(self, job: _Job, most: int) -> bool:
        with self._lock:
            # A task never ends once its event loop is closed.
            self._running = [each for each in self._running if not (each.task and each.task.get_loop().is_closed())]
            if sum(1 for each in self._running if each.kind == job.kind) >= most:
                return False
            self._running.append(job)
            return True

    def remove(self, job: _Job) -> None:
        with self._lock:
            self._running = [each for each in self._running if each is not job]
        job.ended.set()

    def running(self) -> list[_Job]:
        return list(self._running)


_jobs = _Jobs()


def start(step: Background, owner: object, drive: Callable[[Plan[None]], None]) -> bool:
    """Runs a plan in a thread, and tells whether there was room. The plan reports its own failures."""
    job = _Job(step.plan, owner)

    def run() -> None:
        with suppress(Exception):
            drive(job.steps())
        _jobs.remove(job)

    if not _jobs.admit(job, step.most):
        return False
    try:
        threading.Thread(target=run, name="esfusion-background", daemon=True).start()
    except RuntimeError:  # the system has no thread to give
        _jobs.remove(job)
        return False
    return True


def start_async(step: Background, owner: object, drive: Callable[[Plan[None]], Awaitable[None]]) -> bool:
    """Runs a plan in a task, and tells whether there was room. The plan reports its own failures."""
    job = _Job(step.plan, owner)

    async def run() -> None:
        with suppress(Exception):
            async with asyncio.timeout(LIFE_SECONDS):
                await drive(step.plan)

    if not _jobs.admit(job, step.most):
        return False
    job.task = asyncio.create_task(run())
    job.task.add_done_callback(lambda _: _jobs.remove(job))
    return True


def finish(owner: object) -> None:
    """Gives an owner's threads a few seconds, stops those that remain, and writes what they logged to disk."""
    _finish_threads(lambda job: job.owner is owner)


def _finish_threads(is_wanted: Callable[[_Job], bool]) -> None:
    def running() -> list[_Job]:
        return [job for job in _jobs.running() if job.task is None and is_wanted(job)]

    end = time.monotonic() + CLOSE_SECONDS
    while (jobs := running()) and time.monotonic() < end:  # a plan can start another
        jobs[0].ended.wait(end - time.monotonic())
    for job in jobs:
        job.stop()
        _jobs.remove(job)
    flush_logs()


async def finish_async(owner: object, seconds: float | None = None) -> None:
    """Gives an owner's tasks a few seconds, cancels those that remain, and writes what they logged to disk."""
    loop = asyncio.get_running_loop()

    def running() -> list["asyncio.Task[None]"]:
        tasks = (job.task for job in _jobs.running() if job.owner is owner)
        return [task for task in tasks if task and task.get_loop() is loop and not task.done()]

    end = time.monotonic() + (CLOSE_SECONDS if seconds is None else seconds)
    try:
        while (tasks := running()) and time.monotonic() < end:
            await asyncio.wait(tasks, timeout=end - time.monotonic())
    finally:
        for task in (tasks := running()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.to_thread(flush_logs)


atexit.register(_finish_threads, lambda job: True)
