"""Sorts, cursors, facets, boosts and pins are all views of one set of documents."""

import random

import pytest

from tests.embedders import CONFIG
from tests.entries import http
from tests.indices import (
    COLOURS,
    RED,
    buckets,
    hits,
    hybrid,
    ids,
    knn,
    knn_query,
    match,
    point_in_time,
    random_docs,
    scores,
    total,
)

DOCS = [doc | {"sku": doc["_id"], "stars": 1 + doc["price"] % 5} for doc in random_docs(200, seed=3)]
BY_ID = {doc["_id"]: doc for doc in DOCS}
EVERYTHING = {"size": 200}
STARS = {"field_value_factor": {"field": "stars"}}
SORTS = [[{"price": "asc"}, "sku"], ["_score", {"sku": "desc"}], [{"colour": "desc"}, "_score", "sku"]]
PROFILES = pytest.mark.parametrize("profile", ["auto", "rrf"])


@pytest.fixture
def entry(configured):
    return configured(**CONFIG)


@pytest.fixture(params=[1, 3], ids=["1 shard", "3 shards"])
def shop(request, engine, make_index):
    fields = {"sku": {"type": "keyword"}, "stars": {"type": "integer"}}
    return make_index(engine, DOCS, shared=f"shop{request.param}", shards=request.param, properties=fields)


def named(*names):
    return {"ids": {"values": list(names)}}


def pinned(query, *names):
    return {"pinned": {"ids": list(names), "organic": query}}


def buried(query, name):
    return {"boosting": {"positive": query, "negative": named(name), "negative_boost": 0.001}}


def each_form(wrap, text="fox dog"):
    """The same search with a leg that esfusion adds, with the caller's own beside the text, and as a `hybrid` query."""
    return [
        {"query": wrap(match(text))},
        {"query": wrap(match(text)), "knn": knn()},
        {"query": wrap(hybrid(text)["query"])},
    ]


def storefront(rng):
    """A request as a shop would build it around a text."""
    where = rng.choice([[], [{"range": {"price": {"gte": 15}}}], [{"terms": {"stars": [1, 2, 4]}}]])
    unwanted = rng.choice(DOCS)["_id"]
    wrappers = [
        lambda query: {"function_score": {"query": query, **STARS}},
        lambda query: {
            "function_score": {"query": query, "boost_mode": "sum", "functions": [{"filter": RED, "weight": 2}]}
        },
        lambda query: {"bool": {"must": query, "should": {"term": {"colour": {"value": "blue", "boost": 3}}}}},
        lambda query: buried(query, unwanted),
    ]
    chosen, pin = rng.sample(wrappers, rng.randrange(3)), rng.choice([None, rng.choice(DOCS)["_id"]])

    def wrap(query):
        for wrapper in chosen:
            query = wrapper(query)
        return {"bool": {"must": pinned(query, pin) if pin else query, "filter": where}}

    text = rng.choice(["fox", "river stone", "absent"])
    body = rng.choice(each_form(wrap, text)) | {"fusion": {"profile": rng.choice(["auto", "rrf"]), "depth": 30}}
    return body | ({"highlight": {"fields": {"text": {}}}} if rng.random() < 0.3 else {})


def by_cursor(entry, index, body):
    found, after = [], {}
    while page := hits(entry.search(index, body | {"size": 37} | after)):
        found, after = found + page, {"search_after": page[-1]["sort"]}
    return found


def by_scroll(entry, index, body):
    page, found = entry.search(index, body | {"size": 70}, {"scroll": "1m"}), []
    while hits(page):
        found += hits(page)
        page = entry.request("POST", "/_search/scroll", {"scroll": "1m", "scroll_id": page["_scroll_id"]})
    entry.request("DELETE", "/_search/scroll", {"scroll_id": page["_scroll_id"]})
    return found


def names(found):
    return [hit["_id"] for hit in found]


