"""Runs every query through every arm, and sums up. Only a few numbers are kept for each query."""

import heapq
import math
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeAlias

from esfusion.config.fitted_on import share_fitted_on
from esfusion.errors import EsfusionError
from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.compare.diagnoses import Diagnoses
from esfusion.relevance.compare.verdict import Comparison, Summary
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.naming import judged_names, name_of
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.serving import Answer
from esfusion.stats.metrics import METRICS, measure, overlap, rank_biased_overlap
from esfusion.stats.paired import corrected, difference, interval
from esfusion.wire import Json

WARM_UP = 10  # queries at least. A long run takes one in ten, up to 100
MOST_DIFFERENT = 5


@dataclass(frozen=True)
class Result:
    """One query in every arm."""

    query: Query
    grades: Mapping[str, float]
    answers: Mapping[str, Answer]
    # The deciding metric, or without judgments the RBO with the baseline. None where a failed search leaves none.
    values: Mapping[str, float | None]


Listener: TypeAlias = Callable[[Result], None]


class _Series:
    """One arm's figures, query by query."""

    def __init__(self) -> None:
        self.values: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.times = array("d")
        self.compared: list[int] = []  # the places of the queries that both it and the baseline answered

    def add(self, answer: Answer, baseline: Answer, grades: Mapping[str, float] | None, cutoff: int) -> None:
        if not answer.error:
            self.times.append(answer.milliseconds)
        if not (answer.error or baseline.error):
            self.compared.append(len(self.values.get("RBO", ())))
        values = {} if grades is None else measure(judged_names(answer.hits, grades), grades, cutoff)
        tops = [[name_of(hit.index_name, hit.id) for hit in each.hits[:cutoff]] for each in (baseline, answer)]
        for key, value in (values | {"Overlap": overlap(*tops), "RBO": rank_biased_overlap(*tops)}).items():
            self.values[key].append(value)

    def counted(self, key: str) -> Sequence[float]:
        """Returns the values that make a mean. A failed search scores 0, but is neither alike nor different."""
        return self.values[key] if key in METRICS else self.at(self.compared, key) or [0.0]

    def at(self, places: Iterable[int], key: str) -> list[float]:
        return [self.values[key][place] for place in places]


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
    cutoff, judged, baseline = arms.searches.size, bool(dataset.judgments), arms.names[0]
    metric = metric if judged else "RBO"
    shuffler = random.Random(seed)
    queries = shuffler.sample(dataset.queries, len(dataset.queries))
    _warm_up(arms, queries[: max(WARM_UP, min(100, len(queries) // 10))])
    series = {name: _Series() for name in arms.names}
    diagnoses = Diagnoses(arms, dataset.judgments, cutoff)

    for done, query in enumerate(queries, start=1):
        answers = {name: arms.answer(name, query) for name in shuffler.sample(arms.names, len(arms.names))}
        grades, values = dataset.judgments.get(query.id, {}), dict[str, float | None]()
        for name, answer in answers.items():
            series[name].add(answer, answers[baseline], grades if judged else None, cutoff)
            has_none = answer.error or (not judged and answers[baseline].error)
            values[name] = None if has_none else series[name].values[metric][-1]
        diagnoses.see(query, answers)
        for listener in listeners:
            listener(Result(query, grades, answers, values))
        progress(done, len(queries))

    summaries = _summaries(arms, series, metric, queries)
    rivals = list(arms.profiles)[1:] or arms.names[1:]
    return Comparison(
        index=arms.index,
        queries=len(queries),
        judged=judged,
        metric=f"{metric}@{cutoff}",
        profiles={name: summaries[name] for name in arms.profiles},
        legs={name: summary for name, summary in summaries.items() if name not in arms.profiles},
        most_different=_most_different({name: series[name] for name in rivals}, queries),
        diagnoses=[*dataset.notes, *diagnoses.findings(queries)],
        seed=seed,
    )


def _summaries(arms: Arms, series: Mapping[str, _Series], metric: str, queries: Sequence[Query]) -> dict[str, Summary]:
    (_, baseline), *others = series.items()
    tested = {name: each for name, each in others if metric in METRICS and each.compared}
    both = {name: (baseline.at(each.compared, metric), each.at(each.compared, metric)) for name, each in tested.items()}
    differences = corrected({name: difference(*pair) for name, pair in both.items()})
    texts = [query.text for query in queries]
    return {
        name: Summary(
            means={f"{key}@{arms.searches.size}": fmean(each.counted(key)) for key in each.values},
            interval=interval(each.counted(metric))[1:],
            p50_ms=_percentile(each.times, 0.5),
            p95_ms=_percentile(each.times, 0.95),
            failed=len(queries) - len(each.times),
            compared=len(each.compared),
            difference=differences.get(name),
            fitted_share=share_fitted_on(arms.profiles[name].fitted_on, texts) if name in arms.profiles else 0.0,
        )
        for name, each in series.items()
    }


def _most_different(rivals: Mapping[str, _Series], queries: Sequence[Query]) -> list[Json]:
    """Returns the lowest RBOs with the baseline, each with its query and its arm."""
    lowest: dict[int, tuple[float, str, int, str]] = {}
    for name, each in rivals.items():
        for place in each.compared:
            found = each.values["RBO"][place], queries[place].text, place, name
            lowest[place] = min(found, lowest.get(place, found))
    worst = (found for found in heapq.nsmallest(MOST_DIFFERENT, lowest.values()) if not math.isclose(found[0], 1))
    return [{"id": queries[place].id, "text": text, "arm": name, "RBO": value} for value, text, place, name in worst]


def _warm_up(arms: Arms, queries: Sequence[Query]) -> None:
    """Runs a few untimed searches, and raises if an arm answers none. A score of 0 would hide a wrong setup."""
    for name in arms.names:
        errors = [arms.answer(name, query).error for query in queries]
        if all(errors):
            raise EsfusionError(f"{name} answers none of the first {len(queries)} queries: {errors[0]}")


def _percentile(values: Sequence[float], share: float) -> float | None:
    return round(sorted(values)[math.ceil(share * len(values)) - 1], 2) if values else None
