"""What a comparison found, as tables and as JSON."""

from dataclasses import asdict, dataclass

from esfusion.relevance.verdict import Verdict
from esfusion.wire import Json


@dataclass(frozen=True)
class Summary:
    """One arm. It is held against the baseline only on the queries that both answered."""

    means: dict[str, float]  # by labels such as nDCG@10
    interval: tuple[float, float]  # of the deciding metric
    p50_ms: float | None
    p95_ms: float | None
    failed: int
    compared: int  # the queries that both answered
    fitted_share: float  # the share of the queries that `tune` fitted it on


@dataclass(frozen=True)
class Comparison:
    index: str
    queries: int
    judged: bool
    metric: str  # the label of the deciding one
    profiles: dict[str, Summary]  # the first is the baseline
    legs: dict[str, Summary]
    verdict: Verdict
    most_different: list[Json]
    diagnoses: list[str]
    seed: int

    @property
    def baseline(self) -> str:
        return next(iter(self.profiles))

    @property
    def arms(self) -> dict[str, Summary]:
        return self.profiles | self.legs

    def table(self) -> list[list[str]]:
        """Returns each arm's means and times. With judgments, how alike the rankings are is beside the point."""
        unsaid = ("Overlap", "RBO") if self.judged else ()
        labels = [label for label in self.profiles[self.baseline].means if not label.startswith(unsaid)]
        top = f"Top {self.metric.partition('@')[2]}"
        rows = [[top, *(label.partition("@")[0] for label in labels), "p50 ms", "p95 ms", "Failed"]]
        for name, arm in self.arms.items():
            means = (f"{arm.means[label]:.{2 if 'Judged' in label else 4}f}" for label in labels)
            times = ("-" if ms is None else f"{ms:.1f}" for ms in (arm.p50_ms, arm.p95_ms))
            rows.append([name, *means, *times, f"{arm.failed:,}"])
        return rows

    def below(self, least: float) -> list[str]:
        """Returns the profiles on trial that score less. The baseline is on trial only if it is alone."""
        names = list(self.profiles)[1:] or [self.baseline]
        return [name for name in names if self.profiles[name].means[self.metric] < least]

    def as_json(self) -> Json:
        found = asdict(self)
        said = found.pop("verdict")
        standings = said.pop("standings")
        for part in ("profiles", "legs"):
            for name, arm in found[part].items():
                found[part][name] = arm.pop("means") | arm | {"difference": standings.get(name, {}).get("gain")}
        return {"verdict": str(self.verdict), "baseline": self.baseline, **said, **found}
