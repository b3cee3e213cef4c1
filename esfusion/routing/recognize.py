"""`_search`, or one item of `_msearch`: a quick look at whether it concerns esfusion at all."""

import re
from collections.abc import Mapping
from itertools import islice

from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError, OverLimit, Unsupported
from esfusion.routing.answer import answer
from esfusion.routing.call import Call, Forward, answer_with, failure
from esfusion.search.query_vectors import MAY_ASK_FOR_A_VECTOR
from esfusion.syntax import syntax_of
from esfusion.syntax.body import nests_deeper, parse_body
from esfusion.syntax.queries import find
from esfusion.syntax.text import with_knn_leg
from esfusion.wire import PROFILE_HEADER, Json, Plan, Reply

_WORDS = (b"knn", b"hybrid", b"rrf", b"linear", b"fusion", b"\\u")  # a body with none of them is not worth parsing
# A body that does not parse is the cluster's to judge, unless it was plainly meant to be fused.
_MEANT_FOR_FUSION = re.compile(rb'"(fusion|rrf|retrievers|hybrid)"\s*:')
# For a body too large to parse. These are stricter, since a field may well be called "hybrid" or "fusion".
_FUSES = re.compile(
    rb'"retrievers"\s*:\s*\[\s*\{|"(rank|retriever)"\s*:\s*\{\s*"(rrf|linear)"\s*:'
    rb'|"hybrid"\s*:\s*\{\s*"(queries|pagination_depth|filter)"'
)
_KEY = re.compile(rb'"fusion"\s*:')
_TEXT = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)  # an unclosed one matches too, or each quote in it is tried
_MOST_KEYS = 4


def asks_for_fusion(raw: bytes, params: Mapping[str, str], headers: Mapping[str, str]) -> bool:
    """Whether forwarding this search, or the start of one, would ignore what it asks for."""
    if "fusion" in params or _FUSES.search(raw) or (headers.get(PROFILE_HEADER) and b'"knn"' in raw):
        return True
    # If esfusion's key is missed here, the cluster refuses it.
    for key in islice(_KEY.finditer(raw), _MOST_KEYS):
        before = _TEXT.sub(b"", raw[: key.start()]) if key.start() < 2**20 else b""
        if before.count(b"{") - before.count(b"}") == 1:
            return True
    return False


def meant_for_fusion(raw: bytes, params: Mapping[str, str]) -> bool:
    return "fusion" in params or bool(_MEANT_FOR_FUSION.search(raw))


def plan_search(call: Call, raw: bytes) -> Plan[Reply | Forward] | None:
    if not (
        call.config.embedders
        or call.header_choice is not None
        or "fusion" in call.params
        or any(word in raw for word in _WORDS)
    ):
        return None
    try:
        call.config.limits.check_values("this search holds", raw)
    except OverLimit as error:
        return answer_with(call.refusal(error)) if asks_for_fusion(raw, call.params, call.headers) else None
    try:
        body, raw = parse_body(raw)
        body = body if isinstance(body, dict) else {}
        keyed = "fusion" in call.params or "fusion" in body
        syntax = syntax_of(body, call.params)
        chooses = keyed or call.header_choice is not None
        if chooses and not syntax and find(body.get("query"), "hybrid") and "q" not in call.params:
            syntax = "hybrid"  # where it cannot be fused, which the caller who asked for fusion is told
        rule = call.rule if call.config.embedders else None
        embeds = bool(rule and rule.text and MAY_ASK_FOR_A_VECTOR.search(raw))
        if not syntax and rule and rule.text and _has_text(body, call.params, rule.text):
            syntax = "text"
    except (ValueError, RecursionError) as error:
        if not meant_for_fusion(raw, call.params):
            return None
        if isinstance(error, RecursionError):
            return answer_with(call.refusal(_too_deep(call)))
        reason = f"the request body is not valid JSON: {error}"
        return answer_with(failure(EsfusionError(reason, kind="x_content_parse_exception")))
    summed_by_cluster = syntax == "sum" and not (chooses or call.client_choice or call.rule)
    concerns_us = chooses or embeds or not (syntax is None or summed_by_cluster)
    if (concerns_us or syntax) and nests_deeper(body, raw, call.config.limits.nesting):
        asked = chooses or syntax not in (None, "sum", "text")
        return answer_with(call.refusal(_too_deep(call))) if asked else None
    if syntax and not chooses and call.config.experiments:
        from esfusion.routing.arms import plan_trial  # most processes never need it

        if trial := plan_trial(call, raw, body, syntax):
            return trial
    return answer(call, raw, body, syntax) if concerns_us else None


def _has_text(body: Json, params: Mapping[str, str], rule: TextRule) -> bool:
    try:
        return with_knn_leg(body, params, rule, always=True) is not None
    except Unsupported:
        return True


def _too_deep(call: Call) -> OverLimit:
    problem = f"a search to be fused may be nested at most {call.config.limits.nesting} levels deep"
    return OverLimit("limits.nesting", problem, kind="parsing_exception")