def test_every_view_shows_the_same_set(request, entry, engine, way, shop):
    count = 40 if request.config.getoption("thorough") else 6 if way == "sync" else 2
    for seed in range(count):
        rng = random.Random(f"{seed} {engine.name} {way} {shop[:10]}")
        body = storefront(rng)
        whole = entry.search(shop, body | EVERYTHING | {"aggs": COLOURS})
        expected, sort = sorted(ids(whole)), rng.choice(SORTS)
        assert len(set(expected)) == len(expected) == total(whole) > 0, body
        assert scores(whole) == sorted(scores(whole), reverse=True), body

        pages = [entry.search(shop, body | {"from": start, "size": 10}) for start in (0, 10)]
        assert [name for page in pages for name in ids(page)] == ids(whole)[:20], body
        assert total(pages[0]) == total(whole), body
        assert sorted(names(by_cursor(entry, shop, body | {"sort": sort}))) == expected, (body, sort)
        assert sorted(names(by_scroll(entry, shop, body | rng.choice([{}, {"sort": ["_doc"]}])))) == expected, body

        counted = entry.search(shop, body | {"size": 0, "aggs": COLOURS})
        assert (total(counted), buckets(counted)) == (total(whole), buckets(whole)), body
        query = {key: value for key, value in body.items() if key != "highlight"}
        assert entry.request("POST", f"/{shop}/_count", query)["count"] == total(whole), body
        colour = rng.choice(list(buckets(whole)))
        clicked = entry.search(shop, body | {"aggs": COLOURS, "post_filter": {"term": {"colour": colour}}})
        assert (total(clicked), buckets(clicked)) == (buckets(whole)[colour], buckets(whole)), body
        assert ids(clicked) == [name for name in ids(whole) if BY_ID[name]["colour"] == colour][:10], body
        groups = hits(entry.search(shop, body | EVERYTHING | {"collapse": {"field": "product"}}))
        assert {hit["_source"]["product"] for hit in groups} == {BY_ID[name]["product"] for name in expected}, body


@pytest.mark.meaning
@PROFILES
def test_a_pin_is_first_and_a_buried_product_last_and_neither_moves_the_others(entry, shop, profile):
    for form, plain in enumerate(each_form(lambda query: query)):
        order = ids(entry.search(shop, plain | {"size": 40, "fusion": profile}))
        unlisted = next(name for name in BY_ID if name not in order)
        for name in (order[7], unlisted):
            body = each_form(lambda query, name=name: pinned(query, name))[form]
            assert ids(entry.search(shop, body | {"fusion": profile})) == [name, *(n for n in order if n != name)][:10]
        for name in (order[0], order[5]):
            body = each_form(lambda query, name=name: buried(query, name))[form]
            assert ids(entry.search(shop, body | {"fusion": profile})) == [n for n in order if n != name][:10]


@PROFILES
def test_a_buried_product_falls_below_matches_that_fusion_did_not_rank(entry, five, profile):
    for body in each_form(lambda query: buried(query, "3"), "fox"):
        assert ids(entry.search(five, body | {"fusion": {"profile": profile, "depth": 1}}))[-1] == "3"


def test_a_boost_reaches_a_hit_that_only_its_vector_found(entry, five):
    worth_nine = {"constant_score": {"filter": named("5"), "boost": 9}}
    boosts = [
        lambda query: {"function_score": {"query": query, "functions": [{"filter": named("5"), "weight": 50}]}},
        lambda query: {"bool": {"must": query, "should": worth_nine}},
        lambda query: {"bool": {"should": [query, worth_nine]}},
        lambda query: {"dis_max": {"queries": [query, worth_nine]}},
        lambda query: {"bool": {"must": [query, {"bool": {"filter": {"match_all": {}}, "should": worth_nine}}]}},
    ]
    rescore = {"rescore": {"query": {"rescore_query": named("5"), "rescore_query_weight": 9}}}
    bodies = [body for boost in boosts for body in each_form(boost, "fox")]
    for body in [*bodies, *(body | rescore for body in each_form(lambda query: query, "fox"))]:
        assert ids(entry.search(five, body | {"fusion": "rrf"}))[0] == "5", body


@PROFILES
def test_a_pin_beside_another_clause_for_the_same_words_is_first_and_holds_on_the_fused_list(entry, shop, profile):
    phrase = {"match_phrase": {"text": {"query": "fox", "boost": 0}}}
    for kind, place in (("bool", "should"), ("dis_max", "queries")):

        def with_pin(name, kind=kind, place=place):
            return ids(
                entry.search(shop, {"query": {kind: {place: [phrase, pinned(match("fox"), name)]}}, "fusion": profile})
            )

        order = with_pin("none")
        name = next(name for name in BY_ID if name not in order)
        assert with_pin(name) == [name, *order[:9]]
        assert order != ids(entry.search(shop, {"query": match("fox"), "fusion": "lexical"}))


