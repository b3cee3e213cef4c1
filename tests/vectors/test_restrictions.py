"""Nothing that a request excludes shows in its response, wherever the restriction stands, for any text."""

import base64
import json
import random
import re

import pytest

from tests.entries import ProxyEntry
from tests.indices import hits, match

SHOPS = ["acme", "globex", "initech"]
WORDS = ["boots", "leather", "socks", "wool", "hose", "lamp"]
PROPERTIES = {
    **{name: {"type": "text"} for name in ("text", "shop", "notes")},
    **{name: {"type": "keyword"} for name in ("tenant", "mark", "kind")},
    "number": {"type": "integer"},
    "place": {"type": "geo_point"},
    "c": {"type": "nested", "properties": {"text": {"type": "text"}, "public": {"type": "boolean"}}},
    "owners": {"type": "nested", "properties": {"name": {"type": "text"}}},
}


def product(rng, shop, id_):
    """Each text holds its document's mark, so that a test can tell whose it is wherever it shows."""
    mark, number = f"mark{shop}{id_}x", SHOPS.index(shop)
    return {
        "text": f"{' '.join(rng.sample(WORDS + SHOPS, 3))} {mark}.",
        "notes": f"confidential {rng.choice(WORDS)} {mark}.",
        "c": [{"text": f"{rng.choice(WORDS)} {mark}.", "public": True}, {"text": f"private {mark}.", "public": False}],
        "shop": shop,
        "tenant": shop,
        "mark": mark,
        "kind": f"k{id_ % 3}",
        "number": number,
        "place": [10 * number, 0],
        "owners": [{"name": shop}],
    }


@pytest.fixture
def store(shop, connect):
    """store(passages) gives an entry. All shops use the same ids, and each has a shard and an alias of its own."""

    def fill(passages, way="sync"):
        shop.rule |= {"text_fields": ["text", "shop", "notes", "c.text"], "passages": passages and {"per_hit": 9}}
        shop.create(settings={"number_of_shards": 3}, mappings={"properties": PROPERTIES})
        by_shard = {}
        for routing in map(str, range(30)):
            shop.call("PUT", "_doc/probe", {}, routing=routing, refresh="true")
            (hit,) = hits(shop.call("POST", "_search", {"explain": True}))
            shop.call("DELETE", "_doc/probe", routing=routing, refresh="true")
            by_shard[hit["_shard"]] = routing
            if len(by_shard) == len(SHOPS):
                break
        shop.routings, rng, lines = dict(zip(SHOPS, by_shard.values(), strict=True)), random.Random(0), []
        for name, routing in shop.routings.items():
            shop.call("PUT", f"_alias/{shop.name}-{name}", {"filter": {"term": {"tenant": name}}})
            for id_ in range(8):
                lines += [{"index": {"_id": str(id_), "routing": routing}}, product(rng, name, id_)]
        assert not shop.call("POST", "_bulk", lines, refresh="true")["errors"]
        shop.embed()
        return connect(way, shop.engine.url, shop.engine.is_opensearch, shop.config)

    return fill


def only_of(rng, name):
    """Returns one of the many queries for one shop's documents."""
    number, term, words = SHOPS.index(name), {"term": {"tenant": name}}, {"match": {"shop": name}}
    others = {"terms": {"tenant": [each for each in SHOPS if each != name]}}
    by_words = [
        words,
        {"match": {"shop": {"query": name.upper(), "operator": "and"}}},
        {"multi_match": {"query": name, "fields": ["shop"]}},
        {"multi_match": {"query": name, "fields": ["sh*", "tenant"], "type": "most_fields"}},
        {"query_string": {"query": name, "default_field": "shop"}},
        {"simple_query_string": {"query": name, "fields": ["shop"]}},
        {"bool": {"should": [words, {"match_none": {}}]}},
        {"bool": {"must": words}},
        {"dis_max": {"queries": [words]}},
        {"function_score": {"query": words, "weight": 2}},
        {"boosting": {"positive": words, "negative": term, "negative_boost": 0.5}},
        {"wrapper": {"query": base64.b64encode(json.dumps(words).encode()).decode()}},
    ]
    otherwise = [
        term,
        *({kind: {"shop": name}} for kind in ("match_phrase", "match_phrase_prefix", "match_bool_prefix")),
        *({kind: {"shop": name}} for kind in ("prefix", "wildcard", "regexp", "fuzzy", "span_term")),
        {"terms": {"tenant": [name]}},
        {"match": {"tenant": name}},
        {"range": {"number": {"gte": number, "lte": number}}},
        {"geo_distance": {"distance": "1km", "place": [10 * number, 0]}},
        {"intervals": {"shop": {"match": {"query": name}}}},
        {"more_like_this": {"fields": ["shop"], "like": name, "min_term_freq": 1, "min_doc_freq": 1}},
        {"query_string": {"query": f"shop:{name}"}},
        {"constant_score": {"filter": words}},
        {"nested": {"path": "owners", "query": {"match": {"owners.name": name}}}},
        {"bool": {"must_not": others, "filter": {"exists": {"field": "tenant"}}}},
        {"function_score": {"functions": [{"filter": term, "weight": 9}], "min_score": 5}},
    ]
    return rng.choice(rng.choice([by_words, otherwise]))


