"""A kNN leg that esfusion adds finds nothing when nothing is near."""

import json
import random
import threading
import time
import uuid

import pytest

import esfusion
from esfusion.config.settings import read_config
from esfusion.search import cutoff
from esfusion.search.probes import PROBES, SCRIPTS, Shape, probe_texts
from tests.embedders import CONFIG, RULE
from tests.entries import ClientEntry, http
from tests.indices import RED, hits, ids, knn, match, point_in_time, total

DIMS = 48
SAME_AS = {"jaket": "jacket", "coat": "jacket", "куртка": "jacket"}
NONSENSE = ["xqzvw", "blorptang fnurk", "asdfgh"]
LATIN_PROBES = set(probe_texts(Shape("Latin", is_short=True)))


def meanings(texts):
    """Each word points its own way, and a text is the sum of its words. Cyrillic words also have a part in common."""

    def of_word(word):
        rng = random.Random(SAME_AS.get(word, word))
        common = 9 if word not in SAME_AS and "\u0430" <= word[0] <= "\u044f" else 0
        return [common, *(rng.gauss(0, 1) for _ in range(DIMS - 1))]

    sums = [list(map(sum, zip(*map(of_word, text.lower().split()), strict=True))) for text in texts]
    return [[value / sum(each * each for each in vector) ** 0.5 for value in vector] for vector in sums]


def documents(texts, **more):
    return [{"_id": text, "text": text, "vec": meanings([text])[0], **more} for text in texts]


JACKETS = ["warm jacket", "rain jacket"]
SHOP = [
    *documents(JACKETS, colour="blue"),
    *documents(["steel kettle", "AB-1234", "oak table", "чайник"], colour="red"),
    *documents([f"thing{number}" for number in range(60)], colour="green"),
]
SETTINGS = CONFIG | {"embedders": {"origin": {"function": "tests.contract.test_cutoff:meanings"}}}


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


def probes(tap):
    return [search for search in tap.searches if '"k": 250' in json.dumps(search)]


def eventually(look, is_wanted):
    """Returns all that `look` gave until it was the wanted thing."""
    seen, end = [look()], time.monotonic() + 60
    while not is_wanted(seen[-1]):
        assert time.monotonic() < end, seen[-1]
        time.sleep(0.05)
        seen.append(look())
    return seen


def test_nonsense_finds_nothing_and_a_misspelt_word_finds_its_products(configured, shop):
    entry = configured(**SETTINGS)
    eventually(lambda: all(leg(entry.search(shop, text(words)))["floor"] for words in NONSENSE), bool)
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
    assert leg(first)["floor"] == leg(second)["floor"]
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
    assert leg(narrow("coat", RED))["floor"] == leg(client().search(shop, text("coat")))["floor"]


@pytest.mark.usually_on("opensearch")
def test_nonsense_is_probed_in_the_script_of_the_query(client, shop):
    entry = client()
    assert ids(entry.search(shop, text("фывапр"))) == []
    assert leg(entry.search(shop, text("фывапр")))["floor"] > leg(entry.search(shop, text("xqzvw")))["floor"]
    assert all(len(set(probe_texts(Shape(script, True)))) == PROBES for script in SCRIPTS)


@pytest.mark.usually_on("opensearch")
def test_a_code_finds_only_the_documents_that_hold_it(client, shop):
    entry = client(lambda texts: meanings(["AB-1234" if "9" in each else each for each in texts]))
    for code in ("ZX-9981", "zx9981 / 77", "4006381333931", "ЖД-9981"):
        assert ids(entry.search(shop, text(code))) == []
    assert ids(entry.search(shop, text("AB-1234"))) == ["AB-1234"]
    for words in ("ZX-9981 charger", "ps9", "2019年の売上"):
        assert ids(entry.search(shop, text(words))) == ["AB-1234"]


@pytest.mark.usually_on("opensearch")
def test_one_vector_for_every_unknown_text_cuts_nothing(client, shop, tap):
    entry = client(lambda texts: meanings([each if each == "coat" else "oak table" for each in texts]))
    response = entry.search(shop, text("coat"))
    assert set(ids(response)[:2]) == set(JACKETS)
    assert (leg(response)["floor_note"], probes(tap)) == ("unmeasurable", [])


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
    assert embedded[0] == "coat"
    assert sorted(each for each in embedded if each != "coat") == sorted(LATIN_PROBES)


@pytest.mark.usually_on("opensearch")
@pytest.mark.parametrize("header", ["x-nonce", "cookie"])
def test_a_header_that_keeps_changing_costs_a_check_and_no_new_measurement(client, clock, shop, tap, header):
    entry = client()
    for number in range(4):
        assert ids(entry.search(shop, text("xqzvw"), headers={header: str(number)})) == []
    assert len(probes(tap)) == PROBES + 3 * 3


@pytest.mark.usually_on("opensearch")
def test_a_floor_comes_only_from_documents_that_its_caller_sees(client, engine, make_index, shop, tap):
    few = make_index(engine, SHOP[:3], dims=DIMS, space="cosine")

    def gateway(seen):
        if seen.headers.get("x-org") == "small" and seen.searches and seen.searches[0].get("knn") != []:
            return 200, http(engine.url, "POST", seen.path.replace(shop, few), seen.body, seen.params)
        return None

    def floor(entry, org):
        return leg(entry.search(shop, text("coat"), headers={"x-org": org}))["floor"]

    tap.before, entry = gateway, client()
    assert floor(entry, "large") > floor(entry, "small") == floor(client(), "small")


