"""Which arm of a split does best by its users.

Keys are what was randomized, and one key's searches resemble each other. So each key gives one figure.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from scipy import stats

from esfusion.experiments.log import LoggedSearch
from esfusion.experiments.report.tally import CLICK, ENOUGH, ExperimentReport, ExperimentTally, found_nothing
from esfusion.experiments.visits import Visit
from esfusion.stats.significance import ALPHA, Figures, cap_for, interval, welch
from esfusion.stats.wording import listed, shown_p
from esfusion.wire import Json

_ENOUGH_WITHOUT_RESULT = 10  # the usual condition for a test of shares. This one never names a winner
_LABELS = {
    "click_through": "click-through",
    "reciprocal_rank": "reciprocal rank",
    "no_result_share": "no-result share per key",
    "conversion": "{} rate",
    "value_per_key": "{} value per key",
}
MISMATCH_ALPHA = 0.001  # strict, since a mismatch withholds the verdict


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


class SplitTally(ExperimentTally):
    """Compares the arms as they were served, so a failed search counts as what its user got."""

    def __init__(self, search: LoggedSearch, odd: Counter[str], goal: str | None) -> None:
        super().__init__(search, odd, goal)
        self.keys = {profile: defaultdict[str, KeyCounts](KeyCounts) for profile in self.profiles}

    def count(self, visit: Visit) -> None:
        search = visit.search
        if not (search.key_hash and search.answered):
            self.odd["searches_without_key"] += 1
            return
        self.keys[search.answered][search.key_hash].add(visit)
        for run in search.arms:
            self.arms[run.profile].add_page(found_nothing(search, run))
        for event, _ in visit.events:
            self.arms[search.answered].add_event(event)

    def failure_share(self, profile: str) -> float:
        """Returns the mean of the keys' shares, so that one robot's bad requests cannot spoil its arm."""
        keys = self.keys[profile].values()
        return sum(key.failures / key.searches for key in keys) / max(1, len(keys))

    def about_failures(self, profile: str) -> list[str]:
        keys, failures = self.keys[profile].values(), self.arms[profile].failures
        usual = median(key.searches for key in keys) if keys else 0
        busy = [key.failures for key in keys if key.failures > 3 * usual]
        if not (self.arms[profile].notable(failures) and sum(busy) > failures.total() / 4):
            return []
        share, mean = sum(busy) / failures.total(), self.failure_share(profile)
        who = f"{len(busy):,} of its {len(keys):,} keys caused {share:.0%} of {profile}'s failures"
        return [f"{who}. Each key counts once, and the average one had {mean:.1%} of its searches fail."]

    def conclude(self, report: ExperimentReport) -> list[str]:
        measures = self._measure(report)
        sizes = [len(self.keys[arm]) for arm in self.profiles]
        if mismatch := self._mismatch(sizes, report):
            return [mismatch]
        found = report.comparison["differences"] = self._test([each for each in measures if each.can_be_tested])
        if deciding := [each for each in found if each["decides"]]:
            verdict = self._verdict(deciding, sum(sizes), report)
            verdict += [
                f"Too few keys had a {each.event} to test that: it needs about {ENOUGH} in each arm, not {each.due}."
                for each in measures
                if each.metric == "conversion" and each.event in self.goals and not each.can_be_tested
            ]
        else:
            goal = self.goals[0]
            due = max((each.due for each in measures if each.event == goal), default=0)
            report.headline = "Too little data"
            verdict = [f"Too little data: a verdict needs about {ENOUGH} keys with a {goal} in each arm, not {due}."]
        besides = [each for each in found if not each["decides"] and each["p"] < ALPHA]
        for arm in dict.fromkeys(each["arm"] for each in besides):
            verdict.append(f"Apart from the goal, {arm} differs from {self.profiles[0]} ({_figures(besides, arm)}).")
        return verdict

    def _measure(self, report: ExperimentReport) -> list[ArmMetric]:
        """Returns the measures, and adds each arm's estimates of them to the report."""
        keys = {arm: list(of_arm.values()) for arm, of_arm in self.keys.items()}
        measures = list(search_measures(keys))
        for arm, figures in report.arms.items():
            figures["keys"] = len(keys[arm])
            figures |= {each.metric: each.estimate(arm) for each in measures if each.event == CLICK}
        for event in self.event_names():
            for each in event_measures(keys, event, self.has_value(event)):
                measures.append(each)
                for arm, figures in report.arms.items():
                    figures["events"][event][each.metric] = each.estimate(arm)
                if each.metric == "value_per_key":
                    report.notes.append(f"In {label(each.metric, event)}, a key counts for at most {each.cap:,.2f}.")
        return measures

    def _mismatch(self, sizes: list[int], report: ExperimentReport) -> str | None:
        due = [sum(sizes) * share / sum(self.shares) for share in self.shares]
        p = float(stats.chisquare(sizes, due).pvalue) if min(due) >= 5 else None  # the test's usual condition
        report.comparison = {"shares": self.shares, "sample_ratio_p": p, "differences": []}
        if p is None or p >= MISMATCH_ALPHA:
            return None
        report.headline = "No verdict: the arms' sizes are wrong"
        got, wanted = (" / ".join(f"{count:,.0f}" for count in counts) for counts in (sizes, due))
        figures = f"the arms have {got} keys where about {wanted} were due ({shown_p(p)})"
        advice = "look for a missing log or for searches that one arm loses"
        return f"No verdict, because of a sample-ratio mismatch: {figures}, so {advice}."

    def _test(self, measures: list[ArmMetric]) -> list[Json]:
        """Tests each arm against the control. The measures that decide share one error rate, and the rest another."""
        control, *others = self.profiles
        families = Counter(each.event in self.goals for each in measures)
        found = []
        for arm in others:
            for each in measures:
                decides = each.event in self.goals
                groups, tests = (each.figures[control], each.figures[arm]), families[decides] * len(others)
                about = {"arm": arm, "metric": each.metric, "event": each.event, "decides": decides}
                found.append(about | welch(*groups, tests, is_skewed=each.event != CLICK))
        return found

    def _verdict(self, deciding: list[Json], keys: int, report: ExperimentReport) -> list[str]:
        control, *others = self.profiles
        clear = [each for each in deciding if each["p"] < ALPHA]
        if not clear:
            finding = f"no arm differs from {control} by more than chance explains"
            return [f"No winner over {keys:,} keys: {finding}, and {_still_possible(deciding)} remains possible."]
        up, down = ({each["arm"] for each in clear if sign * each["mean"] > 0} for sign in (1, -1))
        better, mixed, worse = ([arm for arm in others if arm in group] for group in (up - down, up & down, down - up))
        if len(better) == 1:
            report.winner = better[0]
        elif worse == others:
            report.winner = control
        elif better:
            report.headline = f"{listed(better)} beat {control}"
        claims = [f"{arm} beats {control} ({_figures(clear, arm)})" for arm in better]
        claims += [f"{control} beats {arm} ({_figures(clear, arm, sign=-1)})" for arm in worse]
        claims += [f"{arm} is mixed against {control} ({_figures(clear, arm)})" for arm in mixed]
        verdict = [f"Over {keys:,} keys, {listed(claims)}."]
        if alike := [arm for arm in others if arm not in up | down]:
            verdict.append(f"{listed(alike)} cannot be told from {control}.")
        # More clicks must not pass for more sales.
        if open_ := [each for each in deciding if each["event"] != CLICK and each["arm"] in up and each not in clear]:
            verdict.append(f"Chance leaves room for {_still_possible(open_)}.")
        return verdict


