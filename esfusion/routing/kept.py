"""What changes for a search of an index whose vectors esfusion keeps: hidden fields, and each hit's passages."""

from collections.abc import Callable
from dataclasses import replace

from esfusion.errors import EsfusionError
from esfusion.responses import members
from esfusion.routing.answer import search_as_it_is
from esfusion.routing.asked import read_request
from esfusion.routing.call import Call, Forwarded, Planned, as_reply
from esfusion.routing.filter_path import filtered
from esfusion.routing.recognize import Recognized
from esfusion.search.passages import Question, with_passages
from esfusion.syntax.body import refuse_repeated_keys
from esfusion.vectors.hiding import hide
from esfusion.vectors.kept import kept_fields, remembered
from esfusion.wire import Json, Plan, Refused, Reply, dumps

_POSITION = "seq_no_primary_term"
_A_PASSAGE = {"hits": {"hits": [{"_passages": [dict.fromkeys(("text", "field", "start", "end", "score"), 1)]}]}}


def may_be_kept(call: Call, found: Recognized) -> bool:
    """Tells whether a search can show documents of an index that has fields of esfusion's, as far as is known."""
    if not (call.text_rule and call.text_rule.fields):
        return False
    if found.body.get("size") == 0 and "size" not in call.params and b"top_hits" not in found.raw:
        return False
    kept = remembered(call.facts)
    return kept is None or bool(kept.hidden)


def plan_kept(
    call: Call, found: Recognized, plan_search: Callable[[Call, Recognized], Planned]
) -> Plan[Reply | Forwarded]:
    """Runs `plan_search` for the search as it must be sent, and adds to its hits."""
    assert call.text_rule
    kept = yield from kept_fields(call.facts, call.params, call.text_rule)
    shows_passages = bool(kept.hidden) and _shows_passages(call, found)
    sent_call, sent = call, found
    if kept.hidden:
        try:
            refuse_repeated_keys(found.body, found.raw)
            body, params = hide(found.body, call.params, kept.hidden)
        except EsfusionError as error:
            return as_reply(error)
        if shows_passages:
            body, params = body | {_POSITION: True}, {key: each for key, each in params.items() if key != _POSITION}
        sent_call, sent = replace(call, params=params), _with_body(found, body)
    plan = plan_search(sent_call, sent)
    answer = (yield from plan) if plan else sent_call.forward_unread(sent.raw)
    if not shows_passages:
        return answer
    reply = (yield from search_as_it_is(call, answer)) if isinstance(answer, Forwarded) else answer
    try:
        return replace(reply, body=(yield from _add_passages(call, found, reply.body))) if reply.ok else reply
    except Refused as refusal:
        return refusal.reply


def _with_body(found: Recognized, body: Json) -> Recognized:
    """Returns the search with another body, whose unchanged parts keep their bytes."""
    changed = {key: value for key, value in body.items() if found.body.get(key) != value}
    parts = members(found.raw) if found.body else {}
    return replace(found, body=body, raw=dumps(parts | changed)) if changed else found


def _shows_passages(call: Call, found: Recognized) -> bool:
    rule = call.text_rule
    if not (found.syntax and rule and any(each.passages for each in (rule, *rule.others))):
        return False
    try:
        is_asked_for = "filter_path" not in call.params or filtered(_A_PASSAGE, call.params["filter_path"])
        chosen = read_request(call, found).call.text_rule
    except (EsfusionError, RecursionError):  # the search itself will be refused
        return False
    return bool(is_asked_for and chosen and chosen.passages and call.params.get("format", "json") == "json")


def _add_passages(call: Call, found: Recognized, response: Json) -> Plan[Json]:
    asked, hits = read_request(call, found), response["hits"]["hits"]
    assert asked.call.text_rule
    assert asked.vectors
    try:
        search = asked.search
        asked.vectors.fill_from_cache()
        question = Question.of(asked.call.text_rule, search)
    except EsfusionError:  # it was forwarded, as one with two texts is
        question = Question.of_query(asked.call.text_rule, found.body.get("query"))
    hits = yield from with_passages(question, hits, call.facts, call.params, found.body.get("pit"))
    if str(call.params.get(_POSITION, found.body.get(_POSITION, False))).lower() not in ("true", ""):
        hits = [{key: value for key, value in hit.items() if key not in ("_seq_no", "_primary_term")} for hit in hits]
    return response | {"hits": response["hits"] | {"hits": hits}}
