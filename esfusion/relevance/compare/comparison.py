"""Runs every query through every arm, and sums up. Only a few numbers are kept for each query."""

import heapq
import math
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import TypeAlias

from esfusion.config.stored import share_fitted_on
from esfusion.errors import EsfusionError
from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.compare.diagnoses import Diagnoses
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import given_grade, judged_names, name_of
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.serving import Answer
from esfusion.relevance.verdict import Contest, Scores, Verdict, decide, failures
from esfusion.stats.metrics import METRICS, measure, overlap, rank_biased_overlap
from esfusion.stats.significance import interval
from esfusion.wire import Json

WARM_UP = 10  # queries at least. A long run takes one in ten, up to 100
MOST_DIFFERENT = 5


@dataclass(frozen=True)
class Summary:
    """One arm. It is held against the baseline only on the queries that both answered."""

    means: dict[str, float]  # by labels such as nDCG@10
    interval: tuple[float, float]  # of the deciding metric
    p50_ms: float | None
    p95_ms: float | None
    failed: int
    compared: int  # the queries that both answered
    fitted_share: float  # the share of the queries that `tune` fitted it on


@dataclass(frozen=True)
class Comparison:
    index: str
    queries: int
    judged: bool
    metric: str  # the label of the deciding one
    profiles: dict[str, Summary]  # the first is the baseline
    legs: dict[str, Summary]
    verdict: Verdict
    most_different: list[Json]
    diagnoses: list[str]
    seed: int

    @property
    def baseline(self) -> str:
        return next(iter(self.profiles))

    @property
    def arms(self) -> dict[str, Summary]:
        return self.profiles | self.legs

    def table(self) -> list[list[str]]:
        """Returns each arm's means and times. With judgments, how alike the rankings are is beside the point."""
        unsaid = ("Overlap", "RBO") if self.judged else ()
        labels = [label for label in self.profiles[self.baseline].means if not label.startswith(unsaid)]
        top = f"Top {self.metric.partition('@')[2]}"
        rows = [[top, *(label.partition("@")[0] for label in labels), "p50 ms", "p95 ms", "Failed"]]
        for name, arm in self.arms.items():
            means = (f"{arm.means[label]:.{2 if 'Judged' in label else 4}f}" for label in labels)
            times = ("-" if ms is None else f"{ms:.1f}" for ms in (arm.p50_ms, arm.p95_ms))
            rows.append([name, *means, *times, f"{arm.failed:,}"])
        return rows

    def below(self, least: float) -> list[str]:
        """Returns the profiles on trial that score less. The baseline is on trial only if it is alone."""
        names = list(self.profiles)[1:] or [self.baseline]
        return [name for name in names if self.profiles[name].means[self.metric] < least]

    def as_json(self) -> Json:
        found = asdict(self)
        said = found.pop("verdict")
        standings = said.pop("standings")
        for part in ("profiles", "legs"):
            for name, arm in found[part].items():
                found[part][name] = arm.pop("means") | arm | {"difference": standings.get(name, {}).get("gain")}
        return {"verdict": str(self.verdict), "baseline": self.baseline, **said, **found}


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
        self.hits: list[int | None] = []  # how many each search found, or None if it failed
        self.lost: dict[int, int] = {}  # the baseline's hits that it lacks, at each place where both answered

    def add(self, answer: Answer, baseline: Answer, grades: Mapping[str, float] | None, cutoff: int) -> None:
        theirs, ours = ([name_of(*hit[:2]) for hit in each.hits[:cutoff]] for each in (baseline, answer))
        if not answer.error:
            self.times.append(answer.milliseconds)
        if not (answer.error or baseline.error):
            self.lost[len(self.hits)] = len(set(theirs) - set(ours))
        self.hits.append(None if answer.error else len(ours))
        values = {} if grades is None else measure(judged_names(answer.hits, grades), grades, cutoff)
        for key, value in (
            values | {"Overlap": overlap(theirs, ours), "RBO": rank_biased_overlap(theirs, ours)}
        ).items():
            self.values[key].append(value)

    def counted(self, key: str) -> Sequence[float]:
        """Returns the values that make a mean. A failed search scores 0, but is neither alike nor different."""
        return self.values[key] if key in METRICS else [self.values[key][place] for place in self.lost] or [0.0]

    def scores(self, key: str) -> Scores:
        return [None if count is None else value for count, value in zip(self.hits, self.values[key], strict=True)]


