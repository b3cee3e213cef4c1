"""Queries from a table, TREC topics, a plain list or a `_rank_eval` request."""

import csv
import html
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from esfusion.corpus.documents import VECTOR_NAMES, read_id, read_vector
from esfusion.corpus.records import JSON_LINES, bad_line, format_of, open_text, read_records
from esfusion.errors import EsfusionError
from esfusion.relevance import judgments
from esfusion.relevance.judgments import Judged, Judgments, column, is_qrels, read_judgments, tidy
from esfusion.relevance.template import fill, read_json
from esfusion.syntax import syntax_of
from esfusion.wire import Json

_TEXT = (*judgments.QUERY_TEXT, "text", "title")
_COLUMNS = (*judgments.COLUMNS, *_TEXT, *VECTOR_NAMES)
_TEXT_QUERIES = ("match", "match_phrase", "multi_match", "combined_fields", "query_string", "simple_query_string")


@dataclass(frozen=True, slots=True)
class Query:
    id: str  # its text, if the file gives no id
    text: str
    vector: Any = None  # a list or a NumPy array
    body: Json | None = None  # a hybrid search of its own, from `_rank_eval`


def read_queries(path: Path) -> tuple[list[Query], Judgments]:
    """A file's queries in order, and its judgments if it also holds those."""
    with open_text(path) as file:
        start = file.read(4096).lstrip()
    suffix, first = format_of(path), start.partition("\n")[0]
    cells = {cell.strip(' "').lower() for cell in re.split("[\t,;|]", first)}
    if suffix == ".json" and re.search(r'"(requests|templates|metric)"\s*:', start):
        return _rank_eval(path)
    if re.search(r"<top(ic)?[\s>]", start, re.IGNORECASE) and start.startswith("<"):
        return _distinct(path, _topics(path)), {}
    if suffix in (*JSON_LINES, ".csv") or cells <= set(_COLUMNS) or len(cells & set(_COLUMNS)) > 1:
        return _table(path)
    if is_qrels(path) and all(len(line.split()) in (0, 4) for line in start.splitlines()[:-1]):
        raise EsfusionError(f"{path} holds judgments but no query text. Give the queries, and this as --judgments")
    if suffix in (".tsv", ".tab") and first.strip().count("\t") != 1:
        return _table(path)
    return _distinct(path, _lines(path, with_ids="\t" in first.strip())), {}


def _distinct(path: Path, found: Iterator[tuple[int, Query]]) -> list[Query]:
    queries: dict[str, Query] = {}
    for line, query in found:
        if not query.text.strip():
            raise bad_line(path, line, "the query has no text")
        if queries.setdefault(query.id, query).text != query.text:
            raise bad_line(path, line, f"the id {query.id!r} already stands for {queries[query.id].text!r}")
    return list(queries.values())


def _lines(path: Path, with_ids: bool) -> Iterator[tuple[int, Query]]:
    with open_text(path) as file:
        for line, written in enumerate(file, start=1):
            if text := written.strip():
                if with_ids and text.count("\t") != 1:
                    raise bad_line(path, line, "without a header, each line must be an id, one tab and a query")
                # Quotes are part of a query, unless its id shows that every cell has them.
                cells = next(csv.reader([text], delimiter="\t")) if with_ids and text[0] == '"' else text.split("\t")
                id_, text = (tidy(cells[0]), tidy(cells[-1])) if with_ids else (tidy(text), tidy(text))
                yield line, Query(id_, text)


def _table(path: Path) -> tuple[list[Query], Judgments]:
    first = next(read_records(path, _COLUMNS), None)
    if first and column(first.values, judgments.DOCUMENT + judgments.GRADE):
        judged = read_judgments(path)
        if not judged.texts:
            raise EsfusionError(f"{path} holds judgments but no query text. Give the queries, and this as --judgments")
        return [Query(id_, text) for id_, text in judged.texts.items()], judged.grades
    return _distinct(path, _rows(path)), {}


def _rows(path: Path) -> Iterator[tuple[int, Query]]:
    for line, values in read_records(path, _COLUMNS):
        if not (text := column(values, _TEXT)):
            raise bad_line(path, line, f"no column is named query or text. The columns are: {', '.join(values)[:300]}")
        id_ = column(values, judgments.QUERY_ID + judgments.ANY_ID)
        words = tidy(values[text])
        try:
            vector = read_vector(values.get(column(values, VECTOR_NAMES) or ""))
            yield line, Query(read_id(id_, values[id_]) if id_ else words, words, vector)
        except ValueError as error:
            raise bad_line(path, line, str(error)) from error


def _topics(path: Path) -> Iterator[tuple[int, Query]]:
    """Classic topics leave their tags open, so they are not XML."""
    with open_text(path) as file:
        text = file.read()
    line, seen = 1, 0
    for topic in re.finditer(r"(?is)<top(?:ic)?[\s>].*?(?=<top(?:ic)?[\s>]|\Z)", text):
        line, seen = line + text.count("\n", seen, topic.start()), topic.start()
        number = re.search(r"""(?i)(?:<num>\s*(?:Number:)?\s*|number=["'])([^\s<"']+)""", topic[0])
        title = re.search(r"(?i)<(?:title|query)>\s*(?:Topic:)?([^<]*)", topic[0])
        if not (number and title):
            raise bad_line(path, line, "a topic needs a <num> and a <title>")
        # Early topics are numbered 051, and their qrels 51.
        id_ = str(int(number[1])) if number[1].isdecimal() else number[1]
        yield line, Query(id_, tidy(html.unescape(title[1])))


def _rank_eval(path: Path) -> tuple[list[Query], Judgments]:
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
            queries[id_] = Query(id_, text or id_, body=body if hybrid else None)
            for rating in request["ratings"]:
                judged.add(id_, read_id("_id", rating["_id"]), rating["rating"])
    except (KeyError, TypeError, AttributeError, ValueError, EsfusionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise EsfusionError(f"{path}: cannot read {place} as `_rank_eval`: {problem}") from error
    return list(queries.values()), judged.grades


def _from(template: Json, params: Json) -> Any:
    source = template.get("source", template.get("inline"))
    if isinstance(source, str):
        with suppress(ValueError):
            source = json.loads(source)
    # A stored template, or one with Mustache's sections, leaves only its parameters to go by.
    return fill(source, params) if isinstance(source, dict) else {}


def _texts(value: Any) -> Iterator[str]:
    """The text of each scoring full-text query in a body."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        if key in _TEXT_QUERIES and isinstance(inner, dict):
            spec = inner if "query" in inner else next(iter(inner.values()))
            yield str(spec["query"] if isinstance(spec, dict) else spec)
        elif key not in ("filter", "must_not", "post_filter"):
            yield from _texts(inner)
