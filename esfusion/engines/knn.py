"""A kNN clause in each engine's dialect: how to deepen it, filter it and translate it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from esfusion.errors import Unsupported
from esfusion.request import queries
from esfusion.request.queries import all_of, as_int, as_list, as_number, as_object, clause, find, is_elastic, rewrite
from esfusion.wire import Json, dumps

MOST_CANDIDATES = 10_000
COSINE = "cosinesimil"

# Elasticsearch's `similarity` is a raw measure. This is the score that it stands for in each OpenSearch space.
_SCORE_AT: dict[str, Callable[[float], float]] = {
    "l2": lambda distance: 1 / (1 + distance * distance),
    COSINE: lambda cosine: (1 + cosine) / 2,
    "innerproduct": lambda dot: dot + 1 if dot > 0 else 1 / (1 - dot),
}
_OF_ELASTICSEARCH = {"l2_norm": "l2", "max_inner_product": "innerproduct"}  # its `dot_product` is for unit vectors


def space_of(mapping: Json) -> str:
    """Returns a vector field's measure of distance, by OpenSearch's name for it. It is empty if a model has that."""
    if mapping.get("type") == "dense_vector":
        return _OF_ELASTICSEARCH.get(mapping.get("similarity", ""), COSINE)
    stated = mapping.get("space_type") or mapping.get("method", {}).get("space_type")
    return str(stated or ("" if "model_id" in mapping else "l2"))


def score_at(space: str, cosine: float, length: float, other_length: float) -> float | None:
    """Returns the score of two vectors with this cosine and these lengths, if those decide it."""
    product = cosine * length * other_length
    distance = max(0.0, length**2 + other_length**2 - 2 * product) ** 0.5
    measures = {"l2": distance, COSINE: cosine, "innerproduct": product}
    return _SCORE_AT[space](measures[space]) if space in measures else None


def _edit(query: Json, edit: Callable[[Json], Json]) -> Json:
    """Edits the settings of every vector clause, wherever its dialect keeps them."""

    def change(kind: str, spec: Json) -> Json | None:
        if kind not in queries.VECTOR_QUERIES:
            return None
        if is_elastic(spec):
            return {kind: edit(spec)}
        field, settings = clause(spec)
        return {kind: {field: edit(settings)}} if field else None

    return rewrite(query, change)


def deepened(query: Json, depth: int) -> tuple[Json, int]:
    """Returns the query with `k` raised to the depth, and its largest `k`."""
    largest = depth

    def deepen(settings: Json) -> Json:
        nonlocal largest
        if "min_score" in settings or "max_distance" in settings:  # a radial search has no k
            return settings
        k = max(depth, as_int(settings.get("k", 0), "k"))
        largest = max(largest, k)
        if "num_candidates" in settings:
            return settings | {"k": k, "num_candidates": max(k, as_int(settings["num_candidates"], "num_candidates"))}
        return settings | {"k": k}

    return _edit(query, deepen), largest


def with_k(query: Json, k: int) -> Json:
    """States `k` where Elasticsearch would take it from the size of whatever search the clause is in."""

    def state(kind: str, spec: Json) -> Json | None:
        if kind != "knn" or not is_elastic(spec) or "k" in spec:
            return None
        return {kind: spec | {"k": max(1, min(k, as_int(spec.get("num_candidates", k), "num_candidates")))}}

    return rewrite(query, state)


def without_beam(query: Json) -> Json:
    """Takes `ef_search` out of an OpenSearch query."""

    def take_out(settings: Json) -> Json:
        rest = dict(settings)
        method = as_object(rest.pop("method_parameters", {}), "method_parameters")
        kept = {key: value for key, value in method.items() if key != "ef_search"}
        return rest | {"method_parameters": kept} if kept else rest

    return _edit(query, take_out)


def reads_chunks(query: Any, paths: Sequence[Any]) -> bool:
    """Whether a filter names a field of one of these `nested` objects, outside any `nested` query."""
    unnested = dumps(rewrite(query, lambda kind, _: {"match_all": {}} if kind == "nested" else None))
    texts = sorted(unnested.split(b'"'))  # so that many paths do not each read all of it
    starts = (dumps(f"{path}.")[1:-1] for path in paths)
    return any((at := bisect_left(texts, start)) < len(texts) and texts[at].startswith(start) for start in starts)


def prefiltered(query: Json, filters: Sequence[Any]) -> Json:
    """Returns the query with the filters applied during the vector search.

    Inside a `nested` query some filters would match nothing. Those are left to the caller, which puts all of
    them around such a query as well.
    """
    paths = [nested.get("path") for nested in find(query, "nested")]

    def add(settings: Json) -> Json:
        own = as_list(settings.get("filter"))
        if not filters or (paths and reads_chunks(own, paths)):  # filters on chunks and on parents do not mix
            return settings
        return settings | {"filter": all_of(*own, *filters)}

    return _edit(query, add)


def for_opensearch(query: Json, spaces: Mapping[str, str]) -> Json:
    """Returns the query in OpenSearch's dialect. `spaces` has the space type of each field with a `similarity`."""
    return rewrite(
        query, lambda kind, spec: _for_opensearch(spec, spaces) if kind == "knn" and is_elastic(spec) else None
    )


