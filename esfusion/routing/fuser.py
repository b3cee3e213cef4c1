"""The one way in: a caller's request becomes a plan, or is left alone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from esfusion import tracing
from esfusion.config import Config
from esfusion.config.profile import BUILT_IN
from esfusion.engines.memory import Memory
from esfusion.errors import EsfusionError, SettingError, Unsupported
from esfusion.request.body import read_object
from esfusion.request.parse import without_own_keys
from esfusion.routing.answer import plan_search, search_as_it_is
from esfusion.routing.call import Call, Forwarded, Planned, Watcher, answer_with, as_reply
from esfusion.routing.filter_path import filtered
from esfusion.routing.msearch import plan_multi
from esfusion.wire import PROFILE_HEADER, Json, Plan, Reply, Request, dumps, loads, target_of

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


_SEARCH = re.compile(r"/?(?:(_all|[^/_][^/]*)/)?(_search|_msearch|_count|_m?search/template|_async_search)/?")
_CHANGES_AN_INDEX = re.compile(r"/_(search/pipeline|settings|alias|mapping|rollover)|^/?[^/_][^/]*/?(\?|$)")
_PLANNERS: dict[str, Callable[[Call, bytes], Planned]] = {
    "_search": plan_search,
    "_count": plan_count,
    "_search/template": plan_template,
    "_async_search": plan_async_search,
    "_msearch": partial(plan_multi, "_msearch", plan_search),
    "_msearch/template": partial(plan_multi, "_msearch/template", plan_template),
}


def search_endpoint(method: str, path: str) -> tuple[str, str] | None:
    """The target and the endpoint, if this is a request that may be fused."""
    match = _SEARCH.fullmatch(path) if method in ("GET", "POST") else None
    return (match[1] or "", match[2]) if match else None


@dataclass(frozen=True, slots=True)
class Fuser:
    """Plans the searches of one cluster."""

    config: Config = field(default_factory=Config)
    choice: Any = None  # a client's `fusion=`
    memory: Memory = field(default_factory=Memory)
    serves_strangers: bool = False

    def __post_init__(self) -> None:
        if self.choice is not None:
            try:
                self.config.profile(self.choice, BUILT_IN["compat"])
            except SettingError:
                self.config.profile(self.choice, BUILT_IN["auto"])

    @property
    def embeds_writes(self) -> bool:
        return not self.config.forward_only and any(rule.text and rule.text.embed_writes for rule in self.config.rules)

    def feedback(self, body: Any) -> None:
        """Logs a click, or another event, that followed an experiment's search."""
        from esfusion.experiments.log import experiment_of, read_feedback
        from esfusion.experiments.trial import log_at

        record = read_feedback(body)
        if not (experiment := self.config.experiments.get(experiment_of(record.search_id))):
            raise SettingError(("feedback", "search_id"), "is not from an experiment in this config")
        log_at(experiment.log).write(record)

    def passed(self, method: str, path: str) -> None:
        """A driver calls this once it has forwarded a request, which may have outdated what is known of an index."""
        if method not in ("GET", "HEAD") and _CHANGES_AN_INDEX.search(path):
            self.memory.forget_indices()

    def call(self, index: str, headers: Mapping[str, str] | None = None) -> Call:
        """Returns a search of this index by whoever has these lower-case headers, for the plans in `plans.py`."""
        facts = self.memory.of(headers or {}, target_of(index))
        return Call(self.config, facts, {}, headers or {})

    def plan(
        self,
        endpoint: tuple[str, str],
        params: Mapping[str, str],
        body: bytes,
        headers: Mapping[str, str],
        watcher: Watcher | None = None,
    ) -> Plan[Reply | Forwarded] | None:
        """Returns a request's plan, or None if it goes to the cluster as it is. Header names are in lower case."""
        target, name = endpoint
        if not body and "source" in params:
            body = params["source"].encode()
            params = {key: value for key, value in params.items() if key not in ("source", "source_content_type")}
        if self.config.forward_only:
            return _forward_only(name, params, body, self.config)
        if not target and params.get("index"):
            target = target_of(params["index"])
        facts = self.memory.of(headers, target)
        call = Call(self.config, facts, params, headers, self.choice, watcher, self.serves_strangers)
        plan = _PLANNERS[name](call, body)
        if not plan and call.is_concerned and not name.startswith("_msearch"):
            return answer_with(call.forward_unread(body))
        if plan and params.get("filter_path"):
            plan = _filter(plan, params["filter_path"])
        return _traced(plan) if plan and tracing.is_on() else plan


def _forward_only(endpoint: str, params: Mapping[str, str], raw: bytes, config: Config) -> Planned:
    """Every search goes to the cluster, without what only esfusion would take."""
    parts = raw.split(b"\n") if endpoint.startswith("_msearch") else [raw]
    body = b"\n".join(without_own_keys(part, config.limits) for part in parts)
    if body == raw and "fusion" not in params:
        return None
    return answer_with(Forwarded({key: value for key, value in params.items() if key != "fusion"}, body))


def _traced(plan: Plan[Reply | Forwarded]) -> Plan[Reply | Forwarded]:
    """The driver's requests are sent while this span is the current one."""
    with tracing.span("esfusion.search"):
        return (yield from plan)


def _filter(plan: Plan[Reply | Forwarded], paths: str) -> Plan[Reply | Forwarded]:
    answer = yield from plan
    if isinstance(answer, Reply) and answer.ok:
        try:
            return replace(answer, body=filtered(answer.body, paths))
        except (EsfusionError, RecursionError) as error:
            return as_reply(error)
    return answer
