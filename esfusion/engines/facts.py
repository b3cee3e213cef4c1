"""Facts about a cluster, asked for with the caller's own rights and remembered for a while."""

import re
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from esfusion.wire import Plan, Refused, Request, ask, dumps

T = TypeVar("T")

# Seconds. An engine changes by upgrade. An index can change at any time, so what is known of it lasts no
# longer than the default wait for a refresh.
ENGINE_LIFE = 300.0
INDEX_LIFE = 1.0


@dataclass(frozen=True, slots=True)
class Engine:
    is_opensearch: bool
    version: tuple[int, int] | None  # None if the caller may not ask


class Facts:
    """One cluster's memory. Threads can share it: each step is one operation on a dict."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, most: int = 4096) -> None:
        self._clock, self._most = clock, most
        self._known: dict[Hashable, tuple[float, Any]] = {}

    def get(self, key: Hashable) -> Any:
        expiry, value = self._known.get(key, (0.0, None))
        return value if expiry > self._clock() else None

    def put(self, key: Hashable, value: object, life: float) -> None:
        if len(self._known) >= self._most:  # keys come from requests
            self._known = {}
        self._known[key] = (self._clock() + life, value)

    def forget_indices(self) -> None:
        soon = self._clock() + INDEX_LIFE
        self._known = {key: entry for key, entry in list(self._known.items()) if entry[0] > soon}

    def recall(self, key: Hashable, life: float, plan: Plan[T]) -> Plan[T]:
        """Runs the plan unless its answer is remembered."""
        box: tuple[T] | None = self.get(key)
        if box is None:
            box = ((yield from plan),)
            self.put(key, box, life)
        return box[0]

    def engine(self, target: str, caller: Hashable) -> Plan[Engine]:
        return self.recall(("engine", caller), ENGINE_LIFE, _identify(target))


def path_to(target: str, endpoint: str) -> str:
    return f"/{target}/{endpoint}" if target else f"/{endpoint}"


def empty_search(target: str, params: Mapping[str, str]) -> Request:
    """Shows whether the caller may search the target, at almost no cost."""
    return Request("POST", path_to(target, "_search"), params, dumps({"size": 0, "query": {"match_none": {}}}))


def _identify(target: str) -> Plan[Engine]:
    reply = yield from ask(Request("GET", "/"), 403, 404, 405)
    about = reply.body.get("version") if reply.ok and isinstance(reply.body, dict) else None
    if isinstance(about, dict) and (number := re.match(r"(\d+)\.(\d+)", str(about.get("number")))):
        version = int(number[1]), int(number[2])
        if about.get("distribution") == "opensearch":
            return Engine(True, version)
        if version >= (8, 0):  # OpenSearch can be set to call itself 7.10
            return Engine(False, version)
    # A caller who may only search cannot read the version. Only Elasticsearch parses a `knn` section.
    probe = dumps({"size": 0, "knn": [], "query": {"match_none": {}}})
    reply = yield from ask(Request("POST", path_to(target, "_search"), body=probe), 400, 404)
    if reply.status == 404 and reply.cause["type"] != "index_not_found_exception":
        raise Refused(reply)
    return Engine(reply.status == 400 and "[knn]" in reply.cause["reason"], None)
