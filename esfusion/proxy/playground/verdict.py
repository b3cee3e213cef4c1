"""Which ranking leads on the queries that are graded so far, and how surely."""

from collections.abc import Mapping
from dataclasses import asdict

from esfusion.errors import EsfusionError
from esfusion.proxy.playground.forms import JudgmentsForm
from esfusion.stats.metrics import ndcg
from esfusion.stats.paired import Difference, against, difference, interval
from esfusion.stats.wording import listed, shown_p
from esfusion.wire import Json

BASELINE = "lexical"


def verdict(judged: JudgmentsForm) -> Json:
    """Scores each ranking and tests it against the lexical search, as `esfusion compare` does."""
    queries = judged.queries
    names = [name for name in queries[0].rankings if all(name in each.rankings for each in queries)]
    if BASELINE not in names or len(names) < 2:
        raise EsfusionError(f"every query needs the same rankings: {BASELINE}, and at least one other")
    scores = {name: [ndcg(each.rankings[name], each.grades, judged.top) for each in queries] for name in names}
    means = {name: interval(values)[0] for name, values in scores.items()}
    gains = against(scores[BASELINE], {name: scores[name] for name in names if name != BASELINE})
    order = sorted(names, key=lambda name: (-round(means[name], 9), name != BASELINE, name))
    leaders = [name for name in order if round(means[name], 9) == round(means[order[0]], 9)]
    if leaders == order:
        headline = "No ranking leads: they all score the same."
    elif BASELINE in leaders:
        headline = _lexical_leads(leaders, gains)
    else:
        headline = _others_lead(leaders, gains)
        second = order[len(leaders)]
        if second != BASELINE and not difference(scores[second], scores[order[0]]).significant:
            headline += f" The lead over {second} may be chance."
    rows = [{"name": name, "score": means[name], "gain": _shown(gains.get(name))} for name in order]
    return {"headline": headline, "metric": f"nDCG@{judged.top}", "rankings": rows}


def _shown(gain: Difference | None) -> Json | None:
    return asdict(gain) | {"sure": gain.significant, "p": shown_p(gain.p)} if gain else None


def _others_lead(leaders: list[str], gains: Mapping[str, Difference]) -> str:
    name = min(leaders, key=lambda name: gains[name].p)
    gain = gains[name]
    if gain.significant:
        return f"{_winning(leaders, name)} {BASELINE} by {gain.mean:.3f} ({shown_p(gain.p)})."
    return f"{_leading(leaders)}, but a gain of {gain.mean:.3f} over {BASELINE} may be chance ({shown_p(gain.p)})."


def _lexical_leads(leaders: list[str], gains: Mapping[str, Difference]) -> str:
    if beaten := [name for name, gain in gains.items() if gain.significant]:
        return f"{_winning(leaders, BASELINE)} {listed(beaten)}."
    return f"{_leading(leaders)}, but that may be chance."


def _leading(leaders: list[str]) -> str:
    return f"{leaders[0]} leads" if len(leaders) == 1 else f"{listed(leaders)} share the lead"


def _winning(leaders: list[str], winner: str) -> str:
    return f"{_leading(leaders)}, and {'it' if len(leaders) == 1 else winner} beats"
