"""The one set of documents that every view of a search shows, and the query that stands for it in the last trip.

esfusion picks a plain page of the fused list by itself. For any other view the cluster runs the caller's own request,
with the fused scores in the text's place, and so sorts, pages, counts, collapses and boosts by its own rules.

The caller's boosts and thresholds were written for the text's scores. So the hits get the very scores that the text
gave, dealt out in the fused order, and a boost matters as much as it did.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import fmean

from esfusion.engines.documents import DocKey
from esfusion.fusion.float32 import above
from esfusion.ranking.fuse import Ranked
from esfusion.request.queries import all_of, any_of, without_inner_hits
from esfusion.request.view import CONTEXT
from esfusion.responses import MEANING
from esfusion.search.legs import Candidates, LegResult, LegSpec
from esfusion.search.page import PageSpec, descending, paged, words_to_highlight
from esfusion.search.session import Job, Session, SubSearch, scored_hits
from esfusion.search.trips import Trips
from esfusion.wire import Json, Plan

Scores = Mapping[DocKey, float]

# A boost multiplies, so no hit may score 0 or nearly: one that is buried must fall below all that are not.
_LEAST_SHARE = 0.01
_NUDGE = 0.001  # the most by which the fused order sets equal scores apart
_NEARLY_ZERO = 1e-12
_NEGLIGIBLE = 1e-20


@dataclass(frozen=True, slots=True)
class ResultSet:
    candidates: Candidates
    listed: Mapping[DocKey, float]  # in order: the fused list, and at 0 the other documents that are known by name
    unbounded_legs: Sequence[LegResult] = ()  # whose further matches follow those
    rescoring: Sequence[LegSpec] = ()  # a cascade's other legs. They add no documents, only names and highlights
    count: int | None = None  # if it is known

    @property
    def legs_returned_all(self) -> bool:
        return all(len(leg.hits) < leg.spec.size and not leg.spec.collapse_on for leg in self.unbounded_legs)

    def further_matches(self, job: Job) -> Json:
        return any_of(without_inner_hits([self.candidates.matches_of(job, leg) for leg in self.unbounded_legs]))

    def annotations(self, job: Job) -> Json:
        """Returns a query for all that the legs match, which carries their names and inner hits."""
        rescored = [all_of(self.candidates.pick(self.listed), leg.query) for leg in self.rescoring]
        matches = self.candidates.match_set(job)
        return any_of([matches, *rescored]) if rescored and job.search.annotates else matches


def result_set(session: Session, trips: Trips, candidates: Candidates, ranked: Ranked) -> Plan[ResultSet]:
    """Returns every lexical match and every kNN candidate, or only the fused list if the search ends with that."""
    job, limits = session.job, session.job.profile.max_per
    rescoring = [leg for leg in trips.children if leg and leg.only_rescores]
    results = ResultSet(candidates, ranked.scores, rescoring=rescoring)
    if not trips.ends_with_list:  # neighbours that fusion left out keep their order
        neighbours = (key for leg in candidates.working if leg.spec.is_top_k for key in leg.hits)
        listed = ranked.scores | {key: 0.0 for key in neighbours if key not in ranked.scores}
        unbounded_legs = [leg for leg in candidates.working if not leg.spec.is_top_k]
        results = replace(results, listed=listed, unbounded_legs=unbounded_legs, count=candidates.count())
    if not limits:
        return results

    # The cluster can only collapse to one hit, and would merge the documents that lack the field.
    kept = _within_limits(candidates, results.listed, limits)
    is_plain_page = trips.may_pick_page and not job.view.features & {"aggs", "suggest"}
    needs_keys = not is_plain_page or job.view.start + job.view.size > len(kept)
    further = yield from _further_matches(session, results, needs_keys)
    everyone = candidates.with_hits(further)
    whole = _within_limits(everyone, [*results.listed, *further], limits)
    listed = {key: results.listed.get(key, 0.0) for key in (whole if needs_keys else kept)}
    return ResultSet(everyone if needs_keys else candidates, listed, (), results.rescoring, len(whole))


def _further_matches(session: Session, results: ResultSet, needs_keys: bool) -> Plan[Mapping[DocKey, Json]]:
    """Returns the group values of the lexical matches after the list, best first, as far as a page can reach.

    Reading their ids is most of the cost, so matches that are only counted get numbers instead.
    """
    job, naming = session.job, results.candidates.naming
    if results.legs_returned_all:
        hits = (each for leg in results.unbounded_legs for each in leg.hits.items())
        return {key: hit for key, hit in hits if key not in results.listed}
    body: Json = {"query": {"bool": {"must": results.further_matches(job), "must_not": naming.select(results.listed)}}}
    body |= {"size": session.attempt.window, "track_total_hits": False, "docvalue_fields": list(job.profile.max_per)}
    body |= naming.asks if needs_keys else {"stored_fields": "_none_"}
    response = yield from session.search(SubSearch(body | job.view.part(*CONTEXT)))
    return scored_hits(naming, response) if needs_keys else dict(enumerate(response["hits"]["hits"]))


def _within_limits(candidates: Candidates, keys: Iterable[DocKey], limits: Mapping[str, int]) -> list[DocKey]:
    """Keeps the first few documents of each value. One that lacks a field is not limited by it."""
    kept, counts = [], Counter[tuple[str, Hashable]]()
    for key in keys:
        groups = [(name, value) for name in limits if (value := candidates.group_of(key, name)) is not None]
        if all(counts[group] < limits[group[0]] for group in groups):
            counts.update(groups)
            kept.append(key)
    return kept


def page_spec(job: Job, trips: Trips, results: ResultSet) -> PageSpec:
    """Returns what is left to ask of the cluster, to show the set as the caller wants it."""
    view, end = job.view, job.view.start + job.view.size
    matches = (key for leg in results.unbounded_legs for key in leg.hits)
    all_are_listed = results.legs_returned_all and all(key in results.listed for key in matches)
    if trips.may_pick_page and (not view.size or end <= len(results.listed) or (all_are_listed and end <= 10_000)):
        within = None if results.unbounded_legs else results.candidates.naming.select(results.listed)
        spec = replace(_matches(job, results), within=within, count=results.count)
        return paged(job, spec, list(results.listed), view.size)
    return callers_request(job, results, trips.order_matters, trips.on_text_scale, trips.min_fused_score is None)


def callers_request(
    job: Job, results: ResultSet, order_matters: bool, on_text_scale: bool, applies_min_score: bool
) -> PageSpec:
    """Returns the last trip in which the cluster runs the caller's request, with the set in the text's place."""
    search, candidates, others = job.search, results.candidates, results.further_matches(job)
    if order_matters:
        scores, others_boost = scaled(job, results, on_text_scale)
        listed = {"bool": {"must": candidates.naming.with_scores(scores), "filter": candidates.allowed}}
        unlisted = {"bool": {"must": others, "must_not": candidates.naming.select(scores), "boost": others_boost}}
        query = any_of([listed, unlisted]) if results.unbounded_legs else listed
    else:
        query = any_of([candidates.pick(results.listed), others])
    if search.annotates:
        query = {"bool": {"must": query, "should": all_of(results.annotations(job))}}
    if by_meaning := candidates.by_meaning(job):  # for a scroll's later pages, which the cluster serves alone
        named = {"bool": {"filter": candidates.naming.select(by_meaning), "_name": MEANING}}
        query = {"bool": {"must": query, "should": named}}
    if search.boosts:
        neighbours = [candidates.found_by(leg) for leg in candidates.working if leg.spec.is_vector]
        query = search.boosts.around(query, exempt=any_of(neighbours) if search.boosts_of_leg else None)
    if search.annotates:  # a filter of the legs' stands around them too, but the engines take its inner hits only once
        query = without_inner_hits(query, repeats_only=True)
    body = job.view.part("from", "sort", "search_after", "rescore", "track_scores", *["min_score"] * applies_min_score)
    body |= {"query": query, "size": job.view.size}
    return replace(_matches(job, results), collapses=True, paged_by_cluster=body)


def _matches(job: Job, results: ResultSet) -> PageSpec:
    highlighted: Json = {}
    if "highlight" in job.view.features:
        highlighted = words_to_highlight([*(leg.spec for leg in results.candidates.working), *results.rescoring])
        highlighted = without_inner_hits(job.search.boosts.around(highlighted)) if job.search.boosts else highlighted
    return PageSpec(results.annotations(job), highlighted)


def scaled(job: Job, results: "ResultSet", on_text_scale: bool) -> tuple[dict[DocKey, float], float]:
    """Returns the scores for the list, and the boost that keeps other lexical matches below it."""
    fused, candidates, returned_all = results.listed, results.candidates, results.legs_returned_all
    lexical = [leg.ranked().scores for leg in candidates.working if not leg.spec.is_vector]
    top = max(next(iter(fused.values()), 0.0), 2 * _NEARLY_ZERO)
    least, others_boost = _NEARLY_ZERO, _NEGLIGIBLE
    if on_text_scale:
        # The text scores all its other hits 0. Just below a few close matches, any boost would lift a neighbour.
        falls = returned_all and not job.view.needs_scale
        own = lexical[0] if lexical and any(lexical[0].values()) else {}
        scores, others_boost = _dealt(fused, own, falls) if own else _from_one_down(fused, top, falls), 1.0
        if own and _boosts_are_mild(job, own):
            deeper = {key for leg in candidates.working for key in leg.marked if results.unbounded_legs} - own.keys()
            scores = _equal_where_words_are(scores, own, deeper, returned_all)
        scores = _nudged(scores)
    else:
        if job.search.boosts:
            least = top * _LEAST_SHARE
            others_boost = 0.999 * least / max(least, sum(min(each.values(), default=0.0) for each in lexical))
        scores = {key: max(score, least) for key, score in fused.items()}
    # Hits that tie are told apart by their places in the list, unless the request has a sort key for that.
    pairs = pairwise(map(fused.__getitem__, scores)) if job.view.breaks_ties else ()
    return descending(scores, [math.isclose(*pair, rel_tol=1e-7) for pair in pairs]), others_boost


def _from_one_down(fused: Scores, top: float, falls: bool) -> dict[DocKey, float]:
    """Returns the scores for a text that no document matches."""
    low = _LEAST_SHARE if falls else 0.5
    return {key: low + (1 - low) * max(score, 0.0) / top for key, score in fused.items()}


def _dealt(fused: Scores, own: Scores, falls: bool) -> dict[DocKey, float]:
    """Gives the first match in the fused order the best text score, and so on. Any other hit gets the next match's."""
    levels = sorted(own.values(), reverse=True)
    least, dealt, matches, of_last = levels[0] * _LEAST_SHARE, {}, 0, 0.0
    for key, score in fused.items():
        level = levels[min(matches, len(levels) - 1)]
        if key in own:
            matches, of_last = matches + 1, score
        elif falls and matches == len(levels) and of_last > 0:
            level *= score / of_last
        dealt[key] = max(level, least, 0.0 if falls else above(levels[-1]))
    return dealt


