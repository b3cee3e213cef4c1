"""How a document is named between two round trips, and found again by that name."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from esfusion.syntax.queries import all_of, any_of
from esfusion.wire import Json


class ById:
    """(index, id, routing). Custom routing can put one id on several shards, as different documents."""

    asks: Mapping[str, Any] = {"_source": False, "version": True}
    # The search key that asks for a stamp, and what it adds to a hit. The stamp changes when the document does.
    stamp_key, stamp, stamp_fields = "version", "_version", ("_version",)

    @staticmethod
    def key(hit: Json) -> Hashable:
        return hit["_index"], hit["_id"], hit.get("_routing")

    @staticmethod
    def select(keys: Iterable[Any]) -> Json:
        groups = defaultdict(list)
        for index, name, routing in keys:
            groups[index, routing].append(name)
        unrouted = {"bool": {"must_not": {"exists": {"field": "_routing"}}}}
        return any_of(
            [
                all_of(
                    {"term": {"_index": index}},
                    {"ids": {"values": names}},
                    unrouted if routing is None else {"term": {"_routing": routing}},
                )
                for (index, routing), names in groups.items()
            ]
        )


class BySequence:
    """(index, sequence number), for a search of one shard.

    `_id` is stored in one compressed block with `_source`, so reading it for every candidate is most of what a
    deep search costs. The sequence number is in doc values, and is the same on every copy of the shard.
    """

    asks: Mapping[str, Any] = {"stored_fields": "_none_", "seq_no_primary_term": True}
    stamp_key, stamp, stamp_fields = "seq_no_primary_term", "_seq_no", ("_seq_no", "_primary_term")

    @staticmethod
    def key(hit: Json) -> Hashable:
        return hit["_index"], hit["_seq_no"]

    @staticmethod
    def select(keys: Iterable[Any]) -> Json:
        groups = defaultdict(list)
        for index, number in keys:
            groups[index].append(number)
        return any_of(
            [all_of({"term": {"_index": index}}, {"terms": {"_seq_no": each}}) for index, each in groups.items()]
        )


Naming = type[ById] | type[BySequence]


def with_scores(naming: Naming, scores: Mapping[Hashable, float]) -> list[Json]:
    """Clauses that give each document its score. The engines return a boost bit for bit."""
    groups = defaultdict(list)
    for key, score in scores.items():
        groups[score].append(key)
    return [{"constant_score": {"filter": naming.select(keys), "boost": score}} for score, keys in groups.items()]
