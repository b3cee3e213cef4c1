"""A `hybrid` query with a field `sort`: each leg gives its first hits in that order, and their union is merged."""

import heapq
import math
from collections.abc import Iterator
from typing import Any

from esfusion.engines.documents import DocKey
from esfusion.engines.opensearch import OpenSearch
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.opensearch import Pools
from esfusion.ranking.fuse import Ranked
from esfusion.request.view import BY_SCORE
from esfusion.search.legs import Candidates
from esfusion.search.session import Job, Session, SubSearch, hits_by_key
from esfusion.wire import Json, Plan, dumps

_SCORE_AND_FIELD = (
    "_score sort criteria cannot be applied with any other criteria. Please select one sort criteria out of them."
)
_TRACKS_SCORES = "Hybrid search results when sorted by any field, docId or _id, track_scores must be set to false."


def field_sort(job: Job) -> list[Any]:
    """Returns the request's sort keys, or none if it goes by score, once they have passed OpenSearch's checks."""
    view, keys, after = job.view, job.view.sort, job.view.search_after
    if after is not None and view.start:
        raise EsfusionError("`from` parameter must be set to 0 when `search_after` is used.")
    if keys == [] or (len(keys) == 1 and keys[0] in BY_SCORE):
        if after is not None:
            raise EsfusionError("Sort must contain at least one field.")
        return []
    by_score = [key == "_score" or (isinstance(key, dict) and "_score" in key) for key in keys]
    if all(by_score):
        raise Unsupported("sort", "a `hybrid` query is sorted by fields, or once by descending `_score`")
    refuses_min_score = view.min_score is not None and job.version_of(OpenSearch) >= (3, 5)
    problems = {
        _SCORE_AND_FIELD: any(by_score),
        _TRACKS_SCORES: "track_scores" in view.features,
        "Cannot use [sort] option in conjunction with [rescore].": "rescore" in view.features,
        "[min_score] cannot be used in a hybrid query that is sorted by a field": refuses_min_score,
        "[search_after] must be a list of sort values": not isinstance(after, list | None),
    }
    if problem := next(filter(problems.get, problems), None):
        raise EsfusionError(problem)
    if after is not None and len(after) != len(keys):
        raise EsfusionError(f"search_after has {len(after)} value(s) but sort has {len(keys)}.")
    return keys


def in_sort_order(session: Session, candidates: Candidates, pools: Pools, fused: Ranked) -> Plan[list[DocKey]]:
    """Returns the candidates, which are in the request's order as far as its page reaches.

    Only the cluster knows how each type of field compares and which shard wins a tie, so it sorts them once more.
    Within a shard, OpenSearch merges the legs' lists, and gives a tie to the lower normalized score.
    """
    sort = session.job.view.sort
    by_cluster = yield from _sorted_by_cluster(session, candidates, sort)
    places = {dumps(hit["sort"][: len(sort)]): place for place, hit in enumerate(by_cluster.values())}

    def place_of(key: DocKey) -> float:
        return places.get(dumps(candidates.hits[key]["sort"][: len(sort)]), math.inf)

    its_shard: dict[DocKey, Iterator[DocKey]] = {}
    for shard in pools:
        pairs = zip(shard, (part.values for part in fused.parts), strict=True)
        legs = [[(place_of(hit.key), values[hit.key], hit.doc, hit.key) for hit in hits] for hits, values in pairs]
        merged = dict.fromkeys(key for *_, key in heapq.merge(*legs, key=lambda entry: entry[:3]))
        its_shard |= dict.fromkeys(merged, iter(merged))
    # Each of the cluster's hits says only which shard's turn it is.
    first = [next(its_shard[key]) for key in by_cluster if key in its_shard]
    return list(dict.fromkeys([*first, *its_shard]))


def _sorted_by_cluster(session: Session, candidates: Candidates, sort: list[Any]) -> Plan[dict[DocKey, Json]]:
    view = session.job.view
    if not candidates.hits:
        return {}
    body = candidates.search_for(session.job, candidates.hits) | {"sort": sort, **candidates.naming.asks}
    reach = body["size"] if view.collapse_field else min(body["size"], view.start + view.size)
    return hits_by_key(candidates.naming, (yield from session.search(SubSearch(body | {"size": reach}))))
