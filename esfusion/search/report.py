"""What a fused search tells about itself, for metrics, logs and spans. Nothing in it is the caller's own text."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from esfusion.config import Profile
from esfusion.wire import Json


class LegReport(NamedTuple):
    kind: str  # "lexical" or "knn"
    seconds: float  # by the cluster's clock
    hits: int
    found: Set[object]  # their keys
    failed: bool


@dataclass(slots=True)
class Report:
    profile: Profile
    outcome: str = "error"  # or "ok", "partial" if shards or legs are missing, "abandoned" if the driver gave up
    seconds: float = 0.0
    sub_requests: int = 0  # searches sent to the cluster, however they were packed
    legs: Sequence[LegReport] = ()
    best_scores: Mapping[str, float] = field(default_factory=dict)  # by each leg's id, to watch a fitted profile drift

    @property
    def overlap(self) -> float | None:
        """The share of the shortest leg's hits that every leg found."""
        found = sorted((leg.found for leg in self.legs), key=len)
        if len(found) < 2 or not found[0]:
            return None
        return len(set(found[0]).intersection(*found[1:])) / len(found[0])

    def fields(self) -> Json:
        about = {"profile": self.profile.name, "outcome": self.outcome, "sub_requests": self.sub_requests}
        return about | {
            "overlap": self.overlap,
            "legs": [leg.kind for leg in self.legs],
            "leg_hits": [leg.hits for leg in self.legs],
            "leg_ms": [round(leg.seconds * 1000) for leg in self.legs],
        }