@pytest.mark.usually_on("opensearch")
def test_a_filtered_alias_has_its_own_floor_and_a_filter_in_the_query_does_not(client, engine, shop):
    entry, alias, blue = client(), f"test-alias-{uuid.uuid4().hex[:8]}", {"term": {"colour": "blue"}}
    http(engine.url, "PUT", f"/{shop}/_alias/{alias}", {"filter": blue})
    filtered = text("coat") | {"query": {"bool": {"must": match("coat"), "filter": blue}}}
    whole = leg(entry.search(shop, text("coat")))["floor"]
    assert leg(entry.search(alias, text("coat")))["floor"] < whole == leg(entry.search(shop, filtered))["floor"]


@pytest.mark.usually_on("opensearch")
def test_it_follows_a_growing_index_and_a_moved_alias_and_never_lapses(client, clock, engine, make_index, shop):
    entry, alias = client(), f"test-alias-{uuid.uuid4().hex[:8]}"
    growing = make_index(engine, SHOP[:3], dims=DIMS, space="cosine")
    other = make_index(engine, SHOP[:3], dims=DIMS, space="dot")

    def floor():
        clock.advance(10)  # which makes a check due
        return leg(entry.search(alias, text("coat")))["floor"]

    def follows(index):
        wanted = leg(client().search(index, text("coat")))["floor"]
        return set(eventually(floor, lambda found: found == wanted))

    http(engine.url, "PUT", f"/{growing}/_alias/{alias}")
    before = floor()
    lines = [line for doc in SHOP[3:] for line in ({"index": {}}, {"text": doc["text"], "vec": doc["vec"]})]
    http(engine.url, "POST", f"/{growing}/_bulk", lines, {"refresh": "true"})
    (grown,) = follows(shop) - {before}
    moves = [{"remove": {"index": growing, "alias": alias}}, {"add": {"index": other, "alias": alias}}]
    http(engine.url, "POST", "/_aliases", {"actions": moves})
    (moved,) = follows(other) - {grown}
    assert before < grown < moved


@pytest.mark.usually_on("opensearch")
def test_slow_probes_are_left_behind(client, shop, monkeypatch):
    monkeypatch.setattr(cutoff, "WAIT_SECONDS", 0.05)
    release = threading.Event()

    def slow(texts):
        assert texts[0] not in LATIN_PROBES or release.wait(60)
        return meanings(texts)

    entry = client(slow)
    response = entry.search(shop, text("coat"))
    assert leg(response)["floor_note"] == response["fusion"]["cut_off"] == "pending"
    release.set()
    eventually(lambda: total(entry.search(shop, text("xqzvw"))), lambda found: found == 0)


@pytest.mark.usually_on("opensearch")
def test_probes_that_fail_do_not_show_in_the_search_and_are_tried_again(client, shop, tap, monkeypatch):
    entry = client()
    tap.before = lambda seen: b'"k":250' in seen.body and (429, {"error": {"type": "busy", "reason": "busy"}})
    response = entry.search(shop, text("coat"))
    assert (response["_shards"]["failed"], "errors" in response["fusion"]) == (0, False)
    assert {hit["_id"] for hit in hits(response)[:2]} == set(JACKETS)
    tap.before = None
    monkeypatch.setattr(cutoff, "CHECK_SECONDS", 0)
    eventually(lambda: total(entry.search(shop, text("xqzvw"))), lambda found: found == 0)


def test_a_misspelt_word_finds_its_products_though_the_model_does_not_know_it(client, engine, make_index):
    entry, index = client(), make_index(engine, SHOP[:30], dims=DIMS)
    for words, expected in (("jackt", JACKETS), ("steal ketle", ["steel kettle"]), ("jickit", [])):
        response = entry.search(index, text(words))
        assert (set(ids(response)), total(response)) == (set(expected), len(expected))


@pytest.mark.usually_on("opensearch")
def test_short_and_long_texts_have_probes_of_their_own_length(client, shop):
    entry = client(lambda texts: meanings([each if len(each) <= 10 else f"{each} jacket" for each in texts]))
    assert set(ids(entry.search(shop, text("coat")))) == set(JACKETS)
    assert ids(entry.search(shop, text("blorptang fnurk grib"))) == []


@pytest.mark.parametrize("boost", [0.1, 10])
def test_the_boost_of_an_index_makes_nothing_nearer_or_farther(client, shop, boost):
    entry, boosted = client(), {"indices_boost": [{shop: boost}]}
    assert [set(ids(entry.search(shop, text(words) | boosted))) for words in ("coat", "xqzvw")] == [set(JACKETS), set()]


def test_a_point_in_time_has_the_floor_of_its_own_indices(client, engine, shop):
    entry = client()
    with point_in_time(engine, shop) as pit:
        response = entry.search("", text("xqzvw") | {"pit": pit})
    assert (ids(response), leg(response)["floor"]) == ([], leg(entry.search(shop, text("coat")))["floor"])
