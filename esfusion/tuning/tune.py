"""Decides, on held-out queries, whether anything beats `auto`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from esfusion.stats.significance import Difference, difference, interval
from esfusion.tuning.record import Progress, require_relevant_hits
from esfusion.tuning.study import AUTO, LEARNED, Choice, Places, Scores, Study
from esfusion.wire import Json

FOLDS = 5
_ONE_WEIGHT = "one weight"
_PER_QUERY = "weights for each query"
FEWEST = 10  # queries, for one weight to be fitted
FEWEST_FOR_SETTINGS = 30
FEWEST_FOR_A_MODEL = 60
# A fit replaces a simpler one only if its held-out gain is at least this, and significant.
LEAST_GAIN = 0.003
_LEAST_CHANGE = 1.2  # a smaller factor on one weight, up or down, is not worth a profile


@dataclass(frozen=True)
class FitScore:
    """One way to fit, cross-validated."""

    name: str
    score: tuple[float, float, float]  # the mean, and its 95% interval
    against: str | None = None
    gain: Difference | None = None
    accepted: bool = False


@dataclass(frozen=True)
class TuningResult:
    choice: Choice
    name: str
    attempts: list[FitScore]
    scores: list[float]  # of the choice, on each query while it was held out
    summary: str  # what the choice is, and why

    @property
    def is_fitted(self) -> bool:
        return self.name != self.attempts[0].name


def folds_of(places: Places, seed: int) -> list[tuple[Places, Places]]:
    """Pairs of queries to fit on and queries to hold out."""
    parts = np.array_split(np.random.default_rng(seed).permutation(places), FOLDS)
    return [(np.setdiff1d(places, part), part) for part in parts if len(part)]


def tune(
    study: Study,
    places: Places,
    seed: int = 0,
    allowed: Callable[[Json], bool] = lambda settings: True,
    progress: Progress = lambda done, total: None,
) -> TuningResult:
    """Chooses a profile by cross-validation. `allowed` says whether settings are within the latency budget."""
    require_relevant_hits(study.recordings, study.grades)
    grid = [settings for settings in study.grid() if allowed(settings)]
    baseline, name = (AUTO, "auto") if allowed(AUTO) else (_most_like_auto(grid), "auto cut down to the budget")
    folds, count = folds_of(places, seed), len(places)
    order = np.concatenate([held_out for _, held_out in folds])
    best, best_scores = Choice(baseline), study.score(Choice(baseline), order)
    attempts = [FitScore(name, interval(best_scores.tolist()))]

    def in_order(scores: Scores) -> list[float]:
        return [float(score) for _, score in sorted(zip(order, scores, strict=True))]

    if why := _why_not_to_fit(study, places, FEWEST if baseline is AUTO else FEWEST_FOR_SETTINGS):
        return TuningResult(
            Choice(baseline, failure=why), name, attempts, in_order(best_scores), f"Keeping {name}: {why}"
        )

    grid = grid if count >= FEWEST_FOR_SETTINGS else []
    steps, done = len(grid) + 4 * FOLDS, 0
    for done, settings in enumerate(grid, start=1):
        study.score(Choice(settings), places)
        progress(done, steps)

    ways: dict[str, Callable[[Places], Choice]] = {_ONE_WEIGHT: partial(_one_weight, study)} if baseline is AUTO else {}
    ways |= {"fixed settings": partial(study.fit_settings, allowed=allowed, baseline=baseline)} if grid else {}
    if count >= FEWEST_FOR_A_MODEL:
        # These start from the fixed weights that have won by then, which `name` holds.
        ways[_PER_QUERY] = lambda fitting: study.fit_weighting(
            fitting, ways[name](fitting) if name in ways else Choice(baseline)
        )
        if allowed(LEARNED):
            ways["learned"] = lambda fitting: study.fit_trees(fitting, seed) or Choice(baseline)
    to_beat = 0.0  # the best score so far, which weights for each query must beat even if it was not accepted
    for way, fit in ways.items():
        held_out = []
        for fitting, rest in folds:
            held_out.append(study.score(fit(fitting), rest))
            progress(done := done + 1, steps)
        scores = np.concatenate(held_out)
        gain = difference(best_scores.tolist(), scores.tolist())
        if way == _ONE_WEIGHT:  # it is shrunk toward auto, and so need not be significant
            accepted = gain.mean > 0 and fit(places).settings != AUTO
        else:
            accepted = gain.significant and gain.mean >= LEAST_GAIN and (way != _PER_QUERY or scores.mean() > to_beat)
        to_beat = max(to_beat, scores.mean())
        attempts.append(FitScore(way, interval(scores.tolist()), name, gain, accepted))
        if accepted:
            best, best_scores, name = fit(places), scores, way
    progress(steps, steps)
    return TuningResult(best, name, attempts, in_order(best_scores), _summary(study, places, name, attempts[0].name))


def _one_weight(study: Study, places: Places) -> Choice:
    leg, weight = study.fit_one_weight(places)
    is_a_change = max(weight.factor, 1 / weight.factor) >= _LEAST_CHANGE
    return Choice(study.weighted(leg, weight.factor) if is_a_change else AUTO)


def _most_like_auto(grid: list[Json]) -> Json:
    """Returns the settings most like auto, and not the best on these queries, which would be a fit of its own."""

    def likeness(settings: Json) -> tuple[bool, bool, int, int]:
        is_excess = settings.get("normalize") == "excess"
        return "weights" not in settings, is_excess, settings.get("refine", 0), settings["depth"]

    return max(grid, key=likeness)


def _why_not_to_fit(study: Study, places: Places, fewest: int) -> str | None:
    if len(places) < fewest:
        return f"{len(places)} judged queries are too few to tune on. It takes {fewest}."
    # So few queries cannot show much for sure, and move the weight only a little.
    if not study.a_leg_agrees(places, level=0.01 if len(places) >= FEWEST_FOR_SETTINGS else 0.2):
        return "no leg ranks the relevant documents first. Do the judgments belong to these queries and this index?"
    return None


def _summary(study: Study, places: Places, name: str, baseline: str) -> str:
    if name == baseline and len(places) < FEWEST_FOR_SETTINGS:
        return f"Keeping auto: these {len(places)} queries show no gain from weighing its legs otherwise."
    if name == baseline:
        return f"Keeping {name}: nothing that was fitted beats it on held-out queries."
    if name != _ONE_WEIGHT:
        return f"Using {name}: of the ways to fit, it does best on held-out queries."
    leg, weight = study.fit_one_weight(places)
    direction, chance = "more" if weight.factor > 1 else "less", min(weight.certainty, 0.99)
    change = f"{leg} counts {weight.factor:.2f} times as much as under auto"
    return f"Using one weight: {change}. It is {chance:.0%} likely that it should count {direction}."
