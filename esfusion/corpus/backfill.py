"""Brings the vector indices of a config up to date, and keeps them so. This is `esfusion embed`."""

import math
import os
import sys
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from esfusion.clients.cluster import Cluster
from esfusion.config import Config
from esfusion.config.settings import IndexRule, TextRule
from esfusion.corpus.sweeper import Sweeper
from esfusion.errors import EsfusionError
from esfusion.models.base import BATCH, LONGEST_WAIT_SECONDS
from esfusion.vectors import changes
from esfusion.vectors.changes import Head, Shard, Stretch
from esfusion.vectors.entries import BatchResult, Writer, bring_up_to_date
from esfusion.vectors.layout import Layout, layouts_of
from esfusion.vectors.making import retry_after
from esfusion.wire import Json, dumps

POLL_SECONDS = 1.0
PAUSES = (1, 2, 4, 8)  # seconds after each failure in a row. Only `follow` goes on after the last
_ROUNDS = 5  # without `follow`, over an index that is being written to
_WORKERS = 3  # so that the model has the next batch while the last is written
_MOST_DOCUMENTS, _PAGE_BYTES = 256, 4 * 2**20
_BATCH_SECONDS = 2.0  # about as much work as a crash loses


@dataclass(frozen=True)
class Options:
    index: str | None = None
    follow: bool = False
    dry_run: bool = False
    rate: float | None = None  # documents a second
    slice: tuple[int, int] = (0, 1)  # this copy's number from 0, and how many there are


@dataclass
class Tally:
    examined: int = 0
    embedded: int = 0  # in a dry run, those that would be
    copied: int = 0
    characters: int = 0
    without_text: int = 0
    gone: int = 0
    refused: set[tuple[str, str]] = field(default_factory=set)  # by index and id


@dataclass
class _Source:
    """An index, alias or pattern that a rule names, and how far it has been read."""

    name: str
    rule: IndexRule
    done: dict[Shard, int] = field(default_factory=dict)  # the sequence number up to which documents have entries
    layouts: dict[str, Layout] = field(default_factory=dict)
    vector_indices: dict[str, str] = field(default_factory=dict)  # each one's uuid, to notice if it is deleted
    recorded: object = None  # what the vector indices were last told is done


class _Work(NamedTuple):
    source: _Source
    shard: Shard
    stretch: Stretch
    share: tuple[int, int]  # as `share_of` gives it


@dataclass
class _Batch:
    until: int = -1  # the sequence number that it brings its shard to
    examined: int = 0
    hits: list[Json] = field(default_factory=list)
    seconds: float = 0


class _ModelIsDown(EsfusionError):
    wait = 0.0  # as it asked


def names_to_embed(config: Config, index: str | None) -> list[tuple[str, IndexRule]]:
    """Returns each index, alias or pattern to work on, with its rule."""
    if index is not None:
        rule = config.rule_for(index.split(","))
        if not (rule and rule.adds_a_leg):
            raise EsfusionError(f"the config has no rule for {index} with an `embedder` and `text_fields`")
        return [(name, rule) for name in index.split(",")]
    names = [(name, rule) for rule in config.rules if rule.adds_a_leg for name in rule.patterns]
    if not (names := [(name, rule) for name, rule in names if config.rule_for([name]) is rule]):
        raise EsfusionError("the config has no rule with an `embedder` and `text_fields`")
    return names


