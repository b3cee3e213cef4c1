"""Finds a table's header, which may have a title or notes above it, by the column names that a reader looks for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from esfusion.corpus.files import bad_line

HEADER_WITHIN = 50  # lines
# The first character stays, so `_id` and `id` differ.
_JOINT = re.compile(r"(?<=.)[\s_-]")


class KnownNames:
    """Finds `doc_id` under `DOC_ID`, `Doc Id` and `doc-id` too."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = {name.lower(): name for name in names}
        self._joined = {_JOINT.sub("", key): name for key, name in reversed(self._exact.items())}

    def find(self, written: str) -> str | None:
        key = written.strip().lower()
        return self._exact.get(key) or self._joined.get(_JOINT.sub("", key))

    def count_in(self, cells: Iterable[str]) -> int:
        return len({self.find(cell) for cell in cells} - {None})

    def respell(self, path: Path, line: int, written: Iterable[str]) -> list[str]:
        """Returns the names with the known ones in their known spelling. Refuses a name that comes twice."""
        names = [self.find(name) or name for name in written]
        if len(set(names)) < len(names):
            [(twice, _)] = Counter(names).most_common(1)
            raise bad_line(path, line, f"two columns are named {twice!r}, ignoring letter case. Rename one")
        return names


class Row(NamedTuple):
    line: int
    cells: list[str]
    separator: str = ""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def width(self) -> int:
        """Counts the cells up to the last one that holds something."""
        return max((number for number, cell in enumerate(self.cells, start=1) if cell), default=0)


def find_header(top: Sequence[Row], known: KnownNames) -> Row | None:
    """Returns the first row that has a known name and only titles above it, or else the fullest row.

    How many names a row has decides nothing by itself, since data can say "title" and "body" too.
    """
    rows = [row for row in top if row.filled]
    header = None
    for place, row in enumerate(rows):
        names = known.count_in(row.cells)
        if not names:
            continue
        above = [each for each in rows[:place] if not each.cells[0].startswith("#")]
        set_apart = len(above) <= 1 or above[-1].line < row.line - 1
        if header is None:
            fuller = all(each.filled < row.filled for each in above)
            only_names = names == row.filled and (names > 1 or all(each.filled == 1 for each in above))
            if fuller or (set_apart and only_names):
                header = row
        elif set_apart and _is_title(header, row, known):
            header = row
    return header or max(rows, key=lambda row: row.filled, default=None)


def _is_title(first: Row, header: Row, known: KnownNames) -> bool:
    """Tells whether a row with a known name, such as "Summary", stands above a wider table."""
    if header.width <= first.width or known.count_in(header.cells) < known.count_in(first.cells):
        return False
    return first.width == 1 or header.separator == first.separator
