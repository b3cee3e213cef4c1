"""Has a judge grade the pooled hits of some rankings."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from esfusion.errors import EsfusionError
from esfusion.models.judge import Judge
from esfusion.relevance.grades_file import GradesFile
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.naming import given_grade, name_of
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.inputs.searches import Hit
from esfusion.relevance.inputs.source import Source, checked
from esfusion.wire import dumps

_AT_ONCE = 4  # calls to a service
_MOST_UNJUDGED = 0.2  # of the pooled hits. They count as not relevant, so more would decide the verdict

Call = tuple[Query, dict[str, str]]  # with the text of each document, by its name in the judgments


class Grading:
    """The pooled hits of a dataset's queries, and the grades that a file has for them.

    `located` names the indices in a dataset's judgments as the hits do.
    """

    def __init__(self, judge: Judge, file: GradesFile, dataset: Dataset, located: Callable[[Dataset], Dataset]) -> None:
        self._judge, self._file, self._dataset, self._located = judge, file, dataset, located
        self._pools: list[tuple[Query, list[Hit]]] = []
        self._indices: set[str] = set()
        self._read()

    def pool(self, query: Query, hits: Iterable[Hit]) -> None:
        """Takes the hits of every ranking. A hash orders them, so that no ranking shows through."""
        distinct = {hashlib.sha256(dumps([query.text, hit.index_name, hit.id])).digest(): hit for hit in hits}
        self._pools.append((query, [hit for _, hit in sorted(distinct.items())]))
        self._indices.update(hit.index_name for hit in distinct.values())

    def calls(self) -> list[Call]:
        """Returns the calls for the hits that the file lacks. Queries with the same text share their grades."""
        lacking: dict[str, Call] = {}
        for query, hit, grade, model in self._pooled():
            text = f"{hit.title}\n{hit.text}".strip()
            if text and grade is None and model != self._judge.name:  # asked again, it would give no grade again
                lacking.setdefault(query.text, (query, {}))[1][self._name_of(hit)] = text
        if self._judge.takes_many:
            return list(lacking.values())
        return [(query, {name: text}) for query, texts in lacking.values() for name, text in texts.items()]

    def make(self, calls: list[Call], progress: Callable[[int, int], None]) -> None:
        """Makes the calls, and saves each grade as soon as it is given."""
        lock, failed, done = threading.Lock(), threading.Event(), 0

        def make_one(call: Call) -> None:
            nonlocal done
            query, texts = call
            if failed.is_set():
                return
            try:
                grades = self._judge.grade(query.text, list(texts.values()))
            except EsfusionError as error:
                failed.set()
                raise EsfusionError(f"{error}. The next run goes on from the grades in {self._file.path}") from None
            with lock:
                self._file.add(query, zip(texts, grades, strict=True), self._judge.name)
                progress(done := done + 1, len(calls))

        self._file.make_ready()
        with ThreadPoolExecutor(1 if self._judge.takes_many else _AT_ONCE) as workers:
            list(workers.map(make_one, calls))  # which cancels the rest at Ctrl-C
        self._read()

    def graded(self) -> Dataset:
        """Returns the dataset with the file's grades. Those that it came with only check the model's."""
        pooled, pairs = list(self._pooled()), []
        for query, hit, grade, model in pooled:
            theirs = given_grade(hit, self._dataset.judgments.get(query.id, {}))
            if model and grade is not None and theirs is not None:
                pairs.append((theirs, grade))
        sentences, doubt = checked(self._judged.source(self._file.path), pairs)
        if unjudged := sum(grade is None for _, _, grade, _ in pooled):
            why = "since the reply was no grade, or the hit has no text"
            sentences = [*sentences, f"{unjudged:,} of the {len(pooled):,} pooled hits are unjudged, {why}."]
        if unjudged > _MOST_UNJUDGED * len(pooled):
            doubt = f"the model left {unjudged / len(pooled):.0%} of the hits unjudged"
        return replace(self._stored, source=Source(sentences, doubt))

    def _read(self) -> None:
        self._judged = self._file.read()
        grades = {query.id: self._judged.grades.get(self._file.key_of(query), {}) for query in self._dataset.queries}
        self._stored = self._located(replace(self._dataset, judgments=grades))

    def _pooled(self) -> Iterator[tuple[Query, Hit, float | None, str | None]]:
        """Yields each hit with its query, its grade in the file, and the model that was asked for it."""
        for query, hits in self._pools:
            for hit in hits:
                model = self._judged.models.get((self._file.key_of(query), self._name_of(hit)))
                yield query, hit, given_grade(hit, self._stored.judgments[query.id]), model

    def _name_of(self, hit: Hit) -> str:
        """An index is named only where it must be, since the one behind an alias changes."""
        return name_of(hit.index_name if len(self._indices) > 1 else None, hit.id)
