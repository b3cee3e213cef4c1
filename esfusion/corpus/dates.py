"""Writes a column's dates as in ISO 8601, in which text sorts by date."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from esfusion.corpus.cells import NO_VALUE

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# It takes in more than can be read, such as a year of two digits, so that those get a warning. 2024.1.5 is a version.
_DATE = re.compile(
    rf"""(?: (?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s )?
    (?P<day> \d{{4}}[-/]\d\d?[-/]\d\d? | \d\d?[-./]\s?\d\d?[-./]\s?\d{{4}} | \d\d?/\d{{4}}
      | \d\d?/\d\d?/\d\d | \d\d[-.]\d\d[-.]\d\d
      | \d\d?\w{{0,2}}[-./\s]+ (?: {_MONTH}[-/\s]\d\d | [^\W\d]{{3,9}}[-./,\s]+\d{{4}} )
      | {_MONTH}[-\s] (?: \d\d?\w{{0,2}}[-,\s]+ )? \d{{4}} )
    (?: [T,\s]+ (?P<time> \d\d?:\d\d.{{0,20}}) )?""",
    re.IGNORECASE | re.VERBOSE,
)
_IN_ORDER = re.compile(r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:[-+:.\dZ ]+)?")
_EITHER_ORDER = ("%Y %m %d", "%d %b %Y", "%b %d %Y")
_ORDERS = {"day first": ("%d %m %Y", *_EITHER_ORDER), "month first": ("%m %d %Y", *_EITHER_ORDER)}
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")


class DateColumn:
    """What the cells seen so far say about a column's dates."""

    def __init__(self) -> None:
        self._orders = list(_ORDERS)  # under which every cell is a date
        self._filled = self._dates = self._in_order = 0
        self._odd = self._ambiguous = ""  # the first cell of each kind, with its line

    def add(self, line: int, cell: object) -> None:
        if cell is None or (isinstance(cell, str) and NO_VALUE.fullmatch(cell)):
            return
        self._filled += 1
        is_date = isinstance(cell, str) and bool(_DATE.fullmatch(cell))
        self._dates += is_date
        self._in_order += is_date and bool(_IN_ORDER.fullmatch(str(cell)))
        if self._orders:
            readings = {order: iso for order in self._orders if is_date and (iso := _iso(str(cell), order))}
            self._orders, shown = list(readings), f"{str(cell)[:40]!r} on line {line}"
            self._odd = "" if readings else shown
            self._ambiguous = self._ambiguous or (shown if len(set(readings.values())) > 1 else "")

    @property
    def is_out_of_order(self) -> bool:
        """Tells whether it is mostly dates, and they do not sort as they are written."""
        return 2 * self._dates >= self._filled and self._in_order < self._dates

    @property
    def problem(self) -> str | None:
        if self._odd:
            return f"{self._odd} is not a whole date, or not in a form that fits the other cells"
        if self._ambiguous and len(self._orders) > 1:
            return f"no cell shows whether {self._ambiguous} has the day or the month first"
        return None

    def read(self, cell: object) -> str | None:
        return _iso(str(cell), self._orders[0])


@lru_cache(maxsize=2**14)
def _iso(cell: str, order: str) -> str | None:
    if not (found := _DATE.fullmatch(cell)):
        return None
    numbers_and_month = re.findall(r"\d+|[^\W\d]{3,}", re.sub(_MONTH, r" \1 ", found["day"], flags=re.IGNORECASE))
    day = _parsed(" ".join(numbers_and_month), _ORDERS[order])
    if not (day and found["time"]):
        return day.date().isoformat() if day else None
    written = re.sub("(GMT|UTC)$", "Z", "".join(found["time"].split()))
    if not (time := _parsed(written, tuple(form + zone for zone in ("", "%z") for form in _TIMES))):
        return None
    moment = datetime.combine(day, time.timetz())
    with suppress(OverflowError):  # the year 1 is some programs' way to write no date
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    return moment.isoformat().replace("+00:00", "Z")


def _parsed(text: str, forms: tuple[str, ...]) -> datetime | None:
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None
