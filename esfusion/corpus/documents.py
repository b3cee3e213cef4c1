"""A file's records as documents: which column is the id, the title, the text and the vector."""

import math
import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from esfusion.corpus.cells import CellTypes, DateColumn, surely_names_a_code
from esfusion.corpus.files import DECIMAL_COMMAS, bad_line, decimal_commas_in, format_of
from esfusion.corpus.records import TABLES, Record, read_records, separator_of
from esfusion.errors import EsfusionError, choices

# The usual names of each kind of column, the likeliest first.
ID_NAMES = ("_id", "id", "doc_id", "docid", "docno")
TITLE_NAMES = ("title", "name", "headline", "subject")
TEXT_NAMES = ("text", "body", "content", "contents", "passage", "abstract", "description", "summary")
VECTOR_NAMES = ("embedding", "vector", "embeddings", "emb")

VECTOR_FIELD = "embedding"
MAX_ID_BYTES = 512  # the engines' limit
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


@dataclass(frozen=True)
class Columns:
    """The columns that play a part. What is left unset is found by its usual names."""

    id: str | None = None
    title: str | None = None
    text: tuple[str, ...] = ()
    vector: str | None = None

    @property
    def named(self) -> list[str]:
        return [name for name in (self.id, self.title, *self.text, self.vector) if name]


@dataclass(frozen=True)
class Document:
    line: int
    id: str
    source: dict[str, Any]  # the record, without its vector
    text: str  # what an embedder reads
    vector: Any  # a list or a NumPy array, or None


