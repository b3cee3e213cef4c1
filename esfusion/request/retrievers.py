"""The engines' syntaxes for fusion: Elasticsearch's retrievers with its checks of them, and OpenSearch's `hybrid`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from esfusion.config.profile import Rerankers
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.elasticsearch import NORMALIZERS
from esfusion.request.boosts import Boosts, is_hybrid, split
from esfusion.request.queries import as_int, as_list, as_number, as_object, clause, malformed
from esfusion.request.search import Compound, Diversity, Leg, Node, Search, Shorthand, legs_of
from esfusion.request.stages import STAGE_KEYS, names_our_reranker, read_stage
from esfusion.request.text import Text
from esfusion.request.view import BY_SCORE
from esfusion.wildcards import matches
from esfusion.wire import Json

_COMMON = ("filter", "min_score", "_name")
_FUSION = (*_COMMON, "retrievers", "rank_window_size", "query", "fields")
_KNN = ("field", "k", "num_candidates", "query_vector", "query_vector_builder", "similarity", "rescore_vector")
_KEYS = {
    "standard": (*_COMMON, "query", "sort", "collapse", "search_after", "terminate_after"),
    "knn": (*_COMMON, *_KNN, "visit_percentage"),
    "rrf": (*_FUSION, "rank_constant"),
    "linear": (*_FUSION, "normalizer"),
    **{kind: (*_COMMON, *keys) for kind, keys in STAGE_KEYS.items()},
}

Newer = dict[str, tuple[int, int]]
_HYBRID_KEYS = ("queries", "pagination_depth", "filter", "boost", "_name")
_CONFLICTS = ("query", "knn", "search_after", "terminate_after", "sort", "rescore")


def fuses(retriever: Any) -> bool:
    """Whether there is an `rrf` or `linear` retriever at any level."""
    if not isinstance(retriever, dict):
        return False
    inner = clause(retriever)[1].get("retriever")
    return "rrf" in retriever or "linear" in retriever or fuses(inner)


def is_ours(retriever: Any, rerankers: Rerankers) -> bool:
    """Tells whether esfusion runs this retriever: it fuses, or has a stage that not every cluster has."""
    if fuses(retriever):
        return True
    kinds = set()
    while retriever is not None:
        kind, spec = clause(retriever)
        if kind not in _KEYS or (kind == "text_similarity_reranker" and not names_our_reranker(spec, rerankers)):
            return False
        kinds.add(kind)
        retriever = spec.get("retriever")
    return bool(kinds - {"standard", "knn", "rescorer"})


def count_legs(retriever: Any) -> int:
    """One that has no children counts as a leg, as `query` and `fields` in their place do."""
    if isinstance(retriever, dict) and "retriever" in retriever:  # with a weight or a normalizer
        return count_legs(retriever["retriever"])
    kind, spec = clause(retriever)
    children = [spec.get("retriever")] if kind in STAGE_KEYS else as_list(spec.get("retrievers"))
    below = sum(map(count_legs, children)) or 1
    return below + 1 if kind == "pinned" else below


def read_retriever(given: Any, newer: Newer, rerankers: Rerankers, inherited: tuple[Any, ...] = ()) -> Node:
    kind, spec = clause(given)
    if not kind:
        raise malformed("retriever malformed, must be an object with one key, its type")
    if kind == "rule":
        raise Unsupported(kind, "only the cluster can run this retriever; choose the profile native")
    if kind not in _KEYS:
        raise malformed(f"unknown retriever [{kind}]")
    spec = {key: value for key, value in as_object(spec, kind, _KEYS[kind]).items() if value is not None}
    filters = (*as_list(spec.pop("filter", None)), *inherited)
    name = str(spec.pop("_name")) if "_name" in spec else None
    min_score = as_number(spec.pop("min_score"), "min_score") if "min_score" in spec else None
    if kind == "knn":
        return Leg({"knn": _knn(spec)}, True, filters, name, min_score)
    if kind == "standard":
        return replace(_standard(spec, filters), name=name, min_score=min_score)

    def read_child(child: Any) -> Node:
        return read_retriever(child, newer, rerankers, filters)

    if kind == "rescorer":
        newer["rescorer"] = (8, 18)
    if kind in STAGE_KEYS:
        compound = read_stage(kind, spec, filters, rerankers, read_child)
    else:
        compound = _fusion(kind, spec, newer, filters, read_child)
    return replace(compound, name=name, min_score=min_score)


def _standard(spec: Json, filters: tuple[Any, ...]) -> Leg:
    for key in ("search_after", "terminate_after"):
        if key in spec:
            raise EsfusionError(f"[{key}] cannot be used in children of compound retrievers")
    if spec.get("sort") in ([], {}):
        del spec["sort"]
    # With filters alone, every score is 0.
    query = spec.pop("query", {"bool": {"filter": {"match_all": {}}}} if filters else {"match_all": {}})
    return Leg(as_object(query, "query"), filters=filters, options=spec)


def _knn(spec: Json) -> Json:
    if not isinstance(spec.get("field"), str):
        raise EsfusionError("Required [field]")
    return spec | {key: as_int(spec[key], key) for key in ("k", "num_candidates") if key in spec}


def _fusion(
    kind: str, spec: Json, newer: Newer, filters: tuple[Any, ...], read_child: Callable[[Any], Node]
) -> Compound:
    entries = [_entry(kind, entry, newer) for entry in as_list(spec.get("retrievers"))]
    default = _normalizer(spec.get("normalizer"), newer)
    shorthand = None
    if "query" in spec or "fields" in spec:
        newer[f"{kind}.query"] = (8, 19)
        fields = [str(each) for each in as_list(spec["fields"])] if "fields" in spec else None
        shorthand = Shorthand(str(spec["query"]) if "query" in spec else None, fields, default, filters)
    if kind == "linear":
        newer["linear"] = (8, 18)
        if default and entries:
            newer["linear.normalizer"] = (9, 2)
        if "min_score" in spec:
            newer["linear.min_score"] = (8, 19)
    weights = tuple(as_number(entry.get("weight", 1), "weight") for entry in entries)
    for weight in weights:
        if weight < 0:
            raise EsfusionError("[weight] must be non-negative" + (f", found [{weight}]" if kind == "rrf" else ""))
    return Compound(
        kind,
        tuple(read_child(entry["retriever"]) for entry in entries),
        weights=weights if any("weight" in entry for entry in entries) else None,
        window=as_int(spec.get("rank_window_size", 10), "rank_window_size"),
        constant=as_int(spec.get("rank_constant", 60), "rank_constant"),
        normalizers=tuple(_normalizer(entry.get("normalizer"), newer) or default or "none" for entry in entries),
        shorthand=shorthand,
    )


def _entry(kind: str, given: Any, newer: Newer) -> Json:
    entry = as_object(given, "retrievers")
    if kind == "rrf" and entry and "retriever" not in entry and "weight" not in entry:
        return {"retriever": entry}
    as_object(entry, "retrievers", ("retriever", "weight", "normalizer")[: 2 if kind == "rrf" else 3])
    if "retriever" not in entry:
        raise malformed("retriever component must contain a retriever")
    if kind == "rrf":
        newer["rrf.weight"] = (9, 2)
    return entry


def _normalizer(name: Any, newer: Newer) -> str | None:
    if name is not None and (not isinstance(name, str) or name not in NORMALIZERS):
        raise EsfusionError(f"Unknown normalizer [{name}]; valid choices: {', '.join(NORMALIZERS)}")
    if name == "l2_norm":
        newer["l2_norm"] = (8, 19)
    return name and str(name)


def read_top_level(body: Json) -> Compound:
    """Takes `query` or `sub_searches`, `knn` and `rank` out of the body."""
    if "query" in body and "sub_searches" in body:
        raise EsfusionError("cannot specify field [query] and field [sub_searches]")
    searches = as_list(body.pop("sub_searches", None))
    queries = [as_object(each, "sub_searches", ("query",)).get("query") for each in searches]
    queries += [body.pop("query")] if "query" in body else []
    legs = [Leg(as_object(query, "query")) for query in queries]
    for given in as_list(body.pop("knn", None)):
        spec = _knn({key: value for key, value in as_object(given, "knn").items() if value is not None})
        spec.setdefault("k", min(body.get("size") or 10, spec.get("num_candidates", 10_000)))
        filters, name = tuple(as_list(spec.pop("filter", None))), spec.pop("_name", None)
        legs.append(Leg({"knn": spec}, True, filters, name and str(name)))
    if "rank" not in body:
        return Compound("sum", tuple(legs))
    keys = ("rank_constant", "rank_window_size", "window_size")
    rank = as_object(as_object(body.pop("rank"), "rank", ("rrf",))["rrf"], "rrf", keys)
    constant = as_int(rank.get("rank_constant", 60), "rank_constant")
    if constant < 1:
        raise EsfusionError("[rank_constant] must be greater or equal to [1] for [rrf]")
    if len(legs) < 2:
        raise EsfusionError("[rrf] requires at least 2 sub-queries to be defined")
    window = as_int(rank.get("rank_window_size", rank.get("window_size", 10)), "rank_window_size")
    return Compound("rrf", tuple(legs), window=window, constant=constant)


def expand(node: Compound, semantic: Collection[str], default_fields: Sequence[str]) -> Compound:
    """Replaces each shorthand by a lexical child and a fusion of the `semantic_text` fields."""
    if node.shorthand is None:
        below = (each if isinstance(each, Leg) else expand(each, semantic, default_fields) for each in node.children)
        return replace(node, children=tuple(below))
    text, fields, normalizer, filters = node.shorthand
    lexical: list[str] = []
    boosts: dict[str, float] = {}
    for entry in fields or default_fields:
        pattern, _, boost = entry.partition("^")
        if (weight := as_number(boost or 1, "fields")) < 0:
            raise EsfusionError(f"[{node.kind}] per-field weights must be non-negative")
        if pattern not in semantic:
            lexical.append(entry)
        for name in semantic:
            if matches(pattern, name):
                boosts[name] = boosts.get(name, 1.0) * weight

    def fusion(children: list[Node], weights: tuple[float, ...] | None) -> Compound:
        normalizers = (normalizer or "none",) * len(children)
        return Compound(node.kind, tuple(children), weights, node.window, node.constant, normalizers)

    children: list[Node] = []
    if lexical:
        match = {"multi_match": {"query": text, "type": "most_fields", "fields": lexical}}
        children.append(Leg(match, filters=filters, text=Text.of(match)))
    if boosts:
        queries = [{"match": {name: {"query": text}}} for name in boosts]
        by_field: list[Node] = [Leg(query, filters=filters, text=Text.of(query)) for query in queries]
        children.append(fusion(by_field, tuple(boosts.values())))
    return replace(fusion(children, None), name=node.name, min_score=node.min_score)


class _HybridQuery:
    """Has `split` take a `hybrid` query for the text."""

    def is_in(self, query: Any) -> bool:
        return is_hybrid(query)

    def is_repeated_by(self, query: Any) -> bool:
        return False

    def is_repeated_by_filter(self, query: Any, beside_required_text: bool) -> bool:
        if is_hybrid(query):
            raise Unsupported("hybrid", "it cannot be a filter")
        return False


def read_hybrid(query: Any, newer: Newer) -> tuple[Compound, Boosts | None]:
    """Returns the `hybrid` query with the filters around it in each leg, and the boosts around it."""
    parts = split(query, _HybridQuery()) if is_hybrid(query) else None
    if not parts or "hybrid" not in parts.core:
        raise Unsupported("hybrid", "there can be only one, and the request must rank by it")
    return _read(parts.core, newer, tuple(parts.restrictions)), parts.boosts


def _read(query: Json, newer: Newer, filters: tuple[Any, ...]) -> Compound:
    kind, spec = clause(query)
    if not kind:
        raise malformed("[hybrid] query malformed, it must be an object and the only key of its query")
    for key in spec:
        if key not in _HYBRID_KEYS:
            valid = ", ".join(_HYBRID_KEYS)
            raise malformed(f"Field is not supported by [hybrid] query: [{key}]; valid fields: {valid}")
    if as_number(spec.get("boost", 1), "boost") != 1:
        raise malformed("[hybrid] query does not support [boost]")
    if not spec.get("queries"):
        raise malformed("[hybrid] requires 'queries' field with at least one clause")
    if spec.get("filter"):
        newer["hybrid.filter"] = (3, 0)
        filters += tuple(as_list(spec["filter"]))
    depth = spec.get("pagination_depth")
    legs = tuple(Leg(as_object(each, "queries"), filters=filters) for each in as_list(spec["queries"]))
    window = None if depth is None else as_int(depth, "pagination_depth")
    return Compound("hybrid", legs, window=window, name=str(spec["_name"]) if "_name" in spec else None)


def invalid(*failures: str) -> EsfusionError:
    listed = "".join(f"{number}: {failure};" for number, failure in enumerate(failures, start=1))
    return EsfusionError(f"Validation Failed: {listed}", kind="action_request_validation_exception")


def validate(search: Search, version: tuple[int, int] | None) -> None:
    """With a version, all that it would check. Without one, only what no profile can make sense of."""
    if version:
        _check_knn(search, version)
    failures = list(_failures(search.root, search, strict=version is not None))
    keys = _CONFLICTS if version else _CONFLICTS[:2]
    if conflicts := [key for key in keys if key in search.view.rest]:
        failures.append(f"cannot specify [retriever] and [{', '.join(conflicts)}]")
    if failures:
        raise invalid(*failures)


def check_version(search: Search, engine: str, version: tuple[int, int]) -> None:
    for feature, since in search.newer.items():
        if version < since or (since == (8, 19) and version == (9, 0)):  # 8.19 came out with 9.1
            raise EsfusionError(
                f"[{feature}] is not supported by {engine} {version[0]}.{version[1]}, which compat copies; "
                f'set fusion.compat_version to "{since[0]}.{since[1]}" or later to use it'
            )


def _check_knn(search: Search, version: tuple[int, int]) -> None:
    required = () if search.syntax != "retriever" else ("k", "num_candidates") if version < (9, 5) else ("k",)
    for spec in (leg.query["knn"] for leg in legs_of(search.root) if leg.section):
        if missing := [key for key in required if key not in spec]:
            raise EsfusionError(f"Required [{', '.join(missing)}]")
        if spec["k"] < 1:
            raise EsfusionError("[k] must be greater than 0")
        if spec.get("num_candidates", 10_000) < spec["k"]:
            raise EsfusionError("[num_candidates] cannot be less than [k]")
        if spec.get("num_candidates", 0) > 10_000:
            raise EsfusionError("[num_candidates] cannot exceed [10000]")


def _window(node: Compound) -> str:
    return f"[{'window_size' if node.kind == 'rescorer' else 'rank_window_size'}: {node.window}]"


def _failures(node: Compound, search: Search, strict: bool) -> Iterator[str]:
    kind, window = node.kind, node.window or 0
    if isinstance(node.settings, Diversity):
        yield from _diversity_failures(node.settings, window)
        strict = False  # these checks take the place of the usual ones
    if strict and kind == "pinned" and not _is_by_score(node.children[0]):
        yield "[pinned] retriever only supports sorting by score"
    if strict and search.view.stated_size is not None and search.view.size > window:
        yield f"[{kind}] requires {_window(node)} be greater than or equal to [size: {search.view.size}]"
    if strict and search.view.scroll is not None:
        yield f"cannot specify [{kind}] and [scroll]"
    if window < 0:
        yield f"[rank_window_size] parameter cannot be negative, found [{window}]"
    for child in node.children:
        if isinstance(child, Compound):
            yield from _failures(child, search, strict)
            if strict and kind != "pinned" and window > (child.window or 0):
                sub = f"its sub retriever's {child.kind} {_window(child)}"
                yield f"[{kind}] requires {_window(node)} to be smaller than or equal to {sub}"
    yield from _shorthand_failures(node)


def _is_by_score(node: Node) -> bool:
    return not isinstance(node, Leg) or all(key in BY_SCORE for key in as_list(node.options.get("sort")))


def _diversity_failures(settings: Diversity, window: int) -> Iterator[str]:
    mmr = "[diversify] MMR result diversification"
    if settings.size < 1:
        yield f"{mmr} [size] of {settings.size} must be greater than zero"
    if settings.size > window:
        yield f"{mmr} [size] of {settings.size} cannot be greater than the [rank_window_size] of {window}"
    if settings.balance is None or not 0 <= settings.balance <= 1:
        given = "null" if settings.balance is None else settings.balance
        yield f"{mmr} must have a [lambda] between 0.0 and 1.0. The value provided was {given}"


def _shorthand_failures(node: Compound) -> Iterator[str]:
    kind = node.kind
    text, fields, normalizer, _ = node.shorthand or (None, None, None, None)
    if text is None and fields is not None:
        yield f"[{kind}] [query] must be provided when [fields] is specified"
    if text == "":
        yield f"[{kind}] [query] cannot be empty"
    if fields == []:
        yield f"[{kind}] [fields] cannot be empty"
    if node.shorthand and node.children:
        yield f"[{kind}] cannot combine [retrievers] and [query]"
    if not node.shorthand and not node.children:
        yield f"[{kind}] must provide [retrievers] or [query]"
    if kind == "linear" and text is not None and not normalizer:
        yield "[linear] [normalizer] must be provided when [query] is specified"
