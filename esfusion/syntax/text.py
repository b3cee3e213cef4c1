"""Makes a hybrid search of a text search, and takes the boosts off the text of any hybrid search."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError, Unsupported
from esfusion.syntax import search_of
from esfusion.syntax.boosts import split
from esfusion.syntax.free_text import free_texts
from esfusion.syntax.queries import READS_VECTORS, is_vector, without_inner_hits
from esfusion.syntax.tree import Compound, HybridSearch, Leg
from esfusion.syntax.url import merge_url
from esfusion.wire import Json, dumps

_BEAM = 100
_SEARCHES_BY_MEANING = re.compile(rb'"(knn|neural|neural_sparse|sparse_vector|semantic|text_expansion)":\{')


def has_free_text(body: Json, url: Mapping[str, str], rule: TextRule) -> bool:
    """Tells whether a search ranks by free text in one of the rule's fields."""
    if not rule.fields or any(body.get(key) for key in ("knn", "retriever", "rank", "sub_searches")):
        return False
    try:
        query = merge_url({}, url)[0]["query"] if "q" in url else body.get("query")
    except EsfusionError:  # the cluster says what is wrong
        return False
    return bool(free_texts(query, rule.fields))


def read_text_search(
    given: Json, url: Mapping[str, str], rule: TextRule, vector_of: Callable[[str], list[Any]]
) -> HybridSearch:
    """Returns a search with free text as two legs: its own query without the boosts, and a kNN search."""
    body, params = merge_url(given, url)
    query = body.pop("query")
    text, *others = free_texts(query, rule.fields)
    if others:  # either may be meant as a restriction
        raise Unsupported("query", "it has two texts, so no kNN leg can be added", reason="two_texts")
    if _searches_by_meaning(query):
        raise Unsupported("query", "it has a vector clause, so no kNN leg can be added", reason="has_vectors")
    parts = split(query, text)
    filters = without_inner_hits([*parts.restrictions, *text.restrictions_of(parts.core)])
    # The profile raises k to its depth.
    knn = {"field": rule.vector_field, "query_vector": vector_of(text.text), "k": 1, "num_candidates": _BEAM}
    legs = Leg(parts.leg if parts.boosts else query), Leg({"knn": knn}, True, tuple(filters), added_for=text.text)
    return replace(search_of(Compound("sum", legs), body, params), boosts=parts.boosts)


def with_boosts_outside(search: HybridSearch) -> HybridSearch:
    """Moves the boosts around the text of a request's only lexical leg to around the fusion."""
    children = search.root.children
    legs = [child for child in children if isinstance(child, Leg)]
    lexical = [leg for leg in legs if not is_vector(leg.query)]
    if search.boosts or search.root.is_stage or len(lexical) != 1 or not len(children) == len(legs) > 1:
        return search
    (leg,) = lexical
    texts = free_texts(leg.query, None)
    parts = split(leg.query, texts[0]) if len(texts) == 1 else None
    if not (parts and parts.boosts) or leg.options or leg.min_score is not None:
        return search
    # Boosts that the caller put on each leg would act twice.
    if _searches_by_meaning(leg.query) or any(
        b'"function_score"' in dumps(each.query) for each in legs if each is not leg
    ):
        return search
    children = tuple(replace(leg, query=parts.leg) if child is leg else child for child in children)
    return replace(search, root=replace(search.root, children=children), boosts=parts.boosts, boosts_of_leg=True)


def _searches_by_meaning(query: Json) -> bool:
    written = dumps(query)
    return bool(_SEARCHES_BY_MEANING.search(written) or READS_VECTORS.search(written))
