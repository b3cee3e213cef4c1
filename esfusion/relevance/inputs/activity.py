"""What users did, from experiment logs and User Behavior Insights (UBI) exports, and the grades that it gives."""

import gzip
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from esfusion.corpus.files import bad_line, format_of, json_values, read_text
from esfusion.corpus.records import TABLES, WORKBOOKS, read_records
from esfusion.errors import EsfusionError
from esfusion.experiments.log import MAX_VALUE, Click, Event, LoggedSearch, LogReader, Record, event_name
from esfusion.experiments.visits import UbiEvent, attach, shown_on, visits
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import CLICKS, Judgments, name_of, tidy
from esfusion.relevance.inputs.queries import Query
from esfusion.wire import Json

VALUE_FIELD = "event_attributes.value"  # the format has no field of its own for it
_OBJECT_ID, _INTERNAL_ID = "event_attributes.object.object_id", "event_attributes.object.internal_id"
_ORDINAL = "event_attributes.position.ordinal"
_KEYS = ("user_id", "client_id", "session_id")
_HIT_IDS = ("query_response_hit_ids", "query_response_object_ids", "query_response_objects_ids")  # newest first
_FIELDS = ("action_name", "query_id", "user_query", "timestamp", _OBJECT_ID, _INTERNAL_ID, _ORDINAL, *_KEYS, *_HIT_IDS)
_HEAD_BYTES = 65536
_GRADES = 4
# Each hit starts with this many unclicked looks, so one click far down the page does not make it the best.
_PRIOR_LOOKS = 0.5


@dataclass
class UbiExport:
    events: list[UbiEvent] = field(default_factory=list)  # other than impressions
    impressions: list[UbiEvent] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # by query id
    pages: dict[str, list[str]] = field(default_factory=dict)  # object ids, by query id
    notes: list[str] = field(default_factory=list)


def is_ubi(path: Path) -> bool:
    """Tells an export from an experiment's log by its first lines. The log's reader reports a file it cannot read."""
    if not path.is_file():
        return False
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        text = head.decode(json.detect_encoding(head), "ignore").lower()
        names_a_field = bool(re.search("action[_ ]name|user[_ ]query", text))
        is_a_log = re.search(r'"record": ?"(search|click|event)"', text)
        return format_of(path) in WORKBOOKS or (names_a_field and not is_a_log)
    return False


def read_ubi(paths: Sequence[Path], value_field: str = VALUE_FIELD) -> UbiExport:
    """Reads events and queries, which may share a file."""
    export = UbiExport()
    for path in paths:
        skipped = Counter[str]()
        for line, values in _documents(path, value_field, export.notes):
            query_id, text = _text(values, "query_id"), tidy(_text(values, "user_query"))
            if query_id and text:
                export.texts[query_id] = text
            if _text(values, "action_name"):
                written = _text(values, value_field)
                event = _event(values, _number(written or ""))
                if written and event.value is None:
                    if event.action == "purchase":
                        problem = f"{value_field} is {written[:40]!r}. Write it as a plain number, such as 1299.5"
                        raise bad_line(path, line, f"{problem}, or name another field with --value-field")
                    # Another event may well use the field for something else, such as a filter's colour.
                    skipped[f"Values of {event.action} in {path} that are not plain numbers"] += 1
                (export.impressions if event.action == "impression" else export.events).append(event)
            elif not query_id:
                skipped[f"Records in {path} with no action_name and no query_id"] += 1
            elif page := _hit_ids(values):
                export.pages[query_id] = page
        export.notes += [f"{what}, skipped: {count:,}." for what, count in skipped.items()]
    return export


def _event(values: Json, value: float | None) -> UbiEvent:
    action, ordinal = event_name(_text(values, "action_name") or ""), _number(_text(values, _ORDINAL) or "")
    object_id, internal_id = _text(values, _OBJECT_ID), _text(values, _INTERNAL_ID)
    # Trackers name their own actions, such as click_through and item_click. One on no object is not on a hit.
    if "click" in re.split(r"[\W_]+", action) and (object_id or internal_id):
        action = "click"
    elif action == "click":
        action = "click elsewhere"
    return UbiEvent(
        action,
        _text(values, "query_id"),
        keys=tuple(key for name in _KEYS if (key := _text(values, name))),
        timestamp=_text(values, "timestamp") or "",
        object_id=object_id,
        internal_id=internal_id,
        ordinal=int(ordinal) if ordinal is not None and ordinal >= 0 else None,
        value=value,
    )


