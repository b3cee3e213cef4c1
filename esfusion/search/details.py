"""Answers scoring's questions from the cluster."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from esfusion.engines import knn
from esfusion.engines.memory import LONG, Fact
from esfusion.engines.quirks import Quirk
from esfusion.engines.source import vectors_at
from esfusion.engines.vectors import asking_for_vectors, vectors_in
from esfusion.ranking.traits import Completed, Evidence
from esfusion.search.completion import completing, obstacle, read_completed
from esfusion.search.documents import fetching, read_documents
from esfusion.search.legs import Retrieval
from esfusion.search.session import Run, Search
from esfusion.search.totals import total_of, uncounted
from esfusion.wire import Plan, Reply

_NOT_IN_SOURCE = Fact[bool]("vectors are not in _source", LONG, is_hint=True)

Wanted = Mapping[int, Collection[Hashable]]


class Live:
    """`legs` has None for a compound."""

    def __init__(self, run: Run, legs: Sequence[Retrieval | None], names: Sequence[str]) -> None:
        self._run, self._legs, self._names = run, legs, names
        self.notes, self.source_of, self.value_of = run.notes, run.source_of, run.value_of

    def _possible(self, wanted: Wanted) -> dict[int, tuple[Retrieval, Collection[Hashable]]]:
        possible = {}
        for at, keys in wanted.items():
            if why := obstacle(self._run, leg := self._legs[at]):
                self._run.incomplete[self._names[at]] = why
            elif leg and keys:
                possible[at] = leg, keys
        return possible

    def complete(self, wanted: Wanted, tell_unseen: bool = False) -> Plan[Mapping[int, Completed]]:
        run, asked = self._run, self._possible(wanted)
        replies = yield from run.send([completing(run, *each, tell_unseen) for each in asked.values()], apart=True)
        nothing = {at: Completed() for at, keys in wanted.items() if not keys}
        return nothing | {
            at: read_completed(run, leg, reply) for (at, (leg, _)), reply in zip(asked.items(), replies, strict=True)
        }

    def look_at(self, head: Collection[Hashable], wanted: Wanted) -> Plan[Evidence]:
        run, asked = self._run, self._possible(wanted)
        # Asked about all other candidates, a leg that counted its matches also tells how many it has not counted.
        at, counter = next(((at, leg) for at, leg in enumerate(self._legs) if leg and leg.total), (0, None))
        others = uncounted(counter, self._legs) if counter else []
        if counter and counter.total and counter.total["value"] > len(counter.hits) and others:
            asked[at] = counter, dict.fromkeys([*wanted.get(at, ()), *others])
        name = next(
            (
                name
                for leg in self._legs
                if leg and Quirk.SPARSE not in leg.quirks
                for name in knn.vector_fields(leg.query)
            ),
            None,
        )
        elsewhere = self._vectors_search(head, name) if run.cluster.facts.get(_NOT_IN_SOURCE, name) else []
        searches = [fetching(run, head), *(completing(run, *each, tell_unseen=True) for each in asked.values())]
        documents, *replies = yield from run.send([*searches, *elsewhere], apart=True)
        read_documents(run, head, documents)
        completed = {
            at: read_completed(run, leg, reply) for (at, (leg, _)), reply in zip(asked.items(), replies, strict=False)
        }
        if counter and counter.name not in run.incomplete:
            run.total = total_of(run, counter, len(set(others) - counter.completed.keys()))
        unseen = {key for at, (leg, _) in asked.items() if leg.is_vector for key in completed[at].unseen}
        having = [key for key in head if key not in unseen]
        vectors = (yield from self._vectors(having, name, replies[len(asked) :])) if name else None
        return Evidence({at: each for at, each in completed.items() if at in wanted}, vectors)

    def _vector_leg(self, name: str | None) -> Retrieval:
        return next(leg for leg in self._legs if leg and name in knn.vector_fields(leg.query))

    def _vectors_search(self, keys: Collection[Hashable], name: str | None) -> list[Search]:
        run = self._run
        body = {"query": run.pick(keys), "size": len(keys), "track_total_hits": False, **run.naming.asks}
        body |= run.inherit("pit", "runtime_mappings", "derived")
        asking = asking_for_vectors(run.cluster.engine, body, str(name), self._vector_leg(name).query)
        return [Search(asking)] if asking else []

    def _vectors(
        self, head: Collection[Hashable], name: str, replies: list[Reply]
    ) -> Plan[dict[Hashable, bytes | None]]:
        from esfusion.fusion.neighbours import packed  # NumPy is slow to import

        run = self._run
        vectors = {key: vectors_at(run.source_of(key), name) for key in head}
        if not all(vectors.values()):
            run.cluster.facts.put(_NOT_IN_SOURCE, True, name)
            for reply in replies or (yield from run.send(self._vectors_search(head, name))):
                if not reply.ok and reply.status != 400 and "unsupported_operation" not in str(reply.body):
                    run.missed(reply, self._vector_leg(name).name)
                hits = run.accept(reply)["hits"]["hits"] if reply.ok else []
                vectors |= {run.naming.key(hit): vectors_in(hit, name) for hit in hits}
        return {key: packed(found) for key, found in vectors.items() if found}
