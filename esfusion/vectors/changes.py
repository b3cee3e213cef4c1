"""Reads a shard's documents in the order in which they were written, from any point on.

Each write has a sequence number in its shard, so the index is its own queue, and no cursor stays open in the cluster.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from esfusion.errors import EsfusionError
from esfusion.vectors.layout import Layout, path_in, read_documents
from esfusion.wire import Json, Plan, Refused, Request, ask


class Shard(NamedTuple):
    index_name: str
    uuid: str
    number: int


class Head(NamedTuple):
    """How far a shard's writes have come."""

    settled: int  # every copy has all writes up to here. Later ones can become visible out of order
    last: int


def heads(name: str) -> Plan[dict[Shard, Head]]:
    """Returns the head of each shard of the open indices behind a name, but for those that have no primary."""
    wanted = "indices.*.uuid,indices.*.shards.*.seq_no,indices.*.shards.*.routing.primary"
    params = {"level": "shards", "filter_path": wanted}
    reply = yield from ask(Request("GET", path_in(name, "_stats/docs"), params), 404)
    found: dict[Shard, Head] = {}
    for index, stats in reply.body.get("indices", {}).items() if reply.ok else ():
        for number, copies in stats.get("shards", {}).items():
            primary = next((each.get("seq_no") for each in copies if each["routing"]["primary"]), None)
            if primary:
                head = Head(primary["global_checkpoint"], primary["max_seq_no"])
                found[Shard(index, stats["uuid"], int(number))] = head
    return found


def refresh(index: str) -> Plan[None]:
    reply = yield from ask(Request("POST", path_in(index, "_refresh")))
    if reply.body["_shards"]["failed"]:
        raise EsfusionError(f"some shards of {index} could not be refreshed", status=503)


@dataclass(frozen=True)
class Stretch:
    """The documents of a shard whose last write came after one sequence number, and no later than another."""

    layout: Layout
    shard: int
    after: int
    until: int

    def count(self) -> Plan[int]:
        return int((yield from self._search({"size": 0, "track_total_hits": True}))["total"]["value"])

    def first(self, size: int) -> Plan[list[Json]]:
        """Returns up to so many documents. One that the cluster cannot read has a `_problem` in place of its source."""
        body = {"size": size, "sort": ["_seq_no"], "track_total_hits": False, "_source": False}
        whole = body | {"_source": self.layout.source_filter()}
        with suppress(Refused, EsfusionError):
            return list((yield from self._search(whole))["hits"])
        hits = (yield from self._search(body))["hits"]  # which fails too, unless a document is to blame
        for hit in hits:
            alone = replace(self, after=hit["sort"][0] - 1, until=hit["sort"][0])
            try:
                hit |= next(iter((yield from alone._search(whole))["hits"]), {})
            except (Refused, EsfusionError):
                yield from alone._search(body)
                hit["_problem"] = "the cluster cannot read its `_source`"
        return list(hits)

    def _search(self, body: Json) -> Plan[Json]:
        engine, within = self.layout.engine, {"range": {"_seq_no": {"gt": self.after, "lte": self.until}}}
        preference = "|".join(filter(None, [f"_shards:{self.shard}", engine.primary_preference]))
        body = body | {"query": {"bool": {"filter": [within, *self.layout.filters]}}}
        return read_documents(engine, self.layout.index, body, preference=preference)
