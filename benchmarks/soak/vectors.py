"""The soak's part about vectors: writers of every kind against `embed_writes` and `embed --follow`.

Each document has one writer, which therefore knows what it must hold in the end.
"""

import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import urllib3
import yaml

from benchmarks.embedding_service import Service, vector_of
from benchmarks.soak import twin
from benchmarks.soak.load import WORDS
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.vectors.index import LIVE, entries_search
from esfusion.vectors.recipe import vector_index_of

INDEX = "kept"
_DOCUMENTS = 40  # of each writer
Document = dict[str, Any] | None  # None if it is deleted


class KeptVectors:
    def __init__(self, cluster: Cluster, nodes: list[str], service: Service, folder: Path, seed: int) -> None:
        self.counts = Counter[str]()
        self._cluster, self._seed = cluster, seed
        self._http = urllib3.PoolManager(maxsize=8, retries=False, timeout=180)
        self._lock = threading.Lock()
        # For each document: what its last acknowledged write made of it, and what each unanswered one since may have.
        self._possible: dict[str, list[Document]] = {}
        self._versions = Counter[str]()
        self._refused_versions = 0
        self._follower: subprocess.Popen[bytes] | None = None
        rule = {"index": INDEX, "text_fields": ["text"], "embedder": "one", "embed_writes": True}
        self.config = {"embedders": {"one": {"url": service.url, "model": "one"}}, "rules": [rule, twin.RULE]}
        (file := folder / "embed.yaml").write_text(yaml.safe_dump(self.config | {"upstream": nodes}))
        self._command = [sys.executable, "-m", "esfusion", "embed", "--config", str(file)]
        settings = {"number_of_shards": 2, "number_of_replicas": 1}
        fields = {"text": {"type": "text"}, "price": {"type": "integer"}}
        cluster.call(
            "PUT", f"/{INDEX}", {"settings": settings, "mappings": {"dynamic": "strict", "properties": fields}}
        )

    def restart_follower(self) -> None:
        """Kills `embed --follow` without warning, if it runs, and starts it."""
        self.stop_follower()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._follower = subprocess.Popen([*self._command, "--follow"], **quiet)

    def stop_follower(self) -> None:
        if self._follower:
            self._follower.kill()
            self._follower.wait()

    def writers(self, proxy: str, stop: threading.Event, pause: float) -> Iterator[Callable[[], None]]:
        """Yields a function for each writer's thread: through the proxy or past it, with external versions or not."""
        for way, url in (("proxy", proxy), ("direct", self._cluster.url)):
            for is_external in (False, True):

                def write(url: str = url, name: str = f"{way}-{is_external}", is_external: bool = is_external) -> None:
                    rng = random.Random(f"{self._seed}-{name}")
                    while not stop.wait(pause):
                        self._write(url, [f"{name}-{n}" for n in rng.sample(range(_DOCUMENTS), 6)], is_external, rng)

                yield write

    def _write(self, url: str, ids: list[str], is_external: bool, rng: random.Random) -> None:
        lines, effects = [], []
        for id_ in ids:
            action: dict[str, Any] = {"_id": id_}
            fields = {"text": " ".join(rng.choices(WORDS, k=4)), "price": rng.randrange(10**6)}
            kind = rng.choice(["index", "index", "delete"] + ([] if is_external else ["update", "update"]))
            if is_external:
                self._versions[id_] += 1
                action |= {"version": self._versions[id_], "version_type": "external"}
            if kind == "update":
                fields = dict([rng.choice(list(fields.items()))])
            lines += [{kind: action}, *{"index": [fields], "update": [{"doc": fields}], "delete": []}[kind]]
            effects.append((kind, fields))
        for id_, (kind, fields), status in zip(ids, effects, self._send(url, lines, len(ids)), strict=True):
            before = self._possible.get(id_, [None])
            after = [{"index": fields, "update": old and old | fields, "delete": None}[kind] for old in before]
            is_acknowledged = status < 300 or (status, kind) == (404, "delete")
            with self._lock:
                self.counts[f"writes to be embedded, {'' if is_acknowledged else 'not '}acknowledged"] += 1
                if is_acknowledged:
                    self._possible[id_] = after
                elif status >= 500:
                    self._possible[id_] = before + after
                # The cluster itself repeats a write whose node has died, and then refuses the repeat's version.
                elif is_external and status == 409 and not self._is_stored(id_, after[0]):
                    self._refused_versions += 1
                elif is_external and status == 409:
                    self._possible[id_] = after

    def _send(self, url: str, lines: list[Any], count: int) -> list[int]:
        body, headers = "".join(json.dumps(line) + "\n" for line in lines), {"content-type": "application/json"}
        try:
            response = self._http.request("POST", f"{url}/{INDEX}/_bulk", body=body, headers=headers)
        except urllib3.exceptions.HTTPError:
            return [502] * count
        if response.status != 200:
            return [max(500, response.status)] * count
        return [outcome["status"] for item in response.json()["items"] for outcome in item.values()]

    def _is_stored(self, id_: str, document: Document) -> bool:
        return bool(self._cluster.answer("GET", f"/{INDEX}/_doc/{id_}").body.get("_source") == document)

    def _stored(self) -> dict[str, dict[str, Any]]:
        found = self._cluster.call("POST", f"/{INDEX}/_mget", {"ids": list(self._possible)})["docs"]
        return {each["_id"]: each["_source"] for each in found if each["found"]}

    def _not_fresh(self) -> tuple[int, int]:
        """Counts the documents that lack their vector, and the live entries that stand for no document."""
        index = vector_index_of(read_config(self.config).rules[0].text)
        (entries,) = self._cluster.run(
            index.entries(
                [entries_search({"exists": {"field": LIVE}}, 10_000, ["vector"]) | {"sort": [{"at": "desc"}]}]
            )
        )
        wanted = {id_: np.array(vector_of(source["text"])) for id_, source in self._stored().items()}
        fresh = [
            each
            for each in entries
            if each.id in wanted
            and np.allclose(each.vector(), wanted[each.id] / np.linalg.norm(wanted[each.id]), atol=5e-4)
        ]
        return len(wanted.keys() - {each.id for each in fresh}), len(entries) - len(fresh)

    def audit(self) -> dict[str, int]:
        """Gives the follower time to catch up, and counts each kind of harm."""
        for _ in range(120):
            if not (missing := self._not_fresh()[0]):
                break
            time.sleep(0.5)
        subprocess.run(self._command, capture_output=True, check=True)  # the follower's next sweep may be minutes away
        stored = self._stored()
        wrong = [id_ for id_, possible in self._possible.items() if stored.get(id_) not in possible]
        returned = sum(1 for id_ in wrong if self._possible[id_] == [None])
        return {
            "embedded documents lost or changed": len(wrong) - returned,
            "deleted documents that returned": returned,
            "external versions refused": self._refused_versions,
            "vectors missing": missing,
            "live entries without a document": self._not_fresh()[1],
        }
