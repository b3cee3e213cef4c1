"""Judgments from TREC qrels, or from a table such as BEIR's, Quepid's, OpenSearch Workbench's or a spreadsheet."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from esfusion.corpus.documents import read_id, refuse_ids_as_fractions
from esfusion.corpus.files import bad_line, format_of, open_text, read_text
from esfusion.corpus.records import JSON_FILES, TABLES, WORKBOOKS, Record, read_records
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.naming import index_and_id, name_of, readable
from esfusion.relevance.inputs.source import Source, source_of
from esfusion.relevance.inputs.template import read_json

Judgments: TypeAlias = dict[str, dict[str, float]]  # query, then document as `naming.py` names it, to grade


QUERY_ID = ("query_id", "qid", "topic_id", "topic")
QUERY_TEXT = (
    *("query", "query_text", "question", "search_term", "keywords"),
    *("search_query", "search_terms", "queries", "top_queries"),
)
DOCUMENT = ("corpus_id", "doc_id", "document_id", "doc_no", "product_id", "document", "doc")
GRADE = ("rating", "grade", "relevance", "judgment", "judgement", "label", "rel", "score")
ANY_ID = ("_id", "id")
INDEX = ("_index", "index", "index_name")
MODEL = "labelled_by_model"  # the model that gave the grade. Grades by people leave it empty
COLUMNS = (*QUERY_ID, *QUERY_TEXT, *DOCUMENT, *GRADE, *ANY_ID, *INDEX, MODEL)

_BEIR_HEADER = "query-id\tcorpus-id\tscore"
_QRELS_LINE = re.compile(r"\s*(\S+)\s+(?:Q0|\d+(?:\.\d+)?)\s+(\S+)\s+(-?\d+(?:\.\d+)?)\s*")
_GRADE = re.compile(r"[-+]?\d{1,6}([.,]\d+)?([eE][-+]0\d)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3}|\.000)")


# A judgment's line, query id, query text, index, document, grade and model.
_Row: TypeAlias = tuple[int, Any, str, str, Any, Any, str]


@dataclass
class Judged:
    """What a file of judgments holds. A query without an id goes by its text."""

    grades: Judgments = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    # By query and document, the model that was asked. Its reply may have been no grade.
    models: dict[tuple[str, str], str] = field(default_factory=dict)
    _doubtful: str = ""  # the last grade such as 1.000 or 1,000
    _has_counts: bool = False

    def add(self, query: str, document: str, grade: object) -> None:
        """Raises ValueError. An empty grade is a document that nobody has judged yet."""
        if grade is None or grade == "":
            return
        number = self._read(str(grade))
        earlier = self.grades.setdefault(query, {}).setdefault(document, number)
        if earlier != number:
            shown = readable(document)
            raise ValueError(f"{shown!r} has the grades {earlier} and {grade} for the query {query!r}. Keep one")

    def source(self, place: object) -> Source:
        given = ((query, name, grade) for query, grades in self.grades.items() for name, grade in grades.items())
        return source_of(place, ((grade, self.models.get((query, name))) for query, name, grade in given))

    def _read(self, written: str) -> float:
        if not _GRADE.fullmatch(written):
            raise ValueError(f"the grade {written[:40]!r} is not a number, such as 0 for not relevant or 3")
        # Workbench gives every grade three decimals. Only beside a count such as 250 may 1.000 be a thousand.
        self._doubtful = written if _THOUSANDS.fullmatch(written) else self._doubtful
        self._has_counts |= written.isdecimal() and int(written) >= 10
        if "," in self._doubtful or (self._doubtful and self._has_counts):
            problem = f"the grade {self._doubtful!r} may have a thousands separator"
            raise ValueError(f"{problem}. Write it as in 2, 2.5 or 2000")
        grade = float(written.replace(",", "."))
        # TREC's tools read whole grades only, so 2.0 is written back as 2.
        return int(grade) if grade.is_integer() else grade


def tidy(text: object) -> str:
    """Makes a query's spaces and accents uniform, so that two files or rows that look alike name the same query."""
    return "" if text is None else " ".join(unicodedata.normalize("NFC", str(text)).split())


def column(values: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in values), None)


def _first_line(path: Path) -> str:
    with open_text(path) as file:
        return next((line.strip() for line in file if line.strip()), "")


