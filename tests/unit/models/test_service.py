import json
import socket
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import Raw

from benchmarks.embedding_service import REFUSED, running_service, vector_of
from esfusion.config.models import read_embedder, read_reranker
from esfusion.errors import EsfusionError
from esfusion.models.embedder import Embedder
from esfusion.models.pool import Models
from esfusion.wire import Embed, Rerank


class Handler(BaseHTTPRequestHandler):
    """Scores a text by its length, unless the server has a fault to play."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers["authorization"], body, self.client_address))
        self.server.azure_keys.append(self.headers["api-key"])
        if self.server.faults:
            self.close_connection = True
            with suppress(OSError):
                self.server.faults.pop()(self)
            return
        if "input" in body:
            self.answer({"data": [{"index": n, "embedding": [len(t), 0.1]} for n, t in enumerate(body["input"])][::-1]})
            return
        texts, key = (body["texts"], "score") if "texts" in body else (body["documents"], "relevance_score")
        results = sorted(({"index": n, key: len(text)} for n, text in enumerate(texts)), key=lambda r: -r[key])
        self.answer(results if "texts" in body else {"results": results})

    def answer(self, body, status=200, missing=0, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(data) + missing))
        self.send_header("location", "/elsewhere")
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def trickle(self):
        self.answer(b"", missing=10**6)
        while not self.server.over.wait(0.01):
            self.wfile.write(b" ")

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.faults, server.over = [], [], threading.Event()
        server.azure_keys = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        models, url = Models(), f"http://127.0.0.1:{server.server_port}/v1/rerank"
        server.ask = lambda texts, **settings: models.submit(
            Rerank(read_reranker({"url": url, "api_key": "SECRET-key", **settings}, ("remote",)), "SECRET query", texts)
        )
        server.embedder = lambda **settings: read_embedder({"url": url, "api_key": "SECRET", **settings}, ("remote",))
        yield server
        server.over.set()
        server.shutdown()


def results(*pairs):
    return lambda h: h.answer({"results": [{"index": index, "relevance_score": score} for index, score in pairs]})


def test_coheres_format_gives_scores_in_the_order_of_the_texts(server):
    assert server.ask(["bb", "a", "ccc"], model="m").result(30) == [2, 1, 3]
    body = {"model": "m", "query": "SECRET query", "documents": ["bb", "a", "ccc"]}
    assert server.seen[0][:3] == ("/v1/rerank", "Bearer SECRET-key", body)


def test_tei_gets_at_most_32_texts_at_a_time_on_one_connection(server):
    assert server.ask(["x" * n for n in range(70)], format="tei", api_key=None).result(30) == list(range(70))
    assert [len(body["texts"]) for _, _, body, _ in server.seen] == [32, 32, 6]
    assert len({client for *_, client in server.seen}) == 1
    assert {(key, body["truncate"]) for _, key, body, _ in server.seen} == {(None, True)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda h: h.answer(b"bad key SECRET-key", 401), "status 401; check `api_key`"),
        (lambda h: h.answer(b"SECRET query", 500), "status 500"),
        (lambda h: h.answer(b"", 307), "status 307"),
        (lambda h: h.answer(b"<p>SECRET"), "other than JSON"),
        (lambda h: h.answer([{"index": 0, "score": 1}]), "check `format`"),
        (lambda h: h.answer(b" " * 2**21), "far more than"),
        (lambda h: h.answer(b"{", missing=9), "no complete answer"),
        (lambda h: h.wfile.write(b"SECRET\r\n"), "no complete answer"),
        (lambda h: None, "no complete answer"),
        (results((0, 1)), "each of the 2 texts once"),
        (results((0, 1), (0, 1)), "each of the 2 texts once"),
        (results((0, 1), (-1, 1)), "each of the 2 texts once"),
        (results((0, 1), (1, None)), "not a finite number"),
        (results((0, 1), (1, "SECRET")), "not a finite number"),
        (results((0, 1), (1, float("nan"))), "other than JSON"),
    ],
)
def test_a_fault_is_named_without_secrets_and_the_next_search_works(server, fault, message):
    server.faults.append(fault)
    error = server.ask(["a", "bb"]).exception(30)
    assert error.status == 502
    assert message in str(error)
    assert "SECRET" not in "".join(traceback.format_exception(error))
    assert server.ask(["a", "bb"]).result(30) == [1, 2]
    assert len(server.seen) == 2


@pytest.mark.parametrize("fault", [lambda h: h.server.over.wait(), Handler.trickle])
def test_a_silent_or_trickling_service_is_given_up_at_the_deadline(server, fault):
    server.faults.append(fault)
    assert server.ask(["a"], timeout=0.2).exception(30).status == 504


def test_a_service_that_is_down_is_named_as_such(server):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        error = server.ask(["a"], url=f"http://127.0.0.1:{unheard.getsockname()[1]}/rerank").exception(30)
    assert "[remote] cannot be reached" in str(error)


def test_an_embedding_service_gets_prefixed_and_cut_texts_in_batches(server):
    embedder = Embedder(server.embedder(model="m", document_prefix="d: ", max_bytes=40))
    vectors = embedder.embed(["x" * n for n in range(40)] + ["字" * 99], documents=True)
    assert vectors[:, 0].tolist() == [*range(3, 41), 40, 40, 15]
    assert [(key, body["model"], len(body["input"])) for _, key, body, _ in server.seen] == [
        ("Bearer SECRET", "m", 32),
        ("Bearer SECRET", "m", 9),
    ]


@pytest.mark.parametrize(("statuses", "calls"), [([429, 503], 3), ([500] * 3, 3), ([400], 1), ([401], 1)])
def test_a_busy_embedding_service_is_tried_twice_more(server, statuses, calls):
    server.faults += [lambda handler, status=status: handler.answer({"error": "SECRET"}, status) for status in statuses]
    error = (future := Models().submit(Embed(server.embedder(), ["SECRET"], "query"))).exception(30)
    assert len(server.seen) == calls
    if calls > len(statuses):
        assert future.result() == [Raw(b"[6.0,0.1]")]
    else:
        assert f"embedder [remote] answered with status {statuses[0]}" in str(error)
        assert "SECRET" not in str(error)


def test_an_embedding_service_that_trickles_meets_the_time_limit(server):
    server.faults.append(Handler.trickle)
    assert Models().submit(Embed(server.embedder(timeout=0.2), ["a"], "query")).exception(30).status == 504


def test_dimensions_are_asked_for_and_checked(server):
    assert Embedder(server.embedder(dimensions=2)).dimensions == Embedder(server.embedder()).dimensions == 2
    assert [body.get("dimensions", "absent") for _, _, body, _ in server.seen] == [2, "absent"]
    with pytest.raises(EsfusionError, match="2 dimensions, so its model does not take `dimensions`"):
        Embedder(server.embedder(dimensions=256)).embed(["a"])


def test_azures_address_keeps_its_query_and_gets_its_own_key_header(server):
    base, target = (
        f"http://127.0.0.1:{server.server_port}",
        "/openai/deployments/small/embeddings?api-version=2024-10-21",
    )
    Embedder(server.embedder(url=base + target)).embed(["a"])
    server.ask(["a"], url=f"{base}/rerank?api-version=1").result(30)
    server.ask(["a"], url=f"{base}/rerank?tenant=a%20b").result(30)
    sent = [(target, None), ("/rerank?api-version=1", None), ("/rerank?tenant=a%20b", "Bearer SECRET-key")]
    assert [seen[:2] for seen in server.seen] == sent
    assert server.azure_keys == ["SECRET", "SECRET-key", None]


@pytest.fixture
def pauses(monkeypatch):
    """The waits that would have been slept."""
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    return pauses


def limited(headers):
    return lambda handler: handler.answer({}, 429, headers=headers)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "2"}, 2),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "2", "Retry-After-Ms": "1250"}, 1.25),
        ({"Retry-After": "2", "Retry-After-Ms": "soon"}, 2),
        ({"Retry-After": "0"}, 0.1),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0.1),
    ],
)
def test_both_kinds_of_service_get_the_wait_that_they_ask_for(server, pauses, headers, seconds):
    server.faults.append(limited(headers))
    assert Models().submit(Embed(server.embedder(), ["abc"], "query")).result(30) == [Raw(b"[3.0,0.1]")]
    server.faults.append(limited(headers))
    assert server.ask(["abc"]).result(30) == [3]
    assert pauses == [seconds] * 2


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf", ""])
def test_a_wait_that_makes_no_sense_is_ignored(server, pauses, value):
    server.faults.append(limited({"Retry-After": value}))
    assert Models().submit(Embed(server.embedder(), ["abc"], "query")).result(30) == [Raw(b"[3.0,0.1]")]
    assert pauses == [0.1]


def test_a_wait_beyond_the_timeout_fails_a_search_at_once_but_not_a_command(server, pauses):
    in_a_minute = limited({"Retry-After": formatdate(time.time() + 60, usegmt=True)})
    server.faults += [in_a_minute] * 4
    assert "429; it asks for a wait of" in str(Models().submit(Embed(server.embedder(), ["a"], "query")).exception(30))
    assert pauses == []
    assert Embedder(server.embedder()).embed(["abc"])[0, 0] == 3
    assert pauses == pytest.approx([60] * 3, abs=20)
    server.faults.append(limited({"Retry-After": "3600"}))
    with pytest.raises(EsfusionError, match="asks for a wait of 3600 s"):
        Embedder(server.embedder()).embed(["abc"])


def test_documents_are_not_sent_to_a_service_that_has_asked_for_a_wait(server):
    models, step = Models(), Embed(server.embedder(), ["a"], "document")
    server.faults.append(limited({"Retry-After": "60"}))
    for job in (models.submit(step) for _ in range(2)):
        job.exception(30)
        assert 50 < int(job.reply().headers["retry-after"]) <= 60
    assert len(server.seen) == 1


def test_voyages_reranker_answers_in_data(server):
    server.faults.append(lambda h: h.answer({"data": [{"index": n, "relevance_score": n} for n in (1, 0)]}))
    assert server.ask(["a", "b"]).result(30) == [0, 1]


def test_gemini_leaves_out_an_index_of_0(server):
    server.faults.append(lambda h: h.answer({"data": [{"index": 1, "embedding": [2]}, {"embedding": [1]}]}))
    assert Embedder(server.embedder()).embed(["a", "b"]).tolist() == [[1], [2]]


def test_each_role_sends_its_own_options(server):
    embedder = Embedder(server.embedder(query_options={"task": "query"}, document_options={"input_type": "document"}))
    embedder.embed(["a"])
    embedder.embed(["a"], documents=True)
    sent = [body for _, _, body, _ in server.seen]
    assert sent == [{"task": "query", "input": ["a"]}, {"input_type": "document", "input": ["a"]}]
    with pytest.raises(EsfusionError, match=r"query_options.*without input"):
        server.embedder(query_options={"input": "a"})


@pytest.fixture
def service():
    with running_service() as service:
        service.spec = read_embedder({"url": service.url, "model": "one", "timeout": 160}, ("remote",))
        yield service


def test_a_service_that_takes_ten_texts_is_refused_once(service):
    sizes, texts = [], [f"text {n}" for n in range(70)]
    service.before = lambda texts: sizes.append(len(texts)) or ((400, {}) if len(texts) > 10 else None)
    np.testing.assert_allclose(Embedder(service.spec).embed(texts), list(map(vector_of, texts)), rtol=1e-6)
    assert sizes == [32, *[8] * 8, 6]


def test_one_bad_text_does_not_shrink_the_batches(service):
    embedder, sizes = Embedder(service.spec), []
    with pytest.raises(EsfusionError, match="status 400"):
        embedder.embed([REFUSED] * 32)
    service.before = lambda texts: sizes.append(len(texts))
    embedder.embed(["a"] * 32)
    assert sizes == [32]


@pytest.fixture
def minutes(monkeypatch, service):
    """A clock that only sleeping moves, and a service that takes ten requests in each of its minutes."""
    now, lock, statuses = [6000.0], threading.Lock(), defaultdict(list)

    def within_quota(texts):
        with lock:
            (minute := statuses[now[0] // 60]).append(200 if len(minute) < service.quota else 429)
            return minute[-1], {}

    def sleep(seconds):
        now[0] += seconds

    for module in ("embedder", "pool", "service"):
        monkeypatch.setattr(f"esfusion.models.{module}.time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    service.before, service.quota = within_quota, 10
    return statuses


def test_a_command_sits_out_a_quota_that_names_no_wait(service, minutes):
    assert len(Embedder(service.spec).embed(["a"] * 32 * 25)) == 800
    assert [statuses.count(429) for statuses in minutes.values()] == [7, 7, 0]


@pytest.mark.parametrize("quota", [10, 0])
def test_no_document_is_blamed_for_a_quota(service, minutes, quota):
    service.quota, models, left = quota, Models(), [[f"text {n}"] * 32 for n in range(25)]
    while left and len(minutes) < 8:
        replies = [
            job.exception(30) and job.reply()
            for job in [models.submit(Embed(service.spec, each, "document")) for each in left]
        ]
        assert all(reply.status == 504 or reply.headers for reply in replies if reply)
        left = [texts for texts, reply in zip(left, replies, strict=True) if reply]
        if any(reply and reply.headers == {"retry-after": "0"} for reply in replies):
            break
    if quota:
        assert not left
        assert max(statuses.count(429) for statuses in minutes.values()) <= 15
    else:  # as when an account has no credit
        assert 6 <= len(minutes) < 8
