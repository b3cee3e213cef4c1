"""Retrieves each query's legs once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from esfusion.clients.cluster import Cluster
from esfusion.errors import EsfusionError
from esfusion.fusion.fitted import LegScores
from esfusion.fusion.normalize import REACH
from esfusion.ranking.recording import Documents, Recording
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Searches
from esfusion.routing.plans import Prepared, prepare
from esfusion.syntax import read_search, syntax_of
from esfusion.wire import Json

Progress = Callable[[int, int], None]
DEPTH = 100
_KEPT_BEST, _QUANTILES = 200, 81


@dataclass(frozen=True)
class Recorder:
    cluster: Cluster
    index: str
    searches: Searches

    def body(self, query: Query) -> Json:
        body = self.searches.body(query)
        root = read_search(syntax_of(body, {}) or "", body, {}).root
        later = {
            "collapse": "collapse" in body,
            "min_score": "min_score" in body or root.min_score,
            root.kind: root.is_stage,
        }
        for key, present in later.items():
            if present:
                raise EsfusionError(
                    f"take [{key}] out of the template: it applies after the fusion that is being fitted"
                )
        return body

    def prepared(self, query: Query) -> Prepared:
        return self.cluster.run(prepare(self.cluster.fuser.call(self.index), self.body(query)))

    def record(self, queries: Sequence[Query], documents: Documents, progress: Progress) -> list[Recording]:
        recordings = []
        for query in queries:
            recording = self.cluster.run(self.prepared(query).record(DEPTH, documents))
            recordings.append(recording)
            if (ours := leg_ids(recording)) != (first := leg_ids(recordings[0])):
                raise EsfusionError(f"the searches must have the same legs, but have {first} and {ours}")
            progress(len(recordings), len(queries))
        if not any(child.scores for recording in recordings for child in recording.children):
            raise EsfusionError(f"no query finds anything in {self.index}")
        return recordings


def leg_ids(recording: Recording) -> list[str]:
    return [leg.id for leg in recording.legs]


def best_scores(recordings: Sequence[Recording]) -> dict[str, list[float]]:
    return {
        leg: [next(iter(recording.children[at].scores.values()), 0.0) for recording in recordings]
        for at, leg in enumerate(leg_ids(recordings[0]))
    }


def leg_scores(recordings: Sequence[Recording]) -> dict[str, LegScores]:
    shares = [NormalDist().cdf(z) for z in np.linspace(-REACH, REACH, _QUANTILES)]
    found = {}
    for at, (leg, best) in enumerate(best_scores(recordings).items()):
        scores = np.array(
            [score for recording in recordings for score in recording.children[at].scores.values()] or [0]
        )
        thinned = np.quantile(best, np.linspace(0, 1, max(2, min(len(best), _KEPT_BEST))), method="nearest")
        # Of equal scores the deviation is rounding noise, which would blow up the least change in them.
        deviation = float(scores.std()) if np.ptp(scores) else 1.0
        quantiles = np.quantile(scores, shares).tolist()
        found[leg] = LegScores(thinned.tolist(), len(best), float(scores.mean()), deviation, quantiles)
    return dict(sorted(found.items()))
