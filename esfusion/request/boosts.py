"""Separates a query's text from what the caller wrapped around it, so that fusion can replace the text alone.

    function_score(bool(must: TEXT, should: BOOST, filter: F))     the caller's query
    bool(must: TEXT, filter: F)                                    `Split.leg`, which is fused
    function_score(bool(must: FUSED, should: BOOST, filter: F))    `Boosts.around`, which the last trip runs

A `hybrid` query can stand where the text does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

from esfusion.request.pinned import pinned_query
from esfusion.request.queries import all_of, any_of, as_list, clause, members_in, scripts_read_score
from esfusion.wire import Json

# Where each query that rescores another keeps that one.
WRAPPERS = {"function_score": "query", "script_score": "query", "boosting": "positive", "pinned": "organic"}
BOOL_KEYS = {"must", "should", "filter", "must_not", "minimum_should_match", "boost", "_name", "adjust_pure_negative"}
_BOOSTS = (*WRAPPERS, "rank_feature", "distance_feature")


class Fused(Protocol):
    """Tells which clauses of a query fusion replaces."""

    def is_in(self, query: Any) -> bool: ...

    def is_repeated_by(self, query: Any) -> bool:
        """Tells whether a clause that is not the text only scores the same words in another way."""

    def is_repeated_by_filter(self, query: Any, beside_required_text: bool) -> bool:
        """Tells whether a filter only says which of the text's words a lexical match must hold."""


@dataclass(frozen=True, slots=True)
class _Wrapper:
    """A query that rescores one other, or a `dis_max` of the text and other clauses."""

    kind: str
    settings: Json  # without the text
    boosts = True
    restrictions = ()

    @property
    def multiplies(self) -> bool:
        return self.is_linear and self._mode == "multiply"

    @property
    def is_linear(self) -> bool:
        if self.kind in ("script_score", "dis_max") or "min_score" in self.settings:
            return False
        return self._mode not in ("max", "min") and not scripts_read_score(self.settings)

    @property
    def least_factor(self) -> float:
        if self.kind == "pinned":
            return math.inf
        functions = as_list(self.settings.get("functions"))
        weights: list[Any] = [self.settings.get("negative_boost")]
        if self.multiplies and functions and all(isinstance(each, dict) and len(each) == 2 for each in functions):
            weights = [each.get("weight") if "filter" in each else None for each in functions]
        if not all(isinstance(each, int | float) and each >= 0 for each in weights):
            return 1.0
        steps = pairwise(sorted({1, *weights}))
        return min((high / low if low else math.inf for low, high in steps), default=math.inf)

    @property
    def _mode(self) -> str:
        return str(self.settings.get("boost_mode", "multiply")).lower()

    def leg(self, inner: Json) -> Json:
        return inner

    def around(self, inner: Json, exempt: Json | None) -> Json:
        if self.kind == "pinned":
            return pinned_query(self.settings, inner)
        if self.kind == "dis_max":
            return {"dis_max": self.settings | {"queries": [inner, *self.settings["queries"]]}}
        return {self.kind: self.settings | {WRAPPERS[self.kind]: inner}}


@dataclass(frozen=True, slots=True)
class _Bool:
    """A `bool` without the clause that holds the text."""

    settings: Json
    required: Sequence[Any] = ()  # plain `must` clauses. Their scores stay a part of the text's
    filters: Sequence[Any] = ()
    text_filters: Sequence[Any] = ()  # which repeat the text, and so hold only on the lexical leg
    restrictions: Sequence[Any] = ()  # all that every hit must match, however it was found
    optional: Sequence[Any] = ()  # clauses that add to the score
    alternatives: Sequence[Any] = ()  # clauses that can match in the text's place
    text_is_optional: bool = False
    is_linear = True

    @property
    def boosts(self) -> bool:
        return not self.multiplies or self.text_is_optional

    @property
    def multiplies(self) -> bool:
        return not (self.optional or self.alternatives)

    @property
    def least_factor(self) -> float:
        return math.inf if self.multiplies else 1.0

    def leg(self, inner: Json) -> Json:
        filters = [*self.text_filters, *self.filters]
        return {"bool": {"must": [inner, *self.required], "filter": filters}} if filters or self.required else inner

    def around(self, inner: Json, exempt: Json | None) -> Json:
        filters = list(self.restrictions)
        if filters and exempt:
            filters = [any_of([all_of(*filters), exempt])]
        if self.alternatives:
            inner = any_of([inner, *self.alternatives])
        if self.text_is_optional:
            clauses = {"should": [inner, *self.optional], "filter": filters or [{"match_all": {}}]}
        else:
            clauses = {"must": [inner], "should": list(self.optional), "filter": filters}
        return {"bool": clauses | self.settings}


