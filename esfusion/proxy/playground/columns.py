"""What the page draws for one query: a column for each ranking and its controls' values, or the hits to judge."""

import hashlib

from esfusion.engines.mappings import index_names
from esfusion.errors import EsfusionError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.rule import leg_rules
from esfusion.proxy.playground.rankings import PAGE, documents, hits_in, key_of, problem_in, rankings
from esfusion.proxy.playground.setting import Setting
from esfusion.request.parse import text_search
from esfusion.request.search import traits_of
from esfusion.request.text import Text
from esfusion.routing.plans import reply_of
from esfusion.wire import Json, Plan, dumps


def columns(setting: Setting, text: str, with_native: bool) -> Plan[Json]:
    replies = yield from rankings(setting, text, with_native)
    lists = {name: hits_in(reply) for name, reply in replies.items()}
    # Past its candidates, a fused search goes on with the other matches. Fusion did not rank those.
    lists["fused"] = [hit for at, hit in enumerate(lists["fused"]) if at < PAGE or _is_a_candidate(hit)]
    native, legs = replies.get("native"), replies["fused"].body.get("fusion", {}).get("legs", [])
    return {
        "query": text,
        "fields": setting.rule.fields,
        "vector_field": setting.profile.vector_field or setting.rule.vector_field,
        "page": PAGE,
        "setting": _controls(setting, text),
        "stand_in": native.body.get("stand_in") if native and native.ok else None,
        "problems": {name: problem_in(reply) for name, reply in replies.items()},
        "legs": dict(zip(("lexical", "vector"), legs, strict=False)),
        "lists": {
            name: [{"key": key_of(hit), "score": hit["_score"], **hit.get("_fusion", {})} for hit in hits]
            for name, hits in lists.items()
        },
        "documents": (yield from documents(setting, (hit for hits in lists.values() for hit in hits[:PAGE]))),
        "indices": (yield from index_names(setting.call.target, {})),
    }


def _is_a_candidate(hit: Json) -> bool:
    return any(leg["rank"] for leg in hit.get("_fusion", {}).get("legs", ()))


def _controls(setting: Setting, text: str) -> Json:
    profile, rule = setting.profile, setting.rule.with_vectors(setting.profile.vector_field)
    search, _ = text_search({"query": setting.query(text)}, {}, rule, [Text(text, rule.fields)], {})
    traits = traits_of(search.root.children)
    legs = leg_rules(profile.rule, [leg.kind for leg in traits], ("fusion",), None, [leg.id for leg in traits])
    normalizers = {leg.normalizer.name for leg in legs}
    return {
        "name": setting.name,
        "choice": f"{'method' if profile.name in COMBINERS else 'profile'}:{profile.name}",
        "normalize": next(iter(normalizers)) if len(normalizers) == 1 else None,
        "reads_scores": profile.rule.reads_scores,
        "reads_k": "rank" in normalizers,
        "k": profile.rule.k,
        "lexical": legs[0].weight,
        "vector": legs[1].weight,
        "depth": profile.depth,
    }


def pool(setting: Setting, text: str, top: int) -> Plan[Json]:
    """Returns each ranking's `top` keys by its name, and their documents in an order that gives no ranking away."""
    replies = yield from rankings(setting, text, with_native=True)
    fused, native = replies.pop("fused"), replies.pop("native")
    if native.status != 400:  # with 400, not even compat can fuse this search in the engine's way
        # As a rule's profile, `native` would mean the lexical search, so that name would mislead here.
        replies["engine fusion"] = native
    if setting.name != "auto":  # tuning starts from auto, so its hits need grades too
        replies["auto"] = yield from reply_of(setting.as_auto().fused(text, PAGE))
    replies[f"profile {setting.name}" if setting.name in replies else setting.name] = fused

    for name, reply in replies.items():
        if problem := problem_in(reply):  # it would pass for a poor ranking
            raise EsfusionError(f"{name} cannot be judged. {problem}", status=502 if reply.ok else reply.status)
    lists = {name: hits_in(reply)[:top] for name, reply in replies.items()}
    found = yield from documents(setting, (hit for hits in lists.values() for hit in hits))
    # A hash shuffles them, and in the same way after a reload.
    order = sorted(found, key=lambda key: hashlib.sha256(dumps([text, key])).digest())
    return {
        "query": text,
        "documents": {key: found[key] for key in order},
        "rankings": {name: [key_of(hit) for hit in hits] for name, hits in lists.items()},
        "indices": (yield from index_names(setting.call.target, {})),
    }
