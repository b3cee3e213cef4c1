"""Queries from a table, TREC topics, a plain list or a `_rank_eval` request, and the templates that they fill."""

import csv
import html
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from esfusion.corpus.documents import VECTOR_NAMES, read_id, read_vector
from esfusion.corpus.files import bad_line, format_of, open_text, read_json, read_text
from esfusion.corpus.records import JSON_FILES, WORKBOOKS
from esfusion.corpus.tables import KnownNames, delimited_header
from esfusion.errors import EsfusionError, choices
from esfusion.relevance.inputs import judgments
from esfusion.relevance.inputs.judgments import Judged, column, is_qrels, name_of, read_judgments, read_rows, tidy
from esfusion.request.parse import syntax_of
from esfusion.wire import Json, dumps, loads

_PLACE = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
# These two queries read their text as a language. Nothing escapes < and > there.
_PARSED = (("query_string", "query"), ("simple_query_string", "query"))
_OPERATOR = re.compile(r'[-+=&|!(){}\[\]^"~*?:\\/]|\b(?=(?:AND|OR|NOT)\b)')
_CODE = (("script",), ("script", "source"), ("script", "inline"), ("wrapper", "query"))
_TEXT = (*judgments.QUERY_TEXT, "text", "title", "keyword")
_COLUMNS = (*judgments.COLUMNS, *_TEXT, *VECTOR_NAMES)
_WITHOUT_HEADER = "without a header, each line must be an id, one tab and a query"
_ADD_HEADER = "Add a header that names the queries' column `query`"
_NUMBER = re.compile(r"[-+]?\d[\d.,\s]*%?")
_NUMBER_COLUMN = re.compile(r"^\w*\d[,;|]|[,;|]\d+$")
_TEXT_QUERIES = ("match", "match_phrase", "multi_match", "combined_fields", "query_string", "simple_query_string")


def places(template: Any) -> set[str]:
    return set(_PLACE.findall(dumps(template).decode()))


def fill(template: Any, values: Mapping[str, Any], keys: tuple[str, ...] = ()) -> Any:
    """Returns a copy with each `{{name}}` replaced. A string that is only a place takes the value's own type."""
    if isinstance(template, dict):
        return {key: fill(inner, values, (*keys[-1:], key)) for key, inner in template.items()}
    if isinstance(template, list):
        return [fill(inner, values, keys) for inner in template]
    if not isinstance(template, str):
        return template

    def value_of(place: re.Match[str]) -> Any:
        if place[1] not in values:
            raise EsfusionError(f"the template has no value for {place[0]}; {choices(place[1], values)}")
        if keys in _CODE or keys[-1:] in _CODE:
            raise EsfusionError(f"{place[0]} would run as code in [{'.'.join(keys)}]. Pass it in a script's `params`")
        value = values[place[1]]
        if keys in _PARSED and isinstance(value, str):
            return _OPERATOR.sub(r"\\\g<0>", re.sub("[<>]", " ", value))
        return value

    whole = _PLACE.fullmatch(template)
    return value_of(whole) if whole else _PLACE.sub(lambda place: str(value_of(place)), template)


@dataclass(frozen=True, slots=True)
class Query:
    id: str  # its text, if the file gives no id
    text: str
    vector: Any = None  # a list or a NumPy array
    body: Json | None = None  # a search of its own, from `_rank_eval`


def read_queries(path: Path) -> tuple[list[Query], Judged]:
    """Returns a file's queries in order, and its judgments if it also holds those."""
    suffix = format_of(path)
    if suffix in WORKBOOKS:
        return _table(path)
    start = read_text(path, 4096).lstrip()
    if suffix == ".json" and start.startswith("{") and re.search(r'"(requests|templates|metric)"\s*:', start):
        return _rank_eval(path)
    if re.search(r"<top(ic)?[\s>]", start, re.IGNORECASE) and start.startswith("<"):
        return _distinct(path, _topics(path)), Judged()
    if suffix in (*JSON_FILES, ".csv") or _has_header(path):
        return _table(path)
    if is_qrels(path) and all(len(line.split()) in (0, 4) for line in start.splitlines()[:-1]):
        raise EsfusionError(f"{path} holds judgments but no query text. Give the queries, and this as --judgments")
    return _distinct(path, _lines(path)), Judged()


