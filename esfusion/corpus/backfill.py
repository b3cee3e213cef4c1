"""Brings the vectors of a config's indices up to date, and keeps them so. This is `esfusion embed`."""

import os
import sys
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from esfusion.clients.cluster import Cluster
from esfusion.config import Config
from esfusion.config.settings import IndexRule, TextRule
from esfusion.errors import EsfusionError
from esfusion.models.base import BATCH
from esfusion.vectors import changes, rewrite
from esfusion.vectors.changes import Head, Run, Shard, Stretch
from esfusion.vectors.layout import Layout, NeedsKnn, describe, with_fields
from esfusion.vectors.making import Maker, retry_after
from esfusion.vectors.recipe import has_text
from esfusion.vectors.rewrite import Outcome, Stored
from esfusion.wire import Json

POLL_SECONDS = 1.0
PAUSES = (1, 2, 4, 8)  # seconds after each failure in a row. Only `follow` goes on after the last
_ROUNDS = 5  # without `follow`, over an index that is being written to
_WORKERS = 3  # so that the model has the next batch while the last is written
_MOST_DOCUMENTS, _PAGE_BYTES = 256, 4 * 2**20
_LEAST_FOR_LOCAL_MODEL = 192  # it sorts a batch by length, and among few texts too much goes into padding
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
    embedded: int = 0
    without_text: int = 0
    refused: set[tuple[str, str]] = field(default_factory=set)  # by index and id
    unsettled: int = 0
    # What a dry run found: documents, their characters, and those of them with a vector that has no fingerprint.
    due: int = 0
    characters: int = 0
    unvouched: int = 0


@dataclass(frozen=True)
class Source:
    """An index to keep up to date."""

    layout: Layout
    filters: tuple[Json, ...] = ()  # of the aliases by which its rule names it


@dataclass
class _Position:
    done: int = -1  # the sequence number up to which a shard's documents have been dealt with
    own: list[Run] = field(default_factory=list)  # later writes that need no look, being this process's own


class _Work(NamedTuple):
    stretch: Stretch
    position: _Position
    share: tuple[int, int]  # as `share_of` gives it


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
    if not names:
        raise EsfusionError("the config has no rule with an `embedder`, a `vector_field` and `text_fields`")
    return names


