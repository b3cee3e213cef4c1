"""What `tune` found, as a table and sentences for the terminal, and as a page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from esfusion.pages.markup import Markup, bullets, heading, side_by_side, table, tag
from esfusion.pages.page import write_page
from esfusion.pages.plots import Estimate, Plot, Point, Tone, intervals, scatter
from esfusion.stats.paired import Difference, difference, interval
from esfusion.stats.wording import p_in_table, shown_p
from esfusion.tuning.latency import Workload, workload_of
from esfusion.tuning.study import AUTO, Choice, Study
from esfusion.tuning.tune import FitScore, TuningResult
from esfusion.wire import Json


@dataclass(frozen=True)
class TuningReport:
    outcome: TuningResult
    metric: str
    auto: Sequence[float]  # each query's score
    lexical: Sequence[float] | None  # the same, if the searches are a rule's text searches

    @property
    def attempts(self) -> list[FitScore]:
        return [*([FitScore("lexical", interval(self.lexical))] if self.lexical else []), *self.outcome.attempts]

    def rows(self) -> list[list[str]]:
        rows = [["Cross-validated", self.metric, "95% interval", "Against", "Gain", "p", "Kept"]]
        for each in self.attempts:
            (mean, low, high), gain = each.score, each.gain
            versus = [each.against or "", f"{gain.mean:+.4f}", p_in_table(gain.p)] if gain else ["", "", ""]
            accepted = ("yes" if each.accepted else "no") if gain else ""
            rows.append([each.name, f"{mean:.4f}", f"{low:.4f} to {high:.4f}", *versus, accepted])
        return rows

    def against_lexical(self) -> list[str]:
        """Returns a sentence on what adding the kNN leg gains before any tuning, if the rule adds one."""
        if not (gain := self._gain_over_lexical()):
            return []
        claim = f"auto is {'better' if gain.mean > 0 else 'worse'} than"
        claim = claim if gain.significant else "These queries do not show that auto differs from"
        figures = f"{gain.mean:+.4f} (95% interval {gain.low:+.4f} to {gain.high:+.4f}, {shown_p(gain.p)})"
        return [f"{claim} lexical, the search with no leg added: {self.metric} {figures}."]

    def write(self, path: Path, index: str, plots: Sequence[Plot], settings: Json, notes: Sequence[str]) -> None:
        write_page(path, "esfusion tuning", self._body(index, plots, settings, notes))

    def _gain_over_lexical(self) -> Difference | None:
        return difference(self.lexical, self.auto) if self.lexical else None

    def _body(self, index: str, plots: Sequence[Plot], settings: Json, notes: Sequence[str]) -> Iterator[Markup]:
        about = f"esfusion tuning · index {index} · {len(self.auto):,} queries"
        claim, _, why = self.outcome.verdict.partition(": ")
        why = why if why.startswith(self.metric) else why[:1].upper() + why[1:]
        yield heading(about, claim, why, *self.against_lexical())
        yield table("Each way to fit", self.rows(), id="summary")
        yield tag("p", "Each way to fit is scored on queries that it was not fitted on.", class_="soft")
        key = "Each grey point is one choice of fixed settings on all the queries. Those far below auto are left out."
        yield side_by_side(*self._gains(), *(plot.figure(key) for plot in plots))
        yield tag("h2", "The profile")
        yield tag("pre", yaml.safe_dump({"profiles": {"tuned": settings}}, sort_keys=False, allow_unicode=True))
        yield bullets(notes, id="notes")

    def _gains(self) -> Iterator[Markup]:
        gains = {"auto over lexical": self._gain_over_lexical()}
        gains |= {f"{each.name} over {each.against}": each.gain for each in self.outcome.attempts}
        tested = {label: gain for label, gain in gains.items() if gain}
        if estimates := [Estimate(label, d.mean, d.low, d.high, _tone(d)) for label, d in tested.items()]:
            plot = intervals("What each step gains", f"Gain in {self.metric}", estimates)
            yield plot.figure("Bars are 95% intervals. Colour marks a gain or a loss that is beyond chance.")


def _tone(gain: Difference) -> Tone:
    return ("good" if gain.mean > 0 else "bad") if gain.significant else "faint"


def tuning_plots(study: Study, outcome: TuningResult, times: Mapping[Workload, float]) -> list[Plot]:
    """Plots each of the fixed settings on all queries, with `auto` and the cross-validated choice marked."""
    everyone = np.arange(len(study.recordings))
    auto = study.score(Choice(AUTO), everyone).mean()
    scored = [(workload_of(each), study.score(Choice(each), everyone).mean(), "") for each in study.grid()]
    # A leg that is switched off would squeeze the rest into a line.
    scored = [*(each for each in scored if each[1] >= auto - 0.03), (workload_of(AUTO), auto, "auto")]
    won = [attempt for attempt in outcome.attempts[1:] if attempt.name == outcome.name]
    scored += [(workload_of(outcome.choice.settings), attempt.score[0], "tuned") for attempt in won]

    def plot(title: str, x_label: str, x_of: Mapping[Workload, float]) -> Plot:
        points = [Point(x_of[workload], y, name, tone="accent" if name else "faint") for workload, y, name in scored]
        return scatter(title, x_label, f"nDCG@{study.cutoff}", points)

    return [
        plot("Quality against depth", "Hits taken from each leg", {workload: workload[0] for workload in times}),
        plot("Quality against latency", "Median latency in ms", times),
    ]
