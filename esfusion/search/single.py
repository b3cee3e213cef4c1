"""`_search`, or one item of `_msearch`: a quick look at whether it concerns esfusion at all."""

import re

from esfusion.errors import EsfusionError
from esfusion.search.call import Call, Forward, answer_with, failure
from esfusion.search.embedding import MAY_ASK_FOR_A_VECTOR
from esfusion.search.route import answer
from esfusion.syntax import syntax_of
from esfusion.syntax.body import parse_body
from esfusion.syntax.queries import find
from esfusion.syntax.text import with_knn_leg
from esfusion.wire import Plan, Reply

# A body that does not parse is the cluster's to judge, unless it was plainly meant to be fused.
MEANT_FOR_FUSION = re.compile(rb'"(fusion|rrf|retrievers|hybrid)"\s*:')


def plan_search(call: Call, raw: bytes) -> Plan[Reply | Forward] | None:
    keyed = "fusion" in call.params
    try:
        body, raw = parse_body(raw)
        body = body if isinstance(body, dict) else {}
        keyed = keyed or "fusion" in body
        syntax = syntax_of(body, call.params)
        chooses = keyed or call.header_choice
        if chooses and not syntax and find(body.get("query"), "hybrid") and "q" not in call.params:
            syntax = "hybrid"  # where it cannot be fused, which the caller who asked for fusion is told
        rule = call.rule if call.config.embedders else None
        embeds = bool(rule and rule.text and MAY_ASK_FOR_A_VECTOR.search(raw))
        if not syntax and rule and rule.text and with_knn_leg(body, call.params, rule.text):
            syntax = "text"
    except (ValueError, RecursionError) as error:
        if not MEANT_FOR_FUSION.search(raw) and not keyed:
            return None
        reason = f"the request body is not valid JSON: {error}"
        return answer_with(failure(EsfusionError(reason, kind="x_content_parse_exception")))
    if syntax and not chooses and call.config.experiments:
        from esfusion.search.arms import plan_trial  # most processes never need it

        if trial := plan_trial(call, raw, body, syntax):
            return trial
    if not (keyed or embeds) and (
        syntax is None or (syntax == "sum" and not (chooses or call.client_choice or call.rule))
    ):
        return None
    return answer(call, raw, body, syntax)
