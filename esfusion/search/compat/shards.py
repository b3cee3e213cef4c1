"""Runs each leg on each shard by itself, which is how OpenSearch's `hybrid` query takes its candidates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from esfusion.engines.documents import DocKey, any_leg_allows
from esfusion.engines.identify import REFUSES_PREFERENCE
from esfusion.engines.mappings import index_names, indices_in_pit
from esfusion.engines.memory import LONG, Fact
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.opensearch import Candidate, Pools
from esfusion.request.queries import flag
from esfusion.search.legs import Candidates, LegResult, LegSpec, fail_legs, leg_report, run_legs
from esfusion.search.session import Session, Stale, SubSearch, as_search_error, scored_hits
from esfusion.wire import Json, Plan, Refused, Reply

_NOTHING = {"size": 0, "query": {"match_none": {}}, "track_total_hits": False}
_MOST_SHARDS = 1024  # of one index
_AFTER_EVERY_DOCUMENT = 2**31 - 1
_UNCACHED = {"request_cache": "false"}


@dataclass(frozen=True, slots=True)
class _Shard:
    number: int
    index: str | None = None  # if several indices have a shard of this number


_WHOLE = _Shard(-1)  # the target has one shard, so it need not be named
_LAYOUT = Fact[list[_Shard]]("shards", LONG, is_hint=True)


def retrieve_by_shard(session: Session, specs: Sequence[LegSpec]) -> Plan[tuple[Candidates, Pools]]:
    """Runs the legs, and returns their hits both by leg and by shard."""
    if any(spec.nearest for spec in specs):  # a vector index knows no shards, so all are taken as one
        candidates = yield from run_legs(session, specs, session.attempt.naming)
        matches = [{key: hit for key, hit in leg.hits.items() if hit["_score"]} for leg in candidates.legs]
        return candidates, [list(map(_as_pool, matches))]
    layout, by_shard = yield from _search_shards(session, specs)
    by_leg = dict(zip(specs, zip(*by_shard, strict=True), strict=True))
    failures = [(spec, max(row, key=lambda reply: reply.status)) for spec, row in by_leg.items() if _has_failed(row)]
    failed = {spec for spec, _ in failures}

    hits: dict[LegSpec, dict[DocKey, Json]] = {spec: {} for spec in specs}
    session.report.legs = [leg_report(spec, by_leg[spec], hits[spec].keys(), spec in failed) for spec in specs]
    fail_legs(session, failures, len(specs))
    pools = []
    for shard, row in zip(layout, by_shard, strict=True):
        working = {spec: reply for spec, reply in zip(specs, row, strict=True) if spec not in failed}
        found = _hits_on(session, shard, working)
        for spec, on_shard in found.items():
            hits[spec].update(on_shard)
        pools.append([_as_pool(found.get(spec, {})) for spec in specs])
    legs = [LegResult(spec, hits[spec], failed=spec in failed) for spec in specs]
    allowed = any_leg_allows([spec.restrictions for spec in specs if spec not in failed])
    return Candidates(session.attempt.naming, legs, allowed), pools


def _has_failed(replies: Sequence[Reply]) -> bool:
    """Tells whether a leg failed on every shard that its searches reached."""
    has_answered = any(reply.ok and reply.body["_shards"]["total"] for reply in replies)
    return not has_answered and not all(reply.ok for reply in replies)


def _search_shards(session: Session, specs: Sequence[LegSpec]) -> Plan[tuple[list[_Shard], list[list[Reply]]]]:
    """Returns the target's shards, and for each of them a reply for each leg."""
    job, attempt = session.job, session.attempt
    remembered = None if attempt.one_shard or attempt.is_last or job.view.pit else session.facts.get(_LAYOUT)
    layout = [_WHOLE] if attempt.one_shard else remembered or (yield from _look_up_layout(session))
    if layout != [_WHOLE] and job.search.params.get("search_type", "").startswith("dfs"):
        raise EsfusionError("[search_type=dfs_query_then_fetch] is not supported in a hybrid query on several shards")

    after = job.view.search_after  # the legs also sort by `_doc`
    cursor = {} if after is None else {"search_after": [*after, _AFTER_EVERY_DOCUMENT]}
    of_legs = [search for spec in specs for search in spec.searches(job, attempt.naming)]
    whole = [search._replace(body=search.body | cursor) for search in of_legs]
    searches = [_on_shard(session, search, shard, len(layout)) for shard in layout for search in whole]
    if remembered:  # it is checked on the same trip
        searches.append(SubSearch(_NOTHING, _UNCACHED))
    replies = yield from session.send(searches, fail_apart=session.health.may_degrade)
    by_shard = [replies[place * len(specs) : (place + 1) * len(specs)] for place in range(len(layout))]
    if remembered:
        firsts = [row[0] for shard, row in zip(layout, by_shard, strict=True) if _is_wanted(session, shard)]
        reached = [reply.body["_shards"]["total"] if reply.ok else 1 for reply in firsts]
        if sum(reached) != _count_shards(session, replies[-1]) or max(reached, default=0) > 1:
            session.facts.forget(_LAYOUT)
            raise Stale
    return layout, by_shard


