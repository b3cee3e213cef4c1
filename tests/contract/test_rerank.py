import asyncio
import threading

import pytest

import esfusion
from tests.indices import hits, ids, knn, scores, summed, total

CONFIG = {
    "rerankers": {
        "length": {"function": "tests.plugin:by_length"},
        "stuck": {"function": "tests.plugin:stuck", "timeout": 0.1},
    },
    "profiles": {"longest": {"method": "rrf", "rerank": {"with": "length", "top": 3}}},
}


def test_the_top_is_reranked_and_the_rest_follows(configured, five):
    entry = configured(**CONFIG)
    response = entry.search(five, summed(fusion={"profile": "longest", "explain": True}, _source=False))
    assert (ids(response), scores(response)[:3]) == (list("43215"), [15, 11, 7])
    assert "_source" not in hits(response)[0]
    assert ids(entry.search(five, summed(fusion="longest", size=2, **{"from": 1}))) == ["3", "2"]
    assert total(entry.search(five, summed(fusion="longest", min_score=10))) == 2
    by_colour = {"method": "rrf", "rerank": {"with": "length", "fields": ["colour"]}}
    assert ids(entry.search(five, summed(fusion=by_colour)))[:2] == ["2", "4"]


@pytest.mark.parametrize(
    "rerank", ["absent", {"with": {"url": "http://127.0.0.1:1"}}, {"model": "a/b"}, "tests.plugin:stuck"]
)
def test_a_request_can_only_name_a_reranker_of_the_config(configured, five, rerank):
    error = configured(**CONFIG).refusal(five, summed(fusion={"rerank": rerank}))
    assert (error.status, "fusion.rerank" in str(error)) == (400, True)


def test_without_words_the_query_must_be_given(configured, five):
    body = {"query": {"match_all": {}}, "knn": knn(), "fusion": {"rerank": "length"}}
    assert "fusion.rerank.query: must be given" in str(configured(**CONFIG).refusal(five, body))


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_the_time_limit_is_an_error_unless_degrade_is_set(configured, five):
    entry, fusion = configured(**CONFIG), {"method": "rrf", "rerank": "stuck"}
    error = entry.refusal(five, summed(fusion=fusion))
    assert (error.status, "timeout of 0.1 s" in str(error)) == (504, True)
    response = entry.search(five, summed(fusion=fusion | {"on_leg_failure": "degrade"}))
    assert (ids(response), response["fusion"]["failed_legs"]) == (list("32415"), ["rerank"])


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_reranker_does_not_hold_up_the_event_loop(engine, five):
    began, other_search_done = threading.Event(), threading.Event()

    def waiting(query, texts):
        began.set()
        assert other_search_done.wait(60)
        return range(len(texts))

    async def both():
        async with esfusion.AsyncOpenSearch(engine.url, fusion={"method": "rrf", "rerank": waiting}) as client:
            slow = asyncio.ensure_future(client.search(index=five, body=summed()))
            await asyncio.to_thread(began.wait, 60)
            await client.search(index=five, body=summed(fusion="rrf"))
            other_search_done.set()
            return await slow

    assert ids(asyncio.run(both())) == list("51423")


@pytest.mark.parametrize("engine", ["opensearch"], indirect=True)
def test_a_real_cross_encoder(configured, engine, make_index):
    texts = [
        "Berlin is famous for how many people visit its museums.",
        "Berlin has a population of 3.7 million.",
        "Paris is in France.",
    ]
    index = make_index(
        engine, [{"_id": str(n), "text": text, "vec": [n, 0]} for n, text in enumerate(texts)], shared="berlin"
    )
    entry = configured(rerankers={"minilm": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "timeout": 120}})
    body = summed("How many people live in Berlin?")
    assert ids(entry.search(index, body | {"fusion": "rrf"}))[0] == "0"
    response = entry.search(index, body | {"fusion": {"method": "rrf", "rerank": "minilm"}})
    assert (ids(response), scores(response)[0] > 0.9, scores(response)[2] < 0.01) == (list("102"), True, True)
