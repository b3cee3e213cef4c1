"""Gives a table's cells their types, with dates as in ISO 8601. A column has one type, which all its cells decide."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from esfusion.corpus.files import bad_line
from esfusion.corpus.records import Record

# By decimal mark. A leading zero or plus sign marks a code, and so does an exponent as in 12E3.
_NOTATIONS = {
    mark: re.compile(
        rf"""-? (?: 0 | [1-9]\d* | [1-9]\d{{0,2}} (?:[{groups}]\d{{3}})+ | (?=[{mark}]\d) )
        (?: [{mark}]\d+ (?:[eE][-+]?\d+)? | [eE][-+]\d+ )?""",
        re.ASCII | re.VERBOSE,
    )
    for mark, groups in ((".", ", '"), (",", ". '"))
}
_MOST_DIGITS = 15  # a longer whole number is a code, and a double would round it
_LONGEST_NUMBER = 40  # characters
_CURRENCY = re.compile(r"(?<![\d.,])[$€£¥₹] ?| ?[$€£¥₹]$")
_CODES = (
    "ids?|zip|zipcode|postcode|postal|plz|code|sku|isbn|ean|upc|gtin|barcode|phone|telephone|tel|fax|mobile|version"
)
_AMOUNTS = "(price|cost|amount|salary|fee|quantity|qty|count)s?"
_MEASURES = f"{_AMOUNTS}|(total|rating|score|weight|size|width|height|length|stock|sale|year|date|time)s?"
# In a name with both kinds of word, the last decides: price_code is a code, but not phone_price or price_per_sku.
_CODE_NAME = re.compile(rf"^(?!.*\b({_MEASURES}) (per|by) ).*\b({_CODES})\b(?!.*\b({_MEASURES})\b)")
_SURELY_A_CODE = re.compile(rf"\b(ids?|code)$|^(?!.*\b({_MEASURES})\b).*\b({_CODES})( number| num| no| nr| \d+)?$")
_AMOUNT_NAME = re.compile(rf"\b{_AMOUNTS}\b")
_ACCOUNTANTS_MINUS = re.compile(r"\(([\d., ]+[.,]\d+)\)|([\d., ]+[.,]\d+)-")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")
NO_VALUE = re.compile(r"|-|n/?a|nan|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)
_NEARLY_A_NUMBER = re.compile(r"[-+(]?\d[\d., ]*[-)%]?( ?[a-z]{1,3})?", re.IGNORECASE)
_LEADING_ZERO = re.compile(r"0\d")
_FLAGS = {"true": True, "false": False}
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


def words_of(name: str) -> str:
    """Returns `customer_name`, `customer.name` and `customerName` as "customer name"."""
    return _WORD_BREAK.sub(" ", name).lower().strip()


def surely_names_a_code(name: str) -> bool:
    return bool(_SURELY_A_CODE.search(words_of(name)))


class _Column:
    """What the cells seen so far allow a column to be."""

    def __init__(self) -> None:
        self.marks = set(_NOTATIONS)  # the decimal marks under which every cell is a number
        self.currencies: set[str] = set()
        self.filled = self.nearly_numbers = self.flags = 0
        self.is_code = False
        # The first cell of each kind, with its line.
        self.no_number: tuple[int, str] | None = None
        self.no_value: tuple[int, str] | None = None
        self.ambiguous: tuple[int, str] | None = None

    def add(self, line: int, cell: str) -> None:
        if NO_VALUE.fullmatch(cell):
            if cell and not self.no_value:
                self.no_value = line, cell
            return
        self.filled += 1
        self.flags += cell.lower() in _FLAGS
        text = _bare(cell)
        if _LEADING_ZERO.match(text) or (text.isdecimal() and len(text) > _MOST_DIGITS):
            self.is_code = True
        readings = {mark: number for mark in _NOTATIONS if (number := _number(text, mark)) is not None}
        if readings or _NEARLY_A_NUMBER.fullmatch(text):
            self.nearly_numbers += 1
        if len(set(readings.values())) > 1 and not self.ambiguous:
            self.ambiguous = line, cell
        self.currencies.update(sign.strip() for sign in _CURRENCY.findall(cell))
        self.marks &= readings.keys()
        if (not self.marks or len(self.currencies) > 1) and not self.no_number:
            self.no_number = line, cell

    @property
    def is_numbers(self) -> bool:
        return self.filled > 0 and not self.no_number and not self.is_code


def _survey(records: Iterable[Record], as_text: Collection[str]) -> dict[str, _Column]:
    columns = defaultdict[str, _Column](_Column)
    for line, values in records:
        for name, cell in values.items():
            if name not in as_text:
                columns[name].add(line, cell)
    return columns


class CellTypes:
    """Finds the columns that hold numbers, or true and false. `as_text` names those that never do."""

    def __init__(self, path: Path, records: Iterable[Record], as_text: Collection[str], separator: str) -> None:
        columns = _survey(records, as_text)
        self.warnings: list[str] = []
        for name in [name for name in columns if _CODE_NAME.search(words_of(name))]:
            if columns.pop(name).is_numbers and not surely_names_a_code(name):
                fix = "To filter or sort by its size, end its name with a word such as price, count or size"
                self.warnings.append(f"the column {name!r} is loaded as text, because its name suggests a code. {fix}")
        self._readers: dict[str, Callable[[str], Any]] = {}
        proven = {max(column.marks) for column in columns.values() if column.is_numbers and len(column.marks) == 1}
        for name, column in columns.items():
            if column.is_numbers:
                mark = _decimal_mark(path, name, column, proven, separator)
                self._readers[name] = partial(_read_number, mark)
            elif column.flags == column.filled > 0:
                self._readers[name] = lambda cell: _FLAGS.get(cell.lower())
            elif 2 * column.nearly_numbers >= column.filled:
                self._report_odd_cell(path, name, column)
            if name in self._readers and column.no_value:
                line, cell = column.no_value
                example = f"{cell!r} on line {line}"
                self.warnings.append(f"in the column {name!r}, cells such as {example} are loaded as null")

    def _report_odd_cell(self, path: Path, name: str, column: _Column) -> None:
        """Refuses an amount that would be compared as text. Others, such as house numbers, may be meant as text."""
        if column.no_number is None:
            return
        line, cell = column.no_number
        if _AMOUNT_NAME.search(words_of(name)):
            problem = f"{cell[:40]!r} in the column {name!r} is not a number like the others"
            raise bad_line(path, line, f"{problem}. Correct or empty the cell, or rename the column to load it as text")
        if not column.is_code:
            problem = f"the column {name!r} is loaded as text, because of {cell[:40]!r} on line {line}"
            self.warnings.append(f"{problem}. To filter or sort by its size, write only numbers in it")

    def read(self, values: dict[str, str]) -> dict[str, Any]:
        """Returns a row with its numbers and flags as such."""
        return {name: self._readers[name](cell) if name in self._readers else cell for name, cell in values.items()}


def _decimal_mark(path: Path, name: str, column: _Column, proven: set[str], separator: str) -> str:
    """Chooses between the readings of 1.234 or 1,234: by the column's other cells, else by the other columns."""
    if len(column.marks) == 1 or not column.ambiguous:
        return max(column.marks)
    if len(proven) == 1:
        return max(proven)
    line, cell = column.ambiguous
    # Where the comma is the decimal mark, spreadsheets put semicolons between cells.
    if "." in cell and not proven and separator != ";":
        return "."
    problem = f"cannot tell whether {cell!r} in the column {name!r} is a fraction or has a thousands separator"
    raise bad_line(path, line, f"{problem}. Write thousands without one, or add a zero to the end of the fraction")


def _read_number(mark: str, cell: str) -> int | float | None:
    return _number(_bare(cell), mark)


def _bare(cell: str) -> str:
    """Removes a currency sign, and makes typographic digits, spaces and minus signs plain."""
    if len(cell) > _LONGEST_NUMBER:
        return ""
    if not cell.isascii():
        # Not NFKC throughout, which would turn 10² into 102.
        cell = "".join(
            unicodedata.normalize("NFKC", each) if each.isspace() or unicodedata.east_asian_width(each) == "F" else each
            for each in cell
        )
    text = _CURRENCY.sub("", cell.replace("\u2212", "-"), count=1)
    negative = _ACCOUNTANTS_MINUS.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _number(text: str, mark: str) -> int | float | None:
    if not _NOTATIONS[mark].fullmatch(text):
        return None
    plain = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
    if plain.lstrip("-").isdecimal():
        return int(plain) if len(plain.lstrip("-")) <= _MOST_DIGITS else None
    return float(plain) if math.isfinite(float(plain)) else None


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
