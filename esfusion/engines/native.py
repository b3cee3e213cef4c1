"""A hybrid search in the cluster's own syntax, so that the cluster fuses it."""

from dataclasses import replace
from typing import Any

from esfusion.config.pipeline import Pipeline, read_pipeline
from esfusion.engines import knn
from esfusion.errors import EsfusionError
from esfusion.request.queries import VECTOR_QUERIES, as_int, clause, find, is_elastic
from esfusion.request.retrievers import validate
from esfusion.request.search import Compound, Diversity, Leg, Node, Pins, Reranking, Search
from esfusion.wire import Json

# Elasticsearch's normalizers, and OpenSearch's like them.
_TECHNIQUES = {"minmax": "min_max", "l2_norm": "l2"}


class NotNative(EsfusionError):
    """A search that this cluster cannot fuse by itself."""

    def __init__(self, feature: str, why: str) -> None:
        super().__init__(f"[{feature}] cannot be put in the cluster's own syntax: {why}")


def leg_query(leg: Leg, to_opensearch: bool) -> Json:
    """Returns a leg and its filters as one query in the cluster's dialect."""
    if leg.options or leg.min_score is not None:
        raise NotNative(next(iter(leg.options), "min_score"), "a query cannot have its own")
    if to_opensearch and any(is_elastic(spec) and "similarity" in spec for spec in find(leg.query, "knn")):
        raise NotNative("knn.similarity", "OpenSearch takes either a threshold or k")
    query, filters = leg.query, list(leg.filters)
    if filters and clause(query)[0] in VECTOR_QUERIES:
        query, filters = knn.prefiltered(query, filters), []
    query = knn.for_opensearch(query, {}) if to_opensearch else knn.for_elasticsearch(query)
    return {"bool": {"must": query, "filter": filters}} if filters else query


def _stated(**settings: Any) -> Json:
    return {key: value for key, value in settings.items() if value is not None and value != []}


def for_opensearch(search: Search, version: tuple[int, int], has_pipeline: bool) -> Json:
    """Returns the search as a `hybrid` query, whose default is the mean of min-max scores.

    A fusion that is written here goes inline, which replaces the index's default pipeline. To keep that
    pipeline's other processors, pass its definition as `search.pipeline`.
    """
    if search.syntax == "retriever":
        validate(search, None)
    root, pipeline = search.root, search.pipeline
    legs = [child for child in root.children if isinstance(child, Leg)]
    if root.is_stage or len(legs) < len(root.children):
        raise NotNative(root.kind if root.is_stage else "retrievers", "a `hybrid` query has one level")
    if root.shorthand or root.min_score is not None:
        raise NotNative(f"{root.kind}.{'query' if root.shorthand else 'min_score'}", "a `hybrid` query has none")
    hybrid = _stated(queries=[leg_query(leg, True) for leg in legs], _name=root.name)
    if root.window is not None and (version >= (2, 19) or root.kind == "hybrid"):
        hybrid["pagination_depth"] = root.window
    elif (root.window or 0) > search.view.size and root.kind != "sum":
        raise NotNative("rank_window_size", "OpenSearch has `pagination_depth` from 2.19")

    inline = pipeline if isinstance(pipeline, dict) else {}
    fuses = read_pipeline(inline, version).fusion is not None if isinstance(pipeline, dict) else has_pipeline
    if root.kind in ("rrf", "linear") or not fuses:
        if isinstance(pipeline, str) and pipeline != "_none":
            raise NotNative("search_pipeline", f"the fusion would have to be added to the pipeline [{pipeline}]")
        pipeline = inline | {"phase_results_processors": [_processor(root, version)]}
    return search.view.rest | _stated(query={"hybrid": hybrid}, search_pipeline=pipeline)


def _processor(root: Compound, version: tuple[int, int]) -> Json:
    parameters: Json = {}
    if root.weights and len(set(root.weights)) > 1:  # OpenSearch wants a sum of 1, which ranks the same
        parameters["weights"] = [weight / sum(root.weights) for weight in root.weights]
    if root.kind == "rrf":
        if version < (2, 19):
            raise NotNative("rrf", "OpenSearch has it from 2.19")
        if parameters and version < (3, 1):
            raise NotNative("rrf.weight", "OpenSearch weights RRF from 3.1")
        constant = {"rank_constant": root.constant}
        settings = constant | _stated(parameters=parameters or None) if version >= (3, 1) else {"parameters": constant}
        return {"score-ranker-processor": {"combination": {"technique": "rrf", **settings}}}
    normalizer, *others = set(root.normalizers) if root.kind == "linear" else ("minmax",)
    if others or normalizer not in _TECHNIQUES:
        raise NotNative("linear.normalizer", f"OpenSearch needs one of {', '.join(_TECHNIQUES)} for all legs")
    normalization = {"technique": _TECHNIQUES[normalizer]}
    combination = _stated(technique="arithmetic_mean", parameters=parameters or None)
    return {"normalization-processor": {"normalization": normalization, "combination": combination}}


