"""The experiments in which both arms run each search: a shadow, and an interleaving."""

import heapq
from collections import Counter, defaultdict

from scipy import stats

from esfusion.experiments.log import LoggedSearch
from esfusion.experiments.report.tally import CLICK, ENOUGH, ExperimentReport, PairedTally
from esfusion.experiments.visits import Visit
from esfusion.stats.metrics import overlap, rank_biased_overlap
from esfusion.stats.significance import ALPHA
from esfusion.stats.wording import shown_p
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


class InterleavingTally(PairedTally):
    """Each key casts one vote by its clicks, and one by each kind of event.

    Searches without a key vote together if they share a seed, and so their coins. An event's value has no say.
    """

    def __init__(self, search: LoggedSearch, odd: Counter[str], goal: str | None) -> None:
        super().__init__(search, odd, goal)
        self.outcomes: Counter[int | None] = Counter()  # 1 if the second arm won, -1 if it lost, None without a click
        self.leads = defaultdict[str, Counter[object]](Counter)  # the second arm's, by event and then by voter
        self.without_teams = 0

    def compare(self, visit: Visit) -> None:
        search = visit.search
        teams = [team for _, _, team in search.shown]
        if all(team is None for team in teams):
            self.without_teams += 1
            self.odd["searches_without_teams"] += 1
        credited = {CLICK: [teams[place] for place in visit.clicked]}
        for event, place in visit.events:
            if place is None:
                self.odd["events_without_hit"] += 1
            elif (team := teams[place]) is not None:
                self.arms[self.profiles[team]].add_event(event)
                credited.setdefault(event.event, []).append(team)
        outcomes = {name: _sign(each.count(1) - each.count(0)) for name, each in credited.items() if each}
        self.outcomes[outcomes.get(CLICK)] += 1
        for name, outcome in outcomes.items():
            self.leads[name][search.key_hash or (search.search_id if search.seed is None else search.seed)] += outcome

    def conclude(self, report: ExperimentReport) -> list[str]:
        votes = {name: Counter(map(_sign, self.leads[name].values())) for name in (CLICK, *self.event_names())}
        for profile, side in zip(self.profiles, (-1, 1), strict=False):
            arm = report.arms[profile]
            arm |= {"wins": self.outcomes[side], "ties": self.outcomes[0], "losses": self.outcomes[-side]}
            arm["votes"] = votes[CLICK][side]
            for name, figures in arm["events"].items():
                figures["votes"] = votes[name][side]

        voters = {name: each[1] + each[-1] for name, each in votes.items()}
        tested = {name: name in self.goals for name in votes if voters[name] >= ENOUGH}
        tests = Counter(tested.values())
        results = {name: self._sign_test(votes[name], tests[decides]) for name, decides in tested.items()}
        found = [{"event": name, "decides": decides, **results[name]} for name, decides in tested.items()]
        report.comparison = {"searches_without_click": self.outcomes[None], "tied_votes": votes[CLICK][0]}
        if CLICK in tested:
            report.comparison |= {key: found[0][key] for key in ("ahead", "preference", "p")}
        report.comparison["preferences"] = found

        if deciding := [each for each in found if each["decides"]]:
            verdict = self._verdict(deciding, report)
        elif self.without_teams == self.outcomes.total() >= ENOUGH:
            verdict = [f"No winner: in all {self.without_teams:,} searches the arms agreed wherever both had a hit."]
        else:
            most, by = voters.get(self.goals[0], 0), "" if CLICK in self.goals else f" by {self.goals[0]}"
            needed = f"{ENOUGH} keys or keyless searches that prefer an arm{by}"
            report.headline = "Too little data"
            verdict = [f"Too little data: a verdict needs {needed}, not {most}."]
        besides = [each for each in found if not each["decides"] and each["p"] < ALPHA]
        verdict += [f"{each['ahead']} has {evidence(each)}, which is not the goal." for each in besides]
        return [*verdict, *self.about_no_results(report)]

    def _sign_test(self, votes: Counter[int], tests: int) -> Json:
        """Tests one kind of vote, with Bonferroni's correction for that many kinds."""
        ahead, count = (self.profiles[0], votes[-1]) if votes[-1] > votes[1] else (self.profiles[1], votes[1])
        voters = votes[1] + votes[-1]
        test = stats.binomtest(count, voters)
        low, high = map(float, test.proportion_ci(1 - ALPHA / tests))
        preference = {"mean": count / voters, "low": low, "high": high}
        return {"ahead": ahead, "voters": voters, "preference": preference, "p": min(1.0, tests * float(test.pvalue))}

    def _verdict(self, deciding: list[Json], report: ExperimentReport) -> list[str]:
        clear = [each for each in deciding if each["p"] < ALPHA]
        if len({each["ahead"] for each in clear}) > 1:
            claims = " and ".join(f"{each['ahead']} has {evidence(each)}" for each in clear)
            return [f"No winner, because the evidence is mixed: {claims}."]
        first, *others = sorted(deciding, key=lambda each: each["p"])
        ahead, behind = first["ahead"], next(arm for arm in self.profiles if arm != first["ahead"])
        if clear:
            report.winner = ahead
            finding = f"{ahead} beats {behind}, with {evidence(first)}."
        else:
            finding = f"No winner: {ahead} has {evidence(first)} against {behind}, which chance can explain."
        return [finding, *(f"{each['ahead']} has {evidence(each)}." for each in others)]


def evidence(test: Json) -> str:
    """Words the share of the votes that the leading arm has."""
    share, kind = test["preference"], "" if test["event"] == CLICK else f" by {test['event']}"
    sureness = f"95% interval {share['low']:.1%} to {share['high']:.1%}, {shown_p(test['p'])}"
    return f"{share['mean']:.1%} of {test['voters']:,} votes{kind} ({sureness})"


def _sign(lead: int) -> int:
    return max(-1, min(lead, 1))
