"""Reads the files that the page imports, with the readers of `compare`, and writes its workbook.

These functions run apart from the proxy, which is why they import what they need themselves.
"""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

from esfusion.errors import EsfusionError, needs_extra
from esfusion.proxy.playground.forms import MOST_JUDGMENTS, MOST_QUERIES, Judgment
from esfusion.wire import Json

_MOST_UNPACKED = 32 * 2**20


def read_upload(folder: Path, name: str, data: bytes) -> Json:
    """Returns the queries and the judgments in a file, which it saves in an empty folder."""
    from esfusion.relevance.inputs.judgments import index_and_id
    from esfusion.relevance.inputs.queries import read_queries

    # Only the kind of file is taken from the visitor's name for it.
    suffix = Path(name).suffix.lower()
    path = folder / f"upload{suffix if suffix[1:].isalnum() and len(suffix) < 10 else ''}"
    path.write_bytes(data)
    if suffix == ".gz" or _unpacked_size(path) > _MOST_UNPACKED:
        raise EsfusionError(f"{name} is compressed. Import it as plain text, such as CSV")
    try:
        queries, judged = read_queries(path)
    except EsfusionError as error:
        raise EsfusionError(str(error).replace(str(path), name)) from None
    judgments = []
    for query in queries:
        for document, grade in judged.grades.get(query.id, {}).items():
            index, id_ = index_and_id(document)
            judgments.append(Judgment(query.text, id_, grade, index, judged.models.get((query.id, document))))
    if not queries:
        raise EsfusionError(f"{name} holds no queries")
    if len(queries) > MOST_QUERIES or len(judgments) > MOST_JUDGMENTS:
        found = f"{len(queries):,} queries and {len(judgments):,} judgments"
        problem = f"{name} holds {found}, and the playground takes {MOST_QUERIES:,} and {MOST_JUDGMENTS:,}"
        raise EsfusionError(f"{problem}. Give it to esfusion compare, or import a part of it")
    return {"queries": [query.text for query in queries], "judgments": judgments}


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as workbook:
            return sum(part.file_size for part in workbook.infolist())
    except zipfile.BadZipFile:
        return 0


def workbook(judgments: Sequence[Judgment]) -> bytes:
    """Returns an .xlsx file. Its cells are marked as text, so =1+1 is no formula and 007 keeps its zeros."""
    with needs_extra("excel"):
        import openpyxl
        from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    sheet.append(
        [
            "query",
            "index",
            "doc_id",
            "rating",
            *["labelled_by_model"] * any(each.labelled_by_model for each in judgments),
        ]
    )
    for row, each in enumerate(judgments, start=2):
        texts = {1: each.query, 2: each.index, 3: each.doc_id, 5: each.labelled_by_model}
        for column, text in ((column, text) for column, text in texts.items() if text):
            if text != text.strip() or ILLEGAL_CHARACTERS_RE.search(text):
                raise EsfusionError(f"a workbook would not keep {text[:80]!r} as it is. Export JSON Lines instead")
            cell = sheet.cell(row, column, text)
            cell.data_type, cell.number_format = "s", "@"
        sheet.cell(row, 4, each.rating)
    for letter in "ABC":
        sheet.column_dimensions[letter].width = 36
    book.save(file := io.BytesIO())
    return file.getvalue()
