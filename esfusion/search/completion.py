"""Asks a leg for the scores of documents that it did not return.

The leg's own query is run on just those documents. So the scores are the cluster's, whatever the vectors' space,
wherever they are kept and whoever made them, and the leg's filters and thresholds hold.
"""

from collections.abc import Collection, Hashable

from esfusion.engines import knn
from esfusion.engines.quirks import Quirk
from esfusion.ranking.traits import Completed
from esfusion.search.legs import Retrieval, at_least, give_up, read_hits
from esfusion.search.page import EVERY_SEARCH
from esfusion.search.session import Run, Search
from esfusion.syntax.queries import find, is_vector, without_inner_hits
from esfusion.syntax.words import words_of
from esfusion.wire import Json, Reply

_UNSEEN = "esfusion:unseen"


def obstacle(run: Run, leg: Retrieval | None) -> str | None:
    """Why a leg cannot score chosen documents."""
    if leg is None:
        return "it is a retriever of other legs"
    if leg.name in run.failed_legs:
        return "it failed"
    if Quirk.NO_FILTER in leg.quirks:
        return "its vector engine takes no filter"
    return next((f"it has [{key}]" for key in ("rescore", "collapse") if key in leg.body), None)


def completing(run: Run, leg: Retrieval, keys: Collection[Hashable], tell_unseen: bool = False) -> Search:
    chosen, query = run.naming.select(keys), without_inner_hits(leg.query)
    if leg.is_vector:
        query = knn.prefiltered(knn.deepened(query, len(keys))[0], [chosen], run.cluster.engine.is_opensearch)
    either = [at_least(query, leg.min_score)]
    if tell_unseen and (seen := _has_field(leg.query)):
        either.append({"bool": {"must_not": seen, "filter": run.allowed, "_name": _UNSEEN, "boost": 0}})
    body = {"query": {"bool": {"filter": chosen, "should": either, "minimum_should_match": 1}}, "size": len(keys)}
    body |= {"track_total_hits": False, **run.naming.asks, **run.inherit(*EVERY_SEARCH, "indices_boost", "explain")}
    return Search(body, {"include_named_queries_score": None})


def _has_field(query: Json) -> list[Json]:
    words = words_of(query)
    fields = knn.vector_fields(query) if is_vector(query) else words.fields if words else []
    paths, found = dict.fromkeys(str(nested.get("path")) for nested in find(query, "nested")), []
    for name in fields:
        exists: Json = {"exists": {"field": name}}
        for path in paths:
            exists = {"nested": {"path": path, "query": exists}} if name.startswith(f"{path}.") else exists
        found.append(exists)
    return found


def read_completed(run: Run, leg: Retrieval, reply: Reply) -> Completed:
    if not reply.ok:
        run.incomplete[leg.name] = reply.cause["reason"]
        if not leg.has_run:  # it only rescores, so this was its one search
            run.report.legs = [*run.report.legs, leg.report([reply], failed=True)]
            give_up(run, [(leg, reply)], None)
        elif reply.status != 400:  # a query that cannot be completed always ranks the same way without it
            run.missed(reply, leg.name)
        return Completed()
    completed = Completed()
    for key, hit in read_hits(run, run.accept(reply, leg.name)).items():
        if _UNSEEN in hit.get("matched_queries", ()):
            completed.unseen.add(key)
        else:
            completed.scores[key], leg.completed[key] = hit["_score"] or 0.0, hit
    return completed
