"""The callers of a soak, and what each knows that its answers must be.

A document's colour stands for its tenant. Every search is for red ones, and each write draws the colour anew.
"""

import json
import random
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import urllib3

from esfusion.clients.cluster import Cluster
from esfusion.engines.opensearch import OpenSearch
from esfusion.wire import Reply

WORDS = ["red", "fox", "quick", "brown", "dog", "lazy", "river", "stone", "cloud", "tiger", "apple", "north"]
# The reloads swap these as the profile `reloaded`.
RELOADED = [{"method": "rrf", "weights": [1, 3]}, {"method": "combmnz", "depth": 30}]
_DIMENSIONS, _STILL, _CHANGING, _GROUPS = 8, 2000, 60, 30


def _text_and_vector(rng: random.Random, words: int) -> tuple[str, list[float]]:
    return " ".join(rng.choices(WORDS, k=words)), [round(rng.uniform(-1, 1), 3) for _ in range(_DIMENSIONS)]


def _document(rng: random.Random, key: str) -> dict[str, Any]:
    text, vector = _text_and_vector(rng, rng.randint(2, 12))
    group = f"g{rng.randrange(_GROUPS)}"
    return {"key": key, "text": text, "vec": vector, "colour": rng.choice(["red", "blue"]), "group": group}


def _searches(rng: random.Random) -> list[dict[str, Any]]:
    """One query for red documents, in each syntax and under each kind of profile."""
    text, vector = _text_and_vector(rng, 2)
    red = {"term": {"colour": "red"}}
    lexical = {"bool": {"must": {"match": {"text": text}}, "filter": red}}
    knn = {"field": "vec", "query_vector": vector, "k": 40, "num_candidates": 100, "filter": red}
    retrievers = [{"standard": {"query": lexical}}, {"knn": knn}]
    legs = [lexical, {"knn": {"vec": {"vector": vector, "k": 40, "filter": red}}}]
    return [
        {"query": lexical},
        *({"query": lexical, "knn": knn, "fusion": profile} for profile in ("auto", "rrf", "reloaded")),
        {"retriever": {"rrf": {"retrievers": retrievers, "rank_window_size": 40}}, "size": 10},
        {"query": {"hybrid": {"queries": legs, "pagination_depth": 40}}, "fusion": "compat"},
    ]


def _with_documents_inside(body: dict[str, Any]) -> list[dict[str, Any]]:
    """The search again, asking for the other places in a response where documents show."""
    shown = {"size": 20, "_source": ["colour"]}
    aggs = {"colours": {"terms": {"field": "colour"}}, "best": {"top_hits": shown}}
    return [body | {"aggs": aggs}, body | {"collapse": {"field": "group", "inner_hits": {"name": "group", **shown}}}]


def _ranking(response: dict[str, Any]) -> tuple[Any, ...]:
    return response["hits"]["total"], [(hit["_score"], hit["_source"]) for hit in response["hits"]["hits"]]


def leak_in(response: dict[str, Any]) -> str | None:
    """Names the part of a response, other than its hits, that shows a document that is not red."""
    groups = [each for hit in response["hits"]["hits"] for each in hit.get("inner_hits", {}).values()]
    aggs = response.get("aggregations", {})
    colours = {
        "inner_hits": [hit["_source"]["colour"] for group in groups for hit in group["hits"]["hits"]],
        "top_hits": [hit["_source"]["colour"] for hit in aggs["best"]["hits"]["hits"]] if aggs else [],
        "a bucket": [bucket["key"] for bucket in aggs["colours"]["buckets"]] if aggs else [],
    }
    return next((part for part, found in colours.items() if set(found) - {"red"}), None)


def is_shown_partial(response: dict[str, Any]) -> bool:
    shards = response["_shards"]
    return response["timed_out"] or shards["successful"] < shards["total"] or "fusion" in response


