"""Compares the answers of `compat` with those of a cluster's own fusion."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.engines.opensearch import OpenSearch
from esfusion.fusion.float32 import f32
from esfusion.relevance.native import NativeSearcher
from esfusion.request.parse import syntax_of
from esfusion.request.queries import as_list, clause
from esfusion.wire import Json, Reply, dumps

_MOST_SHRINKING_TRIES = 300


@dataclass(frozen=True)
class Verdict:
    # "same", "refused" (by both), "intended", "unstable" (the cluster disagrees with itself) or "different"
    kind: str
    aspect: str = ""
    detail: str = ""


class Verifier:
    def __init__(self, cluster: Cluster, index: str) -> None:
        self._cluster, self._path = cluster, index_path(index, "_search")
        self.engine = cluster.engine
        # Both sides must search the same copy of each shard.
        self._params = {"preference": self.engine.steady_preference}
        self._searcher = NativeSearcher(cluster, index)
        self._searcher.require_fusion()

    def _native(self, body: Json) -> Reply:
        return self._searcher.search(body, self._params)

    def _compat(self, body: Json) -> Reply:
        return self._cluster.answer("POST", self._path, body | {"fusion": "compat"}, self._params)

    def check(self, body: Json) -> Verdict:
        native, compat = self._native(body), self._compat(body)
        difference = _difference(native, compat)
        if not difference:
            return Verdict("same" if native.ok else "refused", detail="" if native.ok else native.cause["reason"])
        if why := self._intended(body, native, compat, difference[0]):
            return Verdict("intended", why)
        # Writes, merges and approximate vector search can all move the cluster's answer. A fault in compat stays.
        again = self._native(body)
        if _difference(native, again) or not _difference(again, self._compat(body)):
            return Verdict("unstable", *difference)
        return Verdict("different", *difference)

    def _intended(self, body: Json, native: Reply, compat: Reply, aspect: str) -> str | None:
        if not (native.ok and compat.ok):
            return None
        hits = native.body["hits"]["hits"]
        if _has_markers(hits):
            return "the cluster did not fuse, and returned marker hits"
        if compat.body["_shards"]["failed"] > native.body["_shards"]["failed"]:
            return "the cluster hid a shard's failure"
        if any("_rank" in hit for hit in hits):
            return "the cluster used its legacy engine, which fuses and breaks ties by other rules"
        if "rank" in body and any(knn.get("filter") for knn in as_list(body.get("knn"))):
            return "the cluster drops a kNN filter under `rank`"
        if aspect == "ties":
            return "OpenSearch orders hits with equal sort values by scores that it has mixed up"
        if aspect in ("sort values", "order", "ids") and _differs_only_beyond_depth(body, native, compat):
            return "OpenSearch loses some sorted hits beyond `pagination_depth`"
        undercounts = isinstance(self.engine, OpenSearch) and (self.engine.version or ()) >= (3, 1)
        if undercounts and aspect in ("total", "aggregations") and _total(native) < _total(compat):
            return "OpenSearch 3.1 and later count too few matches"
        return None

    def smallest(self, body: Json, verdict: Verdict) -> tuple[Json, Verdict]:
        """Takes parts out of a request for as long as it still differs in the same way."""
        tries = _MOST_SHRINKING_TRIES
        while tries:
            for simpler in islice(_simpler(body), tries):
                tries -= 1
                found = self.check(simpler) if syntax_of(simpler, {}) else None
                if found and (found.kind, found.aspect) == (verdict.kind, verdict.aspect):
                    body, verdict = simpler, found
                    break
            else:
                break
        return body, verdict


def _has_markers(hits: list[Json]) -> bool:
    """Tells whether OpenSearch returned its shards' unfused lists, in which each marker copies a hit."""
    documents = [(hit["_index"], hit["_id"], hit.get("_routing")) for hit in hits if "_id" in hit]
    return len(set(documents)) < len(documents) or any((hit["_score"] or 0) < -1e9 for hit in hits)