def change(metric: str, amount: float) -> str:
    """Words a difference in a metric. An event's rate can be very low."""
    return f"{amount:+,.{4 if metric == 'conversion' else 3}f}"


def _figures(differences: list[Json], arm: str, sign: int = 1) -> str:
    """Words one of an arm's differences for each kind of event, or two if they disagree."""
    chosen: dict[tuple[str, bool], Json] = {}
    for each in differences:
        kind = each["event"], each["mean"] > 0
        # Value says more than a rate, and click-through more than reciprocal rank, which follows it.
        if each["arm"] == arm and (kind not in chosen or each["metric"] == "value_per_key"):
            chosen[kind] = each
    return "; ".join(
        f"{label(each['metric'], each['event'])} {change(each['metric'], sign * each['mean'])}, {shown_p(each['p'])}"
        for each in chosen.values()
    )


def _still_possible(differences: list[Json]) -> str:
    """Words the range of changes that the data cannot rule out, over all arms."""
    ends = defaultdict[tuple[str, str], list[float]](list)
    for each in differences:
        if each["metric"] != "reciprocal_rank":  # which means little to a reader
            ends[each["metric"], each["event"]] += [each["low"], each["high"]]
    return "a change " + listed(
        f"in {label(metric, event)} from {change(metric, min(own))} to {change(metric, max(own))}"
        for (metric, event), own in ends.items()
    )
