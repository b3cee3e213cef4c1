"""The first trip: runs the legs, and holds what they found."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

from esfusion.engines.documents import DocKey, Naming
from esfusion.engines.restrictions import any_leg_allows
from esfusion.errors import EsfusionError
from esfusion.ranking.lists import ANOTHER_COPY, Ranked
from esfusion.search.consistency import check_shards, hits_by_key
from esfusion.search.health import as_search_error
from esfusion.search.job import Job
from esfusion.search.report import leg_report
from esfusion.search.retrieval.legs import LegSpec
from esfusion.search.session import Session
from esfusion.syntax.queries import VECTOR_QUERIES, all_of, any_of, at_least, rewrite, without_inner_hits
from esfusion.syntax.tree import Leg
from esfusion.wire import Json, Plan, Refused, Reply, dumps

Failures = Sequence[tuple[LegSpec, Reply]]


@dataclass(frozen=True, slots=True, eq=False)
class LegResult:
    spec: LegSpec
    hits: Mapping[DocKey, Json] = field(default_factory=dict)  # best first
    total: Json | None = None  # of its matches, if it counted them
    failed: bool = False

    def ranked(self) -> Ranked:
        def explain(key: DocKey) -> Json:
            return dict(self.hits.get(key, {}).get("_explanation", ANOTHER_COPY))

        return Ranked(self.spec.name, {key: hit["_score"] or 0.0 for key, hit in self.hits.items()}, explain)


@dataclass(frozen=True)
class Candidates:
    """The legs' hits, and the queries by which later trips find them again."""

    naming: Naming
    legs: Sequence[LegResult]
    later_hits: Mapping[DocKey, Json] = field(default_factory=dict)  # beyond the legs' depth, or below a cut-off

    @cached_property
    def hits(self) -> Mapping[DocKey, Json]:
        """One hit for each document, with its stamp and its values of the group fields."""
        hits = dict(self.later_hits)
        for leg in reversed(self.legs):
            hits.update(leg.hits)
        return hits

    @cached_property
    def working(self) -> list[LegResult]:
        return [leg for leg in self.legs if not leg.failed]

    @cached_property
    def allowed(self) -> list[Json]:
        """The caller's filters, which every later trip repeats."""
        return any_leg_allows([leg.spec.restrictions for leg in self.working])

    def of(self, leg: Leg) -> LegResult | None:
        return next((result for result in self.legs if result.spec.leg is leg), None)

    def with_hits(self, hits: Mapping[DocKey, Json]) -> "Candidates":
        return replace(self, later_hits={**hits, **self.later_hits})

    def pick(self, keys: Iterable[DocKey]) -> Json:
        """Returns a query for these documents, for as long as they pass the caller's filters."""
        return all_of(self.naming.select(keys), *self.allowed)

    def found_by(self, leg: LegResult) -> Json:
        """Returns a query for one leg's hits, for as long as they pass that leg's filters."""
        return all_of(self.naming.select(leg.hits), *leg.spec.restrictions)

    def group_of(self, key: DocKey, field_name: str) -> Hashable:
        """Returns a candidate's value of a group field, or None."""
        values = self.hits.get(key, {}).get("fields", {}).get(field_name)
        if values and isinstance(values[0], list | dict):
            raise EsfusionError(f"hits cannot be grouped by [{field_name}]; name a keyword or numeric field")
        return values[0] if values else None

    def matches_of(self, job: Job, leg: LegResult) -> Json:
        """Returns a query for all that one leg matches, which carries its names and inner hits."""
        spec = leg.spec
        if spec.matches_only_its_hits:
            query = self.found_by(leg)
            if job.annotates_hits and (spec.leg.name or _annotates(spec.query)):
                query = any_of([query, all_of(query, spec.query)])
        elif job.profile.mode == "compat":  # there, a threshold only cuts the list that is fused
            query = spec.query
        else:
            query = at_least(spec.query, spec.min_score)
        return {"bool": {"must": query, "_name": spec.leg.name}} if spec.leg.name else query

    def match_set(self, job: Job) -> Json:
        """Returns a query for every document that the search matches."""
        clauses = [self.matches_of(job, leg) for leg in self.working]
        if job.annotates_hits:  # legs can share a filter, but the engines take its inner hits only once
            clauses = without_inner_hits(clauses, repeats_only=True)
        name = job.search.root.name
        return {"bool": {"must": any_of(clauses), "_name": name}} if name else any_of(clauses)


def words_to_highlight(legs: Iterable[LegSpec]) -> Json:
    """Returns the legs' queries without their vector searches."""
    queries = without_inner_hits([leg.query for leg in legs])
    return any_of(rewrite(queries, lambda kind, _: {"match_all": {}} if kind in VECTOR_QUERIES else None))


def _annotates(query: Json) -> bool:
    written = dumps(query)
    return b'"_name"' in written or b'"inner_hits"' in written


def retrieve(
    session: Session, specs: Sequence[LegSpec], naming: Naming, as_error: Callable[[Failures], Reply] | None = None
) -> Plan[Candidates]:
    """Runs the legs in one round trip. `as_error` words the error if some of them fail."""
    searches = [spec.to_searches(session.job, naming) for spec in specs]
    sent = iter((yield from session.send(list(chain(*searches)), fail_apart=session.health.may_degrade)))
    legs, failures, reports = [], [], []
    for spec, asked in zip(specs, searches, strict=True):
        replies = list(islice(sent, len(asked)))
        if failed := [reply for reply in replies if not reply.ok]:
            failures.append((spec, failed[0]))
        legs.append(LegResult(spec, failed=True) if failed else _result(session, spec, naming, replies))
        reports.append(leg_report(spec.is_vector, failed or replies, legs[-1].hits.keys()))
    session.report.note_legs(reports)
    fail_legs(session, failures, len(specs), as_error)
    return Candidates(naming, legs)


def _result(session: Session, spec: LegSpec, naming: Naming, replies: Sequence[Reply]) -> LegResult:
    first, *others = (session.health.accept(reply, spec.name) for reply in replies)
    check_shards(session, first["_shards"]["total"])
    hits = scored_hits(naming, first)
    for response in others:
        # An approximate search can differ a little when it is run twice. The hits that were fetched stay ahead.
        lowest = math.inf if spec.sort else min((hit["_score"] or 0.0 for hit in hits.values()), default=math.inf)
        for key, hit in scored_hits(naming, response).items():
            hits.setdefault(key, hit if (hit["_score"] or 0.0) <= lowest else hit | {"_score": lowest})
    return LegResult(spec, hits, first["hits"].get("total"))


def fail_legs(
    session: Session, failures: Failures, of_legs: int, as_error: Callable[[Failures], Reply] | None = None
) -> None:
    """Ends the search because of these legs, unless some are left and the profile lets it go on with those."""
    if failures and (len(failures) == of_legs or not session.health.may_degrade):
        raise Refused(as_error(failures) if as_error else as_search_error(failures[0][1]))
    for spec, reply in failures:
        session.health.fail_leg(spec.name, reply)


def scored_hits(naming: Naming, response: Json) -> dict[DocKey, Json]:
    """Returns the hits of a search whose scores will be fused."""
    hits = hits_by_key(naming, response)
    for hit in hits.values():
        if type(hit.get("_score")) is str:  # which is how the engines write one that is not finite
            raise EsfusionError(f"a hit's score is {hit['_score']}, which cannot be fused; lower the query's boosts")
    return hits
