"""Reads the rows of an Excel workbook, as the text that a CSV file of it would hold."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from esfusion.corpus.files import bad_line
from esfusion.corpus.header import HEADER_WITHIN, KnownNames, Row, find_header
from esfusion.errors import EsfusionError, needs_extra

# What a damaged or foreign file raises. XML's errors are SyntaxErrors.
_UNREADABLE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)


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
