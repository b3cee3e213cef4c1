"""Runs the user's searches for a fit: records their legs, serves the pages that those cannot give, and times them."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from esfusion.clients.cluster import Cluster
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.errors import EsfusionError
from esfusion.fusion.fitted import LegScores
from esfusion.fusion.normalize import REACH
from esfusion.ranking.recording import Documents, Recording
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import grade_of, readable
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Searches
from esfusion.relevance.serving import Server
from esfusion.responses import gap_in
from esfusion.routing.plans import Prepared
from esfusion.wire import Json, Refused

Progress = Callable[[int, int], None]
Grades = Sequence[Mapping[str, float]]  # each query's
Key = tuple[str, str]  # a hit's index and id
DEPTH = 100
_KEPT_BEST, _QUANTILES = 200, 81
_WARM_UP, _TIMED = 5, 25


class Recorder:
    """Runs the user's searches of one index, for fitting a profile to them."""

    def __init__(self, cluster: Cluster, index: str, searches: Searches) -> None:
        self.cluster, self.index, self.searches = cluster, index, searches
        self._server = Server(cluster, index, searches)
        self.inherited = cluster.config.inherited_settings(index)
        # These decide which hits an added leg may bring.
        self.admits = {key: value for key, value in self.inherited.items() if key in ("floor", "loosen")}
        self.auto = {"profile": "auto", "vector_field": self.inherited.get("vector_field")}  # on the vectors in use

    def body(self, query: Query) -> Json:
        return self.searches.body(query)

    def prepared(self, query: Query) -> Prepared:
        try:
            return self._server.prepare(self.body(query), self.auto)
        except Refused as refusal:
            raise EsfusionError(refusal.reply.cause["reason"]) from None

    def why_unfused(self, query: Query) -> str | None:
        served = self._server.serve(self.body(query) | {"_source": False}, self.auto)
        if served.error:
            raise EsfusionError(f"the search for {query.text!r} failed: {served.error}")
        return served.forwarded

    def without_forwarded(self, dataset: Dataset, progress: Progress) -> Dataset:
        """Leaves out the text searches that gain no kNN leg, since no profile changes those."""
        kept, left_out = [], []
        for done, query in enumerate(dataset.queries, start=1):
            if self.searches.is_text(query) and (why := self.why_unfused(query)):
                left_out.append(f"{query.text!r}, since {why}")
            else:
                kept.append(query)
            progress(done, len(dataset.queries))
        if not kept:
            raise EsfusionError(f"the rule adds no kNN leg to any of the searches, such as that for {left_out[0]}")
        notes = [f"Left out for lack of a kNN leg: {len(left_out):,} queries, such as {why}." for why in left_out[:1]]
        return replace(dataset, queries=kept, notes=[*dataset.notes, *notes])

    def shows_fused_list(self, queries: Sequence[Query]) -> bool:
        """Tells whether recordings alone give the pages. They lack what a boost or a sort does after fusion."""
        own = [query for query in queries if query.body and self.searches.template is None]
        return all(self.prepared(query).shows_fused_list() for query in [queries[0], *own])

    def live(self, queries: Sequence[Query]) -> Callable[[Profile, int], list[Key]]:
        """Returns a function that has the cluster serve a profile, for the query at a place."""
        bare = [self.prepared(query).showing(_source=False) for query in queries]

        def serve(profile: Profile, place: int) -> list[Key]:
            response = self.cluster.run(bare[place].fused(profile))
            if gap := gap_in(response, self.index):
                raise EsfusionError(gap)
            return [(hit["_index"], hit["_id"]) for hit in response["hits"]["hits"]]

        return serve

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


def require_relevant_hits(recordings: Sequence[Recording], grades: Grades) -> None:
    relevant = next((readable(name) for each in grades for name, grade in each.items() if grade > 0), None)
    if relevant is None:
        raise EsfusionError("no document is judged relevant, so there is nothing to fit. That takes a grade above 0")
    found: list[Any] = [[key for child in each.children for key in child.scores] for each in recordings]
    if not any(grade_of(key, judged) > 0 for keys, judged in zip(found, grades, strict=True) for key in keys):
        hit = next((keys[0][1] for keys in found if keys), None)
        problem = "no search finds a document that is judged relevant, so there is nothing to fit"
        raise EsfusionError(f"{problem}. The judgments have ids such as {relevant!r}, and the hits such as {hit!r}")


def leg_ids(recording: Recording) -> list[str]:
    return [leg.id for leg in recording.legs]


def best_scores(recordings: Sequence[Recording]) -> dict[str, list[float]]:
    best = [[next(iter(child.scores.values()), 0.0) for child in recording.children] for recording in recordings]
    return {leg: [each[at] for each in best] for at, leg in enumerate(leg_ids(recordings[0]))}


def leg_scores(recordings: Sequence[Recording]) -> dict[str, LegScores]:
    shares = [NormalDist().cdf(z) for z in np.linspace(-REACH, REACH, _QUANTILES)]
    found = {}
    for at, (leg, best) in enumerate(best_scores(recordings).items()):
        lists = (recording.children[at].scores.values() for recording in recordings)
        scores = np.array(list(chain(*lists)) or [0])
        thinned = np.quantile(best, np.linspace(0, 1, max(2, min(len(best), _KEPT_BEST))), method="nearest")
        # Of equal scores the deviation is rounding noise, which would blow up the least change in them.
        deviation = float(scores.std()) if np.ptp(scores) else 1.0
        quantiles = np.quantile(scores, shares).tolist()
        found[leg] = LegScores(thinned.tolist(), len(best), float(scores.mean()), deviation, quantiles)
    return dict(sorted(found.items()))


class Workload(NamedTuple):
    depth: int
    refine: int
    weighs: bool

    def settings(self) -> Json:
        if self == workload_of({"profile": "auto"}):  # whose depth depends on the request
            return {"profile": "auto"}
        return {"profile": "auto", "depth": self.depth, "refine": self.refine, "weigh": self.weighs}


def workload_of(settings: Json) -> Workload:
    stated = {**BUILT_IN[settings.get("profile", "combsum")].stated, **settings}
    start = BUILT_IN["auto" if stated.get("weigh") else "combsum"]
    return Workload(stated.get("depth", start.depth), stated.get("refine", 0), stated.get("weigh", False))


def median_times(
    recorder: Recorder, queries: Sequence[Query], workloads: set[Workload], progress: Progress
) -> dict[Workload, float]:
    """Milliseconds, from shuffled searches."""
    times: dict[Workload, list[float]] = {workload: [] for workload in workloads}
    rng = random.Random(0)
    for done in range(1, _WARM_UP + _TIMED + 1):
        for workload in rng.sample(sorted(workloads), len(workloads)):
            body = recorder.body(rng.choice(queries)) | {"fusion": recorder.auto | workload.settings()}
            started = time.perf_counter()
            recorder.cluster.search(recorder.index, body)
            times[workload].append(time.perf_counter() - started)
        progress(done, _WARM_UP + _TIMED)
    return {workload: statistics.median(each[_WARM_UP:]) * 1000 for workload, each in times.items()}
