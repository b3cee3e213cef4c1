"""Judgments: how they name a document, where they came from, and how they are read from TREC qrels or a table."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from esfusion.corpus.documents import read_id, refuse_ids_as_fractions
from esfusion.corpus.files import bad_line, format_of, open_text, read_json, read_text
from esfusion.corpus.records import JSON_FILES, TABLES, WORKBOOKS, Record, read_records
from esfusion.errors import EsfusionError
from esfusion.stats.wording import listed

_MOST_UNJUDGED = 0.2  # they count as not relevant, so more would decide the verdict
_LEAST_AGREEMENT = 0.7  # chance gives 0.5. With two grades that are equally common, this is a kappa of 0.4
_BETWEEN = "\0"  # which no index has in its name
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


class Source(NamedTuple):
    sentences: Sequence[str] = ()
    doubt: str | None = None  # why they name no winner, as the end of a headline


CLICKS = Source(
    (
        "The grades come from clicks. A hit that was not shown could get none, so they favour the ranking that was "
        "served, and any that is fitted to it.",
        "To find a winner, run an experiment, or have the hits graded.",
    ),
    "clicks favour what was shown",
)


def source_of(place: object, grades: Iterable[tuple[float | None, str | None]]) -> Source:
    """Describes the grades in some place. Each comes with the model that was asked, and is None if that gave none."""
    given = Counter(grades)
    labelled = Counter({key: count for key, count in given.items() if key[1]})
    if not labelled:
        return Source([f"The grades come from {place}."])
    which = "They are" if labelled == given else f"{labelled.total():,} of the {given.total():,} are"
    models = listed(sorted({str(model) for _, model in labelled}))
    sentences = [f"The grades come from {place}. {which} model-labelled, by {models}."]
    if unjudged := sum(count for (grade, _), count in given.items() if grade is None):
        sentences.append(
            f"{unjudged:,} hits are unjudged, since the reply was no grade. Delete their rows to ask again."
        )
    if unjudged > _MOST_UNJUDGED * given.total():
        return Source(sentences, f"the model left {unjudged / given.total():.0%} of the hits unjudged")
    # The ranking with the most hits would win.
    is_blind = labelled.total() >= 10 and len({grade for grade, _ in given} - {None}) == 1
    return Source(sentences, "the model gives every hit the same grade" if is_blind else None)


def checked(source: Source, pairs: Sequence[tuple[float, float]]) -> Source:
    """Adds how a model's grades agree with people's. Each pair is one hit's two grades, the people's first.

    Their scales may differ, so what decides is the order: of two hits that people graded differently, how often the
    model prefers the same one, with a tie as half. If people gave only one grade, it is the share of equal decisions.
    """
    if not pairs:
        return source._replace(sentences=[*source.sentences, "No grades by people overlap them, to check them by."])
    agreement = sum((theirs > 0) == (ours > 0) for theirs, ours in pairs) / len(pairs)
    sentence = f"People graded {len(pairs):,} of those hits too. Agreement on which are relevant is {agreement:.0%}"
    orders = Counter[float]()
    for (better, many), (worse, more) in permutations(Counter(pairs).items(), 2):
        if better[0] > worse[0]:
            orders[0.5 if better[1] == worse[1] else better[1] > worse[1]] += many * more
    if orders:
        agreement = sum(credit * count for credit, count in orders.items()) / orders.total()
        sentence += f", and on which of two is better {agreement:.0%}, where chance gives 50%"
    few = " So few hits say little, so grade more." if len(pairs) < 50 else ""
    doubt = "the model's grades agree poorly with people's" if agreement < _LEAST_AGREEMENT else source.doubt
    return Source([*source.sentences, f"{sentence}.{few}"], doubt)


def name_of(index: str | None, id_: str) -> str:
    return f"{index}{_BETWEEN}{id_}" if index else id_


def index_and_id(name: str) -> tuple[str | None, str]:
    index, found, id_ = name.partition(_BETWEEN)
    return (index, id_) if found else (None, name)


def readable(name: str) -> str:
    return name.replace(_BETWEEN, "/", 1)


def judged_names(ranking: Iterable[Sequence[Any]], grades: Mapping[str, float]) -> list[str]:
    """Returns the names under which to look up a ranking's grades. Each hit starts with its index and its id.

    A grade that names no index goes to the first hit with its id, so that it counts only once.
    """
    names: dict[str, None] = {}
    for index, id_ in dict.fromkeys((hit[0], hit[1]) for hit in ranking):
        full = name_of(index, id_)
        names[full if full in grades or id_ in names else id_] = None
    return list(names)


def given_grade(hit: Sequence[Any], grades: Mapping[str, float]) -> float | None:
    """Returns the grade of a hit that starts with its index and its id, if it has one."""
    return grades.get(name_of(hit[0], hit[1]), grades.get(hit[1]))


def grade_of(hit: Sequence[Any], grades: Mapping[str, float]) -> float:
    return given_grade(hit, grades) or 0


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
        given = {(query, name): grade for query, grades in self.grades.items() for name, grade in grades.items()}
        return source_of(place, ((given.get(key), self.models.get(key)) for key in given.keys() | self.models.keys()))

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
