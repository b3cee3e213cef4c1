"""`compat` for Elasticsearch's syntax: the answer of a licensed cluster."""

from dataclasses import replace
from functools import partial

from esfusion.errors import EsfusionError
from esfusion.fusion.float32 import SMALLEST, f32, printed
from esfusion.ranking.fuse import Ranked
from esfusion.request.queries import any_of
from esfusion.request.search import Compound, Leg, nodes
from esfusion.search.legs import Candidates, Failures, prepare_leg, run_legs
from esfusion.search.page import PageSpec, fetch_page, paged, respond, with_health, with_scores, words_to_highlight
from esfusion.search.retrievers import evaluate
from esfusion.search.session import Job, Session, SubSearch, as_search_error
from esfusion.search.trips import legs_below, naming_for, with_documents_if_few
from esfusion.wire import Json, Plan, Reply

_APPLY_MIN_SCORE = ("linear", "text_similarity_reranker")


def copy_retrievers(session: Session) -> Plan[Json]:
    """Answers a tree of retrievers, or `rank.rrf`."""
    job, view, root, attempt = session.job, session.job.view, session.job.search.root, session.attempt
    legs = legs_below(job, attempt, root)
    legs = legs if root.is_stage else with_documents_if_few(job, attempt, legs)
    candidates = yield from run_legs(session, legs, naming_for(attempt, legs), partial(_child_failure, root))

    least, cluster_pages = _min_score(job), _cluster_pages(job)
    fused = yield from evaluate(session, candidates, root, None if cluster_pages or least else view.start + _size(job))
    # A fused 0 is lifted above the matches that were not ranked.
    fused = replace(fused, scores={key: score or f32(SMALLEST) for key, score in fused.scores.items()})
    fused = fused.noting(method=root.kind, depth=root.window, reachable=len(fused.scores))

    page = yield from fetch_page(session, candidates, _page_spec(job, candidates, fused, least))
    if page.hits and least and "inner_hits" in view.features:  # `min_score` does not hold for a collapse's
        whole = yield from fetch_page(session, candidates, _page_spec(job, candidates, fused, 0))
        page = replace(page, hits={key: whole.hits.get(key, hit) for key, hit in page.hits.items()})
    if page.hits and not (cluster_pages and view.start):
        best = next(iter(page.hits if cluster_pages else fused.scores))
        page = replace(page, max_score=printed(fused.scores.get(best, 0.0)))
    return respond(session, candidates, fused, page, printed)


def _size(job: Job) -> int:
    return (job.search.root.window or 0) if job.view.stated_size is None else job.view.stated_size


def _cluster_pages(job: Job) -> bool:
    """Tells whether the cluster must be given the whole list, since it moves hits up the page or reads their scores."""
    return job.view.cluster_must_page or job.view.aggs_read_scores


def _min_score(job: Job) -> float:
    """Returns the threshold of the final search. Any in the tree that takes effect overrides the body's."""
    for node in nodes(job.search.root):
        takes_effect = not node.section if isinstance(node, Leg) else node.kind in _APPLY_MIN_SCORE
        if node.min_score is not None and takes_effect:
            return SMALLEST  # which shrinks the match set to the fused list
    return max(job.view.min_score or 0, 0)


def _page_spec(job: Job, candidates: Candidates, fused: Ranked, least: float) -> PageSpec:
    start = job.view.start
    size = max(0, min(_size(job), len(fused.scores) - start))
    # The threshold is applied here, since document-level security adds to the scores that the cluster would see.
    listed = [key for key, score in fused.scores.items() if score >= f32(least)]
    spec = PageSpec(candidates.match_set(job), words_to_highlight(leg.spec for leg in candidates.working))

    # Unless something needs the other matches, Elasticsearch searches the fused list alone.
    track = job.view.stated_total
    counts_all = track is None or track is True or track > len(fused.scores)
    if least or not (counts_all or job.view.features & {"aggs", "explain", "profile"}):
        spec = replace(spec, within=candidates.naming.select(listed))
    else:
        spec = replace(spec, count=candidates.count())
    if not _cluster_pages(job):
        return paged(job, spec, listed, size)
    query = with_scores(candidates, fused.scores, *filter(None, [spec.matches, spec.within]))
    return replace(spec, collapses=True, paged_by_cluster={"query": query, "from": start if size else 0, "size": size})


def _child_failure(root: Compound, failures: Failures) -> Reply:
    worst = max((reply for _, reply in failures), key=lambda reply: reply.status)
    error = worst.body.get("error") if isinstance(worst.body, dict) else None
    # A missing index or right, or a query that does not parse, stops the engine before any child runs.
    if not isinstance(error, dict) or error.get("type") != "search_phase_execution_exception":
        return as_search_error(worst)
    kinds = ", ".join("knn" if spec.leg.section else "standard" for spec, _ in failures)
    problem = f"[{root.kind}] search failed - retrievers '[{kinds}]' returned errors"
    reason = f"{problem}. All failures are attached as suppressed exceptions."
    cause = {"type": "status_exception", "reason": reason}
    # `caused_by` is an addition: the official clients show it, and not `suppressed`.
    details = {"suppressed": [reply.body["error"] for _, reply in failures], "caused_by": worst.cause}
    return Reply(worst.status, {"error": {"root_cause": [cause], **cause, **details}, "status": worst.status})


def copy_sum(session: Session) -> Plan[Json]:
    """Answers top-level `query` and `knn` on OpenSearch: each document scores the sum of its raw scores."""
    job, attempt = session.job, session.attempt
    specs = [prepare_leg(job, attempt, leg, leg.query["knn"]["k"] if leg.section else 0) for leg in job.search.legs]
    candidates = yield from run_legs(session, [spec for spec in specs if spec.leg.section], session.attempt.by_id)

    clauses = [spec.query for spec in specs if not spec.leg.section]
    for result in candidates.working:
        if result.hits:
            clauses.append(with_scores(candidates, result.ranked().scores, candidates.matches_of(job, result)))
    body = job.view.rest | {"query": any_of(clauses)}
    # Beside a `knn` section, Elasticsearch scores with the term statistics of all shards.
    params = {"search_type": "dfs_query_then_fetch", "scroll": job.view.scroll}
    response = yield from session.search(SubSearch(body, params, "caller"))
    if any("sort" not in hit and not isinstance(hit.get("_score"), float | int) for hit in response["hits"]["hits"]):
        raise EsfusionError("the sum of a hit's scores is not finite; lower the query's boosts")
    return with_health(session, response, {})
