"""A kNN leg that esfusion adds finds nothing when nothing is near."""

import json
import threading

import pytest

import esfusion
from esfusion.config.settings import read_config
from esfusion.request.queries import members_in
from esfusion.search.cutoff import PROBES, SCRIPTS, probe_texts
from tests.embedders import CONFIG, DIMS, RULE, meanings
from tests.entries import ClientEntry
from tests.indices import RED, ids, knn, match, point_in_time, total

NONSENSE = ["xqzvw", "blorptang fnurk", "asdfgh"]
LATIN_PROBES = set(probe_texts("Latin"))


def documents(texts, **more):
    return [{"_id": text, "text": text, "vec": meanings([text])[0], **more} for text in texts]


JACKETS = ["warm jacket", "rain jacket"]
SHOP = [
    *documents(JACKETS, colour="blue"),
    *documents(["steel kettle", "AB-1234", "oak table", "чайник"], colour="red"),
    *documents([f"thing{number}" for number in range(60)], colour="green"),
]
SETTINGS = CONFIG | {"embedders": {"origin": {"function": "tests.embedders:meanings"}}}


@pytest.fixture
def shop(engine, make_index):
    return make_index(engine, SHOP, shared="shop", dims=DIMS, space="cosine")


@pytest.fixture
def client(engine, tap):
    """client(embedder) is a new client, which remembers nothing."""
    made = []

    def make(embedder=meanings):
        config = {"embedders": {"origin": {"function": embedder}}, "rules": [RULE | {"index": "*"}]}
        kind = esfusion.OpenSearch if engine.is_opensearch else esfusion.Elasticsearch
        made.append(kind(tap.url, fusion_config=read_config(config), max_retries=0))
        return ClientEntry(made[-1], lambda result: result)

    yield make
    for each in made:
        each.close()


def text(words, **fusion):
    return {"query": match(words), "fusion": {"explain": True, **fusion}}


def leg(response):
    return response["fusion"]["legs"][1]


def test_nonsense_finds_nothing_and_a_misspelt_word_finds_its_products(configured, shop):
    entry = configured(**SETTINGS)
    for words in NONSENSE:
        response = entry.search(shop, {"query": match(words)})
        assert (ids(response), total(response)) == ([], 0)
    response = entry.search(shop, {"query": match("jaket")})
    assert (set(ids(response)), total(response)) == (set(JACKETS), 2)


@pytest.mark.parametrize("space", ["cosine", "l2", "dot"])
def test_the_first_search_has_the_floor_in_any_space_and_replicas_agree(client, engine, make_index, space):
    index = make_index(engine, SHOP, dims=DIMS, space=space, shards=2)
    first, second = client().search(index, text("xqzvw")), client().search(index, text("coat"))
    assert (ids(first), set(ids(second))) == ([], set(JACKETS))
    assert leg(first)["floor"] == leg(client().search(index, text("xqzvw")))["floor"]
    assert (leg(first)["hits"], leg(second)["hits"]) == (0, 2)


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize(
    "fusion",
    [
        {"profile": "rrf", "depth": 5},
        {"method": "combsum", "complete": True},
        {"method": "cascade", "retriever": 1},
        {"dedup_by": "colour"},
    ],
)
def test_every_method_has_it(client, shop, fusion):
    entry = client()
    assert total(entry.search(shop, text("xqzvw", **fusion))) == 0
    assert ids(entry.search(shop, text("coat", **fusion))) in (JACKETS, JACKETS[::-1], JACKETS[:1], JACKETS[1:])


@pytest.mark.usually_on("opensearch")
def test_it_leaves_hits_out_and_moves_none(client, shop):
    entry, words = client(), "coat thing1 thing2 thing3 thing4 thing5 thing6 thing7"
    cut, whole = (
        entry.search(shop, text(words, profile="combsum", floor=floor) | {"size": 100}) for floor in ("auto", "none")
    )
    assert {f"thing{number}" for number in range(1, 8)} <= set(ids(cut)) < set(ids(whole))
    assert leg(cut)["hits"] < 7
    assert ids(cut) == [each for each in ids(whole) if each in ids(cut)]


@pytest.mark.usually_on("opensearch")
def test_the_setting(client, shop):
    entry = client()

    def found(floor):
        return total(entry.search(shop, text("xqzvw", floor=floor)))

    assert [found(floor) for floor in ("auto", {"knn": "auto"}, {"lexical": 3}, [3, "auto"])] == [0] * 4
    assert [found(floor) for floor in ("none", {"knn": "none"}, {"knn:vec": 0.1}, [3, None], 0.1)] == [50] * 5
    own_legs = {"query": match("xqzvw"), "knn": knn(meanings(["xqzvw"])[0]), "fusion": "auto"}
    assert total(entry.search(shop, own_legs)) == 20
    assert "a number, auto or none" in str(entry.refusal(shop, text("coat", floor="off")))
    assert "is for vector, but the legs are" in str(entry.refusal(shop, text("coat", floor={"vector": 1})))


