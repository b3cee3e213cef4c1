"""Runs the few kinds of query that the scripted cluster knows on one document.

A `match` scores 1 for each time that a word is in the text, and a vector scores 1 / (1 + its squared distance).
"""

import math
from collections import Counter
from typing import NamedTuple

from esfusion.request.queries import as_list


class Match(NamedTuple):
    score: float
    names: tuple = ()  # of the named queries that matched


class Shard:
    """The documents as one search sees them."""

    def __init__(self, docs):
        self.docs, self._neighbours = docs, {}

    def neighbours(self, spec):
        """Returns the scores of a kNN clause's hits by their ids. The clause is in either engine's dialect."""
        if id(spec) not in self._neighbours:
            name, settings = (spec["field"], spec) if "field" in spec else _field(spec)
            vector = settings.get("query_vector") or settings["vector"]
            allowed = [doc for doc in self.docs if _bool({"filter": settings.get("filter")}, doc, self)]
            scores = Counter({doc["_id"]: 1 / (1 + math.dist(doc[name], vector) ** 2) for doc in allowed})
            self._neighbours[id(spec)] = dict(scores.most_common(settings["k"]))
        return self._neighbours[id(spec)]


def evaluate(query, doc, shard):
    """Returns how a query matches a document, or None."""
    ((kind, spec),) = query.items()
    assert kind in _KINDS, f"the scripted cluster has no [{kind}] query"
    found = _KINDS[kind](spec, doc, shard)
    if found is None:
        return None
    names = (*found.names, spec["_name"]) if "_name" in spec else found.names
    return Match(found.score * spec.get("boost", 1), names)


def _if(matches):
    return Match(1.0) if matches else None


def _field(spec):
    return next((key, value) for key, value in spec.items() if key not in ("boost", "_name"))


def _match(spec, doc, shard):
    name, text = _field(spec)
    count = sum(doc.get(name, "").split().count(word) for word in text.split())
    return Match(float(count)) if count else None


def _term(spec, doc, shard):
    name, value = _field(spec)
    return _if(doc.get(name) in as_list(value))


def _bool(spec, doc, shard):
    must, filters, should, must_not = (
        [evaluate(query, doc, shard) for query in as_list(spec.get(place))]
        for place in ("must", "filter", "should", "must_not")
    )
    matched = [each for each in should if each]
    least = int(spec.get("minimum_should_match", 1 if should and not (must or filters) else 0))
    if not all([*must, *filters]) or any(must_not) or len(matched) < least:
        return None
    names = tuple(name for each in (*must, *filters, *matched) for name in each.names)
    return Match(sum(each.score for each in (*must, *matched)), names)


def _function_score(spec, doc, shard):
    assert spec.keys() <= {"query", "min_score"}, "the scripted cluster has no score functions"
    found = evaluate(spec["query"], doc, shard)
    return found if found and found.score >= spec.get("min_score", 0) else None


def _knn(spec, doc, shard):
    score = shard.neighbours(spec).get(doc["_id"])
    return None if score is None else Match(score)


_KINDS = {
    "match_all": lambda spec, doc, shard: Match(1.0),
    "match_none": lambda spec, doc, shard: None,
    "ids": lambda spec, doc, shard: _if(doc["_id"] in spec["values"]),
    "exists": lambda spec, doc, shard: _if(spec["field"] in doc),
    "constant_score": lambda spec, doc, shard: _if(evaluate(spec["filter"], doc, shard)),
    "match": _match,
    "term": _term,
    "terms": _term,
    "bool": _bool,
    "function_score": _function_score,
    "knn": _knn,
}
