"""Finds a table's header, which may have a title or notes above it."""

from collections.abc import Sequence
from typing import NamedTuple

from esfusion.corpus.names import KnownNames

HEADER_WITHIN = 50  # lines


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
