"""Seeded hybrid searches, made from an index's own words, vectors and values."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import IndexFields, read_fields, strings_at
from esfusion.engines.dialect import Engine
from esfusion.errors import EsfusionError
from esfusion.wire import Json

_SAMPLED = 100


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
