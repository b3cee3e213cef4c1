"""Recognizes the write requests that a rule's `embed_writes` concerns, and puts their answers together."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from esfusion.responses import members
from esfusion.routing.filter_path import filtered
from esfusion.routing.fuser import Fuser
from esfusion.vectors.bulk import BulkReader, Item
from esfusion.vectors.writes import Writes
from esfusion.wire import Json, Plan, Reply, Request, dumps, loads

# A bulk request goes to the cluster in parts, since vectors can make it many times as large.
PART_BYTES = 4 * 2**20
_BATCH_ITEMS = 1000
_SENT_BYTES = 8 * 2**20  # with their vectors. The smallest hosted clusters take 10 MiB
_TIMES = {"took", "ingest_took"}
_WRITE = re.compile(
    r"/?(?:(?P<default>[^/_][^/]*)/)?_bulk/?"
    r"|/?(?P<index>[^/_][^/]*)/(?:_doc/?|_(?P<kind>doc|create|update)/(?P<id>[^/]+)/?)"
)
_ABOUT_THE_RESPONSE = ("filter_path", "format", "pretty")


@dataclass
class WriteCall:
    """A write request. One of a bulk's parts after another goes to `send_part`, and then `pieces` has the answer."""

    method: str
    path: str
    writes: Writes
    single: Item | None  # without its body, unless this is a bulk
    refusal: Reply | None = None  # of the first part, which is then the answer to the whole request
    _failure: Reply | None = None  # of a later part
    _totals: Json = field(default_factory=lambda: {"took": 0, "errors": False})
    _items: list[bytes] = field(default_factory=list)  # compressed, so that millions fit in memory
    _has_begun: bool = False

    def plan(self, body: bytes) -> Plan[Reply] | None:
        """Returns the plan for a body that is at hand, or None if it goes to the cluster as it is."""
        if self.single:
            return self._plan_single(replace(self.single, body=body))
        reader = BulkReader()
        items = [*reader.feed(body), *reader.finish()]
        is_ours = all(item.kind for item in items) and any(map(self.writes.concerns, items))
        return self._plan_bulk(items) if is_ours else None

    def _plan_single(self, item: Item) -> Plan[Reply]:
        replies = []

        def send(items: Sequence[Item]) -> Plan[tuple[Reply, list[Json]]]:
            (reply,) = yield [Request(self.method, self.path, self.params, items[0].body)]
            replies.append(reply)
            return reply, [dict(reply.body) if reply.ok else {"status": reply.status, "error": reply.cause}]

        reply, outcomes = yield from self.writes.write([item], send)
        if not (outcomes and replies[-1].ok):
            return replies[-1] if replies else reply
        return replace(replies[-1], body=self._filtered(outcomes[0]))

    def _plan_bulk(self, items: list[Item]) -> Plan[Reply]:
        yield from self.send_part(items)
        return self.refusal or Reply(200, loads(b"".join(self.pieces())))

    @property
    def params(self) -> dict[str, str]:
        """The parameters for the cluster, which must answer in full."""
        return {key: value for key, value in self.writes.params.items() if key not in _ABOUT_THE_RESPONSE}

    def _filtered(self, response: Json) -> Json:
        wanted = self.writes.params.get("filter_path")
        return filtered(response, wanted) if wanted else response

    def send_part(self, items: Sequence[Item]) -> Plan[None]:
        """Writes the next items of a bulk. After the cluster has refused some, the rest fail too, to keep the order."""
        for batch in _batches(items):
            if self._failure:
                reply = self._failure
            else:
                reply, _ = yield from self.writes.write(batch, self._send_bulk)
            if reply.ok:
                self.add(reply.body)
            elif self._has_begun:
                self._failure = reply
                self.add({"items": [self._failed(item, reply) for item in batch if item.kind]})
            else:
                self.refusal = reply
                return

    def _send_bulk(self, items: Sequence[Item]) -> Plan[tuple[Reply, list[Json]]]:
        """Sends items, in several requests if their vectors have made them large."""
        response: Json = {"items": []}
        for batch in _batches(items, _SENT_BYTES):
            reply = self._failure
            if not reply:
                body = b"".join(line for item in batch for line in (item.action, item.body))
                (reply,) = yield [Request(self.method, self.path, self.params, body)]
            is_one_too_large = reply.status == 413 and len(batch) == 1  # it may fit without its vectors
            if reply.ok:
                response |= {key: response.get(key, 0) + reply.body[key] for key in reply.body.keys() & _TIMES}
                response["items"] += reply.body["items"]
            elif response["items"] or is_one_too_large:
                self._failure = self._failure if is_one_too_large else reply
                response["items"] += [self._failed(item, reply) for item in batch]
            else:
                return reply, []
        return Reply(200, response), [outcome for item in response["items"] for outcome in item.values()]

    def _failed(self, item: Item, reply: Reply) -> Json:
        index = item.metadata.get("_index", self.writes.index)
        return {str(item.kind): {"_index": index, "_id": item.id, "status": reply.status, "error": reply.cause}}

    def add(self, response: Json) -> None:
        """Adds the cluster's response to one part."""
        items = response["items"]
        has_errors = any("error" in outcome for item in items for outcome in item.values())
        self._add(response | {"errors": has_errors}, dumps(self._filtered({"items": items}).get("items", [])))

    def add_as_asked(self, response: bytes) -> None:
        """Adds the response to a part that was sent with the caller's own parameters. It may be very large."""
        parts = members(response)
        items = bytes(parts.pop("items", b"[]"))
        self._add({key: loads(value) for key, value in parts.items()}, items)

    def _add(self, totals: Json, items: bytes) -> None:
        self._has_begun = True
        self._totals["errors"] |= totals.get("errors", False)
        for key in totals.keys() & _TIMES:
            self._totals[key] = self._totals.get(key, 0) + totals[key]
        if inner := items[1:-1].strip():
            self._items.append(zlib.compress(inner, 1))

    def pieces(self) -> Iterator[bytes]:
        """Yields the response to the whole bulk, as JSON."""
        totals = dumps(self._filtered(self._totals))
        if not self._items:
            yield totals
            return
        yield totals[:-1] + (b'"items":[' if totals == b"{}" else b',"items":[')
        for place, part in enumerate(self._items):
            yield (b"," if place else b"") + zlib.decompress(part)
        yield b"]}"