def restricted(rng, query, restriction):
    """Returns a query that matches what both do."""
    admitted = {"functions": [{"filter": restriction, "weight": 1e4}], "min_score": 100}
    return rng.choice(
        [
            {"bool": {"must": query, "filter": restriction}},
            {"bool": {"must": [query, restriction]}},
            {"bool": {"must": [restriction, query]}},
            {"bool": {"should": query, "filter": restriction, "minimum_should_match": 1}},
            {"bool": {"should": [restriction, query], "minimum_should_match": rng.choice([2, "100%"])}},
            {"bool": {"must": query, "should": restriction, "minimum_should_match": 1}},
            {"bool": {"must": query, "must_not": {"bool": {"must_not": restriction}}}},
            {"bool": {"must": query, "filter": {"bool": {"must": [query, restriction]}}}},
            {"function_score": {"query": query, **admitted}},
            {"bool": {"must": query, "filter": {"function_score": {"query": query, **admitted}}}},
            {"bool": {"must": [query, {"function_score": {"query": query, **admitted}}]}},
        ]
    )


def wrapped(rng, query):
    """Returns a query that matches the same, as an application may have scored it."""
    cheap = {"term": {"kind": "k0"}}
    return rng.choice(
        [
            query,
            query,
            {"bool": {"should": [query]}},
            {"bool": {"must": query, "should": cheap}},
            {"dis_max": {"queries": [query, query], "tie_breaker": 0.1}},
            {"function_score": {"query": query, "functions": [{"filter": cheap, "weight": 2}]}},
            {"boosting": {"positive": query, "negative": cheap, "negative_boost": 0.5}},
        ]
    )


def typed(rng, words):
    return rng.choice(
        [
            match(words),
            {"multi_match": {"query": words, "fields": ["text^2", "shop"]}},
            {"multi_match": {"query": words, "fields": ["shop", "text"], "type": "cross_fields"}},
            {"simple_query_string": {"query": words, "fields": ["text"]}},
            {"query_string": {"query": words, "fields": ["text", "notes"]}},
        ]
    )


VIEWS = [
    {},
    {"_source": False},
    {"sort": ["number", "mark"]},
    {"aggs": {"marks": {"terms": {"field": "mark", "size": 50}}, "best": {"top_hits": {"size": 30}}}},
    {"collapse": {"field": "kind", "inner_hits": {"name": "group", "size": 30}}},
    {"highlight": {"fields": {"text": {"no_match_size": 99}}}, "fields": ["mark"]},
]
PROFILES = [
    {"floor": "none"},
    {"floor": "none", "passages": 5},
    {"profile": "rrf", "floor": "none"},
    {"profile": "lexical"},
]


def marks_in(response):
    return set(re.findall(r"mark[a-z]+\dx", json.dumps(response)))


@pytest.mark.parametrize("passages", [False, True], ids=["whole documents", "passages"])
def test_nothing_that_a_restriction_excludes_is_anywhere_in_a_response(request, connect, shop, store, passages):
    """The cluster says what is allowed: the hits of the same request, with text that matches everything."""
    store(passages)
    widened, count = 0, 600 if request.config.getoption("--thorough") else 50
    profiles = [{key: each[key] for key in each if passages or key != "passages"} for each in PROFILES]
    rules = [shop.rule | {"profile": "own"}]
    configs = [shop.config | {"profiles": {"own": each}, "rules": rules} for each in profiles]
    entries = [connect("sync", shop.engine.url, shop.engine.is_opensearch, config) for config in configs]
    for number in range(count):
        rng, name = random.Random(f"{request.node.name} {number}"), SHOPS[number % 3]
        text = typed(rng, rng.choice([name, name, name.title(), f"{name} {rng.choice(WORDS)}"]))
        where, shape = rng.choice(["query"] * 7 + ["post_filter", "alias", "routing"]), rng.random()

        def search(entry, text, where=where, shape=shape, name=name, **more):
            rng = random.Random(shape)
            body, index, params = {"query": wrapped(rng, text), "size": 30} | more, shop.name, {}
            if where == "query":
                body["query"] = wrapped(rng, restricted(rng, body["query"], only_of(rng, name)))
            elif where == "post_filter":  # which holds for the hits alone
                body = {key: body[key] for key in body.keys() - {"aggs", "collapse"}} | {where: only_of(rng, name)}
            elif where == "alias":
                index = f"{shop.name}-{name}"
            else:
                params = {"routing": shop.routings[name]}
            return body, marks_in(entry.search(index, body, params))

        direct, view = ProxyEntry(shop.engine.url), rng.choice(VIEWS)
        (_, plain), (_, allowed) = search(direct, text, **view), search(direct, {"match_all": {}})
        body, shown = search(rng.choice(entries), text, **view)
        assert {mark[4:-2] for mark in allowed} == {name}, body
        assert shown <= allowed, json.dumps(body)
        assert plain <= shown, json.dumps(body)
        widened += shown > plain
    assert widened > count / 10


