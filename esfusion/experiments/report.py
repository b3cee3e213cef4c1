"""What the logs of live experiments show, with a verdict on each."""

import heapq
import math
from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from esfusion.errors import needs_extra
from esfusion.experiments.clicks import ODDITIES, Oddities, with_clicks
from esfusion.experiments.log import Click, LoggedSearch
from esfusion.stats.metrics import overlap, rank_biased_overlap
from esfusion.stats.paired import ALPHA, interval, shown_p
from esfusion.wire import Json

with needs_extra("compare"):
    import numpy as np
    from scipy import stats

ENOUGH = 30  # independent units; with fewer there is no verdict
MISMATCH_ALPHA = 0.001  # strict, since a mismatch withholds the verdict
MOST_DIFFERENT = 5
CLICK_METRICS = {"click_through": "click-through", "reciprocal_rank": "reciprocal rank"}


@dataclass
class ExperimentReport:
    experiment: str
    type: str | None  # None if the logs hold only its clicks
    verdict: str = ""
    winner: str | None = None
    searches: int = 0
    first: str | None = None
    last: str | None = None
    arms: dict[str, Json] = field(default_factory=dict)  # the control first
    comparison: Json = field(default_factory=dict)
    oddities: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def summarize(records: Iterable[LoggedSearch | Click]) -> list[ExperimentReport]:
    """Returns one report for each experiment, and for each setup that it had. `records` is iterated twice."""
    oddities: Oddities = defaultdict(Counter)
    tallies: defaultdict[str, dict[object, _Tally]] = defaultdict(dict)
    for search, clicked in with_clicks(records, oddities):
        setups, setup = tallies[search.experiment], (search.type, search.profiles, search.shares)
        if setup not in setups:
            setups[setup] = _TALLIES[search.type](search, oddities[search.experiment])
        setups[setup].add(search, clicked)

    reports = []
    for name in sorted(oddities):
        found = sorted((tally.report() for tally in tallies[name].values()), key=lambda report: report.first or "")
        found = found or [
            ExperimentReport(name, None, "No verdict: these logs hold its clicks, but none of its searches.")
        ]
        last = found[-1]
        last.oddities = dict(+oddities[name])
        if len(found) > 1:
            last.notes.append(f"Its type, arms or shares changed, so its {len(found)} setups are reported apart.")
        last.notes += [f"{text}: {last.oddities[kind]:,}." for kind, text in ODDITIES.items() if kind in last.oddities]
        reports += found
    return reports


class _Tally(ABC):
    def __init__(self, search: LoggedSearch, odd: Counter[str]) -> None:
        self.profiles, self.shares, self.odd = search.profiles, search.shares, odd
        self._head = (search.experiment, search.type)
        self._searches, self._first, self._last = 0, search.time, search.time
        self._times = defaultdict[str, "array[float]"](lambda: array("d"))
        self._errors = defaultdict[str, Counter[str]](Counter)

    def add(self, search: LoggedSearch, clicked: list[int]) -> None:
        self._searches += 1
        self._first, self._last = min(self._first, search.time), max(self._last, search.time)
        for arm in search.arms:
            if arm.error:
                self._errors[arm.profile][arm.error] += 1
            else:
                self._times[arm.profile].append(arm.ms)
        # In a split, a failed search is what its user got. Elsewhere it leaves nothing to compare.
        if search.type != "split" and {arm.profile for arm in search.arms if not arm.error} != set(self.profiles):
            self.odd["searches_with_errors"] += 1
        else:
            self.count(search, clicked)

    def report(self) -> ExperimentReport:
        report = ExperimentReport(*self._head, searches=self._searches, first=self._first, last=self._last)
        for profile in self.profiles:
            times, errors = self._times[profile], self._errors[profile]
            p50, p95 = np.percentile(times, (50, 95), method="inverted_cdf").tolist() if times else (None, None)
            searches = len(times) + errors.total()
            report.arms[profile] = {"searches": searches, "p50_ms": p50, "p95_ms": p95, "errors": dict(errors)}
            if errors:
                kinds = ", ".join(f"{count:,} {kind}" for kind, count in errors.most_common(3))
                report.notes.append(f"{profile} failed in {errors.total():,} of {searches:,} searches: {kinds}.")
        report.verdict = self.conclude(report)
        return report

    @abstractmethod
    def count(self, search: LoggedSearch, clicked: list[int]) -> None: ...

    @abstractmethod
    def conclude(self, report: ExperimentReport) -> str:
        """Adds its figures to the report, and returns the verdict."""


