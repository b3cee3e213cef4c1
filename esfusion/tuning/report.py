"""What `tune` found, as a table and sentences for the terminal, and as a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from esfusion.pages.markup import Markup, bullets, heading, side_by_side, table, tag
from esfusion.pages.page import write_page
from esfusion.pages.plots import Estimate, Plot, intervals
from esfusion.stats.paired import Difference, difference, interval
from esfusion.stats.wording import p_in_table, shown_p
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
        return [
            f"{claim} lexical, the search with no leg added: {self.metric} {gain.mean:+.4f} "
            f"(95% interval {gain.low:+.4f} to {gain.high:+.4f}, {shown_p(gain.p)})."
        ]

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
        estimates = [
            Estimate(
                label,
                gain.mean,
                gain.low,
                gain.high,
                ("good" if gain.mean > 0 else "bad") if gain.significant else "faint",
            )
            for label, gain in gains.items()
            if gain
        ]
        if estimates:
            plot = intervals("What each step gains", f"Gain in {self.metric}", estimates)
            yield plot.figure("Bars are 95% intervals. Colour marks a gain or a loss that is beyond chance.")
