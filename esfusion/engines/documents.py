"""How a document is named between two round trips, and found again by that name.

By then a name may stand for a document that the caller must not see. So each later trip repeats the `restrictions`
that the document passed when it was found.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from esfusion.engines.knn import reads_chunks
from esfusion.fusion.float32 import f32
from esfusion.request.queries import all_of, any_of, as_list, clause, is_elastic, is_vector, without_inner_hits
from esfusion.wire import Json, dumps

# Stands for one document within one search. A `Naming` says what it is made of.
DocKey: TypeAlias = Hashable

# A query may have about 1,000 clauses.
_MOST_ROUTINGS = 64
_MOST_SCORES = 200
_UNROUTED = {"bool": {"must_not": {"exists": {"field": "_routing"}}}}
_SEQUENCE = {"seq_no_primary_term": ("_seq_no", "_primary_term")}
_VERSION = {"version": ("_version",)}


class Naming:
    """Gives each document a key, which begins with its index and its name there.

    Only the id is always right. A search that uses another name checks that its keys picked out one document each.
    """

    asks: Mapping[str, Any]  # what a leg asks for, so that its hits have keys
    is_id = False
    # Each search key that asks for a stamp, and what it adds to a hit. A stamp changes when the document does.
    stamps: Mapping[str, tuple[str, ...]] = _SEQUENCE

    @property
    def asks_stamps(self) -> Json:
        return dict.fromkeys(self.stamps, True)

    def key(self, hit: Json) -> DocKey:
        raise NotImplementedError

    def by_key(self, hits: list[Json]) -> dict[DocKey, Json]:
        """Raises KeyError if a hit lacks what its key is made of."""
        return dict(zip(map(self.key, hits), hits, strict=True))

    def _named(self, keys: list[Any]) -> Json:
        raise NotImplementedError

    def _scopes(self, keys: Iterable[Any]) -> list[tuple[list[Json], list[Any]]]:
        """Groups of keys, each with the filters under which its names are unique."""
        groups = defaultdict(list)
        for key in keys:
            groups[key[0]].append(key)
        return [([{"term": {"_index": index}}], each) for index, each in groups.items()]

    def select(self, keys: Iterable[Any]) -> Json:
        """Matches these documents."""
        queries = [all_of(*scope, self._named(each)) for scope, each in self._scopes(keys)]
        return queries[0] if len(queries) == 1 else any_of(queries)

    def with_scores(self, scores: Mapping[DocKey, float]) -> Json:
        """Matches these documents, with these scores. The engines return a boost bit for bit."""
        queries = []
        for scope, keys in self._scopes(scores):
            groups = _in_few_clauses({key: scores[key] for key in keys}).items()
            each = [{"constant_score": {"filter": self._named(group), "boost": score}} for score, group in groups]
            queries.append({"bool": {"filter": scope, "should": each, "minimum_should_match": 1}})
        return any_of(queries)


def _in_few_clauses(scores: Mapping[DocKey, float]) -> dict[float, list[DocKey]]:
    """Groups documents so that the numbers of a document's groups add up to its score.

    That is one group for each score. If those are too many, it is one for each power of two, of which a float32 has 24.
    """
    groups: dict[float, list[DocKey]] = defaultdict(list)
    is_short = len(set(scores.values())) <= _MOST_SCORES
    for key, score in scores.items():
        if is_short or not score:
            groups[score].append(key)
            continue
        fraction, exponent = math.frexp(f32(score))
        bits = int(math.ldexp(fraction, 24))
        for place in range(24):
            if bits >> place & 1:
                groups[math.ldexp(1, exponent - 24 + place)].append(key)
    return groups


class _ById(Naming):
    """(index, id, routing). Custom routing can put one id on several shards, as different documents."""

    is_id = True

    def __init__(self, stamps: Mapping[str, tuple[str, ...]]) -> None:
        self.stamps = stamps
        self.asks = {"_source": False, **self.asks_stamps}

    def key(self, hit: Json) -> DocKey:
        return hit["_index"], hit["_id"], hit.get("_routing")

    def _named(self, keys: list[Any]) -> Json:
        return {"ids": {"values": [key[1] for key in keys]}}

    def _scopes(self, keys: Iterable[Any]) -> list[tuple[list[Json], list[Any]]]:
        scopes = []
        for index, in_index in super()._scopes(keys):
            groups = defaultdict(list)
            for key in in_index:
                groups[key[2]].append(key)
            if len(groups) > _MOST_ROUTINGS:
                # Routings are pooled, apart from those of an id that is known to be on several shards.
                routings = defaultdict(list)
                for key in in_index:
                    routings[key[1]].append(key[2])
                apart = {None, *(each for shared in routings.values() if len(shared) > 1 for each in shared)}
                pooled = [routing for routing in groups if routing not in apart]
                together = [key for routing in pooled for key in groups.pop(routing)]
                scopes.append(([*index, {"terms": {"_routing": pooled}}], together))
            for routing, each in groups.items():
                scopes.append(([*index, _UNROUTED if routing is None else {"term": {"_routing": routing}}], each))
        return [(scope, each) for scope, each in scopes if each]


class _BySequence(Naming):
    """(index, sequence number), for one search of one shard.

    `_id` is stored in one compressed block with `_source`, so reading it for every candidate is most of what a
    deep search costs. The sequence number is in doc values, and is the same on every copy of the shard.
    """

    asks: Mapping[str, Any] = {"stored_fields": "_none_", "seq_no_primary_term": True}

    def key(self, hit: Json) -> DocKey:
        return hit["_index"], hit["_seq_no"]

    def _named(self, keys: list[Any]) -> Json:
        return {"terms": {"_seq_no": [key[1] for key in keys]}}


# Under `external_gte`, a document can change and keep its version. An index can be set to keep no sequence numbers.
BY_ID, BY_ID_WITHOUT_SEQUENCE = _ById(_VERSION | _SEQUENCE), _ById(_VERSION)
BY_ID_ALONE, BY_SEQUENCE = _ById({}), _BySequence()


def restrictions(query: Any) -> list[Json]:
    """Returns filters that every hit of the query passes. They leave out its search for nearest neighbours."""
    return _required(without_inner_hits(query))


def _required(query: Any) -> list[Json]:
    kind, spec = clause(query)
    if kind == "match_all":
        return []
    if kind == "bool" and (spec.get("must") or spec.get("filter") or is_vector(query)):
        return _required_by_bool(spec)
    if not is_vector(query):
        return [query]
    if kind in ("function_score", "script_score"):
        return _required(spec.get("query", {"match_all": {}}))
    if kind in ("has_child", "has_parent"):
        return [{kind: spec | {"query": all_of(*_required(spec["query"]))}}]
    if kind == "nested":
        return _required_by_nested(spec)
    settings = spec if is_elastic(spec) else clause(spec)[1]
    return [each for given in as_list(settings.get("filter")) for each in _required(given)]


def _required_by_bool(spec: Json) -> list[Json]:
    clauses = [*as_list(spec.get("must")), *as_list(spec.get("filter"))]
    filters: list[Json] = []
    if not clauses:  # the vector search is the only `should`
        clauses = as_list(spec["should"])
    elif spec.get("should") and "minimum_should_match" in spec:
        optional = {"should": spec["should"], "minimum_should_match": spec["minimum_should_match"]}
        filters.append({"bool": optional | {"filter": {"match_all": {}}}})
    if spec.get("must_not"):
        filters.append({"bool": {"must_not": spec["must_not"]}})
    return [each for inner in clauses for each in _required(inner)] + filters


def _required_by_nested(spec: Json) -> list[Json]:
    """A vector search inside `nested` takes filters on the parent as well as on its chunks."""
    on_chunks: list[Json] = []
    on_parent: list[Json] = []
    for each in _required(spec["query"]):
        (on_chunks if reads_chunks(each, [spec.get("path")]) else on_parent).append(each)
    if on_chunks:
        on_parent.append({"nested": spec | {"query": all_of(*on_chunks)}})
    return on_parent


def any_leg_allows(legs: Sequence[Sequence[Json]]) -> list[Json]:
    """Returns filters for the documents that pass all the restrictions of at least one of these legs."""
    written = [frozenset(map(dumps, filters)) for filters in legs]
    # A leg that has all of another's filters, as a lexical leg beside its kNN leg does, allows nothing more.
    loosest = {own: filters for own, filters in zip(written, legs, strict=True) if not any(o < own for o in written)}
    if len(loosest) == 1:
        return list(*loosest.values())
    return [any_of([all_of(*filters) for filters in loosest.values()])]
