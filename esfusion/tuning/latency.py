"""Times settings on the live cluster. What costs time is how much is read, not how it is added up."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from esfusion.config.profile import BUILT_IN
from esfusion.relevance.inputs.queries import Query
from esfusion.tuning.record import Progress, Recorder
from esfusion.wire import Json

_WARM_UP, _TIMED = 5, 25


class Workload(NamedTuple):
    depth: int
    refine: int
    weighs: bool

    def settings(self) -> Json:
        if self == workload_of({"profile": "auto"}):  # whose depth depends on the request
            return {"profile": "auto"}
        return {"profile": "auto", "depth": self.depth, "refine": self.refine, "weigh": self.weighs}


def workload_of(settings: Json) -> Workload:
    stated = {**BUILT_IN[settings.get("profile", "combsum")].stated, **settings}
    start = BUILT_IN["auto" if stated.get("weigh") else "combsum"]
    return Workload(stated.get("depth", start.depth), stated.get("refine", 0), stated.get("weigh", False))


def median_times(
    recorder: Recorder, queries: Sequence[Query], workloads: set[Workload], progress: Progress
) -> dict[Workload, float]:
    """Milliseconds, from shuffled searches."""
    times: dict[Workload, list[float]] = {workload: [] for workload in workloads}
    rng = random.Random(0)
    for done in range(1, _WARM_UP + _TIMED + 1):
        for workload in rng.sample(sorted(workloads), len(workloads)):
            body = recorder.body(rng.choice(queries)) | {"fusion": recorder.auto | workload.settings()}
            started = time.perf_counter()
            recorder.cluster.search(recorder.index, body)
            times[workload].append(time.perf_counter() - started)
        progress(done, _WARM_UP + _TIMED)
    return {workload: statistics.median(each[_WARM_UP:]) * 1000 for workload, each in times.items()}
