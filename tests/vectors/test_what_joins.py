"""What the added leg may bring into the results, on random catalogues, against the engine's own answers."""

import random

import pytest

from tests.embedders import DIMS, meanings
from tests.indices import hits, ids, match, scores, total, vector_field
from tests.vectors.common import two_engines

KINDS = ["jacket", "coat", "table", "desk", "kettle", "boiler"]
TRAITS = ["warm", "small", "oak", "steel", "cheap", "folding"]
COLOURS, TENANTS = ["red", "blue", "green"], ["acme", "globex"]
FIELDS = {name: {"type": "keyword"} for name in ("colour", "tenant")} | {"sales": {"type": "integer"}}
ALL, BY_SALES = {"size": 300}, {"size": 300, "sort": ["sales"]}
MEANING = "esfusion.meaning"
pytestmark = two_engines


def products(count=150):
    rng = random.Random(0)
    return {
        f"p{number}": {
            "text": " ".join([*rng.sample(TRAITS, rng.randint(0, 3)), rng.choice(KINDS)]),
            "colour": rng.choice(COLOURS),
            "tenant": rng.choice(TENANTS),
            "sales": sales,
        }
        for number, sales in enumerate(rng.sample(range(count), count))
    }


def texts(rng, count):
    return [" ".join([*rng.sample(TRAITS, rng.randint(0, 2)), rng.choice(KINDS)]) for _ in range(count)]


@pytest.fixture(params=[1, 3], ids=["1 shard", "3 shards"])
def catalogue(request, engine, shop, open_entry):
    """catalogue(docs) gives an entry. The vectors are the application's own or in a vector index, in turn."""
    shards, are_own = request.param, (request.param == 1) == engine.is_opensearch
    shop.embedders = {"one": {"function": "tests.embedders:meanings"}}

    def fill(docs, name=None):
        settings = {"number_of_shards": shards} | ({"index.knn": True} if engine.is_opensearch else {})
        fields = (
            FIELDS | {"text": {"type": "text"}} | ({"vec": vector_field(engine, DIMS, "cosine")} if are_own else {})
        )
        docs = {id_: doc | {"vec": meanings([doc["text"]])[0]} if are_own else doc for id_, doc in docs.items()}
        shop.create(docs, settings, {"properties": fields}, name)
        if not are_own:
            shop.embed("--index", f"{shop.name}*")
        return open_entry()

    return fill


def under(query, *filters):
    return {"bool": {"must": query, "filter": list(filters)}}


def strict_forms(text):
    both = {"match": {"text": {"query": text, "operator": "AND"}}}
    return [
        both,
        {"multi_match": {"query": text, "fields": ["text"], "minimum_should_match": "100%"}},
        {"query_string": {"query": text, "fields": ["text"], "default_operator": "and"}},
        {"simple_query_string": {"query": text, "fields": ["text"], "default_operator": "AND"}},
        under(both, {"term": {"colour": "red"}}),
        under(match(text), both),
        {"bool": {"should": [both, {"match_phrase": {"text": text}}]}},
        {"function_score": {"query": {"dis_max": {"queries": [both]}}, "field_value_factor": {"field": "sales"}}},
    ]


def test_required_words_are_required(shop, catalogue):
    entry, rng, loosened = catalogue(products()), random.Random(1), 0
    for text in texts(rng, 8):
        for query in strict_forms(text):
            view = rng.choice([ALL, BY_SALES, ALL | {"min_score": 1.0}, {"size": 0}])
            body, fusion = {"query": query} | view, rng.choice([{}, {"fusion": "rrf"}, {"fusion": {"floor": "none"}}])
            own = shop.call("POST", "_search", body)
            fused = entry.find(body | ({} if "min_score" in view else fusion))
            assert (set(ids(fused)), total(fused)) == (set(ids(own)), total(own)), body
            loosened += total(entry.find(body | {"fusion": {"loosen": True}})) > total(own)
    assert loosened > 10


def test_a_looser_clause_beside_a_strict_one_requires_nothing(catalogue):
    entry = catalogue({"1": {"text": "warm jacket"}, "2": {"text": "oak table"}})
    assert ids(entry.find({"query": {"bool": {"should": [strict_forms("coat")[0], match("coat")]}}})) == ["1"]


def test_fewer_neighbours_join_where_the_words_find_more(catalogue):
    near = {"same": "jacket", "less": "warm jacket", "far": "warm small oak steel cheap jacket"}
    others = {f"coat{number}": {"text": "coat", "tenant": "acme"} for number in range(5)}
    entry = catalogue({id_: {"text": text} for id_, text in near.items()} | others)
    without_coats = under(match("coat warm"), {"ids": {"values": ["same", "far"]}})
    assert set(ids(entry.find({"query": match("coat")}))) == {"same", *others}
    assert ids(entry.find({"query": under(match("coat"), {"ids": {"values": ["less", "far", "coat0"]}})})) == ["coat0"]
    assert ids(entry.find({"query": under(match("coat"), {"ids": {"values": ["less", "far"]}})})) == ["less", "far"]
    assert set(ids(entry.find({"query": without_coats}))) == {"same", "far"}


def test_documents_that_a_filter_excludes_have_no_say(shop, catalogue):
    docs, alone, added = products(), f"{shop.name}-alone", 0
    catalogue(docs)
    entry = catalogue({id_: doc for id_, doc in docs.items() if doc["tenant"] == "acme"}, alone)
    for text in texts(random.Random(2), 25):
        body = {
            "query": under(
                {"match": {"text": {"query": text, "minimum_should_match": 2}}}, {"term": {"tenant": "acme"}}
            )
        }
        shared = entry.find(body | BY_SALES)
        assert ids(shared) == ids(entry.search(alone, body | BY_SALES)), text
        added += total(shared) - total(shop.call("POST", "_search", body))
    assert added > 20