def _has_header(path: Path) -> bool:
    """Tells a table from a plain list, in which a query may happen to be the name of a column."""
    known = KnownNames(_COLUMNS)
    header = delimited_header(path, known)
    if header is None or any(_NUMBER.fullmatch(cell) for cell in header.cells):
        return False
    names = {known.find(cell) for cell in header.cells} - {None}
    with open_text(path) as file:
        top = [text.strip() for text in islice(file, header.line + 1)]
    above, below = top[: header.line - 1], top[header.line :]
    titles = [text for text in above if text and not text.startswith("#")]
    if header.filled == 1:
        # Further down, only the word "query" below a title and a gap is a header.
        under_title = len(titles) == 1 and not above[-1] and "query" in names
        return not names.isdisjoint(_TEXT) and (not titles or under_title)
    if header.separator == "\t":
        return len(names) > 1 or not names.isdisjoint(_TEXT)
    if titles and not any(header.separator in text for text in below):
        return False
    return len(names) > 1 or not names.isdisjoint(judgments.QUERY_TEXT)


def _distinct(path: Path, found: Iterator[tuple[int, Query]]) -> list[Query]:
    queries: dict[str, Query] = {}
    for line, query in found:
        if not query.text.strip():
            raise bad_line(path, line, "the query has no text")
        if queries.setdefault(query.id, query).text != query.text:
            raise bad_line(path, line, f"the id {query.id!r} already stands for {queries[query.id].text!r}")
    return list(queries.values())


def _lines(path: Path) -> Iterator[tuple[int, Query]]:
    """Reads a list without a header: a query on each line, or on each line an id, a tab and a query."""
    with open_text(path) as file:
        lines = [(line, text.strip()) for line, text in enumerate(file, start=1) if text.strip()]
    if not any("\t" in text for _, text in lines):
        body = lines[1:] if len(lines) > 2 else lines  # the first may be a header
        if len(body) > 1 and all(_NUMBER_COLUMN.search(text) for _, text in body):
            raise bad_line(path, body[0][0], f"each line seems to hold an id or a count too. {_ADD_HEADER}")
        return ((line, Query(tidy(text), tidy(text))) for line, text in lines)
    found = []
    for line, text in lines:
        if text.count("\t") != 1:
            raise bad_line(path, line, f"{_WITHOUT_HEADER}. {_ADD_HEADER}")
        # Quotes are part of a query, unless its id shows that every cell has them.
        cells = next(csv.reader([text], delimiter="\t")) if re.match(r'"[^\t]*"\t', text) else text.split("\t")
        found.append((line, Query(tidy(cells[0]), tidy(cells[-1]))))
    _refuse_other_tables(path, found)
    return iter(found)


def _refuse_other_tables(path: Path, found: list[tuple[int, Query]]) -> None:
    """Raises an error for two columns that are not ids and queries, or that have a header of unknown names."""
    numbers = [(line, query) for line, query in found if _NUMBER.fullmatch(query.text)]
    if 2 * len(numbers) >= len(found) and not all(_NUMBER.fullmatch(query.id) for _, query in numbers):
        line, query = numbers[0]
        raise bad_line(path, line, f"{_WITHOUT_HEADER}, but {query.text!r} seems to be a count. {_ADD_HEADER}")
    (line, first), *others = found
    if others and not re.search(r"\d", first.id) and all(re.search(r"\d", query.id) for _, query in others):
        raise bad_line(path, line, "this seems to be a header, but no column is named query or text. Rename one")


def _table(path: Path) -> tuple[list[Query], Judged]:
    first = next(read_rows(path, _COLUMNS), None)
    if first and column(first.values, judgments.DOCUMENT + judgments.GRADE):
        judged = read_judgments(path)
        if not judged.texts:
            raise EsfusionError(f"{path} holds judgments but no query text. Give the queries, and this as --judgments")
        return [Query(id_, text) for id_, text in judged.texts.items()], judged
    return _distinct(path, _rows(path)), Judged()