@dataclass(frozen=True, slots=True)
class Boosts:
    """What the caller wrapped around the text, outermost first."""

    layers: Sequence[_Wrapper | _Bool]

    @property
    def only_multiply(self) -> bool:
        """Whether their effect is the same on any scale of scores."""
        return all(layer.multiplies for layer in self.layers)

    @property
    def are_linear(self) -> bool:
        """Whether each document's final score is a straight-line function of its fused score."""
        return all(layer.is_linear for layer in self.layers)

    @property
    def least_factor(self) -> float:
        """The least by which they may set two equal scores apart. It is 1 if only the documents could tell."""
        return min(layer.least_factor for layer in self.layers)

    def around(self, fused: Json, exempt: Json | None = None) -> Json:
        """Returns the caller's query with `fused` in the text's place. Its filters do not hold on `exempt`."""
        for layer in reversed(self.layers):
            fused = layer.around(fused, exempt)
        return fused


@dataclass(frozen=True, slots=True)
class Split:
    layers: Sequence[_Wrapper | _Bool]
    core: Json  # the smallest part of the query that holds the text

    @property
    def boosts(self) -> Boosts | None:
        return Boosts(self.layers) if any(layer.boosts for layer in self.layers) else None

    @property
    def restrictions(self) -> list[Any]:
        """The filters around the core."""
        return [each for layer in self.layers for each in layer.restrictions]

    @property
    def leg(self) -> Json:
        """The query without its boosts."""
        query = self.core
        for layer in reversed(self.layers):
            query = layer.leg(query)
        return query

    def inside(self, layer: _Wrapper | _Bool) -> "Split":
        return replace(self, layers=[layer, *self.layers])


def split(query: Json, text: Fused) -> Split:
    """Takes apart a query that holds the text."""
    kind, spec = clause(query)
    if kind in WRAPPERS:
        settings = {key: value for key, value in spec.items() if key != WRAPPERS[kind]}
        return split(spec[WRAPPERS[kind]], text).inside(_Wrapper(kind, settings))
    if kind == "bool" and spec.keys() <= BOOL_KEYS:
        return _split_bool(spec, text)
    if kind == "dis_max":
        texts, others = _partition(spec.get("queries"), lambda each: text.is_in(each) or text.is_repeated_by(each))
        tie = {key: value for key, value in spec.items() if key == "tie_breaker"}
        inner, left_over = _any_text(texts, text, {"dis_max": {"queries": texts, **tie}})
        others += left_over
        return inner.inside(_Wrapper(kind, spec | {"queries": others}) if others else _Bool(_boost_and_name(spec)))
    return Split([], query)


def _boost_and_name(spec: Json) -> Json:
    return {key: spec[key] for key in ("boost", "_name") if key in spec}


def _any_text(clauses: list[Any], text: Fused, together: Json) -> tuple[Split, list[Any]]:
    """Returns the split of text clauses of which one must match, and those that must match beside the fused score."""
    splits = {at: split(each, text) for at, each in enumerate(clauses) if text.is_in(each)}
    if len(clauses) == 1:
        return splits.get(0) or Split([], clauses[0]), []
    if not any(each.boosts for each in splits.values()):
        return Split([], together), []
    # A boost inside would act on the lexical leg alone, so one clause is fused. Its filters would narrow the kNN leg.
    at = min(splits, key=lambda at: (bool(splits[at].restrictions), not splits[at].boosts))
    return splits[at], clauses[:at] + clauses[at + 1 :]