class _Shadow(_Tally):
    def __init__(self, search: LoggedSearch, odd: Counter[str]) -> None:
        super().__init__(search, odd)
        self.compared = self.identical = 0
        self.overlap = self.rank_biased = 0.0
        self.most_different: list[tuple[float, str, LoggedSearch]] = []

    def count(self, search: LoggedSearch, clicked: list[int]) -> None:
        first, second = (["/".join(hit) for hit in arm.hits] for arm in search.arms[:2])
        alike = rank_biased_overlap(first, second)
        self.compared += 1
        if first == second:
            self.identical += 1
        self.overlap += overlap(first, second)
        self.rank_biased += alike
        # A popular search would otherwise fill the list.
        if first != second and not any(_hits(search) == _hits(kept) for _, _, kept in self.most_different):
            entry = (alike, search.search_id, search)
            self.most_different = heapq.nsmallest(MOST_DIFFERENT, [*self.most_different, entry])

    def conclude(self, report: ExperimentReport) -> str:
        if not self.compared:
            return "No verdict: there is no search that both arms answered."
        report.comparison = {
            "compared": self.compared,
            "identical": self.identical,
            "overlap": self.overlap / self.compared,
            "rank_biased_overlap": self.rank_biased / self.compared,
            "most_different": [
                {"search_id": id, "query": search.query, "rank_biased_overlap": alike, "hits": _hits(search)}
                for alike, id, search in self.most_different
            ],
        }
        if self.compared < ENOUGH:
            return f"Too little data: a verdict needs {ENOUGH} searches that both arms answered, not {self.compared}."
        (control, served), (other, shadow) = report.arms.items()
        return (
            f"Over {self.compared:,} searches, {other} returns {report.comparison['overlap']:.0%} of the same hits as "
            f"{control} and has a p95 of {shadow['p95_ms']:.1f} ms against {served['p95_ms']:.1f} ms, "
            "but a shadow cannot tell which ranks better."
        )


def _hits(search: LoggedSearch) -> Json:
    return {arm.profile: arm.hits for arm in search.arms}


class _Split(_Tally):
    """Keys are what was randomized, and one key's searches resemble each other. So each key counts once."""

    def __init__(self, search: LoggedSearch, odd: Counter[str]) -> None:
        super().__init__(search, odd)
        self.keys: dict[str | None, dict[str, list[float]]] = {profile: {} for profile in self.profiles}

    def count(self, search: LoggedSearch, clicked: list[int]) -> None:
        if not search.key_hash:
            self.odd["searches_without_key"] += 1
            return
        sums = self.keys[search.answered].setdefault(search.key_hash, [0, 0, 0])  # searches, then CLICK_METRICS
        sums[0] += 1
        if clicked:
            sums[1] += 1
            sums[2] += 1 / (search.start + clicked[0] + 1)

    def conclude(self, report: ExperimentReport) -> str:
        values = {
            (arm, metric): [sums[place] / sums[0] for sums in self.keys[arm].values()]
            for arm in self.profiles
            for place, metric in enumerate(CLICK_METRICS, start=1)
        }
        for (arm, metric), each in values.items():
            report.arms[arm]["keys"] = len(each)
            report.arms[arm][metric] = dict(zip(("mean", "low", "high"), interval(each), strict=True)) if each else None
        sizes = [len(self.keys[arm]) for arm in self.profiles]
        if mismatch := self._mismatch(sizes, report):
            return mismatch
        # At the pooled rate, so that an arm which nobody clicks on can still lose.
        clicking = sum(1 for keys in self.keys.values() for sums in keys.values() if sums[1] > 0)
        if (due := clicking * min(sizes) // max(1, sum(sizes))) < ENOUGH:
            return f"Too little data: a verdict needs about {ENOUGH} keys with a click in each arm, not {due}."

        control, *others = self.profiles
        tests = len(others) * len(CLICK_METRICS)
        found = [
            {"arm": arm, "metric": metric, **_welch(values[control, metric], values[arm, metric], tests)}
            for arm in others
            for metric in CLICK_METRICS
        ]
        report.comparison["differences"] = found
        return self._verdict(found, sum(sizes), report)

    def _mismatch(self, sizes: list[int], report: ExperimentReport) -> str | None:
        due = [sum(sizes) * share / sum(self.shares) for share in self.shares]
        p = float(stats.chisquare(sizes, due).pvalue) if min(due) >= 5 else None  # the test's usual condition
        report.comparison = {"shares": self.shares, "sample_ratio_p": p, "differences": []}
        if p is None or p >= MISMATCH_ALPHA:
            return None
        got, wanted = (" / ".join(f"{count:,.0f}" for count in counts) for counts in (sizes, due))
        return (
            f"No verdict, because of a sample-ratio mismatch: the arms have {got} keys where about {wanted} were due "
            f"({shown_p(p)}), so look for a missing log or for searches that one arm loses."
        )

    def _verdict(self, found: list[Json], keys: int, report: ExperimentReport) -> str:
        control = self.profiles[0]
        clear = sorted((each for each in found if each["p"] < ALPHA), key=lambda each: each["p"])
        if not clear:
            rates = [each for each in found if each["metric"] == "click_through"]
            low, high = min(each["low"] for each in rates), max(each["high"] for each in rates)
            return (
                f"No winner over {keys:,} keys: no arm differs from {control} by more than chance explains, "
                f"and a change in click-through from {low:+.3f} to {high:+.3f} remains possible."
            )
        better, worse = ({each["arm"] for each in clear if sign * each["mean"] > 0} for sign in (1, -1))
        if len(better - worse) == 1:
            (report.winner,) = better - worse
        elif not better and len(worse) == len(self.profiles) - 1:
            report.winner = control
        claims = []
        for arm in self.profiles[1:]:
            if own := [each for each in clear if each["arm"] == arm]:
                mixed = arm in better & worse
                relation = "is mixed against" if mixed else "beats" if arm in better else "loses to"
                figures = "; ".join(
                    f"{CLICK_METRICS[each['metric']]} {each['mean']:+.3f}, {shown_p(each['p'])}" for each in own
                )
                claims.append(f"{arm} {relation} {control} ({figures})")
        return f"Over {keys:,} keys, {' and '.join(claims)}."


def _welch(control: Sequence[float], other: Sequence[float], tests: int) -> dict[str, float]:
    """Runs Welch's t-test. Bonferroni's correction widens the interval as well, so the two always agree."""
    mean = float(np.mean(other) - np.mean(control))
    parts = [(float(np.var(values, ddof=1)) / len(values), len(values) - 1) for values in (control, other)]
    error = math.sqrt(sum(variance for variance, _ in parts))
    if error < 1e-12:  # every key of an arm did the same
        return {"mean": mean, "low": mean, "high": mean, "p": 1.0 if abs(mean) < 1e-9 else 0.0}
    freedom = error**4 / sum(variance**2 / count for variance, count in parts)
    margin = float(stats.t.isf(ALPHA / 2 / tests, freedom)) * error
    p = min(1.0, tests * 2 * float(stats.t.sf(abs(mean) / error, freedom)))
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "p": p}


