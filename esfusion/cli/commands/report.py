"""`esfusion report`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from esfusion.cli.printing import print_rows, print_verdict, printable, stdout
from esfusion.errors import EsfusionError, choices
from esfusion.experiments.log import event_name
from esfusion.experiments.visits import UbiEvent
from esfusion.relevance.inputs.activity import VALUE_FIELD, Activity

if TYPE_CHECKING:
    from esfusion.experiments.report import ExperimentReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", metavar="LOG", nargs="+", type=Path, help="the logs of every host, and any UBI exports; .gz files too")
    usual = "default: clicks and purchase"
    add("--goal", metavar="EVENT", type=event_name, help=f"click, or the event that decides; {usual}")
    add("--value-field", metavar="PATH", default=VALUE_FIELD, help=f"of UBI events (default {VALUE_FIELD})")
    add("--json", action="store_true", help="print the figures as JSON")
    add("--html", metavar="FILE", type=Path, help="write the report as a page, with plots")


def run(args: argparse.Namespace) -> int:
    # Not for --help: these need an extra.
    from esfusion.experiments.report import summarize
    from esfusion.experiments.report.views import write_report_page

    activity = Activity(args.logs, args.value_field)
    strays = activity.attach(activity.ubi.events)
    reports = summarize(activity, args.goal)
    if not reports:
        raise EsfusionError(f"no experiment records in {', '.join(map(str, args.logs))}{_why_none(activity)}")
    _check_goal(args.goal, reports)
    notes = list(_notes(activity, strays, args))
    newest_first = sorted(reports, key=lambda report: report.last or "", reverse=True)
    if args.html:
        write_report_page(args.html, newest_first, notes)
    if args.json:
        found = {"experiments": [each.as_json() for each in reports], "torn_lines": activity.logs.torn, "notes": notes}
        print(json.dumps(found, indent=2))
        return 0
    console = stdout()
    for place, report in enumerate(newest_first):
        if place:
            console.out()
        _print_report(console, report)
    for note in notes:
        console.out(f"\n{printable(note)}")
    return 0


def _why_none(activity: Activity) -> str:
    if activity.ubi.events or activity.ubi.texts:
        return ". UBI does not say which arm served a search, so give the experiment's log as well"
    return f" (lines that are something else: {activity.logs.torn:,})" if activity.logs.torn else ""


def _check_goal(goal: str | None, reports: Sequence["ExperimentReport"]) -> None:
    names = {"click", *(name for report in reports for arm in report.arms.values() for name in arm["events"])}
    if goal and goal not in names:
        raise EsfusionError(f"--goal: no arm has an event {goal!r}; {choices(goal, sorted(names))}")


def _notes(activity: Activity, strays: Sequence[UbiEvent], args: argparse.Namespace) -> Iterator[str]:
    """Yields what was wrong with the files, or missing from them."""
    if activity.logs.torn:
        yield f"Torn or unreadable lines, skipped: {activity.logs.torn:,}."
    events = activity.ubi.events
    yield from activity.ubi.notes
    if strays:
        yield (
            f"UBI events that followed no search in these logs, left out: {len(strays):,} of {len(events):,}. "
            "An event needs the search's id as its query_id, or else an ISO 8601 timestamp and the search's key as "
            "its user_id, client_id or session_id."
        )
    purchases = [event for event in events if event.action == "purchase"]
    if purchases and all(event.value is None for event in purchases):
        yield f"No UBI purchase has a value in {args.value_field}. Name the field that has it with --value-field."


def _print_report(console: Console, report: "ExperimentReport") -> None:
    from esfusion.experiments.report.views import details, most_different, reasons, tables, title

    console.out(printable(title(report)), style="bold")
    for _, rows in tables(report):
        print_rows(console, rows)
    lines = list(details(report))
    if searches := most_different(report):
        lines += ["The searches that differ most, by rank-biased overlap:", *map(" ".join, searches)]
    for line in (*lines, *report.notes):
        console.out(printable(line))
    print_verdict(report.headline, reasons(report))
