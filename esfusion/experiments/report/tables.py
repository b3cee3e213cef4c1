"""A report's figures as text, for the terminal and the page alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from esfusion.experiments.report.interleaving import evidence
from esfusion.experiments.report.measures import label
from esfusion.experiments.report.queries import LISTS
from esfusion.experiments.report.split import change
from esfusion.experiments.report.tally import ExperimentReport
from esfusion.wire import Json

Rows = list[list[str]]  # the headings first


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
        if where := sorted({arm for each in queries for arm in each["searches"]}):
            rows = [[each["query"][:60], *(f"{each['searches'].get(arm, 0):,}" for arm in where)] for each in queries]
            yield LISTS[key], [[LISTS[key], *where], *rows]


def reasons(report: ExperimentReport) -> list[str]:
    """Returns the sentences under the headline."""
    has_keys = report.type in ("split", "interleave")
    return [*report.sentences, *["A key is the id that your application sends for one user or session."] * has_keys]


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
