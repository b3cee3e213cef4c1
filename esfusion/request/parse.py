"""Reads a search request into a `Search`, whichever syntax it is written in."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from esfusion import checks
from esfusion.config import Config, Profile
from esfusion.config.limits import Limits
from esfusion.config.profile import BUILT_IN, Rerankers
from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError, OverLimit, Unsupported
from esfusion.request.body import Body, read_object, refuse_repeated_keys, with_default_models, with_vectors
from esfusion.request.boosts import Boosts, is_hybrid, split
from esfusion.request.pinned import without_pinned
from esfusion.request.queries import READS_VECTORS, as_list, find, members_in, without_inner_hits
from esfusion.request.retrievers import (
    Newer,
    count_legs,
    fuses,
    invalid,
    is_ours,
    read_hybrid,
    read_retriever,
    read_top_level,
)
from esfusion.request.search import Compound, Leg, Search, with_legs
from esfusion.request.text import FreeText, Text, free_texts, without_clicks
from esfusion.request.view import merge_url, read_view
from esfusion.wildcards import matches
from esfusion.wire import PROFILE_HEADER, Json, VectorOf, dumps, loads

Covered = Mapping[str, Sequence[str]]  # further fields that a rule covers, each with the listed ones whose text it has

_BEAM = 100
_MOST_TEXTS = 16  # whose vectors one search may ask for
_BY_MEANING = ("knn", "neural", "neural_sparse", "sparse_vector", "semantic", "text_expansion")
_WITH_COPIES = "with what they share copied to each, the legs"


@dataclass(frozen=True, slots=True)
class Choices:
    """The values of `fusion` that apply to a request, the weakest first."""

    standing: Sequence[Any]  # of its rule and its client
    own: Sequence[Any]

    @property
    def name_a_profile(self) -> bool:
        """Whether they settle the profile, whatever the default is."""
        return any(map(_stands_alone, (*self.standing, *self.own)))

    @property
    def insist(self) -> bool:
        """Whether the request itself names a profile or a method."""
        return any(map(_stands_alone, self.own))

    def profile(self, config: Config, default: str) -> Profile:
        """Returns the chosen profile. Each choice overrides the one before it, or adjusts it."""
        choices, profile = [*self.standing, *self.own], BUILT_IN[default]
        first = max((place for place, choice in enumerate(choices) if _stands_alone(choice)), default=0)
        for choice in choices[first:]:
            profile = config.profile(choice, profile)
        return profile


@dataclass(frozen=True, slots=True)
class Parsed:
    """A request, read once. Whether or not it can be fused, it can be forwarded."""

    given: Body  # as it came
    forwarded: Json  # without `fusion`, with a vector for each leg that names the embedder, and with pins written out
    syntax: str | None  # None if it has nothing to fuse
    choices: Choices
    rule: TextRule | None  # of the vectors that it searches
    asks_to_embed: Sequence[str]  # the texts of the legs that name the embedder
    chooses: bool  # it has a `fusion` of its own, even an empty one
    has_pins: bool
    has_min_score: bool
    has_fusing_retriever: bool
    shows_documents: bool
    names_vectors: bool  # it has a kNN search of its own on its rule's field
    searched: Sequence[str] = ()  # the fields of its free texts, if it may be a text search
    search: Search | None = None
    obstacle: EsfusionError | None = None  # why it cannot be fused, which matters only if its profile would fuse it

    @property
    def searches_unlisted_fields(self) -> bool:
        listed = self.rule.fields if self.rule else ()
        return not all(any(matches(each, name) for name in listed) for each in self.searched)

    @property
    def to_embed(self) -> Sequence[str]:
        """The texts whose vectors its fusion needs."""
        text = self.search.text if self.search and self.syntax == "text" else None
        return [*self.asks_to_embed, text.words] if text else self.asks_to_embed


def parse(
    given: Body,
    params: Mapping[str, str],
    headers: Mapping[str, str],
    config: Config,
    rule: TextRule | None,
    standing: Sequence[Any],
    covered: Covered,
    enrichers: Sequence[Json] = (),
    vector_of: Callable[[str], Any] = VectorOf,
) -> Parsed:
    """Reads a request under its index's rule. `enrichers` are its pipeline's, which name the models of its legs."""
    own = (_choice_in(headers.get(PROFILE_HEADER)), _choice_in(params.get("fusion")), given.value.get("fusion"))
    choices = Choices(standing, [choice for choice in own if choice is not None])
    body = {key: value for key, value in given.value.items() if key != "fusion"}
    url = {key: value for key, value in params.items() if key != "fusion"}

    syntax, texts = syntax_of(body, url, config.rerankers), []
    if not syntax and choices.own and "q" not in url and find(body.get("query"), "hybrid"):
        syntax = "hybrid"  # where it cannot be fused, which the caller who asked for fusion is told
    query = _query_alone(body, url) if not syntax and rule and rule.fields else None
    if rule and (texts := free_texts(query, [*rule.fields, *covered])):
        syntax = "text"
    if rule or standing or choices.own or syntax:
        refuse_repeated_keys(*given)
    rule = rule and _rule_of_vectors(rule, given.raw, choices.profile(config, "auto") if texts else None)
    asked: list[str] = []
    if rule and (b'"neural"' in given.raw or b'"query_vector_builder"' in given.raw):
        body = _with_vectors(with_default_models(body, enrichers), rule, config.limits, asked, vector_of)

    chooses = bool(choices.own) or "fusion" in given.value
    forwarded = _with_pins(body) if chooses or rule or standing or syntax else body
    may_name_vectors = asked or b'"knn"' in given.raw
    parsed = Parsed(
        *(given, forwarded, syntax, choices, rule, asked, chooses),
        searched=sorted({name for text in free_texts(query, None) for name in text.fields}),
        has_pins=forwarded is not body,
        has_min_score=body.get("min_score") is not None,
        has_fusing_retriever=syntax == "rank" or (syntax == "retriever" and fuses(body["retriever"])),
        shows_documents=body.get("size") != 0 or "size" in url or b"top_hits" in given.raw,
        names_vectors=bool(rule and rule.fields and may_name_vectors and _names_field(body, rule.vector_field)),
    )
    try:
        if rule and texts:
            search, obstacle = text_search(body, url, rule, texts, covered, vector_of)
            return replace(parsed, search=search, obstacle=obstacle)
        return replace(parsed, search=read_search(syntax, body, url, config, rule)) if syntax else parsed
    except EsfusionError as error:
        return replace(parsed, obstacle=error)


def without_own_keys(raw: bytes, limits: Limits) -> bytes:
    """Returns a search that the cluster takes, with no more changed than `fusion` and `pinned`."""
    given = read_object(raw, limits) if b'"fusion"' in raw or b'"pinned"' in raw else None
    if not given:
        return raw
    body = {key: value for key, value in given.items() if key != "fusion"}
    with suppress(EsfusionError):  # the cluster says what is wrong
        body = _with_pins(body)
    return raw if body == given else dumps(body)


def _with_pins(body: Json) -> Json:
    """Writes out each `pinned` query, so that it works on any cluster."""
    return body | {"query": without_pinned(body["query"])} if find(body.get("query"), "pinned") else body


def syntax_of(body: Json, params: Mapping[str, str], rerankers: Rerankers | None = None) -> str | None:
    """Returns "retriever", "rank", "hybrid", "sum" for top-level `query` and `knn`, or None without legs to fuse."""
    if "retriever" in body and is_ours(body["retriever"], rerankers or {}):
        return "retriever"
    if isinstance(body.get("rank"), dict) and "rrf" in body["rank"]:
        return "rank"
    if "q" not in params and is_hybrid(body.get("query")):  # `q` replaces the body's query
        return "hybrid"
    has_query = "q" in params or body.get("query") is not None
    if has_query + len(as_list(body.get("knn"))) > 1 and "rank" not in body and "retriever" not in body:
        return "sum"
    return None


def _query_alone(body: Json, url: Mapping[str, str]) -> Any:
    """Returns the query of a search that has no legs of its own."""
    if any(body.get(key) for key in ("knn", "retriever", "rank", "sub_searches")):
        return None
    try:
        return merge_url({}, url)[0]["query"] if "q" in url else body.get("query")
    except EsfusionError:  # the cluster says what is wrong
        return None


def read_search(
    syntax: str, given: Json, url: Mapping[str, str], config: Config | None = None, rule: TextRule | None = None
) -> Search:
    """Reads a search that brings its own legs."""
    body, params = merge_url(given, url)
    newer: Newer = {}
    boosts = None
    if syntax == "retriever":
        if config:  # before each is given a list of its ancestors' filters
            config.limits.check("legs", "the number of legs", count_legs(body["retriever"]))
        root = read_retriever(body.pop("retriever"), newer, config.rerankers if config else {})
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
    fields = rule.fields if rule else ()
    root = with_legs(root, lambda leg: leg if leg.is_vector else replace(leg, text=Text.of(leg.query, fields)))
    return replace(_search(syntax, root, body, params), newer=newer, boosts=boosts)


def text_search(
    given: Json,
    url: Mapping[str, str],
    rule: TextRule,
    texts: Sequence[Text],
    covered: Covered,
    vector_of: Callable[[str], Any] = VectorOf,
) -> tuple[Search, Unsupported | None]:
    """Returns a text search as two legs: its query without the boosts, and a kNN search under the same filters.

    If it cannot gain that leg, it is returned with its one, and the reason.
    """
    body, params = merge_url(given, url)
    query, obstacle = body.pop("query"), None
    if len(texts) > 1:  # either may be meant as a restriction
        obstacle = Unsupported("query", "it has two texts, so no kNN leg can be added", reason="two_texts")
    elif _searches_by_meaning(query):
        obstacle = Unsupported("query", "it has a vector clause, so no kNN leg can be added", reason="has_vectors")
    if obstacle:
        return _search("text", Compound("sum", (Leg(query, text=Text.among(texts, query)),)), body, params), obstacle
    finder = FreeText(texts[0], [*rule.fields, *covered])
    # The profile raises k to its depth.
    knn = {"field": rule.vector_field, "query_vector": vector_of(texts[0].words), "k": 1, "num_candidates": _BEAM}

    def legs_of(whole: Json) -> tuple[tuple[Leg, ...], Boosts | None]:
        parts = split(whole, finder)
        lexical = parts.leg if parts.boosts else whole
        filters = without_inner_hits([*parts.restrictions, *finder.restrictions_of(parts.core)])
        added, text = Leg({"knn": knn}, True, tuple(filters)), Text.among(texts, lexical)
        copied = dict.fromkeys(origin for name in text.fields for origin in covered.get(name, ()))
        return (Leg(lexical, text=text._replace(copied=tuple(copied))), added), parts.boosts

    legs, boosts = legs_of(query)
    unclicked = without_clicks(query, body["aggs"], finder) if "aggs" in body else query
    search = _search("text", Compound("sum", legs), body, params)  # the profile replaces the sum
    strict, before = finder.requires_every_word(query), () if unclicked == query else legs_of(unclicked)[0]
    return replace(search, boosts=boosts, requires_every_word=strict, before_clicks=before), None


def _search(syntax: str, root: Compound, body: Json, params: dict[str, str]) -> Search:
    pipeline = body.pop("search_pipeline", None)
    if isinstance(pipeline, dict) and "search_pipeline" in params:
        raise EsfusionError("Both named and inline search pipeline were specified. Please only specify one.")
    pipeline = params.pop("search_pipeline", pipeline)
    return Search(syntax, root, read_view(body, params), params, pipeline)


def with_boosts_outside(search: Search) -> Search:
    """Moves the boosts around the text of a request's only lexical leg to around the fusion."""
    children = search.root.children
    lexical = [leg for leg in search.legs if not leg.is_vector]
    if search.boosts or search.root.is_stage or len(lexical) != 1 or len(children) < 2 or list(children) != search.legs:
        return search
    (leg,) = lexical
    texts = free_texts(leg.query, None)
    parts = split(leg.query, FreeText(texts[0], None)) if len(texts) == 1 else None
    if not (parts and parts.boosts) or leg.options or leg.min_score is not None:
        return search
    # Boosts that the caller put on each leg would act twice.
    others = [each.query for each in search.legs if each is not leg]
    if _searches_by_meaning(leg.query) or find(others, "function_score"):
        return search
    plain = replace(leg, query=parts.leg, text=Text.among(texts, parts.leg))
    root = with_legs(search.root, lambda each: plain if each is leg else each)
    return replace(search, root=root, boosts=parts.boosts, boosts_of_leg=True)


