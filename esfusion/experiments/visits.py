"""Joins the clicks and events in logs and UBI exports to their searches, and counts what does not fit."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from esfusion.config.experiment import hash_key
from esfusion.experiments.log import FORMAT_VERSION, Click, Document, Event, LoggedSearch, Record, experiment_of
from esfusion.wire import Json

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
_LONGEST_WAIT = timedelta(minutes=30)  # between a search and a click that names only its user

_Moments = list[tuple[datetime, str]]  # of searches, with their ids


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


@dataclass(frozen=True, slots=True)
class UbiEvent:
    action: str  # "click" for every kind of click on an object
    query_id: str | None
    keys: tuple[str, ...]  # its user, client and session, any of which an experiment may have had as its key
    timestamp: str
    object_id: str | None
    internal_id: str | None
    ordinal: int | None
    value: float | None

    @property
    def hit(self) -> str | None:
        return self.internal_id or self.object_id

    def as_record(self, search_id: str) -> Click | Event:
        common: Json = {"version": FORMAT_VERSION, "time": self.timestamp, "search_id": search_id}
        if self.action == "click" and self.hit:
            return Click(**common, id=self.hit)
        return Event(**common, event=self.action, event_id=self.timestamp, id=self.hit, value=self.value)


def attach(events: Sequence[UbiEvent], records: Iterable[Record]) -> tuple[list[Click | Event], list[UbiEvent]]:
    """Returns the events as records of the searches that they followed, and those that followed none.

    An event's search is the one whose id is its `query_id`. Failing that, it is in each experiment the latest earlier
    search by its user that showed its object, or else the user's latest earlier search of all.
    """
    history = _History(events, (record for record in records if isinstance(record, LoggedSearch)))
    attached, strays = [], []
    for event in events:
        search_ids = history.searches_before(event)
        attached += [event.as_record(search_id) for search_id in search_ids]
        if not search_ids:
            strays.append(event)
    return attached, strays


class _History:
    """Keeps the searches that some events may have followed, and no others."""

    def __init__(self, events: Sequence[UbiEvent], searches: Iterable[LoggedSearch]) -> None:
        self._query_ids = {event.query_id for event in events}
        self._hits_by_key = defaultdict[str, set[str | None]](set)
        for event in events:
            for key in event.keys:
                self._hits_by_key[key].add(event.hit)
        self._named: set[str] = set()
        self._keys: dict[str, dict[str | None, str]] = {}  # by experiment, then by hash
        self._searches = defaultdict[tuple[str, str, str | None], _Moments](list)  # by experiment, key and shown hit
        for search in searches:
            self._add(search)
        for moments in self._searches.values():
            moments.sort()

    def _add(self, search: LoggedSearch) -> None:
        name = search.experiment
        if search.search_id in self._query_ids:
            self._named.add(search.search_id)
        if name not in self._keys:
            self._keys[name] = {hash_key(name, key): key for key in self._hits_by_key}
        if (key := self._keys[name].get(search.key_hash)) and (time := _moment(search.time)):
            for hit in {None, *(id for _, id in shown_on(search) if id in self._hits_by_key[key])}:
                self._searches[name, key, hit].append((time, search.search_id))

    def searches_before(self, event: UbiEvent) -> list[str]:
        if event.query_id in self._named:
            return [event.query_id]
        if not (time := _moment(event.timestamp)):
            return []
        latest = partial(self._latest, event=event, time=time)
        return [found for name in self._keys if (found := latest(name, hit=event.hit) or latest(name, hit=None))]

    def _latest(self, experiment: str, event: UbiEvent, hit: str | None, time: datetime) -> str | None:
        earlier = []
        for key in event.keys:
            searches = self._searches.get((experiment, key, hit), [])
            if place := bisect_right(searches, time, key=lambda search: search[0]):
                earlier.append(searches[place - 1])
        if not earlier:
            return None
        searched, search_id = max(earlier)
        return None if event.action == "click" and time - searched > _LONGEST_WAIT else search_id


def _moment(timestamp: str) -> datetime | None:
    """Reads ISO 8601 or milliseconds since 1970, as the engines do. A time without a zone is in UTC."""
    try:
        if timestamp.isdecimal():
            return datetime.fromtimestamp(int(timestamp) / 1000, UTC)
        time = datetime.fromisoformat(timestamp)
    except (ValueError, OverflowError, OSError):
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
