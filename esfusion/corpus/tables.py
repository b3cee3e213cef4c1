"""The rows of a CSV, TSV or Excel file, from its header on, which may have a title or notes above it."""

import csv
import datetime
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from esfusion.corpus.files import bad_line, format_of, open_text
from esfusion.errors import EsfusionError, needs_extra

HEADER_WITHIN = 50  # lines
# The first character stays, so `_id` and `id` differ.
_JOINT = re.compile(r"(?<=.)[\s_-]")
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
# What a damaged or foreign file raises. XML's errors are SyntaxErrors.
_UNREADABLE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)


class KnownNames:
    """Finds `doc_id` under `DOC_ID`, `Doc Id` and `doc-id` too."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = {name.lower(): name for name in names}
        self._joined = {_JOINT.sub("", key): name for key, name in reversed(self._exact.items())}

    def find(self, written: str) -> str | None:
        key = written.strip().lower()
        return self._exact.get(key) or self._joined.get(_JOINT.sub("", key))

    def count_in(self, cells: Iterable[str]) -> int:
        return len({self.find(cell) for cell in cells} - {None})

    def respell(self, path: Path, line: int, written: Iterable[str]) -> list[str]:
        """Returns the names with the known ones in their known spelling. Refuses a name that comes twice."""
        names = [self.find(name) or name for name in written]
        if len(set(names)) < len(names):
            [(twice, _)] = Counter(names).most_common(1)
            raise bad_line(path, line, f"two columns are named {twice!r}, ignoring letter case. Rename one")
        return names


class Row(NamedTuple):
    line: int
    cells: list[str]
    separator: str = ""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def width(self) -> int:
        """Counts the cells up to the last one that holds something."""
        return max((number for number, cell in enumerate(self.cells, start=1) if cell), default=0)


def find_header(top: Sequence[Row], known: KnownNames) -> Row | None:
    """Returns the first row that has a known name and only titles above it, or else the fullest row.

    How many names a row has decides nothing by itself, since data can say "title" and "body" too.
    """
    rows = [row for row in top if row.filled]
    header = None
    for place, row in enumerate(rows):
        names = known.count_in(row.cells)
        if not names:
            continue
        above = [each for each in rows[:place] if not each.cells[0].startswith("#")]
        set_apart = len(above) <= 1 or above[-1].line < row.line - 1
        if header is None:
            fuller = all(each.filled < row.filled for each in above)
            only_names = names == row.filled and (names > 1 or all(each.filled == 1 for each in above))
            if fuller or (set_apart and only_names):
                header = row
        elif set_apart and _is_title(header, row, known):
            header = row
    return header or max(rows, key=lambda row: row.filled, default=None)


def _is_title(first: Row, header: Row, known: KnownNames) -> bool:
    """Tells whether a row with a known name, such as "Summary", stands above a wider table."""
    if header.width <= first.width or known.count_in(header.cells) < known.count_in(first.cells):
        return False
    return first.width == 1 or header.separator == first.separator


def delimited_header(path: Path, known: KnownNames) -> Row | None:
    """Returns the file's header, with its separator."""
    csv.field_size_limit(2**31 - 1)  # a document can be longer than the default of 128 KB
    separators = ",\t;|" if format_of(path) == ".csv" else "\t,;|"
    top: list[Row] = []
    with open_text(path) as file:
        for line, text in enumerate(islice(file, HEADER_WITHIN), start=1):
            splits = [Row(line, _split(text, separator), separator) for separator in separators]
            top.append(max(splits, key=lambda row: (known.count_in(row.cells), len(row.cells))))
            # What follows an open quote may be the inside of a value.
            if text.count('"') % 2 and any(known.count_in(row.cells) for row in top):
                break
    return find_header(top, known)


def _split(text: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]


