"""Finds the words that a person typed, in a query that an application built around them.

A clause that gives up its text stops restricting the kNN leg, so this fails closed. It knows a short list of clauses
and keys, and any other clause stays whole. So does one that may only happen to hold the words that the user typed.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from esfusion.request.boosts import BOOL_KEYS, WRAPPERS, inner_queries
from esfusion.request.lucene import SYNTAX, Typed, field_picked_by, read_syntax, unescaped
from esfusion.request.queries import all_of, as_list, clause, fields_in, find, members_in
from esfusion.wildcards import matches
from esfusion.wire import Json

_ANY_CLAUSE = {"boost", "_name"}
_ANY_TEXT = _ANY_CLAUSE | {
    *("query", "operator", "minimum_should_match", "analyzer", "lenient", "zero_terms_query", "cutoff_frequency"),
    *("fuzziness", "prefix_length", "max_expansions", "fuzzy_transpositions", "fuzzy_rewrite"),
    "auto_generate_synonyms_phrase_query",
}
_ON_FIELDS = _ANY_TEXT | {"fields", "type", "tie_breaker", "slop"}
_WITH_SYNTAX = _ON_FIELDS | {
    *("default_field", "default_operator", "flags", "escape", "analyze_wildcard", "allow_leading_wildcard", "rewrite"),
    *("fuzzy_max_expansions", "fuzzy_prefix_length", "max_determinized_states", "enable_position_increments"),
    *("phrase_slop", "quote_analyzer", "quote_field_suffix", "time_zone"),
}
_FUNCTIONS = {"functions", "weight", "field_value_factor", "script_score", "random_score", "gauss", "exp", "linear"}
# The clauses that can hold the text, with all the keys that they may have. A `min_score` is none of them.
_TEXT_CLAUSES = {
    "match": _ANY_TEXT,
    "multi_match": _ON_FIELDS,
    "combined_fields": _ON_FIELDS,
    "query_string": _WITH_SYNTAX,
    "simple_query_string": _WITH_SYNTAX,
}
_COMPOUNDS = {
    "bool": BOOL_KEYS,
    "dis_max": _ANY_CLAUSE | {"queries", "tie_breaker"},
    "nested": _ANY_CLAUSE | {"query", "path", "score_mode", "ignore_unmapped", "inner_hits"},
    "function_score": _ANY_CLAUSE | _FUNCTIONS | {"query", "score_mode", "boost_mode", "max_boost"},
    "script_score": _ANY_CLAUSE | {"query", "script"},
    "boosting": _ANY_CLAUSE | {"positive", "negative", "negative_boost"},
    "pinned": _ANY_CLAUSE | {"organic", "ids", "docs"},
}
_PHRASES = ("match_phrase", "match_phrase_prefix", "match_bool_prefix")
_WORD_BY_WORD = ("best_fields", "most_fields", "cross_fields")
_MOST_FIELDS = 256  # each is looked for in each of the best hits
_EVERYTHING: Json = {"match_all": {}}

_CODE = re.compile(r"(?=\S*[^\W\d])(?=(?:\S*?\d){3})\w(?:\S*\w)?")  # a word with a letter and several digits

# These show no count to click on, as for the ends of a price slider.
_METRICS = ("min", "max", "avg", "sum", "stats", "extended_stats", "percentiles", "cardinality", "value_count")
_AROUND_ONE = WRAPPERS | {"constant_score": "filter"}
# What stands in a click's place, since `should` clauses count for more in a `bool` that has no others.
_NEUTRAL = {"must": "match_all", "filter": "match_all", "must_not": "match_none"}


class Text(NamedTuple):
    words: str
    fields: Sequence[str]  # names or patterns; none if the index's defaults are searched
    by_word: bool = False  # each word has a clause of its own
    copied: Sequence[str] = ()  # fields that the mapping copies to those

    @property
    def paths(self) -> list[str]:
        """Where a document's source may hold what is searched."""
        return [*self.fields, *self.copied]

    @classmethod
    def of(cls, query: Any, text_fields: Sequence[str] = ()) -> "Text | None":
        """Returns what a leg looks for: its free text in `text_fields`, or else in any field, or else its phrase."""
        texts = (text_fields and free_texts(query, text_fields)) or free_texts(query, None) or scored_texts(query)
        return cls.among(texts, query) if texts else None

    @classmethod
    def among(cls, texts: Sequence["Text"], query: Any) -> "Text":
        """Returns the longest of a query's texts, with every field in which the query looks for it."""
        longest = max(texts, key=lambda text: len(text.words.split()))
        return next((each for each in scored_texts(query) if each.words == longest.words), longest)


