"""Reads and builds the clauses of the query DSL. Nothing here changes what it is given."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar, cast

from esfusion.errors import EsfusionError
from esfusion.wire import Json, VectorOf

Queries = TypeVar("Queries")  # one query or a list of them

# Where each compound query keeps its inner queries.
_INNER = {
    "bool": ("must", "should", "filter", "must_not"),
    "boosting": ("positive", "negative"),
    "constant_score": ("filter",),
    "dis_max": ("queries",),
    "function_score": ("query",),
    "has_child": ("query",),
    "has_parent": ("query",),
    "nested": ("query",),
    "pinned": ("organic",),
    "script_score": ("query",),
}
_ON_ONE_FIELD = ("term", "terms", "range", "prefix", "match", "match_phrase")
VECTOR_QUERIES = ("knn", "neural")
READS_VECTORS = re.compile(r"^knn_score$|\b(cosineSimilarity|dotProduct|l[12][nN]orm|l2Squared|hamming) *\(")
_READS_SCORE = re.compile(r"\b_score\b")


def malformed(reason: str) -> EsfusionError:
    return EsfusionError(reason, kind="parsing_exception")


def as_list(value: Any) -> list[Any]:
    """Most places that take a list also take its only item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_object(value: Any, name: str, keys: tuple[str, ...] | None = None) -> Json:
    if not isinstance(value, dict):
        raise malformed(f"[{name}] must be an object")
    if keys and (unknown := [key for key in value if key not in keys]):
        raise malformed(f"[{name}] unknown field [{unknown[0]}]; valid fields: {', '.join(keys)}")
    return value


def as_number(value: Any, name: str) -> float:
    """The engines also read a number from a string."""
    try:
        if not isinstance(value, bool) and abs(number := float(value)) < 3.4e38:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise malformed(f"[{name}] must be a number, found [{str(value)[:40]}]")


def as_int(value: Any, name: str) -> int:
    """The engines drop a fraction."""
    number = int(as_number(value, name))
    if abs(number) >= 2**31:
        raise malformed(f"[{name}] is out of range for an integer, found [{number}]")
    return number


def flag(value: object, name: str) -> bool:
    if value is True or value in ("", "true"):
        return True
    if value is False or value is None or value == "false":
        return False
    raise EsfusionError(f"Failed to parse value [{value}] of [{name}] as only [true] or [false] are allowed.")


def members_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each key with its value, at any depth."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield from value.items()
            waiting += value.values()
        elif isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float)):
            waiting += value


def scripts_read_score(value: Any) -> bool:
    """Tells whether any script in a part of a request reads `_score`."""
    scripts = (each for key, each in members_in(value) if key.endswith("script"))
    return any(_READS_SCORE.search(str(script)) for script in scripts)


def clause(query: Any) -> tuple[str, Json]:
    """A query's type and settings. The type is empty if it is malformed, which the cluster will report."""
    if isinstance(query, dict) and len(query) == 1:
        ((kind, spec),) = query.items()
        if isinstance(spec, dict):
            return kind, spec
    return "", {}


def rewrite(query: Queries, change: Callable[[str, Json], Json | None]) -> Queries:
    """Returns a copy in which `change` has replaced clauses, innermost first. It returns None to keep one."""
    if isinstance(query, list):
        return cast(Queries, [rewrite(each, change) for each in query])
    kind, spec = clause(query)
    if not kind:
        return query
    if kind in _INNER:
        spec = spec | {key: rewrite(spec[key], change) for key in _INNER[kind] if key in spec}
    return cast(Queries, change(kind, spec) or {kind: spec})


def find(query: Any, *wanted: str) -> list[Json]:
    """Returns the settings of every clause of these types, innermost first."""
    if isinstance(query, list):
        return [spec for each in query for spec in find(each, *wanted)]
    kind, spec = clause(query)
    found = find([spec[key] for key in _INNER[kind] if key in spec], *wanted) if kind in _INNER else []
    return [*found, spec] if kind in wanted else found


def is_vector(query: Any) -> bool:
    """Tells whether a query ranks by nothing but the nearness of vectors, however it is wrapped."""
    kind, spec = clause(query)
    if kind == "bool":
        required = as_list(spec.get("must")) or ([] if spec.get("filter") else as_list(spec.get("should")))
        return len(required) == 1 and is_vector(required[0])
    if kind == "script_score" and exact_vector_field(spec):
        return True
    wraps = kind in ("nested", "has_child", "has_parent", "function_score", "script_score")
    return kind in VECTOR_QUERIES or (wraps and is_vector(spec.get("query")))


