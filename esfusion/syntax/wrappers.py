"""Writes out what a request holds in another form: `wrapper` queries, and models that a pipeline names."""

import base64
from collections.abc import Callable, Sequence
from typing import Any

from esfusion.errors import EsfusionError
from esfusion.syntax.body import parse_body, refuse_repeated_keys
from esfusion.syntax.queries import clause
from esfusion.wire import Json

_HOLD_QUERIES = ("query", "knn", "retriever", "sub_searches")


def without_wrappers(body: Json) -> Json:
    """Returns the body with each `wrapper` replaced by its query. One that does not parse is the cluster's to judge."""

    def open_wrapper(kind: str, spec: Json) -> Any:
        if kind != "wrapper" or spec.keys() != {"query"} or not isinstance(spec["query"], str):
            return None
        try:
            query, raw = parse_body(base64.b64decode(spec["query"]))
            refuse_repeated_keys(query, raw)
        except (ValueError, RecursionError, EsfusionError):
            return None
        return _everywhere(query, open_wrapper) if clause(query)[0] else None

    return _in_queries(body, open_wrapper)


def with_default_models(body: Json, enrichers: Sequence[Json]) -> Json:
    """Returns the body with the models that a pipeline's `neural_query_enricher` gives its `neural` queries."""

    def name_model(kind: str, spec: Json) -> Json | None:
        field, settings = clause(spec)
        if kind != "neural" or not field or "model_id" in settings:
            return None
        for enricher in (clause(each)[1] for each in enrichers):
            by_field = enricher.get("neural_field_default_id")
            if model := (isinstance(by_field, dict) and by_field.get(field)) or enricher.get("default_model_id"):
                return {kind: {field: settings | {"model_id": model}}}
        return None

    return _in_queries(body, name_model)


def _in_queries(body: Json, change: Callable[[str, Json], Any]) -> Json:
    return body | {key: _everywhere(body[key], change) for key in _HOLD_QUERIES if key in body}


def _everywhere(value: Any, change: Callable[[str, Json], Any]) -> Any:
    if isinstance(value, list):
        return value if value and isinstance(value[0], int | float) else [_everywhere(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    return change(*clause(value)) or {key: _everywhere(each, change) for key, each in value.items()}
