"""Turns legs into searches for this cluster, and their replies into rankings."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from esfusion.engines import knn
from esfusion.engines.mappings import dense_text_fields, nested_path, space_type
from esfusion.engines.memory import SHORT, UNTIL_REFRESH, Fact
from esfusion.engines.quirks import Quirk, quirks_of
from esfusion.engines.restrictions import any_leg_allows, restrictions
from esfusion.errors import EsfusionError
from esfusion.fusion.ranking import Ranking
from esfusion.search.report import LegReport
from esfusion.search.session import Run, Search, error_reply
from esfusion.syntax.queries import (
    VECTOR_QUERIES,
    all_of,
    any_of,
    clause,
    find,
    is_vector,
    rewrite,
    text_fields,
    without_clauses_on,
    without_inner_hits,
)
from esfusion.syntax.tree import Compound, Leg, Node, as_list, as_object, nodes
from esfusion.wire import Json, Plan, Refused, Reply, dumps

T = TypeVar("T")

_NESTED_PATH = Fact[str | None]("nested path", UNTIL_REFRESH)
_SPACE_TYPE = Fact[str]("space type", UNTIL_REFRESH)
_DENSE_TEXT = Fact[frozenset[str]]("dense semantic_text fields", SHORT)

# Under `dedup_by`, a leg or a fusion may have found another copy than the one that is shown.
ANOTHER_COPY: Json = {"value": 0.0, "description": "another copy of this document", "details": []}


@dataclass(slots=True)
class Ranked:
    """What a leg or a fusion found."""

    name: str
    scores: dict[Hashable, float]  # best first
    # The engine's kind of explanation, if the request has `explain`. None for esfusion's own fusion.
    explain: Callable[[Hashable], Json] | None
    parts: Sequence["Part"] = ()


@dataclass(slots=True)
class Part:
    """One child of a fusion."""

    ranked: Ranked
    values: Ranking  # after ranks or a normalizer
    weight: float
    completed: Ranking = field(default_factory=dict)  # raw scores of documents that the child did not rank
    ranks: Sequence[int] | None = None  # if not 1, 2, 3 and so on
    _by_key: dict[Hashable, int] | None = field(default=None, init=False)

    def ranks_by_key(self) -> dict[Hashable, int]:
        if self._by_key is None:
            self._by_key = dict(zip(self.ranked.scores, self.ranks or count(1), strict=False))
        return self._by_key


@dataclass(slots=True, eq=False)
class Retrieval:
    """A leg as this cluster runs it."""

    leg: Leg
    name: str
    query: Json  # in the cluster's dialect, with its filters
    body: Json  # the search for its candidates
    by_hits: bool  # its part of the match set is the hits that it returned, not all that its query matches
    restrictions: list[Json]  # the filters that its hits have passed
    is_vector: bool
    quirks: set[Quirk]
    min_score: float | None = None
    hits: dict[Hashable, Json] = field(default_factory=dict)
    completed: dict[Hashable, Json] = field(default_factory=dict)  # hits for documents that it was asked about
    total: Json | None = None  # of its matches, if it counted them
    has_run: bool = False

    def cut_below(self, min_score: float) -> None:
        self.min_score = min_score
        if "query" in self.body:  # document-level security adds to the score that the body's `min_score` sees
            self.body["query"] = at_least(self.body["query"], min_score)
        else:
            self.body["min_score"] = min_score

    def ranked(self) -> Ranked:
        scores = {key: hit["_score"] or 0.0 for key, hit in self.hits.items()}
        return Ranked(self.name, scores, self._explanation)

    def report(self, replies: Sequence[Reply], failed: bool) -> LegReport:
        answers = [reply.body for reply in replies if reply.ok]
        seconds = max((each.get("took", 0) for each in answers), default=0) / 1000
        hits = sum(len(each["hits"]["hits"]) for each in answers)
        return LegReport("knn" if is_vector(self.leg.query) else "lexical", seconds, hits, self.hits.keys(), failed)

    def _explanation(self, key: Hashable) -> Json:
        return dict((self.hits.get(key) or self.completed.get(key) or {}).get("_explanation", ANOTHER_COPY))

    def _decorates(self) -> bool:
        text = dumps(self.query)
        return bool(self.leg.name) or b'"_name"' in text or b'"inner_hits"' in text

    def found(self, run: Run) -> Json:
        """Matches this leg's hits, for as long as they pass its filters."""
        return all_of(run.naming.select(self.hits), *self.restrictions)

    def matches(self, run: Run) -> list[Json]:
        """This leg's clauses of the match set. They carry its names, highlights and inner hits."""
        query = self.query
        if self.by_hits:
            found = self.found(run)
            if not (run.search.decorated and self._decorates()):
                return [found]
            query = {"bool": {"should": [found, all_of(found, query)]}}
        elif run.profile.mode != "compat":  # there, the fused list is all that shows
            query = at_least(query, self.min_score)
        return [{"bool": {"must": query, "_name": self.leg.name}} if self.leg.name else query]


