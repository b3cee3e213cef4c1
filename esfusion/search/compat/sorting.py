"""A `hybrid` query with a field `sort`: each leg gives its first hits in that order, and their union is merged."""

import heapq
import math
from collections.abc import Iterator
from typing import Any

from esfusion.engines.documents import DocKey
from esfusion.engines.opensearch import OpenSearch
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.opensearch import Pools
from esfusion.ranking.lists import Ranked
from esfusion.search.consistency import hits_by_key
from esfusion.search.job import Job
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.tree import BY_SCORE, as_list
from esfusion.wire import Json, Plan, dumps

_AFTER_EVERY_DOCUMENT = 2**31 - 1


def field_sort(job: Job) -> list[Any]:
    """Returns the request's sort keys, or none if it goes by score, once they have passed OpenSearch's checks."""
    keys, after = _sort_keys(job.body.get("sort")), job.body.get("search_after")
    if after is not None and job.search.start:
        raise EsfusionError("`from` parameter must be set to 0 when `search_after` is used.")
    if keys == [] or (len(keys) == 1 and keys[0] in BY_SCORE):
        if after is not None:
            raise EsfusionError("Sort must contain at least one field.")
        return []

    by_score = [key == "_score" or (isinstance(key, dict) and "_score" in key) for key in keys]
    if all(by_score):
        raise Unsupported("sort", "a `hybrid` query is sorted by fields, or once by descending `_score`")
    if any(by_score):
        raise EsfusionError(
            "_score sort criteria cannot be applied with any other criteria. "
            "Please select one sort criteria out of them."
        )
    if job.body.get("track_scores"):
        raise EsfusionError(
            "Hybrid search results when sorted by any field, docId or _id, track_scores must be set to false."
        )
    if "rescore" in job.body:
        raise EsfusionError("Cannot use [sort] option in conjunction with [rescore].")
    if "min_score" in job.body and job.version_of(OpenSearch) >= (3, 5):
        raise EsfusionError("[min_score] cannot be used in a hybrid query that is sorted by a field")
    if after is not None and not isinstance(after, list):
        raise EsfusionError("[search_after] must be a list of sort values")
    if after is not None and len(after) != len(keys):
        raise EsfusionError(f"search_after has {len(after)} value(s) but sort has {len(keys)}.")
    return keys


def _sort_keys(sort: Any) -> list[Any]:
    """Returns one key for each field, since one object may name several."""
    keys: list[Any] = []
    for key in as_list(sort):
        keys += [{name: options} for name, options in key.items()] if isinstance(key, dict) else [key]
    return keys


def cursor_for_legs(job: Job) -> Json:
    """Returns the caller's `search_after` for legs that also sort by `_doc`."""
    return {"search_after": [*job.body["search_after"], _AFTER_EVERY_DOCUMENT]} if "search_after" in job.body else {}


def sort_values(hit: Json, sort: list[Any]) -> list[Any]:
    """Returns a hit's values for the caller's sort keys, without any that were added to break ties."""
    values: list[Any] = hit["sort"]
    return values[: len(sort)]


def in_sort_order(session: Session, candidates: Candidates, pools: Pools, fused: Ranked) -> Plan[list[DocKey]]:
    """Returns the candidates, which are in the request's order as far as its page reaches.

    Only the cluster knows how each type of field compares and which shard wins a tie, so it sorts them once more.
    Within a shard, OpenSearch merges the legs' lists, and gives a tie to the lower normalized score.
    """
    sort = field_sort(session.job)
    by_cluster = yield from _sorted_by_cluster(session, candidates, sort)
    places = {dumps(sort_values(hit, sort)): place for place, hit in enumerate(by_cluster.values())}

    def place_of(key: DocKey) -> float:
        return places.get(dumps(sort_values(candidates.hits[key], sort)), math.inf)

    its_shard: dict[DocKey, Iterator[DocKey]] = {}
    for shard in pools:
        legs = [
            [(place_of(hit.key), part.values[hit.key], hit.doc, hit.key) for hit in hits]
            for hits, part in zip(shard, fused.parts, strict=True)
        ]
        merged = dict.fromkeys(key for *_, key in heapq.merge(*legs, key=lambda entry: entry[:3]))
        its_shard |= dict.fromkeys(merged, iter(merged))
    # Each of the cluster's hits says only which shard's turn it is.
    first = [next(its_shard[key]) for key in by_cluster if key in its_shard]
    return list(dict.fromkeys([*first, *its_shard]))


def _sorted_by_cluster(session: Session, candidates: Candidates, sort: list[Any]) -> Plan[dict[DocKey, Json]]:
    job, naming = session.job, candidates.naming
    if not candidates.hits:
        return {}
    reach = len(candidates.hits) if "collapse" in job.body else job.search.start + job.search.size()
    body = {"query": candidates.pick(candidates.hits), "sort": sort, "size": min(reach, len(candidates.hits))}
    body |= {"track_total_hits": False, **naming.asks, **job.inherit("pit", "timeout", "runtime_mappings", "derived")}
    return hits_by_key(naming, (yield from session.search(SubSearch(body))))
