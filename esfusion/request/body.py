"""Reads a request's bytes as the engines do, with comments and no key twice, and writes out what it holds wrapped."""

import base64
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from esfusion.config.limits import Limits
from esfusion.errors import EsfusionError, OverLimit
from esfusion.request.queries import clause
from esfusion.wire import PROFILE_HEADER, Json, dumps, loads

_HOLD_QUERIES = ("query", "knn", "retriever", "sub_searches", "rescore")
_TEXT_OR_COMMENT = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|/\*.*?(?:\*/|\Z)|//[^\n]*', re.DOTALL)
# A body that does not parse is the cluster's to judge, unless it was plainly meant to be fused.
_MEANT_FOR_FUSION = re.compile(rb'"(fusion|rrf|retrievers|hybrid)"\s*:')
# For a body too large to parse. These are stricter, since a field may well be called "hybrid" or "fusion".
_FUSES = re.compile(
    rb'"retrievers"\s*:\s*\[\s*\{|"(rank|retriever)"\s*:\s*\{\s*"(rrf|linear)"\s*:'
    rb'|"hybrid"\s*:\s*\{\s*"(queries|pagination_depth|filter)"'
)
_KEY = re.compile(rb'"fusion"\s*:')
_TEXT = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)  # an unclosed one matches too, or each quote in it is tried
_MOST_KEYS = 4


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


class Body(NamedTuple):
    value: Json
    raw: bytes  # without comments

    @property
    def pit(self) -> Any:
        """Its point in time, which decides the rule that it is parsed under."""
        pit = self.value.get("pit")
        return pit if isinstance(pit, dict) and isinstance(pit.get("id"), str) else None


def may_concern_esfusion(raw: bytes) -> bool:
    """Tells whether a search is worth parsing, where no rule has an embedder."""
    words = (b"knn", b"hybrid", b"rrf", b"retriever", b"fusion", b"wrapper", b"pinned", b"pit", b"\\u")
    return any(word in raw for word in words)


def read_body(raw: bytes, params: Mapping[str, str], headers: Mapping[str, str], limits: Limits) -> Body | None:
    """Returns a search's body, with each `wrapper` query written out.

    One that cannot be read is the cluster's to judge, and gives None. This raises only if it plainly asks for fusion.
    """
    too_deep = f"a search to be fused may be nested at most {limits.nesting} levels deep"
    try:
        limits.check_values("this search holds", raw)
        value, raw = parse_body(raw)
        if nests_deeper(value, raw, limits.nesting):
            raise RecursionError
    except OverLimit:
        if asks_for_fusion(raw, params, headers):
            raise
        return None
    except RecursionError:
        if PROFILE_HEADER in headers or asks_for_fusion(raw, params, headers):
            raise OverLimit("limits.nesting", too_deep, kind="parsing_exception") from None
        return None
    except ValueError as error:
        if meant_for_fusion(raw, params):
            reason = f"the request body is not valid JSON: {error}"
            raise EsfusionError(reason, kind="x_content_parse_exception") from None
        return None
    value = value if isinstance(value, dict) else {}
    if b'"wrapper"' in raw and (opened := without_wrappers(value, _wrapped_query)) != value:
        refuse_repeated_keys(value, raw)
        return read_body(dumps(opened), params, headers, limits)
    return Body(value, raw)


def _wrapped_query(encoded: str) -> Any:
    with suppress(ValueError, TypeError, RecursionError, EsfusionError):
        query, raw = parse_body(base64.b64decode(encoded))
        refuse_repeated_keys(query, raw)
        return query
    return None


def read_object(raw: bytes, limits: Limits) -> Json | None:
    """Returns a JSON object that is within the limits. Any other body is the cluster's to judge."""
    with suppress(ValueError, RecursionError, EsfusionError):
        limits.check_values("this request holds", raw)
        value, plain = parse_body(raw)
        if isinstance(value, dict) and not nests_deeper(value, plain, limits.nesting):
            refuse_repeated_keys(value, plain)
            return value
    return None


def asks_for_fusion(raw: bytes, params: Mapping[str, str], headers: Mapping[str, str]) -> bool:
    """Tells whether forwarding this search, or the start of one, would ignore what it asks for."""
    if "fusion" in params or _FUSES.search(raw) or (headers.get(PROFILE_HEADER) and b'"knn"' in raw):
        return True
    # If esfusion's key is missed here, the cluster refuses it.
    for key in islice(_KEY.finditer(raw), _MOST_KEYS):
        before = _TEXT.sub(b"", raw[: key.start()]) if key.start() < 2**20 else b""
        if before.count(b"{") - before.count(b"}") == 1:
            return True
    return False


def meant_for_fusion(raw: bytes, params: Mapping[str, str]) -> bool:
    return "fusion" in params or bool(_MEANT_FOR_FUSION.search(raw))


def parse_body(raw: bytes) -> tuple[Any, bytes]:
    """Returns the value, and the JSON that it came from. Raises ValueError or RecursionError if there is none."""
    try:
        return loads(raw) if raw.strip() else {}, raw
    except ValueError:
        plain = _TEXT_OR_COMMENT.sub(lambda match: match[1] or b" ", raw)
        return loads(plain), plain


def nests_deeper(value: Any, raw: bytes, most: int) -> bool:
    """Tells whether a value, parsed from `raw`, has more than this many levels."""
    if raw.count(b"{") + raw.count(b"[") <= most:
        return False
    level = [value]
    for _ in range(most):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inside if isinstance(each, dict | list)]):
            return False
    return True


def refuse_repeated_keys(value: Any, raw: bytes) -> None:
    """Raises if an object has a key twice. The parser keeps only the last, which could lose a filter."""
    if raw.count(b":") != dumps(value).count(b":"):  # then it is worth the slower parser
        json.loads(raw, object_pairs_hook=_distinct)


def _distinct(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise EsfusionError(f"Duplicate field '{key}'", kind="x_content_parse_exception")
        seen.add(key)
