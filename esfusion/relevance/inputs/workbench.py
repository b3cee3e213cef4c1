"""Reads the judgment lists and query sets of OpenSearch's Search Relevance Workbench, as the rows of a table."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from esfusion.corpus.files import format_of, open_text
from esfusion.corpus.records import JSON_FILES, Record, read_records
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.template import read_json


def read_rows(path: Path, known: Collection[str]) -> Iterator[Record]:
    """Yields the records of any table. Workbench's file is the body that imports it, or the response that shows it."""
    if format_of(path) in JSON_FILES:
        with open_text(path) as file:
            if re.search(r'"(judgmentRatings|querySetQueries)"\s*:', file.read(2**16)):
                return _rows(path)
    return read_records(path, known)


def _rows(path: Path) -> Iterator[Record]:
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
