"""One attempt at a fused search: sends its searches, and keeps account of how the shards did."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from esfusion.config import Profile
from esfusion.config.limits import Limits
from esfusion.config.pipeline import Pipeline
from esfusion.engines.documents import BY_ID, BY_ID_WITHOUT_SEQUENCE, ByCopyOfId, BySequence, Naming
from esfusion.engines.identify import Engine, engine_of, path_to
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.engines.memory import LONG, Fact, Facts
from esfusion.engines.quirks import REFUSES_PREFERENCE, learn_quirks
from esfusion.errors import EsfusionError, Unsupported
from esfusion.routing.call import Call
from esfusion.search.query_vectors import Vectors
from esfusion.search.report import Report, Watcher
from esfusion.syntax.queries import all_of
from esfusion.syntax.tree import HybridSearch
from esfusion.syntax.url import flag
from esfusion.wire import Json, Plan, Refused, Reply, Request, dump_lines, dumps, together

# These shape the caller's response, not a search.
PRESENTATION = ("filter_path", "pretty", "format")
# Where `_msearch` takes the URL parameters of `_search`. A search with any other goes alone.
_IN_HEADER = frozenset(
    {
        *INDEX_OPTIONS,
        *("routing", "preference", "search_type", "request_cache", "allow_partial_search_results"),
        *("ignore_throttled", "ccs_minimize_roundtrips", "cancel_after_time_interval", "phase_took"),
    }
)
_IN_URL = frozenset(
    {"typed_keys", "rest_total_hits_as_int", "pre_filter_shard_size", "max_concurrent_shard_requests"}
    | {"human", "error_trace"}
)
# A shard fails with one of these because of what it was asked, not because of its own state.
_BAD_REQUEST = ("illegal_argument_exception", "query_shard_exception", "unsupported_operation_exception")

SHARDS = Fact[int]("number of shards", LONG, is_hint=True)  # about whether the search is routed
SAFE_NAMING = Fact[Naming]("naming that works", LONG, is_hint=True)
_NO_MSEARCH = Fact[bool]("may not _msearch", 60.0, of_target=False, is_hint=True)


ABOVE_ALL = 1e30  # a score that puts some documents ahead of all other matches


class Stale(Exception):
    """The index changed between two trips, or is not as remembered. The search starts again."""


class LearntQuirk(Exception):
    """The cluster refused something that esfusion can do without. The search starts again."""


@dataclass(frozen=True, slots=True)
class Cluster:
    """A cluster as one search sees it."""

    engine: Engine
    facts: Facts
    vectors: Vectors | None = None  # those that the search is waiting for
    limits: Limits = field(default_factory=Limits)
    watcher: Watcher | None = None

    @property
    def target(self) -> str:
        return self.facts.target


def cluster_of(call: Call, vectors: Vectors | None = None) -> Plan[Cluster]:
    engine = yield from engine_of(call.facts)
    return Cluster(engine, call.facts, vectors, call.config.limits, call.watcher)


class Search(NamedTuple):
    body: Json
    params: Mapping[str, str | None] = {}  # on top of the caller's; None takes one away
    for_caller: bool = False  # its hits go into the response
    fetches: bool = False  # it reads documents for esfusion itself


@dataclass(slots=True)
class Run:
    cluster: Cluster
    search: HybridSearch
    profile: Profile
    pipeline: Pipeline
    replaces_default_pipeline: bool
    opensearch_version: tuple[int, int]
    # The last attempt relies on nothing remembered, and does not start again when a document changes.
    careful: bool
    id_field: str | None  # seems to repeat `_id`
    report: Report

    one_shard: bool = field(init=False)
    naming: Naming = field(init=False)
    by_id: Naming = field(init=False)  # for a plan that reads ids anyway
    params: dict[str, str] = field(init=False)
    candidates: dict[Hashable, Json] = field(default_factory=dict)  # a leg's hit for each document
    allowed: list[Json] = field(default_factory=list)  # the caller's filters, which every trip repeats
    names_checked: bool = False
    positions: dict[Hashable, int] = field(default_factory=dict)  # Lucene's numbers, on one shard
    documents: dict[Hashable, Json] = field(default_factory=dict)  # whole hits, fetched before the page
    legs_fetch: bool = False  # they came with the legs, under the caller's `_source` filter
    total: Json | None = None  # the size of the match set, if it came out of the legs' own searches
    incomplete: dict[str, str] = field(default_factory=dict)  # why a leg's scores were not completed
    notes: Json = field(default_factory=dict)  # for `explain`
    failed_legs: dict[str, Json] = field(default_factory=dict)
    partial_legs: list[str] = field(default_factory=list)
    vanished: int = 0  # hits of the page that went during the last attempt, with none to take their place
    shards: int = 0
    _failed: int = 0
    _failures: dict[Hashable, Json] = field(default_factory=dict)
    _timed_out: bool = False
    _profiles: list[Json] = field(default_factory=list)
    _pit_id: str | None = None

    def __post_init__(self) -> None:
        facts, body = self.cluster.facts, self.search.body
        self.one_shard = not self.careful and "pit" not in body and facts.get(SHARDS, self.is_routed) == 1
        learnt = facts.get(SAFE_NAMING)
        self.naming = self.by_id = BY_ID_WITHOUT_SEQUENCE if self.careful else learnt or BY_ID
        if not (self.careful or "pit" in body or learnt or self.profile.rule.stable_ties or self.profile.recording):
            self.naming = BySequence() if self.one_shard else ByCopyOfId(self.id_field) if self.id_field else BY_ID
        dropped = (*PRESENTATION, "index")
        self.params = {key: value for key, value in self.search.params.items() if key not in dropped}
        if "pit" not in body and not facts.get(REFUSES_PREFERENCE):
            # Every trip and every page of one query go to the same copies, which may have refreshed apart.
            self.params.setdefault("preference", f"esfusion-{self.search.checksum}")

    @property
    def total_as_int(self) -> bool:
        return flag(self.search.params.get("rest_total_hits_as_int"), "rest_total_hits_as_int")

    @property
    def counts_up_to(self) -> bool | int:
        """The caller's `track_total_hits`."""
        limit: bool | int = self.search.body.get("track_total_hits", True if self.total_as_int else 10_000)
        return limit

    def refuse(self, *features: str) -> None:
        for feature in features:
            if feature in self.search.body or feature in self.search.params:
                raise Unsupported(feature)

    def inherit(self, *keys: str) -> Json:
        """These parts of the caller's body."""
        return {key: self.search.body[key] for key in keys if key in self.search.body}

    def pick(self, keys: Iterable[Hashable]) -> Json:
        """Matches these documents, for as long as they pass the caller's filters."""
        return all_of(self.naming.select(keys), *self.allowed)

    def source_of(self, key: Hashable) -> Json:
        """A fetched document's source. Its values may still be bytes."""
        source: Json = self.documents.get(key, {}).get("_source") or {}
        return source

    def value_of(self, key: Hashable, name: str | None) -> Hashable:
        """A candidate's value of the `collapse` or `dedup_by` field."""
        values = self.candidates[key].get("fields", {}).get(name)
        if values and isinstance(values[0], list | dict):
            raise EsfusionError(f"hits cannot be grouped by [{name}]; name a keyword or numeric field")
        return values[0] if values else None

    @property
    def is_routed(self) -> bool:
        return "routing" in self.search.params

    def saw_shards(self, total: int) -> None:
        """Remembers how many shards this target has, and checks what this attempt assumed."""
        if "pit" not in self.search.body:
            self.cluster.facts.put(SHARDS, total, self.is_routed)
        if self.one_shard and total > 1:
            raise Stale

    def check_names(self, response: Json) -> None:
        """`response` counted the documents that the candidates' names pick out."""
        # Shrinking an index puts several shards' sequence numbers into one, and a field need not be unique.
        found = response["hits"]["total"]["value"]
        if found > len(self.candidates) and not self.naming.is_id:
            raise self.distrust_naming()
        self.names_checked = found == len(self.candidates)

    def distrust_naming(self) -> Stale:
        self.cluster.facts.put(SAFE_NAMING, self.by_id)
        return Stale()

    @property
    def was_refused(self) -> bool:
        """Whether a leg or a shard failed because of what it was asked."""
        causes = [*self.failed_legs.values(), *(each.get("reason", {}) for each in self._failures.values())]
        return any(cause.get("type") in _BAD_REQUEST for cause in causes)

    def send(self, searches: Sequence[Search], apart: bool = False) -> Plan[list[Reply]]:
        """Runs searches concurrently. With `apart`, one that does not parse fails only itself."""
        wanted = sum(search.body.get("size", 0) for search in searches)
        self.cluster.limits.check("candidates", "the number of hits that this search asks of the cluster", wanted)
        if (vectors := self.cluster.vectors) is not None:
            vectors.take_cached()
        if not vectors:
            return (yield from self._send(searches, apart))
        # Those that need no vector run while the embedder does.
        waits = [vectors.are_in(search.body) for search in searches]
        ready, waiting = ([each for each, wait in zip(searches, waits, strict=True) if wait == side] for side in (0, 1))
        plans: list[Plan[Any]] = [self._send(ready, apart), vectors.fill()]
        early, failure = yield from together(plans, 2)
        if failure and waiting and not self.profile.degrade:
            raise Refused(failure)
        late = [failure] * len(waiting) if failure else (yield from self._send(waiting, apart))
        return [(late if wait else early).pop(0) for wait in waits]

    def _send(self, searches: Sequence[Search], apart: bool) -> Plan[list[Reply]]:
        try:
            replies = yield from self._exchange(searches, apart)
        except Refused as refusal:
            self._learn_from(None, refusal.reply)
            raise
        for search, reply in zip(searches, replies, strict=True):
            self._learn_from(search.body.get("query"), reply)
            if reply.ok and isinstance(total := reply.body["hits"].get("total"), int):  # `rest_total_hits_as_int`
                del reply.body["hits"]["total"]
                reply.body["hits"] |= {"total": {"value": total, "relation": "eq"}} if total >= 0 else {}
        return replies

    def _learn_from(self, query: Json | None, reply: Reply) -> None:
        ours = "preference" in self.params and "preference" not in self.search.params
        if reply.status == 400 and ours and re.search(r"\bpreference\b", reply.cause["reason"]):
            self.cluster.facts.put(REFUSES_PREFERENCE, True)
            raise LearntQuirk
        if learn_quirks(self.cluster.facts, query, reply):
            raise LearntQuirk

    def _exchange(self, searches: Sequence[Search], apart: bool) -> Plan[list[Reply]]:
        cluster = self.cluster
        self.report.sub_requests += len(searches)
        bodies = [self._with_pipeline(search) for search in searches]
        params = [
            {key: value for key, value in {**self.params, **search.params}.items() if value is not None}
            for search in searches
        ]
        packable = all(key in _IN_HEADER or key in _IN_URL for key in self.params)
        if len(searches) > 1 and packable and not cluster.facts.get(_NO_MSEARCH):
            lines = []
            for body, each in zip(bodies, params, strict=True):
                lines += [{key: value for key, value in each.items() if key in _IN_HEADER}, body]
            url = {key: value for key, value in self.params.items() if key in _IN_URL}
            (reply,) = yield [
                Request("POST", path_to(cluster.target, "_msearch"), url, dump_lines(lines), _sources(searches))
            ]
            if reply.ok:
                return [
                    Reply(item.pop("status", 500 if "error" in item else 200), item) for item in reply.body["responses"]
                ]
            if reply.status == 403:  # OpenSearch's security plugin makes `_msearch` a right of its own
                cluster.facts.put(_NO_MSEARCH, True)
            elif not (apart and reply.status == 400):
                raise Refused(reply)
        path = path_to(cluster.target, "_search")
        requests = [
            Request("POST", path, each, dumps(body), _sources([search]))
            for search, body, each in zip(searches, bodies, params, strict=True)
        ]
        return (yield requests) if requests else []

    def _with_pipeline(self, search: Search) -> Json:
        stages = {
            "request_processors": self.pipeline.on_queries,
            "response_processors": self.pipeline.on_hits if search.for_caller else [],
        }
        if not self.replaces_default_pipeline and not any(stages.values()):
            return search.body
        if not self.cluster.engine.is_opensearch:
            name = next(iter((self.pipeline.on_queries + self.pipeline.on_hits)[0]))
            raise Unsupported(name, "only OpenSearch can run this processor of the search pipeline")
        return search.body | {"search_pipeline": stages}

    def accept(self, reply: Reply, leg: str | None = None) -> Json:
        """A search's response, once its failed shards and time-outs are on record."""
        if not reply.ok:
            if "too_many_" in str(reply.body) and "clause" in str(reply.body):
                raise Unsupported("depth", "this search takes more clauses than the cluster allows; lower its depth")
            raise Refused(error_reply(reply))
        response: Json = reply.body
        shards = response["_shards"]
        # A shard that has no live copy may be counted as neither.
        shards["failed"] = max(shards["failed"], shards["total"] - shards["successful"])
        self.shards = max(self.shards, shards["total"])
        self._timed_out |= response["timed_out"]
        self._pit_id = response.get("pit_id", self._pit_id)
        self._profiles += response.get("profile", {}).get("shards", [])
        if shards["failed"] or response["timed_out"]:
            self.shards_failed(shards["failed"], shards.get("failures", []), leg)
        return response

    def missed(self, reply: Reply, leg: str) -> None:
        """A later search for a leg that has found its hits has failed."""
        if not self.profile.degrade:
            raise Refused(error_reply(reply))
        self.shards_failed(0, [], leg)

    def shards_failed(self, count: int, failures: list[Json], leg: str | None) -> None:
        for failure in failures:
            self._failures.setdefault((failure.get("index"), failure.get("shard")), failure)
        self._failed = max(self._failed, count, len(self._failures))
        if leg and leg not in self.partial_legs:
            self.partial_legs.append(leg)

    @property
    def is_partial(self) -> bool:
        return bool(self._failed or self._timed_out or self.failed_legs or self.partial_legs or self.vanished)

    def seal(self, response: Json, about: Json | None = None) -> Json:
        """The response, telling of every search that went into it."""
        failed = min(self._failed, self.shards)
        skipped = min(response.get("_shards", {}).get("skipped", 0), self.shards - failed)
        shards: Json = {"total": self.shards, "successful": self.shards - failed, "skipped": skipped, "failed": failed}
        if self._failures:
            shards["failures"] = list(self._failures.values())
        sealed: Json = {"took": 0, "timed_out": False, "_shards": shards} | response
        sealed |= {"timed_out": self._timed_out, "_shards": shards}
        if "terminate_after" not in self.search.body:  # OpenSearch 3 also says so when it merely skipped a count
            sealed.pop("terminated_early", None)
        if self._pit_id:
            sealed["pit_id"] = self._pit_id
        if self._profiles:
            sealed["profile"] = {"shards": self._profiles}
        if self.total_as_int:
            sealed["hits"]["total"] = sealed["hits"].get("total", {"value": -1})["value"]
        about = dict(about or {})
        if self.failed_legs:
            about |= {"failed_legs": list(self.failed_legs), "errors": self.failed_legs}
        if self.partial_legs:
            about["partial_legs"] = self.partial_legs
        if self.vanished:
            about["vanished_hits"] = self.vanished
        return sealed | {"fusion": about} if about else sealed


def _sources(searches: Sequence[Search]) -> Literal["whole", "opened"] | None:
    if any(search.for_caller for search in searches):
        return "whole"
    return "opened" if any(search.fetches for search in searches) else None


def error_reply(reply: Reply) -> Reply:
    """A failed `_msearch` item, as the error that `_search` would have given."""
    return Reply(reply.status, reply.body | {"status": reply.status}) if isinstance(reply.body, dict) else reply
