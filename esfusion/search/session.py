"""Sends the searches of one attempt at a job."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from esfusion.config.models import EmbedderSpec
from esfusion.engines.documents import Naming
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.engines.memory import Fact
from esfusion.engines.quirks import REFUSES_PREFERENCE, learn_quirks
from esfusion.search.health import Health
from esfusion.search.job import Job
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.report import Report
from esfusion.wire import Json, Plan, Refused, Reply, Request, dump_lines, dumps, path_to, together

# These URL parameters shape the caller's response, not a search.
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
    {
        *("typed_keys", "rest_total_hits_as_int", "human", "error_trace"),
        *("pre_filter_shard_size", "max_concurrent_shard_requests"),
    }
)
_NO_MSEARCH = Fact[bool]("may not _msearch", 60.0, of_target=False, is_hint=True)


class LearntQuirk(Exception):
    """The cluster refused something that esfusion can do without. The search starts again."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """What one attempt at a search assumes. `consistency.py` chooses and checks it."""

    naming: Naming  # the cheapest way to name documents
    by_id: Naming  # for a search that reads ids anyway
    one_shard: bool
    is_last: bool  # it assumes nothing, and does not start again when a document changes


class SubSearch(NamedTuple):
    """One search that esfusion sends for the caller's."""

    body: Json
    params: Mapping[str, str | None] = {}  # on top of the caller's; None takes one away
    # Who reads its hits' sources, which decides how they are parsed and whether the pipeline edits them.
    sources_for: Literal["caller", "esfusion"] | None = None


class Session:
    def __init__(self, job: Job, attempt: Attempt, vectors: QueryVectors | None, report: Report) -> None:
        self.job, self.attempt, self.report = job, attempt, report
        self.health = Health(job.profile.degrade)
        self._vectors = vectors
        params = {key: value for key, value in job.params.items() if key not in (*PRESENTATION, "index", "scroll")}
        if "pit" not in job.body and not job.target.facts.get(REFUSES_PREFERENCE):
            # Every trip and every page of one query go to the same copies, which may have refreshed apart.
            params.setdefault("preference", f"esfusion-{job.checksum}")
        self.params: Mapping[str, str] = params
        self._index = "" if "pit" in job.body else job.target.name  # a point in time names its own

    @property
    def embedder(self) -> EmbedderSpec:
        """The model of the leg that esfusion added."""
        assert self._vectors
        return self._vectors.embedder

    def search(self, search: SubSearch, leg: str | None = None) -> Plan[Json]:
        """Runs one search, and returns its response."""
        (reply,) = yield from self.send([search])
        return self.health.accept(reply, leg)

    def send(self, searches: Sequence[SubSearch], fail_apart: bool = False) -> Plan[list[Reply]]:
        """Runs searches in one round trip. With `fail_apart`, one that does not parse fails only itself."""
        wanted = sum(search.body.get("size", 0) for search in searches)
        self.job.target.limits.check("candidates", "the number of hits that this search asks of the cluster", wanted)
        if not self._vectors or not self._vectors.are_pending():
            return (yield from self._send(searches, fail_apart))

        # Those that need no vector run while the embedder does.
        waits = [self._vectors.are_in(search.body) for search in searches]
        ready = [search for search, must_wait in zip(searches, waits, strict=True) if not must_wait]
        waiting = [search for search, must_wait in zip(searches, waits, strict=True) if must_wait]
        plans: list[Plan[Any]] = [self._send(ready, fail_apart), self._vectors.fill()]
        early, failure = yield from together(plans, 2)
        if failure and waiting and not self.health.may_degrade:
            raise Refused(failure)
        late = [failure] * len(waiting) if failure else (yield from self._send(waiting, fail_apart))
        return [(late if must_wait else early).pop(0) for must_wait in waits]

    def wait_for_vectors(self, part: Json) -> Plan[Reply | None]:
        """Has the embedder make the vectors that this part of the request asks for. Returns its failure, if any."""
        if self._vectors and self._vectors.are_in(part):
            return (yield from self._vectors.fill())
        return None

    def _send(self, searches: Sequence[SubSearch], fail_apart: bool) -> Plan[list[Reply]]:
        self.report.count_searches(len(searches))
        replies = (yield from self._packed(searches, fail_apart)) if len(searches) > 1 else None
        if replies is None:
            replies = (yield [self._alone(search) for search in searches]) if searches else []
        for search, reply in zip(searches, replies, strict=True):
            self._learn_from(search.body.get("query"), reply)
            if reply.ok and self.job.total_as_int:
                _restore_total(reply.body["hits"])
        return replies

    def _packed(self, searches: Sequence[SubSearch], fail_apart: bool) -> Plan[list[Reply] | None]:
        """Sends the searches as one `_msearch`. Returns None if they must go one by one."""
        target = self.job.target
        scrolls = any(search.params.get("scroll") for search in searches)
        if scrolls or not self.params.keys() <= _IN_HEADER | _IN_URL or target.facts.get(_NO_MSEARCH):
            return None
        lines = []
        for search in searches:
            header = {key: value for key, value in self._params_of(search).items() if key in _IN_HEADER}
            lines += [header, self._body_of(search)]
        url = {key: value for key, value in self.params.items() if key in _IN_URL}
        (reply,) = yield [Request("POST", path_to(self._index, "_msearch"), url, dump_lines(lines), _sources(searches))]
        if reply.ok:
            return [
                Reply(item.pop("status", 500 if "error" in item else 200), item) for item in reply.body["responses"]
            ]
        self._learn_from(None, reply)
        if reply.status == 403:  # OpenSearch's security plugin makes `_msearch` a right of its own
            target.facts.put(_NO_MSEARCH, True)
        elif not (fail_apart and reply.status == 400):
            raise Refused(reply)
        return None

    def _alone(self, search: SubSearch) -> Request:
        path = path_to(self._index, "_search")
        return Request("POST", path, self._params_of(search), dumps(self._body_of(search)), _sources([search]))

    def _params_of(self, search: SubSearch) -> dict[str, str]:
        return {key: value for key, value in {**self.params, **search.params}.items() if value is not None}

    def _body_of(self, search: SubSearch) -> Json:
        pipeline = self.job.pipeline
        on_hits = pipeline.on_hits if search.sources_for == "caller" else []
        if not (self.job.replaces_default_pipeline or pipeline.on_queries or on_hits):
            return search.body
        inline = {"request_processors": pipeline.on_queries, "response_processors": on_hits}
        return search.body | {"search_pipeline": inline}

    def _learn_from(self, query: Json | None, reply: Reply) -> None:
        facts = self.job.target.facts
        chose_copies = "preference" in self.params and "preference" not in self.job.params
        if reply.status == 400 and chose_copies and re.search(r"\bpreference\b", reply.cause["reason"]):
            facts.put(REFUSES_PREFERENCE, True)
            raise LearntQuirk
        if learn_quirks(facts, query, reply):
            raise LearntQuirk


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
