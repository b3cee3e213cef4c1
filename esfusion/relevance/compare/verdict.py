"""What a comparison found, and the sentences that say so."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from esfusion.stats.paired import Difference
from esfusion.stats.wording import listed, shown_p
from esfusion.wire import Json

# A profile that fails on this share of the queries, or was fitted on it, has that in the headline.
_TELLING = 0.05


@dataclass(frozen=True)
class Summary:
    """One arm. It is held against the baseline only on the queries that both answered."""

    means: dict[str, float]  # by labels such as nDCG@10
    interval: tuple[float, float]  # of the deciding metric
    p50_ms: float | None
    p95_ms: float | None
    failed: int
    compared: int  # the queries that both answered
    difference: Difference | None  # from the baseline, with judgments
    fitted_share: float = 0.0  # the share of the queries that `tune` fitted it on


@dataclass(frozen=True)
class Comparison:
    index: str
    queries: int
    judged: bool
    metric: str  # the label of the deciding one
    profiles: dict[str, Summary]  # the first is the baseline
    legs: dict[str, Summary]
    most_different: list[Json]
    diagnoses: list[str]
    seed: int

    @property
    def baseline(self) -> str:
        return next(iter(self.profiles))

    @property
    def arms(self) -> dict[str, Summary]:
        return self.profiles | self.legs

    @property
    def labels(self) -> list[str]:
        """The means that a table shows. With judgments, how alike the rankings are is beside the point."""
        labels = list(self.profiles[self.baseline].means)
        return [label for label in labels if not (self.judged and label.startswith(("Overlap", "RBO")))]

    @property
    def _on_trial(self) -> dict[str, Summary]:
        return dict(list(self.profiles.items())[1:]) or self.legs

    @property
    def rival(self) -> str:
        """The arm that the verdict is about: the best one, or without judgments the most different."""
        arms = self._on_trial
        if not self.judged:
            return min(arms, key=lambda name: arms[name].means[self.metric])
        return max(arms, key=lambda name: (_sign(arms[name]) > 0, arms[name].means[self.metric]))

    @property
    def headline(self) -> str:
        return self._finding()[0]

    @property
    def evidence(self) -> list[str]:
        """The figures behind the headline, and then whatever else qualifies it."""
        return [f"{self._finding()[1]}.", *self._remarks()]

    @property
    def verdict(self) -> str:
        return f"{self.headline}{':' if self.judged else ';'} {' '.join(self.evidence)}"

    def below(self, least: float) -> list[str]:
        """Returns the profiles on trial that score less. The baseline is on trial only if it is alone."""
        names = list(self.profiles)[1:] or [self.baseline]
        return [name for name in names if self.profiles[name].means[self.metric] < least]

    def as_json(self) -> Json:
        said = {"verdict": self.verdict, "headline": self.headline, "baseline": self.baseline, "rival": self.rival}
        found = asdict(self)
        for part in ("profiles", "legs"):
            found[part] = {name: arm.pop("means") | arm for name, arm in found[part].items()}
        return said | found

    def _finding(self) -> tuple[str, str]:
        """Returns the headline and its figures."""
        name, baseline = self.rival, self.baseline
        rival = self.arms[name]
        if failing := [each for each, arm in self.profiles.items() if arm.failed >= _TELLING * self.queries]:
            return listed([self._failures(each) for each in failing]), self._where_both_answered(name)
        if not rival.compared:
            return self._failures(name), self._where_both_answered(name)
        if not self.judged:
            return self._shared(name), "only judgments can say which is better"
        if not _sign(rival):
            return f"These queries do not show that {name} differs from {baseline}", self._figures(name)
        if _sign(rival) > 0:
            winner, beaten, figures = name, baseline, self._figures(name)
        else:
            winner, beaten, figures = baseline, listed(self._losers()), f"{name} has {self._figures(name)}"
        if self.arms[winner].fitted_share >= _TELLING:
            return f"{self._fit(winner)}, so they overstate its gain over {beaten}", figures
        return f"{winner} is better than {beaten}", figures

    def _remarks(self) -> Iterator[str]:
        headline, rival = self.headline, self.rival
        best = max(arm.means[self.metric] for arm in self.profiles.values())
        for name, leg in self.legs.items():
            if name != rival and leg.means[self.metric] > best and _sign(leg) > 0:
                yield f"{name} scores higher than every profile, so try weights that favour it."
        if self._losers() and _sign(self.arms[rival]) >= 0:
            yield f"{self.baseline} beats {listed(self._losers())}."
        for name, arm in (self.profiles | {rival: self.arms[rival]}).items():
            if arm.failed and self._failures(name) not in headline:
                yield f"{self._failures(name)}."
            if arm.fitted_share and self.judged:
                said = "" if self._fit(name) in headline else f"{self._fit(name)}, which flatters it. "
                yield f"{said}Compare {name} on queries that it has not seen."

    def _losers(self) -> list[str]:
        return [name for name, arm in self._on_trial.items() if _sign(arm) < 0]

    def _figures(self, name: str) -> str:
        found = self.arms[name].difference
        assert found
        test = f"corrected {shown_p(found.p)}, n = {self.arms[name].compared:,}"
        return f"{self.metric} {found.mean:+.4f} (95% interval {found.low:+.4f} to {found.high:+.4f}, {test})"

    def _shared(self, name: str) -> str:
        share = self.arms[name].means[self.metric.replace("RBO", "Overlap")]
        return f"{name} shares {share:.0%} of its hits with {self.baseline}"

    def _where_both_answered(self, name: str) -> str:
        if not self.arms[name].compared:
            return f"{name} and {self.baseline} answered no query in common"
        found = f"{name} against {self.baseline} has {self._figures(name)}" if self.judged else self._shared(name)
        return f"where both answered, {found}"

    def _failures(self, name: str) -> str:
        failed = self.arms[name].failed
        return f"{failed:,} of {name}'s {self.queries:,} searches failed ({_percent(failed / self.queries)})"

    def _fit(self, name: str) -> str:
        share = self.arms[name].fitted_share
        return f"{name} was fitted on {'' if share == 1 else f'{_percent(share)} of '}these queries"


def _sign(arm: Summary) -> int:
    """Returns 1 if the arm is surely better than the baseline, -1 if it is surely worse, and otherwise 0."""
    if not (arm.difference and arm.difference.significant):
        return 0
    return 1 if arm.difference.mean > 0 else -1


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
