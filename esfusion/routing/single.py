"""`_search`, or one item of `_msearch`."""

from esfusion.errors import EsfusionError
from esfusion.routing.answer import answer
from esfusion.routing.call import Call, Forwarded, answer_with
from esfusion.routing.recognize import recognize
from esfusion.wire import Plan, Reply


def plan_search(call: Call, raw: bytes) -> Plan[Reply | Forwarded] | None:
    """Returns the plan for a search, or None if it goes to the cluster as it is."""
    try:
        found = recognize(call, raw)
    except EsfusionError as error:
        return answer_with(call.refusal(error))
    if not found:
        return None
    if found.syntax and not found.chooses and call.config.experiments:
        from esfusion.routing.arms import plan_trial  # most processes never need it

        if trial := plan_trial(call, found):
            return trial
    return answer(call, found) if found.concerns_esfusion else None
