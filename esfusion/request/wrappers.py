"""Writes out what a request holds in another form: `wrapper` queries, and legs that name a model."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from esfusion.request.queries import clause
from esfusion.wire import Json

_HOLD_QUERIES = ("query", "knn", "retriever", "sub_searches", "rescore")


def without_wrappers(body: Json, read: Callable[[str], Any]) -> Json:
    """Returns the body with each `wrapper` replaced by what `read` makes of it. The cluster judges any other."""

    def open_wrapper(value: Json) -> Any:
        kind, spec = clause(value)
        query = read(spec["query"]) if kind == "wrapper" and spec.keys() == {"query"} else None
        return _everywhere(query, open_wrapper) if clause(query)[0] else value

    return _in_queries(body, open_wrapper)


def with_vectors(body: Json, model_ids: Collection[str], vector_of: Callable[[str], Any]) -> Json:
    """Returns the body with a vector wherever it asks one of these models for one."""

    def is_ours(spec: Json, text: str) -> bool:
        return spec.get("model_id") in model_ids and isinstance(spec.get(text), str)

    def put_vector(value: Json) -> Json:
        kind, builder = clause(value.get("query_vector_builder"))
        if kind == "text_embedding" and "query_vector" not in value and is_ours(builder, "model_text"):
            del value["query_vector_builder"]
            value["query_vector"] = vector_of(builder["model_text"])
        field, neural = clause(value.get("neural"))
        if len(value) == 1 and "query_image" not in neural and is_ours(neural, "query_text"):
            rest = {key: each for key, each in neural.items() if key not in ("model_id", "query_text")}
            default = {} if rest.keys() & {"min_score", "max_distance"} else {"k": 10}
            return {"knn": {field: default | rest | {"vector": vector_of(neural["query_text"])}}}
        return value

    return _in_queries(body, put_vector)


def with_default_models(body: Json, enrichers: Sequence[Json]) -> Json:
    """Returns the body with the models that a pipeline's `neural_query_enricher` gives its `neural` queries."""

    def name_model(value: Json) -> Json:
        kind, spec = clause(value)
        field, settings = clause(spec)
        if kind != "neural" or not field or "model_id" in settings:
            return value
        for enricher in (clause(each)[1] for each in enrichers):
            by_field = enricher.get("neural_field_default_id")
            if model := (isinstance(by_field, dict) and by_field.get(field)) or enricher.get("default_model_id"):
                return {kind: {field: settings | {"model_id": model}}}
        return value

    return _in_queries(body, name_model)


def _in_queries(body: Json, change: Callable[[Json], Json]) -> Json:
    return body | {key: _everywhere(body[key], change) for key in _HOLD_QUERIES if key in body}


def _everywhere(value: Any, change: Callable[[Json], Json]) -> Any:
    """Hands `change` a copy of each object, innermost first."""
    if isinstance(value, list):
        return value if value and isinstance(value[0], int | float) else [_everywhere(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    return change({key: _everywhere(each, change) for key, each in value.items()})