def _hits_on(session: Session, shard: _Shard, replies: dict[LegSpec, Reply]) -> dict[LegSpec, dict[DocKey, Json]]:
    """Returns each leg's hits on one shard. The engine runs the legs as one query, so they fail together."""
    broken = [_note_failure(session, shard, spec, reply) for spec, reply in replies.items()]
    if any(broken):
        return {}
    found = {}
    for spec, reply in replies.items():
        if shard is _WHOLE:
            total = reply.body["_shards"]["total"]
            session.check_shards(total)
            if total > 1 and not session.attempt.is_last:
                raise Stale
        hits = scored_hits(session.attempt.naming, reply.body)
        found[spec] = {key: hit for key, hit in hits.items() if hit["_score"]}  # to the engine, 0 is no match
    return found


def _as_pool(hits: dict[DocKey, Json]) -> list[Candidate]:
    # A rescored leg cannot be sorted, so it has no Lucene numbers.
    return [Candidate(key, float(hit["_score"]), hit.get("sort", [0])[-1]) for key, hit in hits.items()]


def _note_failure(session: Session, shard: _Shard, spec: LegSpec, reply: Reply) -> bool:
    """Puts a reply on record, and returns whether this shard failed this leg."""
    if reply.ok:
        failures = session.health.accept(reply, spec.name)["_shards"].get("failures", [])
        return any(failure.get("index") == shard.index for failure in failures)
    if not flag(session.params.get("allow_partial_search_results", True), "allow_partial_search_results"):
        raise Refused(as_search_error(reply))
    failure = {"shard": shard.number, "index": shard.index, "reason": reply.cause}
    session.health.note_failed_shards(1, [failure], spec.name)
    return True


def _on_shard(session: Session, search: SubSearch, shard: _Shard, shards: int) -> SubSearch:
    body = search.body
    if shard is _WHOLE:
        return search
    if "pit" in body:
        return SubSearch(body | {"slice": {"id": shard.number, "max": shards}})
    if shard.index:
        body = body | {"query": {"bool": {"must": body["query"], "filter": {"term": {"_index": shard.index}}}}}
    # Only the named kinds of preference can follow a list of shards.
    copies = re.sub(r"^_shards:[^|]*\|?", "", session.params.get("preference", ""))
    preference = f"_shards:{shard.number}" + (f"|{copies}" if copies.startswith("_") else "")
    return SubSearch(body if _is_wanted(session, shard) else body | _NOTHING, {"preference": preference})


def _is_wanted(session: Session, shard: _Shard) -> bool:
    listed = re.match(r"_shards:([^|]*)", session.params.get("preference", ""))
    return not listed or str(shard.number) in listed[1].split(",")


def _look_up_layout(session: Session) -> Plan[list[_Shard]]:
    """Returns the target's shards in the engine's order: by number, then by index. The right to search is enough."""
    job, pit = session.job, session.job.view.part("pit")
    unrouted = {"routing": None, "preference": None} | _UNCACHED
    (reply,) = yield from session.send([SubSearch(_NOTHING | pit, unrouted)])
    total = _count_shards(session, reply)
    if "routing" not in job.search.params:
        session.check_shards(total)
    if total <= 1:
        return [_WHOLE]
    if pit:
        if not job.index.engine.slices_by_shard or len((yield from indices_in_pit(pit["pit"]))) > 1:
            raise Unsupported("pit", "compat can address the shards of a point in time only on one OpenSearch index")
        return [_Shard(number) for number in range(total)]
    if session.facts.get(REFUSES_PREFERENCE):
        raise Unsupported("hybrid", "compat must address each shard by `preference`, which this cluster refuses")

    # An alias can be routed to some shards only, so their numbers need not start at 0.
    counts: dict[int, int] = {}
    while sum(counts.values()) < total and len(counts) < _MOST_SHARDS:
        more = range(len(counts), len(counts) + max(total, len(counts)))
        probes = yield from session.send([SubSearch(_NOTHING, unrouted | {"preference": f"_shards:{n}"}) for n in more])
        counts |= {number: _count_shards(session, probe) for number, probe in zip(more, probes, strict=True)}
    numbers = [number for number, count in counts.items() if count]
    if max(counts.values()) == 1:
        layout = [_Shard(number) for number in numbers]
        session.facts.put(_LAYOUT, layout)
        return layout
    # Which indices an alias or pattern stands for can change unnoticed, so this is never remembered.
    indices = yield from index_names(session.facts.target, job.search.params)
    return [_Shard(number, index) for number in numbers for index in indices]


def _count_shards(session: Session, reply: Reply) -> int:
    response = reply.body if reply.ok else session.health.accept(reply)
    return int(response["_shards"]["total"])
