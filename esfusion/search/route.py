"""Decides what becomes of one search: which profile fuses it, or whether the cluster gets it whole."""

import logging
import re
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from esfusion.config import Config, Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import IndexRule
from esfusion.engines.facts import Facts
from esfusion.errors import EsfusionError, Unsupported
from esfusion.search.pipelines import find_pipeline
from esfusion.search.plan import fused_search
from esfusion.search.run import Cluster
from esfusion.syntax import read_search, syntax_of
from esfusion.syntax.body import parse_body, refuse_repeated_keys
from esfusion.syntax.queries import find
from esfusion.wire import Json, Plan, Refused, Reply, dumps, loads

log = logging.getLogger("esfusion")

# A body that does not parse is the cluster's to judge, unless it was plainly meant to be fused.
MEANT_FOR_FUSION = re.compile(rb'"(fusion|rrf|retrievers|hybrid)"\s*:')
# With these, top-level `query` and `knn` mean something that fusion would change.
_SUMMED_ONLY = ("min_score", "sort", "search_after", "scroll", "rescore")


@dataclass(frozen=True, slots=True)
class Forward:
    """The driver sends the caller's request with these, which no longer hold esfusion's keys."""

    params: Mapping[str, str]
    body: bytes


@dataclass(frozen=True, slots=True)
class Call:
    """A caller's search, apart from its body."""

    config: Config
    facts: Facts
    caller: Hashable
    target: str  # percent-encoded
    params: Mapping[str, str]
    header: str | None
    client_choice: Any

    @property
    def rule(self) -> IndexRule | None:
        names = [name for name in unquote(self.target).split(",") if not name.startswith("-")]
        return self.config.rule_for(["*" if name in ("", "_all") else name for name in names])


def failure(error: EsfusionError | Refused | RecursionError) -> Reply:
    if isinstance(error, RecursionError):
        error = EsfusionError("the search is nested too deeply", kind="parsing_exception")
    return error.reply if isinstance(error, Refused) else Reply(error.status, error.body())


def answer_with(answer: Reply | Forward) -> Plan[Reply | Forward]:
    return answer
    yield


def plan_search(call: Call, raw: bytes) -> Plan[Reply | Forward] | None:
    try:
        body, raw = parse_body(raw)
        syntax = syntax_of(body, call.params) if isinstance(body, dict) else None
    except (ValueError, RecursionError) as error:
        if not MEANT_FOR_FUSION.search(raw) and "fusion" not in call.params:
            return None
        reason = f"the request body is not valid JSON: {error}"
        return answer_with(failure(EsfusionError(reason, kind="x_content_parse_exception")))
    if not isinstance(body, dict):
        body = {}
    keyed = "fusion" in body or "fusion" in call.params
    if (keyed or call.header) and not syntax and find(body.get("query"), "hybrid") and "q" not in call.params:
        syntax = "hybrid"  # where it cannot be fused, which the caller who asked for fusion is told
    if not keyed and (syntax is None or (syntax == "sum" and not (call.header or call.client_choice or call.rule))):
        return None
    return _answer(call, raw, body, syntax)


def _answer(call: Call, raw: bytes, body: Json, syntax: str | None) -> Plan[Reply | Forward]:
    started = time.monotonic()
    params = {key: value for key, value in call.params.items() if key != "fusion"}
    rest = {key: value for key, value in body.items() if key != "fusion"}
    try:
        refuse_repeated_keys(body, raw)
        requested = [_text_choice(call.header), _text_choice(call.params.get("fusion")), body.get("fusion")]
        response = yield from _route(replace(call, params=params), rest, syntax, requested)
        if response is None:
            stated = rest.get("search_pipeline") or params.get("search_pipeline")
            if syntax == "hybrid" and not stated and (rule := call.rule) and rule.pipeline:
                rest["search_pipeline"] = call.config.pipelines[rule.pipeline]  # the cluster does not know it
            return Forward(params, raw if rest == body else dumps(rest))
    except (EsfusionError, Refused, RecursionError) as error:
        return failure(error)
    return Reply(200, response | {"took": round((time.monotonic() - started) * 1000)})


def _text_choice(text: str | None) -> Any:
    try:
        return loads(text.encode()) if text and text.startswith("{") else text or None
    except ValueError as error:
        raise EsfusionError(f"fusion: not valid JSON: {error}") from error


def _stands_alone(choice: Any) -> bool:
    return not isinstance(choice, dict) or "profile" in choice or "method" in choice


def _profile(choices: list[Any], config: Config, default: str) -> Profile:
    """Each choice overrides the one before it, or adjusts it."""
    first = max((place for place, choice in enumerate(choices) if _stands_alone(choice)), default=0)
    profile = BUILT_IN[default]
    for choice in choices[first:]:
        profile = config.profile(choice, profile)
    return profile


def _route(call: Call, body: Json, syntax: str | None, requested: list[Any]) -> Plan[Json | None]:
    """The fused response, or None to forward."""
    rule = call.rule
    insists = any(choice is not None for choice in requested)
    choices = [choice for choice in (rule and rule.profile, call.client_choice, *requested) if choice is not None]
    default = "compat" if syntax in ("retriever", "rank") else "auto"
    # A `hybrid` query's default depends on its pipeline, which only matters if no choice stands alone.
    settled = syntax != "hybrid" or any(map(_stands_alone, choices))
    profile = _profile(choices if settled else [], call.config, default)
    if syntax is None or profile.mode == "native":
        return None
    if syntax == "sum" and not insists:
        stated = body | dict(call.params)
        if not choices or any(stated.get(key) not in (None, []) for key in _SUMMED_ONLY):
            return None

    engine = yield from call.facts.engine(call.target, call.caller)
    worked = syntax == "sum" and not engine.is_opensearch  # whether the cluster could answer by itself
    if worked and profile.mode == "compat":
        return None
    try:
        search = read_search(syntax, body, call.params)
        cluster = Cluster(engine, call.facts, call.caller, call.target)
        source = yield from find_pipeline(cluster, search, call.config, rule)
        if syntax == "hybrid":
            worked = source.cluster_fuses or source.forbidden is not None
            if not settled:
                profile = _profile(choices, call.config, "compat" if source.fuses else "auto")
            if source.forbidden and (not settled or profile.mode == "compat"):
                if insists:
                    raise Refused(source.forbidden)
                return None
        return (yield from fused_search(cluster, search, profile, source))
    except (EsfusionError, Refused) as error:
        # A profile that the request did not ask for must not break a search that worked.
        ours = isinstance(error, Unsupported) or (profile.mode == "own" and failure(error).status == 400)
        if insists or not worked or not ours:
            raise
        reason = failure(error).cause["type"] if isinstance(error, Refused) else error
        log.warning("forwarded a search that the profile %s could not fuse: %s", profile.name, reason)
        return None
