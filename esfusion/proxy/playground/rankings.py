"""One query in the playground: each leg, the fused list and the native one, with the documents to show."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from esfusion import checks
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import TextRule
from esfusion.engines import knn
from esfusion.engines.source import texts_in
from esfusion.errors import EsfusionError, SettingError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.rule import leg_rules
from esfusion.proxy.playground.snippets import snippets
from esfusion.proxy.playground.visitor import Visitor, whole
from esfusion.ranking.traits import traits_of
from esfusion.routing.call import Call
from esfusion.routing.plans import Prepared, prepare
from esfusion.syntax.tree import HybridSearch, legs_of
from esfusion.wire import Json, Plan, Reply, Request, dumps, path_to, together

PAGE = 10
_MOST_RANKS = 400  # in one list
_MOST_CHARACTERS = 1500  # of a document's text
# None of these can name a model, a URL or a file.
_SETTINGS = ("profile", "method", "normalize", "k", "weights", "depth")


def rankings(visitor: Visitor, given: Any, proxy: str) -> Plan[Json]:
    asked = checks.mapping(given, (), ("index", "query", "fusion", "native"))
    index = checks.text(asked.get("index"), ("index",))
    text = " ".join(checks.text(asked.get("query"), ("query",)).split())
    fusion = dict(checks.mapping(asked.get("fusion", {}), ("fusion",), _SETTINGS))
    with_native = checks.flag(asked.get("native", False), ("native",))

    call = yield from visitor.admit(index)
    assert call.rule
    assert call.rule.text
    rule, profiles = call.rule.text, call.config.profiles
    if not fusion.keys() & {"profile", "method"}:
        usual = call.rule.profile
        fusion = {"profile": usual if usual and profiles[usual].mode == "own" else "auto"} | fusion
    profile = call.config.profile(fusion, BUILT_IN["auto"])
    if profile.mode != "own":
        raise SettingError(
            ("fusion", "profile"), f"{profile.name} has no settings to try; see it as the native ranking"
        )

    query = {"multi_match": {"query": text, "fields": list(rule.fields)}}
    if not any(map(str.isalnum, text)):
        raise EsfusionError("a query needs a letter or a digit to be searched by its meaning")
    size = min(max(profile.depth, PAGE), _MOST_RANKS)
    prepared = yield from prepare(call, {"query": query, "size": min(profile.depth, _MOST_RANKS), "_source": False})
    search, engine = prepared.search, prepared.target.engine
    lexical, vector = legs_of(search.root)

    # The request that an application would send, and that the snippets show.
    served = {"query": query, "fusion": fusion | {"explain": True}, "_source": False}
    plans = {
        "lexical": prepared.leg_alone(lexical, profile.depth),
        "vector": prepared.leg_alone(vector, profile.depth),
        "fused": visitor.search(call, served | {"size": min(max(PAGE, 2 * profile.depth), _MOST_RANKS)}),
    }
    if with_native:
        plans["native"] = _native(visitor, call, prepared, size, profile.depth)
    responses = dict(zip(plans, (yield from together(list(plans.values()), len(plans))), strict=True))
    lists = {name: whole(Reply(200, response))["hits"]["hits"] for name, response in responses.items()}
    # Past its candidates, a fused search goes on with the other matches. Fusion did not rank those.
    lists["fused"] = [
        hit for at, hit in enumerate(lists["fused"]) if at < PAGE or any(leg["rank"] for leg in hit["_fusion"]["legs"])
    ]
    return {
        "index": index,
        "query": text,
        "fields": rule.fields,
        "vector_field": rule.vector_field,
        "page": PAGE,
        "setting": _setting(fusion, profile, search),
        "stand_in": responses.get("native", {}).get("stand_in"),
        "lists": {
            name: [{"key": _key(hit), "score": hit["_score"], **hit.get("_fusion", {})} for hit in hits]
            for name, hits in lists.items()
        },
        "documents": (yield from _documents(call, rule, (hit for hits in lists.values() for hit in hits[:PAGE]))),
        "snippets": snippets(proxy, index, call.rule, query, fusion, engine),
    }


def _key(hit: Json) -> str:
    return dumps([hit["_index"], hit["_id"]]).decode()


def _setting(fusion: Json, profile: Profile, search: HybridSearch) -> Json:
    """Where the page's controls stand."""
    traits = traits_of(search.root.children)
    legs = leg_rules(profile.rule, [leg.kind for leg in traits], ("fusion",), None, [leg.id for leg in traits])
    normalizers = {leg.normalizer.name for leg in legs}
    return {
        "name": profile.name + (", adjusted" if len(fusion) > 1 and "profile" in fusion else ""),
        "choice": f"{'method' if profile.name in COMBINERS else 'profile'}:{profile.name}",
        "normalize": next(iter(normalizers)) if len(normalizers) == 1 else None,
        "reads_scores": profile.rule.reads_scores,
        "reads_k": "rank" in normalizers,
        "k": profile.rule.k,
        "lexical": legs[0].weight,
        "vector": legs[1].weight,
        "depth": profile.depth,
    }


def _native(visitor: Visitor, call: Call, prepared: Prepared, size: int, depth: int) -> Plan[Json]:
    """The engine's default fusion. If the cluster refuses that, compat answers, and `stand_in` says why."""
    lexical, vector = legs_of(prepared.search.root)
    legs = (lexical, replace(vector, query=knn.deepened(vector.query, depth)[0]))
    kind = "sum" if prepared.target.engine.has_search_pipelines else "rrf"
    root = replace(prepared.search.root, kind=kind, children=legs, window=max(depth, PAGE))
    search = replace(prepared.search, root=root, body=prepared.search.body | {"size": size})
    body = replace(prepared, search=search).native_body()
    (reply,) = yield [Request("POST", path_to(call.target, "_search"), body=dumps(body))]
    if reply.status not in (400, 403):  # without the plugin, or without the licence
        return whole(reply)
    return (yield from visitor.search(call, body | {"fusion": "compat"})) | {"stand_in": reply.cause["reason"]}


def _documents(call: Call, rule: TextRule, hits: Iterable[Json]) -> Plan[Json]:
    shown = {_key(hit): hit for hit in hits}
    each = [
        {"bool": {"filter": [{"term": {"_index": hit["_index"]}}, {"ids": {"values": [hit["_id"]]}}]}}
        for hit in shown.values()
    ]
    body = {"query": {"bool": {"should": each}}, "size": len(each), "_source": {"excludes": [rule.vector_field]}}
    (reply,) = yield [Request("POST", path_to(call.target, "_search"), body=dumps(body))]
    sources = {_key(hit): hit.get("_source", {}) for hit in whole(reply)["hits"]["hits"]}
    documents = {}
    for key, hit in shown.items():
        source = sources.get(key, {})
        title = " ".join(texts_in(source, ["title"]) or texts_in(source, ["name"]))
        # A field that others are copied to is not in the source.
        texts = texts_in(source, rule.fields) or texts_in(source, ["*"])
        text = " ".join(text for text in texts if text != title)
        documents[key] = {"id": hit["_id"], "title": _cut(title), "text": _cut(text)}
    return documents


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
