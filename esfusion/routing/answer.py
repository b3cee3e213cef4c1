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
from esfusion.errors import EsfusionError, Unsupported
from esfusion.routing.asked import Asked, read_request
from esfusion.routing.call import Call, Failure, Forwarded
from esfusion.routing.decide import Decision, Forward, Fuse, Known, Refuse, after_failure, decide
from esfusion.routing.recognize import Recognized
from esfusion.search.job import Target, make_job
from esfusion.search.pipelines import FoundPipeline, find_pipeline
from esfusion.search.plan import run_job
from esfusion.search.query_vectors import NothingToSearch
from esfusion.wire import Plan, Refused, Reply, dumps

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
    except NothingToSearch as nothing:
        return nothing.empty
    except (EsfusionError, Refused, RecursionError) as error:
        return (yield from _refuse(call, error))
    return replace(outcome, body=outcome.body | {"took": round((time.monotonic() - started) * 1000)})


def _fuse(asked: Asked) -> Plan[Reply | Forward | Refuse]:
    """Looks up what the decision still depends on, and fuses the search if it stands."""
    call, known = asked.call, Known()
    try:
        if asked.syntax == "text":
            asked.search  # noqa: B018  # one that cannot gain a leg costs no look-up
        lacking = yield from _indices_without_vectors(asked)
    except Refused:  # the cluster refuses the search in its own words
        return Forward("no_index")
    except Unsupported as error:
        return after_failure(asked, known, error)
    try:
        engine = yield from engine_of(call.facts)
        known = Known(engine)
        pipeline = yield from find_pipeline(engine, call.facts, asked.search, call.config, call.rule)
        known = Known(engine, pipeline, lacking)
        decision = decide(asked, known)
        if not isinstance(decision, Fuse):
            return decision
        return (yield from _run(asked, engine, pipeline, decision.profile))
    except NothingToSearch:
        raise
    except (EsfusionError, Refused) as error:
        if clearer := asked.vectors and asked.vectors.clarify(error):
            return Refuse(clearer)
        return after_failure(asked, known, error)


def _run(asked: Asked, engine: Engine, pipeline: FoundPipeline, profile: Profile) -> Plan[Reply]:
    call = asked.call
    if asked.vectors:
        yield from asked.vectors.permit(call.target, call.params)
    job = yield from make_job(Target(engine, call.facts, call.config.limits), asked.search, profile, pipeline)
    response = yield from run_job(job, asked.vectors, call.watcher)
    warnings = deprecation_warnings(asked.body, engine, profile.compat_version) if profile.mode == "compat" else ()
    return Reply(200, response, warnings=warnings)


def _indices_without_vectors(asked: Asked) -> Plan[list[str]]:
    """Returns the indices of a text search that lack the rule's vector field."""
    call, rule = asked.call, asked.call.text_rule
    if asked.syntax != "text" or not rule or call.facts.get(_HAS_VECTORS, rule.vector_field):
        return []
    lacking, indices = yield from indices_lacking(call.target, call.params, rule.vector_field)
    if indices and lacking == indices:
        names = ", ".join(indices[:3])
        raise EsfusionError(f"the rule's vector_field [{rule.vector_field}] is not a vector field of [{names}]")
    if indices and not lacking:
        call.facts.put(_HAS_VECTORS, True, rule.vector_field)
    return lacking


def _forward(asked: Asked, found: Recognized, decision: Forward) -> Plan[Forwarded]:
    call, body = asked.call, asked.body
    if decision.warning:
        log.warning("forwarded a search that %s", decision.warning)
    if asked.vectors and asked.vectors.are_in(body):
        yield from asked.vectors.permit(call.target, call.params)
        yield from asked.vectors.require()
    names_pipeline = body.get("search_pipeline") or call.params.get("search_pipeline")
    if asked.syntax == "hybrid" and not names_pipeline and call.rule and call.rule.pipeline:
        body = body | {"search_pipeline": call.config.pipelines[call.rule.pipeline]}  # the cluster does not know it
    return Forwarded(call.params, found.raw if body == found.body else dumps(body))


def _refuse(call: Call, error: Failure) -> Plan[Reply]:
    if call.may_be_stranger and call.config.has_own_names and not isinstance(error, Refused):
        # Our errors list the config's profiles and models, so the cluster has the first word.
        (reply,) = yield [probe_search(call.target, {})]
        if reply.status in (401, 403):
            return reply
    return call.refusal(error)