class Backfill:
    def __init__(
        self, cluster: Cluster, options: Options, say: Callable[[str], None], progress: Callable[[int, int], None]
    ) -> None:
        self._cluster, self._options, self._say, self._progress = cluster, options, say, progress
        self._names = names_to_embed(cluster.config, options.index)
        self._positions: dict[tuple[Shard, str], _Position] = {}
        self._checked: set[tuple[str, str]] = set()  # each index's uuid, with the name that led to it
        self._needing_copy: set[str] = set()  # the indices that a dry run has warned of
        self._batch_size, self._total = BATCH, 0
        self._next_batch_at = time.monotonic()
        self.tally = Tally()

    def layouts(self) -> list[Layout]:
        """Returns the indices to work on, as they are now."""
        found = [source.layout for name, rule in self._names for source in self._sources(name, rule, name).values()]
        if not found and not self._options.follow:
            raise EsfusionError(f"no index matches {', '.join(name for name, _ in self._names)}", status=404)
        return found

    def run(self) -> None:
        """Returns when all is done, or with `follow` never. It checks every index before it writes to any."""
        for layout in self.layouts():
            self._check(layout)
        with ThreadPoolExecutor(_WORKERS, "esfusion-embed", _give_way_to_other_programs) as self._workers:
            rounds = failures = 0
            while self._options.follow or rounds < (1 if self._options.dry_run else _ROUNDS):
                embedded = self.tally.embedded
                try:
                    is_busy = self._round()
                except EsfusionError as error:
                    failures = self._pause(error, 0 if self.tally.embedded > embedded else failures)
                    continue
                rounds, failures = rounds + 1, 0
                if self._options.follow:
                    time.sleep(POLL_SECONDS)
                elif not is_busy:
                    return

    def _pause(self, error: EsfusionError, failures: int) -> int:
        """Waits after a failure that may pass, and returns how many there have been in a row."""
        asked = error.wait if isinstance(error, _ModelIsDown) else 0
        may_pass = error.status == 429 or error.status >= 500
        if not self._options.follow and not asked and (not may_pass or failures >= len(PAUSES)):
            raise error
        seconds = asked or PAUSES[min(failures, len(PAUSES) - 1)]
        self._say(f"{error}. Trying again in {seconds:g} s")
        time.sleep(seconds)
        return failures if asked else failures + 1

    def _sources(self, name: str, rule: IndexRule, indices: str) -> dict[str, Source]:
        """Returns those of the indices behind a name that its rule applies to."""
        assert rule.text
        cluster, sources = self._cluster, {}
        for index, definition in cluster.run(describe(cluster.engine, indices)).items():
            aliases = {each: alias for each, alias in definition["aliases"].items() if fnmatchcase(each, name)}
            by_itself = [each for each in (index, definition.get("data_stream", index)) if fnmatchcase(each, name)]
            reached_by = [each for each in (*by_itself, *aliases) if cluster.config.rule_for([each]) is rule]
            is_system = index.startswith(".") and "data_stream" not in definition and reached_by == [index] != [name]
            if reached_by and not is_system:
                filters = [aliases.get(each, {}).get("filter") for each in reached_by]
                any_filter = ({"bool": {"should": filters}},) if all(filters) else ()
                sources[index] = Source(Layout.of(cluster.engine, index, definition, patient(rule.text)), any_filter)
        return sources

    def _check(self, layout: Layout) -> None:
        if why := layout.why_not_rewritable:
            raise EsfusionError(f"{layout.index} cannot be given vectors: {why}")
        try:
            layout.check_fields()
        except NeedsKnn as error:
            if not self._options.dry_run:
                raise
            if layout.index not in self._needing_copy:
                self._needing_copy.add(layout.index)
                self._say(f"{error}. To embed it, you will need --copy")
        if self._options.dry_run or (layout.refuses_writes and layout.has_fields):  # it may need nothing
            return
        try:
            self._cluster.run(rewrite.check_rights(layout))
        except EsfusionError as error:
            reason = f"{layout.index} cannot be given vectors, since the cluster refuses to update it: {error}"
            raise EsfusionError(reason, status=error.status) from None

    def _round(self) -> bool:
        """Deals with all that was written until now. Tells whether another round may find more."""
        work: list[_Work] = []
        positions, is_busy = {}, False
        for name, rule in self._names:
            by_index: dict[str, dict[Shard, Head]] = {}
            for shard, head in self._cluster.run(changes.heads(name)).items():
                by_index.setdefault(shard.index_name, {})[shard] = head
                positions[shard, name] = self._positions.get((shard, name), _Position())
                is_busy = is_busy or head.last > head.settled
            self._positions |= positions
            for heads in by_index.values():
                work += self._work_in(name, rule, heads)
        self._positions = positions  # without the indices that are gone
        self._total = self.tally.examined + sum(self._cluster.run(stretch.count()) for stretch, _, _ in work)
        if work:
            self.tally.unsettled = 0
        self._work_through(work)
        if is_busy and not work and not self._options.follow:
            time.sleep(POLL_SECONDS * 2)  # a shard with an asynchronous translog settles every five seconds
        return is_busy or bool(work)

    def _work_in(self, name: str, rule: IndexRule, heads: dict[Shard, Head]) -> list[_Work]:
        """Returns the stretches of one index that this copy has yet to read, each with its share of their documents."""
        (index, uuid, _), cluster = next(iter(heads)), self._cluster
        behind = [shard for shard, head in heads.items() if head.settled > self._positions[shard, name].done]
        if not behind and (uuid, name) in self._checked:
            return []
        source = self._sources(name, rule, index).get(index)
        try:
            if source:
                self._check(source.layout)
        except EsfusionError as error:
            if not self._options.follow or error.status != 400:
                raise
            self._say(f"{error}. It is left out")  # it has appeared or changed since the start
            source = None
        if not source:
            for shard in heads:
                self._positions[shard, name].done = sys.maxsize
            self._checked.add((uuid, name))
            return []
        layout = source.layout if self._options.dry_run else self._with_fields(source.layout)
        self._checked.add((uuid, name))
        count = int(layout.definition["settings"]["index.number_of_shards"])
        if len(heads) < count:
            raise EsfusionError(f"{count - len(heads)} of the shards of {index} are not available", status=503)
        work = []
        for shard in behind:
            position = self._positions[shard, name]
            if share := share_of(shard, count, self._options.slice):
                stretch = Stretch(
                    layout, shard.number, position.done, heads[shard].settled, position.own, source.filters
                )
                work.append(_Work(stretch, position, share))
            else:
                position.done = sys.maxsize
        if work:
            cluster.run(changes.refresh(index))
        return work

    def _with_fields(self, layout: Layout) -> Layout:
        if layout.has_fields:
            return layout
        layout = self._workers.submit(self._cluster.run, with_fields(layout)).result()
        names = [name for recipe in layout.recipes for name in (recipe.field, recipe.fingerprint_field)]
        self._say(f"{layout.index} has the fields {', '.join(names)}")
        if not (layout.keeps_versions or layout.is_in_data_stream):
            self._say(f"{layout.index} has a short index.gc_deletes, so embedding a document raises its version by 1")
        return layout

    def _work_through(self, work: list[_Work]) -> None:
        running: deque[tuple[_Batch, Future[Outcome]]] = deque()
        try:
            for stretch, position, share in work:
                for batch in self._batches(stretch, position, share):
                    self._keep_to_the_rate(len(batch.documents))
                    running.append((batch, self._workers.submit(self._embed, batch)))
                    while running and (len(running) > _WORKERS or running[0][1].done()):
                        self._record(*running.popleft())
            while running:
                self._record(*running.popleft())
        finally:
            for _, future in running:
                future.cancel()

    def _batches(self, stretch: Stretch, position: _Position, share: tuple[int, int]) -> Iterator["_Batch"]:
        """Yields the documents that need work. A batch may have none, and only move the position on."""
        size, rule = BATCH, stretch.layout.recipes[0].rule
        # With passages, each document brings many texts.
        least = _LEAST_FOR_LOCAL_MODEL if rule.embedder.is_local and not rule.passages else 1
        while page := self._cluster.run(stretch.first(size)):
            batch = _Batch(stretch.layout, position)
            for document in page:
                if len(batch.documents) >= min(max(least, self._batch_size), self._options.rate or _MOST_DOCUMENTS):
                    yield batch
                    batch = _Batch(stretch.layout, position)
                batch.until, batch.examined = document.position[0], batch.examined + 1
                is_mine = zlib.crc32(document.address.id.encode(errors="replace")) % share[1] == share[0]
                if is_mine and self._is_due(stretch.layout, document):
                    batch.documents.append(document)
            yield batch
            if len(page) < size:
                break
            stretch = replace(stretch, after=page[-1].position[0])
            page_bytes = sum(len(value) for document in page for value in document.source.values())
            size = max(1, min(_MOST_DOCUMENTS, 4 * size, size * _PAGE_BYTES // max(1, page_bytes)))
        yield _Batch(stretch.layout, position, until=stretch.until)

    def _is_due(self, layout: Layout, document: Stored) -> bool:
        texts = layout.recipes[0].texts(document.source)
        stale = [recipe for recipe in layout.recipes if not recipe.is_fresh(document.source, texts)]
        if not has_text(texts):
            self.tally.without_text += 1
        elif stale and self._options.dry_run:
            self.tally.due += 1
            self.tally.characters += len(stale) * sum(map(len, texts))
            stored = [recipe.stored(document.source) for recipe in stale]
            if any(vectors is not None and fingerprint is None for vectors, fingerprint in stored):
                self.tally.unvouched += 1
        return bool(stale) and not self._options.dry_run

    def _keep_to_the_rate(self, documents: int) -> None:
        if self._options.rate and documents:
            time.sleep(max(0.0, self._next_batch_at - time.monotonic()))
            self._next_batch_at = time.monotonic() + documents / self._options.rate

    def _embed(self, batch: "_Batch") -> Outcome:
        started = time.monotonic()
        outcome = self._cluster.run(rewrite.bring_up_to_date(batch.layout, batch.maker, batch.documents))
        batch.seconds = time.monotonic() - started
        return outcome

    def _record(self, batch: "_Batch", future: Future[Outcome]) -> None:
        """Takes in a batch's outcome. Batches come here in order, so the position never passes an unfinished one."""
        outcome, tally, position = future.result(), self.tally, batch.position
        tally.embedded += outcome.embedded
        for failure in batch.maker.outages.values():
            error = _ModelIsDown(failure.cause["reason"], status=failure.status)
            error.wait = retry_after(failure)
            raise error
        for address, problem in outcome.problems.items():
            tally.refused.add((batch.layout.index, address.id))
            self._say(f"{batch.layout.index}, id {address.id!r}, has no vector: {problem}")
        tally.examined += batch.examined
        tally.unsettled += outcome.unsettled
        position.done = batch.until
        own = [run for run in position.own if run[1] > position.done]
        position.own = changes.with_numbers(own, [answer["_seq_no"] for _, answer in outcome.written])
        if batch.seconds > _BATCH_SECONDS:
            self._batch_size = max(8, self._batch_size // 2)
        elif batch.seconds < _BATCH_SECONDS / 3 and len(batch.documents) >= self._batch_size:
            self._batch_size = min(_MOST_DOCUMENTS, self._batch_size * 2)
        if batch.examined:
            self._progress(tally.examined, max(tally.examined, self._total))


@dataclass
class _Batch:
    layout: Layout
    position: _Position
    until: int = -1  # the sequence number that it brings the position to
    examined: int = 0
    documents: list[Stored] = field(default_factory=list)
    # A stale vector stays through an outage, since it will be replaced, and some of its passages used again.
    maker: Maker = field(default_factory=lambda: Maker(removes_stale_in_outage=False))
    seconds: float = 0


def share_of(shard: Shard, shards: int, slice_: tuple[int, int]) -> tuple[int, int] | None:
    """Returns a copy's place among those that work on a shard, and their number. None if the shard is not its own."""
    copy, copies = slice_
    copy = (copy + zlib.crc32(shard.index_name.encode())) % copies  # so that small indices do not all fall to the first
    if copies <= shards:
        return (0, 1) if shard.number % copies == copy else None
    sharing = range(shard.number, copies, shards)
    return (sharing.index(copy), len(sharing)) if copy in sharing else None


def patient(rule: TextRule) -> TextRule:
    """Returns the rule with timeouts that are for each text of a batch, since no caller is waiting."""
    embedder = replace(rule.embedder, timeout=rule.embedder.timeout * BATCH)
    return replace(rule, embedder=embedder, others=tuple(map(patient, rule.others)))


def _give_way_to_other_programs() -> None:
    """Lowers this thread's priority, and so that of the model's threads, for searches on the same machine."""
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