@dataclass(frozen=True, slots=True)
class FreeText:
    """Tells which clauses of a query hold its one free text."""

    text: Text
    text_fields: Sequence[str] | None  # None if any field will do

    def is_in(self, query: Any) -> bool:
        texts = free_texts(query, self.text_fields)
        return any(_same_words(each, self.text) or self._is_a_word(each) for each in texts)

    def _is_a_word(self, found: Text) -> bool:
        whole = self.text
        return whole.by_word and found.words.strip() in whole.words.split() and set(found.fields) <= set(whole.fields)

    def is_repeated_by(self, query: Any) -> bool:
        scored = [] if inner_queries(query, "must", "should") else scored_texts(query)
        return bool(scored) and _same_words(scored[0], self.text)

    def is_repeated_by_filter(self, query: Any, beside_required_text: bool) -> bool:
        """A filter on one of the text's fields may name a shop or a brand, and must hold if the user types that."""
        found = _free_text(query, self.text_fields)
        if not (found and _same_words(found, self.text)) or _typed(query).rest:
            return False
        own, theirs = found.fields, self.text.fields
        on_its_fields = set(own) == set(theirs) or (len(own) > 1 and set(own) < set(theirs) and own[0] == theirs[0])
        # If it asks no more than the text does, it was not written for the text.
        is_stricter = not _settings(query).keys().isdisjoint(("operator", "default_operator", "minimum_should_match"))
        return on_its_fields and (is_stricter or not beside_required_text)

    def requires_every_word(self, query: Any) -> bool:
        """Tells whether a query that holds the text says that a match must have all of its words."""
        kind, spec = clause(query)
        if kind in _TEXT_CLAUSES:
            least = str(_settings(query).get("minimum_should_match")).strip()
            return _joins_by_and(query) or least == "100%" or _typed(query).requires_all

        def verdicts(*places: str) -> list[bool]:
            clauses = (each for place in places for each in as_list(spec.get(place)))
            return [self.requires_every_word(each) for each in clauses if self.is_in(each)]

        required, optional = verdicts("must", "filter", WRAPPERS.get(kind, "query")), verdicts("should", "queries")
        least = str(spec.get("minimum_should_match", 0))
        if least in ("100%", str(len(as_list(spec.get("should"))))) and least != "0":
            required, optional = required + optional, []
        one_is_needed = optional and (not required or least != "0")
        return any(required) or (self.text.by_word and len(required) > 1) or bool(one_is_needed and all(optional))

    def restrictions_of(self, query: Any) -> list[Json]:
        """Returns what a query would still require if the text matched every document."""
        allowed = self._allowed(query)
        return [] if allowed is _EVERYTHING else [allowed]

    def _allowed(self, query: Any) -> Any:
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
        if kind == "bool":
            return self._allowed_by_bool(spec)
        rest = _typed(query).rest
        return {kind: {key: spec[key] for key in spec if key != "_name"} | {"query": rest}} if rest else _EVERYTHING

    def _allowed_by_bool(self, spec: Json) -> Json:
        must, given = as_list(spec.get("must")), as_list(spec.get("filter"))
        text_is_required = any(map(self.is_in, must))
        filters = [each for each in map(self._allowed, must) if each is not _EVERYTHING]
        filters += [each for each in given if not self.is_repeated_by_filter(each, text_is_required)]
        should, least = [self._allowed(each) for each in as_list(spec.get("should"))], spec.get("minimum_should_match")
        one_will_do = least in (None, 1, "1") and any(each is _EVERYTHING for each in should)
        if not one_will_do and (least is not None or not (must or given)):
            counted: Json = {"should": should} if least is None else {"should": should, "minimum_should_match": least}
            if must or given:  # beside a required clause, `should` can be optional, so one stands in for those
                counted["filter"] = _EVERYTHING
            filters.append({"bool": counted})
        if spec.get("must_not"):
            filters.append({"bool": {"must_not": spec["must_not"]}})
        return all_of(*filters) if filters else _EVERYTHING