class Corpus:
    """The documents of a BEIR folder or a file, as a stream that can be read again.

    Opening it checks every record, so a mistake on the last line shows before the slow work starts.
    The dates in the columns `as_written` are left in their own form.
    """

    def __init__(self, path: Path, columns: Columns | None = None, as_written: Collection[str] = ()) -> None:
        if not path.exists():
            raise EsfusionError(f"{path}: no such file or folder")
        self.path = _beir_corpus(path) if path.is_dir() else path
        self._matrix = beir_vectors(path, "corpus") if path.is_dir() else None
        wanted = columns or Columns()
        self._known = (*ID_NAMES, *TITLE_NAMES, *TEXT_NAMES, *VECTOR_NAMES, *wanted.named)

        self.count = 0
        dates = defaultdict[str, DateColumn](DateColumn)
        for line, values in read_records(self.path, self._known):
            self.count += 1
            for name, cell in values.items():
                dates[name].add(line, cell)
        if not self.count:
            raise EsfusionError(f"{self.path} holds no documents")
        require_a_row_for_each(self._matrix, self.path, self.count, "documents")
        self.names = list(dates)
        self.columns = self._choose_columns(wanted, self.names)
        dated = [name for name in self.names if dates[name].is_out_of_order and not surely_names_a_code(name)]
        dated = [name for name in dated if name not in (*self.columns.named, *as_written)]
        self._dates = {name: dates[name] for name in dated if not dates[name].problem}
        problems = {name: problem for name in dated if (problem := dates[name].problem)}
        warning = "the column {!r} will not sort by date, since {}. Write its dates as in 2026-11-25"
        self.warnings = [warning.format(name, problem) for name, problem in problems.items()]
        self._cells = None
        if format_of(self.path) in TABLES:
            records, separator = read_records(self.path, self._known), separator_of(self.path, self._known)
            self._cells = CellTypes(self.path, records, [*self.columns.named, *dated], separator)
            self.warnings += self._cells.warnings
        self._kinds: defaultdict[str, set[str]] = defaultdict(set)  # of the values at each dotted path
        self.dimensions: int | None = None
        self.without_vector = self.without_text = 0
        self.first_without_text = 0  # a line
        self._check()
        if self.columns.id:
            refuse_ids_as_fractions(self.path, (document.id for document in self))

    @property
    def fractional(self) -> list[str]:
        """The dotted paths whose numbers need a double: some are fractions, or some are in quotes."""
        quoted = {"whole", "quoted number"}
        return sorted(path for path, kinds in self._kinds.items() if "fraction" in kinds or kinds == quoted)

    def has_words_at(self, path: str) -> bool:
        """Tells whether some document has a value at a dotted path that is no number."""
        return "other" in self._kinds.get(path, ())

    def __iter__(self) -> Iterator[Document]:
        for row, record in enumerate(read_records(self.path, self._known)):
            try:
                yield self._document(row, record)
            except ValueError as error:
                raise bad_line(self.path, record.line, str(error)) from error

    def _choose_columns(self, wanted: Columns, names: list[str]) -> Columns:
        for name in wanted.named:
            if name not in names:
                raise EsfusionError(f"{self.path} has no column {name!r}; {choices(name, names)}")

        def usual(candidates: Sequence[str]) -> list[str]:
            return [name for name in candidates if name in names and name not in wanted.named]

        title = wanted.title or next(iter(usual(TITLE_NAMES)), None)
        text = wanted.text or tuple(usual(TEXT_NAMES))
        if not text:
            listed = ", ".join(repr(name[:40]) for name in names[:30])
            fix = f"Name the ones to search with --text-field. The columns are: {listed}"
            raise EsfusionError(f"{self.path}: no column is named text, body, content or the like. {fix}")
        vector = wanted.vector or next(iter(usual(VECTOR_NAMES)), None)
        columns = Columns(wanted.id or next(iter(usual(ID_NAMES)), None), title, text, vector)
        for reserved, column in (("_id", columns.id), (VECTOR_FIELD, columns.vector)):
            if reserved in names and column != reserved:
                raise EsfusionError(f"{self.path}: the index needs the name {reserved!r}. Rename that column")
        if vector and self._matrix is not None:
            problem = f"both {self._matrix.filename} and the key {vector!r} in {self.path} hold vectors"
            raise EsfusionError(f"{problem}. Remove one, or load the file rather than its folder")
        return columns

    def _document(self, row: int, record: Record) -> Document:
        columns = self.columns
        source = self._cells.read(record.values) if self._cells else record.values
        for name, value in source.items():
            if name in self._dates:
                source[name] = self._dates[name].read(value)
            # The engines do not match an accent that is a character of its own with one that is typed.
            elif isinstance(value, str) and name != columns.id:
                source[name] = unicodedata.normalize("NFC", value)
        id_ = read_id(columns.id, source.get(columns.id)) if columns.id else str(row + 1)
        if len(id_.encode()) > MAX_ID_BYTES:
            raise ValueError(f"the id is longer than {MAX_ID_BYTES} bytes, which the engines refuse")
        source.pop("_id", None)
        given = source.pop(columns.vector, None) if columns.vector else None
        vector = read_vector(given if self._matrix is None else self._matrix[row].tolist())
        parts = [_text(name, source.get(name)) for name in (columns.title, *columns.text) if name]
        return Document(record.line, id_, source, " ".join(filter(None, parts)), vector)

    def _check(self) -> None:
        """Finds duplicate ids and uneven vectors. A nameless SQLite database spills to disk as it grows."""
        first_vector = 0
        with closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for document in self:
                try:
                    seen.execute("INSERT INTO ids VALUES (?, ?)", (document.id, document.line))
                except sqlite3.IntegrityError:
                    [line] = seen.execute("SELECT line FROM ids WHERE id = ?", (document.id,)).fetchone()
                    problem = f"duplicate id {document.id!r}, first used on line {line}"
                    raise bad_line(self.path, document.line, problem) from None
                for path, kind in _kinds_of_values(document.source):
                    self._kinds[path].add(kind)
                if not document.text.strip():
                    self.without_text += 1
                    self.first_without_text = self.first_without_text or document.line
                if document.vector is None:
                    self.without_vector += 1
                elif self.dimensions is None:
                    self.dimensions, first_vector = len(document.vector), document.line
                elif len(document.vector) != self.dimensions:
                    first = f"the one on line {first_vector} has {self.dimensions}"
                    problem = f"the vector has {len(document.vector)} dimensions, but {first}"
                    raise bad_line(self.path, document.line, problem)