def test_a_click_on_a_facet_gives_the_count_that_it_showed(catalogue):
    entry, rng, widened = catalogue(products()), random.Random(3), 0
    aggs = {name: {"terms": {"field": name}} for name in ("colour", "tenant")}
    for text in texts(rng, 12):
        words, clicks = {"match": {"text": {"query": text, "minimum_should_match": 2}}}, []
        shown = entry.find({"query": words, "aggs": aggs} | ALL)
        for name in rng.sample(list(aggs), 2):
            for bucket in shown["aggregations"][name]["buckets"]:
                click = rng.choice([{"term": {name: bucket["key"]}}, {"terms": {name: [bucket["key"]]}}])
                query = rng.choice([under(words, *clicks, click), {"bool": {"must": [*clicks, words, click]}}])
                clicked = entry.find({"query": query, "aggs": aggs} | rng.choice([ALL, BY_SALES]))
                assert total(clicked) == bucket["doc_count"], query
                assert set(ids(clicked)) <= set(ids(shown))
                widened += total(entry.find({"query": query})) > bucket["doc_count"]
            shown, clicks = (clicked, [*clicks, click]) if shown["aggregations"][name]["buckets"] else (shown, clicks)
    assert widened  # without its facet, the same filter does look for further neighbours


def test_a_hit_that_no_word_matches_says_so(shop, catalogue):
    entry, named = catalogue(products()), {"match": {"text": {"query": "coat", "_name": "words"}}}
    matches = set(ids(shop.call("POST", "_search", {"query": named} | ALL)))
    boosted = {"function_score": {"query": match("coat"), "field_value_factor": {"field": "sales"}}}
    for query in (match("coat"), named, boosted):
        for view in (
            {"size": 20},
            ALL,
            BY_SALES,
            ALL | {"fusion": "rrf"},
            ALL | {"highlight": {"fields": {"text": {}}}},
        ):
            found = {hit["_id"]: hit.get("matched_queries", []) for hit in hits(entry.find({"query": query} | view))}
            assert found.keys() - matches or view["size"] == 20
            assert found == {id_: ["words"] * (query is named) if id_ in matches else [MEANING] for id_ in found}
    first = entry.find({"query": match("coat"), "size": 1, "sort": ["sales"]}, scroll="1m")
    later = [
        hits(shop.call("POST", "/_search/scroll", {"scroll_id": first["_scroll_id"], "scroll": "1m"}))
        for _ in range(total(first) - 1)
    ]
    assert {hit["_id"] for (hit,) in later if hit.get("matched_queries") == [MEANING]} == {
        hit["_id"] for (hit,) in later
    } - matches


def by_sales(query, rng):
    factor = {"field": "sales", "modifier": rng.choice(["log2p", "ln2p", "sqrt", "none"])}
    return {
        "function_score": {"query": query, "field_value_factor": factor, "boost_mode": rng.choice(["multiply", "sum"])}
    }


def test_boosts_decide_between_matches_that_the_words_score_alike(shop, catalogue):
    docs = {id_: doc | {"sales": doc["sales"] % 4 * 10 + 1} for id_, doc in products().items()}
    entry, rng, pairs = catalogue(docs), random.Random(4), 0
    for text in texts(rng, 15):
        plain = {hit["_id"]: hit["_score"] for hit in hits(shop.call("POST", "_search", {"query": match(text)} | ALL))}
        body = {"query": by_sales(match(text), rng), "fusion": rng.choice(["auto", "auto", "rrf"])} | ALL
        last_of_score = {}
        for id_ in filter(plain.__contains__, ids(entry.find(body))):
            earlier, last_of_score[plain[id_]] = last_of_score.get(plain[id_]), docs[id_]["sales"]
            assert earlier is None or earlier >= docs[id_]["sales"], (body, id_)
            pairs += earlier is not None
    assert pairs > 300


def test_of_three_equal_matches_the_best_seller_is_first(catalogue):
    kinds = {0: "coat", 10: "table", 100: "kettle"}  # the one that sells least is the nearest
    docs = {str(sales): {"text": f"warm {kind}", "sales": sales} for sales, kind in kinds.items()}
    entry, rng = catalogue(docs), random.Random(5)
    assert ids(entry.find({"query": match("warm jacket")}, search_type="dfs_query_then_fetch"))[0] == "0"
    for _ in range(8):
        found = entry.find({"query": by_sales(match("warm jacket"), rng)}, search_type="dfs_query_then_fetch")
        assert ids(found) == ["100", "10", "0"]


def test_a_page_that_needs_only_the_best_hits_shows_what_a_deep_one_does(catalogue):
    entry, rng = catalogue(products(400)), random.Random(5)
    for text in [*texts(rng, 8), "jaket", "warm jaket"]:
        query = rng.choice([match(text), under(match(text), {"term": {"tenant": "acme"}})])
        deep = entry.find({"query": query, "size": 400})
        first = entry.find({"query": query, "size": 20})
        assert (ids(first), total(first)) == (ids(deep)[:20], total(deep)), query
        assert scores(first) == pytest.approx(scores(deep)[:20]), query
        assert sorted(ids(entry.find({"query": query, "size": 400, "sort": ["sales"]}))) == sorted(ids(deep)), query
