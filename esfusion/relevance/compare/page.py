"""A comparison as one HTML file that needs nothing else."""

import base64
import gzip
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, TextIO

from esfusion.errors import EsfusionError
from esfusion.relevance.compare.comparison import Comparison, Result
from esfusion.relevance.compare.runs import scratch_in

BLOCK = 100  # queries whose hits are packed together. The browser unpacks only the block that it shows
SNIPPET = 160  # characters


class HtmlReport:
    """Takes each result as it comes, and then the comparison."""

    def __init__(self, path: Path, blocks: TextIO, arms: Sequence[str], cutoff: int) -> None:
        self._path, self._blocks, self._arms, self._cutoff = path, blocks, arms, cutoff
        self._rows: list[Any] = []
        self._texts: dict[str, str] = {}
        self._details: list[Any] = []

    def add(self, result: Result) -> None:
        self._rows.append([result.query.id, result.query.text, [round(result.values[name], 5) for name in self._arms]])
        lists = []
        for answer in (result.answers[name] for name in self._arms):
            top = answer.hits[: self._cutoff]
            self._texts |= {hit.id: hit.text[:SNIPPET] for hit in top}
            lists.append(
                answer.error or [[hit.id, float(f"{hit.score:.4g}"), result.grades.get(hit.id)] for hit in top]
            )
        self._details.append(lists)
        if len(self._details) == BLOCK:
            self._pack()

    def _pack(self) -> None:
        block = json.dumps({"texts": list(self._texts.items()), "lists": self._details}, separators=(",", ":"))
        packed = base64.b64encode(gzip.compress(block.encode(), 6)).decode()
        self._blocks.write(f'<script type="text/plain" class="block">{packed}</script>\n')
        self._texts, self._details = {}, []

    def finish(self, comparison: Comparison) -> None:
        self._pack()
        data = comparison.as_json() | {"arms": self._arms, "rows": self._rows, "block": BLOCK}
        folder = files("esfusion.relevance.compare")
        head, tail = (folder / "page.html").read_text("utf-8").split("<!-- data -->")
        whole = Path(self._blocks.name).with_name("page")
        with whole.open("w", encoding="utf-8") as file:
            # Without a "<", no text can end the element.
            escaped = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
            file.write(f'{head}<script type="application/json" id="data">{escaped}</script>\n')
            self._blocks.seek(0)
            shutil.copyfileobj(self._blocks, file)
            file.write(f"<script>\n{(folder / 'page.js').read_text('utf-8')}</script>{tail}")
        whole.replace(self._path)


@contextmanager
def open_page(path: Path, arms: Sequence[str], cutoff: int) -> Iterator[HtmlReport]:
    if path.is_dir():
        raise EsfusionError(f"{path} is a folder. Name the report's file, such as {path / 'report.html'}")
    with scratch_in(path.parent) as scratch, (scratch / "blocks").open("w+", encoding="ascii") as blocks:
        yield HtmlReport(path, blocks, arms, cutoff)
