"""Runs each leg on each shard by itself, which is how OpenSearch's `hybrid` query takes its candidates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from esfusion.engines.mappings import index_names, indices_in_pit
from esfusion.engines.memory import LONG, Fact
from esfusion.engines.quirks import REFUSES_PREFERENCE
from esfusion.engines.restrictions import any_leg_allows
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.opensearch import Candidate, Pools
from esfusion.search.legs import Retrieval, give_up, read_hits, working
from esfusion.search.session import SHARDS, Run, Search, Stale
from esfusion.syntax.url import flag
from esfusion.wire import Json, Plan, Reply

_NOTHING = {"size": 0, "query": {"match_none": {}}, "track_total_hits": False}
_MOST_SHARDS = 1024  # of one index
_UNCACHED = {"request_cache": "false"}


@dataclass(frozen=True, slots=True)
class _Shard:
    number: int
    index: str | None = None  # if several indices have a shard of this number


_WHOLE = _Shard(-1)  # the target has one shard, so it need not be named
_LAYOUT = Fact[list[_Shard]]("shards", LONG, is_hint=True)


def retrieve_by_shard(run: Run, legs: Sequence[Retrieval]) -> Plan[Pools]:
    """Fills in each leg's hits, and returns them by shard."""
    layout = [_WHOLE] if run.one_shard else (yield from _layout(run))
    whole, remembered = layout == [_WHOLE], run.cluster.facts.get(_LAYOUT) is layout
    if not whole and run.params.get("search_type", "").startswith("dfs"):
        raise EsfusionError("[search_type=dfs_query_then_fetch] is not supported in a hybrid query on several shards")
    searches = [_search(run, leg.body, shard, len(layout)) for shard in layout for leg in legs]
    # A remembered layout is checked on the same trip.
    replies = yield from run.send([*searches, *[Search(_NOTHING, _UNCACHED)] * remembered], apart=run.profile.degrade)
    if remembered:
        expected = _total(run, replies.pop())
        reached = [
            reply.body["_shards"]["total"] if reply.ok else 1
            for shard, reply in zip(layout, replies[:: len(legs)], strict=True)
            if _is_wanted(run, shard)
        ]
        if sum(reached) != expected or max(reached, default=0) > 1:
            run.cluster.facts.forget(_LAYOUT)
            raise Stale
    by_shard = [replies[start : start + len(legs)] for start in range(0, len(replies), len(legs))]
    by_leg = list(zip(legs, zip(*by_shard, strict=True), strict=True))
    failed = [(leg, max(row, key=lambda reply: reply.status)) for leg, row in by_leg if _all_failed(row)]
    run.report.legs = [leg.report(row, _all_failed(row)) for leg, row in by_leg]
    give_up(run, failed, len(legs))
    run.allowed = any_leg_allows([each.restrictions for each in working(run, legs)])

    pools = []
    for shard, row in zip(layout, by_shard, strict=True):
        live = [(leg, reply) for leg, reply in zip(legs, row, strict=True) if leg.name not in run.failed_legs]
        # In the engine the legs are one query, so a shard that fails one has failed all.
        broken = [_failed(run, shard, leg, reply) for leg, reply in live]
        found = {} if any(broken) else {leg: _candidates(run, leg, reply, whole) for leg, reply in live}
        pools.append([found.get(leg, []) for leg in legs])
    return pools


def _failed(run: Run, shard: _Shard, leg: Retrieval, reply: Reply) -> bool:
    """Whether this shard failed this leg. A failure is put on record."""
    if reply.ok:
        failures = run.accept(reply, leg.name)["_shards"].get("failures", [])
        return any(failure.get("index") == shard.index for failure in failures)
    if not flag(run.params.get("allow_partial_search_results", True), "allow_partial_search_results"):
        give_up(run, [(leg, reply)], 1)
    failure = {"shard": shard.number, "index": shard.index, "reason": reply.cause}
    run.shards_failed(1, [failure], leg.name)
    return True


