"""Carries out what `decide.py` decides for one search."""

import logging
import time
from dataclasses import replace

from esfusion.config import Profile
from esfusion.engines.dialect import Engine
from esfusion.engines.elasticsearch import deprecation_warnings
from esfusion.engines.identify import engine_of, probe_search
from esfusion.engines.mappings import indices_lacking
from esfusion.engines.memory import SHORT, Fact
from esfusion.errors import EsfusionError, OverLimit, Unsupported
from esfusion.routing.asked import Asked, read_request
from esfusion.routing.call import Call, Failure, Forwarded, as_reply
from esfusion.routing.decide import Decision, Degrade, Forward, Fuse, Known, Refuse, after_failure, decide
from esfusion.routing.recognize import Recognized
from esfusion.search.job import Target, make_job
from esfusion.search.pipelines import FoundPipeline, find_pipeline
from esfusion.search.plan import run_job
from esfusion.search.query_vectors import NothingToSearch
from esfusion.search.report import Outcome
from esfusion.search.session import PRESENTATION
from esfusion.syntax.pinned import without_pinned
from esfusion.syntax.queries import find
from esfusion.wire import OUTCOME_HEADER, Json, Plan, Refused, Reply, Request, dumps, path_to

log = logging.getLogger("esfusion")

_HAS_VECTORS = Fact[bool]("has vector field", SHORT, is_hint=True)


def answer(call: Call, found: Recognized) -> Plan[Reply | Forwarded]:
    """Returns a search's fused response, its error, or the request to forward."""
    started = time.monotonic()
    try:
        asked = read_request(call, found)
        outcome: Decision | Reply = decide(asked, Known())
        if isinstance(outcome, Fuse):
            outcome = yield from _fuse(asked)
        if isinstance(outcome, Refuse):
            raise outcome.error
        if isinstance(outcome, Forward):
            return (yield from _forward(asked, found, outcome))
        if isinstance(outcome, Degrade):
            return (yield from _degrade(asked, outcome))
    except NothingToSearch as nothing:
        return replace(nothing.empty, headers={OUTCOME_HEADER: call.tell(Outcome("forwarded", "nothing_to_fuse"))})
    except (EsfusionError, Refused, RecursionError) as error:
        return (yield from _refuse(call, error))
    return replace(outcome, body=outcome.body | {"took": round((time.monotonic() - started) * 1000)})


def _fuse(asked: Asked) -> Plan[Reply | Forward | Degrade | Refuse]:
    """Looks up what the decision still depends on, and fuses the search if it stands."""
    call, known = asked.call, Known()
    try:
        if asked.syntax == "text":
            asked.search  # noqa: B018  # one that cannot gain a leg costs no look-up
        lacking = yield from _indices_without_vectors(asked)
    except Refused:  # the cluster refuses the search in its own words
        return Forward("refused")
    except EsfusionError as error:
        return after_failure(asked, known, error)
    try:
        engine = yield from engine_of(call.facts)
        known = Known(engine)
        pipeline = yield from find_pipeline(engine, call.facts, asked.search, call.config, call.rule)
        asked, known = asked.under(pipeline), Known(engine, pipeline, lacking)
        decision = decide(asked, known)
        if not isinstance(decision, Fuse):
            return decision
        return (yield from _run(asked, engine, pipeline, decision.profile))
    except NothingToSearch:
        raise
    except (EsfusionError, Refused) as error:
        clearer = asked.vectors and asked.vectors.clarify(error)
        if clearer and asked.syntax != "text":
            return Refuse(clearer)
        return after_failure(asked, known, clearer or error)


def _run(asked: Asked, engine: Engine, pipeline: FoundPipeline, profile: Profile) -> Plan[Reply]:
    call = asked.call
    if asked.vectors:
        yield from asked.vectors.permit(call.facts, call.params)
    target = Target(engine, call.facts, call.config.limits, call.text_rule)
    job = yield from make_job(target, asked.search, profile, pipeline)
    response = yield from run_job(job, asked.vectors, call.watcher)
    warnings = deprecation_warnings(asked.body, engine, profile.compat_version) if profile.mode == "compat" else ()
    return Reply(200, response, {OUTCOME_HEADER: call.tell(_outcome_of(asked, response))}, warnings)


