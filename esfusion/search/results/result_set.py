"""The one set of documents that every view of a search shows, and the clause that stands for it."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from esfusion.config.profile import MAX_DEPTH
from esfusion.engines.documents import DocKey
from esfusion.ranking.lists import Ranked
from esfusion.search import totals
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.retrieval.candidates import Candidates, LegResult, scored_hits
from esfusion.search.retrieval.legs import LegSpec, group_fields
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import all_of, any_of, without_inner_hits
from esfusion.wire import Json, Plan


@dataclass(frozen=True, slots=True)
class ResultSet:
    candidates: Candidates
    ranked: Ranked
    listed: Mapping[DocKey, float]  # in order: the fused list, and at 0 the other documents that are known by name
    is_closed: bool  # no lexical matches follow those
    rescoring: Sequence[LegSpec] = ()  # a cascade's other legs. They add no documents, only names and highlights
    total: Json | None = None  # if the matches after the list were counted, and cannot be shown

    @property
    def open_legs(self) -> list[LegResult]:
        """The legs whose further matches follow the list."""
        return [] if self.is_closed else _open_ended(self.candidates)

    def fused_clause(self, job: Job, scores: Mapping[DocKey, float] | None, others_boost: float = 1.0) -> Json:
        """Returns the query for the set. It gives the listed documents these scores, and the others their own."""
        candidates, naming = self.candidates, self.candidates.naming
        others = without_inner_hits([candidates.matches_of(job, leg) for leg in self.open_legs])
        if scores is None:
            query = any_of([candidates.pick(self.listed), *others])
        else:
            listed = {"bool": {"must": naming.with_scores(scores), "filter": candidates.allowed}}
            unlisted = {"bool": {"must": any_of(others), "must_not": naming.select(scores), "boost": others_boost}}
            query = any_of([listed, unlisted]) if others else listed
        if not job.annotates_hits:
            return query
        return {"bool": {"must": query, "should": all_of(self.annotations(job))}}

    def annotations(self, job: Job) -> Json:
        """Returns a query for all that the legs match, which carries their names and inner hits."""
        rescored = [all_of(self.candidates.pick(self.listed), leg.query) for leg in self.rescoring]
        matches = self.candidates.match_set(job)
        return any_of([matches, *rescored]) if rescored and job.annotates_hits else matches


def listed_only(candidates: Candidates, ranked: Ranked, rescoring: Sequence[LegSpec] = ()) -> ResultSet:
    """Returns the set of a search that ends with its fused list."""
    return ResultSet(candidates, ranked, ranked.scores, is_closed=True, rescoring=rescoring)


def result_set(
    session: Session, candidates: Candidates, ranked: Ranked, ends: bool, rescoring: Sequence[LegSpec], shown: float
) -> Plan[ResultSet]:
    """Returns every lexical match and every kNN candidate, or with `ends` only the fused list.

    `shown` is how far down the list the response reaches.
    """
    job, listed = session.job, ranked.scores
    if not ends:  # neighbours that fusion left out keep their order
        closed = (leg.hits for leg in candidates.working if leg.spec.matches_only_its_hits)
        listed = listed | {key: 0.0 for hits in closed for key in hits if key not in listed}
    if not (limits := job.profile.most_per_value):
        return ResultSet(candidates, ranked, listed, ends, rescoring)

    # The cluster can only collapse to one hit, and would merge the documents that lack the field.
    kept = {key: listed[key] for key in _within_limits(candidates, listed, limits)}
    if ends:
        return ResultSet(candidates, ranked, kept, True, rescoring)
    needs_names = shown > len(kept)
    further = yield from _further_matches(session, candidates, listed, needs_names)
    everyone = candidates.with_hits(further)
    whole = _within_limits(everyone, [*listed, *further], limits)
    if needs_names:
        return ResultSet(everyone, ranked, {key: listed.get(key, 0.0) for key in whole}, True, rescoring)
    return ResultSet(candidates, ranked, kept, False, rescoring, totals.capped(job, len(whole)))


def _open_ended(candidates: Candidates) -> list[LegResult]:
    return [leg for leg in candidates.working if not leg.spec.matches_only_its_hits]


def _further_matches(
    session: Session, candidates: Candidates, listed: Collection[DocKey], needs_names: bool
) -> Plan[Mapping[DocKey, Json]]:
    """Returns the group values of the lexical matches after the list, best first, as far as a page can reach.

    Reading their ids is most of the cost, so matches that are only counted get numbers instead.
    """
    job, legs = session.job, _open_ended(candidates)
    if all(len(leg.hits) < leg.spec.size and not leg.spec.collapse_on for leg in legs):
        return {key: hit for leg in legs for key, hit in leg.hits.items() if key not in listed}
    matches = any_of(without_inner_hits([candidates.matches_of(job, leg) for leg in legs]))
    body: Json = {"query": {"bool": {"must": matches, "must_not": candidates.naming.select(listed)}}}
    body |= {"size": MAX_DEPTH, "track_total_hits": False, "docvalue_fields": group_fields(job)}
    body |= candidates.naming.asks if needs_names else {"stored_fields": "_none_"}
    response = yield from session.search(SubSearch(body | job.inherit(*EVERY_SEARCH)))
    if needs_names:
        return scored_hits(candidates.naming, response)
    return {(place,): hit for place, hit in enumerate(response["hits"]["hits"])}


def _within_limits(candidates: Candidates, keys: Iterable[DocKey], limits: Mapping[str, int]) -> list[DocKey]:
    """Keeps the first few documents of each value. One that lacks a field is not limited by it."""
    kept, counts = [], Counter[tuple[str, Hashable]]()
    for key in keys:
        groups = [(name, value) for name in limits if (value := candidates.group_of(key, name)) is not None]
        if all(counts[group] < limits[group[0]] for group in groups):
            counts.update(groups)
            kept.append(key)
    return kept
