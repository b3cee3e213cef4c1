"""Gives a forked child connections of its own.

The search that loads a model before a server forks leaves a connection in the client's pool. Children that shared it
would read each other's answers.
"""

from collections.abc import Iterable
from typing import Any

import urllib3


def empty_pool(pool: urllib3.HTTPConnectionPool) -> None:
    """Forgets a pool's connections without a word to the server, since the parent still uses them."""
    if pool.pool is not None:
        size = pool.pool.maxsize
        pool.pool = pool.QueueCls(size)
        for _ in range(size):
            pool.pool.put(None)  # a place for a connection


def drop_connections(nodes: Iterable[Any]) -> None:
    """Empties the pools of an official sync client's nodes, which use either urllib3 or requests."""
    for node in nodes:
        if isinstance(getattr(node, "pool", None), urllib3.HTTPConnectionPool):
            empty_pool(node.pool)
        for adapter in getattr(getattr(node, "session", None), "adapters", {}).values():
            adapter.close()  # it makes new pools as they are needed