def _rows(path: Path) -> Iterator[tuple[int, Query]]:
    for line, values in read_rows(path, _COLUMNS):
        if not (text := column(values, _TEXT)):
            raise bad_line(path, line, f"no column is named query or text. The columns are: {', '.join(values)[:300]}")
        id_ = column(values, judgments.QUERY_ID + judgments.ANY_ID)
        if isinstance(values[text], dict | list):
            raise bad_line(path, line, f"{text!r} holds an object or a list, where the query's text belongs")
        words = tidy(values[text])
        try:
            vector = read_vector(values.get(column(values, VECTOR_NAMES) or ""))
            yield line, Query(read_id(id_, values[id_]) if id_ else words, words, vector)
        except ValueError as error:
            raise bad_line(path, line, str(error)) from error


def _topics(path: Path) -> Iterator[tuple[int, Query]]:
    """Reads TREC topics. Classic ones leave their tags open, so they are not XML."""
    text, line, seen = read_text(path), 1, 0
    for topic in re.finditer(r"(?is)<top(?:ic)?[\s>].*?(?=<top(?:ic)?[\s>]|\Z)", text):
        line, seen = line + text.count("\n", seen, topic.start()), topic.start()
        number = re.search(r"""(?i)(?:<num>\s*(?:Number:)?\s*|number=["'])([^\s<"']+)""", topic[0])
        title = re.search(r"(?i)<(?:title|query)>\s*(?:Topic:)?([^<]*)", topic[0])
        if not (number and title):
            raise bad_line(path, line, "a topic needs a <num> and a <title>")
        # Early topics are numbered 051, and their qrels 51.
        id_ = str(int(number[1])) if number[1].isdecimal() else number[1]
        yield line, Query(id_, tidy(html.unescape(title[1])))


def _rank_eval(path: Path) -> tuple[list[Query], Judged]:
    document, judged = read_json(path), Judged()
    queries: dict[str, Query] = {}
    place = "the file"
    try:
        templates = {each["id"]: each["template"] for each in document.get("templates", ())}
        for number, request in enumerate(document["requests"], start=1):
            place = f"request {number}"
            id_, params = str(request["id"]), request.get("params", {})
            body = request["request"] if "request" in request else _from(templates[request["template_id"]], params)
            text = next(_texts(body), None) or next((v for v in params.values() if isinstance(v, str)), None)
            hybrid = syntax_of(body, {}) is not None
            if not (text or hybrid):
                raise ValueError("it is not a hybrid search, and has no match query or parameter with the query's text")
            if id_ in queries:
                raise ValueError(f"the id {id_!r} is used twice")
            queries[id_] = Query(id_, text or id_, body=body or None)
            for rating in request["ratings"]:
                judged.add(id_, name_of(rating.get("_index"), read_id("_id", rating["_id"])), rating["rating"])
    except (KeyError, TypeError, AttributeError, ValueError, EsfusionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise EsfusionError(f"{path}: cannot read {place} as `_rank_eval`: {problem}") from error
    return list(queries.values()), judged


def _from(template: Json, params: Json) -> Any:
    source = template.get("source", template.get("inline"))
    if isinstance(source, str):
        with suppress(ValueError):
            source = loads(source.encode(errors="surrogatepass"))
    # A stored template, or one with Mustache's sections, leaves only its parameters to go by.
    return fill(source, params) if isinstance(source, dict) else {}


def _texts(value: Any) -> Iterator[str]:
    """Yields the text of each scoring full-text query in a body."""
    if isinstance(value, list):
        for inner in value:
            yield from _texts(inner)
    if not isinstance(value, dict):
        return
    for key, inner in value.items():
        if key in _TEXT_QUERIES and isinstance(inner, dict):
            spec = inner if "query" in inner else next(iter(inner.values()), None)
            yield tidy(spec["query"] if isinstance(spec, dict) else spec)
        elif key not in ("filter", "must_not", "post_filter"):
            yield from _texts(inner)
