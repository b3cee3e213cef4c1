"""Fits statistics that make scores comparable between queries, and a map from those to a chance of relevance."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from esfusion.errors import EsfusionError
from esfusion.fusion.fitted import FEWEST, FORMAT_VERSION, Fitted, Probability
from esfusion.pages.plots import Plot, Point, scatter
from esfusion.ranking.recording import Recording
from esfusion.relevance.inputs.judgments import grade_of
from esfusion.tuning.record import Grades, leg_ids, leg_scores, require_relevant_hits
from esfusion.tuning.study import Choice, Places
from esfusion.tuning.tune import folds_of
from esfusion.wire import Json

_FITTED_HITS, _JUDGED_HITS, _BINS = 20, 10, 10
_FEWEST_RELEVANT = 20


@dataclass(frozen=True)
class Reliability:
    """On held-out queries' first pages."""

    bins: list[tuple[float, float, int]]  # the mean chance that was given, the share that was relevant, the hits
    error: float  # expected calibration error
    brier: float
    brier_of_a_constant: float

    def plot(self) -> Plot:
        points = [Point(given, found, f"{count:,} hits") for given, found, count in self.bins]
        return scatter("Held-out hits, by their chance", "Chance given", "Share relevant", points, [(0, 0), (1, 1)])


def calibrate(
    recordings: Sequence[Recording], normalize: Json | str, grades: Grades | None, seed: int, admits: Json
) -> tuple[Choice, Reliability | None]:
    if len(recordings) < FEWEST:
        problem = f"{len(recordings)} queries are too few to calibrate on"
        raise EsfusionError(f"{problem}. It takes {FEWEST}, and a few hundred are better")
    for at, leg in enumerate(leg_ids(recordings[0])):
        if not any(recording.children[at].scores for recording in recordings):
            raise EsfusionError(f"the leg {leg} finds nothing for any query, so it has no scores to measure")
    # A hit that one leg missed must score the same whatever else was found, so its score there is completed.
    # It is a sum since a mean leaves out an empty leg, and finding nothing is evidence too.
    settings: Json = {"method": "combsum", "normalize": normalize, "complete": True, "depth": 50}
    everyone = np.arange(len(recordings))

    def statistics(places: Places) -> Fitted:
        return Fitted(FORMAT_VERSION, leg_scores([recordings[at] for at in places]))

    if grades is None:
        return Choice(settings, statistics(everyone)), None
    require_relevant_hits(recordings, grades)

    def hits(choice: Choice, places: Places, count: int) -> NDArray[np.float64]:
        profile = choice.profile(admits)
        ranked = ((at, islice(recordings[at].ranking(profile).items(), count)) for at in places)
        judged = [(score, grade_of(key, grades[at]) > 0) for at, best in ranked for key, score in best]
        return np.array(judged).reshape(-1, 2)

    def fit(places: Places) -> Choice:
        fitted = statistics(places)
        probability = _isotonic(hits(Choice(settings, fitted), places, _FITTED_HITS))
        return Choice(settings | {"probability": True}, replace(fitted, probability=probability))

    held_out = np.concatenate([hits(fit(fitting), rest, _JUDGED_HITS) for fitting, rest in folds_of(everyone, seed)])
    choice, reliability = fit(everyone), _reliability(*held_out.T)
    if reliability.brier >= reliability.brier_of_a_constant:
        why = "the scores predict relevance no better than a constant. Do the judgments belong to these queries?"
        choice = Choice(choice.settings, choice.fitted, why)
    return choice, reliability


def _isotonic(hits: NDArray[np.float64]) -> Probability:
    """Fits an isotonic regression to groups of hits (Zadrozny and Elkan 2002).

    Straight lines join the groups, so that scores stay apart.
    """
    if hits[:, 1].sum() < _FEWEST_RELEVANT:
        raise EsfusionError(f"fewer than {_FEWEST_RELEVANT} of the best hits are judged relevant. Judge more of them")
    hits = hits[np.argsort(hits[:, 0], kind="stable")]
    # Groups get smaller toward the top, where the chance changes fastest.
    edges = np.unique(len(hits) - np.geomspace(25, len(hits), 16).round().astype(int).clip(max=len(hits)))
    groups = [group for group in np.split(hits, edges) if len(group)]
    sizes = np.array([len(group) for group in groups])
    scores, shares = np.array([group.mean(axis=0) for group in groups]).T
    blocks = isotonic_regression(shares, weights=sizes).blocks
    spans = [slice(start, end) for start, end in pairwise(blocks)]
    xs, ys = ([float(np.average(each[span], weights=sizes[span])) for span in spans] for each in (scores, shares))
    return Probability([0.0, *xs], [0.0, *ys])


def _reliability(chances: NDArray[np.float64], relevant: NDArray[np.float64]) -> Reliability:
    place = np.minimum(chances * _BINS, _BINS - 1).astype(int)
    masks = (place == n for n in np.unique(place))
    bins = [(float(chances[each].mean()), float(relevant[each].mean()), int(each.sum())) for each in masks]
    error = sum(abs(given - found) * count for given, found, count in bins) / len(chances)
    return Reliability(bins, error, float(((chances - relevant) ** 2).mean()), float(relevant.var()))
