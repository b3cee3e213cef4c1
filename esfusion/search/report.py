"""What a fused search tells about itself, for metrics, logs and spans. Nothing in it is the caller's own text."""

import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from esfusion import tracing
from esfusion.errors import OverLimit
from esfusion.wire import Json, Reply


class LegReport(NamedTuple):
    kind: str  # "lexical" or "knn"
    seconds: float  # by the cluster's clock
    hits: int
    found: Set[object]  # their keys
    failed: bool


def has_failed(replies: Sequence[Reply]) -> bool:
    """Tells whether a leg failed on every shard that its searches reached."""
    answered = any(reply.ok and reply.body["_shards"]["total"] for reply in replies)
    return not answered and not all(reply.ok for reply in replies)


def leg_report(is_vector: bool, replies: Sequence[Reply], found: Set[object]) -> LegReport:
    answers = [reply.body for reply in replies if reply.ok]
    seconds = max((answer.get("took", 0) for answer in answers), default=0) / 1000
    hits = sum(len(answer["hits"]["hits"]) for answer in answers)
    return LegReport("knn" if is_vector else "lexical", seconds, hits, found, has_failed(replies))


@dataclass(slots=True)
class Report:
    profile: str
    outcome: str = "error"  # or "ok", "partial" if shards or legs are missing, "abandoned" if the driver gave up
    seconds: float = 0.0
    sub_requests: int = 0  # searches sent to the cluster, however they were packed
    legs: Sequence[LegReport] = ()

    def count_searches(self, count: int) -> None:
        self.sub_requests += count

    def note_legs(self, legs: Sequence[LegReport]) -> None:
        self.legs = legs

    def finish(self, is_partial: bool) -> None:
        self.outcome = "partial" if is_partial else "ok"

    @property
    def overlap(self) -> float | None:
        """The share of the shortest leg's hits that every leg found."""
        found = sorted((leg.found for leg in self.legs), key=len)
        if len(found) < 2 or not found[0]:
            return None
        return len(set(found[0]).intersection(*found[1:])) / len(found[0])

    def fields(self) -> Json:
        about = {"profile": self.profile, "outcome": self.outcome, "sub_requests": self.sub_requests}
        return about | {
            "overlap": self.overlap,
            "legs": [leg.kind for leg in self.legs],
            "leg_hits": [leg.hits for leg in self.legs],
            "leg_ms": [round(leg.seconds * 1000) for leg in self.legs],
        }


class Outcome(NamedTuple):
    """What became of a search that esfusion was asked to fuse."""

    kind: str  # "fused", "degraded" or "forwarded"
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}; reason={self.reason}" if self.reason else self.kind


# Is told of each fused search as it ends, of each outcome, and of each refusal at a limit.
Watcher: TypeAlias = Callable[[Report | Outcome | OverLimit], None]


@contextmanager
def reporting(profile: str, watcher: Watcher | None) -> Iterator[Report]:
    """Times a search, and hands its report to the watcher and the current span however it ends."""
    report, started = Report(profile), time.perf_counter()
    try:
        yield report
    except GeneratorExit:
        report.outcome = "abandoned"
        raise
    finally:
        report.seconds = time.perf_counter() - started
        if watcher:
            watcher(report)
        if tracing.is_on():
            tracing.describe({f"esfusion.{key}": value for key, value in report.fields().items()})
