"""Each request syntax into one `HybridSearch` value. Nothing here does I/O or changes the caller's body."""

from collections.abc import Mapping
from dataclasses import replace

from esfusion.config.limits import Limits
from esfusion.config.profile import Rerankers
from esfusion.errors import EsfusionError
from esfusion.syntax.hybrid import is_hybrid, read_hybrid
from esfusion.syntax.retrievers import Newer, count_legs, is_ours, read_retriever, read_top_level
from esfusion.syntax.tree import Compound, HybridSearch, as_list, as_number, as_object
from esfusion.syntax.url import merge_url
from esfusion.syntax.validation import invalid
from esfusion.wire import Json


def syntax_of(body: Json, params: Mapping[str, str], rerankers: Rerankers | None = None) -> str | None:
    """ "retriever", "rank", "hybrid", "sum" for top-level `query` and `knn`, or None if there is nothing to fuse."""
    if is_ours(body.get("retriever"), rerankers or {}):
        return "retriever"
    if isinstance(body.get("rank"), dict) and "rrf" in body["rank"]:
        return "rank"
    if "q" not in params and is_hybrid(body.get("query")):  # `q` replaces the body's query
        return "hybrid"
    has_query = "q" in params or body.get("query") is not None
    if has_query + len(as_list(body.get("knn"))) > 1 and "rank" not in body and "retriever" not in body:
        return "sum"
    return None


def read_search(
    syntax: str, given: Json, url: Mapping[str, str], limits: Limits | None = None, rerankers: Rerankers | None = None
) -> HybridSearch:
    body, params = merge_url(given, url)
    newer: Newer = {}
    boosts = None
    if syntax == "retriever":
        if limits:  # before each is given a list of its ancestors' filters
            limits.check("legs", "the number of legs", count_legs(body["retriever"]))
        root = read_retriever(body.pop("retriever"), newer, rerankers or {})
        others = ["rank", "sub_searches"]
    elif syntax == "hybrid":
        root, boosts = read_hybrid(body.pop("query"), newer)
        others = ["knn", "rank", "sub_searches", "retriever"]
    else:
        root = read_top_level(body)
        others = ["retriever"]
    if conflicts := [key for key in others if key in body]:
        raise invalid(f"cannot specify [{syntax}] and [{', '.join(conflicts)}]")
    assert isinstance(root, Compound)
    return replace(search_of(root, body, params), newer=newer, retriever=syntax == "retriever", boosts=boosts)


def search_of(root: Compound, body: Json, params: dict[str, str]) -> HybridSearch:
    """Returns the search of these legs. `body` and `params` are the rest of the request, as `merge_url` gave them."""
    if "min_score" in body:
        body["min_score"] = as_number(body["min_score"], "min_score")
    if "collapse" in body and not isinstance(as_object(body["collapse"], "collapse").get("field"), str):
        raise EsfusionError("[collapse] requires a [field]")
    pipeline = body.pop("search_pipeline", None)
    if isinstance(pipeline, dict) and "search_pipeline" in params:
        raise EsfusionError("Both named and inline search pipeline were specified. Please only specify one.")
    pipeline = params.pop("search_pipeline", pipeline)
    return HybridSearch(root, body, params, pipeline)
