"""`_msearch`: fuses the hybrid items, and lets the cluster answer the others."""

import re
import time
from dataclasses import dataclass, replace
from urllib.parse import quote

from esfusion.errors import EsfusionError, OverLimit
from esfusion.routing.call import Call, Forwarded, answer_with, as_reply
from esfusion.routing.recognize import asks_for_fusion, meant_for_fusion
from esfusion.routing.single import plan_search
from esfusion.search.session import PRESENTATION
from esfusion.syntax.body import nests_deeper, parse_body
from esfusion.wire import Json, Plan, Refused, Reply, Request, dumps, for_url, path_to, together

_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class _Item:
    header: bytes
    body: bytes
    plan: Plan[Reply | Forwarded] | None


def plan_multi(call: Call, raw: bytes) -> Plan[Reply | Forwarded] | None:
    raw, limits = raw.rstrip(), call.config.limits
    try:
        count, url = (raw.count(b"\n") + 1) // 2, len(call.target) + len(dumps([call.params, call.header_choice]))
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
    items = [_item(call, header, body) for header, body in zip(lines[::2], lines[1::2], strict=True)]
    if not any(item.plan for item in items) and "fusion" not in call.params:
        return None
    return _answer(call, items)


def _item(call: Call, line: bytes, body: bytes) -> _Item:
    try:
        call.config.limits.check_values("this header holds", line)
        header = parse_body(line)[0]
    except (ValueError, RecursionError, OverLimit):
        header = None
    if not isinstance(header, dict) or nests_deeper(header, line, call.config.limits.nesting):
        # OpenSearch skips some such headers, and would then answer a hybrid search unfused.
        error = EsfusionError("the header line of a search in an _msearch must be a JSON object of its options")
        return _Item(line, body, answer_with(as_reply(error)) if meant_for_fusion(body, {}) else None)
    params = {key: value for key, value in call.params.items() if key != "max_concurrent_searches"}
    params.pop("index", None)  # already the target
    params |= {_snake_case(key): _text(value) for key, value in header.items() if value is not None}
    index = params.pop("index", None) or params.pop("indices", None)
    target = quote(index, safe=",*", errors="replace") if index else call.target
    plan = plan_search(replace(call, facts=replace(call.facts, target=target), params=params), body)
    line = dumps({key: value for key, value in header.items() if key != "fusion"})
    return _Item(line, body, plan)


def _snake_case(key: str) -> str:
    return re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), for_url(key))


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return for_url(value) if isinstance(value, str) else dumps(value).decode()


def _answer(call: Call, items: list[_Item]) -> Plan[Reply | Forwarded]:
    started = time.monotonic()
    plain = [item for item in items if not item.plan]
    warnings: set[str] = set()
    plans = [_forward(call, plain), *(_fuse(call, item, item.plan, warnings) for item in items if item.plan)]
    try:
        forwarded, *fused = yield from together(plans, _AT_ONCE)
    except Refused as error:
        return error.reply
    responses = [fused.pop(0)[0] if item.plan else forwarded.pop(0) for item in items]
    body = {"took": round((time.monotonic() - started) * 1000), "responses": responses}
    return Reply(200, body, warnings=tuple(sorted(warnings)))


def _response(reply: Reply) -> Json:
    if reply.status == 401:  # about the caller, not the item
        raise Refused(reply)
    body = reply.body if isinstance(reply.body, dict) else {"error": reply.cause}
    return body | {"status": reply.status}


def _fuse(call: Call, item: _Item, plan: Plan[Reply | Forwarded], warnings: set[str]) -> Plan[list[Json]]:
    answer = yield from plan
    if isinstance(answer, Forwarded):
        return (yield from _forward(call, [replace(item, body=answer.body)]))
    warnings.update(answer.warnings)
    return [_response(answer)]


def _forward(call: Call, items: list[_Item]) -> Plan[list[Json]]:
    if not items:
        return []
    params = {key: value for key, value in call.params.items() if key not in (*PRESENTATION, "fusion")}
    body = b"".join(b"%s\n%s\n" % (item.header.strip() or b"{}", item.body) for item in items)
    (reply,) = yield [Request("POST", path_to(call.target, "_msearch"), params, body, sources="whole")]
    if reply.ok:
        return list(reply.body["responses"])
    if reply.status == 400 and len(items) > 1:
        # One item that does not parse fails them all. Alone, it fails only itself.
        alone = yield from together([_forward(call, [item]) for item in items], _AT_ONCE)
        return [response for (response,) in alone]
    return [_response(reply)] * len(items)
