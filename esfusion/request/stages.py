"""The retrievers that act on one child's list, which esfusion calls stages."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from esfusion.config.profile import MAX_HEAD, Rerankers
from esfusion.errors import EsfusionError, Unsupported
from esfusion.request.pinned import pinned_query
from esfusion.request.queries import as_int, as_list, as_number, as_object, flag, malformed
from esfusion.request.search import Compound, Diversity, Leg, Node, Pins, Reranking, legs_of, nodes
from esfusion.wire import Json, VectorOf

_WINDOWED = ("retriever", "rank_window_size")
STAGE_KEYS = {
    "rescorer": ("retriever", "rescore"),
    "pinned": (*_WINDOWED, "ids", "docs"),
    "diversify": (*_WINDOWED, "type", "field", "lambda", "size", "query_vector", "query_vector_builder"),
    "text_similarity_reranker": (
        *_WINDOWED,
        *("field", "inference_id", "inference_text", "allow_rerank_failures", "chunk_rescorer"),
    ),
}


def names_our_reranker(spec: Json, rerankers: Rerankers) -> bool:
    return isinstance(spec.get("inference_id"), str) and spec["inference_id"] in rerankers


def read_stage(
    kind: str, spec: Json, filters: tuple[Any, ...], rerankers: Rerankers, read_child: Callable[[Any], Node]
) -> Compound:
    """Reads a stage. `filters` are its own and those of every ancestor."""
    _require(spec, "retriever")
    if kind == "rescorer":
        _require(spec, "rescore")
        rescorers = [as_object(each, "rescore") for each in as_list(spec["rescore"])]
        window = min(as_int(each.get("window_size", 10), "window_size") for each in rescorers)
        return Compound(kind, (read_child(spec["retriever"]),), window=window, rescore=rescorers)

    window = as_int(spec.get("rank_window_size", 10), "rank_window_size")
    settings: Pins | Diversity | Reranking
    if kind == "pinned":
        settings = _pins(spec, filters)
    elif kind == "diversify":
        settings = _diversity(spec, window)
    else:
        settings = _reranking(spec, window, rerankers)
    return Compound(kind, (read_child(spec["retriever"]),), window=window, settings=settings)


def _require(spec: Json, key: str) -> None:
    if not spec.get(key):
        raise EsfusionError(f"Required [{key}]")


def _text(spec: Json, key: str) -> str:
    if key not in spec:
        raise EsfusionError(f"Required [{key}]")
    if isinstance(spec[key], dict | list):
        raise malformed(f"[{key}] must be a string")
    return str(spec[key])


def _pins(spec: Json, filters: tuple[Any, ...]) -> Pins:
    stated: Json = {key: as_list(spec[key]) for key in ("ids", "docs") if key in spec}
    if len(stated) > 1:
        raise malformed("Both 'ids' and 'docs' cannot be specified at the same time")
    if not any(stated.values()):
        raise malformed("Either 'ids' or 'docs' must be provided and non-empty for pinned retriever")
    return Pins(stated, Leg(pinned_query(stated, {"match_none": {}}), filters=filters))


def _diversity(spec: Json, window: int) -> Diversity:
    if _text(spec, "type").lower() != "mmr":
        raise EsfusionError(f"unknown result diversification type [{spec['type']}]; valid choices: mmr")
    if "query_vector_builder" in spec:
        if "query_vector" in spec:
            raise EsfusionError("[diversify] can have one of [query_vector] or [query_vector_builder], but not both")
        raise Unsupported("diversify.query_vector_builder", "it names no embedder of a rule; give a [query_vector]")
    if not isinstance(spec.get("query_vector", []), list | VectorOf):
        raise Unsupported("diversify.query_vector", "give it as a list of numbers")
    field, size = _text(spec, "field"), as_int(spec.get("size", min(10, window)), "size")
    balance = as_number(spec["lambda"], "lambda") if "lambda" in spec else None
    return Diversity(field=field, size=size, balance=balance, query_vector=spec.get("query_vector"))


def _reranking(spec: Json, window: int, rerankers: Rerankers) -> Reranking:
    if not names_our_reranker(spec, rerankers):
        fix = "for the cluster's own, choose the profile native"
        why = f"its [inference_id] names none of the config's rerankers; {fix}"
        raise Unsupported("text_similarity_reranker", why)
    if "chunk_rescorer" in spec:
        raise Unsupported("chunk_rescorer", "the config's rerankers read the whole field")
    if window > MAX_HEAD:
        raise EsfusionError(f"[text_similarity_reranker] takes a [rank_window_size] of at most {MAX_HEAD}")
    field, text = _text(spec, "field"), _text(spec, "inference_text")
    may_fail = flag(spec.get("allow_rerank_failures"), "allow_rerank_failures")
    return Reranking(model=rerankers[spec["inference_id"]], field=field, text=text, may_fail=may_fail)


def with_pins_outermost(root: Compound) -> Compound:
    """Returns the tree with each `pinned` retriever moved around all the others.

    A pin is then first wherever it was written, and its score reaches no normalizer and no reranker.
    """
    pinning = [node for node in nodes(root) if isinstance(node, Compound) and node.kind == "pinned"]
    tree = _without_pins(root, in_fusion=False)
    for stage in reversed(pinning):
        assert isinstance(stage.settings, Pins)
        # A filter that is on all the legs below it says what the caller may see, so it holds for the pins too.
        first, *others = [leg.filters for leg in legs_of(stage)] or [()]
        shared = [each for each in first if all(each in filters for filters in others)]
        leg = stage.settings.leg
        leg = replace(leg, filters=(*leg.filters, *(each for each in shared if each not in leg.filters)))
        name = stage.name if stage is root else None
        tree = replace(stage, children=(tree,), name=name, min_score=None, settings=stage.settings._replace(leg=leg))
    assert isinstance(tree, Compound)  # it has a fusion
    return tree


def _without_pins(node: Node, in_fusion: bool) -> Node:
    if isinstance(node, Leg):
        return node
    children = tuple(_without_pins(child, in_fusion or not node.is_stage) for child in node.children)
    if node.kind != "pinned":
        return replace(node, children=children)
    # Its threshold was written for its child's scores, and a profile's `weights` may go by its name.
    (child,) = children
    thresholds = [each.min_score for each in (node, child) if each.min_score is not None]
    name = (node.name or child.name) if in_fusion else child.name
    return replace(child, name=name, min_score=max(thresholds, default=None))
