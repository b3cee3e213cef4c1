"""Turns legs into searches for this cluster, and their replies into rankings."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from esfusion.engines import knn
from esfusion.engines.documents import BySequence
from esfusion.engines.facts import INDEX_LIFE
from esfusion.engines.mappings import nested_path, space_type
from esfusion.fusion.rule import Ranking
from esfusion.search.run import Run, Search, error_reply
from esfusion.syntax.queries import VECTOR_QUERIES, all_of, any_of, clause, find, is_vector, without_inner_hits
from esfusion.syntax.tree import Compound, Leg, Node, as_list, as_object, nodes
from esfusion.wire import Json, Plan, Refused, Reply, dumps


@dataclass(slots=True)
class Ranked:
    """What a leg or a fusion found."""

    name: str
    scores: dict[Hashable, float]  # best first
    explain: Callable[[Hashable], Json]  # only if the request has `explain`
    parts: Sequence["Part"] = ()


@dataclass(slots=True)
class Part:
    """One child of a fusion."""

    ranked: Ranked
    values: Ranking  # after ranks or a normalizer
    weight: float


@dataclass(slots=True, eq=False)
class Retrieval:
    """A leg as this cluster runs it."""

    leg: Leg
    name: str
    query: Json  # in the cluster's dialect, with its filters
    body: Json  # the search for its candidates
    by_hits: bool  # its part of the match set is the hits that it returned, not all that its query matches
    hits: dict[Hashable, Json] = field(default_factory=dict)

    def ranked(self) -> Ranked:
        scores = {key: float(hit["_score"] or 0) for key, hit in self.hits.items()}
        return Ranked(self.name, scores, lambda key: self.hits[key]["_explanation"])

    def matches(self, run: Run) -> list[Json]:
        """This leg's clauses of the match set. They carry its names, highlights and inner hits."""
        if self.name in run.failed_legs:
            return []
        query = self.query
        if self.by_hits:
            found = run.naming.select(self.hits)
            checked = all_of(found, query)
            if not run.careful and not self.leg.name and not decorates(query):
                return [found]
            query = checked if run.careful else {"bool": {"should": [found, checked]}}
        elif "min_score" in self.body and run.profile.mode != "compat":  # there, the fused list is all that shows
            query = {"function_score": {"query": query, "min_score": self.body["min_score"]}}
        return [{"bool": {"must": query, "_name": self.leg.name}} if self.leg.name else query]


def decorates(query: Any) -> bool:
    """Whether a query adds names or inner hits to the hits that it matches."""
    text = dumps(query)
    return b'"_name"' in text or b'"inner_hits"' in text


def match_set(run: Run, legs: Iterable[Retrieval]) -> list[Json]:
    """Clauses whose union is the match set."""
    clauses = [each for leg in legs for each in leg.matches(run)]
    if name := run.search.root.name:
        return [{"bool": {"must": any_of(clauses), "_name": name}}]
    return clauses


def lexical_queries(run: Run, legs: Iterable[Retrieval]) -> list[Json]:
    working = (leg.query for leg in legs if leg.name not in run.failed_legs)
    return [without_inner_hits(query) for query in working if not is_vector(query)]


def ask_for_groups(run: Run, leg: Retrieval) -> None:
    if "collapse" in run.search.body:
        leg.body["docvalue_fields"] = [run.search.body["collapse"]["field"]]


def names_in(root: Node) -> dict[Node, str]:
    """What each node is called in `explain` and in errors: its `_name`, or else its kind. No two are alike."""
    names: dict[Node, str] = {}
    for node in nodes(root):
        if isinstance(node, Compound):
            base = node.name or node.kind
        else:
            base = node.name or ("knn" if is_vector(node.query) else "lexical")
        taken = set(names.values())
        names[node] = next(
            name for n in range(1, len(taken) + 2) if (name := base if n == 1 else f"{base}_{n}") not in taken
        )
    return names


