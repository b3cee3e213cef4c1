"""Decides which ranking leads, how surely, and what to serve. The playground, `compare` and `tune` all show this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean

from esfusion.pages.page import Markup, table, tag
from esfusion.pages.plots import Tone
from esfusion.relevance.inputs.judgments import Source
from esfusion.stats.significance import Difference, corrected, difference
from esfusion.stats.wording import listed, p_in_table, shown_p

Scores = Sequence[float | None]  # one for each query, or None where the search failed

# A ranking that fails on this share of the queries, or was fitted on it, cannot be declared the winner.
_TELLING = 0.05
_WITH, _WITHOUT = "on queries with matches today", "on queries without matches today"


@dataclass(frozen=True)
class Contest:
    """Some rankings' scores on the same queries. The first ranking is the baseline."""

    metric: str  # such as nDCG@10
    scores: Mapping[str, Scores]
    source: Source
    today: str  # the ranking that stands for today's search
    bystanders: Sequence[str] = ()  # that are shown, but not on offer: the legs alone
    choice: str | None = None  # one that the verdict must speak of, even if it neither leads nor comes second
    fitted_shares: Mapping[str, float] = field(default_factory=dict)  # of the queries that each was tuned on
    has_matches: Sequence[bool] = ()  # whether the words of each query match anything
    views: Mapping[str, Mapping[str, Scores]] = field(default_factory=dict)  # such as "when sorted by price"


@dataclass(frozen=True)
class Standing:
    score: float  # a failed search counts as 0
    gain: Difference | None  # over the baseline, on the queries that both answered


@dataclass(frozen=True)
class Verdict:
    headline: str
    reasons: list[str]
    rival: str  # the ranking that the reasons hold against today's search
    serve: str | None = None  # the leader, unless there is a reason to name none
    standings: dict[str, Standing] = field(default_factory=dict)
    parts: dict[str, Difference] = field(default_factory=dict)  # the rival against today's search, in each

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *self.reasons])

    def tone(self, name: str) -> Tone:
        sign = _sign(self.standings[name].gain) if self.serve else 0
        return "good" if sign > 0 else "bad" if sign else "faint"

    def table(self, metric: str) -> list[list[str]]:
        rows = [[f"Against {next(iter(self.standings))}", metric, "Gain", "95% interval", "Won/tied/lost", "p"]]
        for name, each in self.standings.items():
            rows.append([name, f"{each.score:.4f}", *(_cells(each.gain) if each.gain else [""] * 4)])
        return rows

    def markup(self, metric: str) -> Markup:
        """Returns the table for a page, with each sure gain or loss in its colour."""
        head, *rows = self.table(metric)
        coloured = [[name, score, tag("b", gain, class_=self.tone(name)), *rest] for name, score, gain, *rest in rows]
        return table("Each ranking against the baseline", [head, *coloured], id="standings")


def decide(contest: Contest) -> Verdict:
    """Returns the verdict. Each ranking is tested against the baseline, with Holm's correction for their number."""
    scores, today = contest.scores, contest.today
    baseline, *others = scores
    gains = corrected({name: gain for name in others if (gain := _gain(scores[baseline], scores[name]))})
    standings = {name: Standing(fmean(each or 0 for each in scores[name]), gains.get(name)) for name in scores}

    def against(one: str, other: str) -> Difference | None:
        if one == baseline and other in gains:
            return gains[other].reversed()
        return gains.get(one) if other == baseline else _gain(scores[other], scores[one])

    def place(name: str) -> tuple[float, bool]:
        """Of rankings that tie, today's search comes first, and then the one that was named first."""
        return -round(gains[name].mean, 9) if name in gains else 0.0, name != today

    on_offer = [name for name in scores if name not in contest.bystanders or name == today]
    leader, *rest = sorted(on_offer if len(on_offer) > 1 else scores, key=place)
    rival = rest[0] if leader == today else leader
    # The headline holds the leader against today's search or the baseline, or else against the best of the others.
    opponent = next(name for name in (today, baseline, rest[0]) if name != leader)
    parts = {name: gain for name, view in _parts(contest) if (gain := _gain(view[today], view[rival]))}

    doubts = list(_doubts(contest, leader, opponent))
    reasons = [f"{doubt}." for doubt in doubts[1:]]
    for name in dict.fromkeys([rival, contest.choice or rival]):
        reasons.append(_against_today(name, today, contest.metric, against(name, today), is_trusted=not doubts))
    reasons += [f"{name[0].upper()}{name[1:]}: {_figures(contest.metric, gain)}." for name, gain in parts.items()]
    reasons += _remarks(contest, standings, leader, doubts)
    if doubts:
        return Verdict(doubts[0], [*reasons, *contest.source.sentences], rival, None, standings, parts)

    beaten = [name for name in rest if _sign(against(leader, name)) > 0]
    if opponent in beaten:
        named = beaten if opponent not in (today, baseline) else [opponent]
        headline = f"{leader} is better than {listed(named)}{_but(parts, 1 if leader == rival else -1)}"
        reasons += [] if rest[0] in beaten else [f"Its lead over {rest[0]} may be chance."]
    else:
        is_tie = place(leader)[0] == place(opponent)[0]
        headline = f"{leader} and {opponent} score the same" if is_tie else f"{leader} leads, but that may be chance"
        reasons += [f"{leader} beats {listed(beaten)}."] if beaten else []
    if leader == today:
        advice = f"Keep serving {today}."
    else:
        advice = f"Serve {leader}." if today in beaten else f"Grade more queries, or serve {leader} as the best guess."
    return Verdict(headline, [*reasons, *contest.source.sentences, advice], rival, leader, standings, parts)


