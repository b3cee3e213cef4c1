"""Finds the free text in an ordinary search, and gives that search a kNN leg under the same restrictions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError, Unsupported
from esfusion.syntax.queries import all_of, clause, without_inner_hits
from esfusion.syntax.tree import as_list
from esfusion.syntax.url import merge_url
from esfusion.wildcards import matches
from esfusion.wire import Json, dumps

_EVERYTHING: Json = {"match_all": {}}
_BEAM = 100
_SCORED_OR_SEMANTIC = re.compile(rb'"(min_score|knn|neural|neural_sparse|sparse_vector|semantic|text_expansion)":')
_SIMPLE_SYNTAX = r'[+|"*()~\\:]|(^|\s)-'
_SYNTAX = {
    "simple_query_string": re.compile(_SIMPLE_SYNTAX),
    "query_string": re.compile(_SIMPLE_SYNTAX + r"|[=&<>!{}\[\]^?/]|\b(AND|OR|NOT)\b"),
}
_WORD_BY_WORD = ("best_fields", "most_fields", "cross_fields")
_BOOL = {"must", "should", "filter", "must_not", "minimum_should_match", "boost", "_name", "adjust_pure_negative"}
_RESCORED = {"function_score": "query", "script_score": "query", "boosting": "positive"}
_READS_SCORE = re.compile(rb"\b_score\b")
_READS_VECTORS = re.compile(rb"\b(cosineSimilarity|dotProduct|l[12][nN]orm|l2Squared|hamming) *\(")


def has_free_text(given: Json, url: Mapping[str, str], rule: TextRule) -> bool:
    try:
        return with_knn_leg(given, url, rule) is not None
    except Unsupported:
        return True


def with_knn_leg(given: Json, url: Mapping[str, str], rule: TextRule) -> Json | None:
    """Returns the body with a `knn` section that asks for the rule's embedder, or None if it has no free text."""
    try:
        body, _ = merge_url(given, url)
    except (EsfusionError, TypeError):  # the cluster says what is wrong
        return None
    texts: list[str] = []
    allowed = _restrictions(body.get("query"), rule.fields, texts)
    if not texts or body.keys() & {"knn", "retriever", "rank", "sub_searches"}:
        return None
    # Of two texts, either may be meant as a restriction.
    if len(set(texts)) > 1 or _SCORED_OR_SEMANTIC.search(dumps(body.get("query"))):
        raise Unsupported("query", "it has two texts, a threshold or a vector clause, so no kNN leg can be added")
    builder = {"text_embedding": {"model_id": rule.embedder.name, "model_text": texts[0]}}
    # The profile raises k to its depth.
    knn: Json = {"field": rule.vector_field, "query_vector_builder": builder, "k": 1, "num_candidates": _BEAM}
    if allowed is not _EVERYTHING:
        knn["filter"] = without_inner_hits(allowed)
    return given | {"knn": knn}


def _restrictions(query: Any, fields: Sequence[str], texts: list[str]) -> Any:
    """What the query would match if its free text matched every document. Adds that text to `texts`."""
    kind, spec = clause(query)
    before, allowed = len(texts), _EVERYTHING
    if text := _free_text(kind, spec, fields):
        texts.append(text)
    elif kind in _RESCORED and _ranks_by_text(kind, spec):
        allowed = _restrictions(spec.get(_RESCORED[kind]), fields, texts)
    elif kind == "dis_max":
        allowed = _of_bool({"should": spec.get("queries")}, fields, texts)
    elif kind == "bool" and spec.keys() <= _BOOL:
        allowed = _of_bool(spec, fields, texts)
    return allowed if len(texts) > before else query


def _ranks_by_text(kind: str, spec: Json) -> bool:
    """A formula that drops the text's score is a sort in all but name, and one that reads vectors is already hybrid."""
    formula = dumps({key: value for key, value in spec.items() if key != _RESCORED[kind]})
    replaces = kind == "script_score" or str(spec.get("boost_mode")).lower() == "replace"
    return not _READS_VECTORS.search(formula) and (not replaces or bool(_READS_SCORE.search(formula)))


def _of_bool(spec: Json, fields: Sequence[str], texts: list[str]) -> Json:
    must, should = (
        [_restrictions(each, fields, texts) for each in as_list(spec.get(place))] for place in ("must", "should")
    )
    required, least = must + as_list(spec.get("filter")), spec.get("minimum_should_match")
    filters = [each for each in required if each is not _EVERYTHING]
    one_will_do = least in (None, 1, "1") and any(each is _EVERYTHING for each in should)
    if not one_will_do and (least is not None or not required):
        # Beside a required clause, `should` can be optional, so one stands in for those.
        rest = ({} if least is None else {"minimum_should_match": least}) | {"filter": [_EVERYTHING][: len(required)]}
        filters.append({"bool": {"should": should, **rest}})
    if spec.get("must_not"):
        filters.append({"bool": {"must_not": spec["must_not"]}})
    return all_of(*filters) if filters else _EVERYTHING


def _free_text(kind: str, spec: Json, fields: Sequence[str]) -> str | None:
    if kind == "match" and len(spec) == 1:
        ((name, value),) = spec.items()
        text, searched = value.get("query") if isinstance(value, dict) else value, name in fields
    elif (kind == "multi_match" or kind in _SYNTAX) and spec.get("type", "best_fields") in _WORD_BY_WORD:
        named = as_list(spec.get("fields") or spec.get("default_field") or "*")
        text = spec.get("query")
        searched = any(matches(str(each).partition("^")[0], field) for each in named for field in fields)
    else:
        return None
    if not (searched and isinstance(text, str) and any(map(str.isalnum, text))):
        return None
    return None if kind in _SYNTAX and _SYNTAX[kind].search(text) else text
