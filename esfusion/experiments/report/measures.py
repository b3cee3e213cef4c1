"""What a split measures.

Keys are what was randomized, and one key's searches resemble each other. So each key gives one figure.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from esfusion.experiments.report.tally import CLICK, ENOUGH, found_nothing
from esfusion.experiments.visits import Visit
from esfusion.stats.paired import interval
from esfusion.stats.unpaired import Figures, cap_for
from esfusion.wire import Json

_ENOUGH_WITHOUT_RESULT = 10  # the usual condition for a test of shares. This one never names a winner
_LABELS = {
    "click_through": "click-through",
    "reciprocal_rank": "reciprocal rank",
    "no_result_share": "no-result share per key",
    "conversion": "{} rate",
    "value_per_key": "{} value per key",
}


def label(metric: str, event: str | None) -> str:
    return _LABELS[metric].format(event)


@dataclass(slots=True)
class KeyCounts:
    """What one key's searches add up to."""

    searches: int = 0
    failures: int = 0
    with_click: int = 0
    reciprocal_ranks: float = 0.0
    first_pages: int = 0
    no_results: int = 0
    events: dict[str, float] = field(default_factory=dict)  # the total value of each kind that it had

    def add(self, visit: Visit) -> None:
        self.searches += 1
        for run in visit.search.arms:
            self.failures += bool(run.failure)
            if (is_empty := found_nothing(visit.search, run)) is not None:
                self.first_pages += 1
                self.no_results += is_empty
        if visit.clicked:
            self.with_click += 1
            self.reciprocal_ranks += 1 / (visit.search.start + visit.clicked[0] + 1)
        for event, _ in visit.events:
            self.events[event.event] = self.events.get(event.event, 0.0) + (event.value or 0.0)


@dataclass(frozen=True)
class ArmMetric:
    metric: str
    event: str | None  # what the keys did: a click or a named event
    figures: Mapping[str, Figures]  # by arm
    active: int  # keys that did it, in all arms
    cap: float = 1.0  # no figure is larger

    @property
    def due(self) -> int:
        """The active keys that the smallest arm would have at the pooled rate. So one with none can still lose."""
        sizes = [len(each) for each in self.figures.values()]
        return self.active * min(sizes) // max(1, sum(sizes))

    @property
    def can_be_tested(self) -> bool:
        return self.due >= (_ENOUGH_WITHOUT_RESULT if self.metric == "no_result_share" else ENOUGH)

    def estimate(self, arm: str) -> Json | None:
        """Returns an arm's mean, with its 95% interval."""
        figures = self.figures[arm]
        if not len(figures):
            return None
        if self.metric == "conversion":  # exact, since it may be rare
            low, high = map(float, stats.binomtest(int(figures.sum()), len(figures)).proportion_ci())
        else:
            scale, least = self.cap or 1.0, -1.0 if figures.min() < 0 else 0.0  # a refund's value is below 0
            _, low, high = (scale * end for end in interval((figures / scale).tolist(), least))
        return {"mean": float(figures.mean()), "low": low, "high": high}


Keys = Mapping[str, Sequence[KeyCounts]]  # by arm


def search_measures(keys: Keys) -> Iterator[ArmMetric]:
    clicking = _count(keys, lambda key: key.with_click > 0)
    yield ArmMetric("click_through", CLICK, _each(keys, lambda key: key.with_click / key.searches), clicking)
    yield ArmMetric("reciprocal_rank", CLICK, _each(keys, lambda key: key.reciprocal_ranks / key.searches), clicking)
    answered = {arm: [key for key in of_arm if key.first_pages] for arm, of_arm in keys.items()}
    shares = _each(answered, lambda key: key.no_results / key.first_pages)
    yield ArmMetric("no_result_share", None, shares, _count(keys, lambda key: key.no_results > 0))


def event_measures(keys: Keys, event: str, has_value: bool) -> Iterator[ArmMetric]:
    """Yields the share of keys that had an event, and its value for each key, capped so that no one order decides."""
    had_it = _each(keys, lambda key: event in key.events)
    yield ArmMetric("conversion", event, had_it, _count(keys, lambda key: event in key.events))
    if has_value:
        totals = _each(keys, lambda key: key.events.get(event, 0.0))
        cap = cap_for(list(totals.values()))
        capped = {arm: each.clip(-cap, cap) for arm, each in totals.items()}
        yield ArmMetric("value_per_key", event, capped, _count(keys, lambda key: bool(key.events.get(event))), cap)


def _each(keys: Keys, figure: Callable[[KeyCounts], float]) -> dict[str, Figures]:
    return {arm: np.fromiter(map(figure, of_arm), np.float64, len(of_arm)) for arm, of_arm in keys.items()}


def _count(keys: Keys, is_active: Callable[[KeyCounts], bool]) -> int:
    return sum(is_active(key) for of_arm in keys.values() for key in of_arm)