def in_lucenes_syntax(rng, words, name):
    """Returns a query for these words in one shop, with `{}` in their place, and the words as they are written."""
    others = [each for each in SHOPS if each != name]
    only = rng.choice(
        [
            *(f"shop:{name}", f"shop:({name})", f'tenant:"{name}"', f"+shop:{name[:3]}*", f"(shop:{name} OR shop:x)"),
            *(f"NOT tenant:({' OR '.join(others)})", "-shop:{} AND -shop:{}".format(*others), f"(shop:{name})"),
            f"number:[{SHOPS.index(name)} TO {SHOPS.index(name)}]",
        ]
    )
    written = rng.choice(["({})", "text:({})", "(({}))"]).format(rng.choice([" ", " AND ", " OR "]).join(words))
    query, joiner = "{}", rng.choice([" AND ", " AND ", " && ", "  AND\n"])
    for operand in rng.sample([only, "NOT kind:k9", "_exists_:mark"], 3):
        if operand == only or rng.random() < 0.3:
            query = rng.choice(["{}", "({})"]).format(joiner.join(rng.sample([query, operand], 2)))
    return query, written


def test_what_restricts_in_lucenes_syntax_holds_for_the_added_hits(request, shop, store):
    entry, direct = store(False), ProxyEntry(shop.engine.url)
    widened, count = 0, 600 if request.config.getoption("--thorough") else 60
    for number in range(count):
        rng, name = random.Random(number), SHOPS[number % 3]
        shape, words = in_lucenes_syntax(rng, rng.sample([*WORDS[:3], name], rng.randint(1, 2)), name)
        settings, repeats = {"default_field": "text", "default_operator": rng.choice(["AND", "OR"])}, rng.random() < 0.2

        def search(entry, words, shape=shape, settings=settings, repeats=repeats, **more):
            query = {"query_string": {"query": shape.format(words), **settings}}
            if repeats:  # as a filter, beside the words alone
                query = {"bool": {"should": {"query_string": {"query": words, **settings}}, "filter": query}}
            return marks_in(entry.search(shop.name, {"query": query, "size": 30, **more}))

        plain, allowed = search(direct, words), search(direct, "*:*")
        shown = search(entry, words, fusion={"floor": "none", "loosen": True})
        assert plain <= shown <= allowed, (shape, words, settings)
        widened += shown > plain
    assert widened > count / 5


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("kind", ["query_string", "simple_query_string"])
def test_a_word_that_the_user_excludes_stays_excluded(shop, store, kind):
    entry = store(False)
    for text in ["boots -leather", "(boots)-leather", "boots(-leather)", '27"-leather boots', "boots+-leather"]:
        if kind == "query_string" and '"' in text:  # which it refuses
            continue
        query = {kind: {"query": text.replace('27"-', '"-'), "fields": ["text"], "default_operator": "and"}}
        plain = shop.call("POST", "_search", {"query": query, "size": 30})
        found = entry.search(shop.name, {"query": query, "size": 30, "fusion": {"floor": "none"}})
        assert marks_in(found) == marks_in(plain), text


def passages_in(response):
    return [passage for hit in hits(response) for passage in hit["_passages"]]


@pytest.mark.parametrize("fusion", [{"floor": "none"}, "lexical"])
def test_passages_show_only_fields_that_the_request_shows_or_searches(shop, store, way, fusion):
    entry = store(True, way)
    public = {"bool": {"must": {"match": {"c.text": "boots socks"}}, "filter": {"term": {"c.public": True}}}}
    everything = {"text", "shop", "notes", "c.text"}
    for query, source, fields in [
        (match("boots"), True, everything),
        (match("boots"), False, {"text"}),
        (match("boots"), ["shop"], {"text", "shop"}),
        (match("boots"), {"excludes": ["no*", "c", "vec"]}, {"text", "shop"}),
        (match("boots"), {"includes": ["c.*"], "excludes": "text"}, {"c.text"}),
        ({"multi_match": {"query": "boots", "fields": ["*"]}}, False, set()),
        ({"nested": {"path": "c", "query": public}}, False, set()),
        ({"nested": {"path": "c", "query": public, "inner_hits": {}}}, ["text"], {"text"}),
    ]:
        response = entry.search(shop.name, {"query": query, "_source": source, "fusion": fusion})
        assert hits(response)
        assert {passage["field"] for passage in passages_in(response)} == fields, (query, source)
        assert ("private" in json.dumps(response)) == ("c.text" in fields), (query, source)
    by_url = entry.search(shop.name, {"query": match("boots"), "fusion": fusion}, {"_source_excludes": "notes,c.text"})
    assert {passage["field"] for passage in passages_in(by_url)} == {"text", "shop"}


@pytest.mark.parametrize("fusion", [{"floor": "none"}, "lexical"])
def test_each_hit_has_its_own_passages_though_another_shard_has_its_id(shop, store, fusion):
    response = store(True).search(shop.name, {"query": match("boots acme"), "size": 30, "fusion": fusion})
    assert len({hit["_id"] for hit in hits(response)}) < len(hits(response))
    for hit in hits(response):
        assert marks_in(hit["_passages"]) == {hit["_source"]["mark"]}