def delimited_rows(path: Path, known: KnownNames) -> Iterator[Row]:
    """Yields the header, and then each row below it."""
    header = delimited_header(path, known)
    if header is None:
        return
    yield header
    tabs = header.separator == "\t"
    with open_text(path) as file:
        literal_quotes = tabs and _quotes_are_text(islice(file, header.line, None), header.width)
    with open_text(path) as file:
        lines = islice(file, header.line, None)
        quoting: Any = csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=header.separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = header.line + 1
        try:
            for cells in reader:
                if tabs and header.width == 1 and "\n" in "".join(cells):
                    problem = "cannot tell whether this quote starts a value of several lines. Save the file as .csv"
                    raise bad_line(path, line, problem)
                yield Row(line, [cell.strip() for cell in cells], header.separator)
                line = header.line + 1 + reader.line_num
        except csv.Error as error:
            problem = f'a quoted value does not end properly ({error}). Inside quotes, write " as ""'
            raise bad_line(path, line, problem) from error


def _quotes_are_text(lines: Iterable[str], width: int) -> bool:
    """Tells a TSV that only joins its cells with tabs from one that quotes them, as a spreadsheet does.

    In the first kind every line is a whole row, and some quote stands where no writer of quotes would put it.
    """
    stray = False
    for text in lines:
        cells = [cell.strip() for cell in text.split("\t")]
        if any(cells) and (len(cells) < width or any(cells[width:])):
            return False
        odd = [cell for cell in cells if '"' in cell and not _QUOTED.fullmatch(cell)]
        # With one column, any line is a whole row, so a quote that stays open proves nothing.
        if width == 1 and not stray and odd and _QUOTED.fullmatch(odd[0] + '"'):
            return False
        stray = stray or bool(odd)
    return stray


def workbook_rows(path: Path, known: KnownNames) -> Iterator[Row]:
    """Yields the header, and then each row below it, of the sheet that has known columns."""
    try:
        with closing(_open(path, results=True)) as results, closing(_open(path, results=False)) as formulas:
            if found := _choose_sheet(path, results, known):
                sheet, header = found
                yield header
                rows = zip(_cells(results[sheet]), _cells(formulas[sheet]), strict=True)
                for line, (cells, written) in enumerate(rows, start=1):
                    if line > header.line:
                        _refuse_uncalculated(path, line, cells, written)
                        texts = [_text(cell) for cell in cells]
                        yield Row(line, texts + [""] * (header.width - len(texts)))
    except _UNREADABLE as error:
        raise EsfusionError(f"cannot read {path} as an Excel workbook: {error}") from error


def _open(path: Path, *, results: bool) -> Any:
    with needs_extra("excel"):
        import openpyxl  # slow to import, and seldom needed

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        return openpyxl.load_workbook(path, read_only=True, data_only=results)


def _cells(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some programs state too small a size
    return sheet.iter_rows()


def _choose_sheet(path: Path, workbook: Any, known: KnownNames) -> tuple[str, Row] | None:
    headers = {}
    for sheet in workbook.worksheets:
        top = enumerate(islice(_cells(sheet), HEADER_WITHIN), start=1)
        header = find_header([Row(line, [_text(cell) for cell in cells]) for line, cells in top], known)
        if header and sheet.sheet_state == "visible":
            headers[sheet.title] = header
    tables = [name for name, header in headers.items() if known.count_in(header.cells)]
    if len(tables) > 1:
        raise EsfusionError(f"{path} has several sheets with data: {', '.join(tables)}. Keep one, or hide the others")
    return next(((name, headers[name]) for name in tables or headers), None)


def _refuse_uncalculated(path: Path, line: int, results: Any, formulas: Any) -> None:
    for result, formula in zip(results, formulas, strict=True):
        if formula.data_type == "f" and result.value is None and result.data_type == "n":
            fix = "Open the workbook in a spreadsheet and save it, or store the cell as text"
            raise bad_line(path, line, f"the cell {formula.coordinate} is a formula without a result. {fix}")


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, int | float):
        if not float(value).is_integer():
            return f"{value:.15g}"  # a spreadsheet's own precision
        # The format 00000 is how a postcode keeps its leading zeros.
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
        return str(int(value)).zfill(digits)
    # A workbook escapes the carriage return of a Windows line end.
    return str(value).replace("_x000D_", "").strip()
