"""Finds the experiment's search that each event in the User Behavior Insights (UBI) format followed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from esfusion.config.experiment import hash_key
from esfusion.experiments.log import FORMAT_VERSION, Click, Event, LoggedSearch, Record
from esfusion.experiments.visits import shown_on
from esfusion.wire import Json

_LONGEST_WAIT = timedelta(minutes=30)  # between a search and a click that names only its user

_Moments = list[tuple[datetime, str]]  # of searches, with their ids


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
