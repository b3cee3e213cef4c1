"""JSON, CSV, TSV and Excel files as a stream of records, each with its line."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from esfusion.corpus.files import bad_line, format_of, open_text, refuse_decimal_commas
from esfusion.corpus.tables import KnownNames, Row, delimited_header, delimited_rows, workbook_rows
from esfusion.errors import EsfusionError

JSON_FILES = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOKS)

_JSON_FORMS = "The file must hold one whole object on each line, or one list of objects"
_BULK_ACTIONS = ("index", "create", "update", "delete")
_BULK_OPTIONS = {
    *("routing", "pipeline", "version", "version_type", "if_seq_no", "if_primary_term"),
    *("require_alias", "dynamic_templates", "retry_on_conflict"),
}
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_AMOUNT = re.compile(r"\W*\d[\d\W]*")


class Record(NamedTuple):
    line: int
    values: dict[str, Any]


def read_records(path: Path, known: Collection[str]) -> Iterator[Record]:
    """Yields the file's records, less the empty ones. A table's values are all text.

    `known` holds the column names that the caller looks for. They are matched in any letter case and come
    out as `known` spells them. They also tell a table's header from a title above it, and its separator.
    """
    suffix, names = format_of(path), KnownNames(known)
    if suffix in JSON_FILES:
        for line, values in _unwrapped(path, _json_objects(path)):
            if values:
                yield Record(line, dict(zip(names.respell(path, line, values), values.values(), strict=True)))
    elif suffix in TABLES:
        rows = workbook_rows(path, names) if suffix in WORKBOOKS else delimited_rows(path, names)
        yield from _table(path, rows, names)
    else:
        formats = "a BEIR folder, or a .jsonl, .json, .csv, .tsv or .xlsx file"
        raise EsfusionError(f"{path}: cannot tell the format from the name. Give {formats}")


def separator_of(path: Path, known: Collection[str]) -> str:
    """Returns the character between a table's cells. A workbook has none."""
    header = None if format_of(path) in WORKBOOKS else delimited_header(path, KnownNames(known))
    return header.separator if header else ""


def _json_objects(path: Path) -> Iterator[Record]:
    first = True
    with open_text(path) as file:
        for line, text in enumerate(file, start=1):
            if not text.strip():
                continue
            if first and text.lstrip().startswith("["):
                yield from _json_list(path, line, text + file.read())
                return
            first = False
            values = _parse(path, line, text.rstrip())
            if not isinstance(values, dict):
                raise bad_line(path, line, f"not a JSON object. {_JSON_FORMS}")
            yield Record(line, values)


def _json_list(path: Path, line: int, text: str) -> Iterator[Record]:
    items, data, start, end = _parse(path, line, text), text.encode(), 0, 0
    # The parser keeps no positions, so each item's bytes are looked up to find its line.
    written = msgspec.json.decode(data, type=list[msgspec.Raw])
    for number, (item, raw) in enumerate(zip(items, written, strict=True), start=1):
        if not isinstance(item, dict):
            raise EsfusionError(f"{path}: item {number} of the list is not a JSON object. {_JSON_FORMS}")
        found = data.index(raw, end)
        line, start, end = line + data.count(b"\n", start, found), found, found + len(raw)
        yield Record(line, item)


def _parse(path: Path, line: int, text: str) -> Any:
    refuse_decimal_commas(path, text, line)
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        # msgspec gives the place only in its message, and gives none if the text ends too soon.
        problem, _, byte = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        before = text.encode()[: int(byte[:-1])].decode(errors="ignore") if byte else text.rstrip()
        lines = before.split("\n")
        place = f", column {len(lines[-1]) + 1}" if byte else ""
        raise bad_line(path, line + len(lines) - 1, f"not JSON ({problem}{place}). {_JSON_FORMS}") from error


def _unwrapped(path: Path, objects: Iterator[Record]) -> Iterator[Record]:
    """Takes the documents, with their ids, out of a `_bulk` body or a dump of hits. Other objects pass as they are."""
    for line, values in objects:
        if action := _bulk_action(values):
            if action not in ("index", "create"):
                problem = f"the _bulk action {action!r} holds no whole document. Only index and create can be loaded"
                raise bad_line(path, line, problem)
            document = next(objects, None)
            if document is None or _bulk_action(document.values):
                raise bad_line(path, line, "this _bulk action has no document on the next line")
            yield Record(document.line, _with_id(values[action], document.values))
        elif isinstance(values.get("_source"), dict):
            yield Record(line, _with_id(values, values["_source"]))
        else:
            yield Record(line, values)


def _bulk_action(values: dict[str, Any]) -> str | None:
    if len(values) != 1:
        return None
    [(name, options)] = values.items()
    if name not in _BULK_ACTIONS or not isinstance(options, dict):
        return None
    return name if all(key.startswith("_") or key in _BULK_OPTIONS for key in options) else None


def _with_id(metadata: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    return source | {"_id": metadata["_id"]} if "_id" in metadata else source


def _table(path: Path, rows: Iterator[Row], known: KnownNames) -> Iterator[Record]:
    header = next(rows, None)
    if header is None:
        return
    width = header.width
    # A column without a name, such as pandas' index, still holds data.
    written = [name or f"column_{number}" for number, name in enumerate(header.cells[:width], start=1)]
    names = known.respell(path, header.line, written)
    unnamed = {name for name, cell in zip(names, header.cells, strict=False) if not cell}
    last = header
    for row in rows:
        if any(row.cells[width:]) or (row.filled and len(row.cells) < width):
            quoting = f", and quote a value that holds {row.separator!r}" if row.separator else ""
            problem = f"the header on line {header.line} names {width} columns, but this row has {len(row.cells)}"
            raise bad_line(path, row.line, f"{problem}. Give each column a name and a value{quoting}")
        if row.filled and not _repeats(row, header):
            last = row
            cells = zip(names, row.cells, strict=False)
            yield Record(row.line, {name: cell for name, cell in cells if cell or name not in unnamed})
    if _is_total(last):
        raise bad_line(path, last.line, "the last row seems to hold totals. Remove it, or move it up if it is data")


def _repeats(row: Row, header: Row) -> bool:
    """Tells whether a row is the header again, as in exports that were joined, each with its byte order mark."""
    return [row.cells[0].lstrip("\ufeff"), *row.cells[1 : header.width]] == header.cells[: header.width]


def _is_total(row: Row) -> bool:
    label, *amounts = (cell for cell in row.cells if cell)
    return bool(_TOTAL.fullmatch(label) and amounts) and all(_AMOUNT.fullmatch(cell) for cell in amounts)
