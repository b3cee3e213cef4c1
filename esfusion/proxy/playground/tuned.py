"""Tunes a profile on the page's grades, with the code of `esfusion tune`."""

from collections.abc import Sequence

import msgspec
import numpy as np

from esfusion.errors import EsfusionError
from esfusion.proxy.playground.forms import JudgedQuery
from esfusion.proxy.playground.setting import read_setting
from esfusion.ranking.recording import Documents, Recording
from esfusion.relevance.inputs.naming import name_of
from esfusion.routing.call import Call
from esfusion.tuning.record import DEPTH, admitting
from esfusion.tuning.save import chosen, remarks_on
from esfusion.tuning.study import Study
from esfusion.tuning.tune import tune
from esfusion.wire import Json, Plan, loads, together

# From 60, tuning may fit a model, and only the command can write that to a file beside the config.
MOST_QUERIES = 50
_AT_ONCE = 4


def record(call: Call, queries: Sequence[JudgedQuery]) -> Plan[list[Recording]]:
    setting, documents = read_setting(call, {}).as_auto(), Documents()

    def one(text: str) -> Plan[Recording]:
        prepared = yield from setting.prepare(text, 10)
        return (yield from prepared.record(DEPTH, documents))

    return together([one(each.query) for each in queries], _AT_ONCE)


def fit(
    recordings: Sequence[Recording], queries: Sequence[JudgedQuery], cutoff: int, inherited: Json
) -> tuple[Json, str]:
    """Returns the tuned settings, and a verdict that says how sure their gain is."""
    grades = [{_name(key): grade for key, grade in each.grades.items()} for each in queries]
    outcome = tune(Study(recordings, grades, cutoff, admits=admitting(inherited)), np.arange(len(recordings)))
    if outcome.choice.failure:
        raise EsfusionError(f"Nothing was tuned: {outcome.choice.failure}")
    if outcome.choice.fitted:
        raise EsfusionError("the best profile needs a fitted file. Export the judgments, and run esfusion tune")
    choice = chosen(outcome, (each.query for each in queries)).keeping(inherited)
    return choice.settings, " ".join([outcome.verdict, *remarks_on(inherited)])


def _name(key: str) -> str:
    try:
        return name_of(*msgspec.convert(loads(key.encode()), tuple[str | None, str]))
    except ValueError:
        raise EsfusionError(f"a grade's key must be a JSON list of an index and an id, not {key[:80]!r}") from None
