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


class Shape(NamedTuple):
    depth: int
    refine: int
    weighs: bool

    def settings(self) -> Json:
        if self == shape_of({"profile": "auto"}):  # whose depth depends on the request
            return {"profile": "auto"}
        return {"profile": "auto", "depth": self.depth, "refine": self.refine, "weigh": self.weighs}


def shape_of(settings: Json) -> Shape:
    stated = {**BUILT_IN[settings.get("profile", "combsum")].stated, **settings}
    start = BUILT_IN["auto" if stated.get("weigh") else "combsum"]
    return Shape(stated.get("depth", start.depth), stated.get("refine", 0), stated.get("weigh", False))


def median_times(
    recorder: Recorder, queries: Sequence[Query], shapes: set[Shape], progress: Progress
) -> dict[Shape, float]:
    """Milliseconds, from shuffled searches."""
    times: dict[Shape, list[float]] = {shape: [] for shape in shapes}
    rng = random.Random(0)
    for done in range(1, _WARM_UP + _TIMED + 1):
        for shape in rng.sample(sorted(shapes), len(shapes)):
            body = recorder.body(rng.choice(queries)) | {"fusion": recorder.auto | shape.settings()}
            started = time.perf_counter()
            recorder.cluster.search(recorder.index, body)
            times[shape].append(time.perf_counter() - started)
        progress(done, _WARM_UP + _TIMED)
    return {shape: statistics.median(each[_WARM_UP:]) * 1000 for shape, each in times.items()}
