"""The file that keeps a judge's grades. It is an ordinary table of judgments, and rows are only added to it."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from esfusion.corpus.delimited import delimited_rows
from esfusion.corpus.files import read_text
from esfusion.corpus.header import KnownNames, Row
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs import judgments as columns
from esfusion.relevance.inputs.judgments import COLUMNS, MODEL, Judged, column, read_judgments
from esfusion.relevance.inputs.naming import index_and_id
from esfusion.relevance.inputs.queries import Query
from esfusion.wire import dumps
from esfusion.writing import write_atomically

_SEPARATORS = {".jsonl": "", ".ndjson": "", ".csv": ",", ".tsv": "\t"}
# The name under which each value is written, and those that an existing table may have for it.
_VALUES = {
    "query": columns.QUERY_TEXT,
    "index": columns.INDEX,
    "doc_id": columns.DOCUMENT + columns.ANY_ID,
    "rating": columns.GRADE,
    MODEL: (MODEL,),
    "query_id": columns.QUERY_ID,
}


class GradesFile:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _SEPARATORS:
            raise EsfusionError(
                f"{path}: name the file of grades .csv, .tsv or .jsonl, so that a row can name its model"
            )
        self.path, self._separator = path, _SEPARATORS[path.suffix.lower()]
        self._columns: list[str] = []  # the value in each of a table's columns, if it is one of ours
        self._ids: dict[str, str] = {}  # by the queries' text

    def read(self) -> Judged:
        judged = read_judgments(self.path) if self._text().strip() else Judged()
        self._ids = {text: id_ for id_, text in judged.texts.items()}
        return judged

    def key_of(self, query: Query) -> str:
        """Returns the name under which the file, as it was last read, has a query's grades."""
        return self._ids.get(query.text, query.id)

    def make_ready(self) -> None:
        """Writes the file again as UTF-8 that ends with a whole line. A table gains the columns that it lacks."""
        text, known = self._text(), KnownNames(COLUMNS)
        text += "\n" if text and not text.endswith("\n") else ""
        if self._separator:
            header, *rows = list(delimited_rows(self.path, known)) if text.strip() else [Row(1, [], self._separator)]
            names = [known.find(cell) or "" for cell in header.cells[: header.width]]
            ours = {column(dict.fromkeys(names), usual): value for value, usual in _VALUES.items()}
            self._separator, self._columns = header.separator, [ours.get(name, "") for name in names]
            if lacking := [value for value in _VALUES if value not in (*self._columns, "query_id")]:
                table = [[*header.cells[: header.width], *lacking]]
                table += [[*row.cells[: header.width], *[""] * len(lacking)] for row in rows if row.filled]
                text = "".join(text.splitlines(keepends=True)[: header.line - 1]) + self._lines(table)
                self._columns += lacking
        write_atomically(self.path, text.encode())

    def add(self, query: Query, grades: Iterable[tuple[str, float | None]], model: str) -> None:
        """Appends the grades of some documents. One of None records that the model's reply was no grade."""
        rows = []
        for name, grade in grades:
            index, id_ = index_and_id(name)
            values = query.text, index, id_, grade if grade is None or grade % 1 else int(grade), model
            rows.append(dict(zip(_VALUES, (*values, self.key_of(query)), strict=True)))
        if self._separator:
            text = self._lines([row.get(value) for value in self._columns] for row in rows)
        else:
            text = "".join(f"{dumps(row).decode()}\n" for row in rows)
        with self.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def _lines(self, rows: Iterable[Sequence[object]]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
        return text.getvalue()

    def _text(self) -> str:
        return read_text(self.path) if self.path.exists() else ""


def _as_text(value: object) -> object:
    """A spreadsheet takes no cell that starts with a space for a formula, and the readers here drop that space."""
    return f" {value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value
