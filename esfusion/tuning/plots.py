"""The plots of what `tune` and `calibrate` found."""

from collections.abc import Mapping

import numpy as np

from esfusion.pages.plots import Line, Plot, Point, scatter
from esfusion.tuning.calibrate import Reliability
from esfusion.tuning.latency import Workload, workload_of
from esfusion.tuning.study import AUTO, Choice, Study
from esfusion.tuning.tune import TuningResult


def tuning_plots(study: Study, outcome: TuningResult, times: Mapping[Workload, float]) -> list[Plot]:
    """Plots each of the fixed settings on all queries, with `auto` and the cross-validated choice marked."""
    everyone = np.arange(len(study.recordings))
    auto = study.score(Choice(AUTO), everyone).mean()
    scored = [(workload_of(each), study.score(Choice(each), everyone).mean(), "") for each in study.grid()]
    # A leg that is switched off would squeeze the rest into a line.
    scored = [*(each for each in scored if each[1] >= auto - 0.03), (workload_of(AUTO), auto, "auto")]
    scored += [
        (workload_of(outcome.choice.settings), attempt.score[0], "tuned")
        for attempt in outcome.attempts[1:]
        if attempt.name == outcome.name
    ]

    def plot(title: str, x_label: str, x_of: Mapping[Workload, float]) -> Plot:
        points = [Point(x_of[workload], y, name, tone="accent" if name else "faint") for workload, y, name in scored]
        return scatter(title, x_label, f"nDCG@{study.cutoff}", points)

    return [
        plot("Quality against depth", "Hits taken from each leg", {workload: workload[0] for workload in times}),
        plot("Quality against latency", "Median latency in ms", times),
    ]


def reliability_plot(reliability: Reliability) -> Plot:
    points = [Point(given, found, f"{count:,} hits") for given, found, count in reliability.bins]
    perfect = Line([(0, 0), (1, 1)], tone="faint")
    return scatter("Held-out hits, by their chance", "Chance given", "Share relevant", points, [perfect])