def test_a_mild_boost_does_not_lift_a_far_neighbour_above_a_few_matches(entry, five):
    mild = {"query": match("fox"), "functions": [{"filter": named("5"), "weight": 1.5}]}
    plain = entry.search(five, {"query": match("fox")})
    boosted = entry.search(five, {"query": {"function_score": mild}})
    assert ids(plain)[-1] == ids(boosted)[-1] == "5"
    assert scores(boosted)[-1] < scores(boosted)[0] / 2


def test_a_dis_max_keeps_its_boost_and_name(entry, engine, five):
    body = {"query": {"function_score": {"query": {"dis_max": {"queries": [match()], "boost": 10, "_name": "words"}}}}}
    own, fused = (
        hits(each)[0] for each in (http(engine.url, "POST", f"/{five}/_search", body), entry.search(five, body))
    )
    assert fused["_score"] == pytest.approx(own["_score"])
    assert "words" in fused["matched_queries"]


def test_the_filters_around_a_lexical_leg_hold_on_its_pins_and_not_on_the_other_leg(entry, five):
    query = {"bool": {"must": pinned(match(), "4", "1"), "filter": RED}}
    assert ids(entry.search(five, {"query": query, "knn": knn(k=2), "fusion": {"method": "rrf", "depth": 2}})) == list(
        "132"
    )


def test_a_text_search_keeps_the_scale_of_its_text(entry, engine, shop):
    lexical = scores(http(engine.url, "POST", f"/{shop}/_search", {"query": match("fox dog"), "size": 50}))
    for more in ({"min_score": lexical[-1]}, {"query": {"function_score": {"query": match("fox dog")}}}):
        fused = scores(entry.search(shop, {"query": match("fox dog"), "size": 60} | more))
        assert len(fused) == 60
        assert fused[0] == pytest.approx(lexical[0])
        assert min(fused) >= lexical[-1]
    cut = entry.search(shop, {"query": match("fox dog"), "min_score": lexical[5], "aggs": COLOURS} | EVERYTHING)
    assert 0 < total(cut) == len(ids(cut)) == sum(buckets(cut).values()) < 30
    assert min(scores(cut)) >= lexical[5]


@pytest.mark.usually_on("opensearch")
def test_a_deep_list_keeps_its_order_under_a_cursor(entry, engine, make_index):
    index = make_index(engine, random_docs(1500), shared="deep")
    body = {"query": match("fox dog"), "fusion": {"method": "rrf", "depth": 1000}, "size": 1200, "_source": False}
    assert ids(entry.search(index, body | {"sort": ["_score"]})) == ids(entry.search(index, body))


def test_a_point_in_time_gets_the_rule_of_its_indices_or_of_their_alias(configured, engine, make_index):
    index = make_index(engine, DOCS[:40], properties={"sku": {"type": "keyword"}})
    http(engine.url, "PUT", f"/{index}/_alias/shop-of-{index}")
    for pattern in ("test-*", "shop-of-*"):
        entry = configured(**CONFIG | {"rules": [CONFIG["rules"][0] | {"index": pattern}]})
        with point_in_time(engine, f"shop-of-{index}") as pit:
            found = by_cursor(entry, None, {"query": match(), "pit": pit, "sort": ["_score", "sku"]})
            assert sorted(names(found)) == sorted(doc["_id"] for doc in DOCS[:40])
            assert total(entry.search(None, {"query": RED, "pit": pit})) < 40


@pytest.mark.parametrize("engine", ["opensearch", "opensearch-3"], indirect=True)
def test_search_templates_show_the_same_set(entry, engine, five):
    source, params = {"query": match("{{words}}"), "sort": ["price"]}, {"words": "fox"}
    http(engine.url, "PUT", f"/_scripts/{five}", {"script": {"lang": "mustache", "source": source}})
    stored, inline = {"id": five, "params": params}, {"source": source, "params": params}
    for body in (stored, inline):
        assert ids(entry.request("POST", f"/{five}/_search/template", body)) == list("12345")
    assert ids(entry.request("POST", f"/{five}/_search/template", stored | {"fusion": "native"})) == list("1234")
    lines = [{}, stored, {}, {"source": {"query": RED}}, {}, {"id": "no-such-template"}]
    fused, plain, missing = entry.request("POST", f"/{five}/_msearch/template", lines)["responses"]
    assert (total(fused), total(plain), "error" in missing) == (5, 3, True)


