"""A search that concerns esfusion, with the profiles that were chosen for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from esfusion import checks
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError
from esfusion.routing.call import Call
from esfusion.routing.recognize import Recognized
from esfusion.search.pipelines import FoundPipeline
from esfusion.search.query_vectors import MAY_ASK_FOR_A_VECTOR, QueryVectors
from esfusion.syntax import read_search
from esfusion.syntax.body import refuse_repeated_keys
from esfusion.syntax.queries import clause
from esfusion.syntax.text import read_text_search
from esfusion.syntax.tree import HybridSearch, as_list
from esfusion.syntax.wrappers import with_default_models
from esfusion.wire import Json, dumps, loads


@dataclass(frozen=True)
class Asked:
    call: Call  # without the parameter `fusion`
    body: Json  # without the key `fusion`, and with a place for each vector that it asks the embedder for
    syntax: str | None
    own_choices: Sequence[Any]  # the request's own values of `fusion`, the weakest first
    vectors: QueryVectors | None

    @cached_property
    def search(self) -> HybridSearch:
        """The parsed search, with the kNN leg that a text search gains. Raises if there is none to fuse."""
        call, rule = self.call, self.call.text_rule
        if not (self.syntax == "text" and rule and self.vectors):
            return read_search(self.syntax or "", self.body, call.params, call.config.limits, call.config.rerankers)
        return read_text_search(self.body, call.params, rule, self.vectors.of)

    @property
    def choices(self) -> list[Any]:
        """Every value of `fusion` that applies, the weakest first."""
        standing = (self.call.rule and self.call.rule.profile, self.call.client_choice)
        return [*(choice for choice in standing if choice is not None), *self.own_choices]

    @property
    def names_a_profile(self) -> bool:
        """Whether the choices settle the profile, whatever the default is."""
        return any(map(_stands_alone, self.choices))

    @property
    def insists_on_a_profile(self) -> bool:
        """Whether the request itself names a profile or a method."""
        return any(map(_stands_alone, self.own_choices))

    def under(self, pipeline: FoundPipeline) -> "Asked":
        """Returns the search with the models that its pipeline names, for the embedder to answer those that it can."""
        processors = as_list(pipeline.definition.get("request_processors"))
        enrichers = [each for each in processors if clause(each)[0] == "neural_query_enricher"]
        if not (enrichers and self.vectors) or self.syntax == "text":
            return self
        return replace(self, body=self.vectors.put_into(with_default_models(self.body, enrichers)))

    def profile(self, default: str) -> Profile:
        """Returns the chosen profile. Each choice overrides the one before it, or adjusts it."""
        choices = self.choices
        first = max((place for place, choice in enumerate(choices) if _stands_alone(choice)), default=0)
        profile = BUILT_IN[default]
        for choice in choices[first:]:
            profile = self.call.config.profile(choice, profile)
        return profile


def read_request(call: Call, found: Recognized) -> Asked:
    """Takes esfusion's own keys out of a request."""
    refuse_repeated_keys(found.body, found.raw)
    choices = (_from_text(call.header_choice), _from_text(call.params.get("fusion")), found.body.get("fusion"))
    body = {key: value for key, value in found.body.items() if key != "fusion"}
    if "fusion" in call.params:
        call = replace(call, params=call.params_for_cluster)
    asked = Asked(call, body, found.syntax, [choice for choice in choices if choice is not None], None)
    if not call.text_rule:
        return asked
    rule = _chosen_vectors(asked, call.text_rule, found.raw)
    vectors = QueryVectors(rule, call.headers, call.config.limits)
    if MAY_ASK_FOR_A_VECTOR.search(found.raw):
        body = vectors.put_into(body)
    call = call if rule is call.text_rule else replace(call, other_vectors=rule)
    return replace(asked, call=call, body=body, vectors=vectors)


def _chosen_vectors(asked: Asked, rule: TextRule, raw: bytes) -> TextRule:
    """Returns the rule for the vectors that a text search's profile names, or that any other search names itself."""
    by_field = {each.stored_field: each for each in (rule, *rule.others)}
    if asked.syntax != "text":
        return next((each for each in by_field.values() if dumps(each.vector_field) in raw), rule)
    field = asked.profile("auto").vector_field if asked.choices else None
    return by_field[checks.one_of(field, ("fusion", "vector_field"), by_field)] if field else rule


def _from_text(text: str | None) -> Any:
    """Reads a choice from a URL or a header."""
    if text is not None and not text.strip():
        raise EsfusionError("fusion: is empty; in a URL or a header, give a profile's name or an object as JSON text")
    try:
        return loads(text.encode()) if text and text.startswith("{") else text
    except ValueError as error:
        raise EsfusionError(f"fusion: not valid JSON: {error}") from error


def _stands_alone(choice: Any) -> bool:
    return not isinstance(choice, dict) or "profile" in choice or "method" in choice
