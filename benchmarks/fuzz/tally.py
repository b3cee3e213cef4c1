"""What became of the cases."""

import threading
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind of case, and outcome
    passed_on: dict[str, list[int]] = field(default_factory=dict)  # the searches that met each fault of an engine
    failures: list[str] = field(default_factory=list)
    fused: int = 0  # searches that reached fusion and got a 200
    slowest: float = 0  # seconds that one search took

    def count(self, kind: str, outcome: str) -> None:
        with _lock:
            self.counts[kind, outcome] += 1

    def fail(self, problem: str, repeat: str, case: str) -> None:
        self.failures.append(problem)
        print(f"FAILED {problem}\n  repeat: {repeat}\n  {case[:3000]}\n", end="", flush=True)


_lock = threading.Lock()