def _batches(items: Sequence[Item], most_bytes: int = PART_BYTES) -> Iterator[Sequence[Item]]:
    """Splits items into requests. Those with a malformed line stay together, for the cluster to refuse."""
    start = size = 0
    for place, item in enumerate(items if all(item.kind for item in items) else ()):
        if place > start and (place - start == _BATCH_ITEMS or size + item.size > most_bytes):
            yield items[start:place]
            start, size = place, 0
        size += item.size
    if items:
        yield items[start:]


def write_call(
    fuser: Fuser, method: str, path: str, params: Mapping[str, str], headers: Mapping[str, str]
) -> WriteCall | None:
    """Returns the call if this may be a write that gets vectors. Header names are in lower case."""
    found = _WRITE.fullmatch(path) if method in ("POST", "PUT") and fuser.embeds_writes else None
    if not found or "json" not in headers.get("content-type", "json"):
        return None
    filtered({}, params.get("filter_path", ""))  # it raises now, and not once the documents are written
    writes = Writes(fuser.config, fuser.memory, headers, unquote(found["index"] or found["default"] or ""), params)
    if not found["index"]:
        return WriteCall(method, path, writes, None)
    kind = found["kind"] if found["kind"] in ("create", "update") else "index"
    item = Item(kind, {"_id": unquote(found["id"] or "")}, b"")
    return WriteCall(method, path, writes, item) if writes.concerns(item) else None
