"""The other endpoints that search: `_count` and search templates. Each is answered as the `_search` that it means."""

import re
from dataclasses import replace

from esfusion.errors import EsfusionError, Unsupported
from esfusion.request.body import read_object
from esfusion.routing.answer import plan_search, search_as_it_is
from esfusion.routing.call import Call, Forwarded, Planned, answer_with
from esfusion.wire import PROFILE_HEADER, Json, Plan, Reply, Request, dumps, loads

_MAY_FUSE = re.compile(rb"hybrid|rrf|linear|fusion|wrapper")
_TEMPLATE = ("id", "source", "params")


def plan_count(call: Call, raw: bytes) -> Planned:
    body = read_object(raw, call.config.limits) if call.is_concerned or _MAY_FUSE.search(raw) else None
    if body is None or not body.keys() <= {"query", "knn", "retriever", "fusion"}:
        return None
    if call.params.keys() & {"rest_total_hits_as_int", "track_total_hits"}:  # which the cluster refuses for a count
        return None
    params = dict(call.params)
    search = body | {"size": 0, "track_total_hits": True}
    if "min_score" in params:
        search["min_score"] = params.pop("min_score")
    plan = plan_search(replace(call, params=params), dumps(search))
    return plan and _count(call, body, plan)


def _count(call: Call, body: Json, plan: Plan[Reply | Forwarded]) -> Plan[Reply | Forwarded]:
    answer = yield from plan
    if isinstance(answer, Forwarded):
        query = {key: value for key, value in loads(answer.body).items() if key in body}
        return Forwarded(call.params_for_cluster, dumps(query) if query else b"", answer.outcome)
    if not answer.ok:
        return answer
    kept = {key: answer.body[key] for key in ("_shards", "fusion") if key in answer.body}
    return replace(answer, body={"count": answer.body["hits"]["total"]["value"], **kept})


def plan_template(call: Call, raw: bytes) -> Planned:
    """A stored template may hold anything, so the cluster is asked to render it even without a rule."""
    body = read_object(raw, call.config.limits)
    if body is None or not ("id" in body or ("source" in body and (call.is_concerned or _MAY_FUSE.search(raw)))):
        return None
    return _template(call, raw, body)


def _template(call: Call, raw: bytes, body: Json) -> Plan[Reply | Forwarded]:
    template = {key: body[key] for key in _TEMPLATE if key in body}
    (reply,) = yield [Request("POST", "/_render/template", body=dumps(template))]
    rendered = reply.body.get("template_output") if reply.ok else None
    if not isinstance(rendered, dict):
        if "fusion" in body or call.chooses:
            return reply if not reply.ok else call.refusal(EsfusionError("the template gives no search"))
        return call.forward_unread(raw, "refused")

    search = rendered | {key: value for key, value in body.items() if key not in _TEMPLATE}
    plan = plan_search(call, dumps(search))
    answer = (yield from plan) if plan else call.forward_unread(raw)
    if isinstance(answer, Reply) or not plan:
        return answer
    return (yield from search_as_it_is(call, answer))


def plan_async_search(call: Call, raw: bytes) -> Planned:
    if call.headers.get(PROFILE_HEADER) not in (None, "native", "lexical"):
        return answer_with(call.refusal(Unsupported("_async_search")))
    return answer_with(call.forward_unread(raw, "endpoint")) if call.is_concerned else None
