"""Finds the words that a person typed, in a query that an application built around them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from esfusion.syntax.boosts import WRAPPERS, inner_queries
from esfusion.syntax.queries import all_of, clause
from esfusion.syntax.tree import as_list
from esfusion.syntax.words import words_of
from esfusion.wildcards import matches
from esfusion.wire import Json

_EVERYTHING: Json = {"match_all": {}}
_WORD_BY_WORD = ("best_fields", "most_fields", "cross_fields")
_ESCAPED = re.compile(r"\\.", re.DOTALL)
# A quote after a digit is an inch mark, brackets alone change nothing, and `c++` is a word.
_OPERATORS = r'[|*]|~\d|(^|[\s(])[-+]|(?<![\d"])"[^"]*"'
_SYNTAX = {
    "simple_query_string": re.compile(_OPERATORS),
    "query_string": re.compile(_OPERATORS + r'|["~:=<>!{}\[\]^?/]|&&|\b(AND|OR|NOT)\b'),
}


@dataclass(frozen=True, slots=True)
class FreeText:
    """One text, wherever a query searches these fields for it. With no fields, any will do."""

    text: str
    fields: Sequence[str] | None

    def is_in(self, query: Any) -> bool:
        if (found := _typed(query, self.fields)) is not None:
            return _words(found) == _words(self.text)
        return any(map(self.is_in, _inside(query, "must", "should", "filter")))

    def is_repeated_by(self, query: Any) -> bool:
        found = None if inner_queries(query, "must", "should") else words_of(query)
        return found is not None and _words(found.text) == _words(self.text)

    def restrictions_of(self, query: Any) -> list[Json]:
        allowed = self._allowed(query)
        return [] if allowed is _EVERYTHING else [allowed]

    def _allowed(self, query: Any) -> Any:
        """Returns what the query would match if the text matched every document."""
        kind, spec = clause(query)
        if not self.is_in(query):
            return query
        if kind in WRAPPERS:
            return self._allowed(spec[WRAPPERS[kind]])
        if kind == "nested":
            inner = self._allowed(spec["query"])
            return inner if inner is _EVERYTHING else {kind: spec | {"query": inner}}
        if kind == "dis_max":
            return self._allowed_by_bool({"should": spec["queries"]})
        return self._allowed_by_bool(spec) if kind == "bool" else _EVERYTHING

    def _allowed_by_bool(self, spec: Json) -> Json:
        required = [self._allowed(each) for place in ("must", "filter") for each in as_list(spec.get(place))]
        should, least = [self._allowed(each) for each in as_list(spec.get("should"))], spec.get("minimum_should_match")
        filters = [each for each in required if each is not _EVERYTHING]
        one_will_do = least in (None, 1, "1") and any(each is _EVERYTHING for each in should)
        if not one_will_do and (least is not None or not required):
            counted: Json = {"should": should} if least is None else {"should": should, "minimum_should_match": least}
            if required:  # beside a required clause, `should` can be optional, so one stands in for those
                counted["filter"] = _EVERYTHING
            filters.append({"bool": counted})
        if spec.get("must_not"):
            filters.append({"bool": {"must_not": spec["must_not"]}})
        return all_of(*filters) if filters else _EVERYTHING


def free_texts(query: Any, fields: Sequence[str] | None) -> list[FreeText]:
    """Returns the different texts that a query ranks by. One that only boosts beside a required text is not listed."""
    by_words: dict[tuple[str, ...], str] = {}
    for text in _ranking_texts(query, fields):
        by_words.setdefault(_words(text), text)
    return [FreeText(text, fields) for text in by_words.values()]


def _ranking_texts(query: Any, fields: Sequence[str] | None) -> list[str]:
    if (text := _typed(query, fields)) is not None:
        return [text]
    required = [text for inner in _inside(query, "must") for text in _ranking_texts(inner, fields)]
    if required and clause(query)[0] != "dis_max":
        return required
    optional = required or [
        text for inner in as_list(_bool_of(query).get("should")) for text in _ranking_texts(inner, fields)
    ]
    # Applications often try some of the words again, such as without the stop words.
    longest = max((set(_words(text)) for text in optional), key=len, default=set())
    return [text for text in optional if not set(_words(text)) < longest]


def _bool_of(query: Any) -> Json:
    kind, spec = clause(query)
    return spec if kind == "bool" and inner_queries(query, "should") else {}


def _inside(query: Any, *bool_places: str) -> list[Any]:
    kind, spec = clause(query)
    return [spec.get("query")] if kind == "nested" else inner_queries(query, *bool_places)


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def _typed(query: Any, fields: Sequence[str] | None) -> str | None:
    """Returns a clause's text, if it looks for each word by itself in one of these fields."""
    kind, spec = clause(query)
    if kind == "match" and len(spec) == 1:
        ((name, value),) = spec.items()
        text, searched = value.get("query") if isinstance(value, dict) else value, [name]
    elif kind in ("multi_match", "combined_fields", *_SYNTAX) and spec.get("type", "best_fields") in _WORD_BY_WORD:
        named = as_list(spec.get("fields") or spec.get("default_field") or "*")
        text, searched = spec.get("query"), [str(each).partition("^")[0] for each in named]
    else:
        return None
    if not (isinstance(text, str) and any(map(str.isalnum, text))):
        return None
    if fields is not None and not any(matches(pattern, field) for pattern in searched for field in fields):
        return None
    if kind not in _SYNTAX or str(spec.get("flags", "ALL")).upper() == "NONE":
        return text
    return None if _SYNTAX[kind].search(_ESCAPED.sub("_", text)) else _ESCAPED.sub(lambda found: found[0][1], text)
