"""Decides what becomes of one search: which profile fuses it, or whether the cluster gets it whole."""

import logging
import time
from dataclasses import replace
from typing import Any

from esfusion.config import Config, Profile
from esfusion.config.profile import BUILT_IN
from esfusion.engines.identify import NEWEST_ELASTICSEARCH, engine_of, probe_search
from esfusion.errors import EsfusionError, OverLimit, Unsupported
from esfusion.routing.call import Call, Forward, failure
from esfusion.search.pipelines import find_pipeline
from esfusion.search.plan import fused_search
from esfusion.search.query_vectors import MAY_ASK_FOR_A_VECTOR, NothingToSearch, Vectors, require_fit
from esfusion.search.session import cluster_of
from esfusion.syntax import read_search
from esfusion.syntax.body import refuse_repeated_keys
from esfusion.syntax.text import with_knn_leg
from esfusion.wire import Json, Plan, Refused, Reply, dumps, loads

log = logging.getLogger("esfusion")

# With these, top-level `query` and `knn` mean something that fusion would change.
_SUMMED_ONLY = ("min_score", "sort", "search_after", "scroll", "rescore")


def answer(call: Call, raw: bytes, body: Json, syntax: str | None) -> Plan[Reply | Forward]:
    started = time.monotonic()
    params = {key: value for key, value in call.params.items() if key != "fusion"}
    rest = {key: value for key, value in body.items() if key != "fusion"}
    try:
        refuse_repeated_keys(body, raw)
        requested = [_text_choice(call.header_choice), _text_choice(call.params.get("fusion")), body.get("fusion")]
        call = replace(call, params=params)
        rule = call.rule
        if syntax == "text":
            response = yield from _route_text(call, rest, requested)
        else:
            vectors = Vectors(call, rule.text) if rule and rule.text and MAY_ASK_FOR_A_VECTOR.search(raw) else None
            if vectors is not None:
                rest = vectors.put_into(rest)
                yield from vectors.permit()
            response = yield from _route(call, rest, syntax, requested, vectors)
            if response is None and vectors:
                yield from vectors.require()
        if response is None:
            _require_raw_scores(call, rest, requested)
            stated = rest.get("search_pipeline") or params.get("search_pipeline")
            if syntax == "hybrid" and not stated and rule and rule.pipeline:
                rest["search_pipeline"] = call.config.pipelines[rule.pipeline]  # the cluster does not know it
            return Forward(params, raw if rest == body else dumps(rest))
    except NothingToSearch as nothing:
        return nothing.empty
    except (EsfusionError, Refused, RecursionError) as error:
        if call.may_be_stranger and call.config.has_own_names and not isinstance(error, Refused):
            # Our errors list the config's profiles and models, so the cluster has the first word.
            (reply,) = yield [probe_search(call.target, {})]
            if reply.status in (401, 403):
                return reply
        return call.refusal(error)
    warnings: tuple[str, ...] = ()
    if syntax == "rank" and (profile := _profile(_choices(call, requested), call.config, "compat")).mode == "compat":
        warnings = _deprecations(
            body, profile.compat_version or (yield from engine_of(call.facts)).elasticsearch_version
        )
    return Reply(200, response | {"took": round((time.monotonic() - started) * 1000)}, warnings=warnings)


def _require_raw_scores(call: Call, body: Json, requested: list[Any]) -> None:
    """Refuses to forward a search whose `min_score` was written for the scores of the profile that it names."""
    chosen = [choice for choice in requested if choice is not None]
    if chosen and body.get("min_score") is not None:
        profile = _profile(
            _choices(call, requested), call.config, "compat" if "compat_version" in str(chosen) else "auto"
        )
        if profile.mode == "own":
            raise Unsupported("min_score", f"it is for the scores of the profile {profile.name}, and nothing is fused")


def _deprecations(body: Json, profile_version: Any) -> tuple[str, ...]:
    agent = "Elasticsearch-{}.{}.0-unknown".format(*NEWEST_ELASTICSEARCH)
    keys = [key for key in ("rank", "sub_searches") if key in body and (profile_version or (8, 16)) >= (8, 16)]
    return tuple(f'299 {agent} "Deprecated field [{key}] used, replaced by [retriever]"' for key in keys)


def _text_choice(text: str | None) -> Any:
    if text is not None and not text.strip():
        raise EsfusionError("fusion: is empty; in a URL or a header, give a profile's name or an object as JSON text")
    try:
        return loads(text.encode()) if text and text.startswith("{") else text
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


def _choices(call: Call, requested: list[Any]) -> list[Any]:
    rule = call.rule
    return [choice for choice in (rule and rule.profile, call.client_choice, *requested) if choice is not None]


def _route_text(call: Call, body: Json, requested: list[Any]) -> Plan[Json | None]:
    """A free-text search with the kNN leg that it gains, or None to forward it untouched."""
    rule, profile = call.rule, _profile(_choices(call, requested), call.config, "auto")
    insists = any(choice is not None for choice in requested)
    if not (rule and rule.text and profile.mode == "own"):
        return None
    try:
        # A calibrated profile's `min_score` was not written for the text's own scores.
        upgraded = with_knn_leg(body, call.params, rule.text, always=insists or profile.probability is not None)
        if not upgraded:
            return None
        yield from require_fit(call, rule.text, upgraded["knn"])
    except Refused:  # the cluster refuses the search in its own words
        return None
    except Unsupported as error:
        if insists:
            raise
        _give_way(profile, error)
        return None
    vectors = Vectors(call, rule.text)
    upgraded = vectors.put_into(upgraded)
    try:
        yield from vectors.permit()
        cluster = yield from cluster_of(call, vectors)
        search = read_search("sum", upgraded, call.params)
        source = yield from find_pipeline(cluster, search, call.config, rule)
        return (yield from fused_search(cluster, search, profile, source))
    except (EsfusionError, Refused) as error:
        vectors.explain(error)
        if insists or failure(error).status != 400:
            raise
        _give_way(profile, error)
        return None


def _give_way(profile: Profile, error: EsfusionError | Refused) -> None:
    """Any other message may quote the search."""
    reason = error if isinstance(error, OverLimit) else failure(error).cause["type"]
    reason = f"[{error.feature}]" if isinstance(error, Unsupported) else reason
    log.warning("forwarded a search that the profile %s could not fuse: %s", profile.name, reason)


def _route(
    call: Call, body: Json, syntax: str | None, requested: list[Any], vectors: Vectors | None
) -> Plan[Json | None]:
    """The fused response, or None to forward."""
    rule, choices = call.rule, _choices(call, requested)
    insists = any(choice is not None for choice in requested)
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

    cluster = yield from cluster_of(call, vectors)
    worked = syntax == "sum" and not cluster.engine.is_opensearch  # whether the cluster could answer by itself
    if worked and profile.mode == "compat":
        return None
    try:
        search = read_search(syntax, body, call.params, call.config.limits)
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
        if vectors is not None:
            vectors.explain(error)
        # A profile that the request did not ask for must not break a search that worked.
        ours = isinstance(error, Unsupported) or (profile.mode == "own" and failure(error).status == 400)
        if insists or not worked or not ours:
            raise
        _give_way(profile, error)
        return None