def _split_bool(spec: Json, text: Fused) -> Split:
    text_must, must = _partition(spec.get("must"), text.is_in)
    given = spec.get("filter")
    text_filters, filters = _partition(given, lambda each: text.is_repeated_by_filter(each, bool(text_must)))
    text_should, should = _partition(spec.get("should"), lambda each: text.is_in(each) or text.is_repeated_by(each))
    boosting_must, plain_must = _partition(must, _has_boost)
    has_required = bool(text_must or must or text_filters or filters)
    least = str(spec.get("minimum_should_match", 0))
    least = "1" if least == "0" and not has_required else least
    # Beside a required clause, a number such as "30%" may come to 0. One stands in for those.
    counted: Json = {"minimum_should_match": least, "filter": [{"match_all": {}}] if has_required else []}

    alternatives: list[Any] = []
    text_is_required = bool(text_must or text_filters)
    if text_should and least != "0" and (text_is_required or least != "1"):
        # How many must match is decided among all of them, so they cannot be taken apart.
        text_must, text_should, should = [*text_must, {"bool": {"should": spec["should"], **counted}}], [], []
        inner = Split([], {"bool": {"must": text_must}})
    elif text_is_required:
        if least != "0":
            filters.append({"bool": {"should": should, **counted}})
        inner, left_over = _required_text(text_must, text_should, text)
        should += left_over
    else:
        inner, left_over = _any_text(text_should, text, any_of(text_should))
        alternatives, should = should + left_over, []

    filters += boosting_must
    if spec.get("must_not"):
        filters.append({"bool": {"must_not": spec["must_not"]}})
    layer = _Bool(
        required=plain_must,
        filters=filters,
        text_filters=text_filters,
        restrictions=[*plain_must, *filters],
        optional=[*boosting_must, *should],
        alternatives=alternatives,
        text_is_optional=least == "0" and not text_is_required,
        settings=_boost_and_name(spec),
    )
    return inner.inside(layer)


def _required_text(must: list[Any], should: list[Any], text: Fused) -> tuple[Split, list[Any]]:
    """Returns the split of a `bool`'s text clauses, and those of them that must act as boosts."""
    if len(must) == 1:
        inner = split(must[0], text)
        if inner.boosts or not should:  # a boost inside would otherwise act on the lexical leg alone
            return inner, should
    # Without a `must`, the text's filter decides what matches, and `should` stays optional.
    clauses = {"must": must, "should": should, "minimum_should_match": 0, "filter": [{"match_all": {}}]}
    return Split([], {"bool": clauses}), []


def _has_boost(query: Any) -> bool:
    members = list(members_in(query))
    has_wrapper = any(key in _BOOSTS and isinstance(value, dict) for key, value in members)
    return has_wrapper or any(key == "boost" and value != 1 for key, value in members)


def _partition(queries: Any, test: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    passing: list[Any] = []
    failing: list[Any] = []
    for query in as_list(queries):
        (passing if test(query) else failing).append(query)
    return passing, failing


def inner_queries(query: Any, *bool_places: str) -> list[Any]:
    """Returns the queries that a wrapper, a `dis_max` or these places of a `bool` hold."""
    kind, spec = clause(query)
    if kind in WRAPPERS:
        return [wrapped] if isinstance(wrapped := spec.get(WRAPPERS[kind]), dict) else []
    if kind == "bool" and spec.keys() <= BOOL_KEYS:
        return [inner for place in bool_places for inner in as_list(spec.get(place))]
    return as_list(spec.get("queries")) if kind == "dis_max" else []


def is_hybrid(query: Any) -> bool:
    inner = inner_queries(query, "must", "should")
    return isinstance(query, dict) and ("hybrid" in query or any(map(is_hybrid, inner)))
