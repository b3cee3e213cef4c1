"""How much a request may ask for, and how long anything may take."""

from dataclasses import dataclass, fields
from typing import Any

from esfusion import checks
from esfusion.errors import OverLimit

_LEAST_VALUES = 2**19


@dataclass(frozen=True, slots=True)
class Limits:
    search_bytes: int = 32 * 2**20  # about 4,000 searches with 384-dimension vectors
    nesting: int = 200  # the engines' own 30 levels of `bool` take 90
    legs: int = 100
    depth: int = 10_000  # the engines' own limit on k, and their default on a window
    candidates: int = 50_000  # each takes about 650 bytes
    msearch_items: int = 10_000
    in_flight: int = 1024  # a node's search queue holds 1,000
    buffered_bytes: int = 128 * 2**20  # parsed, a search takes about 11 times its size
    head_bytes: int = 128 * 2**10  # the engines take 16 KiB unless told otherwise

    def check(self, limit: str, what: str, found: int) -> None:
        if found > (most := getattr(self, limit)):
            raise OverLimit(f"limits.{limit}", f"{what} is {found:,}, and may be at most {most:,}")

    def check_values(self, what: str, *texts: bytes) -> None:
        """Raises if JSON holds too many values. Time and memory go by their number, and 32 MiB can hold ten million."""
        most = max(_LEAST_VALUES, self.search_bytes // 64)
        if sum(map(len, texts)) > most and (found := sum(raw.count(mark) for raw in texts for mark in b",{[")) > most:
            problem = f"{what} about {found:,} JSON values, and may hold {most:,}, or one for each 64 bytes allowed"
            raise OverLimit("limits.search_bytes", problem)


@dataclass(frozen=True, slots=True)
class Timeouts:
    """In seconds."""

    connect: float = 5
    search: float = 30  # most of the engines' clients have given up by then
    forward: float = 6 * 3600  # a reindex or a snapshot may take hours to answer
    caller: float = 60
    notice: float = 0
    drain: float = 30


def read_limits(given: Any) -> Limits:
    stated = checks.mapping(given, ("limits",), [each.name for each in fields(Limits)])
    # Python's stack holds no deeper a search.
    highs = {"nesting": 300}
    return Limits(**{key: checks.whole(stated[key], ("limits", key), 1, highs.get(key, 2**40)) for key in stated})


def read_timeouts(given: Any) -> Timeouts:
    stated = checks.mapping(given, ("timeouts",), [each.name for each in fields(Timeouts)])
    lows = {"notice": 0, "drain": 0}
    return Timeouts(**{key: checks.number(stated[key], ("timeouts", key), lows.get(key, 0.01), 1e6) for key in stated})