def for_elasticsearch(search: Search, version: tuple[int, int]) -> Json:
    """Returns the search as a retriever, whose default is RRF. Top-level `query` and `knn` stay a sum."""
    if search.syntax == "retriever":
        validate(search, None)
    root = search.root
    if isinstance(search.pipeline, str) and search.pipeline != "_none":
        raise NotNative("search_pipeline", f"Elasticsearch has no pipeline [{search.pipeline}]")
    pipeline = read_pipeline(search.pipeline) if isinstance(search.pipeline, dict) else Pipeline()
    on_pages = [*(each.name for each in pipeline.oversampling), *(each.name for each in pipeline.trimming)]
    if names := [*pipeline.others, *pipeline.run_by_cluster, *on_pages]:
        raise NotNative(names[0], "Elasticsearch has no such processor")
    if root.kind == "sum":
        if pipeline.filters:
            raise NotNative("filter_query", "Elasticsearch has no such processor")
        legs = [leg for leg in root.children if isinstance(leg, Leg)]
        query = next((leg_query(leg, False) for leg in legs if not leg.section), None)
        return search.view.rest | _stated(query=query, knn=[_section(leg) for leg in legs if leg.section])
    if root.kind == "hybrid":
        window = max(root.window or 0, search.view.start + search.view.size)
        root = _as_retriever(replace(root, window=window), pipeline)
    ((kind, spec),) = _retriever(root, version).items()
    if pipeline.filters:
        spec["filter"] = [*spec.get("filter", ()), *pipeline.filters]
    return search.view.rest | {"retriever": {kind: spec}}


def _as_retriever(root: Compound, pipeline: Pipeline) -> Compound:
    fusion = pipeline.fusion
    if fusion is None:
        return replace(root, kind="rrf")
    if fusion.combination == "rrf":
        return replace(root, kind="rrf", constant=fusion.rank_constant, weights=fusion.weights)
    normalizer = next((ours for ours, theirs in _TECHNIQUES.items() if theirs == fusion.normalization), None)
    if normalizer is None:
        raise NotNative(fusion.normalization, "Elasticsearch has no such normalizer")
    if fusion.combination != "arithmetic_mean":
        raise NotNative(fusion.combination, "Elasticsearch only adds scores")
    if fusion.lower_bounds or fusion.upper_bounds:
        raise NotNative("lower_bounds" if fusion.lower_bounds else "upper_bounds", "Elasticsearch has no bounds")
    if fusion.weights and len(fusion.weights) != len(root.children):
        raise NotNative("weights", f"there are {len(fusion.weights)} for {len(root.children)} legs")
    return replace(root, kind="linear", weights=fusion.weights, normalizers=(normalizer,) * len(root.children))


def _section(leg: Leg) -> Json:
    spec: Json = leg.query["knn"] | _stated(filter=list(leg.filters), _name=leg.name)
    if "k" in spec:  # a retriever must state what a section defaults to
        spec.setdefault("num_candidates", min(knn.MOST_CANDIDATES, as_int(spec["k"], "k") * 3 // 2))
    return spec


def _retriever(node: Node, version: tuple[int, int]) -> Json:
    """Returns a node as Elasticsearch's retriever."""
    common = _stated(_name=node.name, min_score=node.min_score)
    if isinstance(node, Leg):
        if node.section:
            return {"knn": _section(node) | common}
        query = knn.for_elasticsearch(node.query)
        return {"standard": _stated(query=query, filter=list(node.filters)) | node.options | common}
    children = [_retriever(child, version) for child in node.children]
    if node.is_stage:
        return {node.kind: {"retriever": children[0]} | _stage_settings(node, version) | common}
    if node.kind == "linear":
        if version < (8, 18):
            raise NotNative("linear", "Elasticsearch has it from 8.18")
        parts = zip(children, node.weights or [1.0] * len(children), node.normalizers, strict=True)
        children = [{"retriever": child, "weight": weight, "normalizer": name} for child, weight, name in parts]
    elif node.weights and len(set(node.weights)) > 1:
        if version < (9, 2):
            raise NotNative("rrf.weight", "Elasticsearch weights RRF from 9.2")
        children = [{"retriever": c, "weight": weight} for c, weight in zip(children, node.weights, strict=True)]
    constant = node.constant if node.kind == "rrf" else None
    spec = _stated(retrievers=children, rank_window_size=node.window, rank_constant=constant)
    if node.shorthand:
        text, fields, normalizer, filters = node.shorthand
        spec |= _stated(query=text, fields=fields, normalizer=normalizer, filter=list(filters))
    return {node.kind: spec | common}


def _stage_settings(stage: Compound, version: tuple[int, int]) -> Json:
    settings = stage.settings
    if isinstance(settings, Reranking):
        raise NotNative(stage.kind, f"the cluster does not have the config's reranker [{settings.model.name}]")
    if isinstance(settings, Pins):
        if version < (8, 19) or version == (9, 0):
            raise NotNative(stage.kind, "Elasticsearch has it from 8.19 and 9.1")
        return settings.stated | _stated(rank_window_size=stage.window, filter=list(settings.leg.filters))
    if isinstance(settings, Diversity):
        if version < (9, 3):
            raise NotNative(stage.kind, "Elasticsearch has it from 9.3")
        mmr = {"type": "mmr", "field": settings.field, "size": settings.size, "lambda": settings.balance}
        return mmr | _stated(rank_window_size=stage.window, query_vector=settings.query_vector)
    return {"rescore": stage.rescore}
