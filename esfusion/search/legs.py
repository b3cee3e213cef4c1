"""The first trip: each leg as this cluster runs it, and the candidates that the legs find."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

from msgspec import Struct, structs

from esfusion.engines import knn
from esfusion.engines.documents import BY_ID, DocKey, Naming, any_leg_allows, restrictions
from esfusion.engines.identify import Quirk
from esfusion.errors import EsfusionError
from esfusion.ranking.fuse import ANOTHER_COPY, Ranked
from esfusion.request import queries
from esfusion.request.pinned import without_pinned
from esfusion.request.queries import VECTOR_QUERIES, all_of, any_of, at_least, without_inner_hits
from esfusion.request.search import Leg, Nearest
from esfusion.request.view import CONTEXT
from esfusion.responses import with_source_opened
from esfusion.search.neighbours import Neighbours
from esfusion.search.report import LegReport
from esfusion.search.session import Attempt, Job, Session, Stale, SubSearch, as_search_error, scored_hits
from esfusion.wire import Json, Plan, Refused, Reply

_MATCHED = "esfusion:matched"


class LegSpec(Struct, frozen=True, eq=False):
    """A leg as this cluster runs it."""

    leg: Leg
    name: str
    size: int
    query: Json  # in the cluster's dialect, with its filters
    section: Json | None  # the same as a top-level `knn`, if it runs as that
    restrictions: Sequence[Json]  # the filters that its hits have passed
    is_vector: bool
    is_top_k: bool  # it matches only its hits, and not all that its query would match in another search
    quirks: Set[Quirk]
    dense_field: str | None  # whose vectors its hits' own sources hold
    sort: Sequence[Any] = ()
    collapse_on: str | None = None
    min_score: float | None = None
    post_filter: Json | None = None
    rescore: Any = None
    counts_up_to: bool | int = False
    inherits: Sequence[str] = ("pit",)  # parts of the caller's body
    group_fields: Sequence[str] = ()  # whose values each hit must tell
    fetches: int = 0  # how many of its best hits it brings whole
    source: Any = True  # the `_source` option for those
    only_rescores: bool = False  # in a cascade, it retrieves nothing
    nearest: Nearest | None = None  # if its vectors are in a vector index. `query` is then only its filters

    def but(self, **changes: Any) -> Self:
        """Returns a copy with these changes. A search makes many, and a dataclass takes ten times as long over each."""
        return structs.replace(self, **changes)

    def searches(self, job: Job, naming: Naming) -> list[SubSearch]:
        """Returns the search for the hits that the leg fetches, and the one for those that it only names."""
        if self.nearest:
            return []
        query = without_inner_hits(self.query) if "inner_hits" in self.leg.keys else self.query
        # Document-level security adds to the score that the body's own `min_score` would see.
        as_section: Json = {"knn": self.section, "min_score": self.min_score}
        body = as_section if self.section else {"query": at_least(query, self.min_score)}
        body |= {"size": self.size, "track_total_hits": self.counts_up_to, **job.view.part(*self.inherits, "explain")}
        body |= {"post_filter": self.post_filter, "rescore": self.rescore, "docvalue_fields": self.group_fields or None}
        if self.sort:
            body |= {"sort": self.sort, "track_scores": True}
        if self.collapse_on is not None:
            body["collapse"] = {"field": self.collapse_on}
        body = {key: value for key, value in body.items() if value is not None}
        params = {"search_type": None} if self.section else {}  # which Elasticsearch refuses beside a `knn` section
        if not self.fetches:
            return [SubSearch(body | dict(naming.asks), params)]
        source = {} if self.source is True else {"_source": self.source}
        whole = SubSearch(body | {"size": self.fetches, **source, **naming.asks_stamps}, params, "esfusion")
        rest = {"from": self.fetches, "size": self.size - self.fetches, "track_total_hits": False, **naming.asks}
        return [whole, SubSearch(body | rest, params)] if self.size > self.fetches else [whole]


def prepare_leg(
    job: Job, attempt: Attempt, leg: Leg, size: int, *, deepen: bool = False, prefilter: bool = False
) -> LegSpec:
    """Returns the leg in the cluster's dialect, with its filters in place.

    `deepen` raises a vector leg's k to `size`. `prefilter` puts its filters inside the vector search, as a `knn`
    section always has them.
    """
    if leg.nearest and leg.nearest.field in job.index.vector_indices:
        return _in_vector_index(job, leg, leg.nearest, size, deepen)
    engine, filters, section = job.index.engine, list(leg.filters), None
    quirks = {quirk for name in leg.vector_fields for quirk in attempt.quirks.get(name, ())}
    is_vector, joins = leg.is_vector and Quirk.SPARSE not in quirks, queries.joins(leg.query)
    query = without_pinned(leg.query) if "pinned" in leg.keys else leg.query
    query = query if leg.section else knn.with_k(query, size or job.view.size)
    if deepen and is_vector:
        query, size = knn.deepened(query, size)
    if leg.section:
        spec: Json = {"k": size} | {key: value for key, value in query["knn"].items() if key != "inner_hits"}
        size = min(size, spec["k"])
        if engine.has_knn_section:
            section = spec | {"filter": filters} if filters else spec
        query, filters = _section_as_query(job, spec, filters, query["knn"].get("inner_hits"))

    query = engine.translate(query, job.index.spaces)
    if Quirk.NO_BEAM in quirks:
        query = knn.without_beam(query)
    if filters and is_vector and (prefilter or leg.section) and Quirk.NO_FILTER not in quirks and not joins:
        query = engine.prefilter(query, filters)
        if queries.clause(query)[0] in VECTOR_QUERIES:  # inside anything else, it may not hold for the whole document
            filters = []
    if filters:
        query = {"bool": {"must": query, "filter": filters}}

    # Such a clause takes its k from the size of whatever search it is in, so no later trip can repeat it.
    dense_text = job.index.dense_text and job.index.dense_text & queries.text_fields(query)
    collapse = queries.as_object(leg.options.get("collapse", {}), "collapse")
    return LegSpec(
        leg=leg,
        name=job.search.names.get(leg, ""),
        size=size,
        query=query,
        section=section,
        restrictions=restrictions(queries.without_clauses_on(query, dense_text)),
        is_vector=is_vector,
        is_top_k=leg.section or (deepen and is_vector) or bool(dense_text),
        quirks=quirks,
        dense_field=None if Quirk.SPARSE in quirks or joins else next(iter(leg.vector_fields), None),
        sort=queries.as_list(leg.options.get("sort")),
        collapse_on=str(collapse.get("field")) if "collapse" in leg.options else None,
    )


def _in_vector_index(job: Job, leg: Leg, nearest: Nearest, size: int, deepen: bool) -> LegSpec:
    size, k = size or job.view.size, nearest.k or size or job.view.size
    filters = [job.index.engine.translate(each, job.index.spaces) for each in nearest.filters]
    query = {"bool": {"filter": filters or [{"match_all": {}}]} | ({"_name": nearest.name} if nearest.name else {})}
    name, size = job.search.names.get(leg, ""), max(size, k) if deepen else min(size, k)
    return LegSpec(
        *(leg, name, size, query, None, restrictions(query)),
        is_vector=True,
        is_top_k=True,
        quirks=set(),
        dense_field=nearest.field,
        nearest=nearest,
    )


def _section_as_query(job: Job, spec: Json, filters: list[Any], inner_hits: Any) -> tuple[Json, list[Any]]:
    """Returns a `knn` section as a query, which must name its `nested` object, and the filters left for the parent."""
    path = max((each for each in job.index.fields.nested if spec["field"].startswith(f"{each}.")), default=None)
    if not path:
        return {"knn": spec}, filters
    on_chunks = [each for each in filters if knn.reads_chunks(each, [path])]
    nested = {"path": path, "query": {"knn": spec | {"filter": on_chunks} if on_chunks else spec}, "score_mode": "max"}
    if inner_hits is not None:
        nested["inner_hits"] = inner_hits
    return {"nested": nested}, [each for each in filters if each not in on_chunks]


def with_counting(job: Job, legs: Sequence[LegSpec]) -> list[LegSpec]:
    """Returns the legs so that they tell the total, if only one of them has more matches than it returns.

    That one counts its own, and the others mark the hits that it has counted.
    """
    unbounded, limit = [leg for leg in legs if not leg.is_top_k], job.view.counts_up_to
    counter = unbounded[0] if len(unbounded) == 1 and limit is not False else None
    # Marks are scored by one shard's statistics and the leg may not be, so they cannot apply its threshold.
    if not counter or counter.rescore or counter.collapse_on or counter.min_score is not None:
        return list(legs)
    return [leg.but(counts_up_to=limit) if leg is counter else marking(leg, counter) for leg in legs]


def marking(leg: LegSpec, other: LegSpec) -> LegSpec:
    """Gives a leg a filter that lets every hit pass, and marks those that the other leg matches too."""
    mark = {"bool": {"filter": without_inner_hits(other.query), "_name": _MATCHED}}
    return leg.but(post_filter={"bool": {"filter": {"match_all": {}}, "should": mark}})


@dataclass(frozen=True, slots=True, eq=False)
class LegResult:
    spec: LegSpec
    hits: Mapping[DocKey, Json] = field(default_factory=dict)  # best first
    total: Json | None = None  # of its matches, if it counted them
    failed: bool = False

    @property
    def marked(self) -> set[DocKey]:
        return {key for key, hit in self.hits.items() if _MATCHED in hit.get("matched_queries", ())}

    def ranked(self) -> Ranked:
        def explain(key: DocKey) -> Json:
            return dict(self.hits.get(key, {}).get("_explanation", ANOTHER_COPY))

        return Ranked(self.spec.name, {key: hit["_score"] or 0.0 for key, hit in self.hits.items()}, explain)


@dataclass(frozen=True)
class Candidates:
    """The legs' hits, and the queries by which later trips find them again."""

    naming: Naming
    legs: Sequence[LegResult]
    allowed: Sequence[Json]  # the caller's filters, which every later trip repeats
    documents: Mapping[DocKey, Json] = field(default_factory=dict)  # the hits that have been fetched whole
    source: Any = True  # the `_source` option that they were fetched with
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

    def of(self, leg: Leg) -> LegResult | None:
        return next((result for result in self.legs if result.spec.leg is leg), None)

    def list_of(self, job: Job, leg: Leg) -> Ranked:
        """Returns a leg's list, which is empty if it only rescores."""
        result = self.of(leg)
        return result.ranked() if result else Ranked(job.search.names[leg], {}, lambda _: dict(ANOTHER_COPY))

    def with_hits(self, hits: Mapping[DocKey, Json]) -> "Candidates":
        return replace(self, later_hits={**hits, **self.later_hits})

    def pick(self, keys: Iterable[DocKey]) -> Json:
        """Returns a query for these documents, for as long as they pass the caller's filters."""
        return all_of(self.naming.select(keys), *self.allowed)

    def search_for(self, job: Job, keys: Collection[DocKey]) -> Json:
        """Returns a search that reads these documents. Every trip between the legs and the page starts from it."""
        return {"query": self.pick(keys), "size": len(keys), "track_total_hits": False, **job.view.part(*CONTEXT)}

    def source_of(self, key: DocKey) -> Json:
        """Returns a fetched document's source, whose values may still be bytes."""
        source: Json = self.documents.get(key, {}).get("_source") or {}
        return source

    def count(self) -> int | None:
        """Returns the number of matches, if one leg has counted its own and the others have marked theirs.

        If that leg stopped counting at the caller's limit, this is one more than the limit.
        """
        counter = next((leg for leg in self.legs if leg.total), None)
        if not (counter and counter.total) or len(self.working) < len(self.legs):
            return None
        others = {key for leg in self.legs for key in leg.hits.keys() - leg.marked} - counter.hits.keys()
        return int(counter.total["value"]) + (1 if counter.total["relation"] == "gte" else len(others))

    def by_meaning(self, job: Job) -> set[DocKey]:
        """Returns the hits of a text search's added leg that no word matches."""
        lexical, added = map(self.of, job.search.legs) if job.search.syntax == "text" else (None, None)
        if not (added and added.spec.post_filter):
            return set()
        return added.hits.keys() - added.marked - set(lexical.hits if lexical else ())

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
        if spec.is_top_k:
            query = self.found_by(leg)
            if spec.leg.annotates:
                query = any_of([query, all_of(query, spec.query)])
        elif job.profile.mode == "compat":  # there, a threshold only cuts the list that is fused
            query = spec.query
        else:
            query = at_least(spec.query, spec.min_score)
        return {"bool": {"must": query, "_name": spec.leg.name}} if spec.leg.name else query

    def match_set(self, job: Job) -> Json:
        """Returns a query for every document that the search matches."""
        clauses = [self.matches_of(job, leg) for leg in self.working]
        if job.search.annotates:  # legs can share a filter, but the engines take its inner hits only once
            clauses = without_inner_hits(clauses, repeats_only=True)
        name = job.search.root.name
        return {"bool": {"must": any_of(clauses), "_name": name}} if name else any_of(clauses)


