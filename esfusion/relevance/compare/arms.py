"""The arms of a comparison: one request as each profile serves it, and each of its legs alone."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from esfusion.clients.cluster import Cluster
from esfusion.config.profile import BUILT_IN, KNN_ALONE, read_profile
from esfusion.engines import knn
from esfusion.engines.native import NotNative
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import DEPTH, Hit, Searches
from esfusion.relevance.serving import Answer, NoNativeFusion, Server
from esfusion.request.search import Leg, traits_of
from esfusion.routing.plans import Prepared, reply_of
from esfusion.wire import Json, Refused

_MOST_EXAMPLES = 20  # queries that are tried, to learn which legs the request has

Choices = Mapping[str, str | Json]  # for each arm, a profile's name or its settings


class Arms:
    """Searches an index under each profile, and with each leg alone. Every query must give the same legs."""

    def __init__(
        self, cluster: Cluster, index: str, searches: Searches, choices: Choices, queries: Sequence[Query]
    ) -> None:
        self.cluster, self.index, self.searches, self.choices = cluster, index, searches, choices
        known, rerankers = cluster.config.profiles, cluster.config.rerankers
        self.profiles = {
            name: read_profile(choice, known, BUILT_IN["auto"], ("--profiles",), rerankers)
            for name, choice in choices.items()
        }
        self.embedding_ms: dict[str, float] = {}  # of each text search's query
        self._server, self._engine = Server(cluster, index, searches), cluster.engine
        self.native = self._server.native

        example, prepared = self._example(queries)
        search, root = prepared.search, prepared.search.root
        self.legs = [f"{search.names[leg]} alone" for leg in search.legs]
        if not self.legs:
            raise EsfusionError("a leg cannot run alone if it is written as `query` and `fields`. List `retrievers`")
        self.is_text, self.is_default = searches.is_text(example), searches.is_default(example)
        if self.is_text:  # a profile may already show what a leg finds by itself
            for name, profile in reversed(self.profiles.items()):
                if profile.mode == "lexical" or KNN_ALONE.items() <= profile.stated.items():
                    self.legs[0 if profile.mode == "lexical" else -1] = name
        self.names = list(dict.fromkeys([*self.profiles, *self.legs]))
        # Today's search is what the cluster answers without esfusion, or else the baseline.
        natives = (name for name, profile in self.profiles.items() if profile.mode in ("native", "compat"))
        self.today = self.legs[0] if self.is_text else next(natives, self.names[0])
        self.words = next((name for name, leg in zip(self.legs, search.legs, strict=True) if not leg.is_vector), None)
        self.window, self.leg_ids = root.window, {leg.id for leg in traits_of(root.children)}
        self.sorted_by = search.view.sorted_by
        self._check_profiles(root.kind, prepared.cluster_lacks)

    def _example(self, queries: Sequence[Query]) -> tuple[Query, Prepared]:
        """Returns the first query whose search has legs. Raises the first query's error if there is none."""
        errors: list[str] = []
        for query in queries[:_MOST_EXAMPLES]:
            try:
                if prepared := self._prepare(query):
                    return query, prepared
                served = self._server.serve(self.searches.body(query), "auto")
                errors.append(served.error or f"the rule adds no kNN leg to the request, since {served.forwarded}")
            except Refused as refusal:
                errors.append(refusal.reply.cause["reason"])
        raise EsfusionError(errors[0])

    def _check_profiles(self, fusion: str, cluster_lacks: EsfusionError | None) -> None:
        for name, profile in self.profiles.items():
            if profile.vector_field and not self.is_text:
                raise EsfusionError(f"the vector_field of the profile {name} applies only to a rule's text searches")
        # Elasticsearch adds up `query` and `knn` under any licence.
        only_adds = fusion == "sum" and self._engine.has_knn_section
        cluster_fuses = self.is_default or not (self.is_text or only_adds)
        if cluster_fuses and any(profile.mode == "native" for profile in self.profiles.values()):
            try:
                if cluster_lacks:
                    raise NoNativeFusion(str(cluster_lacks).partition(". ")[0])
                self.native.require_fusion()
            except NoNativeFusion as error:
                advice = "Use the profile compat instead of native: it gives what the engine's fusion would"
                raise NoNativeFusion(f"{error}. {advice}") from None

    def unsorted(self, queries: Sequence[Query]) -> "Arms | None":
        """Returns the same arms for the request without its sort, if it has one."""
        searches = replace(self.searches, keeps_sort=False)
        return Arms(self.cluster, self.index, searches, self.choices, queries) if self.sorted_by else None

    def answer(self, name: str, query: Query) -> Answer:
        """Times one search. Building the request, embedding its text and reading its hits are outside the time."""
        try:
            if self.is_text and name == self.today:
                return self._profile(query, "lexical", name)
            if name in self.profiles:
                return self._profile(query, self.profiles[name].mode, self.choices[name])
            return self._leg(name, query, {})
        except Refused as refusal:  # for example, the embedder failed
            return Answer(error=refusal.reply.cause["reason"])

    def candidates(self, name: str, query: Query, depth: int) -> list[Hit]:
        """Returns a leg's ranking down to a depth, without the documents."""
        try:
            return self._leg(name, query, {"size": depth, "_source": False}).hits
        except Refused:
            return []

    def _profile(self, query: Query, mode: str, choice: str | Json) -> Answer:
        body = self.searches.body(query)
        is_text, is_default = self.searches.is_text(query), self.searches.is_default(query)
        if mode == "lexical":
            return self._as_it_is({key: value for key, value in body.items() if not (is_default and key == "knn")})
        if mode == "own":
            if is_text:
                self._prepare(query, choice)  # which leaves the vector in the cache
        elif is_default and (prepared := self._prepare(query)):
            body = prepared.default_native_body(max(DEPTH, self.searches.size))
        elif mode == "native" and not is_text:
            prepared = self._server.prepare(body)
            # Elasticsearch takes its own syntaxes as they are written, and OpenSearch needs the pipeline added.
            if self._engine.has_search_pipelines or prepared.search.root.kind == "hybrid":
                body = prepared.native_body()
        return self._as_it_is(body) if mode == "native" else self._server.serve(body, choice)

    def _leg(self, name: str, query: Query, changes: Json) -> Answer:
        place, prepared = self.legs.index(name), self._prepare(query, changes=changes)
        if not prepared:  # the text is its only leg
            return Answer() if place else self._as_it_is(self.searches.body(query) | changes)
        legs = prepared.search.legs
        if len(legs) != len(self.legs):
            raise EsfusionError(f"the requests must have the same legs, but have {len(self.legs)} and {len(legs)}")
        if plain := _as_plain_search(prepared, legs[place]):  # its time shows what a search costs with no fusion
            return self._as_it_is(plain)
        plan = reply_of(prepared.leg_alone(legs[place], prepared.search.view.size))
        return self._server.timed(partial(self.cluster.run, plan))

    def _prepare(self, query: Query, profile: str | Json = "auto", changes: Json | None = None) -> Prepared | None:
        """Returns a query's search with its legs, or None for a text search that gains no kNN leg."""
        body = self.searches.body(query) | (changes or {})
        if not self.searches.is_text(query):
            return self._server.prepare(body)
        started = time.perf_counter()
        try:
            prepared = self._server.prepare(body, profile)
        except EsfusionError:  # serving it tells why
            return None
        self.embedding_ms.setdefault(query.id, (time.perf_counter() - started) * 1000)
        return prepared

    def _as_it_is(self, body: Json) -> Answer:
        return self._server.timed(partial(self.native.search, body))


def _as_plain_search(prepared: Prepared, leg: Leg) -> Json | None:
    """Returns a leg as an ordinary search, or None if it needs something that only esfusion applies."""
    search, pipeline, engine = prepared.search, prepared.index.pipeline, prepared.index.engine
    is_nested = leg.section and "." in leg.query["knn"]["field"]
    if leg.is_vector and prepared.index.vector_indices:
        return None
    has_processors = pipeline.definition.get("request_processors") or pipeline.forbidden
    if has_processors or is_nested or "post_filter" in search.view.features:
        return None
    try:
        query = engine.leg_query(replace(leg, query=knn.deepened(leg.query, search.view.size)[0]))
    except NotNative:
        return None
    body = {key: value for key, value in search.view.rest.items() if key != "min_score"}  # it is about fused scores
    if search.pipeline and engine.has_search_pipelines:
        body["search_pipeline"] = {}  # the request's own pipeline keeps the index's default out, and so does this
    return body | (query if leg.section and engine.has_knn_section else {"query": query})
