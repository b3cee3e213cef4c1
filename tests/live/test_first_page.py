"""`auto` answers a first page in one round trip, and no later page or other plan disagrees with it."""

import json
import random
import uuid

import pytest

from tests.embedders import CONFIG
from tests.indices import COLOURS, hits, hybrid, ids, match, random_docs, summed, total

VECTOR = (0.3, -0.2)
SEARCHES = {
    "own legs": summed("fox dog", VECTOR, fusion="auto"),
    "a large k": hybrid("fox dog", VECTOR, k=60, fusion="auto"),
    "a greater depth": summed("fox dog", VECTOR, fusion={"profile": "auto", "depth": 70}),
    "only text": {"query": match("fox dog")},
}


@pytest.fixture
def entry(connect, engine, tap, clock):
    """Forgets nothing, so that the number of trips does not depend on the time."""
    return connect("sync", tap.url, engine.is_opensearch, config=CONFIG)


def trips(tap):
    return [seen for seen in tap.seen if seen.searches and "esfusion-vectors" not in seen.path]


@pytest.mark.parametrize("body", SEARCHES.values(), ids=SEARCHES)
def test_a_first_page_and_its_total_take_one_trip_and_every_page_agrees(entry, tap, many, body):
    whole = entry.search(many, body | {"size": 300})
    assert total(whole) == len(set(ids(whole)))
    tap.reset()
    first = entry.search(many, body | {"_source": {"excludes": ["vec"]}})
    assert len(trips(tap)) == 1 + (body is SEARCHES["only text"])  # with this embedder, every neighbour joins
    assert (ids(first), total(first)) == (ids(whole)[:10], total(whole))
    assert all(hit["_source"].keys() == {"text", "colour", "product", "price"} for hit in hits(first))
    pages = [hits(entry.search(many, body | {"from": start, "size": 25})) for start in range(0, 125, 25)]
    assert [hit for page in pages for hit in page] == hits(whole)[:125]


@pytest.mark.parametrize(
    "more",
    [
        {"sort": ["price"]},
        {"sort": ["_score", "price"]},
        {"aggs": COLOURS, "post_filter": {"term": {"colour": "red"}}},
        {"collapse": {"field": "product"}},
        {"highlight": {"fields": {"text": {}}}},
        {"query": {"function_score": {"query": match("fox dog"), "field_value_factor": {"field": "price"}}}},
    ],
    ids=["sorted", "tie-break", "faceted", "collapsed", "highlighted", "boosted"],
)
@pytest.mark.usually_on("opensearch")
def test_any_other_view_takes_two_trips(entry, tap, many, more):
    entry.search(many, SEARCHES["own legs"])
    tap.reset()
    assert len(hits(entry.search(many, SEARCHES["own legs"] | more))) == 10
    assert len(trips(tap)) == 2


@pytest.mark.usually_on("opensearch")
def test_every_page_of_a_query_asks_for_the_same_shard_copies(entry, tap, many):
    for more in ({}, {"from": 100}, {"sort": ["price"]}):
        entry.search(many, SEARCHES["own legs"] | more)
    asked = []
    for seen in trips(tap):
        in_one = seen.path.endswith("/_msearch")
        asked += map(json.loads, seen.body.splitlines()[::2]) if in_one else [seen.params]
    assert len({options["preference"] for options in asked}) == 1


def test_the_best_hits_and_their_scores_do_not_depend_on_the_depth(entry, many):
    pages = [hits(entry.search(many, SEARCHES[name])) for name in ("own legs", "a large k", "a greater depth")]
    for page in pages[1:]:
        assert [hit["_id"] for hit in page] == [hit["_id"] for hit in pages[0]]
        assert [hit["_score"] for hit in page] == pytest.approx([hit["_score"] for hit in pages[0]])


def test_a_very_large_field_is_read_only_for_a_page_that_shows_it(entry, tap, engine, make_index):
    docs = [doc | {"blob": " " * 60_000} for doc in random_docs(40)]
    index = make_index(engine, docs, properties={"blob": {"type": "text", "index": False}})
    headers, read = {"authorization": f"Basic {uuid.uuid4().hex}"}, []
    body = SEARCHES["own legs"] | {"size": 2}
    first = entry.search(index, body | {"_source": ["price"]}, headers=headers)
    tap.reset()
    tap.after = lambda seen, answer: read.append(len(json.dumps(answer)))
    assert entry.search(index, body | {"_source": ["price"]}, headers=headers)["hits"] == first["hits"]
    assert (len(trips(tap)), sum(read) < 30_000) == (1, True)
    shown = entry.search(index, body, headers=headers)
    assert ids(shown) == ids(first)
    assert all(len(hit["_source"]["blob"]) >= 60_000 for hit in hits(shown))
    assert sum(read) < 4 * 60_000


def test_one_large_document_changes_no_other_search(entry, engine, make_index):
    large = {"_id": "large", "text": "handbook " + "x" * 300_000, "vec": [9, 9]}
    index, headers = make_index(engine, [*random_docs(100), large]), {"authorization": f"Basic {uuid.uuid4().hex}"}
    before = entry.search(index, SEARCHES["own legs"], headers=headers)
    assert ids(entry.search(index, summed("handbook", (9, 9), fusion="auto"), headers=headers))[0] == "large"
    assert entry.search(index, SEARCHES["own legs"], headers=headers)["hits"] == before["hits"]


@pytest.fixture
def catalogue(engine, make_index):
    """The vectors know the kind of product, and not its brand."""
    rng = random.Random(0)
    kinds = {kind: [rng.gauss() for _ in range(32)] for kind in ("earbuds", "kettle", "lamp", "rope", "chair")}
    brands = ["few"] * 19 + ["some"] * 20 + ["many"] * 45 + ["other"] * 60
    titles = [
        f"{brand} {list(kinds)[n % 5]}{' deluxe' * (brand == 'some' and n % 3)}" for n, brand in enumerate(brands)
    ]
    docs = [
        {"_id": str(n), "text": title, "vec": [x + rng.gauss(0, 0.5) for x in kinds[title.split()[1]]]}
        for n, title in enumerate([*titles, "other rope with reel"])
    ]
    return make_index(engine, docs, shared="brands", dims=32, space="cosine"), kinds


@pytest.mark.parametrize("brand", ["few", "some", "many"])
def test_a_brand_that_the_model_does_not_know_fills_the_page_in_one_trip(entry, tap, catalogue, brand):
    body = summed(brand, [random.Random(n).gauss() for n in range(32)], fusion="auto")
    entry.search(catalogue[0], body)
    tap.reset()
    assert {hit["_source"]["text"].split()[0] for hit in hits(entry.search(catalogue[0], body))} == {brand}
    assert len(trips(tap)) == 1


def test_a_match_of_only_a_small_word_does_not_beat_the_neighbours(entry, catalogue):
    index, kinds = catalogue
    response = entry.search(index, summed("earphones with microphone", kinds["earbuds"], size=5, fusion="auto"))
    assert all("earbuds" in hit["_source"]["text"] for hit in hits(response))


def test_the_total_under_a_lexical_floor_is_that_of_every_view(entry, engine, make_index):
    index = make_index(engine, random_docs(300), shared="random3", shards=3)
    best = hits(entry.search(index, {"query": match("fox dog"), "size": 60}))
    body = summed("fox dog", VECTOR, fusion={"profile": "auto", "floor": {"lexical": best[-1]["_score"]}})
    pages = [
        entry.search(index, body | more, {"search_type": "dfs_query_then_fetch"}) for more in ({}, {"sort": "price"})
    ]
    assert total(pages[0]) == total(pages[1])
