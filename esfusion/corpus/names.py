"""Matches the column names in a file to those that a reader looks for."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from esfusion.corpus.files import bad_line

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