def _boosts_are_mild(job: Job, own: Scores) -> bool:
    """Tells whether the fused order could outweigh a boost. It cannot outweigh a pin or a burial."""
    spread = max(own.values()) / max(min(own.values()), max(own.values()) * _LEAST_SHARE)
    return "rescore" in job.view.features or bool(job.search.boosts and job.search.boosts.least_factor <= 2 * spread)


def _equal_where_words_are(dealt: Scores, own: Scores, deeper: set[DocKey], returned_all: bool) -> dict[DocKey, float]:
    """Gives the matches that the text scores alike one score, so that the caller's boosts decide between them.

    `deeper` are matches beyond the lexical leg's list. They may equal some that are not fused, and are left out.
    """
    alike = defaultdict(list)
    for key in dealt.keys() & own.keys():
        alike[own[key]].append(key)
    if len(set(own.values())) == len(own):
        return dict(dealt)
    scores = {key: score for key, score in dealt.items() if key not in deeper}
    for score, keys in alike.items():
        may_have_more = not returned_all and score == min(alike)
        scores |= dict.fromkeys(keys, above(score) if may_have_more else fmean(dealt[key] for key in keys))
    return dict(sorted(scores.items(), key=lambda pair: -pair[1]))


def _nudged(scores: Scores) -> dict[DocKey, float]:
    """Sets equal scores apart by enough that their order survives a boost that adds the same to each."""
    nudged: dict[DocKey, float] = {}
    for score, run in groupby(scores, scores.__getitem__):
        keys = list(run)
        nudged |= {key: score * (1 + _NUDGE * (len(keys) - place) / len(keys)) for place, key in enumerate(keys, 1)}
    return nudged