Failures = Sequence[tuple[LegSpec, Reply]]


def run_legs(
    session: Session, specs: Sequence[LegSpec], naming: Naming, as_error: Callable[[Failures], Reply] | None = None
) -> Plan[Candidates]:
    """Runs the legs in one round trip, and then those that use a vector index. `as_error` words their error."""
    searches = [spec.searches(session.job, naming) for spec in specs]
    sent = iter((yield from session.send(list(chain(*searches)), fail_apart=session.health.may_degrade)))
    replies = {spec: list(islice(sent, len(asked))) for spec, asked in zip(specs, searches, strict=True)}
    lexical = next((each for spec, each in replies.items() if not spec.is_vector), [])
    for spec in specs:
        if spec.nearest:
            found = [hit for reply in lexical if reply.ok for hit in reply.body["hits"]["hits"]]
            replies[spec] = [(yield from Neighbours(session, spec).search(found))]
    failures = {spec: reply for spec in specs for reply in reversed(replies[spec]) if not reply.ok}
    if session.health.may_degrade and len(failures) > 1 and any(map(_has_marks, failures)):
        # One leg's query may have failed the others, which can answer without its marks.
        unmarked = [spec.but(counts_up_to=False, post_filter=None) for spec in specs]
        return (yield from run_legs(session, unmarked, naming, as_error))
    legs = [
        LegResult(spec, failed=True) if spec in failures else _result(session, spec, naming, replies[spec])
        for spec in specs
    ]
    session.report.legs = [leg_report(leg.spec, replies[leg.spec], leg.hits.keys(), leg.failed) for leg in legs]
    fail_legs(session, list(failures.items()), len(specs), as_error)

    fetching = [leg for leg in legs if leg.spec.fetches]
    fetched = (islice(leg.hits.items(), None if leg.spec.nearest else leg.spec.fetches) for leg in fetching)
    documents = {key: with_source_opened(hit) for key, hit in chain.from_iterable(fetched)}
    if not naming.is_id and len(BY_ID.by_key(list(documents.values()))) < len(documents):
        raise Stale  # one was written between two legs' searches, and has two sequence numbers
    allowed = any_leg_allows([leg.spec.restrictions for leg in legs if not leg.failed])
    return Candidates(naming, legs, allowed, documents, specs[0].source if documents else True)


