"""`compat` for Elasticsearch's syntax: the answer of a licensed cluster."""

from collections.abc import Hashable

from esfusion.errors import EsfusionError
from esfusion.fusion.float32 import SMALLEST, f32, printed
from esfusion.search.legs import Retrieval, match_set, names_in, prepare, retrieve, working
from esfusion.search.one_trip import fetch_with_legs, keep_fetched
from esfusion.search.page import Final, aggs_read_scores, finish, scored
from esfusion.search.retrievers import evaluate, prepare_below
from esfusion.search.session import Run, Search, error_reply
from esfusion.syntax.queries import any_of
from esfusion.syntax.tree import Compound, Leg, legs_of, nodes
from esfusion.wire import Json, Plan, Reply


def like_retrievers(run: Run) -> Plan[Json]:
    search, body, root = run.search, run.search.body, run.search.root
    run.refuse("slice", "ext")
    run.params.pop("search_type", None)  # children do not inherit it, and the final search does not score
    names = names_in(root)
    legs = yield from prepare_below(run, root, names)
    one_trip = root.kind != "rescorer" and fetch_with_legs(run, list(legs.values()))
    yield from retrieve(run, list(legs.values()), lambda failed: _child_failure(root, failed))
    if one_trip:
        keep_fetched(run, list(legs.values()))

    # Any `min_score` in the tree that takes effect shrinks the match set to the fused list, and overrides
    # the body's.
    shrinks = any(
        node.min_score is not None and (not node.section if isinstance(node, Leg) else node.kind == "linear")
        for node in nodes(root)
    )
    least = SMALLEST if shrinks else body.get("min_score")
    # The cluster must be given the whole list if a later step reads its scores, or moves hits up the page.
    server_pages = "post_filter" in body or "collapse" in body or aggs_read_scores(run)
    start, size = search.start, search.size(root.window or 0)
    fused = yield from evaluate(run, root, legs, names, needed=None if server_pages or least else start + size)
    # A fused 0 is lifted above the matches that were not ranked.
    fused.scores = {key: score or f32(SMALLEST) for key, score in fused.scores.items()}
    size = max(0, min(size, len(fused.scores) - start))

    final = Final(fused, [], match_set(run, legs.values()), list(legs.values()), show=printed)
    final.about = {"method": root.kind, "depth": root.window, "reachable": len(fused.scores)}
    # Unless something needs the other matches, Elasticsearch searches the fused list alone.
    track = body.get("track_total_hits", True)
    counts_all = (
        track is True or track > len(fused.scores) or any(body.get(key) for key in ("aggs", "explain", "profile"))
    )
    # The threshold is applied here, since document-level security adds to the scores that the cluster would see.
    listed = [key for key, score in fused.scores.items() if score >= f32(least or 0)]
    if not counts_all or (least and least > 0):
        final.within = run.naming.select(listed)
    if server_pages:
        query = scored(run, fused.scores, any_of(final.matches), *([final.within] if final.within else []))
        final.beyond, final.collapse = {"query": query, "from": start if size else 0, "size": size}, True
    else:
        final.page = listed[start : start + size]
    return (yield from finish(run, final))


def _child_failure(root: Compound, failed: list[tuple[Retrieval, Reply]]) -> Reply:
    worst = max((reply for _, reply in failed), key=lambda reply: reply.status)
    error = worst.body.get("error") if isinstance(worst.body, dict) else None
    # A missing index or right, or a query that does not parse, stops the engine before any child runs.
    if not isinstance(error, dict) or error.get("type") != "search_phase_execution_exception":
        return error_reply(worst)
    kinds = ", ".join("knn" if each.leg.section else "standard" for each, _ in failed)
    reason = (
        f"[{root.kind}] search failed - retrievers '[{kinds}]' returned errors. "
        "All failures are attached as suppressed exceptions."
    )
    cause = {"type": "status_exception", "reason": reason}
    # `caused_by` is an addition: the official clients show it, and not `suppressed`.
    details = {"suppressed": [reply.body["error"] for _, reply in failed], "caused_by": worst.cause}
    return Reply(worst.status, {"error": {"root_cause": [cause], **cause, **details}, "status": worst.status})


def like_summed(run: Run) -> Plan[Json]:
    """Top-level `query` and `knn` on OpenSearch: each document scores the sum of its raw scores."""
    root = run.search.root
    run.naming, names, legs = run.by_id, names_in(root), []
    scroll = run.params.pop("scroll", None)
    for leg in legs_of(root):
        legs.append((yield from prepare(run, leg, names[leg], leg.query["knn"]["k"] if leg.section else 0)))
    yield from retrieve(run, [each for each in legs if each.leg.section])
    clauses = [each.query for each in legs if not each.leg.section]
    for each in working(run, legs):
        if each.leg.section:
            scores: dict[Hashable, float] = each.ranked().scores
            clauses.append(scored(run, scores, *each.matches(run)) if scores else any_of([]))
    body = run.search.body | {"query": any_of(clauses)}
    if run.total_as_int:
        body.setdefault("track_total_hits", True)
    # Beside a `knn` section, Elasticsearch scores with the term statistics of all shards.
    params = {"search_type": "dfs_query_then_fetch", "scroll": scroll}
    (reply,) = yield from run.send([Search(body, params, for_caller=True)])
    response = run.accept(reply)
    if any("sort" not in hit and not isinstance(hit.get("_score"), float | int) for hit in response["hits"]["hits"]):
        raise EsfusionError("the sum of a hit's scores is not finite; lower the query's boosts")
    return run.seal(response)
