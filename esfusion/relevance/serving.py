"""Answers an application's requests as the proxy would under any profile, or as the cluster does by itself."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from esfusion.clients.cluster import Cluster, index_path
from esfusion.drive import drive
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.searches import Hit, Searches
from esfusion.request.parse import syntax_of
from esfusion.responses import outcome_in
from esfusion.routing.call import Call
from esfusion.routing.decide import FORWARDED
from esfusion.routing.plans import Prepared, answered, prepare, shortfall
from esfusion.wire import Json, Reply, Request, dumps, loads


class NoNativeFusion(EsfusionError):
    """There is nothing to compare with."""


class NativeSearcher:
    """Sends searches of one index to the cluster as they are."""

    def __init__(self, cluster: Cluster, index: str) -> None:
        self._cluster, self._path = cluster, index_path(index, "_search")
        self._params: Mapping[str, str] = {}
        cluster.call("POST", self._path, {"size": 0})
        # A cluster refuses this parameter. An esfusion proxy takes it, and without it would do the fusing.
        if self.search({"size": 0}, {"fusion": "native"}).ok:
            self._params = {"fusion": "native"}

    def search(self, body: Json, params: Mapping[str, str] | None = None) -> Reply:
        return self.send(Request("POST", self._path, params or {}, dumps(body)))

    def send(self, request: Request) -> Reply:
        is_search = request.path.endswith("/_search")
        return self._cluster.send(replace(request, params={**request.params, **self._params}) if is_search else request)

    def require_fusion(self) -> None:
        """Raises `NoNativeFusion` if the cluster cannot fuse."""
        fusion = self._cluster.engine.native_fusion
        reply = self.search(fusion.probe)
        reason = "" if reply.ok else reply.cause["reason"]
        if any(words in reason for words in ("unknown query", "unknown retriever", "license", "Unknown key")):
            why = f"{fusion.why_missing} ({reason})"
            raise NoNativeFusion(f"The cluster has no fusion of its own to compare with: {why}")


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
        self._call = cluster.fuser.call(index)

    def serve(self, body: Json, profile: str | Json) -> Answer:
        """Runs a text search as if its rule had this profile, and a hybrid search as if it asked for it."""
        body = body | {"fusion": profile} if syntax_of(body, {}) else body
        return self.timed(lambda: drive(answered(self._under(profile), body), self.native.send))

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
