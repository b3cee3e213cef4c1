"""`_msearch` and `_msearch/template`: fuses the hybrid items, and lets the cluster answer the others."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from esfusion.errors import EsfusionError, OverLimit
from esfusion.request.body import asks_for_fusion, meant_for_fusion, read_object
from esfusion.routing.call import Call, Forwarded, Planned, answer_with, as_reply
from esfusion.search.session import PRESENTATION
from esfusion.wire import (
    OUTCOME_HEADER,
    PROFILE_HEADER,
    Plan,
    Refused,
    Reply,
    Request,
    dumps,
    for_url,
    path_to,
    target_of,
    together,
)

_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class _Item:
    header: bytes
    body: bytes
    call: Call
    plan: Planned


def plan_multi(endpoint: str, plan_item: Callable[[Call, bytes], Planned], call: Call, raw: bytes) -> Planned:
    """Returns the plan for a request of several searches, each of which `plan_item` plans."""
    limits, given, raw = call.config.limits, raw, raw.rstrip()
    try:
        count = (raw.count(b"\n") + 1) // 2
        url = len(call.target) + len(dumps([call.params, call.headers.get(PROFILE_HEADER)]))
        limits.check("msearch_items", "the number of searches in this _msearch", count)
        limits.check("search_bytes", "the size of this _msearch's URL, once for each search,", count * url)
    except OverLimit as error:
        return answer_with(call.refusal(error)) if asks_for_fusion(raw, call.params, call.headers) else None
    lines = raw.split(b"\n")
    if len(lines) % 2 and not lines[0].strip():  # a blank first line is a header only if the pairs need it
        del lines[0]
    if len(lines) % 2:
        if not meant_for_fusion(raw, call.params):
            return None
        reason = f"an _msearch body is pairs of a header line and a search line, but this has {len(lines)} lines"
        return answer_with(as_reply(EsfusionError(reason)))
    items = [_item(call, plan_item, header, body) for header, body in zip(lines[::2], lines[1::2], strict=True)]
    unplanned = [item.call.forward_unread(item.body).outcome for item in items if not item.plan]
    if any(item.plan for item in items) or any("fusion" in item.call.params for item in items):
        return _answer(endpoint, call, items, unplanned)
    return answer_with(Forwarded(call.params, given, _joined(unplanned))) if any(unplanned) else None


def _item(call: Call, plan_item: Callable[[Call, bytes], Planned], line: bytes, body: bytes) -> _Item:
    if (header := read_object(line, call.config.limits)) is None:
        # OpenSearch skips some such headers, and would then answer a hybrid search unfused.
        error = EsfusionError("the header line of a search in an _msearch must be a JSON object of its options")
        return _Item(line, body, call, answer_with(as_reply(error)) if meant_for_fusion(body, {}) else None)
    params = {key: value for key, value in call.params.items() if key != "max_concurrent_searches"}
    params.pop("index", None)  # already the target
    params |= {_snake_case(key): _text(value) for key, value in header.items() if value is not None}
    index = params.pop("index", None) or params.pop("indices", None)
    target = target_of(index) if index else call.target
    call = replace(call, facts=replace(call.facts, target=target), params=params)
    line = dumps({key: value for key, value in header.items() if key != "fusion"})
    return _Item(line, body, call, plan_item(call, body))


def _snake_case(key: str) -> str:
    return re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), for_url(key))


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return for_url(value) if isinstance(value, str) else dumps(value).decode()


def _answer(endpoint: str, call: Call, items: list[_Item], outcomes: list[str | None]) -> Plan[Reply | Forwarded]:
    started = time.monotonic()
    plain = [item for item in items if not item.plan]
    planned = [item for item in items if item.plan]
    plans: list[Plan[Any]] = [_forward(endpoint, call, plain), *(_run(item.plan) for item in planned if item.plan)]
    try:
        forwarded, *answers = yield from together(plans, _AT_ONCE)
        answered = yield from _forward_the_rest(endpoint, call, planned, answers)
    except Refused as error:
        return error.reply
    replies = [answered.pop(0) if item.plan else forwarded.pop(0) for item in items]
    bodies = (each.body if isinstance(each.body, dict) else {"error": each.cause} for each in replies)
    responses = [body | {"status": each.status} for body, each in zip(bodies, replies, strict=True)]
    body = {"took": round((time.monotonic() - started) * 1000), "responses": responses}
    outcome = _joined([*((reply.headers or {}).get(OUTCOME_HEADER) for reply in replies), *outcomes])
    warnings = sorted({warning for reply in replies for warning in reply.warnings})
    return Reply(200, body, {OUTCOME_HEADER: outcome} if outcome else None, tuple(warnings))


def _joined(outcomes: list[str | None]) -> str:
    """Returns one header for all the searches, with each different outcome once."""
    return ", ".join(dict.fromkeys(filter(None, outcomes)))


def _run(plan: Plan[Reply | Forwarded]) -> Plan[Reply | Forwarded]:
    answer = yield from plan
    if isinstance(answer, Reply) and answer.status == 401:  # about the caller, not the item
        raise Refused(answer)
    return answer


def _forward_the_rest(
    endpoint: str, call: Call, items: list[_Item], answers: list[Reply | Forwarded]
) -> Plan[list[Reply]]:
    """Returns each item's reply. Those whose plans have left them to the cluster go there in one request."""
    pairs = zip(items, answers, strict=True)
    rest = [replace(item, body=answer.body) for item, answer in pairs if isinstance(answer, Forwarded)]
    replies = iter((yield from _forward(endpoint, call, rest)))
    return [
        answer if isinstance(answer, Reply) else replace(next(replies), headers={OUTCOME_HEADER: answer.outcome or ""})
        for answer in answers
    ]


def _forward(endpoint: str, call: Call, items: list[_Item]) -> Plan[list[Reply]]:
    if not items:
        return []
    params = {key: value for key, value in call.params_for_cluster.items() if key not in PRESENTATION}
    body = b"".join(b"%s\n%s\n" % (item.header.strip() or b"{}", item.body) for item in items)
    (reply,) = yield [Request("POST", path_to(call.target, endpoint), params, body, sources="whole")]
    if reply.ok:
        return [Reply(response.get("status", 200), response) for response in reply.body["responses"]]
    if reply.status == 401:
        raise Refused(reply)
    if reply.status == 400 and len(items) > 1:
        # One item that does not parse fails them all. Alone, it fails only itself.
        alone = yield from together([_forward(endpoint, call, [item]) for item in items], _AT_ONCE)
        return [each for (each,) in alone]
    return [reply] * len(items)
