"""The items of a write request, and the lines of `_bulk`."""

from collections.abc import Iterator
from dataclasses import dataclass

from esfusion.request.body import parse_body
from esfusion.wire import Json

_KINDS = ("index", "create", "update", "delete")


@dataclass(frozen=True, slots=True)
class Item:
    """One write. A line that is no action makes an item without a kind, for which the cluster refuses the request."""

    kind: str | None
    metadata: Json
    action: bytes  # its line, as it came
    body: bytes = b""  # likewise

    @property
    def size(self) -> int:
        return len(self.action) + len(self.body)

    @property
    def id(self) -> str | None:
        given = self.metadata.get("_id")
        return None if given in (None, "") else str(given)


class BulkReader:
    """Turns the bytes of a bulk request into items, as they arrive. Together the items hold every byte."""

    def __init__(self) -> None:
        self._line = bytearray()  # that has not ended yet
        self._action: Item | None = None  # whose body is still to come
        self._blank = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self._line) + len(self._blank)

    def feed(self, data: bytes) -> Iterator[Item]:
        start = 0
        while end := data.find(b"\n", start) + 1:
            line, start = data[start:end], end
            if self._line:
                line, self._line = bytes(self._line + line), bytearray()
            if action := self._action:
                self._action = None
                yield Item(action.kind, action.metadata, action.action, line)
            elif line.isspace():
                self._blank += line
            else:
                item = _read_action(bytes(self._blank) + line)
                self._blank.clear()
                if item.kind in (None, "delete"):
                    yield item
                else:
                    self._action = item
        self._line += data[start:]

    def finish(self) -> Iterator[Item]:
        """Yields what is left of a body that did not end as it should."""
        rest = (self._action.action if self._action else b"") + self._blank + self._line
        if self._action or self._line:
            yield Item(None, {}, bytes(rest))


def _read_action(line: bytes) -> Item:
    try:
        ((kind, metadata),) = parse_body(line)[0].items()
    except (ValueError, AttributeError, RecursionError):
        return Item(None, {}, line)
    return Item(kind, metadata, line) if kind in _KINDS and isinstance(metadata, dict) else Item(None, {}, line)
