"""One query in the playground: each leg, the fused list and the native one, with the documents to show."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from esfusion import checks
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import TextRule
from esfusion.engines.source import texts_in
from esfusion.errors import EsfusionError, SettingError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.rule import leg_rules
from esfusion.proxy.playground.snippets import snippets
from esfusion.proxy.playground.visitor import Visitor
from esfusion.ranking.traits import traits_of
from esfusion.responses import gap_in
from esfusion.routing.call import Call
from esfusion.routing.plans import Prepared, prepare, served
from esfusion.syntax.tree import HybridSearch
from esfusion.wire import Json, Plan, Request, ask, dumps, path_to

PAGE = 10
_MOST_RANKS = 400  # in one list
_MOST_CHARACTERS = 1500  # of a document's text
# None of these can name a model, a URL or a file.
_SETTINGS = ("profile", "method", "normalize", "k", "weights", "depth")


def rankings(visitor: Visitor, given: Any, proxy: str) -> Plan[Json]:
    """Answers the page's search form. `proxy` is the URL for the snippets."""
    asked = checks.mapping(given, (), ("index", "query", "fusion", "native"))
    index = checks.text(asked.get("index"), ("index",))
    text = " ".join(checks.text(asked.get("query"), ("query",)).split())
    fusion = dict(checks.mapping(asked.get("fusion", {}), ("fusion",), _SETTINGS))
    with_native = checks.flag(asked.get("native", False), ("native",))

    call = yield from visitor.admit(index)
    if call.config.forward_only:
        raise EsfusionError("the proxy forwards this search unfused, since its config has `forward_only`")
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
    prepared = yield from prepare(call, {"query": query, "size": min(profile.depth, _MOST_RANKS), "_source": False})
    # The request that an application would send, and that the snippets show.
    body = {"query": query, "size": min(max(PAGE, 2 * profile.depth), _MOST_RANKS), "_source": False}
    fusions = {"fused": served(call, body, fusion | {"explain": True})}
    if with_native:
        fusions["native"] = _native(call, prepared, profile.depth)
    legs, fused = yield from prepared.side_by_side(list(fusions.values()), profile.depth)
    responses = dict(zip(["lexical", "vector", *fusions], [*legs, *fused], strict=True))
    lists = {name: _hits(response) for name, response in responses.items()}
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
        "setting": _setting(fusion, profile, prepared.search),
        "stand_in": responses.get("native", {}).get("stand_in"),
        "lists": {
            name: [{"key": _key(hit), "score": hit["_score"], **hit.get("_fusion", {})} for hit in hits]
            for name, hits in lists.items()
        },
        "documents": (yield from _documents(call, rule, (hit for hits in lists.values() for hit in hits[:PAGE]))),
        "snippets": snippets(proxy, index, call.rule, query, fusion, prepared.target.engine),
    }


def _hits(response: Json) -> list[Json]:
    """Returns a response's hits, or raises if some are missing, since the lists could not be compared."""
    if gap := gap_in(response):
        raise EsfusionError(gap, status=502)
    hits: list[Json] = response["hits"]["hits"]
    return hits


def _key(hit: Json) -> str:
    return dumps([hit["_index"], hit["_id"]]).decode()


def _setting(fusion: Json, profile: Profile, search: HybridSearch) -> Json:
    """Returns the values of the page's controls."""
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


def _native(call: Call, prepared: Prepared, depth: int) -> Plan[Json]:
    """Runs the engine's default fusion. If the cluster refuses that, compat answers, and `stand_in` says why."""
    size = min(max(depth, PAGE), _MOST_RANKS)
    search = replace(prepared.search, body=prepared.search.body | {"size": size})
    body = replace(prepared, search=search).default_native_body(depth)
    # A cluster without the plugin answers 400, and one without the licence 403.
    reply = yield from ask(Request("POST", path_to(call.target, "_search"), body=dumps(body)), 400, 403)
    response: Json = reply.body
    if reply.ok:
        return response
    return (yield from served(call, body, "compat")) | {"stand_in": reply.cause["reason"]}


def _documents(call: Call, rule: TextRule, hits: Iterable[Json]) -> Plan[Json]:
    shown = {_key(hit): hit for hit in hits}
    each = [
        {"bool": {"filter": [{"term": {"_index": hit["_index"]}}, {"ids": {"values": [hit["_id"]]}}]}}
        for hit in shown.values()
    ]
    body = {"query": {"bool": {"should": each}}, "size": len(each), "_source": {"excludes": [rule.vector_field]}}
    reply = yield from ask(Request("POST", path_to(call.target, "_search"), body=dumps(body)))
    sources = {_key(hit): hit.get("_source", {}) for hit in _hits(reply.body)}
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