def _number(text: str) -> float | None:
    with suppress(ValueError):
        if abs(value := float(text)) <= MAX_VALUE:
            return value
    return None


def _hit_ids(values: Json) -> list[str]:
    given: Any = next((found for name in _HIT_IDS if (found := _field(values, name))), [])
    if not isinstance(given, list):  # a table's cell, with or without JSON's brackets
        return [id for part in str(given).strip("[]").split(",") if (id := part.strip(" \"'")) not in ("", "-")]
    return [str(id) for id in given]


def _field(values: Any, name: str) -> Any:
    """Returns the value at a dotted path, whether its objects are nested or flattened."""
    if not isinstance(values, dict):
        return None
    if name in values:
        return values[name]
    for dot in re.finditer(r"\.", name):
        if (found := _field(values.get(name[: dot.start()]), name[dot.end() :])) is not None:
            return found
    return None


def _text(values: Json, name: str) -> str | None:
    value = _field(values, name)
    if isinstance(value, list) and len(value) == 1:  # as a hit's `fields` have it
        value = value[0]
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column of numbers with gaps
        value = int(value)
    text = "" if value is None else str(value).strip()
    return None if text in ("", "-") else text  # a dashboard writes a dash for no value


def _documents(path: Path, value_field: str, notes: list[str]) -> Iterator[tuple[int, Json]]:
    """Yields each document with its line, from a table or from any nesting of lists, responses and hits."""
    kind = format_of(path)
    if kind in WORKBOOKS or (kind in TABLES and not read_text(path, 1000).lstrip().startswith(("{", "["))):
        names = (*_FIELDS, value_field)
        for line, row in read_records(path, (*names, *(f"_source.{name}" for name in names))):
            yield line, {name.removeprefix("_source."): cell for name, cell in row.items()}
        return
    count = matched = 0
    for line, value in json_values(path):
        total = _field(value, "hits.total.value") or _field(value, "hits.total")
        matched = max(matched, total if isinstance(total, int) else 0)
        for document in _unwrapped(value):
            count += 1
            yield line, document
    if matched > count:
        notes.append(f"{path} holds only {count:,} of the {matched:,} hits that its search matched.")


def _unwrapped(value: Any) -> Iterator[Json]:
    items = value if isinstance(value, list) else _field(value, "hits.hits")
    if isinstance(items, list):
        for item in items:
            yield from _unwrapped(item)
    elif isinstance(value, dict) and not value.keys() <= {"index", "create"}:  # a _bulk action says nothing
        yield value.get("_source") or value.get("fields") or value


class Activity:
    """Streams the logs' records, and then the UBI events that have been attached, as often as it is iterated."""

    def __init__(self, paths: Sequence[Path], value_field: str = VALUE_FIELD) -> None:
        exports = [path for path in paths if is_ubi(path)]
        self.logs = LogReader(path for path in paths if path not in exports)
        self.ubi = read_ubi(exports, value_field)
        self._attached: list[Click | Event] = []

    def attach(self, events: Sequence[UbiEvent]) -> list[UbiEvent]:
        """Adds some UBI events to the searches that they followed, and returns those that followed none."""
        self._attached, strays = attach(events, self.logs) if events else ([], [])
        return strays

    def __iter__(self) -> Iterator[Record]:
        yield from self.logs
        yield from self._attached


class _Page(NamedTuple):
    text: str
    ranks: Sequence[tuple[str, float]]  # each hit's id, and its rank from 1
    clicked: Sequence[str]


def judgments_from(paths: Sequence[Path]) -> Dataset:
    """Grades the hits in some logs by their clicks.

    A hit at rank r is taken to be seen once in r searches (Joachims, Swaminathan and Schnabel 2017). Its clicks for
    each look, against those of the query's best hit, give a grade from 0 to 4.
    """
    looks = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    clicks = defaultdict[str, Counter[str]](Counter)
    without_text, activity = 0, Activity(paths)
    for page in _pages(activity):
        if not page.text:
            without_text += 1
            continue
        for id, rank in page.ranks:
            looks[page.text][id] += 1 / rank
        clicks[page.text].update(page.clicked)
    judgments: Judgments = {}
    for text in sorted(looks):
        rates = {id: clicks[text][id] / (count + _PRIOR_LOOKS) for id, count in looks[text].items()}
        if best := max(rates.values()):
            judgments[text] = {id: round(_GRADES * rate / best) for id, rate in rates.items()}
    notes = list(activity.ubi.notes)
    if torn := activity.logs.torn:
        notes.append(f"{torn:,} lines are not records of an experiment's log in UTF-8, nor UBI, and are left out.")
    if not judgments:
        why = "no search in them has a click"
        if without_text and not clicks:
            why = "they hold no query text; set log_query_text, or add an export of ubi_queries"
        raise EsfusionError(" ".join([f"the logs give no judgments: {why}.", *notes]))
    if without_text:
        notes.append(f"{without_text:,} searches in the logs have no query text, and are left out.")
    return Dataset([Query(text, text) for text in judgments], judgments, notes, CLICKS)


