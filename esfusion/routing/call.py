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
from esfusion.search.report import Watcher
from esfusion.wire import PROFILE_HEADER, Plan, Refused, Reply

Failure: TypeAlias = EsfusionError | Refused | RecursionError


@dataclass(frozen=True, slots=True)
class Forwarded:
    """The driver sends the caller's request with these, which no longer hold esfusion's keys."""

    params: Mapping[str, str]
    body: bytes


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

    @property
    def target(self) -> str:
        """The index, alias or pattern, percent-encoded."""
        return self.facts.target

    @property
    def header_choice(self) -> str | None:
        return self.headers.get(PROFILE_HEADER)

    @cached_property
    def rule(self) -> IndexRule | None:
        return self.config.rule_for(self._indices()) if self.config.rules else None

    @property
    def text_rule(self) -> TextRule | None:
        return self.rule.text if self.rule else None

    @property
    def experiment(self) -> Experiment | None:
        return next((each for each in self.config.experiments.values() if each.covers(self._indices())), None)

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