def check_size(search: Search, limits: Limits) -> bytes:
    """Raises OverLimit if the legs would make too many or too large searches. Returns them as JSON."""
    searches = len(search.legs)
    limits.check("legs", "the number of legs", searches)
    shared, most = dumps((search.view.rest, search.pipeline)), 2 * limits.search_bytes
    written, sent, size = [], [], 0
    for leg in search.legs:
        query, filters = dumps(leg.query), dumps(leg.filters)
        copies = max(1, len(leg.vector_fields))  # each kNN clause takes its own copy of the filters
        searches += copies - 1
        limits.check("legs", "the number of legs, with each kNN clause as one,", searches)
        written += [query, filters]
        sent += [query, shared, *[filters] * copies]
        size += len(query) + len(shared) + copies * len(filters)
        if size > most:
            raise OverLimit("limits.search_bytes", f"{_WITH_COPIES} may take at most {most:,} bytes, or two searches")
    limits.check_values(f"{_WITH_COPIES} hold", *sent)
    return b"".join(written)


def _searches_by_meaning(query: Json) -> bool:
    members = list(members_in(query))
    scripts = (str(value) for key, value in members if key in ("script", "source", "inline"))
    has_clause = any(key in _BY_MEANING and isinstance(value, dict) for key, value in members)
    return has_clause or any(map(READS_VECTORS.search, scripts))


