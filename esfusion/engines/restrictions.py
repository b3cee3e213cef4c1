"""The filters that a leg's hits have passed.

A later round trip picks documents by name, and by then a name may stand for a document that the caller must not
see. So each such trip repeats these filters.
"""

from collections.abc import Sequence
from typing import Any

from esfusion.engines.knn import is_elastic, reads_chunks
from esfusion.syntax.queries import all_of, any_of, clause, is_vector, without_inner_hits
from esfusion.syntax.tree import as_list
from esfusion.wire import Json, dumps


def restrictions(query: Any) -> list[Json]:
    """Returns filters that every hit of the query passes. They leave out its search for nearest neighbours."""
    return _required(without_inner_hits(query))


def _required(query: Any) -> list[Json]:
    kind, spec = clause(query)
    if kind == "match_all":
        return []
    if kind == "bool" and (spec.get("must") or spec.get("filter") or is_vector(query)):
        return _required_by_bool(spec)
    if not is_vector(query):
        return [query]
    if kind in ("function_score", "script_score"):
        return _required(spec.get("query", {"match_all": {}}))
    if kind in ("has_child", "has_parent"):
        return [{kind: spec | {"query": all_of(*_required(spec["query"]))}}]
    if kind == "nested":
        return _required_by_nested(spec)
    settings = spec if is_elastic(spec) else clause(spec)[1]
    return [each for given in as_list(settings.get("filter")) for each in _required(given)]


def _required_by_bool(spec: Json) -> list[Json]:
    clauses = [*as_list(spec.get("must")), *as_list(spec.get("filter"))]
    filters: list[Json] = []
    if not clauses:  # the vector search is the only `should`
        clauses = as_list(spec["should"])
    elif spec.get("should") and "minimum_should_match" in spec:
        optional = {"should": spec["should"], "minimum_should_match": spec["minimum_should_match"]}
        filters.append({"bool": optional | {"filter": {"match_all": {}}}})
    if spec.get("must_not"):
        filters.append({"bool": {"must_not": spec["must_not"]}})
    return [each for inner in clauses for each in _required(inner)] + filters


def _required_by_nested(spec: Json) -> list[Json]:
    """A vector search inside `nested` takes filters on the parent as well as on its chunks."""
    on_chunks: list[Json] = []
    on_parent: list[Json] = []
    for each in _required(spec["query"]):
        (on_chunks if reads_chunks(each, [spec.get("path")]) else on_parent).append(each)
    if on_chunks:
        on_parent.append({"nested": spec | {"query": all_of(*on_chunks)}})
    return on_parent


def any_leg_allows(legs: Sequence[Sequence[Json]]) -> list[Json]:
    """Returns filters for the documents that pass all the restrictions of at least one of these legs."""
    written = [frozenset(map(dumps, filters)) for filters in legs]
    # A leg that has all of another's filters, as a lexical leg beside its kNN leg does, allows nothing more.
    loosest = {own: filters for own, filters in zip(written, legs, strict=True) if not any(o < own for o in written)}
    if len(loosest) == 1:
        return list(*loosest.values())
    return [any_of([all_of(*filters) for filters in loosest.values()])]
