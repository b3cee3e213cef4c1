"""One `_search`, or one item of an `_msearch`, from its request to its response."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import IndexRule
from esfusion.engines.elasticsearch import deprecation_warnings
from esfusion.engines.identify import engine_of, probe_search
from esfusion.engines.mappings import index_names, indices_in_pit
from esfusion.engines.memory import LONG, Fact
from esfusion.errors import EsfusionError, OverLimit, SettingError, Unsupported
from esfusion.request.body import Body, may_concern_esfusion, read_body
from esfusion.request.parse import Parsed
from esfusion.request.search import Search
from esfusion.request.view import read_view
from esfusion.responses import members
from esfusion.routing.call import Call, Failure, Forwarded, Outcome, Planned, answer_with, as_reply
from esfusion.routing.decide import after_failure, decide, forward_at_once
from esfusion.routing.filter_path import filtered
from esfusion.search.index_info import (
    IndexInfo,
    NothingToSearch,
    OtherModel,
    forget_vectors,
    known_fields,
    look_up,
    only_in_vector_index,
    other_model,
    vector_fields,
)
from esfusion.search.passages import with_passages
from esfusion.search.plan import run_job
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.session import PRESENTATION, Attempt, Session
from esfusion.search.trips import make_job
from esfusion.vectors.hiding import hide
from esfusion.vectors.index import NoVectors
from esfusion.wire import OUTCOME_HEADER, Json, Plan, Refused, Reply, Request, dumps, path_to, target_of, together

log = logging.getLogger("esfusion")

_PIT = Fact[tuple[list[str], IndexRule | None]]("indices and rule of a point in time", LONG, of_target=False)
_A_PASSAGE = dict.fromkeys(("text", "field", "start", "end", "score"), 1)
_WITH_PASSAGES = {"hits": {"hits": [{"_passages": [_A_PASSAGE]}]}, "passages": [_A_PASSAGE | {"_index": 1, "_id": 1}]}


def plan_search(call: Call, raw: bytes) -> Planned:
    """Parses a search, and returns its plan, or None if it goes to the cluster as it is."""
    if not (call.chooses or call.config.embedders or may_concern_esfusion(raw)):
        return None
    try:
        body = read_body(raw, call.params, call.headers, call.config.limits)
    except (EsfusionError, RecursionError) as error:
        return answer_with(call.refusal(error))
    if body and body.pit and call.config.rules and not (call.target or call.has_pit):
        return _in_point_in_time(call, body)
    try:
        request = body and call.parse(body)
    except (EsfusionError, RecursionError) as error:
        return _refuse(call, error)
    if request and request.searches_unlisted_fields and call.covered is None:
        return _with_covered_fields(call, raw)
    if request and request.search and not (request.obstacle or request.chooses) and call.config.experiments:
        from esfusion.routing.arms import plan_trial  # most processes never need it

        if trial := plan_trial(call, request, request.search):
            return trial
    return answer(call, request) if request and _concerns_esfusion(call, request) else None


def answer(call: Call, request: Parsed) -> Plan[Reply | Forwarded]:
    """Returns a search's response, its error, or the request to forward."""
    try:
        outcome = forward_at_once(call, request) or (yield from _run_hybrid_search(call, request))
        answered = outcome if isinstance(outcome, Reply) else (yield from _leave_to_cluster(call, request, outcome))
        return (yield from _with_passages(call, request, answered))
    except NothingToSearch as nothing:
        return replace(nothing.empty, headers={OUTCOME_HEADER: call.tell(Outcome("forwarded", "nothing_to_fuse"))})
    except (EsfusionError, Refused, RecursionError) as error:
        return (yield from _refuse(call, error))