def exact_vector_field(script_score: Json) -> str | None:
    """Returns the field of a `script_score` that is an exact vector search, and leaves its query's score unread."""
    script = script_score.get("script")
    if not isinstance(script, dict) or _READS_SCORE.search(source := str(script.get("source"))):
        return None
    params = script["params"] if isinstance(script.get("params"), dict) else {}
    if not READS_VECTORS.search(source):
        return None
    quoted = re.search(r""",\s*(?:doc\[)?['"]([^'"]+)['"]""", source)
    return quoted[1] if quoted else str(params.get("field", "")) or None


def is_elastic(knn: Json) -> bool:
    """Tells a kNN clause's dialect. Elasticsearch names the field in `field`, and OpenSearch makes it the only key."""
    return isinstance(knn.get("field"), str)


def vector_fields(query: Any) -> list[str]:
    """Returns the field of each vector search in the query."""
    names = [spec["field"] if is_elastic(spec) else clause(spec)[0] for spec in find(query, *VECTOR_QUERIES)]
    return [name for name in (*names, *map(exact_vector_field, find(query, "script_score"))) if name]


def query_vector(query: Any) -> list[float] | VectorOf | None:
    """Returns what the query's first vector search looks for, unless the cluster makes that vector."""
    settings = [spec if is_elastic(spec) else clause(spec)[1] for spec in find(query, "knn")]
    scripted = (spec["script"].get("params") for spec in find(query, "script_score") if exact_vector_field(spec))
    settings = settings or list(scripted)
    given = (value for each in settings[:1] if isinstance(each, dict) for key, value in each.items() if key != "filter")
    return next((value for value in given if isinstance(value, list | VectorOf)), None)


def without_inner_hits(query: Queries, repeats_only: bool = False) -> Queries:
    seen: list[Json] = []

    def strip(kind: str, spec: Json) -> Json | None:
        if kind in ("nested", "has_child", "has_parent") and "inner_hits" in spec:
            if repeats_only and spec not in seen:
                seen.append(spec)
                return None
            return {kind: {key: value for key, value in spec.items() if key != "inner_hits"}}
        return None

    return rewrite(query, strip)


def _text_field(kind: str, spec: Json) -> Any:
    """Returns the field of a clause that may be on a `semantic_text` field."""
    if kind == "match" and len(spec) == 1:
        return next(iter(spec))
    return spec.get("field") if kind == "semantic" and isinstance(spec.get("field"), str) else None


def text_fields(query: Any) -> frozenset[str]:
    """Returns the fields of the query's `match` and `semantic` clauses."""
    names = (_text_field(kind, spec) for kind in ("match", "semantic") for spec in find(query, kind))
    return frozenset(filter(None, names))


def without_clauses_on(query: Json, fields: Collection[str]) -> Json:
    """Returns the query in which each `match` or `semantic` clause on these fields matches everything."""
    if not fields:
        return query
    return rewrite(query, lambda kind, spec: {"match_all": {}} if _text_field(kind, spec) in fields else None)


def field_of(kind: str, spec: Any) -> str:
    """Returns the field by whose values a clause picks documents, if it is such a clause."""
    names = [key for key in spec if key not in ("boost", "_name", "value_type")] if isinstance(spec, dict) else []
    return names[0] if kind in _ON_ONE_FIELD and len(names) == 1 else ""


def fields_in(filters: Sequence[Any]) -> set[str]:
    return {field_of(kind, spec) for kind, spec in members_in(filters)} - {""}


def joins(query: Any) -> bool:
    """Tells whether a query searches other documents than those that it returns."""
    return bool(find(query, "has_child", "has_parent"))


def all_of(*queries: Any) -> Json:
    return {"bool": {"filter": list(queries)}}


def at_least(query: Json, min_score: float | None) -> Json:
    """Returns the query without the matches that score below `min_score`."""
    return query if min_score is None else {"function_score": {"query": query, "min_score": min_score}}


def any_of(queries: list[Any]) -> Json:
    # An empty `bool` would match everything.
    return {"bool": {"should": queries}} if queries else {"match_none": {}}