@pytest.mark.parametrize("endpoint", ["_delete_by_query", "_update_by_query", "_reindex"])
def test_nothing_that_changes_documents_is_widened(connect, way, engine, tap, five, endpoint):
    path, body = f"/{five}/{endpoint}", {"query": match()}
    if endpoint == "_reindex":
        path, body = "/_reindex", {"source": {"index": five, **body}, "dest": {"index": f"{five}-copy"}}
    tap.before = lambda seen: (200, {})
    connect(way, tap.url, engine.is_opensearch, CONFIG).request("POST", path, body)
    assert [(seen.path, b"fox" in seen.body, b"knn" in seen.body) for seen in tap.seen] == [(path, True, False)]


@pytest.mark.meaning
@PROFILES
def test_at_most_so_many_hits_for_each_value(entry, shop, profile):
    body = {"query": match("fox dog"), "fusion": {"profile": profile, "depth": 20}} | EVERYTHING
    everything, kept = ids(entry.search(shop, body)), []
    for name in everything:
        if sum(BY_ID[other]["product"] == BY_ID[name]["product"] for other in kept) < 2:
            kept.append(name)
    body["fusion"]["max_per"] = {"product": 2}
    response = entry.search(shop, body | {"aggs": COLOURS})
    assert (ids(response), total(response), sum(buckets(response).values())) == (kept, len(kept), len(kept))
    assert sorted(ids(entry.search(shop, body | {"sort": ["price"]}))) == sorted(kept) != sorted(everything)


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_vector_leg_is_known_by_what_it_does(entry, engine, many, make_index):
    script = {
        "lang": "knn",
        "source": "knn_score",
        "params": {"field": "vec", "query_value": [0, 0], "space_type": "l2"},
    }
    exact = {"script_score": {"query": {"match_all": {}}, "script": script}}
    found, expected = (
        entry.search(many, {"query": {"hybrid": {"queries": [match(), leg]}}, "fusion": {"explain": True}})
        for leg in (exact, knn_query())
    )
    assert (ids(found), total(found), found["fusion"]["legs"]) == (
        ids(expected),
        total(expected),
        expected["fusion"]["legs"],
    )

    docs = [
        {"_id": f"p{n}", "routing": "r", "text": "fox" if n < 2 else "owl", "colour": "red", "family": "parent"}
        for n in range(9)
    ]
    docs += [{"routing": "r", "vec": [9 - n, 0], "family": {"name": "child", "parent": f"p{n}"}} for n in range(9)]
    index = make_index(engine, docs, properties={"family": {"type": "join", "relations": {"parent": "child"}}})
    near = {"has_child": {"type": "child", "query": knn_query(k=1), "score_mode": "max"}}
    query = {"bool": {"must": {"hybrid": {"queries": [match(), near]}}, "filter": RED}}
    for more in ({}, {"sort": ["_doc"]}):
        response = entry.search(index, {"query": query, "fusion": {"depth": 3}} | more)
        assert sorted(ids(response)) == ["p0", "p1", "p6", "p7", "p8"]


VIEWS = {
    "sorted": {"sort": ["price", "sku"], "aggs": COLOURS},
    "faceted": {"aggs": COLOURS},
    "a facet clicked": {"aggs": COLOURS, "post_filter": RED, "_source": {"excludes": ["vec"]}},
    "boosted": {"query": {"function_score": {"query": match("fox dog"), **STARS}}, "from": 5},
    "pinned": {"query": pinned({"bool": {"must": match("fox dog"), "should": RED}}, "d7"), "aggs": COLOURS},
}


@pytest.mark.parametrize("way", ["sync"])
@PROFILES
def test_a_sorted_faceted_or_boosted_search_takes_two_trips(connect, clock, way, engine, tap, shop, profile):
    entry = connect(way, tap.url, engine.is_opensearch, CONFIG)
    for name, view in VIEWS.items():
        body = {"query": match("fox dog"), "fusion": {"profile": profile, "floor": "none"}} | view
        # With `version`, no trip can be saved.
        expected = entry.search(shop, body | {"version": True})
        tap.reset()
        response = entry.search(shop, body)
        searches = [seen for seen in tap.seen if seen.searches]
        assert len(searches) == 2, name
        assert (ids(response), total(response)) == (ids(expected), total(expected)), name
        assert scores(response) == pytest.approx(scores(expected)), name
        assert [hit["_source"] for hit in hits(response)] == [hit["_source"] for hit in hits(expected)], name
        assert response.get("aggregations") == expected.get("aggregations"), name
        assert response["hits"]["max_score"] == pytest.approx(expected["hits"]["max_score"]), name