def flaw_in(response: dict[str, Any]) -> str | None:
    """What can be told of any answer, also from an index that is being written to."""
    hits = response["hits"]["hits"]
    scores = [hit["_score"] for hit in hits]
    if any(hit.get("_source", {}).get("colour") != "red" for hit in hits):
        return "a hit is broken, or is one that the filter excludes"
    if part := leak_in(response):
        return f"a document that the filter excludes is in {part}"
    if len({hit["_id"] for hit in hits}) < len(hits) or scores != sorted(scores, reverse=True):
        return "hits repeat or are out of order"
    if len(hits) < 10 and not is_shown_partial(response):  # every query has more matches than that
        return "the page is short, and the response does not say why"
    return None


class Load:
    """`still` is never written to, so each of its answers is known. `moving` takes the writes."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.seed = cluster, seed
        self.counts = Counter[str]()
        self.wrong: list[str] = []
        self.stop = threading.Event()
        self._lock = threading.Lock()
        self._http = urllib3.PoolManager(maxsize=16, retries=False, timeout=180)
        self._added: dict[str, bool] = {}  # whether each new document was acknowledged
        # For each document that is overwritten: the key of its last acknowledged write, and those of all unanswered.
        self._last: dict[str, str | None] = {}
        self._unanswered: dict[str, set[str | None]] = {}
        self._create_indices()
        rng = random.Random(seed)
        self._known = [(body, self._answers_to(body)) for _ in range(15) for body in _searches(rng)]

    def _create_indices(self) -> None:
        cluster, rng = self.cluster, random.Random(self.seed)
        is_opensearch = isinstance(cluster.engine, OpenSearch)
        vector = {"type": "knn_vector", "dimension": _DIMENSIONS, "method": {"name": "hnsw", "engine": "lucene"}}
        fields = {"text": {"type": "text"}} | {name: {"type": "keyword"} for name in ("key", "colour", "group")}
        fields["vec"] = vector if is_opensearch else {"type": "dense_vector", "dims": _DIMENSIONS}
        settings = {"number_of_shards": 2, "number_of_replicas": 0} | ({"index.knn": True} if is_opensearch else {})
        for index, count in (("still", _STILL), ("moving", 2 * _CHANGING)):
            cluster.call("PUT", f"/{index}", {"settings": settings, "mappings": {"properties": fields}})
            lines = [line for n in range(count) for line in ({"index": {"_id": n}}, _document(rng, str(n)))]
            cluster.call("POST", f"/{index}/_bulk", lines, {"refresh": "true"})
        # Replicas that are made now copy the files, so that both copies rank alike.
        cluster.call("POST", "/still/_forcemerge", None, {"max_num_segments": "1"})
        cluster.call("POST", "/still/_refresh")
        cluster.call("PUT", "/still,moving/_settings", {"number_of_replicas": 1})
        cluster.call("GET", "/_cluster/health", None, {"wait_for_status": "green", "timeout": "120s"})

    def _answers_to(self, body: dict[str, Any]) -> list[tuple[Any, ...]]:
        """From the healthy cluster, without the proxy."""
        bodies = [body | {"fusion": each} for each in RELOADED] if body.get("fusion") == "reloaded" else [body]
        return [_ranking(self.cluster.search("still", each)) for each in bodies]

    def _count(self, what: str, times: int = 1) -> None:
        with self._lock:
            self.counts[what] += times

    def _post(self, url: str, kind: str, data: str) -> Any:
        """The answer, or None after an error."""
        try:
            response = self._http.request("POST", url, body=data, headers={"content-type": "application/json"})
        except urllib3.exceptions.HTTPError:
            return self._count(f"{kind} whose connection broke")
        if response.status == 200:
            return response.json()
        if b"esfusion failed" in response.data or (response.status < 500 and response.status != 429):
            self.wrong.append(f"status {response.status} for {kind}: {response.data[:300]!r}")
        return self._count(f"{kind} refused with {response.status} {Reply(500, response.json()).cause['type']}")

    def callers(self, proxy: str, pause: float) -> Iterator[Callable[[], None]]:
        """Yields a function for each caller's thread. One that searches rests for `pause` seconds between searches."""
        for number, (step, rest) in enumerate(
            [(self._search, pause)] * 4 + [(self._write, 0.2)] * 2 + [(self._hang_up, 0.2)]
        ):

            def call(step: Any = step, rest: float = rest, number: int = number) -> None:
                rng = random.Random(f"{self.seed}-{number}")
                while not self.stop.wait(rest):
                    step(proxy, rng, number)

            yield call

    def _search(self, proxy: str, rng: random.Random, _: int) -> None:
        index, (body, answers) = rng.choice(["still", "moving"]), rng.choice(self._known)
        kind = "plain searches" if body.keys() == {"query"} else "fused searches"
        if index == "moving":
            body = rng.choice([body, *_with_documents_inside(body)])
        if (response := self._post(f"{proxy}/{index}/_search", kind, json.dumps(body))) is None:
            return
        flaw, partial = flaw_in(response), is_shown_partial(response)
        if not (flaw or partial or index == "moving" or _ranking(response) in answers):
            flaw = "it differs from the healthy cluster's"
        if flaw:
            self.wrong.append(f"{flaw}: {index} {json.dumps(body)} gave {json.dumps(response)}")
        self._count(f"{kind} answered in part, and saying so" if partial else f"{kind} answered whole")

    def _hang_up(self, proxy: str, rng: random.Random, _: int) -> None:
        data, address = json.dumps(rng.choice(self._known)[0]), urllib3.util.parse_url(proxy)
        head = f"POST /moving/_search HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
        with socket.create_connection((address.host, address.port)) as caller:
            caller.sendall((head + data).encode())
            self.stop.wait(rng.uniform(0, 0.01))
        self._count("searches abandoned by their caller")

    def _write(self, proxy: str, rng: random.Random, writer: int) -> None:
        """Documents without an id, which a replay would double, and some that change under the searches."""
        names = [None] * 5 + [f"{writer}-{n}" for n in rng.sample(range(_CHANGING), 10)]
        keys = [None if name and rng.random() < 0.2 else f"{rng.getrandbits(64):x}" for name in names]
        lines: list[Any] = []
        for name, key in zip(names, keys, strict=True):
            action = {"_id": name} if name else {}
            lines += [{"index": action}, _document(rng, key)] if key else [{"delete": action}]
        # The refresh lets a search that is under way meet the change.
        data = "".join(json.dumps(line) + "\n" for line in lines)
        answer = self._post(f"{proxy}/moving/_bulk?refresh=true", "bulks", data)
        done = ["error" not in next(iter(item.values())) for item in answer["items"]] if answer else [False] * len(keys)
        for name, key, acknowledged in zip(names, keys, done, strict=True):
            if not name:
                self._added[str(key)] = acknowledged
            elif acknowledged:
                self._last[name] = key
            else:
                self._unanswered.setdefault(name, set()).add(key)
        self._count("writes acknowledged", sum(done))
        self._count("writes not acknowledged", len(done) - sum(done))

    def audit(self, node: str) -> tuple[int, int]:
        """The acknowledged writes that this node's copies lack, and the writes that they hold twice."""
        self.cluster.call("POST", "/moving/_refresh")
        body = {"size": 5000, "_source": ["key"], "sort": ["key", "_seq_no"]}
        params, hits = {"preference": f"_only_nodes:{node}"}, []
        while page := self.cluster.call("POST", "/moving/_search", body, params)["hits"]["hits"]:
            hits += page
            body["search_after"] = page[-1]["sort"]
        copies = Counter(hit["_source"]["key"] for hit in hits)
        keys = {hit["_id"]: hit["_source"]["key"] for hit in hits}
        lost = sum(acknowledged and key not in copies for key, acknowledged in self._added.items())
        lost += sum(keys.get(name) not in {key, *self._unanswered.get(name, ())} for name, key in self._last.items())
        return lost, sum(count > 1 for count in copies.values())
