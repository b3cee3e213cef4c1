"""One attempt at a search: what it assumes, how it sends its searches, and how the shards and the legs did.

No point in time holds the index still between two trips. Secrets are kept by the caller's filters, which every trip
repeats. The result is kept right by checks: an attempt that fails one raises `Stale`, and the search starts again.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from esfusion.config import Config, Profile
from esfusion.config.pipeline import Pipeline
from esfusion.config.settings import TextRule
from esfusion.engines.dialect import Engine, Version
from esfusion.engines.documents import BY_ID, BY_ID_ALONE, BY_ID_WITHOUT_SEQUENCE, BY_SEQUENCE, DocKey, Naming
from esfusion.engines.identify import QUIRKS_OF_FIELD, REFUSES_PREFERENCE, RESULT_WINDOW, Quirk, learn_quirks
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.engines.memory import LONG, Fact
from esfusion.errors import EsfusionError, Unsupported
from esfusion.request.search import Search
from esfusion.request.view import View
from esfusion.search.index_info import IndexInfo
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Report
from esfusion.vectors.index import Entry
from esfusion.wire import Json, Plan, Refused, Reply, Request, dumps, path_to, together

# These URL parameters shape the caller's response, not a search.
PRESENTATION = ("filter_path", "pretty", "format")
# Where `_msearch` takes the URL parameters of `_search`. A search with any other goes alone.
_IN_HEADER = {
    *INDEX_OPTIONS,
    *("routing", "preference", "search_type", "request_cache", "allow_partial_search_results"),
    *("ignore_throttled", "ccs_minimize_roundtrips", "cancel_after_time_interval", "phase_took"),
}
_IN_URL = {
    *("typed_keys", "rest_total_hits_as_int", "human", "error_trace"),
    *("pre_filter_shard_size", "max_concurrent_shard_requests"),
}
# A shard fails with one of these because of what it was asked, not because of its own state.
_BAD_REQUEST = ("illegal_argument_exception", "query_shard_exception", "unsupported_operation_exception")

SAFE_NAMING = Fact[Naming]("naming that works", LONG, is_hint=True)
LARGE_FIELDS = Fact[frozenset[str]]("very large fields", 3600.0, is_hint=True)
_SHARDS = Fact[int]("number of shards", LONG, is_hint=True)  # one for routed searches and one for others
_NO_MSEARCH = Fact[bool]("may not _msearch", 60.0, of_target=False, is_hint=True)


class Stale(Exception):
    """The index has changed since an earlier trip, or since something was remembered of it."""


class WrongNames(Stale):
    """The cheap names of this attempt do not pick out one document each."""


class RerankerFailed(Refused):
    """Unlike an added leg's failure, this ends a text search by default."""


class LearntQuirk(Exception):
    """The cluster refused something that esfusion can do without. The search starts again."""


@dataclass(frozen=True, slots=True)
class Job:
    """A search that has passed its checks, with all that it runs under. `trips.make_job` makes one."""

    search: Search
    view: View  # the search's own
    profile: Profile
    index: IndexInfo
    pipeline: Pipeline
    config: Config
    text_rule: TextRule | None
    checksum: int  # of the legs, so it is the same on each page

    @property
    def adds_no_documents(self) -> bool:
        """Whether the added leg only reorders. A text that requires every word may decide what gets deleted."""
        return self.search.requires_every_word and not self.profile.loosens

    def version_of(self, engine: type[Engine]) -> Version:
        """Returns the version of that engine whose rules this search follows."""
        return engine.version_to_copy(self.index.engine, self.profile.compat_version)


