"""Checks `compat` against the cluster's own fusion, on given or random requests."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.corpus.fields import IndexFields, read_fields, strings_at
from esfusion.engines.dialect import Engine
from esfusion.errors import EsfusionError
from esfusion.fusion.float32 import f32
from esfusion.relevance.serving import NativeSearcher
from esfusion.request.parse import syntax_of
from esfusion.request.queries import as_list, clause
from esfusion.wire import Json, Reply, dumps

_SAMPLED = 100
_MOST_SHRINKING_TRIES = 300


@dataclass(frozen=True)
class Material:
    fields: IndexFields
    texts: list[list[str]]
    vectors: list[list[float]]
    values: dict[str, list[str]]  # of fields that can be filtered and aggregated


def gather(cluster: Cluster, index: str, seed: int, **named: Any) -> Material:
    fields = read_fields(cluster, index, **named)
    shuffled = {"function_score": {"random_score": {"seed": seed, "field": "_seq_no"}}}
    hits = cluster.search(index, {"query": shuffled, "size": _SAMPLED})["hits"]["hits"]
    sources = [hit.get("_source", {}) for hit in hits]
    texts = [words for source in sources if (words := re.findall(r"\w+", fields.text_of(source)))]
    if not texts or not fields.dimensions:
        raise EsfusionError(f"{index} has no text and vectors to make searches from; give your own with --requests")
    vectors = [[float(x) for x in strings_at(source, fields.vector)] for source in sources]
    values = {name: [value for source in sources for value in strings_at(source, name)] for name in fields.exact}
    whole = [vector for vector in vectors if len(vector) == fields.dimensions]
    return Material(fields, texts, whole, {name: found for name, found in values.items() if found})


class _Maker:
    def __init__(self, material: Material, version: tuple[int, int], seed: int) -> None:
        self.material, self.version, self.rng = material, version, random.Random(seed)

    def sometimes(self, chance: float) -> bool:
        return self.rng.random() < chance

    def match(self) -> Json:
        words = self.rng.choice(self.material.texts)
        return self.material.fields.match(" ".join(self.rng.sample(words, min(len(words), self.rng.randint(1, 5)))))

    def vector(self) -> list[float]:
        if self.material.vectors:  # a stored one suits the field, be it of unit length or of bytes
            return self.rng.choice(self.material.vectors)
        vector = [self.rng.gauss() for _ in range(self.material.fields.dimensions or 0)]
        length = sum(x * x for x in vector) ** 0.5
        return [x / length for x in vector]

    def filter(self) -> Json:
        if not self.material.values or self.sometimes(0.2):
            return {"bool": {"must_not": self.match()}}
        name, values = self.rng.choice(list(self.material.values.items()))
        return {"terms": {name: self.rng.sample(values, self.rng.randint(1, max(1, len(values) // 2)))[:20]}}

    def extras(self) -> Json:
        body: Json = {"_source": False}
        if self.sometimes(0.3):
            body["post_filter"] = self.filter()
        if self.sometimes(0.4):
            body["aggs"] = {"some": {"filter": self.filter()}}
            if self.material.values:
                body["aggs"]["values"] = {"terms": {"field": self.rng.choice(list(self.material.values))}}
        if self.sometimes(0.2):
            body["track_total_hits"] = self.rng.choice([True, False, 5, 100])
        return body

    def hybrid(self) -> Json:
        rng = self.rng
        legs = [self.match(), self.knn_query()]
        legs += [rng.choice([self.match, self.knn_query, self.filter])() for _ in range(rng.choice([0, 0, 0, 1, 2]))]
        rng.shuffle(legs)
        hybrid: Json = {"queries": legs}
        body = {"query": {"hybrid": hybrid}, "size": rng.choice([1, 5, 10, 10, 30]), **self.extras()}
        if self.version >= (2, 19) and self.sometimes(0.7):
            hybrid["pagination_depth"] = rng.choice([3, 10, 25, 100])
            if self.sometimes(0.4):
                body["from"] = rng.randint(1, hybrid["pagination_depth"])
        if self.version >= (3, 0) and self.sometimes(0.2):
            hybrid["filter"] = self.filter()
        if self.sometimes(0.1):
            body["min_score"] = rng.choice([0.01, 0.3, 0.8, 1.5])
        # Beyond its depth, the engine loses hits of a sorted search.
        is_within_depth = body.get("from", 0) + body["size"] <= hybrid.get("pagination_depth", body["size"])
        if self.version >= (2, 16) and self.material.values and is_within_depth and self.sometimes(0.25):
            body |= self.sorting(may_have_cursor="from" not in body)
        return body | {"search_pipeline": {"phase_results_processors": [self.processor(len(legs))]}}

    def sorting(self, may_have_cursor: bool) -> Json:
        rng, values = self.rng, self.material.values
        names = rng.sample(list(values), min(len(values), rng.randint(1, 2)))
        # `_doc` leaves no tie within a shard, which the engine would settle by scores that it has mixed up.
        body: Json = {"sort": [*({name: rng.choice(["asc", "desc"])} for name in names), "_doc"]}
        if may_have_cursor and self.sometimes(0.5):
            body["search_after"] = [*(rng.choice(values[name]) for name in names), rng.randrange(100)]
        return body

    def knn_query(self) -> Json:
        settings = {"vector": self.vector(), "k": self.rng.choice([3, 10, 50, 100])}
        settings |= {"filter": self.filter()} if self.sometimes(0.2) else {}
        return {"knn": {self.material.fields.vector: settings}}

    def processor(self, legs: int) -> Json:
        rng, cuts = self.rng, sorted(self.rng.sample(range(101), legs - 1))
        weights = [(high - low) / 100 for low, high in zip([0, *cuts], [*cuts, 100], strict=True)]
        weighted: Json = {"parameters": {"weights": weights}} if self.sometimes(0.6) else {}
        techniques = {"min_max": (2, 0), "l2": (2, 0), "rrf": (2, 19), "z_score": (3, 0)}
        technique = rng.choice([name for name, since in techniques.items() if self.version >= since])
        if technique == "rrf":
            constant: Json = {"rank_constant": rng.choice([1, 20, 60, 500])}
            is_modern = self.version >= (3, 1)
            options = constant | weighted if is_modern else rng.choice([constant, {"parameters": constant}])
            return {"score-ranker-processor": {"combination": {"technique": "rrf", **options}}}
        normalization: Json = {"technique": technique}
        if technique == "min_max" and self.version >= (3, 0) and self.sometimes(0.3):
            modes = rng.choices(["apply", "clip", "ignore"], k=legs)
            normalization["parameters"] = {"lower_bounds": [{"mode": mode, "min_score": 0.5} for mode in modes]}
        means = ["arithmetic_mean", "geometric_mean", "harmonic_mean"][: 1 if technique == "z_score" else 3]
        combination = {"technique": rng.choice(means), **weighted}
        return {"normalization-processor": {"normalization": normalization, "combination": combination}}

    def retriever(self) -> Json:
        window = self.rng.choice([5, 10, 10, 30, 100])
        body = {"retriever": self.compound(window, levels=2), "size": self.rng.randint(1, min(window, 20))}
        return body | ({"from": self.rng.randint(1, window)} if self.sometimes(0.3) else {}) | self.extras()

    def compound(self, window: int, levels: int) -> Json:
        rng = self.rng
        children = [self.standard(), self.knn_retriever()]
        if self.sometimes(0.3):
            children.append(self.compound(2 * window, levels - 1) if levels else self.standard())
        rng.shuffle(children)
        entries: list[Json] = [{"retriever": child, "weight": rng.choice([0.1, 0.7, 1, 2.5])} for child in children]
        spec: Json = {"rank_window_size": window} | ({"filter": self.filter()} if self.sometimes(0.2) else {})
        if self.version >= (8, 18) and self.sometimes(0.4):
            normalizers = ["none", "minmax", "l2_norm"][: 3 if self.version == (8, 19) or self.version > (9, 0) else 2]
            entries = [each | {"normalizer": rng.choice(normalizers)} for each in entries]
            return {"linear": spec | {"retrievers": entries}}
        spec["retrievers"] = entries if self.version >= (9, 2) and self.sometimes(0.5) else children
        return {"rrf": spec | {"rank_constant": rng.choice([1, 20, 60])}}

    def standard(self) -> Json:
        return {"standard": {"query": self.match()} | ({"filter": self.filter()} if self.sometimes(0.2) else {})}

    def knn_retriever(self) -> Json:
        spec = {"field": self.material.fields.vector, "query_vector": self.vector(), "num_candidates": 500}
        return {"knn": spec | {"k": self.rng.choice([3, 10, 50])}}


def random_requests(material: Material, engine: Engine, seed: int) -> Iterator[Json]:
    """Yields endless requests in the engine's own syntax, with the features that its version has."""
    maker = _Maker(material, engine.version or engine.assumed_version, seed)
    while True:
        yield maker.hybrid() if engine.native_fusion.syntax == "hybrid" else maker.retriever()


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
        undercounts = self.engine.native_fusion.syntax == "hybrid" and (self.engine.version or ()) >= (3, 1)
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