def at_least(query: Json, min_score: float | None) -> Json:
    return query if min_score is None else {"function_score": {"query": query, "min_score": min_score}}


def match_set(run: Run, legs: Iterable[Retrieval]) -> list[Json]:
    """Clauses whose union is the match set."""
    clauses = [each for leg in working(run, legs) for each in leg.matches(run)]
    if run.search.decorated:  # legs can share a filter, but the engines take its inner hits only once
        clauses = without_inner_hits(clauses, repeats_only=True)
    if name := run.search.root.name:
        return [{"bool": {"must": any_of(clauses), "_name": name}}]
    return clauses


def working(run: Run, legs: Iterable[Retrieval]) -> list[Retrieval]:
    return [leg for leg in legs if leg.name not in run.failed_legs]


def highlighted(run: Run, legs: Iterable[Retrieval]) -> list[Json]:
    """The legs' queries without their vector searches."""
    queries = without_inner_hits([leg.query for leg in working(run, legs)])
    words: list[Json] = rewrite(queries, lambda kind, _: {"match_all": {}} if kind in VECTOR_QUERIES else None)
    return words


def ask_for_groups(run: Run, body: Json) -> None:
    """Has a search's hits tell their `collapse` and `dedup_by` values."""
    names = [run.search.body.get("collapse", {}).get("field"), run.profile.dedup_by]
    if any(names):
        body["docvalue_fields"] = [name for name in dict.fromkeys([*body.get("docvalue_fields", ()), *names]) if name]


def names_in(root: Node) -> dict[Node, str]:
    """What each node is called in `explain` and in errors: its `_name`, or else its kind. No two are alike."""
    names: dict[Node, str] = {}
    taken: dict[str, int] = {}  # with the last number that was put after each
    for node in nodes(root):
        if isinstance(node, Compound):
            base = node.name or node.kind
        else:
            base = node.name or ("knn" if is_vector(node.query) else "lexical")
        name, number = base, taken.get(base, 1)
        while name in taken:
            name = f"{base}_{(number := number + 1)}"
        names[node] = name
        taken |= {name: 1} | {base: number}
    return names


def prepare(
    run: Run, leg: Leg, name: str, size: int, *, deepen: bool = False, prefilter: bool = False, post_filter: Any = None
) -> Plan[Retrieval]:
    """`deepen` raises a vector leg's k to `size`. `prefilter` puts its filters inside the vector search."""
    query, filters = knn.with_k(leg.query, size or run.search.size()), list(leg.filters)
    quirks = quirks_of(run.cluster.facts, query)
    vector = is_vector(query) and Quirk.SPARSE not in quirks
    prefilter = vector and (prefilter or leg.section) and Quirk.NO_FILTER not in quirks
    body: Json = {}
    if post_filter and prefilter:
        filters.append(post_filter)
    elif post_filter:
        body["post_filter"] = without_inner_hits(post_filter)
    if deepen and vector:
        query, size = knn.deepened(query, size)
    section = None
    if leg.section:
        spec: Json = {"k": size} | {key: value for key, value in query["knn"].items() if key != "inner_hits"}
        size, inner_hits, query = min(size, spec["k"]), query["knn"].get("inner_hits"), {"knn": spec}
        if not run.cluster.engine.is_opensearch:
            section = spec | ({"filter": filters} if filters else {})
        # As a query, it must name its `nested` object.
        if "." in spec["field"] and (path := (yield from _recall(run, _NESTED_PATH, nested_path, spec["field"]))):
            on_chunks = [each for each in filters if knn.reads_chunks(each, [path])]
            filters = [each for each in filters if not knn.reads_chunks(each, [path])]
            nested = {"path": path, "query": {"knn": spec | ({"filter": on_chunks} if on_chunks else {})}}
            nested |= {"score_mode": "max"} | ({} if inner_hits is None else {"inner_hits": inner_hits})
            query = {"nested": nested}
    query = yield from _translate(run, query)
    if Quirk.NO_BEAM in quirks:
        query = knn.without_beam(query)
    if filters and prefilter:
        query = knn.prefiltered(query, filters, run.cluster.engine.is_opensearch)
        # Inside anything else a vector search may not apply them to the whole document.
        filters = [] if clause(query)[0] in VECTOR_QUERIES else filters
    if filters:
        query = {"bool": {"must": query, "filter": filters}}

    body |= {"knn": section} if section else {"query": without_inner_hits(query) if run.search.decorated else query}
    body |= {"size": size, "track_total_hits": False, **run.naming.asks, **run.inherit("pit", "explain")}
    if "sort" in leg.options:
        body |= {"sort": as_list(leg.options["sort"]), "track_scores": True}
    if "collapse" in leg.options:
        body["collapse"] = {"field": as_object(leg.options["collapse"], "collapse").get("field")}
    # The cluster makes a kNN search of a dense `semantic_text` clause, whose k is the size of whatever search it is in.
    unsized = without_clauses_on(query, (yield from _dense_text_fields(run, query)))
    by_hits = leg.section or (deepen and vector) or unsized != query
    return Retrieval(leg, name, query, body, by_hits, restrictions(unsized), vector, quirks)