def free_texts(query: Any, text_fields: Sequence[str] | None) -> list[Text]:
    """Returns the different free texts that a query ranks by. One that only boosts a required text is not listed."""
    if found := _free_text(query, text_fields):
        return [found]
    kind, spec = clause(query)
    if kind not in _COMPOUNDS or not spec.keys() <= _COMPOUNDS[kind]:
        return []

    def texts_at(*places: str) -> list[list[Text]]:
        return [free_texts(inner, text_fields) for at in places for inner in as_list(spec.get(at))]

    branches, least = texts_at("should", "queries"), str(spec.get("minimum_should_match", 0))
    required = list(chain(*_word_by_word(texts_at("must", WRAPPERS.get(kind, "query")))))
    branches = branches if required else _word_by_word(branches)
    optional = list(chain(*branches))
    if required:
        # Other words in other fields may be what the user typed, and the required ones a restriction.
        rivals = [text for text in optional if not _may_boost(text, required[0])]
        counted = [text for text in optional if least != "0" and _same_words(text, required[0])]
        return _all_needed([*required, *rivals, *counted])
    any_will_do = least in ("0", "1") and all(len(texts) < 2 for texts in branches)
    return _any_will_do(optional) if any_will_do else _all_needed(optional)


def _word_by_word(clauses: list[list[Text]]) -> list[list[Text]]:
    """Returns the texts of clauses side by side as one, if each is another single word in the same fields."""
    texts = list(chain(*clauses))
    is_each_a_word = all(len(each) < 2 for each in clauses) and all(len(text.words.split()) == 1 for text in texts)
    if not is_each_a_word or len(set(map(_tokens, texts))) < 2 or any(text.fields != texts[0].fields for text in texts):
        return clauses
    return [[Text(" ".join(text.words.strip() for text in texts), texts[0].fields, by_word=True)]]


def _may_boost(optional: Text, required: Text) -> bool:
    in_its_fields = all(any(matches(each, name) for each in required.fields or ["*"]) for name in optional.fields)
    return in_its_fields or set(_tokens(optional)) <= set(_tokens(required))


def _all_needed(texts: Sequence[Text]) -> list[Text]:
    """The same words in other fields are another text, since they may be there to restrict."""
    return list({(_tokens(text), frozenset(text.fields)): text for text in reversed(texts)}.values())[::-1]


def _any_will_do(texts: Sequence[Text]) -> list[Text]:
    """Applications try the words in one field after another, and some of them again, such as without stop words."""
    by_tokens: dict[tuple[str, ...], list[Text]] = {}
    for text in texts:
        by_tokens.setdefault(_tokens(text), []).append(text)
    longest = max(map(set, by_tokens), key=len, default=set[str]())
    return [_joined(same) for tokens, same in by_tokens.items() if not set(tokens) < longest]


def scored_texts(query: Any) -> list[Text]:
    """Returns every text that adds to a query's score, phrases too, each with all the fields that it is sought in."""
    by_words: dict[str, list[Text]] = {}
    for text in _scored(query):
        by_words.setdefault(text.words, []).append(text)
    return list(map(_joined, by_words.values()))


def _scored(query: Any) -> Iterator[Text]:
    kind, spec = clause(query)
    if _is_on_text(kind, spec):
        yield Text(_typed(query).words or unescaped(str(_settings(query).get("query"))), _fields(query))
    elif kind in _COMPOUNDS:
        for place in ("must", "should", "queries", WRAPPERS.get(kind, "query")):
            for inner in as_list(spec.get(place)):
                yield from _scored(inner)


def _joined(texts: Sequence[Text]) -> Text:
    fields = dict.fromkeys(field for text in texts for field in text.fields)
    return texts[0]._replace(fields=list(fields)[:_MOST_FIELDS])


def _tokens(text: Text) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.words.casefold()))


def _same_words(one: Text, other: Text) -> bool:
    return one.words == other.words or _tokens(one) == _tokens(other)


def _settings(query: Any) -> Json:
    """Returns a text clause's settings, which a clause on one field keeps under that field."""
    kind, spec = clause(query)
    if kind not in ("match", *_PHRASES):
        return spec
    by_field = (value if isinstance(value, dict) else {"query": value} for value in spec.values())
    return {key: each for settings in by_field for key, each in settings.items()}


def _joins_by_and(query: Any) -> bool:
    settings = _settings(query)
    return str(settings.get("operator", settings.get("default_operator"))).lower() == "and"