def _has_marks(spec: LegSpec) -> bool:
    return _MATCHED in str(spec.post_filter)


def _result(session: Session, spec: LegSpec, naming: Naming, replies: Sequence[Reply]) -> LegResult:
    first, *others = (session.health.accept(reply, spec.name) for reply in replies)
    session.check_shards(first["_shards"]["total"])
    hits = scored_hits(naming, first)
    for response in others:
        # An approximate search can differ a little when it is run twice. The hits that were fetched stay ahead.
        lowest = math.inf if spec.sort else min((hit["_score"] or 0.0 for hit in hits.values()), default=math.inf)
        for key, hit in scored_hits(naming, response).items():
            hits.setdefault(key, hit if (hit["_score"] or 0.0) <= lowest else hit | {"_score": lowest})
    return LegResult(spec, hits, first["hits"].get("total"))


def leg_report(spec: LegSpec, replies: Sequence[Reply], found: Set[object], failed: bool) -> LegReport:
    answers = [reply.body for reply in replies if reply.ok]
    seconds = max((answer.get("took", 0) for answer in answers), default=0) / 1000
    hits = sum(len(answer["hits"]["hits"]) for answer in answers)
    return LegReport("knn" if spec.is_vector else "lexical", seconds, hits, found, failed)


def fail_legs(
    session: Session, failures: Failures, of_legs: int, as_error: Callable[[Failures], Reply] | None = None
) -> None:
    """Ends the search because of these legs, unless some are left and the profile lets it go on with those."""
    if failures and (len(failures) == of_legs or not session.health.may_degrade):
        raise Refused(as_error(failures) if as_error else as_search_error(failures[0][1]))
    for spec, reply in failures:
        session.health.fail_leg(spec.name, reply)
