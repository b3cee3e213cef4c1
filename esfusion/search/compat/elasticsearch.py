"""`compat` for Elasticsearch's syntax: the answer of a licensed cluster."""

from dataclasses import replace

from esfusion.errors import EsfusionError
from esfusion.fusion.float32 import SMALLEST, f32, printed
from esfusion.ranking.lists import Ranked
from esfusion.ranking.traits import names_in
from esfusion.search.health import as_search_error
from esfusion.search.job import Job
from esfusion.search.results.page import Page, PageSpec, aggs_read_scores, fetch_page, paged, with_scores
from esfusion.search.results.response import render, seal
from esfusion.search.retrieval.candidates import Candidates, Failures, retrieve, words_to_highlight
from esfusion.search.retrieval.details import Details
from esfusion.search.retrieval.legs import prepare_leg
from esfusion.search.retrieval.one_trip import fits_one_trip, retrieve_with_documents
from esfusion.search.retrieval.retrievers import Evaluator, prepare_below
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import any_of
from esfusion.syntax.tree import Compound, Leg, legs_of, nodes
from esfusion.wire import Json, Plan, Reply


def copy_retrievers(session: Session) -> Plan[Json]:
    """Answers a tree of retrievers, or `rank.rrf`."""
    job, root = session.job, session.job.search.root
    names = names_in(root)
    specs = yield from prepare_below(session, root, names)

    def as_error(failures: Failures) -> Reply:
        return _child_failure(root, failures)

    if not root.is_stage and fits_one_trip(session, specs):
        candidates, details = yield from retrieve_with_documents(session, specs, as_error)
    else:
        candidates, details = (yield from retrieve(session, specs, session.attempt.naming, as_error)), Details()

    needs_whole_list = _cluster_pages(job) or _min_score(job)
    needed = None if needs_whole_list else job.search.start + job.search.size(root.window or 0)
    fused = yield from Evaluator(session, candidates, names).evaluate(root, needed)
    # A fused 0 is lifted above the matches that were not ranked.
    fused = replace(fused, scores={key: score or f32(SMALLEST) for key, score in fused.scores.items()})
    fused = fused.noting(method=root.kind, depth=root.window, reachable=len(fused.scores))

    page = yield from fetch_page(session, candidates, details, _page_spec(job, candidates, fused, _min_score(job)))
    if page.hits and _min_score(job) and job.body.get("collapse", {}).get("inner_hits"):
        page = yield from _with_whole_groups(session, candidates, fused, page)
    max_score = page.max_score
    if page.hits and not (_cluster_pages(job) and job.search.start):
        best = next(iter(page.hits if _cluster_pages(job) else fused.scores))
        max_score = printed(fused.scores.get(best, 0.0))
    return render(session, candidates.naming, fused, page, max_score, printed)


def _cluster_pages(job: Job) -> bool:
    """Tells whether the cluster must be given the whole list, since it moves hits up the page or reads their scores."""
    return "post_filter" in job.body or "collapse" in job.body or aggs_read_scores(job)


def _min_score(job: Job) -> float:
    """Returns the threshold of the final search. Any in the tree that takes effect overrides the body's."""
    for node in nodes(job.search.root):
        takes_effect = (
            not node.section if isinstance(node, Leg) else node.kind in ("linear", "text_similarity_reranker")
        )
        if node.min_score is not None and takes_effect:
            return SMALLEST  # which shrinks the match set to the fused list
    return max(float(job.body.get("min_score", 0)), 0)


def _with_whole_groups(session: Session, candidates: Candidates, fused: Ranked, page: Page) -> Plan[Page]:
    """Fetches a collapsed page again without `min_score`, which does not hold for its inner hits."""
    whole = yield from fetch_page(session, candidates, Details(), _page_spec(session.job, candidates, fused, 0))
    return replace(page, hits={key: whole.hits.get(key, hit) for key, hit in page.hits.items()})


def _page_spec(job: Job, candidates: Candidates, fused: Ranked, least: float) -> PageSpec:
    start = job.search.start
    size = max(0, min(job.search.size(job.search.root.window or 0), len(fused.scores) - start))
    # The threshold is applied here, since document-level security adds to the scores that the cluster would see.
    listed = [key for key, score in fused.scores.items() if score >= f32(least)]
    spec = PageSpec(candidates.match_set(job), words_to_highlight(leg.spec for leg in candidates.working))

    # Unless something needs the other matches, Elasticsearch searches the fused list alone.
    track = job.body.get("track_total_hits", True)
    counts_all = track is True or track > len(fused.scores) or any(map(job.body.get, ("aggs", "explain", "profile")))
    if least or not counts_all:
        spec = replace(spec, within=candidates.naming.select(listed))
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
    reason = (
        f"[{root.kind}] search failed - retrievers '[{kinds}]' returned errors. "
        "All failures are attached as suppressed exceptions."
    )
    cause = {"type": "status_exception", "reason": reason}
    # `caused_by` is an addition: the official clients show it, and not `suppressed`.
    details = {"suppressed": [reply.body["error"] for _, reply in failures], "caused_by": worst.cause}
    return Reply(worst.status, {"error": {"root_cause": [cause], **cause, **details}, "status": worst.status})


def copy_sum(session: Session) -> Plan[Json]:
    """Answers top-level `query` and `knn` on OpenSearch: each document scores the sum of its raw scores."""
    job, specs = session.job, []
    names = names_in(job.search.root)
    for leg in legs_of(job.search.root):
        specs.append((yield from prepare_leg(job, leg, names[leg], leg.query["knn"]["k"] if leg.section else 0)))
    candidates = yield from retrieve(session, [spec for spec in specs if spec.leg.section], session.attempt.by_id)

    clauses = [spec.query for spec in specs if not spec.leg.section]
    for result in candidates.working:
        if result.hits:
            clauses.append(with_scores(candidates, result.ranked().scores, candidates.matches_of(job, result)))
    body = job.body | {"query": any_of(clauses)}
    # Beside a `knn` section, Elasticsearch scores with the term statistics of all shards.
    params = {"search_type": "dfs_query_then_fetch", "scroll": job.params.get("scroll")}
    response = yield from session.search(SubSearch(body, params, "caller"))
    if any("sort" not in hit and not isinstance(hit.get("_score"), float | int) for hit in response["hits"]["hits"]):
        raise EsfusionError("the sum of a hit's scores is not finite; lower the query's boosts")
    return seal(session, response, {})