def _kinds_of_values(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _kinds_of_values(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _kinds_of_values(inner, path)
    elif isinstance(value, str) and _JSON_NUMBER.fullmatch(value):
        yield path, "quoted number"
    elif value not in (None, ""):
        yield path, {int: "whole", float: "fraction"}.get(type(value), "other")


def refuse_ids_as_fractions(path: Path, ids: Iterable[str]) -> None:
    """Raises an error if every id is like 12.0, which is what pandas makes of 12 in a column with a gap."""
    last = None
    for last in ids:
        if not re.fullmatch(r"\d+\.0", last):
            return
    if last:
        raise EsfusionError(f"{path}: every id ends in .0, such as {last}. Save the ids as whole numbers or as text")


def read_id(column: str, value: object) -> str:
    text = "" if value is None else str(value)
    if not text.strip():
        raise ValueError(f"no id in {column!r}")
    if type(value) not in (str, int):
        raise ValueError(f"the id {text[:40]} is neither text nor a whole number. Put it in quotes")
    if re.fullmatch(r"\d[.,]\d+E\+\d\d", text):
        raise ValueError(f"the id {text} is a long number that a spreadsheet has rounded. Format its column as text")
    return text


def _text(column: str, value: object) -> str:
    if isinstance(value, dict):
        raise ValueError(f"{column!r} holds an object, where text belongs")
    if isinstance(value, list):
        return " ".join(_text(column, item) for item in value)
    return "" if value is None else str(value)


def read_vector(value: Any) -> list[float] | None:
    if value is None or value == "":
        return None
    if isinstance(value, str) and re.fullmatch(DECIMAL_COMMAS, value):
        raise ValueError(f"the vector {decimal_commas_in(value)}")
    try:
        # In a table, a vector is a JSON list in one cell.
        numbers = msgspec.json.decode(value) if isinstance(value, str) else value
        length = math.hypot(*numbers) if isinstance(numbers, list) and bool not in map(type, numbers) else math.nan
    except (TypeError, OverflowError, RecursionError, msgspec.DecodeError):
        length = math.nan
    if not math.isfinite(length):
        raise ValueError(f"the vector must be a list of numbers such as [0.1, 0.2], not {str(value)[:40]!r}")
    # Zeros often stand in for an empty document. They have no cosine, so the engines refuse them.
    return list(numbers) if length else None


def _beir_corpus(folder: Path) -> Path:
    for name in ("corpus.jsonl", "corpus.jsonl.gz"):
        if (folder / name).exists():
            return folder / name
    problem = f"{folder} is not a BEIR folder: it has no corpus.jsonl or corpus.jsonl.gz"
    raise EsfusionError(f"{problem}. To load a file, name it")


def beir_vectors(folder: Path, part: str) -> Any:
    """The vectors of the folder's "corpus" or "queries", mapped into memory rather than read, or None."""
    files = sorted(folder.glob(f"{part}*.npy"))
    if not files:
        return None
    if len(files) > 1:
        raise EsfusionError(f"{folder} has several vector files: {', '.join(f.name for f in files)}. Keep one")
    import numpy as np

    try:
        matrix = np.lib.format.open_memmap(files[0], mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise EsfusionError(f"cannot read {files[0]} as a NumPy array: {error}") from error
    if matrix.ndim != 2:
        raise EsfusionError(f"{files[0]} has the shape {matrix.shape}. It needs one vector in each row")
    return matrix


def require_a_row_for_each(matrix: Any, path: Path, count: int, what: str) -> None:
    if matrix is not None and len(matrix) != count:
        problem = f"{matrix.filename} holds {len(matrix)} vectors, but {path} holds {count} {what}"
        raise EsfusionError(f"{problem}. It needs one row for each, in the same order")
