"""Reads a shard's documents in the order in which they were written, from any point on.

Each write has a sequence number in its shard, so the index is its own queue, and no cursor stays open in the cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from esfusion.errors import EsfusionError
from esfusion.responses import gap_in
from esfusion.vectors.layout import Layout, path_in
from esfusion.vectors.rewrite import Stored
from esfusion.wire import Json, Plan, Request, ask, dumps

Run = tuple[int, int]  # sequence numbers from the first to the last
_MOST_RUNS = 256  # a query takes only so many clauses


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


def with_numbers(runs: Sequence[Run], numbers: Sequence[int]) -> list[Run]:
    """Adds sequence numbers to runs of them. Of too many runs, the longest are kept."""
    joined: list[Run] = []
    for first, last in sorted([*runs, *((number, number) for number in numbers)]):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return sorted(joined, key=lambda run: run[0] - run[1])[:_MOST_RUNS]


@dataclass(frozen=True)
class Stretch:
    """The documents of a shard whose last write came after one sequence number, and no later than another."""

    layout: Layout
    shard: int
    after: int
    until: int
    skipped: Sequence[Run] = ()  # esfusion's own writes
    filters: Sequence[Json] = ()

    def count(self) -> Plan[int]:
        response = yield from self._search({"size": 0, "track_total_hits": True})
        return int(response["hits"]["total"]["value"])

    def first(self, size: int) -> Plan[list[Stored]]:
        body = {"size": size, "sort": ["_seq_no"], "track_total_hits": False, "version": True}
        body |= {"seq_no_primary_term": True, "_source": self.layout.whole_source}
        return [Stored.of(hit) for hit in (yield from self._search(body))["hits"]["hits"]]

    def _search(self, body: Json) -> Plan[Json]:
        within = {"range": {"_seq_no": {"gt": self.after, "lte": self.until}}}
        own = [{"range": {"_seq_no": {"gte": first, "lte": last}}} for first, last in self.skipped]
        query = {"bool": {"filter": [within, *self.filters], "must_not": own}}
        params = {"preference": f"_shards:{self.shard}", "request_cache": "false"}
        if self.layout.engine.has_search_pipelines:  # the index's default one could change what a hit shows
            params["search_pipeline"] = "_none"
        request = Request(
            "POST", path_in(self.layout.index, "_search"), params, dumps(body | {"query": query}), "exact"
        )
        response: Json = (yield from ask(request)).body
        if gap := gap_in(response, self.layout.index):
            raise EsfusionError(gap, status=503)
        return response
