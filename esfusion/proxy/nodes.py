"""Which of the cluster's nodes answer, and which to ask next."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from esfusion.proxy import metrics

log = logging.getLogger("esfusion")

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15.0  # seconds between looks at a node that is down
_QUIET_SECONDS = 2.0  # a node that has owed an answer for this long is asked whether it is there
_TICK = 0.25


@dataclass(slots=True, eq=False)
class Node:
    url: str
    label: str  # its place in `upstream`. Metrics do not name hosts
    current: bool = True  # until a reload, after which its place may be another's
    failures: int = 0  # in a row
    look_at: float = 0.0
    heard_at: float = 0.0
    vetted_until: float = 0.0  # until then, it is known not to treat the proxy's certificate as a login
    # The requests that wait for it, oldest first, each with its start and whether it may be sent elsewhere.
    waits: dict[asyncio.Timeout, tuple[float, bool]] = field(default_factory=dict)

    def show(self, up: bool) -> None:
        if self.current:
            metrics.NODE_UP.labels(self.label).set(up)

    def answered(self) -> None:
        self.heard_at = time.monotonic()
        if self.failures:
            self.failures = 0
            self.show(up=True)
            log.info("a node is back", extra={"about": {"node": self.url}})

    def failed(self, cause: str) -> None:
        if not self.failures:
            self.show(up=False)
            log.warning(f"the node {self.url} is down", extra={"about": {"node": self.url, "cause": cause}})
        if not self.failures or self.look_at <= time.monotonic():  # many requests can meet one failure
            self.look_at = time.monotonic() + wait_after(self.failures)
            self.failures += 1

    def is_quiet(self, now: float) -> bool:
        oldest = next((started for started, _ in self.waits.values()), now)
        return now - max(oldest, self.heard_at) > _QUIET_SECONDS


def wait_after(failures: int) -> float:
    return min(_LONGEST_WAIT, _FIRST_WAIT * 2.0 ** min(failures, 16))


class Nodes:
    def __init__(self, urls: Sequence[str]) -> None:
        self.all = [Node(url, str(place)) for place, url in enumerate(urls)]
        self._turn = 0

    def take_over(self, before: "Nodes") -> None:
        """Copies the nodes' health from before a reload, so that no request goes to one that is known to be down."""
        down = {node.url: node for node in before.all if node.failures}
        for node in before.all:
            node.current = before is self
        for node in self.all:
            if old := down.get(node.url):
                node.failures, node.look_at = old.failures, old.look_at
            node.show(up=not node.failures)

    def in_turn(self) -> list[Node]:
        """Returns the nodes in the order to try.

        Those that are up take turns at being first, and the rest come last.
        """
        up = [node for node in self.all if not node.failures]
        self._turn += 1
        first = self._turn % len(up) if up else 0
        return [*up[first:], *up[:first], *(node for node in self.all if node.failures)]

    async def watch(self, probe: Callable[[Node], Awaitable[object]]) -> None:
        """Brings nodes back, and finds silent ones, without risking a caller's request on either."""
        async with asyncio.TaskGroup() as group:
            for node in self.all:
                group.create_task(self._watch(node, probe))

    async def _watch(self, node: Node, probe: Callable[[Node], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            if not (now >= node.look_at if node.failures else node.is_quiet(now)):
                continue
            await probe(node)
            if node.failures and not all(each.failures for each in self.all):
                for wait, (_, movable) in node.waits.items():
                    if movable and not wait.expired():
                        wait.reschedule(0)
