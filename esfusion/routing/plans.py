"""Plans for the commands and the playground, which take a search apart or run it under a profile of their own.

Each raises `EsfusionError` or `Refused` where a served search would answer with an error or be forwarded.
"""

from dataclasses import dataclass, replace

from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.engines.identify import engine_of
from esfusion.errors import EsfusionError
from esfusion.ranking.recording import Documents, Recording
from esfusion.routing.asked import read_request
from esfusion.routing.call import Call
from esfusion.routing.recognize import recognize
from esfusion.search.job import Job, Target, make_job
from esfusion.search.pipelines import FoundPipeline, find_pipeline, native_body
from esfusion.search.plan import run_job
from esfusion.search.record import record_job
from esfusion.syntax.tree import Compound, HybridSearch, Leg
from esfusion.wire import Json, Plan, dumps


@dataclass(frozen=True, slots=True)
class Prepared:
    """A hybrid search with its query vectors made and its pipeline found."""

    target: Target
    search: HybridSearch
    pipeline: FoundPipeline

    def fused(self, profile: Profile) -> Plan[Json]:
        """Returns the response under a profile."""
        return (yield from run_job((yield from self._job(profile))))

    def leg_alone(self, leg: Leg, depth: int) -> Plan[Json]:
        """Returns one leg's own order and scores, with all the filters that a fused search would give it."""
        settings = {"method": "combsum", "normalize": "none", "weights": [1], "depth": depth}
        body = {key: value for key, value in self.search.body.items() if key not in ("min_score", "rescore")}
        search = HybridSearch(Compound("sum", (leg,)), body, self.search.params, self.search.pipeline)
        return replace(self, search=search).fused(read_profile(settings, BUILT_IN, BUILT_IN["combsum"], ()))

    def native_body(self) -> Json:
        """Returns the body with which the cluster fuses this search by itself."""
        return native_body(self.target.engine, self.search, self.pipeline)

    def record(self, depth: int, documents: Documents) -> Plan[Recording]:
        """Returns the legs down to a depth, on which any profile can be scored."""
        job = yield from self._job(replace(BUILT_IN["combsum"], depth=depth))
        return (yield from record_job(job, documents))

    def _job(self, profile: Profile) -> Plan[Job]:
        return make_job(self.target, self.search, profile, self.pipeline)


def prepare(call: Call, body: Json) -> Plan[Prepared]:
    """Reads a body as the proxy would. A text search under a rule with an embedder gains its kNN leg."""
    found = recognize(call, dumps(body))
    if not (found and found.syntax):
        raise EsfusionError("this is not a hybrid search, nor a text search under a rule with an embedder")
    asked = read_request(call, found)
    search = asked.search
    if asked.vectors:
        yield from asked.vectors.permit(call.target, call.params)
        yield from asked.vectors.require()
    engine = yield from engine_of(call.facts)
    pipeline = yield from find_pipeline(engine, call.facts, search, call.config, call.rule)
    return Prepared(Target(engine, call.facts, call.config.limits), search, pipeline)
