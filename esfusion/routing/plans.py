"""Plans for the commands and the playground, which take a search apart or run it under a profile of their own.

Where a served search would answer with an error, a plan raises `EsfusionError` or `Refused`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.engines import knn
from esfusion.engines.identify import engine_of
from esfusion.errors import EsfusionError
from esfusion.ranking.recording import Documents, Recording
from esfusion.routing.asked import read_request
from esfusion.routing.call import Call, Forwarded, as_reply
from esfusion.routing.recognize import recognize
from esfusion.routing.single import plan_search
from esfusion.search.job import Job, Target, make_job
from esfusion.search.pipelines import FoundPipeline, find_pipeline, native_body
from esfusion.search.plan import run_job
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.record import record_job
from esfusion.syntax.tree import Compound, HybridSearch, Leg, legs_of
from esfusion.wire import Json, Plan, Refused, Reply, Request, ask, dumps, loads, path_to, together

_AFTER_FUSION = {"sort", "search_after", "collapse", "rescore", "min_score", "post_filter", "slice"}


class SideBySide(NamedTuple):
    """The responses of one search's legs, in the request's order, and of their fusions."""

    legs: list[Json]
    fused: list[Json]


@dataclass(frozen=True, slots=True)
class Prepared:
    """A hybrid search with its query vectors made and its pipeline found."""

    target: Target
    search: HybridSearch
    pipeline: FoundPipeline
    vectors: QueryVectors | None = None

    def fused(self, profile: Profile) -> Plan[Json]:
        """Returns the response under a profile."""
        job = yield from self._job(profile)
        return _decoded((yield from run_job(job, self.vectors)))

    def leg_alone(self, leg: Leg, depth: int) -> Plan[Json]:
        """Returns one leg's own order and scores, with all the filters that a fused search would give it."""
        settings = {"method": "combsum", "normalize": "none", "weights": [1], "floor": "none", "depth": depth}
        body = {key: value for key, value in self.search.body.items() if key not in ("min_score", "rescore")}
        search = HybridSearch(Compound("sum", (leg,)), body, self.search.params, self.search.pipeline)
        return replace(self, search=search).fused(read_profile(settings, BUILT_IN, BUILT_IN["combsum"], ()))

    def side_by_side(self, fusions: Sequence[Plan[Json]], depth: int) -> Plan[SideBySide]:
        """Runs each leg alone, down to a depth, in the same trips as these fusions of the search."""
        legs = [self.leg_alone(leg, depth) for leg in legs_of(self.search.root)]
        responses = yield from together([*fusions, *legs], len(fusions) + len(legs))
        return SideBySide(legs=responses[len(fusions) :], fused=responses[: len(fusions)])

    def default_native_body(self, depth: int) -> Json:
        """Returns the body with which the cluster fuses a `query` and a `knn` in its default way, down to a depth."""
        root = self.search.root
        legs = tuple(replace(leg, query=knn.deepened(leg.query, depth)[0]) for leg in legs_of(root))
        # An engine with a `knn` section would only add up the two scores, which is not its fusion.
        kind = "rrf" if self.target.engine.has_knn_section else root.kind
        root = replace(root, kind=kind, children=legs, window=max(depth, self.search.size()))
        return native_body(self.target.engine, replace(self.search, root=root), self.pipeline)

    def native_body(self) -> Json:
        """Returns the body with which the cluster fuses this search by itself."""
        return native_body(self.target.engine, self.search, self.pipeline)

    def record(self, depth: int, documents: Documents) -> Plan[Recording]:
        """Returns the legs down to a depth, on which any profile can be scored."""
        # The recording only marks the hits beyond the cut-off, since a profile may have none.
        uncut = read_profile({"floor": "none"}, BUILT_IN, BUILT_IN["combsum"], ())
        job = yield from self._job(replace(uncut, depth=depth))
        return (yield from record_job(job, documents, self.vectors))

    def shows_fused_list(self) -> Plan[bool]:
        """Tells whether the page is the start of the fused list, with nothing applied to it after fusion."""
        search = (yield from self._job(BUILT_IN["auto"])).search
        after_fusion = search.body.keys() & _AFTER_FUSION or self.pipeline.definition.get("response_processors")
        return not (after_fusion or search.boosts or search.root.is_stage or search.root.min_score)

    def _job(self, profile: Profile) -> Plan[Job]:
        return make_job(self.target, self.search, profile, self.pipeline)


def prepare(call: Call, body: Json) -> Plan[Prepared]:
    """Reads a body as the proxy would. A text search under a rule with an embedder gains its kNN leg."""
    found = recognize(call, dumps(body))
    if not (found and found.syntax):
        raise EsfusionError("this is not a hybrid search, nor a text search under a rule with an embedder")
    asked = read_request(call, found)
    engine = yield from engine_of(call.facts)
    pipeline = yield from find_pipeline(engine, call.facts, asked.search, call.config, call.rule)
    search = asked.under(pipeline).search
    if asked.vectors:
        yield from asked.vectors.permit(call.facts, call.params)
        yield from asked.vectors.require()
    return Prepared(
        Target(engine, call.facts, call.config.limits, asked.call.text_rule), search, pipeline, asked.vectors
    )


def served(call: Call, body: Json, fusion: Any) -> Plan[Json]:
    """Returns the response that an application gets if it chooses this `fusion`: a profile's name, or settings.

    A search that chooses its profile takes part in no experiment, and is never forwarded because fusion failed.
    """
    plan = plan_search(call, dumps(body | {"fusion": fusion}))
    assert plan  # a search with a `fusion` always concerns esfusion
    answer = yield from plan
    if isinstance(answer, Forwarded):
        answer = yield from ask(Request("POST", path_to(call.target, "_search"), answer.params, answer.body))
    if not answer.ok:
        raise Refused(answer)
    return _decoded(answer.body)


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
