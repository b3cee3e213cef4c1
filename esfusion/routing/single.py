"""`_search`, or one item of `_msearch`."""

from dataclasses import replace
from urllib.parse import quote

from esfusion.config.settings import IndexRule
from esfusion.engines.mappings import index_names, indices_in_pit
from esfusion.engines.memory import LONG, Fact
from esfusion.errors import EsfusionError
from esfusion.routing.answer import answer
from esfusion.routing.call import Call, Forwarded, Planned, answer_with
from esfusion.routing.kept import may_be_kept, plan_kept
from esfusion.routing.recognize import Recognized, recognize
from esfusion.wire import Plan, Refused, Reply, target_of

_PIT = Fact[tuple[list[str], IndexRule | None]]("indices and rule of a point in time", LONG, of_target=False)


def plan_search(call: Call, raw: bytes) -> Planned:
    """Returns the plan for a search, or None if it goes to the cluster as it is."""
    try:
        found = recognize(call, raw)
    except (EsfusionError, RecursionError) as error:
        return answer_with(call.refusal(error))
    pit = found.body.get("pit") if found and not call.target and call.config.rules else None
    if found and isinstance(pit, dict) and isinstance(pit.get("id"), str):
        return _in_point_in_time(call, found)
    return plan_kept(call, found, _plan) if found and may_be_kept(call, found) else _plan(call, found)


def _plan(call: Call, found: Recognized | None) -> Planned:
    if not found:
        return None
    if found.syntax and not found.chooses and call.config.experiments:
        from esfusion.routing.arms import plan_trial  # most processes never need it

        if trial := plan_trial(call, found):
            return trial
    return answer(call, found) if found.concerns_esfusion else None


def _in_point_in_time(call: Call, found: Recognized) -> Plan[Reply | Forwarded]:
    """Plans a search that names no index under the rule for the indices of its point in time."""
    pit = found.body["pit"]
    try:
        indices, rule = yield from call.facts.recall(_PIT, _look_up(call, pit), hash(pit["id"]))
    except Refused as refusal:  # it has expired, or is not this caller's
        return refusal.reply
    call = replace(
        call, facts=replace(call.facts, target=",".join(map(quote, indices))), has_pit=True, rule_of_pit=rule
    )
    plan = plan_search(call, found.raw) if indices else _plan(call, found)
    return (yield from plan) if plan else call.forward_unread(found.raw)


def _look_up(call: Call, pit: object) -> Plan[tuple[list[str], IndexRule | None]]:
    """Returns a point in time's indices, and the first rule that covers them by their names or by an alias."""
    indices = yield from indices_in_pit(pit)
    by_name = call.config.rule_for(indices) if indices else None
    for rule in call.config.rules if indices else ():
        if rule is by_name:
            break
        patterns = target_of(",".join(rule.patterns))
        try:
            behind = yield from index_names(patterns, {"ignore_unavailable": "true"})
        except Refused:  # another caller's indices
            continue
        if set(indices) <= set(behind):
            return indices, rule
    return indices, by_name