class Attempt(NamedTuple):
    """What an attempt assumes, from what earlier searches have shown. None of it changes the ranking."""

    naming: Naming  # the cheapest way to name documents
    by_id: Naming  # for a search that reads ids anyway
    one_shard: bool
    is_last: bool  # it does not start again when a document changes
    quirks: Mapping[str, frozenset[Quirk]]  # of the vector fields
    window: int  # the most hits that one search may ask for
    large_fields: frozenset[str]

    @classmethod
    def at(cls, job: Job, is_last: bool) -> "Attempt":
        facts, view, safe = job.index.facts, job.view, job.index.facts.get(SAFE_NAMING)
        needs_ids = is_last or view.pit or job.index.vector_indices
        one_shard = not needs_ids and facts.get(_SHARDS, "routing" in job.search.params) == 1
        naming = by_id = BY_ID_WITHOUT_SEQUENCE if is_last else safe or BY_ID
        # A scroll's later pages must not show a stamp, and a page that the cluster logs must not be tried twice.
        if view.scroll is not None or "ubi" in view.features:
            naming = by_id = BY_ID_ALONE
        elif one_shard and not (safe or job.profile.rule.stable_ties):
            naming = BY_SEQUENCE
        fields = (name for leg in job.search.legs for name in leg.vector_fields)
        quirks = {name: facts.get(QUIRKS_OF_FIELD, name) or frozenset() for name in fields}
        window, large_fields = facts.get(RESULT_WINDOW) or 10_000, facts.get(LARGE_FIELDS) or frozenset()
        return cls(naming, by_id, one_shard, is_last, quirks, window, large_fields)


class SubSearch(NamedTuple):
    """One search that esfusion sends for the caller's."""

    body: Json
    params: Mapping[str, str | None] = {}  # on top of the caller's; None takes one away
    # Who reads its hits' sources, which decides how they are parsed and whether the pipeline edits them.
    sources_for: Literal["caller", "esfusion"] | None = None


class Session:
    """Sends searches with the caller's target, routing, preference and pipeline."""

    def __init__(self, job: Job, attempt: Attempt, vectors: QueryVectors, report: Report | None = None) -> None:
        self.job, self.attempt, self.vectors, self.facts = job, attempt, vectors, job.index.facts
        self.health, self.report = Health(job.profile.degrade), report or Report(job.profile)
        self.health.lacks_vectors = job.index.is_behind
        left_out = (*PRESENTATION, "index", "scroll")
        params = {key: value for key, value in job.search.params.items() if key not in left_out}
        # Replicas refresh at different times, so each trip and page goes to the same ones.
        self.preference: str | None = None
        if not (job.view.pit or "preference" in params or self.facts.get(REFUSES_PREFERENCE)):
            self.preference = params["preference"] = f"esfusion-{job.checksum}"
        self.entries: dict[str, dict[DocKey, Entry | None]] = {}  # that came with their vectors, by vector index
        self.passages: dict[DocKey, list[Json]] = {}  # that a reranker has scored, and that the caller may see
        self.params: Mapping[str, str] = params
        self._index = "" if job.view.pit else self.facts.target  # a point in time names its own

    def search(self, search: SubSearch, leg: str | None = None) -> Plan[Json]:
        """Runs one search, and returns its response."""
        (reply,) = yield from self.send([search])
        return self.health.accept(reply, leg)

    def send(self, searches: Sequence[SubSearch], fail_apart: bool = False) -> Plan[list[Reply]]:
        """Runs searches in one round trip. With `fail_apart`, one that does not parse fails only itself."""
        wanted = sum(search.body.get("size", 0) for search in searches)
        self.job.config.limits.check("candidates", "the number of hits that this search asks of the cluster", wanted)
        if not self.vectors.pending:
            return (yield from self._send(searches, fail_apart))

        # Those that need no vector run while the embedder does.
        waits = list(map(self._lacks_a_vector, searches))
        ready = [search for search, must_wait in zip(searches, waits, strict=True) if not must_wait]
        waiting = [search for search, must_wait in zip(searches, waits, strict=True) if must_wait]
        plans: list[Plan[Any]] = [self._send(ready, fail_apart), self.vectors.make()]
        early, _ = yield from together(plans, 2)
        failure = self.vectors.failure
        if failure and waiting and not self.health.may_degrade:
            raise Refused(failure)
        late = [failure] * len(waiting) if failure else (yield from self._send(waiting, fail_apart))
        return [(late if must_wait else early).pop(0) for must_wait in waits]

    def check_shards(self, total: int) -> None:
        """Remembers how many shards the target has, and raises Stale if this attempt assumed otherwise."""
        if not self.job.view.pit:
            self.facts.put(_SHARDS, total, "routing" in self.params)
        if self.attempt.one_shard and total > 1:
            raise Stale

    def check_count(self, naming: Naming, response: Json, expected: int) -> None:
        """Checks that so many keys picked out as many documents, unless a shard did not answer."""
        found = response["hits"]["total"]["value"]
        if found > expected and not naming.is_id:  # shrinking an index puts several shards' sequence numbers into one
            raise WrongNames
        if found < expected and not (self.attempt.is_last or self.health.lacks_shards):
            raise Stale

    def _lacks_a_vector(self, search: SubSearch) -> bool:
        try:
            return not dumps(search.body, self.vectors.made)
        except KeyError:
            return True

    def _send(self, searches: Sequence[SubSearch], fail_apart: bool) -> Plan[list[Reply]]:
        self.report.sub_requests += len(searches)
        replies = (yield from self._packed(searches, fail_apart)) if len(searches) > 1 else None
        if replies is None:
            path = path_to(self._index, "_search")
            alone = [
                Request("POST", path, self._params_of(each), self._body_of(each), _sources([each])) for each in searches
            ]
            replies = (yield alone) if alone else []
        for search, reply in zip(searches, replies, strict=True):
            if not reply.ok or reply.body["_shards"].get("failures"):
                self._learn_from(search.body.get("query"), reply)
            if reply.ok and self.job.view.total_as_int:
                _restore_total(reply.body["hits"])
        return replies

    def _packed(self, searches: Sequence[SubSearch], fail_apart: bool) -> Plan[list[Reply] | None]:
        """Sends the searches as one `_msearch`. Returns None if they must go one by one."""
        scrolls = any(search.params.get("scroll") for search in searches)
        if scrolls or not self.params.keys() <= _IN_HEADER | _IN_URL or self.facts.get(_NO_MSEARCH):
            return None
        lines = []
        for search in searches:
            header = {key: value for key, value in self._params_of(search).items() if key in _IN_HEADER}
            lines += [dumps(header), self._body_of(search)]
        url, body = {key: value for key, value in self.params.items() if key in _IN_URL}, b"\n".join([*lines, b""])
        (reply,) = yield [Request("POST", path_to(self._index, "_msearch"), url, body, _sources(searches))]
        if reply.ok:
            return reply.items()
        self._learn_from(None, reply)
        if reply.status == 403:  # OpenSearch's security plugin makes `_msearch` a right of its own
            self.facts.put(_NO_MSEARCH, True)
        elif not (fail_apart and reply.status == 400):
            raise Refused(reply)
        return None

    def _params_of(self, search: SubSearch) -> dict[str, str]:
        return {key: value for key, value in {**self.params, **search.params}.items() if value is not None}

    def _body_of(self, search: SubSearch) -> bytes:
        body, pipeline = search.body, self.job.pipeline
        on_hits = pipeline.on_hits if search.sources_for == "caller" else []
        if self.job.index.pipeline.replaces_default or pipeline.on_queries or on_hits:
            processors = {"request_processors": pipeline.on_queries, "response_processors": on_hits}
            body = body | {"search_pipeline": processors}
        return dumps(body, self.vectors.made)

    def _learn_from(self, query: Json | None, failure: Reply) -> None:
        if learn_quirks(self.facts, query, failure, chose_copies=bool(self.preference)):
            raise LearntQuirk


