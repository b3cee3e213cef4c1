"""What `tune` found, as a table and sentences for the terminal, and as a page."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import yaml

from esfusion.pages.page import Markup, heading, side_by_side, table, tag
from esfusion.pages.plots import Estimate, Plot, Point, intervals, scatter
from esfusion.relevance.verdict import Verdict
from esfusion.stats.wording import p_in_table
from esfusion.tuning.record import Workload, workload_of
from esfusion.tuning.study import AUTO, Choice, Study
from esfusion.tuning.tune import TuningResult
from esfusion.wire import Json


def attempts_table(outcome: TuningResult, metric: str) -> list[list[str]]:
    rows = [["Cross-validated", metric, "95% interval", "Against", "Gain", "p", "Used"]]
    for each in outcome.attempts:
        (mean, low, high), gain = each.score, each.gain
        versus = [each.against or "", f"{gain.mean:+.4f}", p_in_table(gain.p)] if gain else ["", "", ""]
        used = "yes" if each.name == outcome.name else "no"
        rows.append([each.name, f"{mean:.4f}", f"{low:.4f} to {high:.4f}", *versus, used])
    return rows


def tuning_page(
    about: str, verdict: Verdict, outcome: TuningResult, metric: str, plots: Sequence[Plot], settings: Json
) -> Iterator[Markup]:
    yield heading(about, verdict.headline, *verdict.reasons)
    yield verdict.markup(metric)
    yield tag("h2", "How tuned was chosen")
    yield tag("p", outcome.summary, " Each way to fit is scored on queries that it was not fitted on.")
    yield table("Each way to fit", attempts_table(outcome, metric), id="summary")
    gains = [
        Estimate(name, gain.mean, gain.low, gain.high, verdict.tone(name))
        for name, standing in verdict.standings.items()
        if (gain := standing.gain)
    ]
    gained = intervals(f"Gain over {next(iter(verdict.standings))}", f"Gain in {metric}", gains)
    key = "Each grey point is one choice of fixed settings on all the queries. Those far below auto are left out."
    yield side_by_side(gained.figure("Bars are 95% intervals."), *(plot.figure(key) for plot in plots))
    yield tag("h2", "The profile")
    yield tag("pre", yaml.safe_dump({"profiles": {"tuned": settings}}, sort_keys=False, allow_unicode=True))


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