class _Interleave(_Tally):
    """Each key casts one vote. Searches without a key vote together if they share a seed, and so their coins."""

    def __init__(self, search: LoggedSearch, odd: Counter[str]) -> None:
        super().__init__(search, odd)
        self.outcomes: Counter[int | None] = Counter()  # 1 if the second arm won, -1 if it lost, None without a click
        self.leads: Counter[object] = Counter()
        self.without_teams = 0

    def count(self, search: LoggedSearch, clicked: list[int]) -> None:
        teams = [team for _, _, team in search.shown]
        if all(team is None for team in teams):
            self.without_teams += 1
            self.odd["searches_without_teams"] += 1
        credited = [teams[place] for place in clicked] if teams else []
        outcome = _sign(credited.count(1) - credited.count(0))
        self.outcomes[outcome if clicked else None] += 1
        if clicked:
            self.leads[search.key_hash or (search.search_id if search.seed is None else search.seed)] += outcome

    def conclude(self, report: ExperimentReport) -> str:
        votes = Counter(map(_sign, self.leads.values()))
        for arm, side in zip(self.profiles, (-1, 1), strict=False):
            report.arms[arm] |= {"wins": self.outcomes[side], "ties": self.outcomes[0], "losses": self.outcomes[-side]}
            report.arms[arm]["votes"] = votes[side]
        report.comparison = {"searches_without_click": self.outcomes[None], "tied_votes": votes[0]}
        if self.without_teams == self.outcomes.total() >= ENOUGH:
            return f"No winner: in all {self.without_teams:,} searches the arms agreed wherever both had a hit."
        if (voters := votes[1] + votes[-1]) < ENOUGH:
            return (
                f"Too little data: a verdict needs {ENOUGH} keys or keyless searches that prefer an arm, not {voters}."
            )
        control, other = self.profiles[:2]
        side, ahead, behind = (-1, control, other) if votes[-1] > votes[1] else (1, other, control)
        test = stats.binomtest(votes[side], voters)
        p, (low, high) = float(test.pvalue), map(float, test.proportion_ci(1 - ALPHA))
        share = votes[side] / voters
        report.comparison |= {"ahead": ahead, "preference": {"mean": share, "low": low, "high": high}, "p": p}
        evidence = f"{share:.1%} of {voters:,} votes (95% interval {low:.1%} to {high:.1%}, {shown_p(p)})"
        if p >= ALPHA:
            return f"No winner: {ahead} has {evidence} against {behind}, which chance can explain."
        report.winner = ahead
        return f"{ahead} beats {behind}, with {evidence}."


def _sign(lead: int) -> int:
    return max(-1, min(lead, 1))


_TALLIES: dict[str, type[_Tally]] = {"shadow": _Shadow, "split": _Split, "interleave": _Interleave}