class Starved(NamedTuple):
    """A kNN leg could not look far enough to find all its neighbours among the documents that pass its filters."""

    horizon: float  # the score below which it may have missed some
    fields: Sequence[str]  # of the filters that the vector index could not apply


class Health:
    """Keeps account of how the shards and the legs did, over all the searches of an attempt."""

    def __init__(self, may_degrade: bool) -> None:
        self.may_degrade = may_degrade
        self.shards = 0
        self.failed_legs: dict[str, Json] = {}
        self.not_completed: dict[str, str] = {}  # why, for each leg that could not give its missing scores
        self.vanished_hits = 0
        self.lacks_vectors = False
        self.starved: Starved | None = None
        self._failed_shards = 0
        self._failures: dict[Hashable, Json] = {}
        self._timed_out = False
        self._partial_legs: list[str] = []
        self._profiles: list[Json] = []
        self._pit_id: str | None = None

    def accept(self, reply: Reply, leg: str | None = None) -> Json:
        """Returns a search's response, once its failed shards and time-outs are on record. Raises on an error."""
        if not reply.ok:
            if "too_many_" in str(reply.body) and "clause" in str(reply.body):
                raise Unsupported("depth", "this search takes more clauses than the cluster allows; lower its depth")
            raise Refused(as_search_error(reply))
        response: Json = reply.body
        shards = response["_shards"]
        # A shard that has no live copy may be counted as neither successful nor failed.
        failed = max(shards["failed"], shards["total"] - shards["successful"])
        self.shards = max(self.shards, shards["total"])
        self._timed_out |= response["timed_out"]
        self._pit_id = response.get("pit_id", self._pit_id)
        self._profiles += response.get("profile", {}).get("shards", [])
        if failed or response["timed_out"]:
            self.note_failed_shards(failed, shards.get("failures", []), leg)
        return response

    def note_failed_shards(self, count: int, failures: list[Json], leg: str | None) -> None:
        for failure in failures:
            self._failures.setdefault((failure.get("index"), failure.get("shard")), failure)
        self._failed_shards = max(self._failed_shards, count, len(self._failures))
        if leg and leg not in self._partial_legs:
            self._partial_legs.append(leg)

    def fail_leg(self, leg: str, reply: Reply, is_optional: bool = False) -> None:
        """Goes on without a leg or a reranker if it or the profile allows that, and otherwise ends the search."""
        if not (self.may_degrade or is_optional):
            raise Refused(as_search_error(reply))
        self.failed_legs[leg] = reply.cause

    def fail_part_of_leg(self, leg: str, reply: Reply) -> None:
        """Does the same for a later search of a leg that has already found its hits."""
        if not self.may_degrade:
            raise Refused(as_search_error(reply))
        self.note_failed_shards(0, [], leg)

    @property
    def lacks_shards(self) -> bool:
        """Whether a document may be missing from a reply because its shard did not answer in full."""
        return bool(self._failed_shards or self._timed_out)

    @property
    def is_partial(self) -> bool:
        return bool(self.lacks_shards or self.failed_legs or self._partial_legs or self.vanished_hits)

    @property
    def was_refused(self) -> bool:
        """Whether a leg or a shard failed because of what it was asked."""
        causes = [*self.failed_legs.values(), *(failure.get("reason", {}) for failure in self._failures.values())]
        return any(cause.get("type") in _BAD_REQUEST for cause in causes)

    def response_keys(self, skipped: int) -> Json:
        """Returns the keys by which a response tells of every search that went into it."""
        failed = min(self._failed_shards, self.shards)
        successful = self.shards - failed
        shards: Json = {"total": self.shards, "successful": successful, "skipped": min(skipped, successful)}
        shards["failed"] = failed
        if self._failures:
            shards["failures"] = list(self._failures.values())
        keys: Json = {"timed_out": self._timed_out, "_shards": shards}
        if self._pit_id:
            keys["pit_id"] = self._pit_id
        if self._profiles:
            keys["profile"] = {"shards": self._profiles}
        return keys

    def notes(self) -> Json:
        """Returns what the response's `fusion` block must say of a degraded result."""
        notes = {
            "failed_legs": list(self.failed_legs),
            "errors": self.failed_legs,
            "partial_legs": self._partial_legs,
            "vanished_hits": self.vanished_hits,
            "missing_vectors": self.lacks_vectors,
            "narrow_filter": self.starved and {"fields": self.starved.fields},
        }
        return {key: value for key, value in notes.items() if value}


def as_search_error(reply: Reply) -> Reply:
    """Returns a failed `_msearch` item as the error that `_search` would have given."""
    return Reply(reply.status, reply.body | {"status": reply.status}) if isinstance(reply.body, dict) else reply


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


def scored_hits(naming: Naming, response: Json) -> dict[DocKey, Json]:
    """Does the same for a search whose scores will be fused."""
    hits = hits_by_key(naming, response)
    for hit in hits.values():
        if type(hit.get("_score")) is str:  # which is how the engines write one that is not finite
            raise EsfusionError(f"a hit's score is {hit['_score']}, which cannot be fused; lower the query's boosts")
    return hits


def _sources(searches: Sequence[SubSearch]) -> Literal["whole", "opened"] | None:
    readers = {search.sources_for for search in searches}
    if "caller" in readers:
        return "whole"
    return "opened" if "esfusion" in readers else None


def _restore_total(hits: Json) -> None:
    """Undoes `rest_total_hits_as_int` for a search's own total. The cluster gets it for those of inner hits."""
    total = hits.pop("total", -1)
    if isinstance(total, dict):
        hits["total"] = total
    elif total >= 0:
        hits["total"] = {"value": total, "relation": "eq"}
