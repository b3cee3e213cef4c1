"""What the page draws for one query: the lexical search, the vector leg, our fusion and the cluster's own."""

from collections.abc import Iterable

from esfusion.engines.mappings import index_names
from esfusion.engines.titles import loaded_title, title_and_text
from esfusion.errors import EsfusionError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.rule import leg_rules
from esfusion.proxy.playground.setting import Setting, setting_of
from esfusion.request.parse import text_search
from esfusion.request.queries import all_of
from esfusion.request.search import traits_of
from esfusion.request.text import Text
from esfusion.responses import outcome_in
from esfusion.routing.call import Call, as_reply
from esfusion.routing.decide import FORWARDED
from esfusion.routing.plans import Prepared, reply_of, served, shortfall
from esfusion.wire import Json, Plan, Refused, Reply, Request, ask, dumps, path_to, together

PAGE = 10
_MOST_RANKS = 400  # in one list
_MOST_CHARACTERS = 1500  # of a document's text


def rankings(setting: Setting, text: str, with_native: bool) -> Plan[dict[str, Reply]]:
    """Returns each ranking's response or error, down to the setting's depth. Raises if the fused search fails."""
    depth = setting.fusing.profile.depth
    size = min(max(PAGE, depth), _MOST_RANKS)
    explained = {"fusion": {"explain": True}} if setting.profile.mode == "own" else {}
    plans = {
        "lexical": setting_of(setting.call, {"profile": "native"}).answer(text, size),
        "fused": setting.answer(text, min(2 * size, _MOST_RANKS), **explained),
    }
    names, replies = ["lexical", "vector", "fused", *(["native"] if with_native else [])], {}
    try:
        prepared = yield from setting.fusing.prepare(text, size)
    except (EsfusionError, Refused) as error:  # without a query vector, the proxy may still answer
        replies = dict.fromkeys(names, as_reply(error))
    else:
        plans["vector"] = reply_of(prepared.leg_alone(prepared.search.legs[-1], depth))
        if with_native:
            plans["native"] = reply_of(_native(setting.call, prepared, depth))
    answers = yield from together(list(plans.values()), len(plans))
    replies |= zip(plans, answers, strict=True)
    if not replies["fused"].ok:
        raise Refused(replies["fused"])
    return {name: replies[name] for name in names}


def hits_in(reply: Reply) -> list[Json]:
    return list(reply.body["hits"]["hits"]) if reply.ok else []


def _native(call: Call, prepared: Prepared, depth: int) -> Plan[Json]:
    """Runs the engine's default fusion. If the cluster refuses that, compat answers, and `stand_in` says why."""
    body = prepared.default_native_body(depth)
    if prepared.cluster_lacks:
        return (yield from served(call, body, "compat")) | {"stand_in": str(prepared.cluster_lacks).partition(". ")[0]}
    # A cluster without the plugin answers 400, and one without the licence 403.
    reply = yield from ask(Request("POST", path_to(call.target, "_search"), body=dumps(body)), 400, 403)
    response: Json = reply.body
    if reply.ok:
        return response
    return (yield from served(call, body, "compat")) | {"stand_in": reply.cause["reason"]}


def key_of(hit: Json) -> str:
    return dumps([hit["_index"], hit["_id"]]).decode()


def documents(setting: Setting, hits: Iterable[Json]) -> Plan[Json]:
    """Returns each hit's index, id, title and text, by its key."""
    shown, rule = {key_of(hit): hit for hit in hits}, setting.rule
    each = [all_of({"term": {"_index": hit["_index"]}}, {"ids": {"values": [hit["_id"]]}}) for hit in shown.values()]
    vectors = [kept.stored_field for kept in (rule, *rule.others)]
    body = {"query": {"bool": {"should": each}}, "size": len(each), "_source": {"excludes": vectors}}
    reply = yield from ask(Request("POST", path_to(setting.call.target, "_search"), body=dumps(body)))
    sources = {key_of(hit): hit.get("_source", {}) for hit in reply.body["hits"]["hits"]}
    found, title_field = {}, (yield from loaded_title(setting.call.target))
    for key, hit in shown.items():
        title, text = title_and_text(sources.get(key, {}), rule.fields, title_field)
        found[key] = {"index": hit["_index"], "id": hit["_id"], "title": _cut(title), "text": _cut(text)}
    return found


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"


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