def _pages(activity: Activity) -> Iterator[_Page]:
    """Yields the experiments' searches, and then those that only a UBI export tells of."""
    ubi = activity.ubi
    named = ubi.texts.keys() & (record.search_id for record in activity.logs if isinstance(record, LoggedSearch))
    alone = {id: text for id, text in ubi.texts.items() if id not in named}
    clicks = [event for event in ubi.events if event.action == "click"]
    strays = activity.attach([click for click in clicks if click.query_id not in alone])
    for search, clicked, _ in visits(activity, defaultdict(Counter)):
        if search.is_sorted:  # its order says nothing of relevance
            continue
        page = shown_on(search)
        copies = Counter(id for _, id in page)
        # An index is named only where it must be, since the one behind an alias changes.
        ids = [name_of(index if copies[id] > 1 else None, id) for index, id in page]
        ranks = [(id, rank) for rank, id in enumerate(ids, start=search.start + 1)]
        yield _Page(tidy(search.query or ubi.texts.get(search.search_id)), ranks, [ids[place] for place in clicked])
    yield from _ubi_pages(ubi, alone, clicks)
    yield from (_Page("", (), ()) for _ in {click.query_id for click in strays})


def _ubi_pages(ubi: UbiExport, texts: Mapping[str, str], clicks: list[UbiEvent]) -> Iterator[_Page]:
    """Yields each query's page, from its list of hits or its impressions.

    One with neither is taken to have shown whatever was clicked for its text, each at its mean rank.
    """
    events = [*ubi.impressions, *clicks]
    ids = {event.object_id: event.internal_id for event in events if event.object_id and event.internal_id}
    first = 0 if any(event.ordinal == 0 for event in events) else 1  # some trackers count from 0

    def ranks_by_query(events: list[UbiEvent]) -> defaultdict[str, dict[str, float]]:
        found = defaultdict[str, dict[str, float]](dict)
        for event in events:
            if event.query_id and event.query_id in texts and event.hit:
                found[event.query_id][ids.get(event.hit, event.hit)] = (event.ordinal or first) - first + 1
        return found

    seen, clicked = ranks_by_query(ubi.impressions), ranks_by_query(clicks)
    ranks = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    for query_id, hits in clicked.items():
        for id, rank in hits.items():
            ranks[texts[query_id]][id].append(rank)
    usual = {text: {id: fmean(each) for id, each in hits.items()} for text, hits in ranks.items()}
    lists = {id: [ids.get(hit, hit) for hit in hits] for id, hits in ubi.pages.items() if id in texts}
    lists = _believable(lists, seen, clicked, notes=ubi.notes)
    for query_id, text in texts.items():
        listed = {id: float(rank) for rank, id in enumerate(lists.get(query_id, ()), start=1)}
        page = clicked[query_id] | (seen[query_id] | listed or usual.get(text, {}))
        yield _Page(text, list(page.items()), list(clicked[query_id]))


def _believable(
    lists: dict[str, list[str]], *events: Mapping[str, Mapping[str, float]], notes: list[str]
) -> dict[str, list[str]]:
    """Returns the hit lists that name documents as their queries' events do.

    A click on a later page is in no list either, so lists are judged together: those of numbers, and the others.
    """
    of_numbers = {id: "".join(hits).isdecimal() for id, hits in lists.items()}
    votes = Counter((of_numbers[id], hit in lists[id]) for each in events for id in lists for hit in each.get(id, ()))
    believed = {True: votes[True, True] > votes[True, False], False: votes[False, True] >= votes[False, False]}
    if ignored := [hits for id, hits in lists.items() if not believed[of_numbers[id]]]:
        notes.append(
            f"{len(ignored):,} hit lists are ignored, since they hold ids such as {ignored[0][0]!r} and not those that "
            "were clicked. Without `object_id_field` in a search's `ext.ubi`, they are Lucene's numbers."
        )
    return {id: hits for id, hits in lists.items() if believed[of_numbers[id]]}
