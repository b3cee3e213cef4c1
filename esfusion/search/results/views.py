"""Shows the result set as the caller asked for it.

esfusion picks a plain page of the fused list by itself. For any other view the cluster runs the caller's own request,
with the fused scores in the text's place, and so sorts, pages, counts, collapses and boosts by its own rules.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from esfusion.engines.documents import DocKey
from esfusion.search.job import Job
from esfusion.search.results.page import PageSpec, aggs_read_scores, fetch_page, paged
from esfusion.search.results.response import render
from esfusion.search.results.result_set import ResultSet
from esfusion.search.results.scale import has_text_scale, scale_for
from esfusion.search.retrieval.candidates import Candidates, words_to_highlight
from esfusion.search.retrieval.details import Details
from esfusion.search.session import Session
from esfusion.syntax.queries import any_of, without_inner_hits
from esfusion.syntax.tree import BY_SCORE, as_list
from esfusion.wire import Json, Plan, dumps

_NARROW = ("post_filter", "collapse", "slice")
_READS_SCORE = re.compile(rb"\b_score\b")


def depends_on_order(job: Job) -> bool:
    """Tells whether anything in the response depends on the fused scores. If not, they need not be refined."""
    body, profile, boosts = job.body, job.profile, job.search.boosts
    if "min_score" in body or profile.max_per or profile.explain or aggs_read_scores(job):
        return True
    if boosts and not boosts.are_linear:  # it may hold a threshold
        return True
    if not job.search.size():
        return False
    reads_scores = "sort" not in body or _READS_SCORE.search(dumps(body["sort"]))
    return bool(
        reads_scores or body.get("track_scores") or body.get("explain") or "inner_hits" in body.get("collapse", {})
    )


def cluster_applies_min_score(job: Job) -> bool:
    """Tells whether `min_score` is for the final scores. If not, it is for the fused ones, and cuts the list."""
    search = job.search
    if search.added_leg:
        return has_text_scale(job)
    return bool(search.boosts and not search.boosts_of_leg)


def last_rank_shown(job: Job) -> float:
    """Returns how far down the list the response reaches. Any view but a plain page may need all of it."""
    is_page = _shows_fused_scores(job) and not job.inherit(*_NARROW, "aggs", "suggest")
    return job.search.start + job.search.size() if is_page else math.inf


def show(session: Session, results: ResultSet, details: Details) -> Plan[Json]:
    """Returns the response, after a last trip for whatever the details lack."""
    job, candidates = session.job, results.candidates
    if results.total:
        details = replace(details, total=results.total)
    page = yield from fetch_page(session, candidates, details, _page_spec(job, results))
    if not _shows_fused_scores(job):
        return render(session, candidates.naming, results.ranked, page, page.max_score, show=None)
    is_narrowed = "post_filter" in job.body and not job.search.start
    best = results.listed.get(next(iter(page.hits if is_narrowed else results.listed), None), 0.0)
    if "sort" in job.body:
        page = replace(
            page, hits={key: hit | {"sort": [results.listed.get(key, 0.0)]} for key, hit in page.hits.items()}
        )
    return render(session, candidates.naming, results.ranked, page, best if page.hits else None)


def _page_spec(job: Job, results: ResultSet) -> PageSpec:
    if _is_plain_page(job, results):
        return paged(job, _base_spec(job, results), list(results.listed), job.search.size())
    if not depends_on_order(job):
        return _callers_request(job, results, None, 1.0)
    scale = scale_for(job, results)
    return _callers_request(job, results, scale.apply(results.listed), scale.others_boost)


def _boosted(job: Job, candidates: Candidates, fused: Json) -> Json:
    """Returns the caller's query with this clause in the text's place."""
    search = job.search
    if not search.boosts:
        return fused
    neighbours = [candidates.found_by(leg) for leg in candidates.working if leg.spec.is_vector]
    return search.boosts.around(fused, exempt=any_of(neighbours) if search.boosts_of_leg else None)


def _callers_request(
    job: Job, results: ResultSet, scores: Mapping[DocKey, float] | None, others_boost: float
) -> PageSpec:
    """Returns the last trip in which the cluster runs the caller's request on these scores."""
    query = _boosted(job, results.candidates, results.fused_clause(job, scores, others_boost))
    body = job.inherit("from", "sort", "search_after", "rescore", "track_scores") | {"size": job.search.size()}
    if cluster_applies_min_score(job):
        body |= job.inherit("min_score")
    # A filter of the legs' stands around them too, but the engines take its inner hits only once.
    body["query"] = without_inner_hits(query, repeats_only=True) if job.annotates_hits else query
    return replace(_base_spec(job, results), within=None, collapses=True, paged_by_cluster=body)


def _base_spec(job: Job, results: ResultSet) -> PageSpec:
    candidates = results.candidates
    highlighted: Json = {}
    if "highlight" in job.body:
        highlighted = words_to_highlight([*(leg.spec for leg in candidates.working), *results.rescoring])
        highlighted = without_inner_hits(job.search.boosts.around(highlighted)) if job.search.boosts else highlighted
    within = candidates.naming.select(results.listed) if results.is_closed else None
    return PageSpec(results.annotations(job), highlighted, within=within)


def _is_plain_page(job: Job, results: ResultSet) -> bool:
    """Tells whether the page is a stretch of the list as it stands."""
    search = job.search
    if not _shows_fused_scores(job) or job.inherit(*_NARROW) or aggs_read_scores(job):
        return False
    has_further_matches = any(len(leg.hits) >= leg.spec.size or leg.spec.collapse_on for leg in results.open_legs)
    all_are_listed = not has_further_matches and all(
        key in results.listed for leg in results.open_legs for key in leg.hits
    )
    end = search.start + search.size()
    return not search.size() or end <= len(results.listed) or (all_are_listed and end <= 10_000)


def _shows_fused_scores(job: Job) -> bool:
    """Tells whether hits keep their fused scores, and not those that the cluster works out from them."""
    # Beside a point in time, Elasticsearch makes a cursor of any sort.
    sorts = "sort" in job.body and ("pit" in job.body or any(key not in BY_SCORE for key in as_list(job.body["sort"])))
    return not (
        sorts or job.search.boosts or has_text_scale(job) or job.scrolls or job.inherit("search_after", "rescore")
    )
