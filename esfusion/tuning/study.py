"""Recorded queries with their judgments, on which profiles are scored and fitted."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esfusion.config import Config, Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.stored import Stored
from esfusion.errors import EsfusionError
from esfusion.fusion.adaptive import query_features
from esfusion.fusion.fitted import FORMAT_VERSION, Fitted, Trees, Weighting
from esfusion.fusion.learned import Column
from esfusion.ranking.fuse import words_of
from esfusion.ranking.recording import Recording
from esfusion.ranking.refine import number_at
from esfusion.relevance.inputs.judgments import grade_of, judged_names
from esfusion.stats.metrics import ndcg
from esfusion.stats.significance import difference
from esfusion.tuning.record import DEPTH, Key, leg_ids, leg_scores
from esfusion.wire import Json, dumps

FACTORS = tuple(2.0**power for power in range(-4, 5))
_LOGS = np.log(FACTORS)
_TO_PARABOLA = np.linalg.pinv(np.vander(_LOGS, 3))  # gives its bend, its slope and its height

_FLATTEST = -0.002
# A prior of this many queries with the usual spread, so that a few which happen to agree do not pass for certainty.
_QUERIES_ASSUMED = 3
Places = NDArray[np.intp]  # positions in the study's list of queries
Scores = NDArray[np.float64]

AUTO: Json = {"profile": "auto"}
LEARNED: Json = {"method": "learned", "normalize": "excess", "depth": DEPTH, "refine": 50}
# With the auto of a later release these would no longer mean what was measured, so they are spelled out.
_AUTO_SETTINGS = dict(BUILT_IN["auto"].stated)
_GRID_FACTORS = (0.0, 0.25, 0.5, 2.0, 4.0)  # on one leg's weight


class _Prior(NamedTuple):
    """What is usual for a coefficient, on the collections in the manual."""

    mean: float
    between_collections: float  # deviations
    between_queries: float


_SLOPE, _BEND = _Prior(0.0, 0.01, 0.04), _Prior(-0.007, 0.003, 0.015)


class Weight(NamedTuple):
    factor: float  # on the weight that `auto` gives the leg
    certainty: float  # the chance that the best factor is on this side of 1
    gain: float  # in nDCG, as expected


def fit_weight(scores: NDArray[np.float64]) -> Weight:
    """Returns the best guess at the factor. `scores` has a row for each query, with its nDCG at each of `FACTORS`.

    Each query's nDCG is taken to be a parabola in the log of the weight. Their mean parabola is shrunk toward one that
    peaks at `auto`'s own weight, and the more so the fewer the queries are and the more they disagree.
    """
    bends, slopes, _ = _TO_PARABOLA @ scores.T
    slope, bend = _posterior(slopes, _SLOPE), min(_posterior(bends, _BEND).mean, _FLATTEST)
    peak = float(np.clip(-slope.mean / (2 * bend), _LOGS[0], _LOGS[-1]))
    return Weight(math.exp(peak), max(slope.cdf(0), 1 - slope.cdf(0)), slope.mean * peak + bend * peak**2)


def _posterior(values: NDArray[np.float64], prior: _Prior) -> NormalDist:
    count = len(values)
    variance = (values.var() * count + _QUERIES_ASSUMED * prior.between_queries**2) / (count - 1 + _QUERIES_ASSUMED)
    trust = prior.between_collections**2 / (prior.between_collections**2 + variance / count)
    mean = prior.mean + trust * (values.mean() - prior.mean)
    return NormalDist(float(mean), math.sqrt(trust * variance / count))


@dataclass(frozen=True)
class Choice:
    """A profile's settings, and the file that they need."""

    settings: Json
    fitted: Fitted | None = None
    failure: str | None = None  # why the data gave no fit, in which case it must not replace a profile

    def profile(self, admits: Json | None = None) -> Profile:
        """Returns the profile, with the settings for added hits that it will be served with."""
        stored = {"fitted": Stored(self.fitted)} if self.fitted else {}
        return Config().profile(self.settings | stored | (admits or {}), BUILT_IN["auto"])

    def keeping(self, settings: Json) -> "Choice":
        """Returns the choice with these settings of the profile that it replaces."""
        return replace(self, settings=self.settings | settings)


