"""What happens when the index changes between two trips, or is not as esfusion remembers it.

No point in time holds the index still. Secrets are kept by the caller's filters, which every trip repeats. The checks
here keep the result right: an attempt that fails one is dropped, and the search starts again.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from esfusion.engines.documents import BY_ID, BY_ID_ALONE, BY_ID_WITHOUT_SEQUENCE, BySequence, DocKey, Naming
from esfusion.engines.identify import engine_of
from esfusion.engines.memory import LONG, Fact
from esfusion.search.job import Job
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Report
from esfusion.search.session import Attempt, LearntQuirk, Session, SubSearch
from esfusion.wire import Json, Plan, Refused

T = TypeVar("T")

_QUICK_ATTEMPTS = 2
_LAST_ATTEMPT = Attempt(BY_ID_WITHOUT_SEQUENCE, BY_ID_WITHOUT_SEQUENCE, one_shard=False, is_last=True)

_SHARDS = Fact[int]("number of shards", LONG, is_hint=True)  # one for routed searches and one for others
_SAFE_NAMING = Fact[Naming]("naming that works", LONG, is_hint=True)


class Stale(Exception):
    """The index has changed since an earlier trip, or since something was remembered of it."""


class WrongNames(Stale):
    """The cheap names of this attempt do not pick out one document each."""


def run_consistently(
    job: Job, run: Callable[[Session], Plan[T]], vectors: QueryVectors | None, report: Report
) -> Plan[tuple[T, Session]]:
    """Runs attempts until one holds, and returns its result and its session."""

    def attempt(job: Job, assumed: Attempt) -> "Plan[tuple[T, Session]]":
        if job.scrolls:  # its later pages come from the cluster, and must not show what only esfusion asked for
            assumed = replace(assumed, naming=BY_ID_ALONE, by_id=BY_ID_ALONE)
        while True:
            session = Session(job, assumed, vectors, report)
            try:
                return (yield from run(session)), session
            except LearntQuirk:
                continue

    for _ in range(_QUICK_ATTEMPTS):
        assumed = _quick_attempt(job)
        try:
            result, session = yield from attempt(job, assumed)
        except WrongNames:
            job.target.facts.put(_SAFE_NAMING, assumed.by_id)
            continue
        except Stale:
            continue
        except Refused as refusal:
            if refusal.reply.status != 400:
                raise
            break
        if session.health.was_refused:
            break
        return result, session
    else:
        return (yield from attempt(job, _LAST_ATTEMPT))

    # The cluster may have refused something remembered, so the search gets the chance that a new process would give.
    facts = job.target.facts.afresh()
    target = replace(job.target, facts=facts, engine=(yield from engine_of(facts)))
    result, session = yield from attempt(replace(job, target=target), _LAST_ATTEMPT)
    if target.engine == job.target.engine and not session.health.was_refused:
        facts.put(_SAFE_NAMING, _LAST_ATTEMPT.naming)
    return result, session


def _quick_attempt(job: Job) -> Attempt:
    facts, has_pit = job.target.facts, "pit" in job.body
    one_shard = not has_pit and facts.get(_SHARDS, "routing" in job.params) == 1
    safe = facts.get(_SAFE_NAMING)
    naming = by_id = safe or BY_ID
    if one_shard and not (safe or job.profile.rule.stable_ties):
        naming = BySequence()
    return Attempt(naming, by_id, one_shard, is_last=False)


def check_shards(session: Session, total: int) -> None:
    """Remembers how many shards the target has, and raises Stale if this attempt assumed otherwise."""
    job = session.job
    if "pit" not in job.body:
        job.target.facts.put(_SHARDS, total, "routing" in job.params)
    if session.attempt.one_shard and total > 1:
        raise Stale


def hits_by_key(naming: Naming, response: Json) -> dict[DocKey, Json]:
    """Returns a response's hits by their keys. Raises WrongNames if one has no key, or two share one."""
    listed = response["hits"]["hits"]
    try:
        hits = naming.by_key(listed)
    except KeyError:
        raise WrongNames from None
    if len(hits) < len(listed) and not naming.is_id:
        raise WrongNames
    return hits


def counting_names(naming: Naming, keys: Mapping[DocKey, Json]) -> SubSearch:
    """Returns a search that counts the documents which these keys pick out."""
    return SubSearch({"query": naming.select(keys), "size": 0, "track_total_hits": True}, {"request_cache": "false"})


def names_hold(naming: Naming, response: Json, expected: int) -> bool:
    """Tells whether so many keys picked out as many documents. Raises WrongNames if they picked out more."""
    found: int = response["hits"]["total"]["value"]
    # Shrinking an index puts several shards' sequence numbers into one.
    if found > expected and not naming.is_id:
        raise WrongNames
    return found == expected


def has_changed(naming: Naming, before: Mapping[DocKey, Json], now: Mapping[DocKey, Json]) -> bool:
    """Tells whether any of these hits has another stamp than on an earlier trip."""
    stamps = [names[0] for names in naming.stamps.values()]
    return any(
        hit.get(stamp) != before[key].get(stamp) for key, hit in now.items() if key in before for stamp in stamps
    )


def restart_if_possible(session: Session) -> None:
    """Raises Stale for documents that are missing, unless this is the last attempt or their shard did not answer."""
    if not (session.attempt.is_last or session.health.lacks_shards):
        raise Stale