def is_qrels(path: Path) -> bool:
    return bool(_QRELS_LINE.fullmatch(_first_line(path)))


def read_judgments(path: Path) -> Judged:
    judged = Judged()
    for line, query, text, index, document, grade, model in _rows(path):
        try:
            key = text if text and query == text else read_id("query", query)
            if text and judged.texts.setdefault(key, text) != text:
                raise ValueError(f"the query {key!r} is {text!r} here, but {judged.texts[key]!r} above")
            if model or grade not in (None, ""):
                judged.add(key, name := name_of(index, read_id("document", document)), grade)
                if model:
                    judged.models[key, name] = model
                else:  # people have graded what a model could not
                    judged.models.pop((key, name), None)
        except ValueError as error:
            raise bad_line(path, line, str(error)) from error
    refuse_ids_as_fractions(path, (key for key in judged.grades if judged.texts.get(key) != key))
    refuse_ids_as_fractions(path, (index_and_id(name)[1] for grades in judged.grades.values() for name in grades))
    return judged


def _rows(path: Path) -> Iterator[_Row]:
    if format_of(path) in WORKBOOKS:
        return _table(path)
    if _first_line(path) == _BEIR_HEADER:
        return _beir(path)
    if format_of(path) in JSON_FILES + TABLES and not is_qrels(path):
        return _table(path)
    return _qrels(path)


def _beir(path: Path) -> Iterator[_Row]:
    """Reads BEIR's judgments, in which only tabs have a meaning. Quotes and spaces are part of an id."""
    with open_text(path) as file:
        for line, text in enumerate(file, start=1):
            if text.strip() not in ("", _BEIR_HEADER):
                cells = text.rstrip("\n").split("\t")
                if len(cells) < 3 or "".join(cells[3:]).strip():
                    raise bad_line(path, line, "a line of BEIR's qrels is a query, a document and a grade, with tabs")
                yield line, cells[0], "", "", cells[1], cells[2].strip(), ""


def _qrels(path: Path) -> Iterator[_Row]:
    with open_text(path) as file:
        for line, text in enumerate(file, start=1):
            if match := _QRELS_LINE.fullmatch(text):
                yield line, match[1], "", "", match[2], match[3], ""
            elif text.strip():
                problem = "a line of TREC qrels is QUERY 0 DOCUMENT GRADE, where the grade is a number"
                raise bad_line(path, line, problem)


def _table(path: Path) -> Iterator[_Row]:
    for line, values in read_rows(path, COLUMNS):
        query, document, grade = (column(values, names) for names in (QUERY_ID + QUERY_TEXT, DOCUMENT + ANY_ID, GRADE))
        if not (query and document and grade):
            problem = "judgments need a header with the columns query (or query_id), doc_id and rating"
            found = ", ".join(repr(name[:40]) for name in list(values)[:30])
            raise EsfusionError(f"{path}: {problem}. Line {line} has: {found}")
        text, index, model = (tidy(values.get(column(values, names) or "")) for names in (QUERY_TEXT, INDEX, [MODEL]))
        yield line, text if query in QUERY_TEXT else values[query], text, index, values[document], values[grade], model


def read_rows(path: Path, known: Collection[str]) -> Iterator[Record]:
    """Yields the records of any table. Workbench's file is the body that imports it, or the response that shows it."""
    if format_of(path) in JSON_FILES and re.search(r'"(judgmentRatings|querySetQueries)"\s*:', read_text(path, 2**16)):
        return _workbench_rows(path)
    return read_records(path, known)


def _workbench_rows(path: Path) -> Iterator[Record]:
    document = read_json(path)
    with open_text(path) as file:  # the parser keeps no positions
        lines = iter([line for line, text in enumerate(file, 1) for _ in re.findall('"docId"|"queryText"', text)])
    try:
        for source in [hit["_source"] for hit in document["hits"]["hits"]] if "hits" in document else [document]:
            for each in source.get("querySetQueries", ()):
                yield Record(next(lines, 1), {"query": each["queryText"]})
            for each in source.get("judgmentRatings", ()):
                for rated in each["ratings"]:
                    row = {"query": each["query"], "doc_id": rated["docId"], "rating": rated["rating"]}
                    yield Record(next(lines, 1), row)
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else "its queries must be lists of objects"
        raise EsfusionError(f"{path}: cannot read it as a file of Search Relevance Workbench: {problem}") from error
