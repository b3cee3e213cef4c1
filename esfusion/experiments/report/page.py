"""The reports of some experiments as one HTML page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from esfusion.experiments.report.measures import label
from esfusion.experiments.report.tables import details, most_different, reasons, tables, title
from esfusion.experiments.report.tally import ExperimentReport
from esfusion.pages.markup import Markup, bullets, heading, side_by_side, table, tag
from esfusion.pages.page import write_page
from esfusion.pages.plots import Estimate, Tone, intervals
from esfusion.stats.paired import ALPHA
from esfusion.wire import Json

_STYLE = "section + section { margin-top: 4rem; }\n"
_AMOUNTS = ("reciprocal_rank", "value_per_key")  # every other metric is a share


def write_report_page(path: Path, reports: Sequence[ExperimentReport], notes: Sequence[str]) -> None:
    """Writes a section for each report, and then the `notes` on the files that were read."""
    names = ", ".join(dict.fromkeys(report.experiment for report in reports))
    sections = (tag("section", *_section(report), aria_label=title(report)) for report in reports)
    remarks = (tag("p", note, class_="soft") for note in notes)
    write_page(path, f"esfusion report: {names}", [*sections, *remarks], _STYLE)


def _section(report: ExperimentReport) -> Iterator[Markup]:
    yield heading(title(report), report.headline, *reasons(report))
    for name, rows in tables(report):
        yield tag("h2", name)
        yield table(name, [["Query" if rows[0][0] == name else rows[0][0], *rows[0][1:]], *rows[1:]])
    if report.arms:
        yield side_by_side(*_differences(report), *_preferences(report), *_health(report))
    if searches := most_different(report):
        yield tag("h2", "The searches that differ most")
        rows = [[tag("bdi", query or "-"), id, alike] for alike, id, query in searches]
        yield table("The searches that differ most", [["Query", "Search", "Rank-biased overlap"], *rows])
    if lines := [*details(report), *report.notes]:
        yield tag("h2", "Details")
        yield bullets(lines)


def _tone(report: ExperimentReport, test: Json, gain: float) -> Tone:
    """Returns a colour for a clear result only if it decides, since more of another event may be better or worse."""
    if test["p"] >= ALPHA or report.is_spoiled:
        return "faint"
    return ("good" if gain > 0 else "bad") if test["decides"] else "accent"


def _differences(report: ExperimentReport) -> Iterator[Markup]:
    """Yields a plot for each metric that a split has tested."""
    control = next(iter(report.arms))
    by_metric = defaultdict[tuple[str, str | None], list[Estimate]](list)
    for each in report.comparison.get("differences", ()):
        estimate = Estimate(each["arm"], each["mean"], each["low"], each["high"], _tone(report, each, each["mean"]))
        by_metric[each["metric"], each["event"]].append(estimate)
    for (metric, event), estimates in by_metric.items():
        is_share = metric not in _AMOUNTS
        axis = f"Difference from {control}{', in points' if is_share else ''}"
        plot = intervals(f"Change in {label(metric, event)}", axis, estimates, percent=is_share)
        yield plot.figure("Chance can explain a difference whose 95% interval crosses 0.")


def _preferences(report: ExperimentReport) -> Iterator[Markup]:
    """Yields the plot of an interleaving's votes, if there were enough."""
    control, other, *_ = report.arms
    estimates = []
    for each in report.comparison.get("preferences", ()):
        side = 1 if each["ahead"] == other else -1
        low, lead, high = sorted(side * (2 * share - 1) for share in each["preference"].values())
        name = f"By {each['event']}, {each['voters']:,} votes"
        estimates.append(Estimate(name, lead, low, high, _tone(report, each, lead)))
    if estimates:
        plot = intervals(f"Lead of {other} over {control}", "Lead, as a share of the votes", estimates, percent=True)
        yield plot.figure(f"Left of 0, users prefer {control}. Chance can explain a lead whose 95% interval crosses 0.")


def _health(report: ExperimentReport) -> Iterator[Markup]:
    """Yields plots of what each arm served: how often nothing, how often a failure, and how fast."""
    empty, failed, times = [], [], []
    for name, arm in report.arms.items():
        if arm["no_result_share"] is not None:
            empty.append(_bar(name, arm["no_result_share"], "accent"))
        if arm["searches"]:
            failures = sum([*arm["errors"].values(), *arm["degraded"].values()])
            failed.append(_bar(name, failures / arm["searches"], "bad"))
        if arm["p50_ms"] is not None:
            times.append(Estimate(name, arm["p50_ms"], arm["p50_ms"], arm["p95_ms"]))
    if any(each.value for each in failed):
        yield intervals("Failed searches", "Share of the arm's searches", failed, percent=True).figure()
    if any(each.value for each in empty):
        yield intervals("Searches with no result", "Share of first pages", empty, percent=True).figure()
    if times:
        yield intervals("Latency", "Milliseconds", times).figure("The dot is the median, and the line ends at p95.")


def _bar(name: str, share: float, tone: Tone) -> Estimate:
    return Estimate(f"{name}, {share:.1%}", share, 0, share, tone if share else "faint")
