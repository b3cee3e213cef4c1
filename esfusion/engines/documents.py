"""How a document is named between two round trips, and found again by that name."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

from esfusion.fusion.float32 import f32
from esfusion.syntax.queries import all_of, any_of
from esfusion.wire import Json

# Stands for one document within one search. A `Naming` says what it is made of.
DocKey: TypeAlias = Hashable

# A query may have about 1,000 clauses.
_MOST_ROUTINGS = 64
_MOST_SCORES = 200
_UNROUTED = {"bool": {"must_not": {"exists": {"field": "_routing"}}}}
SEQUENCE = {"seq_no_primary_term": ("_seq_no", "_primary_term")}
_VERSION = {"version": ("_version",)}


class Naming:
    """Gives each document a key, which unless said otherwise begins with its index and its name there.

    Only the id is always right. A search that uses another name checks that its keys picked out one document each.
    """

    asks: Mapping[str, Any]  # what a leg asks for, so that its hits have keys
    is_id = False
    # Each search key that asks for a stamp, and what it adds to a hit. A stamp changes when the document does.
    stamps: Mapping[str, tuple[str, ...]] = SEQUENCE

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
            each = [
                {"constant_score": {"filter": self._named(group), "boost": score}}
                for score, group in _in_few_clauses({key: scores[key] for key in keys}).items()
            ]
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


class BySequence(Naming):
    """The sequence number alone, for one search of one shard.

    `_id` is stored in one compressed block with `_source`, so reading it for every candidate is most of what a
    deep search costs. The sequence number is in doc values, and is the same on every copy of the shard.
    """

    asks: Mapping[str, Any] = {"stored_fields": "_none_", "seq_no_primary_term": True}
    _index: str | None = None

    def key(self, hit: Json) -> DocKey:
        return next(iter(self.by_key([hit])))

    def by_key(self, hits: list[Json]) -> dict[DocKey, Json]:
        if hits:
            self._index = self._index or hits[0]["_index"]
            if hits[0]["_index"] != self._index:  # an alias has just moved
                raise KeyError("_index")
        return {hit["_seq_no"]: hit for hit in hits}

    def _scopes(self, keys: Iterable[Any]) -> list[tuple[list[Json], list[Any]]]:
        return [([{"term": {"_index": self._index}}], listed)] if (listed := list(keys)) else []

    def _named(self, keys: list[Any]) -> Json:
        return {"terms": {"_seq_no": keys}}


# Under `external_gte`, a document can change and keep its version. An index can be set to keep no sequence numbers.
BY_ID, BY_ID_WITHOUT_SEQUENCE = _ById(_VERSION | SEQUENCE), _ById(_VERSION)
BY_ID_ALONE = _ById({})
