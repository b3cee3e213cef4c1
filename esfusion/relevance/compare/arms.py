"""The arms of a comparison: one request as each profile serves it, and each of its legs alone."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.engines import knn
from esfusion.engines.native import NotNative, leg_query, retriever_of
from esfusion.errors import EsfusionError
from esfusion.ranking.traits import names_in
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import DEPTH, Hit, Searches
from esfusion.relevance.native import NativeSearcher, NoNativeFusion
from esfusion.responses import gap_in
from esfusion.routing.plans import prepare
from esfusion.search.pipelines import native_body
from esfusion.syntax import read_search, syntax_of
from esfusion.syntax.retrievers import alone
from esfusion.syntax.tree import HybridSearch, Leg, legs_of
from esfusion.wire import Json, Reply


@dataclass(frozen=True, slots=True)
class Answer:
    hits: list[Hit] = field(default_factory=list)
    milliseconds: float = 0.0
    error: str | None = None
    repeats: int = 0  # hits left out because an earlier one had their id

    @property
    def ids(self) -> list[str]:
        return [hit.id for hit in self.hits]


class Arms:
    """`example` is any of the queries. It shows which legs the request has."""

    def __init__(self, cluster: Cluster, index: str, searches: Searches, profiles: Sequence[str], example: Query):
        self.cluster, self.index, self.searches = cluster, index, searches
        known = cluster.fuser.config.profiles
        self.profiles = {name: read_profile(name, known, BUILT_IN["auto"], ("--profiles",)) for name in profiles}
        self.native = NativeSearcher(cluster, index)
        self._engine = cluster.engine
        search = _parsed(searches.body(example))
        names = names_in(search.root)
        self.legs = [f"{names[leg]} alone" for leg in legs_of(search.root)]
        if not self.legs:
            raise EsfusionError("a leg cannot run alone if it is written as `query` and `fields`. List `retrievers`")
        self.names = [*self.profiles, *self.legs]
        self.window = search.root.window

        self._pipeline = cluster.run(prepare(cluster.fuser.call(index), searches.body(example))).pipeline
        # Elasticsearch adds up `query` and `knn` under any licence.
        sums = search.root.kind == "sum" and not self._engine.is_opensearch and not searches.is_default(example)
        if not sums and any(profile.mode == "native" for profile in self.profiles.values()):
            try:
                self.native.require_fusion()
            except NoNativeFusion as error:
                advice = "Use the profile compat instead of native: it gives what the engine's fusion would"
                raise NoNativeFusion(f"{error}. {advice}") from None

    def answer(self, name: str, query: Query) -> Answer:
        """One timed search. Building the request and reading its hits are outside the time."""
        body = self.searches.body(query)
        send = self._profile(name, body, query) if name in self.profiles else self._leg(name, body)
        return self._read(send)

    def candidates(self, name: str, query: Query, depth: int) -> Answer:
        """A leg's ranking down to a depth, without the documents."""
        return self._read(self._leg(name, self.searches.body(query) | {"size": depth, "_source": False}))

    def _fused(self, body: Json, fusion: Any) -> Callable[[], Reply]:
        return partial(self.cluster.answer, "POST", index_path(self.index, "_search"), body | {"fusion": fusion})

    def _profile(self, name: str, body: Json, query: Query) -> Callable[[], Reply]:
        mode = self.profiles[name].mode
        if mode == "own":
            return self._fused(body, name)
        search, opensearch = _parsed(body), self._engine.is_opensearch
        kind = search.root.kind
        default = self.searches.is_default(query)
        if default:
            root = replace(search.root, kind="sum" if opensearch else "rrf", window=max(DEPTH, self.searches.size))
            search = replace(search, root=root)
        if mode == "compat":
            return self._fused(self._native(search) if default else body, name)
        if default or opensearch or kind == "hybrid":
            body = self._native(search)
        return partial(self.native.search, body)

    def _native(self, search: HybridSearch) -> Json:
        return native_body(self._engine, search, self._pipeline)

    def _leg(self, name: str, body: Json) -> Callable[[], Reply]:
        search = _parsed(body)
        legs = legs_of(search.root)
        if len(legs) != len(self.legs):
            raise EsfusionError(f"the requests must have the same legs, but have {len(self.legs)} and {len(legs)}")
        leg, size = legs[self.legs.index(name)], search.size()
        rest = {key: value for key, value in search.body.items() if key != "min_score"}  # it is about fused scores
        if self._is_plain(leg, search):
            with suppress(NotNative):
                query = leg_query(replace(leg, query=knn.deepened(leg.query, size)[0]), self._engine.is_opensearch)
                section = leg.section and not self._engine.is_opensearch
                # The request's own pipeline keeps the index's default one out, so an empty one must too.
                pipeline: Json = {"search_pipeline": {}} if search.pipeline and self._engine.is_opensearch else {}
                return partial(self.native.search, rest | pipeline | (query if section else {"query": query}))
        # Fusing one leg applies all that a fused search would.
        rest.pop("rescore", None)
        rest |= alone(retriever_of(leg, translate=False), size)
        rest |= {"search_pipeline": search.pipeline} if search.pipeline else {}
        return self._fused(rest, rest["fusion"])

    def _is_plain(self, leg: Leg, search: HybridSearch) -> bool:
        """Whether the cluster can take the leg as an ordinary search, which shows what no fusion at all costs."""
        source = self._pipeline
        ours_to_apply = source.definition.get("request_processors") or source.forbidden
        nested = leg.section and "." in leg.query["knn"]["field"]
        return not (ours_to_apply or nested or "post_filter" in search.body)

    def _read(self, send: Callable[[], Reply]) -> Answer:
        started = time.perf_counter()
        reply = send()
        milliseconds = (time.perf_counter() - started) * 1000
        if not reply.ok:
            return Answer(error=reply.cause["reason"])
        if gap := gap_in(reply.body, self.index):
            return Answer(error=gap)
        found = reply.body["hits"]["hits"]
        hits: dict[str, Hit] = {}
        for each in found:
            hits.setdefault(each["_id"], self.searches.hit(each))
        return Answer(list(hits.values()), milliseconds, repeats=len(found) - len(hits))


def _parsed(body: Json) -> HybridSearch:
    return read_search(syntax_of(body, {}) or "", body, {})