def for_elasticsearch(query: Json) -> Json:
    """Returns the query in Elasticsearch's dialect."""
    return rewrite(query, _for_elasticsearch)


def _refuse_rest(settings: Json, engine: str) -> None:
    if settings:
        raise Unsupported(f"knn.{next(iter(settings))}", f"{engine} has no such setting")


def _for_opensearch(spec: Json, spaces: Mapping[str, str]) -> Json:
    rest = dict(spec)
    field, candidates, similarity = (rest.pop("field"), rest.pop("num_candidates", None), rest.pop("similarity", None))
    settings = {"vector": rest.pop("query_vector", None), "k": rest.pop("k", candidates or 10)}
    settings |= {key: rest.pop(key) for key in ("boost", "_name") if key in rest}
    if filters := as_list(rest.pop("filter", None)):
        settings["filter"] = all_of(*filters)
    if candidates:
        settings["method_parameters"] = {"ef_search": candidates}
    if oversample := as_object(rest.pop("rescore_vector", {}), "rescore_vector").get("oversample"):
        settings["rescore"] = {"oversample_factor": oversample}
    _refuse_rest(rest, "OpenSearch")
    if settings["vector"] is None:
        raise queries.malformed("[knn] requires [query_vector]")
    query = {"knn": {field: settings}}
    if similarity is None:
        return query
    if spaces[field] not in _SCORE_AT:
        raise Unsupported("knn.similarity", f"Elasticsearch has nothing like the space type of [{field}]")
    # OpenSearch's own thresholds cannot be used with k.
    least = _SCORE_AT[spaces[field]](as_number(similarity, "similarity"))
    return {"function_score": {"query": query, "min_score": least * as_number(spec.get("boost", 1), "boost")}}


def _for_elasticsearch(kind: str, spec: Json) -> Json | None:
    field, given = clause(spec)
    if kind != "knn" or is_elastic(spec) or not field:
        return None
    rest = {key: value for key, value in given.items() if key != "ignore_unmapped" and value is not False}
    settings = {"field": field, "query_vector": rest.pop("vector", None)}
    settings |= {key: rest.pop(key) for key in ("k", "filter", "boost", "_name") if key in rest}
    method = dict(as_object(rest.pop("method_parameters", {}), "method_parameters"))
    if "ef_search" in method:
        beam = max(as_int(method.pop("ef_search"), "ef_search"), as_int(settings.get("k", 0), "k"))
        settings["num_candidates"] = min(beam, MOST_CANDIDATES)
    if rescore := rest.pop("rescore", None):
        oversample = 1 if rescore is True else as_object(rescore, "rescore").get("oversample_factor", 1)
        settings["rescore_vector"] = {"oversample": oversample}
    _refuse_rest(rest | method, "Elasticsearch")
    if "k" not in settings:
        raise queries.malformed("[knn] requires [k]")
    return {"knn": settings}
