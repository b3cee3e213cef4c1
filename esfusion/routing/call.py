"""A caller's request as the router sees it, and what can become of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

from esfusion.config import Config
from esfusion.config.experiment import Experiment
from esfusion.config.settings import IndexRule, TextRule
from esfusion.engines.memory import Facts
from esfusion.errors import EsfusionError, OverLimit
from esfusion.search.report import Outcome, Watcher
from esfusion.wire import PROFILE_HEADER, Plan, Refused, Reply

Failure: TypeAlias = EsfusionError | Refused | RecursionError


@dataclass(frozen=True, slots=True)
class Forwarded:
    """The driver sends the caller's request with these, which no longer hold esfusion's keys."""

    params: Mapping[str, str]
    body: bytes
    outcome: str | None = None  # for the response's header `X-Esfusion`
    detail: str | None = None  # the error that made a profile give way. It may quote the search, so it is never logged


# None means that the request goes to the cluster as it is.
Planned: TypeAlias = Plan[Reply | Forwarded] | None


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
    other_vectors: TextRule | None = None  # those of the rule's `also` that the search has chosen

    @property
    def target(self) -> str:
        """The index, alias or pattern, percent-encoded."""
        return self.facts.target

    @property
    def header_choice(self) -> str | None:
        return self.headers.get(PROFILE_HEADER)

    @cached_property
    def rule(self) -> IndexRule | None:
        return self.rule_of_pit or (self.config.rule_for(self._indices()) if self.config.rules else None)

    @property
    def text_rule(self) -> TextRule | None:
        return self.other_vectors or (self.rule.text if self.rule else None)

    @property
    def experiment(self) -> Experiment | None:
        return next((each for each in self.config.experiments.values() if each.covers(self._indices())), None)

    @property
    def is_concerned(self) -> bool:
        """Whether a rule or a choice applies to the search, whatever its body says."""
        return bool(self.rule or self.client_choice or self.header_choice is not None or "fusion" in self.params)

    @property
    def reason_without_legs(self) -> str:
        return "no_text" if self.text_rule and self.text_rule.fields else "nothing_to_fuse"

    @property
    def params_for_cluster(self) -> dict[str, str]:
        return {key: value for key, value in self.params.items() if key != "fusion"}

    def tell(self, outcome: Outcome) -> str:
        """Tells the watcher what became of the search, and returns that as a header's value."""
        if self.watcher:
            self.watcher(outcome)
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
