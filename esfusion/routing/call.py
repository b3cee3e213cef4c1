"""A caller's request as the router sees it, and what can become of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from esfusion.config import Config
from esfusion.config.experiment import Experiment
from esfusion.config.settings import IndexRule, TextRule
from esfusion.engines.mappings import fields_covered_by
from esfusion.engines.memory import SHORT, Fact, Facts
from esfusion.errors import EsfusionError, OverLimit
from esfusion.request.body import Body
from esfusion.request.parse import Covered, Parsed, parse
from esfusion.search.report import Report
from esfusion.wire import PROFILE_HEADER, Json, Plan, Refused, Reply, VectorOf

Failure: TypeAlias = EsfusionError | Refused | RecursionError
_COVERED = Fact[Covered]("fields that text_fields cover", SHORT)


class Outcome(NamedTuple):
    """What became of a search that esfusion was asked to fuse."""

    kind: str  # "fused", "degraded" or "forwarded"
    reason: str | None = None  # one of those in `decide.py`
    cause: EsfusionError | Refused | None = None  # that made its profile give way
    fields: Sequence[str] = ()  # that the reason is about
    only_reorders: bool = False  # its text requires every word
    rule: IndexRule | None = None

    def __str__(self) -> str:
        return f"{self.kind}; reason={self.reason}" if self.reason else self.kind


class Forwarded(NamedTuple):
    """The driver sends the caller's request with these, which no longer hold esfusion's keys."""

    params: Mapping[str, str]
    body: bytes
    outcome: str | None = None  # for the response's header `X-Esfusion`


# None means that the request goes to the cluster as it is.
Planned: TypeAlias = Plan[Reply | Forwarded] | None
# Is told of each fused search as it ends, of each outcome, and of each refusal at a limit.
Watcher: TypeAlias = Callable[[Report | Outcome | OverLimit], None]


@dataclass(frozen=True)
class Call:
    """A search, apart from its body."""

    config: Config
    facts: Facts
    params: Mapping[str, str]
    headers: Mapping[str, str]  # in lower case
    client_choice: Any = None
    watcher: Watcher | None = None
    may_be_stranger: bool = False  # the config is not the caller's own
    has_pit: bool = False  # the target is the indices of its point in time, and not in its URL
    rule_of_pit: IndexRule | None = None
    covered: Covered | None = None  # None until it has been looked up

    @property
    def target(self) -> str:
        """The index, alias or pattern, percent-encoded."""
        return self.facts.target

    @cached_property
    def rule(self) -> IndexRule | None:
        return self.rule_of_pit or (self.config.rule_for(self._indices()) if self.config.rules else None)

    @property
    def text_rule(self) -> TextRule | None:
        return self.rule.text if self.rule else None

    @property
    def experiment(self) -> Experiment | None:
        return next((each for each in self.config.experiments.values() if each.covers(self._indices())), None)

    @property
    def chooses(self) -> bool:
        """Whether its URL or a header chooses a profile."""
        return PROFILE_HEADER in self.headers or "fusion" in self.params

    @property
    def is_concerned(self) -> bool:
        """Whether a rule or a choice applies to the search, whatever its body says."""
        return bool(self.rule or self.client_choice or self.chooses)

    @property
    def reason_without_legs(self) -> str:
        return "no_text" if self.text_rule and self.text_rule.fields else "nothing_to_fuse"

    @property
    def params_for_cluster(self) -> dict[str, str]:
        return {key: value for key, value in self.params.items() if key != "fusion"}

    def parse(self, body: Body, enrichers: Sequence[Json] = (), vector_of: Callable[[str], Any] = VectorOf) -> Parsed:
        standing = [choice for choice in (self.rule and self.rule.profile, self.client_choice) if choice is not None]
        known = self.text_rule, standing, self.covered or {}
        return parse(body, self.params, self.headers, self.config, *known, enrichers, vector_of)

    def with_covered_fields(self) -> Plan["Call"]:
        listed = self.text_rule.fields if self.text_rule else ()
        look_up = fields_covered_by(listed, self.target, self.params)
        return replace(self, covered=(yield from self.facts.recall(_COVERED, look_up, listed)) if listed else {})

    def tell(self, outcome: Outcome) -> str:
        """Tells the watcher what became of the search, and returns that as a header's value."""
        if self.watcher:
            self.watcher(outcome._replace(rule=self.rule))
        return str(outcome)

    def forward_unread(self, raw: bytes, reason: str | None = None) -> Forwarded:
        """Forwards a search in which nothing was found to fuse, and says so if a rule or a choice applies."""
        outcome = self.tell(Outcome("forwarded", reason or self.reason_without_legs)) if self.is_concerned else None
        return Forwarded(self.params_for_cluster, raw, outcome)

    def refusal(self, error: Failure) -> Reply:
        """Returns an error as the caller's answer, and tells the watcher if it is about a limit."""
        if self.watcher and isinstance(error, OverLimit):
            self.watcher(error)
        return as_reply(error)

    def _indices(self) -> list[str]:
        names = [name for name in unquote(self.target).split(",") if not name.startswith("-")]
        return ["*" if name in ("", "_all") else name for name in names]


def as_reply(error: Failure) -> Reply:
    if isinstance(error, RecursionError):
        error = EsfusionError("the search is nested too deeply", kind="parsing_exception")
    return error.reply if isinstance(error, Refused) else Reply(error.status, error.body())


def answer_with(answer: Reply | Forwarded) -> Plan[Reply | Forwarded]:
    """Returns a plan that sends nothing."""
    return answer
    yield
