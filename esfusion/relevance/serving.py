"""Answers an application's requests as the proxy would, under any profile."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from esfusion.clients.cluster import Cluster
from esfusion.drive import drive
from esfusion.relevance.inputs.searches import Hit, Searches
from esfusion.relevance.native import NativeSearcher
from esfusion.request.parse import syntax_of
from esfusion.responses import outcome_in
from esfusion.routing.answer import plan_search
from esfusion.routing.call import Call, Forwarded
from esfusion.routing.decide import FORWARDED
from esfusion.routing.plans import Prepared, prepare, shortfall
from esfusion.wire import OUTCOME_HEADER, Json, Reply, dumps, loads


@dataclass(frozen=True, slots=True)
class Answer:
    """What became of one search. One that was degraded or partial has failed, since it is not the profile's ranking."""

    hits: list[Hit] = field(default_factory=list)
    milliseconds: float = 0.0
    error: str | None = None
    forwarded: str | None = None  # why the cluster answered it unfused


class Server:
    """Serves the searches of one index, apart from any experiment on it."""

    def __init__(self, cluster: Cluster, index: str, searches: Searches) -> None:
        self.cluster, self.index, self._searches = cluster, index, searches
        self.native = NativeSearcher(cluster, index)
        self._call = replace(cluster.fuser.call(index), config=replace(cluster.config, experiments={}))

    def serve(self, body: Json, profile: str | Json) -> Answer:
        """Runs a text search as if its rule had this profile, and a hybrid search as if it asked for it."""
        raw = dumps(body | {"fusion": profile} if syntax_of(body, {}) else body)
        return self.timed(lambda: self._answer(self._under(profile), raw))

    def timed(self, send: Callable[[], Reply]) -> Answer:
        """Runs any search, also one that is no profile's, such as a leg alone."""
        started = time.perf_counter()
        reply = send()
        return self._read(reply, (time.perf_counter() - started) * 1000)

    def prepare(self, body: Json, profile: str | Json = "auto") -> Prepared:
        """Returns a search with its legs and their vectors. Raises `Refused` if the embedder or the cluster fails."""
        return drive(prepare(self._under(profile), body), self.cluster.send)

    def _under(self, profile: str | Json) -> Call:
        return replace(self._call, client_choice=profile)

    def _answer(self, call: Call, raw: bytes) -> Reply:
        plan = plan_search(call, raw)
        answer = drive(plan, self.cluster.send) if plan else call.forward_unread(raw)
        if not isinstance(answer, Forwarded):
            return answer
        reply = self.native.search(loads(answer.body))
        return replace(reply, headers={OUTCOME_HEADER: answer.outcome or ""})

    def _read(self, reply: Reply, milliseconds: float) -> Answer:
        reply = replace(reply, body=loads(dumps(reply.body)))  # sources may have been left as bytes
        if error := shortfall(reply):
            return Answer(error=error)
        kind, reason = outcome_in(reply)
        why = FORWARDED[reason] if kind == "forwarded" and reason != "native" else None
        # Without its pipeline, OpenSearch's `hybrid` query returns a document once for each leg.
        hits: dict[tuple[str, str], Hit] = {}
        for hit in map(self._searches.hit, reply.body["hits"]["hits"]):
            hits.setdefault((hit.index_name, hit.id), hit)
        return Answer(list(hits.values()), milliseconds, forwarded=why)