def _all_failed(replies: Sequence[Reply]) -> bool:
    """Whether a leg failed on every shard that it reached."""
    return any(not reply.ok for reply in replies) and not any(
        reply.ok and reply.body["_shards"]["total"] for reply in replies
    )


def _candidates(run: Run, leg: Retrieval, reply: Reply, whole: bool) -> list[Candidate]:
    response = reply.body
    if whole:
        run.saw_shards(response["_shards"]["total"])
        if response["_shards"]["total"] > 1 and not run.careful:
            raise Stale
    # To the engine, a score of 0 is no match. A rescored leg cannot be sorted, so it has no Lucene numbers.
    hits = {key: hit for key, hit in read_hits(run, response).items() if hit["_score"]}
    leg.hits |= hits
    return [Candidate(key, float(hit["_score"]), hit.get("sort", [0])[-1]) for key, hit in hits.items()]


def _search(run: Run, body: Json, shard: _Shard, shards: int) -> Search:
    if shard is _WHOLE:
        return Search(body)
    if "pit" in body:
        return Search(body | {"slice": {"id": shard.number, "max": shards}})
    if shard.index:
        body = body | {"query": {"bool": {"must": body["query"], "filter": {"term": {"_index": shard.index}}}}}
    # Only the named kinds of preference can follow a list of shards.
    copies = re.sub(r"^_shards:[^|]*\|?", "", run.params.get("preference", ""))
    preference = f"_shards:{shard.number}" + (f"|{copies}" if copies.startswith("_") else "")
    return Search(body if _is_wanted(run, shard) else body | _NOTHING, {"preference": preference})


def _is_wanted(run: Run, shard: _Shard) -> bool:
    listed = re.match(r"_shards:([^|]*)", run.params.get("preference", ""))
    return not listed or str(shard.number) in listed[1].split(",")


def _layout(run: Run) -> Plan[list[_Shard]]:
    """The target's shards in the engine's order: by number, then by index. Searching is the only right needed."""
    cluster = run.cluster
    pit = run.inherit("pit")
    known: list[_Shard] | None = None if pit or run.careful else cluster.facts.get(_LAYOUT)
    if known:
        return known
    unrouted = {"routing": None, "preference": None} | _UNCACHED
    (reply,) = yield from run.send([Search(_NOTHING | pit, unrouted)])
    total = _total(run, reply)
    if not pit and "routing" not in run.params:
        cluster.facts.put(SHARDS, total, run.is_routed)
    if total <= 1:
        return [_WHOLE]
    if pit:
        if not cluster.engine.is_opensearch or len((yield from indices_in_pit(pit["pit"]))) > 1:
            raise Unsupported("pit", "compat can address the shards of a point in time only on one OpenSearch index")
        return [_Shard(number) for number in range(total)]
    if cluster.facts.get(REFUSES_PREFERENCE):
        raise Unsupported("hybrid", "compat must address each shard by `preference`, which this cluster refuses")
    # An alias can be routed to some shards only, so their numbers need not start at 0.
    numbers: dict[int, int] = {}
    while sum(numbers.values()) < total and len(numbers) < _MOST_SHARDS:
        more = range(len(numbers), len(numbers) + max(total, len(numbers)))
        probes = yield from run.send([Search(_NOTHING, unrouted | {"preference": f"_shards:{n}"}) for n in more])
        numbers |= {n: _total(run, reply) for n, reply in zip(more, probes, strict=True)}
    if max(numbers.values()) == 1:
        layout = [_Shard(number) for number, count in numbers.items() if count]
        cluster.facts.put(_LAYOUT, layout)
        return layout
    # Which indices an alias or pattern stands for can change unnoticed, so this is never remembered.
    indices = yield from index_names(cluster.target, run.search.params)
    return [_Shard(number, index) for number, count in numbers.items() if count for index in indices]


def _total(run: Run, reply: Reply) -> int:
    return int((reply.body if reply.ok else run.accept(reply))["_shards"]["total"])