def _run_hybrid_search(call: Call, request: Parsed) -> Plan[Reply | Outcome]:
    """Looks up the index, chooses the profile and runs the search. Returns why not, if the cluster is to answer it."""
    started, index, vectors = time.monotonic(), None, None
    try:
        search, index, vectors = yield from look_up_index(call, request)
        profile = decide(call, request, search, index)
        if isinstance(profile, Outcome):
            return profile
        job = make_job(hiding_vectors(search, index), profile, index, call.config, request.rule)
        response = yield from run_job(job, vectors, call.watcher)
    except NothingToSearch:
        raise
    except (EsfusionError, Refused) as error:
        if request.rule and isinstance(error, NoVectors | OtherModel):
            forget_vectors(call.facts, request.rule)
        misfit = vectors and vectors.misfit_in(error)
        if misfit and request.syntax != "text":
            raise misfit from None
        return after_failure(call, request, index, misfit or error, embedder_failed=bool(vectors and vectors.failure))
    is_copy = profile.mode == "compat"
    warnings = deprecation_warnings(request.forwarded, index.engine, profile.compat_version) if is_copy else ()
    response["took"] = round((time.monotonic() - started) * 1000)
    outcome = _outcome_of(response, vectors)._replace(only_reorders=job.adds_no_documents)
    return Reply(200, response, {OUTCOME_HEADER: call.tell(outcome)}, warnings)


def look_up_index(call: Call, request: Parsed) -> Plan[tuple[Search, IndexInfo, QueryVectors]]:
    """Returns a request's search, what is known of its indices, and the vectors that it may have made."""
    if request.obstacle or not request.search:
        if request.syntax != "text":  # which tells whether the cluster can answer it
            yield from engine_of(call.facts)
        problem = "this is not a hybrid search, nor a text search under a rule with an embedder"
        raise request.obstacle or EsfusionError(problem)
    vectors = QueryVectors(request.rule, call.headers, request.to_embed)
    plans: list[Plan[Any]] = [
        look_up(call.facts, request.search, call.config, call.rule, request.rule if request.to_embed else None),
        vectors.check_access(call.facts, call.params),
    ]
    index, _ = yield from together(plans, len(plans))
    may_name_a_model = index.pipeline.definition and request.rule and request.syntax != "text"
    if may_name_a_model and (enrichers := index.pipeline.enrichers):
        request = call.parse(request.given, enrichers)  # its legs may name the embedder only now
        vectors = QueryVectors(request.rule, call.headers, request.to_embed)
        yield from vectors.check_access(call.facts, call.params)
    assert request.search
    return request.search, index, vectors


def hiding_vectors(search: Search, index: IndexInfo) -> Search:
    if not index.fields.hidden:
        return search
    return replace(search, view=read_view(hide(search.view.rest, {}, index.fields.hidden)[0], search.params))


def _outcome_of(response: Json, vectors: QueryVectors) -> Outcome:
    notes = response.get("fusion", {})
    if "failed_legs" in notes:
        return Outcome("degraded", "embedder" if vectors.failure else "leg_failed")
    if response["_shards"]["failed"] or response["timed_out"] or notes.keys() & {"partial_legs", "vanished_hits"}:
        return Outcome("degraded", "partial")
    if "missing_vectors" in notes:
        return Outcome("degraded", "missing_vectors")
    narrow = notes.get("narrow_filter")
    return Outcome("degraded", "narrow_filter", fields=narrow["fields"]) if narrow else Outcome("fused")


def _concerns_esfusion(call: Call, request: Parsed) -> bool:
    has_text_or_vectors = request.searched or request.asks_to_embed or request.names_vectors
    if request.chooses or has_text_or_vectors or request.syntax not in (None, "sum"):
        return True
    if call.is_concerned and (request.syntax or request.has_pins):
        return True
    known = known_fields(call.facts)
    return bool(request.rule and request.rule.fields and request.shows_documents and (not known or known.hidden))


