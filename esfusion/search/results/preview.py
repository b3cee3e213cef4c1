"""Saves the third trip of a refined search that has facets or boosts.

Refining only reorders the head of the list, and the head stays on top. So the caller's request can go out with the trip
that refines. It finds the page's other hits, the total and the buckets. Two small searches tell what it would make of
the head's documents at any score, and those documents are in hand already.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from esfusion.engines.documents import DocKey
from esfusion.fusion.float32 import f32, printed
from esfusion.search.consistency import has_changed, hits_by_key
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.results.page import Page, aggs_read_scores, in_hand, search_paged_by_cluster
from esfusion.search.results.result_set import ResultSet
from esfusion.search.results.scale import scale_for
from esfusion.search.results.views import boosted, callers_request
from esfusion.search.retrieval.details import Details
from esfusion.search.session import Session, SubSearch
from esfusion.wire import dumps

_FITS = frozenset({"from", "size", "_source", "track_total_hits", "aggs", "suggest", "post_filter", "timeout", "stats"})
_MOST_HITS = 50
_TOO_CLOSE = 1e-5  # for scores that were worked out here to be sure of the cluster's order


@dataclass(frozen=True, slots=True)
class Preview:
    head: Sequence[DocKey]
    searches: Sequence[SubSearch]  # the caller's request, and then the head at a score of 0 and at `high`
    high: float

    def page(self, session: Session, results: ResultSet, details: Details) -> Page | None:
        """Returns the page of the refined list, or None if it takes a last trip after all."""
        job, naming = session.job, results.candidates.naming
        main, *probes = (session.health.accept(reply) for reply in details.replies_along)
        found = hits_by_key(naming, main)
        scores = self._head_scores(job, results, [hits_by_key(naming, probe) for probe in probes])
        scores |= {key: hit["_score"] for key, hit in found.items() if key not in self.head}
        if not all(isinstance(score, float | int) for score in scores.values()):  # one is not finite
            return None
        if job.search.boosts:
            order = sorted(scores, key=scores.__getitem__, reverse=True)
        else:
            order = [key for key in {**results.listed, **found} if key in scores]
        end = job.search.start + job.search.size()
        if job.search.boosts and self._has_close_call(order[: end + 1], scores):
            return None

        keys = order[job.search.start : end]
        of_head = in_hand(job, details, [key for key in keys if key in self.head])
        if of_head is None:
            return None
        hits = {key: (of_head.get(key) or found[key]) | {"_score": scores[key]} for key in keys}
        if has_changed(naming, results.candidates.hits, hits):
            return None
        return Page(hits, main["hits"].get("total"), main, scores[order[0]] if order else None)

    def _head_scores(
        self, job: Job, results: ResultSet, probes: Sequence[Mapping[DocKey, Mapping[str, float]]]
    ) -> dict[DocKey, float]:
        """Returns the final score of each document of the head that passes the `post_filter`."""
        if not job.search.boosts:
            return {key: results.listed[key] for key in (probes[0] if probes else self.head)}
        given, scores = scale_for(job, results).apply(results.listed), {}
        for key in probes[0].keys() & probes[1].keys():
            at_zero, at_high = float(probes[0][key]["_score"]), float(probes[1][key]["_score"])
            scores[key] = printed(f32(min(at_zero + (at_high - at_zero) * given[key] / self.high, 3.4e38)))
        return scores

    def _has_close_call(self, order: Sequence[DocKey], scores: Mapping[DocKey, float]) -> bool:
        pairs = (pair for pair in pairwise(order) if pair[0] in self.head or pair[1] in self.head)
        return any(scores[first] - scores[second] <= scores[first] * _TOO_CLOSE for first, second in pairs)


def can_preview(session: Session) -> bool:
    """Tells whether a search needs a last trip, and only for things that a preview can do."""
    job, search = session.job, session.job.search
    if not (search.boosts or job.inherit("aggs", "post_filter")) or (search.boosts and not search.boosts.are_linear):
        return False
    is_plain = job.body.keys() <= _FITS and not (job.scrolls or job.annotates_hits or job.pipeline.on_hits)
    has_plain_source = not any(mark in dumps(job.body.get("_source")) for mark in (b"*", b".", b"exclude_vectors"))
    is_shallow = search.size() > 0 and search.start + search.size() <= _MOST_HITS
    return is_plain and has_plain_source and is_shallow and not (aggs_read_scores(job) or session.attempt.is_last)


def preview(session: Session, unrefined: ResultSet, head: Sequence[DocKey]) -> Preview:
    """Returns the searches to send with the trip that refines this head."""
    job, candidates = session.job, unrefined.candidates
    assert unrefined.unrefined
    # The head gets the lowest score that it can end with, so no other hit of the page is crowded out.
    lowest = dict.fromkeys(head, unrefined.unrefined.best_of_rest)
    listed = lowest | {key: score for key, score in unrefined.listed.items() if key not in lowest}
    scale, end = scale_for(job, unrefined), job.search.start + job.search.size()
    reorders = bool(job.search.boosts or "post_filter" in job.body)
    needs_hits = reorders or end > len(head)
    spec = callers_request(job, unrefined, scale.apply(listed) if needs_hits else None, scale.others_boost)
    spec = replace(
        spec, paged_by_cluster={**(spec.paged_by_cluster or {}), "from": 0, "size": end if needs_hits else 0}
    )
    searches, high = [search_paged_by_cluster(job, candidates, spec)], f32(scale.given[-1])

    for score in (0.0, high) if job.search.boosts else (high,) if reorders else ():
        at_score = {"constant_score": {"filter": candidates.pick(head), "boost": score}}
        query = {"bool": {"must": boosted(job, candidates, at_score), "filter": candidates.naming.select(head)}}
        body = {"query": query, "size": len(head), "track_total_hits": False, **candidates.naming.asks}
        searches.append(SubSearch(body | job.inherit(*EVERY_SEARCH, "post_filter")))
    return Preview(head, searches, high)