class Backfill:
    def __init__(
        self, cluster: Cluster, options: Options, say: Callable[[str], None], progress: Callable[[int, int], None]
    ) -> None:
        self._cluster, self._options, self._say, self._progress = cluster, options, say, progress
        rules = tuple(replace(rule, text=rule.text and _patient(rule.text)) for rule in cluster.config.rules)
        self._config = replace(cluster.config, rules=rules)
        self._sources = [_Source(name, rule) for name, rule in names_to_embed(self._config, options.index)]
        self._failures: dict[str, EsfusionError] = {}  # of this round, by the name or the index that failed
        self._batch_size, self._total = BATCH, 0
        self._next_batch_at = time.monotonic()
        self.tally, self._counting = Tally(), threading.Lock()

    def run(self) -> None:
        """Returns when all is done, or with `follow` never."""
        options, cluster = self._options, self._cluster
        if (cluster.engine.version or (8,))[0] in (6, 7):
            raise EsfusionError("Elasticsearch can search vectors from version 8 on")
        # A vector index that this run makes has nothing to sweep, and one copy's sweep serves them all.
        writers = [writer for source in self._sources for writer in self._writers(source)]
        swept = sorted({writer.name for writer in writers if cluster.run(writer.check()) or options.follow})
        sweeper = Sweeper(cluster, [] if options.dry_run or options.slice[0] else swept, self._say)
        with ThreadPoolExecutor(_WORKERS, "esfusion-embed", _give_way_to_other_programs) as self._workers:
            rounds = failures = 0
            while options.follow or rounds < (1 if options.dry_run else _ROUNDS):
                embedded = self.tally.embedded
                try:
                    has_changed = self._round()
                except EsfusionError as error:
                    failures = self._pause(error, 0 if self.tally.embedded > embedded else failures)
                    continue
                rounds, failures = rounds + 1, 0
                if options.follow:
                    self.tally.gone += sweeper.go_on(has_changed, POLL_SECONDS)
                    time.sleep(POLL_SECONDS)
                elif not has_changed:
                    break
        if not any(source.layouts for source in self._sources):
            raise EsfusionError(f"no index matches {', '.join(each.name for each in self._sources)}", status=404)
        self.tally.gone += sweeper.go_on(True, math.inf)

    def _writers(self, source: _Source) -> list[Writer]:
        assert source.rule.text
        return [Writer(self._cluster.engine, each) for each in (source.rule.text, *source.rule.text.others)]

    def _pause(self, error: EsfusionError, failures: int) -> int:
        """Waits after a failure that may pass, and returns how many there have been in a row."""
        asked = error.wait if isinstance(error, _ModelIsDown) else 0
        may_pass = error.status == 429 or error.status >= 500
        gives_up = asked > LONGEST_WAIT_SECONDS if asked else not may_pass or failures >= len(PAUSES)
        if gives_up and not self._options.follow:
            raise error
        seconds = asked or PAUSES[min(failures, len(PAUSES) - 1)]
        self._say(f"{error}. Trying again in {seconds:g} s")
        time.sleep(seconds)
        return failures if asked else failures + 1

    def _round(self) -> bool:
        """Deals with all that was written until now. Tells whether anything was, or may still become visible."""
        earlier, self._failures, work, has_changed = self._failures, {}, list[_Work](), False
        for source in self._sources:
            with self._apart(source.name):
                before = dict(source.done)
                heads = self._cluster.run(changes.heads(source.name))
                work += self._work_in(source, heads)
                has_changed |= before != source.done or any(head.last > head.settled for head in heads.values())
        self._work_once_through(work)
        for source in self._sources:
            with self._apart(source.name):
                has_changed |= self._finish(source, any(each.source is source for each in work))
        if self._failures and not self._options.follow:
            raise next(iter(self._failures.values()))
        for name in sorted(self._failures.keys() - earlier.keys()):
            self._say(f"{self._failures[name]}. It is tried again each second")
        return has_changed or bool(work)

    @contextmanager
    def _apart(self, name: str) -> Iterator[None]:
        """Lets the other indices go on if this one fails."""
        try:
            yield
        except _ModelIsDown:
            raise
        except EsfusionError as error:
            reason = str(error) if name in str(error) else f"{name}: {error}"
            self._failures.setdefault(name, EsfusionError(reason, status=error.status))

    def _work_in(self, source: _Source, heads: dict[Shard, Head]) -> list[_Work]:
        """Returns the stretches that this copy has yet to read."""
        indices = {shard.index_name for shard in heads}
        behind = {shard.index_name for shard, head in heads.items() if head.settled > source.done.get(shard, -2)}
        source.done = {shard: source.done[shard] for shard in heads if shard in source.done}
        source.layouts = {index: layout for index, layout in source.layouts.items() if index in indices}
        if not heads and self._layouts(source, source.name):
            raise EsfusionError("the cluster tells no sequence numbers of its shards, which embed reads by", status=503)
        work = []
        for index in sorted(behind):
            with self._apart(index):
                own = {shard: head for shard, head in heads.items() if shard.index_name == index}
                work += self._work_in_index(source, index, own)
        return work

    def _layouts(self, source: _Source, indices: str) -> dict[str, Layout]:
        return self._cluster.run(layouts_of(self._cluster.engine, self._config, source.name, source.rule, indices))

    def _work_in_index(self, source: _Source, index: str, heads: dict[Shard, Head]) -> list[_Work]:
        # The mapping is read after the heads, so it has every field that those writes added.
        if not (layout := self._layouts(source, index if "*" in source.name else source.name).get(index)):
            source.done |= dict.fromkeys(heads, sys.maxsize)  # it is another rule's
            return []
        count = int(layout.definition["settings"]["index.number_of_shards"])
        if len(heads) < count:
            raise EsfusionError(f"{count - len(heads)} of the shards of {index} are not available", status=503)
        self._cluster.run(changes.refresh(index))
        earlier = source.layouts.get(index)
        is_as_before = earlier and (earlier.recipes, earlier.columns) == (layout.recipes, layout.columns)
        source.layouts[index], work = layout, []
        for shard, head in heads.items():
            share = share_of(shard, count, self._options.slice)
            earlier_done = source.done.get(shard, -1) if is_as_before else -1
            done = source.done[shard] = earlier_done if share else head.settled
            if share and head.settled > done:
                work.append(_Work(source, shard, Stretch(layout, shard.number, done, head.settled), share))
        return work

    def _finish(self, source: _Source, has_worked: bool) -> bool:
        """Makes a source's entries searchable, and records that it is done. Tells whether it must be read again."""
        if self._options.dry_run or not source.layouts:
            return False
        if not self._still_has_its_vectors(source):
            self._say(f"a vector index of {source.name} was deleted, and is filled again")
            source.done, source.vector_indices, source.recorded = {}, {}, None
            return True
        layouts = list(source.layouts.values())
        state = {(layout.recipes[0].paths, *(each.name for each in layout.columns.values())) for layout in layouts}
        names = self._failures if "*" in source.name else source.layouts
        is_whole = self._failures.keys().isdisjoint([source.name, *names])
        for writer in self._writers(source):
            if is_whole and state != source.recorded:
                self._cluster.run(writer.record_done(source.name, self._options.slice, layouts))
            if has_worked:
                self._cluster.run(writer.refresh())
        source.recorded = state if is_whole else source.recorded
        return not self._still_has_its_vectors(source) if not source.vector_indices else False

    def _still_has_its_vectors(self, source: _Source) -> bool:
        now = {writer.name: uuid for writer in self._writers(source) if (uuid := self._cluster.run(writer.uuid()))}
        has_them = source.vector_indices.items() <= now.items()
        source.vector_indices = now if has_them else source.vector_indices
        return has_them

    def _work_once_through(self, work: list[_Work]) -> None:
        """Reads each stretch once, though several of a rule's aliases may lead to it."""
        alike = defaultdict[object, list[_Work]](list)
        for each in work:
            documents = each.shard, each.stretch.after, each.stretch.until, dumps(each.stretch.layout.filters)
            alike[each.source.rule, documents].append(each)
        self._total = self.tally.examined
        for first, *_ in alike.values():
            with self._apart(first.shard.index_name):
                self._total += self._cluster.run(first.stretch.count())
        for first, *others in alike.values():
            with self._apart(first.shard.index_name):
                self._work_through(first)
            for each in others:
                each.source.done[each.shard] = first.source.done[each.shard]

    def _work_through(self, work: _Work) -> None:
        running: deque[tuple[_Batch, Future[BatchResult]]] = deque()
        try:
            for batch in self._batches(work):
                self._keep_to_the_rate(len(batch.hits))
                running.append((batch, self._workers.submit(self._embed, work.stretch.layout, batch)))
                while running and (len(running) > _WORKERS or running[0][1].done()):
                    self._record(work, *running.popleft())
            while running:
                self._record(work, *running.popleft())
        except _ModelIsDown:  # the next try must find what later batches have written, and not pay for it again
            wait([future for _, future in running if not future.cancel()])
            for writer in self._writers(work.source):
                self._cluster.run(writer.refresh())
            raise
        finally:
            for _, future in running:
                future.cancel()

    def _batches(self, work: _Work) -> Iterator[_Batch]:
        """Yields this copy's documents. A batch may have none, and only move the position on."""
        size, stretch, (place, sharing) = BATCH, work.stretch, work.share
        while page := self._cluster.run(stretch.first(size := min(size, stretch.layout.window))):
            batch = _Batch()
            for hit in page:
                if len(batch.hits) >= min(self._batch_size, self._options.rate or _MOST_DOCUMENTS):
                    yield batch
                    batch = _Batch()
                batch.until, batch.examined = hit["sort"][0], batch.examined + 1
                if zlib.crc32(hit["_id"].encode(errors="replace")) % sharing == place:
                    batch.hits.append(hit)
            yield batch
            if len(page) < size:
                break
            stretch = replace(stretch, after=page[-1]["sort"][0])
            page_bytes = sum(len(dumps(hit.get("_source"))) for hit in page)
            size = max(1, min(_MOST_DOCUMENTS, 4 * size, size * _PAGE_BYTES // page_bytes))
        yield _Batch(until=stretch.until)

    def _keep_to_the_rate(self, documents: int) -> None:
        if self._options.rate and documents:
            time.sleep(max(0.0, self._next_batch_at - time.monotonic()))
            self._next_batch_at = time.monotonic() + documents / self._options.rate

    def _embed(self, layout: Layout, batch: _Batch) -> BatchResult:
        started = time.monotonic()
        outcome = self._cluster.run(bring_up_to_date(layout, batch.hits, dry_run=self._options.dry_run))
        batch.seconds = time.monotonic() - started
        with self._counting:  # here, since a batch is written even if an earlier one has failed
            self.tally.embedded += outcome.embedded
            self.tally.copied += outcome.copied
        return outcome

    def _record(self, work: _Work, batch: _Batch, future: Future[BatchResult]) -> None:
        """Takes in a batch's outcome. Batches come here in order, so the position never passes an unfinished one."""
        outcome, tally = future.result(), self.tally
        if outcome.outage:
            error = _ModelIsDown(outcome.outage.cause["reason"], status=outcome.outage.status)
            error.wait = retry_after(outcome.outage)
            raise error
        for id_, problem in outcome.problems.items():
            tally.refused.add((work.shard.index_name, id_))
            self._say(f"{work.shard.index_name}, id {id_!r}, has no vector: {problem}")
        tally.examined, tally.characters = tally.examined + batch.examined, tally.characters + outcome.characters
        tally.without_text += outcome.without_text
        work.source.done[work.shard] = batch.until
        if not (work.source.vector_indices or self._options.dry_run):
            self._still_has_its_vectors(work.source)
        if batch.seconds > _BATCH_SECONDS:
            self._batch_size = max(8, self._batch_size // 2)
        elif batch.seconds < _BATCH_SECONDS / 3 and len(batch.hits) >= self._batch_size:
            self._batch_size = min(_MOST_DOCUMENTS, self._batch_size * 2)
        if batch.examined:
            self._progress(tally.examined, max(tally.examined, self._total))


def share_of(shard: Shard, shards: int, slice_: tuple[int, int]) -> tuple[int, int] | None:
    """Returns a copy's place among those that work on a shard, and their number. None if the shard is not its own."""
    copy, copies = slice_
    copy = (copy + zlib.crc32(shard.index_name.encode())) % copies  # so that small indices do not all fall to the first
    if copies <= shards:
        return (0, 1) if shard.number % copies == copy else None
    sharing = range(shard.number, copies, shards)
    return (sharing.index(copy), len(sharing)) if copy in sharing else None


def _patient(rule: TextRule) -> TextRule:
    """Returns the rule with timeouts that are for each text of a batch, since no caller is waiting."""
    embedder = replace(rule.embedder, timeout=rule.embedder.timeout * BATCH)
    return replace(rule, embedder=embedder, others=tuple(map(_patient, rule.others)))


def _give_way_to_other_programs() -> None:
    """Lowers this thread's priority, and so that of the model's threads, for searches on the same machine."""
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
