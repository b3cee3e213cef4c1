"""`embed_writes`: reads written documents back once a search can see them, and gives them entries.

One worker for each caller does that in the background, with that caller's rights. So no failure here can fail a write.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from esfusion.config import Config
from esfusion.engines.dialect import Engine
from esfusion.engines.identify import engine_of
from esfusion.engines.memory import Fact, Facts
from esfusion.errors import EsfusionError
from esfusion.request.queries import all_of
from esfusion.vectors.layout import Layout, describe, read_documents
from esfusion.wire import Background, Plan, Refused, Turn

log = logging.getLogger("esfusion")

MOST_WAITING = 50_000  # documents of one caller
PAUSE_SECONDS = 1.0
_BATCH = 64
_GIVE_UP_SECONDS = 300.0  # on a document that no search shows
_OVERWRITTEN_SECONDS = 5.0  # after which a later write is taken to have replaced the awaited one
_SHIFT_SECONDS, _LEASE_SECONDS = 10.0, 35.0  # a worker hands over in time, since a background plan has only 30
_MOST_WORKERS = 64


class Written(NamedTuple):
    name: str  # that the request gave, if any
    index_name: str
    id: str
    seq_no: int


@dataclass
class _Queue:
    since: dict[Written, float] = field(default_factory=dict)
    # Each request that waits for documents to be tried, with those that have not been yet.
    waiting: dict[Turn, set[Written]] = field(default_factory=dict)
    pause: Turn = field(default_factory=Turn)
    worked_until: float = 0.0
    model_hangs: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def next_batch(self) -> tuple[list[Written], list[Turn]]:
        with self.lock:
            self.pause, self.worked_until = Turn(), time.monotonic() + _LEASE_SECONDS
            return list(dict.fromkeys(islice(chain(*self.waiting.values(), self.since), _BATCH))), list(self.waiting)

    def finish(self, batch: Collection[Written], settled: Collection[Written], turns: Iterable[Turn]) -> int:
        """Puts the unsettled at the back, and returns how many of them have waited too long."""
        with self.lock:
            left = {each: since for each in batch if (since := self.since.pop(each, None)) and each not in settled}
            kept = {each: since for each, since in left.items() if time.monotonic() - since < _GIVE_UP_SECONDS}
            self.since |= kept
            for turn in turns:
                self.waiting.get(turn, set()).difference_update(batch)
            self.release([turn for turn, untried in self.waiting.items() if not untried or self.model_hangs])
            return len(left) - len(kept)

    def release(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            del self.waiting[turn]
            turn.end()


_QUEUE = Fact[_Queue]("written documents", 2 * _GIVE_UP_SECONDS, of_target=False)


class Writes:
    """One caller's written documents."""

    def __init__(self, config: Config, facts: Facts, count_missed: Callable[[int], None]) -> None:
        self._config, self._facts, self._count_missed = config, facts, count_missed
        self._queue = facts.claim(_QUEUE, _Queue(), os.getpid())  # a forked child has no worker
        facts.put(_QUEUE, self._queue, os.getpid())

    def add(self, written: Collection[Written], deleted: Collection[tuple[str, str]], wait: bool) -> Plan[None]:
        """Queues documents. With `wait` it returns once they were tried, or all that are queued if none are given."""
        queue, turn = self._queue, Turn()
        with queue.lock:
            if deleted:
                queue.since = {each: since for each, since in queue.since.items() if each[1:3] not in deleted}
            room = len(written) if wait and not queue.model_hangs else max(0, MOST_WAITING - len(queue.since))
            queue.since |= dict.fromkeys(islice(written, room), time.monotonic())
            awaited = set(written or (() if deleted else queue.since)) if wait and not queue.model_hangs else set()
            if wait := bool(awaited):
                queue.waiting[turn] = awaited
                queue.pause.end()
        self.miss(len(written) - room, "too many documents are waiting")
        while (
            (yield from self._ensure_worker()) and wait and not (yield from turn.wait(time.monotonic() + PAUSE_SECONDS))
        ):
            pass

    def _ensure_worker(self) -> Plan[bool]:
        """Tells whether a worker has the queue in hand."""
        queue = self._queue
        with queue.lock:
            if queue.worked_until > time.monotonic() or not queue.since:
                return bool(queue.since)
            queue.worked_until = time.monotonic() + _LEASE_SECONDS
        (started,) = yield [Background(self._work(), _MOST_WORKERS)]
        queue.worked_until = queue.worked_until if started.ok else 0.0
        return started.ok

    def _work(self) -> Plan[None]:
        queue, end, is_behind = self._queue, time.monotonic() + _SHIFT_SECONDS, False
        try:
            while queue.since and time.monotonic() < end:
                if not (is_behind or queue.waiting):
                    yield from queue.pause.wait(time.monotonic() + PAUSE_SECONDS)
                (batch, turns), settled = queue.next_batch(), set[Written]()
                for name, index in {each[:2] for each in batch}:
                    settled |= yield from self._embed([each for each in batch if each[:2] == (name, index)])
                self.miss(queue.finish(batch, settled, turns), "no search showed them")
                is_behind = len(batch) == _BATCH and bool(settled)
        except BaseException:  # such as a broken connection. The next write brings a new worker
            with queue.lock:
                queue.release(list(queue.waiting))
            raise
        finally:
            queue.worked_until = 0.0
        yield from self._ensure_worker()

    def _embed(self, written: list[Written]) -> Plan[set[Written]]:
        """Returns those of one index's documents that need no further try."""
        from esfusion.vectors.entries import bring_up_to_date  # which loads NumPy

        try:
            engine = yield from engine_of(replace(self._facts, target=""))
            if not (found := (yield from self._layout(engine, *written[0][:2]))):
                return set(written)
            name, layout = found
            query = all_of({"ids": {"values": [each.id for each in written]}}, {"term": {"_index": layout.index}})
            body = {"query": query, "size": layout.window, "seq_no_primary_term": True}
            hits = (yield from read_documents(engine, name, body | {"_source": layout.source_filter()}))["hits"]
            seen = {each: hit for each in written for hit in hits if hit["_id"] == each.id and self._shows(hit, each)}
            outcome = yield from bring_up_to_date(layout, list(seen.values()), refresh=True)
        except (Refused, EsfusionError) as error:
            self.miss(len(written), error.reply.cause["type"] if isinstance(error, Refused) else error.kind)
            return set(written)
        if outcome.embedded or outcome.outage:
            self._queue.model_hangs = bool(outcome.outage and outcome.outage.status == 504)
        self.miss(len(outcome.problems), "the embedder is down" if outcome.outage else "they were refused")
        return set(seen)

    def _shows(self, hit: dict[str, object], written: Written) -> bool:
        """A later sequence number may also be that of another shard's document with the same id."""
        is_old = time.monotonic() - self._queue.since.get(written, 0.0) > _OVERWRITTEN_SECONDS
        return hit["_seq_no"] == written.seq_no or (is_old and int(str(hit["_seq_no"])) > written.seq_no)

    def _layout(self, engine: Engine, given: str, index: str) -> Plan[tuple[str, Layout] | None]:
        """Returns a name by which this caller reads an index, and its layout, if its rule has `embed_writes`."""
        rules = [rule for rule in self._config.rules if rule.text and rule.text.embed_writes]
        # An answer names the index, but the caller's rights may be for an alias alone.
        aliases = [name for rule in rules for name in rule.patterns if "*" not in name]
        refusal = None
        for name in dict.fromkeys(filter(None, [given, index, *aliases])):
            try:
                definition = (yield from describe(engine, name)).get(index)
            except Refused as error:
                refusal = error
                continue
            if definition:
                names = [name, definition.get("data_stream", index), *definition["aliases"]]
                rule = next((rule for each in names if (rule := self._config.rule_for([each])) in rules), None)
                return (name, Layout.of(engine, index, definition, rule.text)) if rule and rule.text else None
        if refusal and self._config.rule_for([given or index]) in rules:
            raise refusal
        return None

    def miss(self, count: int, why: str) -> None:
        if count > 0:
            self._count_missed(count)
            log.warning("%d written documents have no vector until `esfusion embed` runs: %s", count, why)
