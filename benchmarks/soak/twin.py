"""The soak's application, which sends each request through the proxy and to a twin index that esfusion never sees."""

import json
import math
import random
import threading
from collections import Counter
from typing import Any

import urllib3

from benchmarks.embedding_service import vector_of
from benchmarks.soak.load import WORDS

APP, TWIN = "shop", "twin"
RULE = {"index": APP, "text_fields": ["text"], "embedder": "one", "embed_writes": True}
_FIELDS = {"text": {"type": "text"}, "colour": {"type": "keyword"}}
_DEFINITION = {"settings": {"number_of_shards": 2, "number_of_replicas": 1}, "mappings": {"properties": _FIELDS}}
# These depend on the time, or on which copies of a shard have started.
_MAY_DIFFER = ("took", "_shards", "_primary_term", "acknowledged", "shards_acknowledged", "index_uuid")
# Only a document with a text's own vector scores so much, and no lexical hit does.
_SAME_TEXT = {"method": "combsum", "normalize": "none", "floor": {"knn": 0.9999, "lexical": 1e6}}
_REFRESH = "?refresh=true"


class _Interrupted(Exception):
    """A node has died, so the two indices may have gone apart by themselves."""


def _essentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _essentials(each) for key, each in value.items() if key not in _MAY_DIFFER}
    return [_essentials(each) for each in value] if isinstance(value, list) else value


def _is_whole(status: int, answer: Any) -> bool:
    statuses = [status, *(each["status"] for item in answer.get("items", ()) for each in item.values())]
    shards = answer.get("_shards", {})
    lacks_shards = "hits" in answer and shards["successful"] < shards["total"]
    return max(statuses) < 500 and not (shards.get("failed") or lacks_shards or answer.get("failures"))


class Application:
    def __init__(self, direct: str, proxy: str, seed: int) -> None:
        self.counts = Counter[str]()
        self.wrong: list[str] = []
        self._urls, self._rng = {APP: proxy, TWIN: direct}, random.Random(seed)
        self._http = urllib3.PoolManager(retries=False, timeout=180)
        self._documents: dict[str, dict[str, str]] = {}
        self._texts: list[str] = []  # all that any document has had
        self._generation = 0

    def run(self, stop: threading.Event, pause: float) -> None:
        steps = [self._write] * 3 + [self._delete_by_query, self._rebuild, self._remake]
        is_in_step = False
        while not stop.wait(pause):
            try:
                (step := self._rng.choice(steps) if is_in_step else self._start_again)()
                for _ in range(4):
                    self._search()
                self.counts[f"application: {step.__name__.strip('_').replace('_', ' ')}"] += 1
                is_in_step = True
            except _Interrupted:
                is_in_step = False

    def _send(self, name: str, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        data = "".join(json.dumps(line) + "\n" for line in (body if isinstance(body, list) else [body] if body else []))
        url, headers = self._urls[name] + path.replace("NAME", name), {"content-type": "application/json"}
        try:
            response = self._http.request(method, url, body=data.replace("NAME", name) or None, headers=headers)
        except urllib3.exceptions.HTTPError:
            raise _Interrupted from None
        if not _is_whole(response.status, answer := json.loads(response.data.decode().replace(name, "NAME"))):
            raise _Interrupted
        return response.status, answer

    def _both(self, method: str, path: str, body: Any = None) -> None:
        ours, theirs = (_essentials(list(self._send(name, method, path, body))) for name in (APP, TWIN))
        self.counts["application: requests compared with the twin's"] += 1
        if ours != theirs:
            self.wrong.append(f"{method} {path} got {ours}, and the twin's {theirs}")
            raise _Interrupted

    def _start_again(self) -> None:
        for name in self._urls:
            for index in self._send(name, "GET", "/NAME-*")[1]:
                self._send(name, "DELETE", f"/{index}")
        self._make({"NAME": {}})

    def _make(self, aliases: dict[str, Any]) -> None:
        self._generation += 1
        self._both("PUT", f"/NAME-{self._generation}", _DEFINITION | {"aliases": aliases})
        self._bulk(f"NAME-{self._generation}", self._documents)

    def _bulk(self, index: str, documents: dict[str, dict[str, str]]) -> None:
        if lines := [line for id_, source in documents.items() for line in ({"index": {"_id": id_}}, source)]:
            self._both("POST", f"/{index}/_bulk{_REFRESH}", lines)

    def _write(self) -> None:
        written = {}
        for id_ in map(str, self._rng.sample(range(30), 6)):
            self._texts.append(" ".join(self._rng.sample(WORDS, 4)))
            written[id_] = {"text": self._texts[-1], "colour": self._rng.choice(["red", "blue"])}
        self._documents |= written
        self._bulk("NAME", written)

    def _delete_by_query(self) -> None:
        word = self._rng.choice(WORDS)
        self._documents = {id_: each for id_, each in self._documents.items() if word not in each["text"].split()}
        self._both("POST", f"/NAME/_delete_by_query{_REFRESH}", {"query": {"match": {"text": word}}})

    def _rebuild(self) -> None:
        self._make({})
        swap = [{"add": {"index": f"NAME-{self._generation}", "alias": "NAME"}}]
        self._both(
            "POST", "/_aliases", {"actions": [*swap, {"remove_index": {"index": f"NAME-{self._generation - 1}"}}]}
        )

    def _remake(self) -> None:
        self._both("DELETE", f"/NAME-{self._generation}")
        self._make({"NAME": {}})

    def _search(self) -> None:
        """Looks by meaning for a text that a red document has, or that any once had."""
        self._both("POST", "/NAME/_search", {"query": {"term": {"colour": "red"}}, "size": 50, "sort": "_seq_no"})
        text = self._rng.choice(self._texts[-60:] or WORDS)
        query = {"bool": {"must": {"match": {"text": text}}, "filter": {"term": {"colour": "red"}}}}
        status, answer = self._send(APP, "POST", "/NAME/_search", {"query": query, "fusion": _SAME_TEXT, "size": 50})
        if status != 200:  # no vector index exists yet, or the embedder is down
            return
        for hit in answer["hits"]["hits"]:
            source = self._documents.get(hit["_id"])
            is_near = source and math.dist(*(_unit(each) for each in (text, source["text"]))) < 0.03
            self.counts["application: hits by meaning"] += 1
            if hit["_source"] != source or source["colour"] != "red" or not is_near:
                self.wrong.append(f"{text!r} found {hit}, where the application has {source}")


def _unit(text: str) -> list[float]:
    vector = vector_of(text)
    return [each / math.hypot(*vector) for each in vector]
