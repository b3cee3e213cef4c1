"""Repairs objects in a forked child, which has its parent's locks and sockets but none of its threads."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")
_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def in_child(owner: T, repair: Callable[[T], None]) -> None:
    """Calls `repair(owner)` in each child that is forked while `owner` lives. A bound method would keep it alive."""
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_repair_all)