def _with_vectors(
    body: Json, rule: TextRule, limits: Limits, asked: list[str], vector_of: Callable[[str], Any]
) -> Json:
    """Puts a vector into each leg that names the rule's embedder, and its text into `asked`."""

    def counted(text: str) -> Any:
        asked.append(text)  # a vector takes far more room than the words that ask for it
        limits.check("legs", "the number of clauses that ask for a vector", len(asked))
        if len(set(asked)) > _MOST_TEXTS:
            raise EsfusionError(f"a search may ask for the vectors of at most {_MOST_TEXTS} texts")
        return vector_of(text)

    return with_vectors(body, rule.model_ids, counted)


def _names_field(body: Json, field: str) -> bool:
    clauses = (each for key, value in members_in(body) if key == "knn" for each in as_list(value))
    return any(isinstance(each, dict) and (field in each or each.get("field") == field) for each in clauses)


def _rule_of_vectors(rule: TextRule, raw: bytes, text_profile: Profile | None) -> TextRule:
    """Returns the rule for the vectors that a text search's profile names, or that any other search names itself."""
    by_field = {each.stored_field: each for each in (rule, *rule.others)}
    if not text_profile:
        return next((each for each in by_field.values() if dumps(each.vector_field) in raw), rule)
    field = text_profile.vector_field
    return by_field[checks.one_of(field, ("fusion", "vector_field"), by_field)] if field else rule


def _choice_in(text: str | None) -> Any:
    """Reads a choice from a URL or a header."""
    if text is not None and not text.strip():
        raise EsfusionError("fusion: is empty; in a URL or a header, give a profile's name or an object as JSON text")
    try:
        return loads(text.encode()) if text and text.startswith("{") else text
    except ValueError as error:
        raise EsfusionError(f"fusion: not valid JSON: {error}") from error


def _stands_alone(choice: Any) -> bool:
    return not isinstance(choice, dict) or "profile" in choice or "method" in choice
