"""The arms of a comparison: one request as each profile serves it, and each of its legs alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from esfusion.clients.cluster import Cluster
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.corpus.legs import Hit
from esfusion.drive import drive
from esfusion.engines import knn
from esfusion.engines.native import NotNative
from esfusion.errors import EsfusionError
from esfusion.ranking.traits import names_in
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import DEPTH, Searches
from esfusion.relevance.native import NativeSearcher, NoNativeFusion
from esfusion.responses import gap_in
from esfusion.routing.plans import Prepared, prepare, reply_of, served
from esfusion.syntax.tree import Leg, legs_of
from esfusion.wire import Json, Plan, Refused, Reply

Send = Callable[[], Reply]  # a search that is ready to go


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
    """Searches an index under each profile, and with each leg alone.

    `example` is any of the queries. It shows which legs the request has.
    """

    def __init__(self, cluster: Cluster, index: str, searches: Searches, profiles: Sequence[str], example: Query):
        self.cluster, self.index, self.searches = cluster, index, searches
        known = cluster.config.profiles
        self.profiles = {name: read_profile(name, known, BUILT_IN["auto"], ("--profiles",)) for name in profiles}
        self.native = NativeSearcher(cluster, index)
        self._engine, self._call = cluster.engine, cluster.fuser.call(index)
        root = cluster.run(prepare(self._call, searches.body(example))).search.root
        names = names_in(root)
        self.legs = [f"{names[leg]} alone" for leg in legs_of(root)]
        if not self.legs:
            raise EsfusionError("a leg cannot run alone if it is written as `query` and `fields`. List `retrievers`")
        self.names = [*self.profiles, *self.legs]
        self.window = root.window

        # Elasticsearch adds up `query` and `knn` under any licence.
        only_adds = root.kind == "sum" and self._engine.has_knn_section and not searches.is_default(example)
        if not only_adds and any(profile.mode == "native" for profile in self.profiles.values()):
            try:
                self.native.require_fusion()
            except NoNativeFusion as error:
                advice = "Use the profile compat instead of native: it gives what the engine's fusion would"
                raise NoNativeFusion(f"{error}. {advice}") from None

    def answer(self, name: str, query: Query) -> Answer:
        """Times one search. Building the request and reading its hits are outside the time."""
        if name in self.profiles:
            return self._timed(lambda: self._profile(name, query))
        return self._timed(lambda: self._leg(name, self.searches.body(query)))

    def candidates(self, name: str, query: Query, depth: int) -> Answer:
        """Returns a leg's ranking down to a depth, without the documents."""
        return self._timed(lambda: self._leg(name, self.searches.body(query) | {"size": depth, "_source": False}))

    def _profile(self, name: str, query: Query) -> Send:
        body, mode = self.searches.body(query), self.profiles[name].mode
        if field := self.profiles[name].vector_field:
            body = self._with_vectors_in(field, body, query)
        if mode != "own" and self.searches.is_default(query):
            body = self._prepare(body).default_native_body(max(DEPTH, self.searches.size))
        elif mode == "native":
            prepared = self._prepare(body)
            # Elasticsearch takes its own syntaxes as they are written, and OpenSearch needs the pipeline added.
            if self._engine.has_search_pipelines or prepared.search.root.kind == "hybrid":
                body = prepared.native_body()
        if mode == "native":
            return partial(self.native.search, body)
        return self._sender(served(self._call, body, name))

    def _with_vectors_in(self, field: str, body: Json, query: Query) -> Json:
        """Points the kNN leg at another of the rule's vector fields, whose own model then embeds the query."""
        rule = self._call.text_rule
        rules = {each.stored_field: each for each in (rule, *rule.others)} if rule else {}
        if field not in rules or not self.searches.is_default(query):
            raise EsfusionError(
                f"a profile's vector_field [{field}] needs a rule that has it, and queries as plain text"
            )
        builder = {"text_embedding": {"model_id": rules[field].embedder.name, "model_text": query.text}}
        return body | {
            "knn": {"field": rules[field].vector_field, "query_vector_builder": builder, "k": body["knn"]["k"]}
        }

    def _leg(self, name: str, body: Json) -> Send:
        prepared = self._prepare(body)
        legs = legs_of(prepared.search.root)
        if len(legs) != len(self.legs):
            raise EsfusionError(f"the requests must have the same legs, but have {len(self.legs)} and {len(legs)}")
        leg = legs[self.legs.index(name)]
        if plain := _as_plain_search(prepared, leg):  # its time shows what a search costs with no fusion at all
            return partial(self.native.search, plain)
        return self._sender(prepared.leg_alone(leg, prepared.search.size()))

    def _prepare(self, body: Json) -> Prepared:
        return drive(prepare(self._call, body), self.cluster.send)

    def _sender(self, plan: Plan[Json]) -> Send:
        return partial(self.cluster.run, reply_of(plan))

    def _timed(self, make_ready: Callable[[], Send]) -> Answer:
        try:
            send = make_ready()
        except Refused as refusal:  # by the embedder, say
            return Answer(error=refusal.reply.cause["reason"])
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


def _as_plain_search(prepared: Prepared, leg: Leg) -> Json | None:
    """Returns a leg as an ordinary search, or None if it needs something that only esfusion applies."""
    search, pipeline, engine = prepared.search, prepared.pipeline, prepared.target.engine
    is_nested = leg.section and "." in leg.query["knn"]["field"]
    if pipeline.definition.get("request_processors") or pipeline.forbidden or is_nested or "post_filter" in search.body:
        return None
    try:
        query = engine.leg_query(replace(leg, query=knn.deepened(leg.query, search.size())[0]))
    except NotNative:
        return None
    body = {key: value for key, value in search.body.items() if key != "min_score"}  # it is about fused scores
    if search.pipeline and engine.has_search_pipelines:
        body["search_pipeline"] = {}  # the request's own pipeline keeps the index's default out, and so does this
    if leg.section and engine.has_knn_section:
        return body | query
    return body | {"query": query}