def _leave_to_cluster(call: Call, request: Parsed, outcome: Outcome) -> Plan[Reply | Forwarded]:
    """Returns a search as the cluster can take it, or the cluster's answer with the mark of a degraded search."""
    if outcome.cause:
        log.warning("did not fuse a search (%s): %s", outcome, _summary(outcome.cause))
    body, vectors = request.forwarded, QueryVectors(request.rule, call.headers, request.asks_to_embed)
    needs_fields = request.shows_documents or request.names_vectors
    fields = yield from vector_fields(call.facts, call.params, call.text_rule if needs_fields else None)
    if request.names_vectors and request.rule and fields.is_nowhere(request.rule.vector_field):
        fields = yield from vector_fields(call.facts.afresh(), call.params, call.text_rule)  # it may just be mapped
        if fields.is_nowhere(request.rule.vector_field):
            raise only_in_vector_index(request.rule.vector_field)
    if error := (yield from other_model(call.facts, call.params, request.rule if request.asks_to_embed else None)):
        raise error
    yield from vectors.check_access(call.facts, call.params)
    yield from vectors.require()
    body, params = hide(body, call.params_for_cluster, fields.hidden)
    if request.syntax == "hybrid" and call.rule and call.rule.pipeline and "search_pipeline" not in params:
        body = {"search_pipeline": call.config.pipelines[call.rule.pipeline]} | body  # the cluster does not know it
    given, raw = request.given
    if body != given:  # what has not changed keeps its bytes, and so its numbers' digits
        parts = members(raw) if given else {}
        kept = {key: part for key, part in parts.items() if key in body and body[key] == given[key]}
        raw = dumps(body | kept, vectors.made)
    forwarded = Forwarded(params, raw, call.tell(outcome._replace(fields=request.searched)))
    if outcome.kind == "forwarded" or not outcome.cause:
        return forwarded
    reply = yield from search_as_it_is(call, forwarded)
    notes = {"failed_legs": ["knn"], "errors": {"knn": as_reply(outcome.cause).cause}}
    return replace(reply, body=reply.body | {"fusion": notes}) if reply.ok else reply


def search_as_it_is(call: Call, request: Forwarded) -> Plan[Reply]:
    """Sends a `_search` for the caller, where the driver cannot simply forward it."""
    params = {key: value for key, value in request.params.items() if key not in PRESENTATION}
    index = "" if call.has_pit else call.target
    (reply,) = yield [Request("POST", path_to(index, "_search"), params, request.body, sources="whole")]
    if not request.outcome or reply.status in (401, 403):  # a stranger learns nothing of the rules
        return reply
    return replace(reply, headers={OUTCOME_HEADER: request.outcome})


def _with_passages(call: Call, request: Parsed, answered: Reply | Forwarded) -> Plan[Reply | Forwarded]:
    """Adds `_passages` to each hit, however it was found, if the rule has passages and the response can show them."""
    search, rule, wanted = request.search, request.rule, 0
    with suppress(SettingError):  # its settings are those of `compat`
        wanted = request.choices.profile(call.config, "auto").passages if search or request.chooses else 0
    if wanted and not (rule and rule.passages):
        raise SettingError(("fusion", "passages"), "needs a rule for the index that has `passages`")
    if not ((search or wanted) and rule and rule.passages and request.shows_documents):
        return answered
    if (search and "format" in search.view.features) or not filtered(
        _WITH_PASSAGES, call.params.get("filter_path", "")
    ):
        return answered
    reply = answered if isinstance(answered, Reply) else (yield from search_as_it_is(call, answered))
    if not (search and reply.ok and reply.body["hits"]["hits"]):
        return replace(reply, body=reply.body | {"passages": []}) if wanted and reply.ok else reply
    try:
        index = yield from look_up(call.facts, search, call.config, call.rule)
        job = make_job(search, BUILT_IN["rrf"], index, call.config, rule)
    except (EsfusionError, Refused):  # its documents cannot be read as the request would read them
        return reply
    vectors = QueryVectors(rule, call.headers, request.to_embed, only_cached=True)
    session = Session(job, Attempt.at(job, is_last=True), vectors)
    return replace(reply, body=(yield from with_passages(session, reply.body, wanted)))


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


def _with_covered_fields(call: Call, raw: bytes) -> Plan[Reply | Forwarded]:
    """Plans a search again, once it is known which of its fields are sub-fields or copies of the rule's."""
    plan = plan_search((yield from call.with_covered_fields()), raw)
    return (yield from plan) if plan else call.forward_unread(raw)


def _in_point_in_time(call: Call, body: Body) -> Plan[Reply | Forwarded]:
    """Plans a search that names no index under the rule for the indices of its point in time."""
    try:
        indices, rule = yield from call.facts.recall(_PIT, _indices_and_rule(call, body.pit), hash(body.pit["id"]))
    except Refused as refusal:  # it has expired, or is not this caller's
        return refusal.reply
    facts = replace(call.facts, target=",".join(map(quote, indices)))
    call = replace(call, facts=facts, has_pit=True, rule_of_pit=rule)
    plan = plan_search(call, body.raw)
    return (yield from plan) if plan else call.forward_unread(body.raw)


def _indices_and_rule(call: Call, pit: object) -> Plan[tuple[list[str], IndexRule | None]]:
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
