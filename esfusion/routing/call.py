"""A caller's search as the plan sees it, and what can become of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from esfusion.config import Config
from esfusion.config.experiment import Experiment
from esfusion.config.settings import IndexRule
from esfusion.engines.memory import Facts
from esfusion.errors import EsfusionError, OverLimit
from esfusion.search.report import Watcher
from esfusion.wire import PROFILE_HEADER, Plan, Refused, Reply


@dataclass(frozen=True, slots=True)
class Forward:
    """The driver sends the caller's request with these, which no longer hold esfusion's keys."""

    params: Mapping[str, str]
    body: bytes


@dataclass(frozen=True, slots=True)
class Call:
    """A search, apart from its body."""

    config: Config
    facts: Facts
    params: Mapping[str, str]
    headers: Mapping[str, str]  # in lower case
    client_choice: Any
    watcher: Watcher | None = None
    may_be_stranger: bool = False  # the config is not the caller's own

    @property
    def target(self) -> str:
        return self.facts.target

    @property
    def header_choice(self) -> str | None:
        return self.headers.get(PROFILE_HEADER)

    @property
    def rule(self) -> IndexRule | None:
        return self.config.rule_for(self._indices()) if self.config.rules else None

    @property
    def experiment(self) -> Experiment | None:
        return next((each for each in self.config.experiments.values() if each.covers(self._indices())), None)

    def refusal(self, error: EsfusionError | Refused | RecursionError) -> Reply:
        if self.watcher and isinstance(error, OverLimit):
            self.watcher(error)
        return failure(error)

    def _indices(self) -> list[str]:
        names = [name for name in unquote(self.target).split(",") if not name.startswith("-")]
        return ["*" if name in ("", "_all") else name for name in names]


def failure(error: EsfusionError | Refused | RecursionError) -> Reply:
    if isinstance(error, RecursionError):
        error = EsfusionError("the search is nested too deeply", kind="parsing_exception")
    return error.reply if isinstance(error, Refused) else Reply(error.status, error.body())


def answer_with(answer: Reply | Forward) -> Plan[Reply | Forward]:
    return answer
    yield
