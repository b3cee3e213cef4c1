"""Paces the sweeps of `esfusion embed`. A sweep reads every text, so a follower does one a little at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

from esfusion.clients.cluster import Cluster
from esfusion.errors import EsfusionError
from esfusion.vectors.layout import layouts_of
from esfusion.vectors.recipe import vector_index_of
from esfusion.vectors.sweep import sweep_page

_REST = 20  # times as long as the last sweep took
_IDLE_SECONDS = 3600  # between sweeps while nothing is written, for the entries whose day is over


class Sweeper:
    def __init__(self, cluster: Cluster, names: Sequence[str], say: Callable[[str], None]) -> None:
        self._cluster, self._names, self._say = cluster, names, say
        self._pages: Iterator[int] | None = None
        self._is_due, self._ended_at, self._took = True, -math.inf, 0.0
        self._last_failure = ""

    def go_on(self, has_changed: bool, seconds: float) -> int:
        """Sweeps for about this long, if a sweep is due or under way. Returns how many entries it found gone."""
        started, gone = time.monotonic(), 0
        self._is_due |= has_changed or started > self._ended_at + _IDLE_SECONDS
        if not self._pages and self._is_due and started > self._ended_at + _REST * self._took:
            self._pages, self._is_due, self._took = self._sweep(), False, 0.0
        while self._pages and time.monotonic() - started < seconds:
            if (found := next(self._pages, None)) is None:
                self._pages, self._ended_at = None, time.monotonic()
                self._took += self._ended_at - started
            gone += found or 0
        self._took += time.monotonic() - started if self._pages else 0
        return gone

    def _sweep(self) -> Iterator[int]:
        for name in self._names:
            try:
                yield from self._sweep_index(name)
            except EsfusionError as error:
                if (failure := f"did not sweep {name}: {error}") != self._last_failure:
                    self._say(failure)
                self._is_due, self._last_failure = True, failure

    def _sweep_index(self, name: str) -> Iterator[int]:
        """Sweeps one vector index against the documents of every rule that uses it."""
        cluster, patterns, uses = self._cluster, set[str](), []
        for rule in cluster.config.rules:
            every = (rule.text, *rule.text.others) if rule.text and rule.text.fields else ()
            texts = [each for each in every if vector_index_of(each).name == name]
            for pattern in rule.patterns if texts else ():
                patterns.add(pattern)
                found = cluster.run(layouts_of(cluster.engine, cluster.config, pattern, rule, pattern)).values()
                uses += [(layout, each) for layout in found for each in layout.recipes if each.rule in texts]
        # Without any index, the application may be about to make it again.
        last, gone = cluster.run(sweep_page(patterns, uses, None)) if uses else (None, 0)
        while last:
            yield gone
            last, gone = cluster.run(sweep_page(patterns, uses, last))
