"""`esfusion report`."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from esfusion.cli.printing import print_rows, printable, stdout
from esfusion.errors import EsfusionError
from esfusion.experiments.log import LogReader
from esfusion.wire import Json

if TYPE_CHECKING:
    from esfusion.experiments.report import ExperimentReport


def _estimate(value: Json, style: str = ".3f") -> str:
    return f"{value['mean']:{style}} [{value['low']:{style}}, {value['high']:{style}}]"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    **{key: (key.capitalize(), "{:,}".format) for key in ("searches", "keys", "wins", "ties", "losses", "votes")},
    "click_through": ("Click-through", _estimate),
    "reciprocal_rank": ("Reciprocal rank", _estimate),
    "p50_ms": ("p50 ms", "{:.1f}".format),
    "p95_ms": ("p95 ms", "{:.1f}".format),
    "errors": ("Errors", lambda errors: f"{sum(errors.values()):,}"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", nargs="+", type=Path, help="the logs of every host; .gz files too")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    from esfusion.experiments.report import summarize  # not for --help: it needs an extra

    reader = LogReader(args.logs)
    reports = summarize(reader)
    if not reports:
        skipped = f" (lines that are something else: {reader.torn:,})" if reader.torn else ""
        raise EsfusionError(f"no experiment records in {', '.join(map(str, args.logs))}{skipped}")
    if args.json:
        print(json.dumps({"experiments": [asdict(each) for each in reports], "torn_lines": reader.torn}, indent=2))
        return 0
    console = stdout()
    for place, report in enumerate(reports):
        if place:
            console.out()
        _print_report(console, report)
    if reader.torn:
        console.out(f"\nTorn or unreadable lines, skipped: {reader.torn:,}.")
    return 0


def _print_report(console: Console, report: "ExperimentReport") -> None:
    heading = report.experiment
    if report.first and report.last:
        span = f"{report.first[:16]} to {report.last[:16]}".replace("T", " ")
        heading += f": {report.type}, {span} UTC"
    console.out(printable(heading), style="bold")
    if report.arms:
        keys = [key for key in _COLUMNS if key in next(iter(report.arms.values()))]
        rows = [["Arm", *(_COLUMNS[key][0] for key in keys)]]
        for name, arm in report.arms.items():
            rows.append([name, *("-" if arm[key] is None else _COLUMNS[key][1](arm[key]) for key in keys)])
        print_rows(console, rows)
    for line in (*_details(report), *report.notes):
        console.out(printable(line))
    console.out(printable(report.verdict), style="bold")


def _details(report: "ExperimentReport") -> Iterator[str]:
    found = report.comparison
    if "overlap" in found:
        alike = f"Overlap {found['overlap']:.3f}, rank-biased overlap {found['rank_biased_overlap']:.3f}"
        yield f"{alike}; {found['identical']:,} of {found['compared']:,} pages are identical."
        if found["most_different"]:
            yield "The searches that differ most, by rank-biased overlap:"
        for search in found["most_different"]:
            yield f"{search['rank_biased_overlap']:.3f} {search['search_id']} {(search['query'] or '')[:80]}"
    for each in found.get("differences", ()):
        change = f"{_COLUMNS[each['metric']][0].lower()} {_estimate(each, '+.3f')}"
        yield f"{each['arm']} against {next(iter(report.arms))}: {change}, corrected p {each['p']:.2g}"
    if "tied_votes" in found:
        yield f"Searches without a click: {found['searches_without_click']:,}. Tied votes: {found['tied_votes']:,}."