def _outcome_of(asked: Asked, response: Json) -> Outcome:
    notes = response.get("fusion", {})
    if "failed_legs" in notes:
        return Outcome("degraded", "embedder" if asked.vectors and asked.vectors.are_to_blame else "leg_failed")
    if response["_shards"]["failed"] or response["timed_out"] or notes.keys() & {"partial_legs", "vanished_hits"}:
        return Outcome("degraded", "partial")
    return Outcome("degraded", "no_cut_off") if "cut_off" in notes else Outcome("fused")


def _indices_without_vectors(asked: Asked) -> Plan[list[str]]:
    """Returns the indices of a text search that lack the rule's vector field."""
    call, rule = asked.call, asked.call.text_rule
    if asked.syntax != "text" or not rule or call.facts.get(_HAS_VECTORS, rule.vector_field):
        return []
    lacking, indices = yield from indices_lacking(call.target, call.params, rule.vector_field)
    if indices and not lacking:
        call.facts.put(_HAS_VECTORS, True, rule.vector_field)
    return lacking


def _forward(asked: Asked, found: Recognized, decision: Forward) -> Plan[Forwarded]:
    call, body = asked.call, asked.body if decision.reason == "native" else _with_pins(asked.body)
    if decision.cause:
        log.warning("forwarded a search that could not be fused: %s", _summary(decision.cause))
    if asked.vectors and asked.vectors.are_in(body):
        yield from asked.vectors.permit(call.facts, call.params)
        yield from asked.vectors.require()
    names_pipeline = body.get("search_pipeline") or call.params.get("search_pipeline")
    if asked.syntax == "hybrid" and not names_pipeline and call.rule and call.rule.pipeline:
        body = body | {"search_pipeline": call.config.pipelines[call.rule.pipeline]}  # the cluster does not know it
    outcome = call.tell(Outcome("forwarded", decision.reason))
    detail = as_reply(decision.cause).cause["reason"] if decision.cause else None
    return Forwarded(call.params, found.raw if body == found.body else dumps(body), outcome, detail)


def _degrade(asked: Asked, decision: Degrade) -> Plan[Reply]:
    """Returns the cluster's answer to a text search as it came, marked."""
    log.warning("answered a text search without its kNN leg (%s): %s", decision.reason, _summary(decision.cause))
    outcome = asked.call.tell(Outcome("degraded", decision.reason))
    reply = yield from search_as_it_is(asked.call, Forwarded(asked.call.params, dumps(_with_pins(asked.body)), outcome))
    notes = {"failed_legs": ["knn"], "errors": {"knn": as_reply(decision.cause).cause}}
    return replace(reply, body=reply.body | {"fusion": notes}) if reply.ok else reply


def search_as_it_is(call: Call, request: Forwarded) -> Plan[Reply]:
    """Sends a `_search` for the caller, where the driver cannot simply forward it."""
    params = {key: value for key, value in request.params.items() if key not in PRESENTATION}
    index = "" if call.has_pit else call.target
    (reply,) = yield [Request("POST", path_to(index, "_search"), params, request.body, sources="whole")]
    if not request.outcome or reply.status in (401, 403):  # a stranger learns nothing of the rules
        return reply
    return replace(reply, headers={OUTCOME_HEADER: request.outcome})


def _with_pins(body: Json) -> Json:
    """Writes out a `pinned` query, so that it works on any cluster."""
    return body | {"query": without_pinned(body["query"])} if find(body.get("query"), "pinned") else body


def _summary(error: EsfusionError | Refused) -> str:
    """Returns what may be logged of an error. Most messages can quote the search, so only their type is."""
    if isinstance(error, Unsupported):
        return f"[{error.feature}]"
    return str(error) if isinstance(error, OverLimit) else str(as_reply(error).cause["type"])


def _refuse(call: Call, error: Failure) -> Plan[Reply]:
    if call.may_be_stranger and call.config.has_own_names and not isinstance(error, Refused):
        # Our errors list the config's profiles and models, so the cluster has the first word.
        (reply,) = yield [probe_search(call.target, {})]
        if reply.status in (401, 403):
            return reply
    return call.refusal(error)