def _fields(query: Any) -> list[str]:
    kind, spec = clause(query)
    given = spec if kind in ("match", *_PHRASES) else as_list(spec.get("fields") or spec.get("default_field"))
    return [str(field).partition("^")[0] for field in given]


def _typed(query: Any) -> Typed:
    """Returns a text clause's words, of which there are none if its syntax leaves no free text."""
    kind, settings, fields = clause(query)[0], _settings(query), _fields(query)
    if not isinstance(given := settings.get("query"), str):
        return Typed("")
    if kind not in SYNTAX or str(settings.get("flags", "ALL")).upper() == "NONE":
        return Typed(given)
    typed = read_syntax(kind, given, fields[0] if len(fields) == 1 else None, _joins_by_and(query))
    # The engine counts operands for a `minimum_should_match`, and an `escape` turns the syntax off.
    return typed if typed and not (typed.rest and settings.keys() & {"minimum_should_match", "escape"}) else Typed("")


def _is_on_text(kind: str, spec: Json) -> bool:
    return len(spec) == 1 if kind in ("match", *_PHRASES) else kind in _TEXT_CLAUSES


def _free_text(query: Any, text_fields: Sequence[str] | None) -> Text | None:
    """Returns a clause's text, if it looks for each word by itself in one of these fields."""
    kind, spec = clause(query)
    if kind not in _TEXT_CLAUSES or not _is_on_text(kind, spec):
        return None
    settings = _settings(query)
    if not (settings.keys() <= _TEXT_CLAUSES[kind] and settings.get("type", "best_fields") in _WORD_BY_WORD):
        return None
    text = Text(_typed(query).words, _fields(query))
    searched = text.fields or ["*"]
    is_listed = text_fields is None or any(matches(each, name) for each in searched for name in text_fields)
    return text if is_listed and any(map(str.isalnum, text.words)) else None


def first_code(terms: list[str]) -> str | None:
    """Returns the first of these words that is a code, such as a SKU or an error number."""
    codes = (_CODE.match(term[:64].lstrip("\"'([")) for term in terms if not term.isalpha())
    return next((code[0] for code in codes if code), None)


def is_only_codes(text: str) -> bool:
    """Tells whether each word of a query is a code or a number, with at least three digits in all."""
    terms = [term for term in text.split() if any(map(str.isalnum, term))]
    # Scripts without case, such as Chinese, also do without spaces, so a whole sentence can look like a code.
    if any(letter.isalpha() and letter.upper() == letter.lower() for letter in text):
        return False
    has_digits = len(re.findall(r"\d", text)) >= 3
    return has_digits and all(first_code([term]) or not any(map(str.isalpha, term)) for term in terms)


def without_clicks(query: Any, aggs: Any, text: FreeText) -> Any:
    """Returns a query as it was before any click on a facet: a filter on a field that is also aggregated on."""
    named = Counter(value for key, value in members_in(aggs) if key == "field" and isinstance(value, str))
    metrics = (spec for kind, spec in members_in(aggs) if kind in _METRICS and isinstance(spec, dict))
    faceted = set(named - Counter(str(spec.get("field")) for spec in metrics)) | fields_in([aggs]) - {"field"}

    def is_click(each: Any) -> bool:
        in_syntax = (field_picked_by(str(spec.get("query"))) for spec in find(each, "query_string"))
        return bool(fields := fields_in([each]).union(*in_syntax)) and fields <= faceted and not text.is_in(each)

    def unclicked(each: Any) -> Any:
        kind, spec = clause(each)
        if (place := _AROUND_ONE.get(kind)) in spec:
            return {kind: spec | {place: unclicked(spec[str(place)])}}
        if kind != "bool":
            return each
        changed: dict[str, Any] = {}
        for place in _NEUTRAL.keys() & spec.keys():
            given = as_list(spec[place])
            inner = given if place == "must_not" else map(unclicked, given)
            neutral: Any = {_NEUTRAL[place]: {}}
            kept = [neutral if is_click(old) else new for old, new in zip(given, inner, strict=True)]
            changed |= {place: kept} if kept != given else {}
        if len(should := as_list(spec.get("should"))) == 1 and (only := unclicked(should[0])) != should[0]:
            changed["should"] = [only] if text.is_in(only) else should
        return {kind: spec | changed}

    return unclicked(query)
