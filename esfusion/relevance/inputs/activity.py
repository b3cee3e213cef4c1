"""What users searched for and did, from any mix of experiment logs and UBI exports."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from esfusion.experiments.log import Click, Event, LogReader, Record
from esfusion.experiments.ubi import UbiEvent, attach
from esfusion.relevance.inputs.ubi import VALUE_FIELD, is_ubi, read_ubi


class Activity:
    """Streams the logs' records, and then the UBI events that have been attached, as often as it is iterated."""

    def __init__(self, paths: Sequence[Path], value_field: str = VALUE_FIELD) -> None:
        exports = [path for path in paths if is_ubi(path)]
        self.logs = LogReader(path for path in paths if path not in exports)
        self.ubi = read_ubi(exports, value_field)
        self._attached: list[Click | Event] = []

    def attach(self, events: Sequence[UbiEvent]) -> list[UbiEvent]:
        """Adds some UBI events to the searches that they followed, and returns those that followed none."""
        self._attached, strays = attach(events, self.logs) if events else ([], [])
        return strays

    def __iter__(self) -> Iterator[Record]:
        yield from self.logs
        yield from self._attached
