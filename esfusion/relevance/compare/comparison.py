"""Runs every query through every arm, and sums up. Only a few numbers are kept for each query."""

import heapq
import math
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TypeAlias

from esfusion.errors import EsfusionError
from esfusion.relevance.compare.arms import Answer, Arms
from esfusion.relevance.compare.diagnoses import Diagnoses
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.queries import Query
from esfusion.stats.metrics import METRICS, measure, overlap, rank_biased_overlap
from esfusion.stats.paired import Difference, against, interval, shown_p
from esfusion.wire import Json

WARM_UP = 10  # queries at least. A long run takes one in ten, up to 100
MOST_DIFFERENT = 5


@dataclass(frozen=True)
class Result:
    """One query in every arm."""

    query: Query
    grades: Mapping[str, float]
    answers: Mapping[str, Answer]
    values: Mapping[str, float]  # the deciding metric, or without judgments the RBO with the baseline


Listener: TypeAlias = Callable[[Result], None]


@dataclass(frozen=True)
class Summary:
    """One arm."""

    means: dict[str, float]  # by labels such as nDCG@10
    interval: tuple[float, float]  # of the deciding metric
    p50_ms: float | None
    p95_ms: float | None
    failed: int
    difference: Difference | None  # from the baseline, with judgments


@dataclass(frozen=True)
class Comparison:
    index: str
    queries: int
    judged: bool
    metric: str  # the label of the deciding one
    profiles: dict[str, Summary]  # the first is the baseline
    legs: dict[str, Summary]
    most_different: list[Json]
    diagnoses: list[str]
    seed: int

    @property
    def baseline(self) -> str:
        return next(iter(self.profiles))

    @property
    def arms(self) -> dict[str, Summary]:
        return self.profiles | self.legs

    @property
    def rival(self) -> str:
        """The arm that the verdict is about: the best one, or without judgments the most different."""
        rivals = dict(list(self.profiles.items())[1:]) or dict(self.legs)
        if not self.judged:
            return min(rivals, key=lambda name: rivals[name].means[self.metric])
        # A leg that beats every profile is the news, and otherwise the profiles are.
        best = max(arm.means[self.metric] for arm in self.profiles.values())
        rivals |= {name: leg for name, leg in self.legs.items() if leg.means[self.metric] > best and _wins(leg)}
        return max(rivals, key=lambda name: (_wins(rivals[name]), rivals[name].means[self.metric]))

    @property
    def verdict(self) -> str:
        name = self.rival
        found = self.arms[name].difference
        if found is None:
            shared = self.arms[name].means[self.metric.replace("RBO", "Overlap")]
            return (
                f"{name} shares {shared:.0%} of its hits with {self.baseline}; only judgments can say which is better."
            )
        if found.significant:
            claim = f"{name} is {'better' if found.mean > 0 else 'worse'} than {self.baseline}"
        else:
            claim = f"These queries do not show that {name} differs from {self.baseline}"
        p = shown_p(found.p)
        failures = self.arms[name].failed + self.profiles[self.baseline].failed
        return (
            f"{claim}: {self.metric} {found.mean:+.4f} (95% interval {found.low:+.4f} to {found.high:+.4f}, corrected "
            f"{p}, n = {self.queries:,}){f', but {failures:,} of their searches failed' if failures else ''}."
        )

    def below(self, least: float) -> list[str]:
        """Returns the profiles on trial that score less. The baseline is on trial only if it is alone."""
        names = list(self.profiles)[1:] or [self.baseline]
        return [name for name in names if self.profiles[name].means[self.metric] < least]

    def as_json(self) -> Json:
        def flat(arms: Mapping[str, Summary]) -> Json:
            return {
                name: arm.means | {key: value for key, value in asdict(arm).items() if key != "means"}
                for name, arm in arms.items()
            }

        parts = {"profiles": flat(self.profiles), "legs": flat(self.legs)}
        return {"verdict": self.verdict, "baseline": self.baseline, "rival": self.rival} | asdict(self) | parts


def _wins(arm: Summary) -> bool:
    return arm.difference is not None and arm.difference.significant and arm.difference.mean > 0


def compare(
    arms: Arms,
    dataset: Dataset,
    *,
    metric: str = METRICS[0],
    seed: int = 0,
    listeners: Sequence[Listener] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Runs every query through every arm.

    Searches go one at a time, in a shuffled order of queries and of arms, so that no arm warms another's cache more.
    """
    cutoff = arms.searches.size
    shuffler = random.Random(seed)
    queries = shuffler.sample(dataset.queries, len(dataset.queries))
    _warm_up(arms, queries[: max(WARM_UP, min(100, len(queries) // 10))])
    metric, baseline = metric if dataset.judgments else "RBO", arms.names[0]
    series: dict[str, dict[str, array[float]]] = {name: defaultdict(lambda: array("d")) for name in arms.names}
    times = {name: array("d") for name in arms.names}
    diagnoses = Diagnoses(arms, dataset.judgments, cutoff)

    for done, query in enumerate(queries, start=1):
        answers = {name: arms.answer(name, query) for name in shuffler.sample(arms.names, len(arms.names))}
        grades, base = dataset.judgments.get(query.id, {}), answers[baseline].ids[:cutoff]
        for name, answer in answers.items():
            top = answer.ids[:cutoff]
            values = measure(top, grades, cutoff) if dataset.judgments else {}
            values |= {"Overlap": overlap(base, top), "RBO": rank_biased_overlap(base, top)}
            for key, value in values.items():
                series[name][key].append(value)
            if not answer.error:
                times[name].append(answer.milliseconds)
        diagnoses.see(query, answers)
        for listener in listeners:
            listener(Result(query, grades, answers, {name: series[name][metric][-1] for name in arms.names}))
        progress(done, len(queries))

    others = {name: series[name][metric] for name in arms.names[1:]}
    differences = against(series[baseline][metric], others) if dataset.judgments else {}
    summaries = {
        name: Summary(
            means={f"{key}@{cutoff}": fmean(values) for key, values in series[name].items()},
            interval=interval(series[name][metric])[1:],
            p50_ms=_percentile(times[name], 0.5),
            p95_ms=_percentile(times[name], 0.95),
            failed=len(queries) - len(times[name]),
            difference=differences.get(name),
        )
        for name in arms.names
    }
    rivals = list(arms.profiles)[1:] or arms.legs
    apart = (
        min((series[name]["RBO"][n], query.text, query.id, name) for name in rivals) for n, query in enumerate(queries)
    )
    return Comparison(
        index=arms.index,
        queries=len(queries),
        judged=bool(dataset.judgments),
        metric=f"{metric}@{cutoff}",
        profiles={name: summaries[name] for name in arms.profiles},
        legs={name: summaries[name] for name in arms.legs},
        most_different=[
            {"id": id_, "text": text, "arm": name, "RBO": value}
            for value, text, id_, name in heapq.nsmallest(MOST_DIFFERENT, apart)
            if not math.isclose(value, 1)
        ],
        diagnoses=[*dataset.notes, *diagnoses.findings(queries)],
        seed=seed,
    )


def _warm_up(arms: Arms, queries: Sequence[Query]) -> None:
    """Runs a few untimed searches, and raises if an arm answers none. A score of 0 would hide a wrong setup."""
    for name in arms.names:
        errors = [arms.answer(name, query).error for query in queries]
        if all(errors):
            raise EsfusionError(f"{name} answers none of the first {len(queries)} queries: {errors[0]}")


def _percentile(values: Sequence[float], share: float) -> float | None:
    return round(sorted(values)[math.ceil(share * len(values)) - 1], 2) if values else None
