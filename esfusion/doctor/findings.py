"""What the checks find."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Level = Literal["ok", "warn", "fail"]


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str  # unless all is well, it ends with the fix


@dataclass(frozen=True, slots=True)
class Notes:
    """Passes on each finding about one subject as it is made, since a model or a node can take a while."""

    report: Callable[[Finding], None]
    subject: str = ""

    def on(self, subject: str) -> "Notes":
        return Notes(self.report, subject)

    def ok(self, text: str) -> None:
        self.report(Finding("ok", self.subject, text))

    def warn(self, problem: str, fix: str) -> None:
        self.problem("warn", problem, fix)

    def fail(self, problem: str, fix: str) -> None:
        self.problem("fail", problem, fix)

    def problem(self, level: Level, problem: str, fix: str) -> None:
        self.report(Finding(level, self.subject, f"{problem.rstrip('.')}. {fix}".strip()))
