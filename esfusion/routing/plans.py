"""Plans for the commands and the playground, which take a search apart or run it under a profile of their own.

Where a served search would answer with an error, a plan raises `EsfusionError` or `Refused`.
"""

from dataclasses import dataclass, replace
from typing import Any

from esfusion.config import Config, Profile
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.config.settings import TextRule
from esfusion.engines import knn
from esfusion.errors import EsfusionError
from esfusion.ranking.recording import Documents, Recording
from esfusion.request.body import Body, read_body
from esfusion.request.search import Compound, Leg, Search
from esfusion.request.view import read_view
from esfusion.responses import gap_in, outcome_in
from esfusion.routing.answer import hiding_vectors, look_up_index, plan_search, search_as_it_is
from esfusion.routing.call import Call, Forwarded, as_reply
from esfusion.routing.decide import DEGRADED
from esfusion.search.index_info import IndexInfo, only_in_vector_index
from esfusion.search.pipelines import native_body
from esfusion.search.plan import run_job
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.record import record_job
from esfusion.search.session import Job
from esfusion.search.trips import make_job
from esfusion.wire import Json, Plan, Refused, Reply, dumps, loads

_AFTER_FUSION = {"sort", "search_after", "collapse", "rescore", "min_score", "post_filter", "slice"}


@dataclass(frozen=True, slots=True)
class Prepared:
    """A hybrid search with its query vectors made and its pipeline found."""

    search: Search
    index: IndexInfo
    config: Config
    rule: TextRule | None

    def fused(self, profile: Profile) -> Plan[Json]:
        """Returns the response under a profile."""
        return _decoded((yield from run_job(self._job(profile), QueryVectors())))

    def showing(self, **changes: Any) -> "Prepared":
        """Returns the search with these keys of its view changed. None takes one out."""
        rest = {key: value for key, value in (self.search.view.rest | changes).items() if value is not None}
        return replace(self, search=replace(self.search, view=read_view(rest, self.search.params)))

    def leg_alone(self, leg: Leg, depth: int) -> Plan[Json]:
        """Returns one leg's own order and scores, with all the filters that a fused search would give it."""
        settings = {"method": "combsum", "normalize": "none", "weights": [1], "depth": depth}
        alone = replace(self, search=replace(self.search, syntax="sum", root=Compound("sum", (leg,)), boosts=None))
        profile = read_profile(settings, BUILT_IN, BUILT_IN["combsum"], ())
        return alone.showing(min_score=None, rescore=None).fused(profile)

    def default_native_body(self, depth: int) -> Json:
        """Returns the body with which the cluster fuses a `query` and a `knn` in its default way, down to a depth."""
        search, engine = self.search, self.index.engine
        legs = tuple(replace(leg, query=knn.deepened(leg.query, depth)[0]) for leg in search.legs)
        # An engine with a `knn` section would only add up the two scores, which is not its fusion.
        kind = "rrf" if engine.has_knn_section else search.root.kind
        root = replace(search.root, kind=kind, children=legs, window=max(depth, search.view.size))
        return native_body(engine, replace(search, root=root), self.index.pipeline)

    def native_body(self) -> Json:
        """Returns the body with which the cluster fuses this search by itself."""
        if self.cluster_lacks:
            raise self.cluster_lacks
        return native_body(self.index.engine, self.search, self.index.pipeline)

    @property
    def cluster_lacks(self) -> EsfusionError | None:
        """Why the cluster cannot run this search by itself, if its vectors are only in a vector index."""
        lacking = [name for name in self.index.vector_indices if self.index.fields.lacking[name]]
        return only_in_vector_index(lacking[0]) if lacking else None

    def record(self, depth: int, documents: Documents) -> Plan[Recording]:
        """Returns the legs down to a depth, on which any profile can be scored."""
        uncut = read_profile({"floor": "none", "loosen": True}, BUILT_IN, BUILT_IN["combsum"], ())
        return record_job(self._job(replace(uncut, depth=depth)), documents)

    def shows_fused_list(self) -> bool:
        """Tells whether the page is the start of the fused list, with nothing applied to it after fusion."""
        search = self._job(BUILT_IN["auto"]).search
        after_fusion = search.view.features & _AFTER_FUSION or self.index.pipeline.definition.get("response_processors")
        return not (after_fusion or search.boosts or search.root.is_stage or search.root.min_score)

    def _job(self, profile: Profile) -> Job:
        return make_job(self.search, profile, self.index, self.config, self.rule)


def prepare(call: Call, body: Json) -> Plan[Prepared]:
    """Reads a body as the proxy would. A text search under a rule with an embedder gains its kNN leg."""
    call = yield from call.with_covered_fields()
    request = call.parse(read_body(dumps(body), call.params, call.headers, call.config.limits) or Body({}, b"{}"))
    search, index, vectors = yield from look_up_index(call, request)
    yield from vectors.require()
    if vectors.made:  # what takes the search apart gets numbers in their place
        search = call.parse(request.given, index.pipeline.enrichers, vectors.of).search or search
    return Prepared(hiding_vectors(search, index), index, call.config, request.rule)


def answered(call: Call, body: Json) -> Plan[Reply]:
    """Returns the reply that an application gets, apart from any experiment. Its header tells what became of it."""
    call, raw = replace(call, config=replace(call.config, experiments={})), dumps(body)
    plan = plan_search(call, raw)
    answer = (yield from plan) if plan else call.forward_unread(raw)
    return (yield from search_as_it_is(call, answer)) if isinstance(answer, Forwarded) else answer


def served(call: Call, body: Json, fusion: Any) -> Plan[Json]:
    """Returns the response to a search that chooses this `fusion`, and so is never forwarded because fusion failed."""
    reply = yield from answered(call, body | {"fusion": fusion})
    if not reply.ok:
        raise Refused(reply)
    return _decoded(reply.body)


def shortfall(reply: Reply) -> str | None:
    """Says why a reply is not the ranking that its profile stands for, or returns None if it is."""
    if not reply.ok:
        return str(reply.cause["reason"])
    kind, reason = outcome_in(reply)
    if (gap := gap_in(reply.body)) or kind != "degraded":
        return gap
    causes = [cause["reason"] for cause in reply.body.get("fusion", {}).get("errors", {}).values()]
    return ": ".join([f"it was degraded, since {DEGRADED[reason]}", *causes[:1]])


def reply_of(plan: Plan[Json]) -> Plan[Reply]:
    """Runs a plan for a caller that reports an error instead of stopping at it."""
    try:
        return Reply(200, (yield from plan))
    except (EsfusionError, Refused) as error:
        return as_reply(error)


def _decoded(response: Json) -> Json:
    """Parses the documents' sources, which a search leaves as bytes for a driver to pass on."""
    decoded: Json = loads(dumps(response))
    return decoded