@pytest.mark.usually_on("opensearch")
def test_a_tiny_index_and_a_narrow_filter(client, engine, make_index, shop):
    entry, tiny = client(), make_index(engine, SHOP[1:4], dims=DIMS)
    assert [ids(entry.search(tiny, text(words))) for words in ("coat", "asdfgh")] == [["rain jacket"], []]

    def narrow(words, only):
        return entry.search(shop, text(words) | {"query": {"bool": {"must": match(words), "filter": only}}})

    assert ids(narrow("coat", RED)) == []
    assert ids(narrow("coat", {"ids": {"values": ["rain jacket"]}})) == ["rain jacket"]


@pytest.mark.usually_on("opensearch")
def test_nonsense_is_probed_in_the_script_of_the_query(client, shop):
    entry = client()
    assert ids(entry.search(shop, text("фывапр"))) == []
    assert ids(entry.search(shop, text("фывапр", floor="none")))[0] == "чайник"
    assert all(len(set(probe_texts(script))) == PROBES for script in SCRIPTS)


@pytest.mark.usually_on("opensearch")
def test_a_code_finds_only_the_documents_that_hold_it(client, shop):
    entry = client(lambda texts: meanings(["AB-1234" if "9" in each else each for each in texts]))
    for code in ("ZX-9981", "zx9981 / 77", "4006381333931", "ЖД-9981"):
        assert ids(entry.search(shop, text(code))) == []
    assert ids(entry.search(shop, text("AB-1234"))) == ["AB-1234"]
    for words in ("ZX-9981 charger", "ps9", "2019年の売上"):
        assert ids(entry.search(shop, text(words))) == ["AB-1234"]


@pytest.mark.usually_on("opensearch")
def test_one_vector_for_every_unknown_text_cuts_nothing(client, shop):
    entry = client(lambda texts: meanings([each if each == "coat" else "oak table" for each in texts]))
    response = entry.search(shop, text("coat"))
    assert set(ids(response)[:2]) == set(JACKETS)
    assert leg(response)["floor_note"] == "unmeasurable"


@pytest.mark.usually_on("opensearch")
def test_probes_are_embedded_once_and_only_for_a_caller_who_may_search(client, shop, tap):
    embedded = []

    def counting(texts):
        embedded.extend(texts)
        return meanings(texts)

    tap.before = lambda seen: seen.searches and (403, {"error": {"type": "security_exception", "reason": "no"}})
    assert client(counting).refusal(shop, text("coat")).status == 403
    assert embedded == []
    tap.before = None
    threads = [threading.Thread(target=client(counting).search, args=(shop, text("coat"))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(each for each in embedded if each != "coat") == sorted(LATIN_PROBES)


@pytest.mark.usually_on("opensearch")
def test_the_first_search_asks_the_cluster_for_nothing_but_its_legs(client, shop, tap):
    assert ids(client().search(shop, text("xqzvw"))) == []
    vectors = {json.dumps(each) for search in tap.searches for key, each in members_in(search) if key == "vector"}
    assert len(vectors) == 1


@pytest.mark.usually_on("opensearch")
def test_other_documents_do_not_move_the_cut_off(client, engine, make_index, shop):
    vouchers = make_index(engine, [*SHOP, *documents(sorted(LATIN_PROBES))], dims=DIMS, space="cosine")
    assert leg(client().search(vouchers, text("coat")))["floor"] == leg(client().search(shop, text("coat")))["floor"]


@pytest.mark.usually_on("opensearch")
def test_an_embedder_that_fails_on_the_probes_degrades_the_search_and_is_asked_again(client, shop):
    is_down = True

    def flaky(texts):
        assert not (is_down and texts[0] in LATIN_PROBES)
        return meanings(texts)

    entry = client(flaky)
    response = entry.search(shop, {"query": match("coat kettle")})
    assert (ids(response), response["fusion"]["failed_legs"]) == (["steel kettle"], ["knn"])
    is_down = False
    assert set(ids(entry.search(shop, {"query": match("coat")}))) == set(JACKETS)


def test_a_misspelt_word_finds_its_products_though_the_model_does_not_know_it(client, engine, make_index):
    entry, index = client(), make_index(engine, SHOP[:30], dims=DIMS)
    for words, expected in (("jackt", JACKETS), ("steal ketle", ["steel kettle"]), ("jickit", [])):
        response = entry.search(index, text(words))
        assert (set(ids(response)), total(response)) == (set(expected), len(expected))


@pytest.mark.parametrize("boost", [0.1, 10])
def test_the_boost_of_an_index_makes_nothing_nearer_or_farther(client, shop, boost):
    entry, boosted = client(), {"indices_boost": [{shop: boost}]}
    assert [set(ids(entry.search(shop, text(words) | boosted))) for words in ("coat", "xqzvw")] == [set(JACKETS), set()]


def test_a_point_in_time_has_the_same_floor(client, engine, shop):
    entry = client()
    with point_in_time(engine, shop) as pit:
        response = entry.search("", text("xqzvw") | {"pit": pit})
    assert (ids(response), leg(response)["floor"]) == ([], leg(entry.search(shop, text("xqzvw")))["floor"])
