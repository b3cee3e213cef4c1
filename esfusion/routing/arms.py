"""Answers a search with the arms of an experiment, through the same code that serves a profile."""

from dataclasses import replace

from esfusion.engines.identify import engine_of
from esfusion.errors import EsfusionError
from esfusion.experiments.trial import Trial, fits, unit_of, unmeasured
from esfusion.routing.answer import answer, search_as_it_is
from esfusion.routing.asked import read_request
from esfusion.routing.call import Call, Forwarded, as_reply
from esfusion.routing.recognize import Recognized
from esfusion.search.limits import check_legs
from esfusion.search.pipelines import find_pipeline, native_body
from esfusion.search.query_vectors import NothingToSearch
from esfusion.search.report import Outcome
from esfusion.wire import Plan, Refused, Reply, dumps


def plan_trial(call: Call, found: Recognized) -> Plan[Reply | Forwarded] | None:
    """Returns the plan for a search that takes part in an experiment."""
    experiment = call.experiment
    if not experiment:
        return None
    try:
        asked = read_request(call, found)
        search = asked.search
        check_legs(search, call.config.limits)
    except (EsfusionError, RecursionError):
        return None
    key = call.headers.get(experiment.key_header) or None
    if not experiment.in_sample(key or unit_of(search)):
        return None

    def arm(name: str | None, best: int | None) -> Plan[Reply]:
        armed, request = _under(call, name), found
        mode = call.config.profiles[name].mode if name else None
        if best is not None:
            if mode != "own" and found.syntax in ("retriever", "rank"):  # which refuse a size above their window
                best = min(best, search.root.window or 0)
            armed, request = _first_hits(armed, found, best)
        # A text search's native form is the one that it came in.
        return _arm(armed, request, natively=mode == "native" and found.syntax != "text" and not search.boosts)

    if fits(search, experiment):
        return Trial(experiment, search, key, arm).run()
    if not (key and experiment.type == "split"):
        return None
    # A user who sorts or counts what the arm has found, or gets its facets, must not lose those hits.
    profile = experiment.arm_for(key)
    return answer(_under(call, profile), found) if found.syntax == "text" else unmeasured(arm, profile)


def _under(call: Call, profile: str | None) -> Call:
    return replace(call, client_choice=profile or call.client_choice)


def _first_hits(call: Call, found: Recognized, count: int) -> tuple[Call, Recognized]:
    params = {key: value for key, value in call.params.items() if key not in ("from", "size")}
    body = found.body | {"from": 0, "size": count}
    return replace(call, params=params), replace(found, body=body, raw=dumps(body))


def _arm(call: Call, found: Recognized, natively: bool) -> Plan[Reply]:
    try:
        outcome = yield from (_in_native_syntax(call, found) if natively else answer(call, found))
    except NothingToSearch as nothing:
        return nothing.empty
    except (EsfusionError, Refused) as error:
        return as_reply(error)
    if isinstance(outcome, Reply):
        return outcome
    return (yield from search_as_it_is(call, outcome))


def _in_native_syntax(call: Call, found: Recognized) -> Plan[Reply | Forwarded]:
    asked = read_request(call, found)
    if asked.vectors:
        yield from asked.vectors.permit(call.facts, call.params)
        yield from asked.vectors.require()
    engine = yield from engine_of(call.facts)
    pipeline = yield from find_pipeline(engine, call.facts, asked.search, call.config, call.rule)
    # OpenSearch's `hybrid` query fails if its shards' results are reduced in batches, which only saves memory.
    params = {key: value for key, value in asked.search.params.items() if key != "batched_reduce_size"}
    return Forwarded(
        params, dumps(native_body(engine, asked.search, pipeline)), call.tell(Outcome("forwarded", "native"))
    )
