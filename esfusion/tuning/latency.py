"""Times settings on the live cluster. What costs time is how much is read, not how it is added up."""

import random
import statistics
import time
from collections.abc import Sequence

from esfusion.config.profile import BUILT_IN
from esfusion.relevance.inputs.queries import Query
from esfusion.tuning.record import Progress, Recorder
from esfusion.wire import Json

Shape = tuple[int, int]  # the depth, and the hits that are refined
_WARM_UP, _TIMED = 5, 25


def shape_of(settings: Json) -> Shape:
    start = BUILT_IN[settings.get("profile", "combsum")]
    return settings.get("depth", start.depth), settings.get("refine", start.refine)


def median_times(
    recorder: Recorder, queries: Sequence[Query], shapes: set[Shape], progress: Progress
) -> dict[Shape, float]:
    """Milliseconds, from shuffled searches."""
    times: dict[Shape, list[float]] = {shape: [] for shape in shapes}
    rng = random.Random(0)
    for done in range(1, _WARM_UP + _TIMED + 1):
        for depth, refine in rng.sample(sorted(shapes), len(shapes)):
            body = recorder.body(rng.choice(queries)) | {
                "fusion": {"profile": "auto", "depth": depth, "refine": refine}
            }
            started = time.perf_counter()
            recorder.cluster.search(recorder.index, body)
            times[depth, refine].append(time.perf_counter() - started)
        progress(done, _WARM_UP + _TIMED)
    return {shape: statistics.median(each[_WARM_UP:]) * 1000 for shape, each in times.items()}