def _differs_only_beyond_depth(body: Json, native: Reply, compat: Reply) -> bool:
    """Tells whether a sorted `hybrid` page reaches past its depth, and has the same sort values up to there."""
    depth = clause(body.get("query"))[1].get("pagination_depth")
    theirs, ours = ([hit.get("sort") for hit in reply.body["hits"]["hits"]] for reply in (native, compat))
    if depth is None or not any(theirs + ours):
        return False
    within = max(0, int(depth) - int(body.get("from", 0)))
    return len(ours) > within and theirs[:within] == ours[:within]


def _total(reply: Reply) -> int:
    return int(reply.body["hits"].get("total", {}).get("value", 0))


def _outcome(reply: Reply) -> str:
    return "hits" if reply.ok else f"{reply.status} {reply.cause['reason']}"


def _difference(native: Reply, compat: Reply) -> tuple[str, str] | None:
    """The first aspect that differs, and how."""
    if not (native.ok and compat.ok):
        # The engines give 500 for some requests that are simply wrong.
        return None if native.ok == compat.ok else ("status", f"native: {_outcome(native)}; compat: {_outcome(compat)}")
    hits = [reply.body["hits"]["hits"] for reply in (native, compat)]
    ids = [[f"{hit['_index']}/{hit.get('_id')}" for hit in each] for each in hits]
    values = [[hit.get("sort") for hit in each] for each in hits]
    scores = [[_score(hit) for hit in each] for each in hits]
    order = "order" if sorted(ids[0]) == sorted(ids[1]) else "ids"
    only_ties = values[0] == values[1] and ids[0] != ids[1] and _only_ties_differ(hits[0], ids[0], ids[1])
    by_sort = [("sort values", values)] if any(values[0] + values[1]) else []
    for aspect, (theirs, ours) in (*by_sort, ("scores", scores), (order, ids)):
        for rank, pair in enumerate(zip_longest(theirs, ours), start=1):
            if pair[0] != pair[1] and not (only_ties and aspect == order):
                shown = [
                    f"{names[rank - 1]} at {_position(each[rank - 1])}" if len(each) >= rank else "nothing"
                    for names, each in zip(ids, hits, strict=True)
                ]
                return aspect, f"hit {rank}: native has {shown[0]}, compat has {shown[1]}"
    totals = [reply.body["hits"].get("total") for reply in (native, compat)]
    aggregations = [reply.body.get("aggregations") for reply in (native, compat)]
    for aspect, (theirs, ours) in (("total", totals), ("aggregations", aggregations)):
        if theirs != ours:
            return aspect, f"native has {dumps(theirs).decode()[:300]}, compat has {dumps(ours).decode()[:300]}"
    return ("ties", "hits with equal sort values are in another order") if only_ties else None


def _position(hit: Json) -> Any:
    return hit.get("sort", hit["_score"])


def _score(hit: Json) -> float | bool | None:
    """Returns what to compare of a score. OpenSearch gives sorted hits each other's, so only their presence counts."""
    if "sort" in hit:
        return hit["_score"] is not None
    return None if hit["_score"] is None else f32(hit["_score"])


def _only_ties_differ(hits: list[Json], theirs: list[str], ours: list[str]) -> bool:
    """Tells whether two sorted pages have the same hits for each sort value, but for ties that cross their edges."""
    if not all("sort" in hit for hit in hits):
        return False
    values = [dumps(hit["sort"]) for hit in hits]
    inside = [place for place, value in enumerate(values) if value not in (values[0], values[-1])]
    return {(values[place], theirs[place]) for place in inside} == {(values[place], ours[place]) for place in inside}


def _simpler(value: Any) -> Iterator[Any]:
    """Copies with one part left out or made smaller, the larger changes first."""
    if isinstance(value, dict):
        yield from ({k: v for k, v in value.items() if k != key} for key in value if len(value) > 1)
        for key, inner in value.items():
            if key not in ("vector", "query_vector"):
                yield from (value | {key: simpler} for simpler in _simpler(inner))
    elif isinstance(value, list):
        yield from (value[:place] + value[place + 1 :] for place in range(len(value)) if len(value) > 1)
        for place, inner in enumerate(value):
            yield from ([*value[:place], simpler, *value[place + 1 :]] for simpler in _simpler(inner))
    elif type(value) is int and value > 1:
        yield from (1, value // 2) if value > 3 else (1,)
    elif isinstance(value, str) and " " in value:
        yield from (value.partition(" ")[0], value.partition(" ")[2])
