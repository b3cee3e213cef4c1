"""JSON Lines, CSV and TSV files as a stream of records, each with its line."""

import csv
import gzip
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import orjson

from esfusion.errors import EsfusionError

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".tab", ".txt")
SEPARATORS = ",\t;|"
HEADER_WITHIN = 50  # lines
ONE_PER_LINE = "Each line must hold one whole object; jq -c '.[]' turns a JSON list into such lines"


class Record(NamedTuple):
    line: int
    values: dict[str, Any]


def bad_line(path: Path, line: int, problem: str) -> EsfusionError:
    return EsfusionError(f"{path}, line {line}: {problem}")


def read_records(path: Path, known: Collection[str]) -> Iterator[Record]:
    """The file's records, less the empty ones. A table's values are all text.

    `known` holds the column names that the caller looks for. They are matched in any letter case and come
    out as `known` spells them. They also tell a table's header from a title above it, and its separator.
    """
    suffix = format_of(path)
    if suffix not in JSON_LINES + TABLES:
        raise EsfusionError(
            f"{path}: cannot tell the format from the name. Give a BEIR folder, or a .jsonl, .csv or .tsv "
            "file, which may be gzipped"
        )
    spellings = {name.lower(): name for name in known}
    with open_text(path) as file:
        yield from (_json_lines if suffix in JSON_LINES else _table)(path, file, spellings)


def format_of(path: Path) -> str:
    """The name's suffix, less any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file, which may be gzipped. A failure to read it names the file."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise EsfusionError(
            f"{path} is not UTF-8 text (it holds the byte {error.object[error.start]:#x}). Save it as UTF-8"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise EsfusionError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _json_lines(path: Path, file: TextIO, spellings: dict[str, str]) -> Iterator[Record]:
    for line, text in enumerate(file, start=1):
        if not text.strip():
            continue
        try:
            values = orjson.loads(text.rstrip())
        except orjson.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}, column {error.colno})"
            raise bad_line(path, line, f"{problem}. {ONE_PER_LINE}") from error
        if not isinstance(values, dict):
            raise bad_line(path, line, f"not a JSON object. {ONE_PER_LINE}")
        if values:
            names = _names(path, line, list(values), spellings)
            yield Record(line, dict(zip(names, values.values(), strict=True)))


def _table(path: Path, file: TextIO, spellings: dict[str, str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # a document can be longer than the default of 128 KB
    separator, first = _find_header(list(islice(file, HEADER_WITHIN)), spellings)
    file.seek(0)
    reader = csv.reader(islice(file, first - 1, None), delimiter=separator, skipinitialspace=True, strict=True)
    line = first
    try:
        header = [cell.strip() for cell in next(reader, [])]
        # A column without a name, such as pandas' index, still holds data.
        names = _names(path, line, [name or f"column_{n}" for n, name in enumerate(header, 1)], spellings)
        width = max((n for n, name in enumerate(header, 1) if name), default=0)
        line = first + reader.line_num
        for row in reader:
            cells = [cell.strip() for cell in row]
            # Joined exports repeat their header.
            if any(cells) and cells != header:
                if len(cells) < width or any(cells[width:]):
                    raise bad_line(
                        path,
                        line,
                        f"the header on line {first} names {width} columns, but this row has {len(cells)}. "
                        f"Give each column a name and a value, and quote a value that holds {separator!r}",
                    )
                yield Record(line, dict(zip(names[:width], cells, strict=False)))
            line = first + reader.line_num
    except csv.Error as error:
        problem = f'a quoted value does not end properly ({error}). Inside quotes, write " as ""'
        raise bad_line(path, line, problem) from error


def _find_header(lines: list[str], spellings: dict[str, str]) -> tuple[str, int]:
    """The separator and the line that give the most known names, then the earliest line."""
    best, found = (0, 0, 0), (SEPARATORS[0], 1)
    for separator in SEPARATORS:
        widest = 0
        for line, text in enumerate(lines, start=1):
            row = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            cells = [cell.strip().lower() for cell in row if cell.strip()]
            known = len(spellings.keys() & cells)
            # Only a title is narrower than what follows. Below a full row, a cell saying "text" is data.
            if cells and (len(cells) > widest or known > 1 or widest == 1):
                # With no known name to go by, the widest row is the likeliest to be the header.
                score = (known, -line, len(cells)) if known else (0, len(cells), -line)
                if score > best:
                    best, found = score, (separator, line)
            widest = max(widest, len(cells))
    return found


def _names(path: Path, line: int, written: list[str], spellings: dict[str, str]) -> list[str]:
    names = [spellings.get(name.strip().lower(), name) for name in written]
    if len(set(names)) < len(names):
        [(twice, _)] = Counter(names).most_common(1)
        raise bad_line(path, line, f"two columns are named {twice!r}, ignoring letter case. Rename one")
    return names
