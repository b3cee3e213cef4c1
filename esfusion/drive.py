"""Runs a plan, given a way to send one request."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from typing import Any, TypeVar, cast

from esfusion.wire import Plan, Reply, Request

T = TypeVar("T")
_THREADS = 8  # fewer than the connections that the official clients keep for a node


def drive(plan: Plan[T], send: Callable[[Request], Reply]) -> T:
    replies: Any = None
    with closing(plan):
        while True:
            try:
                batch = plan.send(replies)
            except StopIteration as end:
                return cast(T, end.value)
            if len(batch) == 1:
                replies = [send(batch[0])]
                continue
            with ThreadPoolExecutor(_THREADS) as pool:
                sent = [pool.submit(copy_context().run, send, request) for request in batch]
                replies = [future.result() for future in sent]


async def drive_async(plan: Plan[T], send: Callable[[Request], Awaitable[Reply]]) -> T:
    replies: Any = None
    with closing(plan):
        while True:
            try:
                batch = plan.send(replies)
            except StopIteration as end:
                return cast(T, end.value)
            if len(batch) == 1:
                replies = [await send(batch[0])]
                continue
            tasks = [asyncio.ensure_future(send(request)) for request in batch]
            try:
                replies = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
