"""Turns a leg of the request into a search for this cluster."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, Self

from msgspec import Struct, structs

from esfusion.engines import knn
from esfusion.engines.documents import Naming
from esfusion.engines.mappings import nested_path
from esfusion.engines.memory import UNTIL_REFRESH, Fact
from esfusion.engines.quirks import Quirk, quirks_of
from esfusion.engines.restrictions import restrictions
from esfusion.search.job import Job
from esfusion.search.session import SubSearch
from esfusion.syntax.pinned import without_pinned
from esfusion.syntax.queries import (
    VECTOR_QUERIES,
    at_least,
    clause,
    is_vector,
    joins,
    without_clauses_on,
    without_inner_hits,
)
from esfusion.syntax.tree import Leg, as_list, as_object
from esfusion.wire import Json, Plan

_NESTED_PATH = Fact[str | None]("nested path", UNTIL_REFRESH)


class LegSpec(Struct, frozen=True, eq=False):
    """A leg as this cluster runs it."""

    leg: Leg
    name: str
    size: int
    query: Json  # in the cluster's dialect, with its filters
    section: Json | None  # the same as a top-level `knn`, if it runs as that
    restrictions: Sequence[Json]  # the filters that its hits have passed
    is_vector: bool
    matches_only_its_hits: bool  # and not all that its query would match in another search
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
    source: Any = None  # the `_source` option for those

    def but(self, **changes: Any) -> Self:
        """Returns a copy with these changes. A search makes many, and a dataclass takes ten times as long over each."""
        return structs.replace(self, **changes)

    def to_searches(self, job: Job, naming: Naming) -> list[SubSearch]:
        """Returns the search for the hits that the leg fetches, and the one for those that it only names."""
        if not self.fetches:
            return [self.to_search(job, naming)]
        source = {} if self.source is None else {"_source": self.source}
        whole = self._search(job, {"size": self.fetches, **source, **naming.asks_stamps})._replace(
            sources_for="esfusion"
        )
        rest = {"from": self.fetches, "size": self.size - self.fetches, "track_total_hits": False, **naming.asks}
        return [whole, self._search(job, rest)] if self.size > self.fetches else [whole]

    def to_search(self, job: Job, naming: Naming) -> SubSearch:
        """Returns the search for the names and scores of all the leg's hits."""
        return self._search(job, naming.asks)

    def _search(self, job: Job, asks: Mapping[str, Any]) -> SubSearch:
        body: Json = {"size": self.size, "track_total_hits": self.counts_up_to}
        if self.section:
            body |= {"knn": self.section, "min_score": self.min_score}
        else:
            # Document-level security adds to the score that the body's own `min_score` would see.
            body["query"] = at_least(
                without_inner_hits(self.query) if job.annotates_hits else self.query, self.min_score
            )
        body |= job.inherit(*self.inherits, "explain")
        body |= asks
        body |= {"post_filter": self.post_filter, "rescore": self.rescore}
        if self.sort:
            body |= {"sort": self.sort, "track_scores": True}
        if self.collapse_on is not None:
            body["collapse"] = {"field": self.collapse_on}
        if self.group_fields:
            body["docvalue_fields"] = list(self.group_fields)
        # Elasticsearch refuses a `search_type` beside a `knn` section.
        params = {"search_type": None} if self.section else {}
        stated = {key: value for key, value in body.items() if value is not None}
        return SubSearch(stated, params)


def group_fields(job: Job) -> list[str]:
    """Returns the fields by which esfusion itself groups the hits."""
    if job.profile.mode == "compat":
        return [job.body["collapse"]["field"]] if "collapse" in job.body else []
    return list(job.profile.most_per_value)


def prepare_leg(
    job: Job, leg: Leg, name: str, size: int, *, deepen: bool = False, prefilter: bool = False
) -> Plan[LegSpec]:
    """Returns the leg in the cluster's dialect, with its filters in place.

    `deepen` raises a vector leg's k to `size`. `prefilter` puts its filters inside the vector search, as a `knn`
    section always has them.
    """
    engine, facts = job.target.engine, job.target.facts
    query = leg.query if leg.section else knn.with_k(without_pinned(leg.query), size or job.search.size())
    quirks = quirks_of(facts, query)
    vector = is_vector(query) and Quirk.SPARSE not in quirks
    prefilter = vector and (prefilter or leg.section) and Quirk.NO_FILTER not in quirks and not joins(query)
    filters = list(leg.filters)
    if deepen and vector:
        query, size = knn.deepened(query, size)

    section = None
    if leg.section:
        spec: Json = {"k": size} | {key: value for key, value in query["knn"].items() if key != "inner_hits"}
        size = min(size, spec["k"])
        if engine.has_knn_section:
            section = spec | {"filter": filters} if filters else spec
        query, filters = yield from _section_as_query(job, spec, filters, query["knn"].get("inner_hits"))

    query = yield from engine.translate(query, facts, job.params)
    if Quirk.NO_BEAM in quirks:
        query = knn.without_beam(query)
    if filters and prefilter:
        query = engine.prefilter(query, filters)
        if clause(query)[0] in VECTOR_QUERIES:  # inside anything else, it may not apply them to the whole document
            filters = []
    if filters:
        query = {"bool": {"must": query, "filter": filters}}

    # Such a clause takes its k from the size of whatever search it is in, so no later trip can repeat it.
    dense_fields = yield from engine.dense_text_fields(query, facts, job.params)
    collapse = as_object(leg.options.get("collapse", {}), "collapse")
    return LegSpec(
        leg=leg,
        name=name,
        size=size,
        query=query,
        section=section,
        restrictions=restrictions(without_clauses_on(query, dense_fields)),
        is_vector=vector,
        matches_only_its_hits=leg.section or (deepen and vector) or bool(dense_fields),
        quirks=quirks,
        dense_field=None if Quirk.SPARSE in quirks or joins(query) else next(iter(knn.vector_fields(query)), None),
        sort=as_list(leg.options.get("sort")),
        collapse_on=str(collapse.get("field")) if "collapse" in leg.options else None,
    )


def _section_as_query(job: Job, spec: Json, filters: list[Any], inner_hits: Any) -> Plan[tuple[Json, list[Any]]]:
    """Returns a `knn` section as a query, which must name its `nested` object, and the filters left for the parent."""
    field, path = spec["field"], None
    if "." in field:
        path = yield from job.target.facts.recall(_NESTED_PATH, nested_path(job.target.name, job.params, field), field)
    if not path:
        return {"knn": spec}, filters
    on_chunks = [each for each in filters if knn.reads_chunks(each, [path])]
    nested = {"path": path, "query": {"knn": spec | {"filter": on_chunks} if on_chunks else spec}, "score_mode": "max"}
    if inner_hits is not None:
        nested["inner_hits"] = inner_hits
    return {"nested": nested}, [each for each in filters if each not in on_chunks]