class _FeatureRecorder(Stored):
    """A fitted file that is its own forest, to record the features that real trees would be given."""

    def __init__(self, fitted: Fitted, fields: Sequence[str]) -> None:
        super().__init__(fitted)
        self.fields = fields
        self.seen: tuple[list[Any], Mapping[str, Column]] = [], {}

    @property
    def forest(self) -> Any:
        return self

    def rescore(self, keys: Sequence[Hashable], columns: Mapping[str, Column]) -> dict[Hashable, float]:
        self.seen = list(keys), columns
        return dict.fromkeys(keys, 0.0)


def _scores_by_leg(recording: Recording) -> dict[str, Mapping[Hashable, float]]:
    return {leg.id: child.scores for leg, child in zip(recording.legs, recording.children, strict=True)}


@dataclass
class Study:
    recordings: Sequence[Recording]
    grades: Sequence[Mapping[str, float]]
    cutoff: int = 10
    fields: Sequence[str] = ()
    live: Callable[[Profile, int], Sequence[Key]] | None = None  # serves the pages, if the recordings cannot
    admits: Json | None = None  # what the profile in use says of the hits that an added leg may bring
    _scores: dict[bytes, Scores] = field(default_factory=dict)
    _examples: dict[int, Any] = field(default_factory=dict)

    def served(self, profile: Profile, place: int) -> list[str]:
        ranking = self.live(profile, place) if self.live else self.recordings[place].ranking(profile)
        return judged_names(islice(ranking, self.cutoff), self.grades[place])

    def score(self, choice: Choice, places: Places) -> Scores:
        """Returns each query's nDCG. Settings without a file are scored once on each."""
        if choice.fitted:
            return self._replay(choice, places)
        scores = self._scores.setdefault(dumps(choice.settings), np.full(len(self.recordings), np.nan))
        if len(unscored := places[np.isnan(scores[places])]):
            scores[unscored] = self._replay(choice, unscored)
        return scores[places]

    def _replay(self, choice: Choice, places: Places) -> Scores:
        profile = choice.profile(self.admits)
        return np.array([ndcg(self.served(profile, at), self.grades[at], self.cutoff) for at in places])

    def __post_init__(self) -> None:
        sources = self.recordings[0].documents.sources
        for name in self.fields:
            if all(number_at(source, name) is None for source in sources.values()):
                raise EsfusionError(f"no hit has a number in its `_source` at {name}")

    def a_leg_agrees(self, places: Places, level: float) -> bool:
        """Tells whether some leg has more of what is relevant in its first ten hits than in its others.

        If none has, the judgments are not about these queries, and a fit would learn to turn the legs over.
        """
        for leg in range(len(self.recordings[0].legs)):
            lists: list[Any] = [(self.recordings[at].children[leg].scores, self.grades[at]) for at in places]
            grades = [[max(grade_of(key, judged), 0) for key in keys] for keys, judged in lists]
            first, others = ([fmean(each[part] or [0]) for each in grades] for part in (slice(10), slice(10, None)))
            if (found := difference(others, first)).mean > 0 and found.p <= level:
                return True
        return False

    def weighted(self, leg: str, factor: float) -> Json:
        """Returns `auto` with one leg's weight changed."""
        first = self.recordings[0]
        stated = dict(zip(leg_ids(first), first.stated_weights or [1.0] * len(first.legs), strict=True))
        return _AUTO_SETTINGS | {"weights": stated | {leg: float(f"{stated[leg] * factor:.3g}")}}

    def fit_one_weight(self, places: Places) -> tuple[str, Weight]:
        """Returns the leg whose weight promises most from a change, and that change."""
        legs = leg_ids(self.recordings[0])
        fits = {}
        for leg in legs if len(legs) > 2 else legs[:1]:
            fits[leg] = fit_weight(np.array([self.score(Choice(self.weighted(leg, f)), places) for f in FACTORS]).T)
        return max(fits.items(), key=lambda fit: fit[1].gain)

    def grid(self) -> list[Json]:
        """Returns the settings to try.

        They are few enough that the best on some queries says something about others.
        """
        legs = leg_ids(self.recordings[0])
        # Of two legs only the ratio matters, so the second is only ever switched off.
        varied = legs if len(legs) > 2 else legs[:1]
        grid = [self.weighted(leg, factor) for leg in legs for factor in _GRID_FACTORS if leg in varied or not factor]
        reaches = (20, 0), (20, 20), (50, 0), (50, 20), (100, 0), (100, 30), (100, 50)
        grid += [_AUTO_SETTINGS | {"depth": depth, "refine": refine, "weigh": False} for depth, refine in reaches]
        grid += [_AUTO_SETTINGS | {"normalize": "zscore", "depth": 50, "weigh": False}]
        textbook: list[Json] = [{"method": "rrf", "k": k} for k in (10, 60)]
        textbook += [{"method": "combmnz", "normalize": "minmax"}]
        textbook += [{"method": "combsum", "normalize": name} for name in ("minmax", "zscore")]
        weights = [{}, *({"weights": self.weighted(leg, 2.0)["weights"]} for leg in legs)]
        grid += [method | {"depth": DEPTH} | each for method in textbook for each in weights]
        return grid + [method | {"depth": 20} for method in textbook[1:4:2]]

    def fit_settings(self, places: Places, allowed: Callable[[Json], bool], baseline: Json) -> Choice:
        """Returns the settings whose gain over the baseline is surest. Each gain counts less its standard error."""
        base, best, most = self.score(Choice(baseline), places), baseline, 0.0
        for settings in filter(allowed, self.grid()):
            gains = self.score(Choice(settings), places) - base
            if (sure := gains.mean() - gains.std() / math.sqrt(len(places))) > most:
                best, most = settings, sure
        return Choice(best)

    def fit_weighting(self, places: Places, constant: Choice) -> Choice:
        """Fits a ridge regression of what each query would gain from more of a leg than from less."""
        recordings = [self.recordings[at] for at in places]
        table = np.array([query_features(words_of(each.legs), _scores_by_leg(each)) for each in recordings])
        mean, spread = table.mean(axis=0), np.maximum(table.std(axis=0), 1e-9)
        standard, legs = (table - mean) / spread, leg_ids(recordings[0])
        weighting = Weighting({}, {})
        for leg in legs if len(legs) > 2 else legs[:1]:
            by = {factor: self.score(Choice(self.weighted(leg, factor)), places) for factor in (2.0, 4.0, 0.25, 0.5)}
            gains = (by[2.0] + by[4.0]) - (by[0.25] + by[0.5])
            slopes = np.linalg.solve(standard.T @ standard + 50 * np.eye(len(mean)), standard.T @ gains)
            # A typical query's factor is e^0.5 either way.
            slopes *= 0.5 / max((standard @ slopes).std(), 1e-9) / spread
            weighting.slopes[leg], weighting.intercepts[leg] = slopes.tolist(), float(-slopes @ mean)
        settings = _AUTO_SETTINGS if constant.settings == AUTO else constant.settings
        return Choice(settings, Fitted(FORMAT_VERSION, leg_scores(recordings), weighting=weighting))

    def fit_trees(self, places: Places, seed: int) -> Choice | None:
        """Fits the trees of `learned`, or returns None if no query has a relevant hit among its best."""
        from esfusion.tuning.trees import train

        legs = leg_scores([self.recordings[at] for at in places])
        no_trees = Fitted(FORMAT_VERSION, legs, Trees([], [], [], 0, [], [], [], [], []))
        for at in (at for at in places if at not in self._examples):
            recorder = _FeatureRecorder(no_trees, self.fields)
            self.recordings[at].ranking(Choice(LEARNED | {"fitted": recorder}).profile(self.admits))
            keys, columns = recorder.seen
            self._examples[at] = columns, [grade_of(key, self.grades[at]) for key in keys]
        examples = [each for at in places if max((each := self._examples[at])[1], default=0) > 0]
        if not examples:
            return None
        return Choice(LEARNED, Fitted(FORMAT_VERSION, legs, train(examples, self.fields, self.cutoff, seed)))
