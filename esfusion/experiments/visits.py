"""Joins the clicks and events in some logs to their searches, and counts what does not fit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from esfusion.experiments.log import Click, Document, Event, LoggedSearch, Record, experiment_of

Oddities = defaultdict[str, Counter[str]]  # by experiment, then by kind

ODDITIES = {
    "duplicate_records": "Duplicate records, counted once",
    "duplicate_clicks": "Repeated clicks on one hit of one search, counted once",
    "duplicate_events": "Events that were sent again, counted once",
    "clicks_not_shown": "Clicks on a hit that the search did not show, left out",
    "ambiguous_clicks": "Clicks without an index on an id that was shown from several indices, left out",
    "clicks_without_search": "Clicks whose search is in none of these logs, left out (is a log missing?)",
    "events_without_search": "Events whose search is in none of these logs, left out (is a log missing?)",
    "events_without_hit": "Events that name no hit of their page, and so credit neither arm",
    "dropped_records": "Records that the writers dropped, because the disk was full or slow",
    "searches_without_key": "Split searches without a key, left out",
    "searches_with_errors": "Searches left out of the comparison because an arm failed",
    "clicks_after_errors": "Clicks in those searches, left out with them",
    "events_after_errors": "Events in those searches, left out with them",
    "searches_without_teams": "Searches with no hit for either team, as when both arms rank alike",
}


class Visit(NamedTuple):
    """A search, and what its user did next. A place on its page counts from 0."""

    search: LoggedSearch
    clicked: list[int]  # places, in order
    events: list[tuple[Event, int | None]]  # each with its hit's place, if it has one


def visits(records: Iterable[Record], oddities: Oddities) -> Iterator[Visit]:
    """Yields each search once, with its clicks and events.

    It goes through `records` twice, so those may be anywhere, and only they and the search ids stay in memory.
    """
    feedback: defaultdict[str, list[Click | Event]] = defaultdict(list)
    for record in records:
        if not isinstance(record, LoggedSearch):
            feedback[record.search_id].append(record)
    seen = set()
    for record in records:
        if not isinstance(record, LoggedSearch):
            continue
        odd = oddities[record.experiment]
        if record.search_id in seen:
            odd["duplicate_records"] += 1
            continue
        seen.add(record.search_id)
        odd["dropped_records"] += record.dropped_before
        clicks, events = _distinct(feedback.pop(record.search_id, []), odd)
        page = shown_on(record)
        yield Visit(record, _clicked(page, clicks, odd), [(event, _place(page, event)) for event in events])
    for search_id, strays in feedback.items():
        odd = oddities[experiment_of(search_id)]
        clicks, events = _distinct(strays, odd)
        odd["clicks_without_search"] += len(clicks)
        odd["events_without_search"] += len(events)


def shown_on(search: LoggedSearch) -> Sequence[Document]:
    """Returns the page that the user got."""
    if search.type != "interleave" or search.is_sorted:
        return next((arm.hits for arm in search.arms if arm.profile == search.answered), ())
    if any(arm.error for arm in search.arms):
        # The other arm answered alone. Its hits are logged from the first page on.
        return next((arm.hits[search.start :] for arm in search.arms if not arm.error), ())
    return [(index, id) for index, id, _ in search.shown]


def _distinct(records: list[Click | Event], odd: Counter[str]) -> tuple[list[Click], list[Event]]:
    distinct = dict.fromkeys(records)
    odd["duplicate_records"] += len(records) - len(distinct)
    odd["dropped_records"] += sum(record.dropped_before for record in distinct)
    clicks = [record for record in distinct if isinstance(record, Click)]
    events = {(each.event, each.event_id, each.id, each.value): each for each in distinct if isinstance(each, Event)}
    odd["duplicate_events"] += len(distinct) - len(clicks) - len(events)
    return clicks, list(events.values())


def _places(page: Sequence[Document], about: Click | Event) -> list[int]:
    return [place for place, (index, id) in enumerate(page) if id == about.id and about.index in (None, index)]


def _place(page: Sequence[Document], event: Event) -> int | None:
    found = _places(page, event)
    return found[0] if len(found) == 1 else None


def _clicked(page: Sequence[Document], clicks: list[Click], odd: Counter[str]) -> list[int]:
    places: set[int] = set()
    for click in clicks:
        found = _places(page, click)
        if len(found) != 1:
            odd["ambiguous_clicks" if found else "clicks_not_shown"] += 1
        elif found[0] in places:
            odd["duplicate_clicks"] += 1
        else:
            places.add(found[0])
    return sorted(places)
