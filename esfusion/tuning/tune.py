"""Decides, on held-out queries, whether anything beats `auto`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from esfusion.stats.paired import Difference, difference, interval
from esfusion.tuning.record import Progress
from esfusion.tuning.study import AUTO, LEARNED, Choice, Places, Scores, Study
from esfusion.wire import Json

FOLDS = 5
FEWEST = 30  # queries, for anything to be fitted
FEWEST_FOR_A_MODEL = 60
# A fit replaces a simpler one only if its held-out gain is at least this, and significant.
LEAST_GAIN = 0.003


@dataclass(frozen=True)
class Attempt:
    """One way to fit, cross-validated."""

    name: str
    score: tuple[float, float, float]  # the mean, and its 95% interval
    against: str | None = None
    gain: Difference | None = None
    kept: bool = False


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    name: str
    attempts: list[Attempt]
    verdict: str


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
) -> Outcome:
    """Chooses a profile by cross-validation. `allowed` says whether settings are within the latency budget."""
    grid = [settings for settings in study.grid() if allowed(settings)]
    baseline, name = AUTO, "auto"
    if not allowed(AUTO):
        # The settings most like auto, and not the best on these queries, which would be a fit of its own.
        baseline = max(
            grid,
            key=lambda each: (
                "weights" not in each,
                each.get("normalize") == "excess",
                each.get("refine", 0),
                each["depth"],
            ),
        )
        name = "auto cut down to the budget"
    folds, count = folds_of(places, seed), len(places)
    order = np.concatenate([held_out for _, held_out in folds])
    best, best_scores = Choice(baseline), study.score(Choice(baseline), order)
    attempts = [Attempt(name, interval(best_scores.tolist()))]
    if count < FEWEST:
        return Outcome(
            best, name, attempts, f"Keeping {name}: {count} judged queries are too few to tune on. It takes {FEWEST}."
        )

    if not study.a_leg_agrees(places):
        why = "no leg ranks the relevant documents first. Do the judgments belong to these queries and this index?"
        return Outcome(best, name, attempts, f"Keeping {name}: {why}")

    steps, done = len(grid) + 3 * FOLDS, 0
    for done, settings in enumerate(grid, start=1):
        study.score(Choice(settings), places)
        progress(done, steps)

    def constant(fitting: Places) -> Choice:
        return study.fit_settings(fitting, allowed, baseline)

    def adaptive(fitting: Places) -> Choice:
        return study.fit_weighting(fitting, constant(fitting) if attempts[1].kept else Choice(baseline))

    ways: dict[str, Callable[[Places], Choice]] = {"fixed settings": constant}
    if count >= FEWEST_FOR_A_MODEL:
        ways["weights for each query"] = adaptive
        if allowed(LEARNED):
            ways["learned"] = lambda fitting: study.fit_trees(fitting, seed) or Choice(baseline)
    constant_scores: Scores = best_scores
    for way, fit in ways.items():
        held_out = []
        for fitting, rest in folds:
            held_out.append(study.score(fit(fitting), rest))
            progress(done := done + 1, steps)
        scores = np.concatenate(held_out)
        gain = difference(best_scores.tolist(), scores.tolist())
        constant_scores = scores if fit is constant else constant_scores
        kept = (
            gain.significant
            and gain.mean >= LEAST_GAIN
            and (fit is not adaptive or scores.mean() > constant_scores.mean())
        )
        attempts.append(Attempt(way, interval(scores.tolist()), name, gain, kept))
        if kept:
            best, best_scores, name = fit(places), scores, way
    progress(steps, steps)
    if name == attempts[0].name:
        return Outcome(best, name, attempts, f"Keeping {name}: nothing that was fitted beats it on held-out queries.")
    gain = difference(study.score(Choice(baseline), order).tolist(), best_scores.tolist())
    verdict = f"Using {name}: nDCG@{study.cutoff} {gain.mean:+.4f} over {attempts[0].name} on held-out queries"
    return Outcome(
        best, name, attempts, f"{verdict} (95% interval {gain.low:+.4f} to {gain.high:+.4f}, n = {count:,})."
    )
