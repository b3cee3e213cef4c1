"""What the logs of live experiments show, with a verdict on each."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from esfusion.errors import needs_extra
from esfusion.experiments.log import Record
from esfusion.experiments.report.tally import ExperimentReport, ExperimentTally
from esfusion.experiments.visits import ODDITIES, Oddities, visits

with needs_extra("compare"):  # these load SciPy
    from esfusion.experiments.report.paired import InterleavingTally, ShadowTally
    from esfusion.experiments.report.split import SplitTally

__all__ = ["ExperimentReport", "summarize"]

_TALLIES: dict[str, type[ExperimentTally]] = {
    "shadow": ShadowTally,
    "split": SplitTally,
    "interleave": InterleavingTally,
}


def summarize(records: Iterable[Record], goal: str | None = None) -> list[ExperimentReport]:
    """Returns one report for each experiment, and for each of its setups, newest first.

    `records` is iterated twice.

    `goal` is "click" or an event's name, which then decides alone. Without one, clicks and purchases decide.
    """
    oddities: Oddities = defaultdict(Counter)
    tallies: defaultdict[str, dict[object, ExperimentTally]] = defaultdict(dict)
    for visit in visits(records, oddities):
        search = visit.search
        setups, setup = tallies[search.experiment], (search.type, search.profiles, search.shares)
        if setup not in setups:
            setups[setup] = _TALLIES[search.type](search, oddities[search.experiment], goal)
        setups[setup].add(visit)

    reports = []
    for name in sorted(oddities):
        found = sorted((tally.report() for tally in tallies[name].values()), key=lambda report: report.last or "")[::-1]
        no_searches = "No verdict: these logs hold its clicks, but none of its searches."
        found = found or [ExperimentReport(name, None, [no_searches], "No verdict")]
        last = found[0]
        last.oddities = dict(+oddities[name])
        if len(found) > 1:
            last.notes.append(f"Its type, arms or shares changed, so its {len(found)} setups are reported apart.")
        last.notes += [f"{text}: {last.oddities[kind]:,}." for kind, text in ODDITIES.items() if kind in last.oddities]
        reports += found
    return reports