def _dense_text_fields(run: Run, query: Json) -> Plan[frozenset[str]]:
    cluster, names = run.cluster, text_fields(query)
    if cluster.engine.is_opensearch or not names:
        return frozenset()
    look_up = dense_text_fields(cluster.target, run.search.params, names)
    return (yield from cluster.facts.recall(_DENSE_TEXT, look_up, names))


def _recall(run: Run, fact: Fact[T], look_up: Callable[..., Plan[T]], vector_field: str) -> Plan[T]:
    cluster = run.cluster
    return cluster.facts.recall(fact, look_up(cluster.target, run.search.params, vector_field), vector_field)


def _translate(run: Run, query: Json) -> Plan[Json]:
    to_opensearch, spaces = run.cluster.engine.is_opensearch, {}
    for spec in find(query, "knn") if to_opensearch else ():
        if knn.is_elastic(spec) and "similarity" in spec:
            spaces[spec["field"]] = yield from _recall(run, _SPACE_TYPE, space_type, spec["field"])
    translated: Json = knn.translated(query, to_opensearch, spaces)
    return translated


def retrieve(
    run: Run, retrievals: Sequence[Retrieval], wrap: Callable[[list[tuple[Retrieval, Reply]]], Reply] | None = None
) -> Plan[None]:
    """Fills in each leg's hits. `wrap` words the error for the legs that failed."""
    # Elasticsearch refuses a `search_type` beside a `knn` section.
    searches = [
        Search(each.body, {"search_type": None} if "knn" in each.body else {}, fetches=run.legs_fetch)
        for each in retrievals
    ]
    replies = yield from run.send(searches, apart=run.profile.degrade)
    failed = [(each, reply) for each, reply in zip(retrievals, replies, strict=True) if not reply.ok]
    run.report.legs = [each.report([reply], not reply.ok) for each, reply in zip(retrievals, replies, strict=True)]
    give_up(run, failed, len(retrievals), wrap)
    run.allowed = any_leg_allows([each.restrictions for each in working(run, retrievals)])
    for each, reply in zip(retrievals, replies, strict=True):
        if reply.ok:
            response = run.accept(reply, each.name)
            run.saw_shards(response["_shards"]["total"])
            each.hits |= read_hits(run, response)
            each.total, each.has_run = response["hits"].get("total"), True


def give_up(
    run: Run,
    failed: list[tuple[Retrieval, Reply]],
    legs: int | None,
    wrap: Callable[[list[tuple[Retrieval, Reply]]], Reply] | None = None,
) -> None:
    """Ends the search because of these legs, unless the profile lets it go on without them. `legs` counts all."""
    if not failed:
        return
    if not run.profile.degrade or len(failed) == legs:
        raise Refused(wrap(failed) if wrap else error_reply(failed[0][1]))
    run.failed_legs |= {each.name: reply.cause for each, reply in failed}


def keyed(run: Run, response: Json) -> dict[Hashable, Json]:
    listed = response["hits"]["hits"]
    try:
        hits = run.naming.by_key(listed)
    except KeyError:
        raise run.distrust_naming() from None
    if len(hits) < len(listed) and not run.naming.is_id:
        raise run.distrust_naming()
    return hits


def read_hits(run: Run, response: Json) -> dict[Hashable, Json]:
    """A leg's hits, which become candidates."""
    hits = keyed(run, response)
    for hit in hits.values():
        if type(hit.get("_score")) is str:  # which is how the engines write one that is not finite
            raise EsfusionError(f"a hit's score is {hit['_score']}, which cannot be fused; lower the query's boosts")
    run.candidates = hits | run.candidates
    return hits
