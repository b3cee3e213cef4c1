"""Turns the clicks in experiment logs into judgments."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from esfusion.errors import EsfusionError
from esfusion.experiments.clicks import Oddities, shown_on, with_clicks
from esfusion.experiments.log import LogReader
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import Judgments, tidy
from esfusion.relevance.inputs.queries import Query

_GRADES = 4
# Each hit starts with this many unclicked looks, so one click far down the page does not make it the best.
_PRIOR_LOOKS = 0.5


def judgments_from(logs: Sequence[Path]) -> Dataset:
    """Grades the hits in some logs by their clicks.

    A hit at rank r is taken to be seen once in r searches (Joachims, Swaminathan and Schnabel 2017). Its clicks for
    each look, against those of the query's best hit, give a grade from 0 to 4.
    """
    looks: defaultdict[str, Counter[str]] = defaultdict(Counter)
    clicks: defaultdict[str, Counter[str]] = defaultdict(Counter)
    oddities: Oddities = defaultdict(Counter)
    without_text = 0
    reader = LogReader(logs)
    for search, clicked in with_clicks(reader, oddities):
        if not search.query:
            without_text += 1
            continue
        text = tidy(search.query)
        for place, (_, name) in enumerate(shown_on(search)):
            looks[text][name] += 1 / (search.start + place + 1)  # type: ignore[assignment]
            clicks[text][name] += 1 if place in clicked else 0
    judgments: Judgments = {}
    for text in sorted(clicks):
        rates = {name: count / (looks[text][name] + _PRIOR_LOOKS) for name, count in clicks[text].items()}
        if best := max(rates.values()):
            judgments[text] = {name: round(_GRADES * rate / best) for name, rate in rates.items()}
    notes = []
    if reader.torn:
        notes.append(f"{reader.torn:,} lines are not records of an experiment's log in UTF-8, and are left out.")
    if not judgments:
        why = (
            "they hold no query text; set log_query_text"
            if without_text and not clicks
            else "no search in them has a click"
        )
        raise EsfusionError(" ".join([f"the logs give no judgments: {why}.", *notes]))
    if without_text:
        notes.append(f"{without_text:,} searches in the logs have no query text, and are left out.")
    return Dataset([Query(text, text) for text in judgments], judgments, notes)
