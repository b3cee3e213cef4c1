"""Asks an index what nonsense scores on it, with the rights of the caller whose search needs to know."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from esfusion.config.models import EmbedderSpec
from esfusion.engines.documents import BY_ID_WITHOUT_SEQUENCE
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.search.cutoff.nonsense import Shape, Vector, probe_vectors
from esfusion.search.report import Report
from esfusion.search.retrieval.legs import prepare_leg
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import all_of
from esfusion.syntax.tree import Leg
from esfusion.wire import Json, Plan, dumps

# The floor is the score of the third best of the 64 probes, which about 95% of nonsense does not pass.
_DECIDING = 3
# Far wider than a search's own, so that a probe's best hit seldom depends on how the graph was built.
_BEAM = 250
_AT_ONCE = 16  # leaves room in the cluster's queue
_SAME_SIZE = 0.02  # an index that has grown or shrunk by less than this share


@dataclass(frozen=True, slots=True)
class Measurement:
    """What the best probes scored on an index of some size."""

    deciding: Sequence[Vector]  # none if probes say nothing of this embedder
    scores: Sequence[float]
    documents: int
    made_at: float

    @property
    def floor(self) -> float | None:
        return min(self.scores, default=0.0) or None

    def agrees_with(self, other: "Measurement") -> bool:
        same_size = math.isclose(self.documents, other.documents, rel_tol=_SAME_SIZE)
        return same_size and self.scores == other.scores


class Prober:
    """Searches all that one caller may see of a target.

    The request's filters and routing are left out, so that narrowing a search never changes what is near.
    """

    def __init__(self, session: Session, embedder: EmbedderSpec, field: str, shape: Shape) -> None:
        job = session.job
        params: Mapping[str, str] = {
            key: value for key, value in job.params.items() if key in (*INDEX_OPTIONS, "search_pipeline")
        }
        body = {"pit": {"id": job.body["pit"].get("id")}} if "pit" in job.body else {}
        # With one checksum for all, every probe goes to the same copies of the shards.
        self._job = replace(job, search=replace(job.search, body=body, params=params), checksum=0, annotates_hits=False)
        self._attempt = session.attempt
        self._embedder, self._field, self._shape = embedder, field, shape

    @property
    def subject(self) -> Hashable:
        """What a measurement depends on, besides the target and the caller."""
        scope = dumps([sorted(self._job.params.items()), self._job.pipeline.filters])
        return self._embedder, self._field, self._shape, scope

    def measure(self) -> Plan[Measurement]:
        vectors = yield from probe_vectors(self._embedder, self._shape)
        if not vectors:
            return Measurement([], [], 0, math.inf)  # which no change to the index can outdate
        # Counted first, so that an index which grows meanwhile is measured again.
        (count,) = yield from self._send([self._counting()])
        scores: list[float] = []
        for start in range(0, len(vectors), _AT_ONCE):
            responses = yield from self._send((yield from self._searches(vectors[start : start + _AT_ONCE])))
            scores += map(_best_score, responses)
        best = sorted(range(len(vectors)), key=lambda probe: -scores[probe])[:_DECIDING]
        deciding = [vectors[probe] for probe in best]
        return Measurement(deciding, [scores[probe] for probe in best], _total(count), time.monotonic())

    def repeat(self, earlier: Measurement) -> Plan[Measurement]:
        """Runs only the probes that decided a measurement, in one trip. The floor can be no lower than theirs."""
        if not earlier.deciding:
            return earlier
        count, *responses = yield from self._send([self._counting(), *(yield from self._searches(earlier.deciding))])
        return replace(earlier, scores=list(map(_best_score, responses)), documents=_total(count))

    def _counting(self) -> SubSearch:
        body = {"size": 0, "track_total_hits": True, **self._job.inherit("pit")}
        return SubSearch(body | {"query": all_of({"match_all": {}}, *self._job.pipeline.filters)})

    def _searches(self, vectors: Sequence[Vector]) -> Plan[list[SubSearch]]:
        searches = []
        for vector in vectors:
            knn = {"field": self._field, "query_vector": vector, "k": _BEAM, "num_candidates": _BEAM}
            leg = Leg({"knn": knn}, section=True, filters=self._job.pipeline.filters)
            spec = yield from prepare_leg(self._job, leg, "probe", 1)
            searches.append(spec.to_search(self._job, BY_ID_WITHOUT_SEQUENCE))
        return searches

    def _send(self, searches: Sequence[SubSearch]) -> Plan[list[Json]]:
        # A session of their own keeps the probes out of the search's health and metrics.
        session = Session(self._job, self._attempt, None, Report(self._job.profile.name))
        return [session.health.accept(reply) for reply in (yield from session.send(searches))]


def _best_score(response: Json) -> float:
    return max((float(hit["_score"]) for hit in response["hits"]["hits"]), default=0.0)


def _total(response: Json) -> int:
    return int(response["hits"]["total"]["value"])
