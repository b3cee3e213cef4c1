"""Paging under esfusion's own profiles: the fused list first, and then the rest of the match set."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from esfusion.config.profile import MAX_DEPTH
from esfusion.engines.documents import DocKey
from esfusion.ranking.lists import Ranked
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.results import page as pages
from esfusion.search.results.page import PageSpec
from esfusion.search.results.response import render
from esfusion.search.retrieval.candidates import Candidates, scored_hits, words_to_highlight
from esfusion.search.retrieval.details import Details
from esfusion.search.retrieval.legs import LegSpec, group_fields
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import ABOVE_ALL, all_of, any_of, without_inner_hits
from esfusion.wire import Json, Plan


def respond(
    session: Session, candidates: Candidates, rescoring: Sequence[LegSpec], ranked: Ranked, details: Details, ends: bool
) -> Plan[Json]:
    """Returns the response. With `ends`, nothing follows the fused list."""
    job, naming = session.job, candidates.naming
    start, end = job.search.start, job.search.start + job.search.size()
    legs = list({leg.spec.leg: leg for leg in reversed(candidates.legs)}.values())[::-1]
    facets = list({leg.spec.leg: leg for leg in candidates.legs}.values())
    lexical = [without_inner_hits(leg.spec.query) for leg in legs if not (leg.failed or leg.spec.matches_only_its_hits)]
    highlighted = words_to_highlight([*(leg.spec for leg in legs if not leg.failed), *rescoring])
    spec, scores, copies = PageSpec(candidates.match_set(job, legs), highlighted), ranked.scores, 0
    if not ends:  # neighbours beyond the depth keep their order
        scores = _extended(
            job, candidates, scores, (k for leg in legs if leg.spec.matches_only_its_hits for k in leg.hits)
        )
    spec, listed = _paged(job, spec, candidates, scores)
    if job.profile.dedup_by and not ends:
        # The cluster's `collapse` would merge the documents that lack the field, so copies are dropped here.
        seen, reach = {key for leg in legs for key in leg.hits}, 2 * (end + len(scores))
        while listed < end and not ends:
            hits = yield from _in_order(session, candidates, spec.matches, lexical, min(reach, MAX_DEPTH))
            candidates, seen = candidates.with_hits(hits), seen | hits.keys()
            scores = _extended(job, candidates, scores, hits)
            (spec, listed), ends, reach = _paged(job, spec, candidates, scores), len(hits) < reach, 4 * reach
        copies = 0 if ends else len(seen) - len({_canonical(job, candidates, key) for key in seen})

    if ends:
        spec = replace(spec, within=naming.select(scores))
    if pages.aggs_read_scores(job):
        aggs_query = pages.with_scores(candidates, pages.descending(ranked.scores), candidates.match_set(job, facets))
        spec = replace(spec, aggs_query=aggs_query)
    elif ends or facets != legs:
        spec = replace(spec, aggs_query=all_of(candidates.match_set(job, facets)))
    if job.annotates_hits:  # a rescoring leg is not in the match set, but its names and inner hits are on the hits
        rescored = [all_of(naming.select(ranked.scores), leg.query) for leg in rescoring]
        spec = replace(spec, matches=any_of([spec.matches, *rescored]))
    if listed < end and start < end and not ends:
        # The fused list is lifted above the others and not left out, so that the cluster's `from`, `collapse`
        # and `max_result_window` all count it.
        lifted = {"constant_score": {"filter": naming.select(scores), "boost": ABOVE_ALL}}
        query, first = {"bool": {"should": [lifted, *lexical], "filter": spec.matches}}, max(start, listed)
        spec = replace(spec, paged_by_cluster={"query": query, "from": first, "size": end - first})

    page = yield from pages.fetch_page(session, candidates, details, spec)
    if page.total and page.total["relation"] == "eq":
        page = replace(page, total=page.total | {"value": page.total["value"] - copies})
    response = render(session, naming, ranked, page, next(iter(scores.values()), 0.0) if page.hits else None)
    for hit in response["hits"]["hits"] if "sort" in job.body else ():
        hit["sort"] = [hit["_score"]]
    return response


def _paged(job: Job, spec: PageSpec, candidates: Candidates, scores: Mapping[DocKey, float]) -> tuple[PageSpec, int]:
    if "collapse" in job.body:
        return pages.collapsed(job, spec, candidates, scores)
    return pages.paged(job, spec, list(scores), job.search.size()), len(scores)


def _canonical(job: Job, candidates: Candidates, key: DocKey) -> Hashable:
    value = candidates.group_of(key, job.profile.dedup_by) if job.profile.dedup_by else None
    return key if value is None else (value,)  # which is never a key


def _extended(
    job: Job, candidates: Candidates, scores: dict[DocKey, float], keys: Iterable[DocKey]
) -> dict[DocKey, float]:
    scores = dict(scores)
    if new := [key for key in keys if key not in scores]:
        taken = {_canonical(job, candidates, key) for key in scores}
        for key in new:
            if (canonical := _canonical(job, candidates, key)) not in taken:
                taken.add(canonical)
                scores[key] = 0.0
    return scores


def _in_order(
    session: Session, candidates: Candidates, matches: Json, lexical: list[Json], size: int
) -> Plan[dict[DocKey, Json]]:
    job = session.job
    query = {"bool": {"should": lexical, "filter": without_inner_hits(matches)}}
    body = {"query": query, "size": size, "track_total_hits": False, **candidates.naming.asks}
    body |= without_inner_hits(job.inherit(*EVERY_SEARCH, "post_filter"))
    body["docvalue_fields"] = list(dict.fromkeys([*body.get("docvalue_fields", ()), *group_fields(job)]))
    return scored_hits(candidates.naming, (yield from session.search(SubSearch(body))))
