"""How much a shadow's results and latency differ from those that were served."""

import heapq
from collections import Counter

from esfusion.experiments.log import LoggedSearch
from esfusion.experiments.report.tally import ENOUGH, ExperimentReport, PairedTally
from esfusion.experiments.visits import Visit
from esfusion.stats.metrics import overlap, rank_biased_overlap
from esfusion.wire import Json

MOST_DIFFERENT = 5


class ShadowTally(PairedTally):
    def __init__(self, search: LoggedSearch, odd: Counter[str], goal: str | None) -> None:
        super().__init__(search, odd, goal)
        self.compared = self.identical = 0
        self.overlap = self.rank_biased = 0.0
        self.most_different: list[tuple[float, str, LoggedSearch]] = []

    def compare(self, visit: Visit) -> None:
        search = visit.search
        for event, _ in visit.events:
            self.arms[self.profiles[0]].add_event(event)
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

    def conclude(self, report: ExperimentReport) -> list[str]:
        report.headline = "Too little data"
        if not self.compared:
            return ["No verdict: there is no search that both arms answered."]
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
            return [f"Too little data: a verdict needs {ENOUGH} searches that both arms answered, not {self.compared}."]
        (control, served), (other, shadow) = report.arms.items()
        report.headline = f"{other} shares {report.comparison['overlap']:.0%} of its hits with {control}"
        return [
            f"Over {self.compared:,} searches, {other} returns {report.comparison['overlap']:.0%} of the same hits as "
            f"{control} and has a p95 of {shadow['p95_ms']:.1f} ms against {served['p95_ms']:.1f} ms, "
            "but a shadow cannot tell which ranks better.",
            *self.about_no_results(report),
        ]

    def instead_of(self, verdict: list[str], failures: str) -> list[str]:
        return [f"{failures}.", *verdict]  # a shadow has no winner to withhold


def _hits(search: LoggedSearch) -> Json:
    return {arm.profile: arm.hits for arm in search.arms}
