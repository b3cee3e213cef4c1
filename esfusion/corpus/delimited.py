"""Reads the rows of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from esfusion.corpus.files import bad_line, format_of, open_text
from esfusion.corpus.header import HEADER_WITHIN, KnownNames, Row, find_header

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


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
