"""What every type of experiment counts, and how an arm's failures change its verdict."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field

import numpy as np

from esfusion.experiments.log import ArmRun, Event, LoggedSearch
from esfusion.experiments.visits import Visit, shown_on
from esfusion.stats.wording import listed
from esfusion.wire import Json

LISTS = {
    "no_result": "Commonest queries with no result",
    "by_meaning_alone": "Commonest queries with hits by meaning alone",
    "no_click": "Commonest queries with hits and no click",
}
_LISTED = 10
ENOUGH = 30  # independent units; with fewer there is no verdict
CLICK, PURCHASE = "click", "purchase"
NOTABLE = 0.01  # a share of searches that is worth a sentence in the verdict
# There is no winner if an arm fails in more than this share of searches, or in this much more than another.
MOST_FAILURES, WIDEST_FAILURE_GAP = 0.1, 0.02


class QueryCounts:
    """Counts first pages by their query, in any letter case, and by their arm."""

    def __init__(self) -> None:
        self._counts = {name: defaultdict[str, Counter[str]](Counter) for name in LISTS}
        self._clicked: set[str] = set()

    def add(self, visit: Visit) -> None:
        search = visit.search
        query = " ".join((search.query or "").lower().split())
        if visit.clicked:
            self._clicked.add(query)
        if not query or search.start:
            return
        apart = ", sorted" if search.is_sorted and search.type != "split" else ""  # the other arm did not run
        for run in search.arms:
            if not run.error and (run.by_meaning or not run.hits):
                self._counts["by_meaning_alone" if run.hits else "no_result"][query][run.profile + apart] += 1
        if shown_on(search):
            self._counts["no_click"][query][(search.answered or "interleaved") + apart] += 1

    def commonest(self) -> dict[str, list[Json]]:
        """Returns each list. If the logs hold no click at all, nobody sends them, and that list stays empty."""
        found = {}
        for name, counts in self._counts.items():
            wanted = [query for query in counts if name != "no_click" or (self._clicked and query not in self._clicked)]
            wanted.sort(key=lambda query: (-counts[query].total(), query))
            found[name] = [{"query": query, "searches": dict(counts[query])} for query in wanted[:_LISTED]]
        return found


@dataclass
class ExperimentReport:
    experiment: str
    type: str | None  # None if the logs hold only its clicks
    sentences: list[str] = field(default_factory=list)  # of the verdict, the finding first
    headline: str = "No winner"
    winner: str | None = None
    is_spoiled: bool = False  # too many searches failed for a verdict to be trusted
    searches: int = 0
    sorted_searches: int = 0  # among those
    first: str | None = None
    last: str | None = None
    arms: dict[str, Json] = field(default_factory=dict)  # the control first
    comparison: Json = field(default_factory=dict)
    queries: dict[str, list[Json]] = field(default_factory=dict)  # the commonest that go badly
    oddities: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return " ".join(self.sentences)

    def as_json(self) -> Json:
        fields = {key: value for key, value in asdict(self).items() if key != "sentences"}
        return fields | {"verdict": self.verdict}


def found_nothing(search: LoggedSearch, run: ArmRun) -> bool | None:
    """Tells whether a first page was empty. A later page, or an error, says nothing of that."""
    return None if search.start or run.error else not run.hits


class ArmCounts:
    def __init__(self) -> None:
        self.times = array("d")
        self.errors, self.degraded, self.forwarded = Counter[str](), Counter[str](), Counter[str]()  # by cause
        self.first_pages = self.no_results = 0
        self.events = Counter[str]()
        self.values = defaultdict[str, float](float)

    @property
    def searches(self) -> int:
        return len(self.times) + self.errors.total()

    @property
    def failures(self) -> Counter[str]:
        return self.errors + self.degraded

    def add_run(self, run: ArmRun) -> None:
        if not run.error:
            self.times.append(run.ms)
        for causes, cause in (self.errors, run.error), (self.degraded, run.degraded), (self.forwarded, run.forwarded):
            if cause:
                causes[cause] += 1

    def add_page(self, is_empty: bool | None) -> None:
        if is_empty is not None:
            self.first_pages += 1
            self.no_results += is_empty

    def add_event(self, event: Event) -> None:
        self.events[event.event] += 1
        if event.value is not None:
            self.values[event.event] += event.value

    def share_of(self, causes: Counter[str]) -> float:
        return causes.total() / max(1, self.searches)

    def notable(self, causes: Counter[str]) -> str | None:
        """Words the share of its searches that these causes account for, unless that is too small to mention."""
        if self.share_of(causes) < NOTABLE:
            return None
        cause = ("mostly " if len(causes) > 1 else "") + causes.most_common(1)[0][0]
        return f"{self.share_of(causes):.0%} of its searches ({causes.total():,} of {self.searches:,}, {cause})"


class ExperimentTally(ABC):
    """Counts the searches of one experiment under one setup."""

    def __init__(self, search: LoggedSearch, odd: Counter[str], goal: str | None) -> None:
        self.profiles, self.shares, self.odd = search.profiles, search.shares, odd
        self.goals = (goal,) if goal else (CLICK, PURCHASE)
        self.arms = defaultdict[str, ArmCounts](ArmCounts)
        self._queries = QueryCounts()
        self._report = ExperimentReport(search.experiment, search.type, first=search.time, last=search.time)

    def add(self, visit: Visit) -> None:
        search, report = visit.search, self._report
        report.searches += 1
        report.sorted_searches += search.is_sorted
        report.first, report.last = min(report.first or "", search.time), max(report.last or "", search.time)
        self._queries.add(visit)
        if search.is_sorted and search.type != "split":  # no arm answered it
            return
        for run in search.arms:
            self.arms[run.profile].add_run(run)
        self.count(visit)

    def report(self) -> ExperimentReport:
        report = self._report
        report.queries = self._queries.commonest()
        if report.sorted_searches:
            where = "everywhere" if report.type == "split" else "in the lists of queries, but compare no arms"
            report.notes.append(
                f"{report.sorted_searches:,} of {report.searches:,} searches were sorted. They count {where}."
            )
        for profile in self.profiles:
            arm = self.arms[profile]
            report.arms[profile] = self._figures(arm)
            if arm.failures:
                kinds = ", ".join(f"{count:,} {kind}" for kind, count in arm.failures.most_common(3))
                count = f"{arm.failures.total():,} of {arm.searches:,}"
                report.notes.append(f"{profile} failed in {count} searches: {kinds}.")
        report.sentences = [*self._with_failures(self.conclude(report), report), *self._not_applied()]
        if report.winner:
            control, *others = self.profiles
            report.headline = f"{report.winner} beats {listed(others) if report.winner == control else control}"
        return report

    @abstractmethod
    def count(self, visit: Visit) -> None: ...

    @abstractmethod
    def conclude(self, report: ExperimentReport) -> list[str]:
        """Adds its figures to the report, and returns the sentences of the verdict."""

    def failure_share(self, profile: str) -> float:
        return self.arms[profile].share_of(self.arms[profile].failures)

    def about_failures(self, profile: str) -> list[str]:
        """Returns what explains an arm's failures."""
        return []

    def instead_of(self, verdict: list[str], failures: str) -> list[str]:
        """Returns the verdict for an experiment that failures have spoiled."""
        return [f"No winner, because {failures}.", "Mend that, and run the experiment again under a new name."]

    def event_names(self) -> list[str]:
        """Returns the events that any arm had, the goals first."""
        names = {name for arm in self.arms.values() for name in arm.events}
        return sorted(names, key=lambda name: (name not in self.goals, name))

    def has_value(self, event: str) -> bool:
        return any(event in arm.values for arm in self.arms.values())

    def _figures(self, arm: ArmCounts) -> Json:
        p50, p95 = np.percentile(arm.times, (50, 95), method="inverted_cdf").tolist() if arm.times else (None, None)
        return {
            "searches": arm.searches,
            "p50_ms": p50,
            "p95_ms": p95,
            "errors": dict(arm.errors),
            "degraded": dict(arm.degraded),
            "forwarded": dict(arm.forwarded),
            "no_results": arm.no_results,
            "no_result_share": arm.no_results / arm.first_pages if arm.first_pages else None,
            "events": {
                name: {"count": arm.events[name], "value": arm.values.get(name, 0.0) if self.has_value(name) else None}
                for name in self.event_names()
            },
        }

    def _with_failures(self, verdict: list[str], report: ExperimentReport) -> list[str]:
        arms = {profile: self.arms[profile] for profile in self.profiles}
        failed = [f"{name} failed {share}" for name, arm in arms.items() if (share := arm.notable(arm.failures))]
        if not failed:
            return verdict
        shares = [self.failure_share(profile) for profile in self.profiles]
        causes = [sentence for profile in self.profiles for sentence in self.about_failures(profile)]
        if max(shares) <= MOST_FAILURES and max(shares) - min(shares) <= WIDEST_FAILURE_GAP:
            return [*verdict, f"{listed(failed)}.", *causes]
        worst = max(arms, key=self.failure_share)
        report.winner, report.is_spoiled = None, True
        report.headline = f"No winner: {worst} failed {arms[worst].share_of(arms[worst].failures):.0%} of its searches"
        return [*self.instead_of(verdict, listed(failed)), *causes]

    def _not_applied(self) -> list[str]:
        return [
            f"{profile} could not be applied to {share}, so the cluster answered those alone."
            for profile in self.profiles
            if (share := self.arms[profile].notable(self.arms[profile].forwarded))
        ]


class PairedTally(ExperimentTally):
    """Both arms run each search, so one in which either failed leaves nothing to compare."""

    def count(self, visit: Visit) -> None:
        search = visit.search
        if {run.profile for run in search.arms if not run.failure} != set(self.profiles):
            self.odd["searches_with_errors"] += 1
            self.odd["clicks_after_errors"] += len(visit.clicked)
            self.odd["events_after_errors"] += len(visit.events)
            return
        for run in search.arms:
            self.arms[run.profile].add_page(found_nothing(search, run))
        self.compare(visit)

    @abstractmethod
    def compare(self, visit: Visit) -> None: ...

    def about_no_results(self, report: ExperimentReport) -> list[str]:
        """Returns a sentence if one arm finds nothing more often. They had the same searches, so it needs no test."""
        control, other = self.profiles[:2]
        theirs, ours = (report.arms[profile]["no_result_share"] for profile in (control, other))
        if self.arms[control].first_pages < ENOUGH or abs(ours - theirs) < NOTABLE:
            return []
        return [f"{other} finds nothing in {ours:.1%} of searches, and {control} in {theirs:.1%}."]