def compare(
    arms: Arms,
    dataset: Dataset,
    *,
    metric: str = METRICS[0],
    seed: int = 0,
    listeners: Sequence[Listener] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Runs every query through every arm. A sorted request also runs without its sort, if there are judgments.

    Searches go one at a time, in a shuffled order of queries and of arms, so that no arm warms another's cache more.
    """
    cutoff, judged, baseline = arms.searches.size, bool(dataset.judgments), arms.names[0]
    metric = metric if judged else "RBO"
    shuffler = random.Random(seed)
    queries = shuffler.sample(dataset.queries, len(dataset.queries))
    _warm_up(arms, queries[: max(WARM_UP, min(100, len(queries) // 10))])
    series, ranked = ({name: _Series() for name in arms.names} for _ in range(2))
    diagnoses, unsorted = Diagnoses(arms, dataset.judgments, cutoff), arms.unsorted(queries)

    def run(view: Arms, query: Query, into: Mapping[str, _Series]) -> dict[str, Answer]:
        answers = {name: view.answer(name, query) for name in shuffler.sample(arms.names, len(arms.names))}
        for name, answer in answers.items():
            into[name].add(answer, answers[baseline], dataset.judgments.get(query.id), cutoff)
        return answers

    for place, query in enumerate(queries):
        answers = run(arms, query, series)
        if unsorted and judged:
            run(unsorted, query, ranked)
        diagnoses.see(query, answers)
        has_value = {name: not answers[name].error if judged else place in each.lost for name, each in series.items()}
        values = {name: each.values[metric][-1] if has_value[name] else None for name, each in series.items()}
        for listener in listeners:
            listener(Result(query, dataset.judgments.get(query.id, {}), answers, values))
        progress(place + 1, len(queries))

    notes, label = [*dataset.notes, *diagnoses.findings(queries)], f"{metric}@{cutoff}"
    summaries = {name: _summary(arms, name, each, metric, queries) for name, each in series.items()}
    rivals = {name: series[name] for name in list(arms.profiles)[1:] or arms.names[1:]}
    legs = {name: summary for name, summary in summaries.items() if name not in arms.profiles}
    has_matches = [count != 0 for count in series[arms.words].hits] if arms.words else []
    if judged:
        scores, views = {name: each.scores(metric) for name, each in series.items()}, {}
        if unsorted:
            views[f"when sorted by {arms.sorted_by}"] = scores
            views["when ranked by relevance"] = {name: each.scores(metric) for name, each in ranked.items()}
        source = dataset.source
        if diagnoses.lacks_all_judged:
            source = source._replace(doubt="no judged document is in the index")
        shares = {name: summary.fitted_share for name, summary in summaries.items()}
        verdict = decide(Contest(label, scores, source, arms.today, list(legs), None, shares, has_matches, views))
    else:
        verdict = _likeness(series, list(arms.profiles), rivals, has_matches)
    profiles, different = (
        {name: summaries[name] for name in arms.profiles},
        _most_different(series[baseline], rivals, queries),
    )
    return Comparison(arms.index, len(queries), judged, label, profiles, legs, verdict, different, notes, seed)


def _summary(arms: Arms, name: str, series: _Series, metric: str, queries: Sequence[Query]) -> Summary:
    fitted_on = arms.profiles[name].fitted_on if name in arms.profiles else None
    return Summary(
        means={f"{key}@{arms.searches.size}": fmean(series.counted(key)) for key in series.values},
        interval=interval(series.counted(metric))[1:],
        p50_ms=_percentile(series.times, 0.5),
        p95_ms=_percentile(series.times, 0.95),
        failed=len(queries) - len(series.times),
        compared=len(series.lost),
        fitted_share=share_fitted_on(fitted_on, (query.text for query in queries)),
    )


def _likeness(
    series: Mapping[str, _Series], profiles: list[str], rivals: Mapping[str, _Series], has_matches: list[bool]
) -> Verdict:
    """Says what can be said without grades: how far the most different arm is from the baseline."""
    name = min(rivals, key=lambda name: fmean(rivals[name].counted("RBO")))
    rival, reasons = rivals[name], []
    shares = f"{name} shares {fmean(rival.counted('Overlap')):.0%} of its hits with {profiles[0]}"
    headline, *others = *failures({each: series[each].hits for each in profiles}), shares
    if without := [place for place, matches in enumerate(has_matches) if not matches]:
        alike = [rival.values["Overlap"][place] for place in rival.lost if has_matches[place]]
        found = sum(bool(rival.hits[place]) for place in without)
        reasons += [f"On the {len(alike):,} queries with matches today, it shares {fmean(alike):.0%}."] if alike else []
        reasons.append(f"Of the {len(without):,} queries without matches today, it finds hits for {found:,}.")
    advice = "There are no grades, and only judgments can say which is better. With --judge, a model gives them."
    return Verdict(headline, [*(f"{each}." for each in others), *reasons, advice], name)


def _most_different(baseline: _Series, rivals: Mapping[str, _Series], queries: Sequence[Query]) -> list[Json]:
    """Returns the queries that lose most of the baseline's hits, and then those that are most reordered."""
    worst: dict[int, tuple[int, float, str, int, str]] = {}
    for name, each in rivals.items():
        for place, lost in each.lost.items():
            if baseline.hits[place] and not math.isclose(alike := each.values["RBO"][place], 1):
                found = -lost, alike, queries[place].text, place, name
                worst[place] = min(found, worst.get(place, found))
    return [
        {"id": queries[place].id, "text": text, "arm": name, "RBO": alike, "lost": -lost}
        for lost, alike, text, place, name in heapq.nsmallest(MOST_DIFFERENT, worst.values())
    ]


def fully_graded(arms: Arms, dataset: Dataset) -> Dataset:
    """Leaves out the queries that find nothing, or have a hit without a grade, as the playground does."""
    kept = []
    for query in dataset.queries:
        hits = [hit for name in arms.names for hit in arms.answer(name, query).hits]
        if hits and all(given_grade(hit, dataset.judgments.get(query.id, {})) is not None for hit in hits):
            kept.append(query)
    if not kept:
        raise EsfusionError("--fully-graded leaves no query, since each has a hit without a grade")
    notes = [f"Left out as not fully graded: {len(dataset.queries) - len(kept):,} of {len(dataset.queries):,} queries."]
    judgments = {query.id: dataset.judgments[query.id] for query in kept}
    return replace(
        dataset, queries=kept, judgments=judgments, notes=dataset.notes + notes * (len(kept) < len(dataset.queries))
    )


def _warm_up(arms: Arms, queries: Sequence[Query]) -> None:
    """Runs a few untimed searches, and raises if an arm answers none. A score of 0 would hide a wrong setup."""
    for name in arms.names:
        errors = [arms.answer(name, query).error for query in queries]
        if all(errors):
            raise EsfusionError(f"{name} answers none of the first {len(queries)} queries: {errors[0]}")


def _percentile(values: Sequence[float], share: float) -> float | None:
    return round(sorted(values)[math.ceil(share * len(values)) - 1], 2) if values else None