def prepare(
    run: Run, leg: Leg, name: str, size: int, *, deepen: bool = False, prefilter: bool = False, post_filter: Any = None
) -> Plan[Retrieval]:
    """`deepen` raises a vector leg's k to `size`. `prefilter` puts its filters inside the vector search."""
    query, filters = leg.query, list(leg.filters)
    vector, bare = is_vector(query), clause(query)[0] in VECTOR_QUERIES
    body: Json = {}
    if post_filter and vector and (prefilter or leg.section):
        filters.append(post_filter)
    elif post_filter:
        body["post_filter"] = without_inner_hits(post_filter)
    if deepen and vector:
        query, size = knn.deepened(query, size)
    inner_hits = None
    if leg.section:
        inner_hits = query["knn"].get("inner_hits")
        query = {"knn": {"k": size} | {key: value for key, value in query["knn"].items() if key != "inner_hits"}}
        size = min(size, query["knn"]["k"])
    if filters and vector and (prefilter or leg.section):
        query, filters = knn.prefiltered(query, filters), [] if bare else without_inner_hits(filters)
    section = query["knn"] if leg.section and not run.cluster.engine.is_opensearch else None

    query = yield from _translate(run, query)
    vector_field = leg.query["knn"]["field"] if leg.section else ""
    if "." in vector_field and (path := (yield from _recall(run, nested_path, vector_field))):
        nested = {"path": path, "query": query, "score_mode": "max"}
        query = {"nested": nested if inner_hits is None else nested | {"inner_hits": inner_hits}}
    if filters:
        query = {"bool": {"must": query, "filter": filters}}

    body |= {"knn": section} if section else {"query": without_inner_hits(query)}
    body |= {"size": size, "track_total_hits": False, **run.naming.asks, **run.inherit("pit", "explain")}
    if "sort" in leg.options:
        body |= {"sort": as_list(leg.options["sort"]), "track_scores": True}
    if "collapse" in leg.options:
        body["collapse"] = {"field": as_object(leg.options["collapse"], "collapse").get("field")}
    return Retrieval(leg, name, query, body, by_hits=leg.section or (deepen and vector))


def _recall(run: Run, lookup: Callable[..., Plan[Any]], vector_field: str) -> Plan[Any]:
    cluster = run.cluster
    key = (lookup, cluster.caller, cluster.target, vector_field)
    return cluster.facts.recall(key, INDEX_LIFE, lookup(cluster.target, run.search.params, vector_field))


def _translate(run: Run, query: Json) -> Plan[Json]:
    to_opensearch, spaces = run.cluster.engine.is_opensearch, {}
    for spec in find(query, "knn") if to_opensearch else ():
        if knn.is_elastic(spec) and "similarity" in spec:
            spaces[spec["field"]] = yield from _recall(run, space_type, spec["field"])
    translated: Json = knn.translated(query, to_opensearch, spaces)
    return translated


def retrieve(
    run: Run, retrievals: Sequence[Retrieval], wrap: Callable[[list[tuple[Retrieval, Reply]]], Reply] | None = None
) -> Plan[None]:
    """Fills in each leg's hits. `wrap` words the error for the legs that failed."""
    # Elasticsearch refuses a `search_type` beside a `knn` section.
    searches = [Search(each.body, {"search_type": None} if "knn" in each.body else {}) for each in retrievals]
    replies = yield from run.send(searches, apart=run.profile.degrade)
    failed = [(each, reply) for each, reply in zip(retrievals, replies, strict=True) if not reply.ok]
    give_up(run, failed, len(retrievals), wrap)
    for each, reply in zip(retrievals, replies, strict=True):
        if reply.ok:
            response = run.accept(reply, each.name)
            run.saw_shards(response["_shards"]["total"])
            each.hits = read_hits(run, response)


def give_up(
    run: Run,
    failed: list[tuple[Retrieval, Reply]],
    legs: int,
    wrap: Callable[[list[tuple[Retrieval, Reply]]], Reply] | None = None,
) -> None:
    """Ends the search because of these legs, unless the profile lets it go on without them."""
    if not failed:
        return
    if run.naming is BySequence and any("seq" in reply.cause["reason"].lower() for _, reply in failed):
        raise run.distrust_sequence_numbers()  # an index can be set to keep none
    if not run.profile.degrade or len(failed) == legs:
        raise Refused(wrap(failed) if wrap else error_reply(failed[0][1]))
    run.failed_legs |= {each.name: reply.cause for each, reply in failed}


def read_hits(run: Run, response: Json) -> dict[Hashable, Json]:
    listed = response["hits"]["hits"]
    if run.naming is BySequence and listed and listed[0].get("_seq_no", -1) < 0:
        raise run.distrust_sequence_numbers()
    key = run.naming.key
    hits = {key(hit): hit for hit in listed}
    run.candidates = hits | run.candidates
    return hits
