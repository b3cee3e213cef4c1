"""A report as tables and sentences, and as one HTML page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from esfusion.experiments.report.paired import evidence
from esfusion.experiments.report.split import change, label
from esfusion.experiments.report.tally import LISTS, ExperimentReport
from esfusion.pages.page import Markup, bullets, heading, side_by_side, table, tag, write_page
from esfusion.pages.plots import Estimate, Tone, intervals
from esfusion.stats.significance import ALPHA
from esfusion.wire import Json

Rows = list[list[str]]  # the headings first
_STYLE = "section + section { margin-top: 4rem; }\n"
_AMOUNTS = ("reciprocal_rank", "value_per_key")  # every other metric is a share


def _estimate(style: str) -> Callable[[Json], str]:
    return lambda value: f"{value['mean']:{style}} [{value['low']:{style}}, {value['high']:{style}}]"


def _total(causes: dict[str, int]) -> str:
    return f"{sum(causes.values()):,}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    **{key: (key.capitalize(), "{:,}".format) for key in ("searches", "keys", "count", "wins", "ties", "losses")},
    "value": ("Value", "{:,.2f}".format),
    "votes": ("Votes", "{:,}".format),
    "click_through": ("Click-through", _estimate(".3f")),
    "reciprocal_rank": ("Reciprocal rank", _estimate(".3f")),
    "conversion": ("Rate", _estimate(".4f")),
    "value_per_key": ("Value per key", _estimate(",.2f")),
    "no_result_share": ("No result", "{:.1%}".format),
    "p50_ms": ("p50 ms", "{:.1f}".format),
    "p95_ms": ("p95 ms", "{:.1f}".format),
    "errors": ("Errors", _total),
    "degraded": ("Degraded", _total),
}


def title(report: ExperimentReport) -> str:
    if not (report.first and report.last):
        return report.experiment
    span = f"{report.first[:16]} to {report.last[:16]}".replace("T", " ")
    return f"{report.experiment}: {report.type}, {span} UTC"


def tables(report: ExperimentReport) -> Iterator[tuple[str, Rows]]:
    """Yields the tables of the arms, their events and the queries, each with its name, if it has rows."""
    arms = list(report.arms.items())
    if arms:
        yield "Arms", _rows("Arm", arms, hidden=() if any(arm["degraded"] for _, arm in arms) else ("degraded",))
    served = arms[:1] if report.type == "shadow" else arms
    names = arms[0][1]["events"] if arms else ()
    if events := [(f"{event}, {name}", arm["events"][event]) for event in names for name, arm in served]:
        yield "Events", _rows("Event, arm", events)
    for key, queries in report.queries.items():
        if queries:
            counted = {arm for each in queries for arm in each["searches"]}
            where = [*(arm for arm in report.arms if arm in counted), *sorted(counted - set(report.arms))]
            rows = [[each["query"][:60], *(f"{each['searches'].get(arm, 0):,}" for arm in where)] for each in queries]
            yield LISTS[key], [[LISTS[key], *where], *rows]


def reasons(report: ExperimentReport) -> list[str]:
    """Returns the sentences under the headline."""
    has_keys = report.type in ("split", "interleave")
    first = report.sentences[0].removeprefix(f"{report.headline}: ")
    first = first if first == report.sentences[0] else first[0].upper() + first[1:]
    return [
        first,
        *report.sentences[1:],
        *["A key is the id that your application sends for one user or session."] * has_keys,
    ]


def _rows(heading: str, named: Sequence[tuple[str, Json]], hidden: Sequence[str] = ()) -> Rows:
    keys = [key for key in _COLUMNS if key not in hidden and any(key in figures for _, figures in named)]
    rows = [[heading, *(_COLUMNS[key][0] for key in keys)]]
    for name, figures in named:
        rows.append([name, *("-" if figures.get(key) is None else _COLUMNS[key][1](figures[key]) for key in keys)])
    return rows


def details(report: ExperimentReport) -> Iterator[str]:
    """Yields a line for each test or likeness behind the verdict."""
    found = report.comparison
    if "overlap" in found:
        alike = f"Overlap {found['overlap']:.3f}, rank-biased overlap {found['rank_biased_overlap']:.3f}"
        yield f"{alike}; {found['identical']:,} of {found['compared']:,} pages are identical."
    for each in found.get("differences", ()):
        mean, low, high = (change(each["metric"], each[key]) for key in ("mean", "low", "high"))
        figures = f"{label(each['metric'], each['event'])} {mean} [{low}, {high}], corrected p {each['p']:.2g}"
        yield f"{each['arm']} against {next(iter(report.arms))}: {figures}"
    if "tied_votes" in found:
        yield f"Searches without a click: {found['searches_without_click']:,}. Tied votes: {found['tied_votes']:,}."
    for each in found.get("preferences", ()):
        if evidence(each) not in report.verdict:
            yield f"Where both arms answered, {each['ahead']} has {evidence(each)}."


def most_different(report: ExperimentReport) -> Rows:
    """Returns the rank-biased overlap, id and query of the searches that a shadow would change most."""
    searches = report.comparison.get("most_different", ())
    return [[f"{each['rank_biased_overlap']:.3f}", each["search_id"], (each["query"] or "")[:80]] for each in searches]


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
