"""What is remembered of a cluster between searches. By default only the caller who learnt a fact can reach it."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import TLRUCache

from esfusion.wire import OUR_HEADERS, Plan

T = TypeVar("T")

# How long a fact lasts, in seconds.
UNTIL_REFRESH = 1.0  # as long as a search can miss a write by default
SHORT = 10.0
LONG = 300.0  # for what changes only by an upgrade, or is checked by each search that uses it

# Content negotiation, tracing and load balancers set these, and many change with each request.
_SAYS_NOTHING_OF_RIGHTS = re.compile(
    rf"accept|content-|user-agent|host|connection|expect|referer|origin|sec-|via|baggage|b3|cf-(?!access)|{OUR_HEADERS}"
    r"|x-(elastic-client-meta|opaque-id|b3-|envoy-|datadog-|amz-cf-|varnish|azure-|request-start|queue-start)"
    r"|(x-)?(original-)?forwarded(-(for|host|port|proto|scheme|server|prefix))?$"
    r"|newrelic|idempotency-key|.*(trace|span|(request|correlation|transaction)-?id$|-ip$)"
)
_LOOKS_LIKE_A_LOGIN = re.compile(r"auth|cookie|user|role|group|tenant|token|key|cert|session|security|oidc|jwt|email")

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it lacks
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True, eq=False)
class Fact(Generic[T]):
    """A kind of thing to remember."""

    name: str
    seconds: float
    of_target: bool = True  # or else of the whole cluster
    # A hint only chooses how to search, and is never shown. So requests with the same login can share it.
    is_hint: bool = False
    is_shared: bool = False  # by all callers, so nothing of it may show until the cluster has told this caller the same


class _Entry(NamedTuple):
    value: Any
    learnt_at: float
    seconds: float


def _expiry(_key: Hashable, entry: _Entry, now: float) -> float:
    return now + entry.seconds


class Memory:
    """The facts of one cluster, for all callers and threads. When it is full, the least recently used one goes."""

    def __init__(self, most: int = 4096, clock: Callable[[], float] = time.monotonic) -> None:
        self._entries: TLRUCache[Hashable, _Entry] = TLRUCache(most, _expiry, clock)
        self._clock = clock

    def of(self, headers: Mapping[str, str], target: str = "") -> "Facts":
        """Returns the facts of whoever these lower-case headers identify, about one target."""
        # A header that esfusion does not know may tell the cluster, or a gateway before it, who is asking.
        telling = sorted(pair for pair in headers.items() if not _SAYS_NOTHING_OF_RIGHTS.match(pair[0]))
        login = [pair for pair in telling if _LOOKS_LIKE_A_LOGIN.search(pair[0])]
        return Facts(self._entries, self._clock, _digest(telling), _digest(login), target)

    def forget_indices(self) -> None:
        """Drops what a change to an index or a pipeline may have outdated."""
        with _lock:
            for key in [key for key in self._entries if key[0].seconds < LONG]:  # type: ignore[index]
                self._entries.pop(key, None)


def _digest(headers: list[tuple[str, str]]) -> bytes:
    return hashlib.blake2b(repr(headers).encode(), digest_size=16).digest()


@dataclass(frozen=True, slots=True)
class Facts:
    """One caller's facts about one target. `about` tells apart several facts of a kind, such as one for each field."""

    _entries: TLRUCache[Hashable, _Entry]
    _clock: Callable[[], float]
    _caller: bytes
    _login: bytes
    target: str  # percent-encoded
    _since: float = 0.0

    def get(self, fact: Fact[T], about: Hashable = None) -> T | None:
        entry = self._entry(fact, about)
        return entry.value if entry else None

    def put(self, fact: Fact[T], value: T, about: Hashable = None) -> None:
        with _lock:
            self._entries[self._key(fact, about)] = _Entry(value, self._clock(), fact.seconds)

    def claim(self, fact: Fact[T], value: T, about: Hashable = None) -> T:
        """Remembers the value unless there is one, and returns whichever then is."""
        with _lock:
            held: T = self._entries.setdefault(self._key(fact, about), _Entry(value, self._clock(), fact.seconds)).value
        return held

    def forget(self, fact: Fact[T], about: Hashable = None) -> None:
        with _lock:
            self._entries.pop(self._key(fact, about), None)

    def recall(self, fact: Fact[T], look_up: Plan[T], about: Hashable = None) -> Plan[T]:
        """Returns the fact, and runs the look-up only if it is not remembered."""
        if entry := self._entry(fact, about):
            remembered: T = entry.value
            return remembered
        value = yield from look_up
        self.put(fact, value, about)
        return value

    def afresh(self) -> "Facts":
        """Returns a view that ignores all that was learnt until now."""
        return replace(self, _since=self._clock())

    def _entry(self, fact: Fact[T], about: Hashable) -> _Entry | None:
        with _lock:
            try:
                entry = self._entries[self._key(fact, about)]
            except KeyError:
                return None
        return entry if entry.learnt_at >= self._since else None

    def _key(self, fact: Fact[T], about: Hashable) -> Hashable:
        whose = None if fact.is_shared else self._login if fact.is_hint else self._caller
        return fact, whose, self.target if fact.of_target else None, about
