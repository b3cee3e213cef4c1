"""Has a judge grade the pooled hits of some rankings, and keeps its grades in an ordinary table of judgments."""

import csv
import hashlib
import io
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from esfusion.corpus.files import read_text
from esfusion.corpus.tables import KnownNames, Row, delimited_rows
from esfusion.errors import EsfusionError
from esfusion.models.judge import Judge
from esfusion.relevance.inputs import judgments
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import COLUMNS, MODEL, Judged, checked, given_grade, index_and_id, name_of
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Hit
from esfusion.wire import dumps
from esfusion.writing import write_atomically

_SEPARATORS = {".jsonl": "", ".ndjson": "", ".csv": ",", ".tsv": "\t"}
# The name under which each value is written, and those that an existing table may have for it.
_VALUES = {
    "query": judgments.QUERY_TEXT,
    "index": judgments.INDEX,
    "doc_id": judgments.DOCUMENT + judgments.ANY_ID,
    "rating": judgments.GRADE,
    MODEL: (MODEL,),
    "query_id": judgments.QUERY_ID,
}
_AT_ONCE = 4  # calls to a service

Call = tuple[Query, dict[str, str]]  # with the text of each document, by its name in the judgments


class GradesFile:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _SEPARATORS:
            raise EsfusionError(f"{path}: name the grades' file .csv, .tsv or .jsonl, whose rows can name a model")
        self.path, self._separator = path, _SEPARATORS[path.suffix.lower()]
        self._columns: list[str] = []  # the value in each of a table's columns, if it is one of ours
        self._ids: dict[str, str] = {}  # by the queries' text

    def read(self) -> Judged:
        judged = judgments.read_judgments(self.path) if self._text().strip() else Judged()
        self._ids = {text: id_ for id_, text in judged.texts.items()}
        return judged

    def key_of(self, query: Query) -> str:
        """Returns the name under which the file, as it was last read, has a query's grades."""
        return self._ids.get(query.text, query.id)

    def make_ready(self, documents: Sequence[str]) -> None:
        """Writes the file again as UTF-8 that ends with a whole line. A table gains the columns that it lacks."""
        text, known = self._text(), KnownNames(COLUMNS)
        text += "\n" if text and not text.endswith("\n") else ""
        if self._separator:
            if spaced := [id_ for _, id_ in map(index_and_id, documents) if id_ != id_.strip()]:
                raise EsfusionError(f"a table would not keep the id {spaced[0]!r}. Give --grades a .jsonl file")
            header, *rows = list(delimited_rows(self.path, known)) if text.strip() else [Row(1, [], self._separator)]
            names = [known.find(cell) or "" for cell in header.cells[: header.width]]
            ours = {judgments.column(dict.fromkeys(names), usual): value for value, usual in _VALUES.items()}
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


class Grading:
    """The pooled hits of a dataset's queries, and the grades that a file has for them.

    `located` names the indices in a dataset's judgments as the hits do.
    """

    def __init__(self, judge: Judge, file: GradesFile, dataset: Dataset, located: Callable[[Dataset], Dataset]) -> None:
        self._judge, self._file, self._dataset, self._located = judge, file, dataset, located
        self._pools: list[tuple[Query, list[Hit]]] = []
        self._indices: set[str] = set()
        self._read()

    def pool(self, query: Query, hits: Iterable[Hit]) -> None:
        """Takes the hits of every ranking. A hash orders them, so that no ranking shows through."""
        distinct = {hashlib.sha256(dumps([query.text, hit.index_name, hit.id])).digest(): hit for hit in hits}
        self._pools.append((query, [hit for _, hit in sorted(distinct.items())]))
        self._indices.update(hit.index_name for hit in distinct.values())

    def calls(self) -> list[Call]:
        """Returns the calls for the hits that the file lacks. Queries with the same text share their grades."""
        lacking: dict[str, Call] = {}
        for query, hit, grade, model in self._pooled():
            text = f"{hit.title}\n{hit.text}".strip()
            if text and grade is None and model != self._judge.name:  # asked again, it would give no grade again
                lacking.setdefault(query.text, (query, {}))[1][self._name_of(hit)] = text
        if self._judge.takes_many:
            return list(lacking.values())
        return [(query, {name: text}) for query, texts in lacking.values() for name, text in texts.items()]

    def make(self, calls: list[Call], progress: Callable[[int, int], None]) -> None:
        """Makes the calls, and saves each grade as soon as it is given."""
        lock, failed, done = threading.Lock(), threading.Event(), 0

        def make_one(call: Call) -> None:
            nonlocal done
            query, texts = call
            if failed.is_set():
                return
            try:
                grades = self._judge.grade(query.text, list(texts.values()))
            except EsfusionError as error:
                failed.set()
                raise EsfusionError(f"{error}. The next run goes on from the grades in {self._file.path}") from None
            with lock:
                self._file.add(query, zip(texts, grades, strict=True), self._judge.name)
                progress(done := done + 1, len(calls))

        self._file.make_ready([name for _, texts in calls for name in texts])
        self._judge.is_known_to_work = self._judge.name in self._judged.models.values()
        with ThreadPoolExecutor(1 if self._judge.takes_many else _AT_ONCE) as workers:
            list(workers.map(make_one, calls))  # which cancels the rest at Ctrl-C
        self._read()

    def graded(self) -> Dataset:
        """Returns the dataset with the file's grades. Those that it came with only check the model's."""
        pairs = []
        for query, hit, grade, model in self._pooled():
            theirs = given_grade(hit, self._dataset.judgments.get(query.id, {}))
            if model and grade is not None and theirs is not None:
                pairs.append((theirs, grade))
        return replace(self._stored, source=checked(self._judged.source(self._file.path), pairs))

    def _read(self) -> None:
        self._judged = self._file.read()
        grades = {query.id: self._judged.grades.get(self._file.key_of(query), {}) for query in self._dataset.queries}
        self._stored = self._located(replace(self._dataset, judgments=grades))

    def _pooled(self) -> Iterator[tuple[Query, Hit, float | None, str | None]]:
        """Yields each hit with its query, its grade in the file, and the model that was asked for it."""
        for query, hits in self._pools:
            for hit in hits:
                model = self._judged.models.get((self._file.key_of(query), self._name_of(hit)))
                yield query, hit, given_grade(hit, self._stored.judgments[query.id]), model

    def _name_of(self, hit: Hit) -> str:
        """An index is named only where it must be, since the one behind an alias changes."""
        return name_of(hit.index_name if len(self._indices) > 1 else None, hit.id)