def failures(scores: Mapping[str, Scores], least: float = _TELLING) -> list[str]:
    """Words the failures of each ranking that fails at least this share of its searches."""
    counts = {name: (list(each).count(None), len(each)) for name, each in scores.items()}
    return [
        f"{failed:,} of {name}'s {count:,} searches failed ({_percent(failed / count)})"
        for name, (failed, count) in counts.items()
        if failed and failed >= least * count
    ]


def _doubts(contest: Contest, leader: str, opponent: str) -> Iterator[str]:
    """Yields each reason to name no winner, as a headline."""
    if contest.source.doubt:
        yield f"No winner: {contest.source.doubt}"
    yield from failures({name: each for name, each in contest.scores.items() if name not in contest.bystanders})
    if not (contest.source.doubt or any(map(any, contest.scores.values()))):
        yield "No winner: no ranking finds a hit that is graded relevant"
    if (share := contest.fitted_shares.get(leader, 0)) >= _TELLING:
        yield f"{_fit(leader, share)}, so they overstate its gain over {opponent}"


def _parts(contest: Contest) -> Iterator[tuple[str, Mapping[str, Scores]]]:
    """Yields what a mean can hide: the queries with matches today and those without, and each view."""
    if len(set(contest.has_matches)) > 1:
        for name, wanted in ((_WITH, True), (_WITHOUT, False)):
            is_in = [each == wanted for each in contest.has_matches]
            yield name, {ranking: list(compress(each, is_in)) for ranking, each in contest.scores.items()}
    yield from contest.views.items()


def _but(parts: Mapping[str, Difference], sign: int) -> str:
    """Returns the end of a headline, if the lead does not hold in every part. `sign` is that of the lead."""
    if contrary := [name for name, gain in parts.items() if _sign(gain) == -sign]:
        return f", but worse {contrary[0]}"
    is_only_there = _sign(parts.get(_WITHOUT)) == sign != _sign(parts.get(_WITH))
    return f", but clearly so only {_WITHOUT}" if is_only_there else ""


def _against_today(name: str, today: str, metric: str, gain: Difference | None, is_trusted: bool) -> str:
    if not gain:
        return f"{name} and {today} answered no query in common."
    claims = {1: f"{name} beats", -1: f"{name} loses to", 0: f"These queries do not show that {name} differs from"}
    claim = claims[_sign(gain)] if is_trusted else f"The figures for {name} against"
    return f"{claim} {today}, today's search: {_figures(metric, gain)}."


def _remarks(contest: Contest, standings: Mapping[str, Standing], leader: str, doubts: list[str]) -> Iterator[str]:
    for name in contest.bystanders:
        if not doubts and standings[name].score > standings[leader].score and _sign(standings[name].gain) > 0:
            yield f"{name} scores higher than every profile, so try weights that favour it."
    for failure in failures({name: each for name, each in contest.scores.items() if name not in contest.bystanders}, 0):
        if failure not in doubts:
            yield f"{failure}."
    for name, share in contest.fitted_shares.items():
        if share:
            said = "" if name == leader and share >= _TELLING else f"{_fit(name, share)}, which flatters it. "
            yield f"{said}Compare {name} on queries that it has not seen."


def _gain(baseline: Scores, scores: Scores) -> Difference | None:
    both = [(one, other) for one, other in zip(baseline, scores, strict=True) if one is not None and other is not None]
    return difference([one for one, _ in both], [other for _, other in both]) if both else None


def _sign(gain: Difference | None) -> int:
    """Returns 1 for a gain that is beyond chance, -1 for such a loss, and otherwise 0."""
    return (1 if gain.mean > 0 else -1) if gain and gain.significant else 0


def _figures(metric: str, gain: Difference) -> str:
    test = f"{shown_p(gain.p)}, n = {gain.wins + gain.ties + gain.losses:,}"
    return f"{metric} {gain.mean:+.4f} (95% interval {gain.low:+.4f} to {gain.high:+.4f}, {test})"


def _cells(gain: Difference) -> list[str]:
    span, record = f"{gain.low:+.4f} to {gain.high:+.4f}", f"{gain.wins}/{gain.ties}/{gain.losses}"
    return [f"{gain.mean:+.4f}", span, record, p_in_table(gain.p)]


def _fit(name: str, share: float) -> str:
    return f"{name} was fitted on {'' if share == 1 else f'{_percent(share)} of '}these queries"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
