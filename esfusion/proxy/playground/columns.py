"""What the page draws for one query: a column for each ranking and its controls' values."""

from esfusion.engines.mappings import index_names
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.rule import leg_rules
from esfusion.proxy.playground.rankings import PAGE, documents, hits_in, key_of, rankings
from esfusion.proxy.playground.setting import Setting
from esfusion.request.parse import text_search
from esfusion.request.search import traits_of
from esfusion.request.text import Text
from esfusion.responses import outcome_in
from esfusion.routing.decide import FORWARDED
from esfusion.routing.plans import shortfall
from esfusion.wire import Json, Plan, Reply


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
        "problems": {
            name: f"{'Not whole' if reply.ok else 'Failed'}: {why}"
            for name, reply in replies.items()
            if (why := shortfall(reply))
        },
        "unfused": _why_unfused(setting, replies["fused"]),
        "legs": dict(zip(("lexical", "vector"), legs, strict=False)),
        "lists": {
            name: [{"key": key_of(hit), "score": hit["_score"], **hit.get("_fusion", {})} for hit in hits]
            for name, hits in lists.items()
        },
        "documents": (yield from documents(setting, (hit for hits in lists.values() for hit in hits[:PAGE]))),
        "indices": (yield from index_names(setting.call.target, {})),
    }


def _why_unfused(setting: Setting, reply: Reply) -> str | None:
    kind, reason = outcome_in(reply)
    why = f"the rule has the profile {setting.name}" if reason == "native" else FORWARDED.get(reason)
    return f"The proxy answers with the lexical search alone, since {why}." if kind == "forwarded" else None


def _is_a_candidate(hit: Json) -> bool:
    return any(leg["rank"] for leg in hit.get("_fusion", {}).get("legs", ()))


def _controls(setting: Setting, text: str) -> Json:
    profile, rule = setting.fusing.profile, setting.rule.with_vectors(setting.profile.vector_field)
    search, _ = text_search({"query": setting.query(text)}, {}, rule, [Text(text, rule.fields)], {})
    traits = traits_of(search.root.children)
    legs = leg_rules(profile.rule, [leg.kind for leg in traits], ("fusion",), None, [leg.id for leg in traits])
    normalizers = {leg.normalizer.name for leg in legs}
    return {
        "name": setting.name,
        "choice": f"{'method' if profile.name in COMBINERS else 'profile'}:{setting.profile.name}",
        "normalize": next(iter(normalizers)) if len(normalizers) == 1 else None,
        "reads_scores": profile.rule.reads_scores,
        "reads_k": "rank" in normalizers,
        "k": profile.rule.k,
        "lexical": legs[0].weight,
        "vector": legs[1].weight,
        "depth": profile.depth,
    }
