"""Answers a search with the arms of an experiment, through the same code that serves a profile."""

from dataclasses import replace

from esfusion.errors import EsfusionError
from esfusion.experiments.trial import Trial, fits, unit_of, unmeasured
from esfusion.request.body import Body
from esfusion.request.parse import Parsed, check_size
from esfusion.request.search import Search
from esfusion.routing.answer import answer, search_as_it_is
from esfusion.routing.call import Call, Forwarded, Outcome, Planned, as_reply
from esfusion.routing.decide import chosen_profile
from esfusion.routing.plans import prepare
from esfusion.search.index_info import NothingToSearch
from esfusion.wire import Json, Plan, Refused, Reply, dumps


def plan_trial(call: Call, request: Parsed, search: Search) -> Planned:
    """Returns the plan for a search that takes part in an experiment."""
    if not (experiment := call.experiment):
        return None
    try:
        check_size(search, call.config.limits)
    except (EsfusionError, RecursionError):
        return None
    key = call.headers.get(experiment.key_header) or None
    if not experiment.in_sample(key or unit_of(search)):
        return None

    def arm(name: str | None, best: int | None) -> Plan[Reply]:
        armed, body = replace(call, client_choice=name or call.client_choice), request.given.value
        mode = call.config.profiles[name].mode if name else None
        if best is not None:
            if mode != "own" and search.syntax in ("retriever", "rank"):  # which refuse a size above their window
                best = min(best, search.root.window or 0)
            params = {key: each for key, each in call.params.items() if key not in ("from", "size")}
            armed = replace(armed, params=params)
            body = body | {"from": 0, "size": best}
        if experiment.type == "shadow" and name == experiment.arms[1] and "ubi" in search.view.features:
            body = {key: value for key, value in body.items() if key != "ext"}  # the cluster logs only what is shown
        # A text search's native form is the one that it came in.
        return _arm(armed, body, natively=mode == "native" and search.syntax != "text" and not search.boosts)

    if fits(search, experiment) and (key or experiment.type != "split" or not search.view.sorted_by):
        return Trial(experiment, search, key, arm, chosen_profile(call, request, None).name).run()
    if not (key and experiment.type == "split"):
        return None
    # A user who scrolls or counts what the arm has found, or gets its facets, must not lose those hits.
    armed = replace(call, client_choice=experiment.arm_for(key))
    return (
        answer(armed, armed.parse(request.given)) if search.syntax == "text" else unmeasured(arm, armed.client_choice)
    )


def _arm(call: Call, body: Json, natively: bool) -> Plan[Reply]:
    try:
        plan = _in_native_syntax(call, body) if natively else answer(call, call.parse(Body(body, dumps(body))))
        outcome = yield from plan
    except NothingToSearch as nothing:
        return nothing.empty
    except (EsfusionError, Refused) as error:
        return as_reply(error)
    return outcome if isinstance(outcome, Reply) else (yield from search_as_it_is(call, outcome))


def _in_native_syntax(call: Call, body: Json) -> Plan[Reply | Forwarded]:
    prepared = yield from prepare(call, body)
    # OpenSearch's `hybrid` query fails if its shards' results are reduced in batches, which only saves memory.
    params = {key: value for key, value in prepared.search.params.items() if key != "batched_reduce_size"}
    return Forwarded(params, dumps(prepared.native_body()), call.tell(Outcome("forwarded", "native")))
