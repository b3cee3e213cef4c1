"""Asks an index what nonsense scores on it, with the rights of the caller whose search needs to know.

The probes are strings of random letters. They are the same in every process, so that replicas agree.
"""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from esfusion.config.models import EmbedderSpec
from esfusion.engines.documents import BY_ID_WITHOUT_SEQUENCE
from esfusion.engines.memory import Fact, Memory
from esfusion.request.queries import all_of
from esfusion.request.search import Leg
from esfusion.request.view import read_view
from esfusion.search.legs import prepare_leg
from esfusion.search.query_vectors import QueryVectors
from esfusion.search.session import Session, SubSearch
from esfusion.wire import Embed, Json, Plan, Turn, ask, loads

Vector = Sequence[float]

PROBES = 64
_BATCH = 16  # each is kept once it is made, so that a slow embedder gets there in the end
_SHORTEST_WORD, LONGEST_WORD = 4, 10
_WORDS = (2, 3, 4)  # in the longer probes, in turn
# The floor is the score of the third best of the 64 probes, which about 95% of nonsense does not pass.
_DECIDING = 3
# Far wider than a search's own, so that a probe's best hit seldom depends on how the graph was built.
_BEAM = 250
_AT_ONCE = 16  # leaves room in the cluster's queue
_SAME_SIZE = 0.02  # an index that has grown or shrunk by less than this share

# The first and the last letter of each script.
SCRIPTS = {
    "Latin": (0x61, 0x7A),
    "Greek": (0x3B1, 0x3C9),
    "Cyrillic": (0x430, 0x44F),
    "Armenian": (0x561, 0x586),
    "Hebrew": (0x5D0, 0x5EA),
    "Arabic": (0x627, 0x63A),
    "Devanagari": (0x915, 0x939),
    "Bengali": (0x995, 0x9A8),
    "Thai": (0xE01, 0xE2E),
    "Georgian": (0x10D0, 0x10F0),
    "Hiragana": (0x3041, 0x3096),
    "Katakana": (0x30A1, 0x30FA),
    "Han": (0x4E00, 0x9FA5),
    "Hangul": (0xAC00, 0xD7A3),
}


_BATCH_OF_VECTORS = Fact[list[Vector]]("vectors of probes", math.inf)
_EMBEDDING = Fact[Turn]("turn to embed probes", 30.0)
_of_process = Memory(most=256).of({})


class Shape(NamedTuple):
    """What a query and its probes have in common, because what a model makes of nonsense depends on it."""

    script: str
    is_short: bool  # no longer than a word


class Measurement(NamedTuple):
    """What the best probes scored on an index of some size."""

    deciding: Sequence[Vector] = ()  # none if probes say nothing of this embedder
    scores: Sequence[float] = ()
    floor: float | None = None
    documents: int = 0
    made_at: float = math.inf

    def agrees_with(self, other: "Measurement") -> bool:
        return math.isclose(self.documents, other.documents, rel_tol=_SAME_SIZE) and self.scores == other.scores


class Prober:
    """Searches all that one caller may see of a target."""

    def __init__(self, session: Session, params: Mapping[str, str], pit: object, shape: Shape) -> None:
        job, view = session.job, read_view({"pit": {"id": pit}} if pit else {}, {})
        assert job.text_rule
        # With one checksum for all, every probe goes to the same copies of the shards.
        self._job = replace(job, search=replace(job.search, view=view, params=params), view=view, checksum=0)
        self._attempt, self._rule, self._shape = session.attempt, job.text_rule, shape

    def measure(self) -> Plan[Measurement]:
        vectors = yield from _probe_vectors(self._rule.embedder, self._shape)
        if not vectors:
            return Measurement()  # which no change to the index can outdate
        documents, scores = yield from self._run([])  # counted first, so that an index which grows is measured again
        for start in range(0, len(vectors), _AT_ONCE):
            scores += (yield from self._run(vectors[start : start + _AT_ONCE]))[1]
        best = sorted(range(len(vectors)), key=lambda probe: -scores[probe])[:_DECIDING]
        scores = [scores[probe] for probe in best]
        return Measurement([vectors[probe] for probe in best], scores, min(scores), documents, time.monotonic())

    def repeat(self, earlier: Measurement) -> Plan[Measurement]:
        """Runs only the probes that decided a measurement, in one trip. The floor can be no lower than theirs."""
        if not earlier.deciding:
            return earlier
        documents, scores = yield from self._run(earlier.deciding)
        return earlier._replace(scores=scores, floor=min(scores), documents=documents)

    def _run(self, vectors: Sequence[Vector]) -> Plan[tuple[int, list[float]]]:
        """Returns the number of documents, and each probe's best score."""
        job, filters = self._job, self._job.pipeline.filters
        if index := job.index.vector_indices.get(self._rule.vector_field):
            # Like BM25's statistics, this takes in documents that the caller may not see.
            probes = [
                each
                for vector in vectors
                for each in index.nearest_searches(job.index.engine, vector, 1, (), (), _BEAM)
            ]
            size, *nearest = yield from index.send([{"size": 0, "track_total_hits": True}, *probes])
            best = [each["max_score"] or 0.0 for each in nearest]
            return size["total"]["value"], list(map(max, best[::2], best[1::2]))
        counting: Json = {"size": 0, "track_total_hits": True, "query": all_of({"match_all": {}}, *filters)}
        searches = [SubSearch(counting | job.view.rest)]
        for vector in vectors:
            knn = {"field": self._rule.vector_field, "query_vector": vector, "k": _BEAM, "num_candidates": _BEAM}
            leg = prepare_leg(job, self._attempt, Leg({"knn": knn}, True, filters), 1)
            searches += leg.searches(job, BY_ID_WITHOUT_SEQUENCE)
        # A session of their own keeps the probes out of the search's health and metrics.
        session = Session(job, self._attempt, QueryVectors())
        count, *found = [session.health.accept(reply)["hits"] for reply in (yield from session.send(searches))]
        return count["total"]["value"], [
            max((float(hit["_score"]) for hit in each["hits"]), default=0.0) for each in found
        ]


def probe_texts(shape: Shape) -> list[str]:
    first, last = SCRIPTS[shape.script]

    def word(seed: str) -> str:
        # A hash, because `random` does not promise the same letters in every version of Python.
        length, *draws = hashlib.sha256(seed.encode()).digest()
        length = _SHORTEST_WORD + length % (LONGEST_WORD - _SHORTEST_WORD + 1)
        numbers = (256 * draws[2 * place] + draws[2 * place + 1] for place in range(length))
        return "".join(chr(first + number % (last - first + 1)) for number in numbers)

    counts = [1 if shape.is_short else _WORDS[probe % len(_WORDS)] for probe in range(PROBES)]
    return [" ".join(word(f"{probe} {place}") for place in range(count)) for probe, count in enumerate(counts)]


def _probe_vectors(embedder: EmbedderSpec, shape: Shape) -> Plan[list[Vector]]:
    """Returns the probes' vectors, or none if the embedder cannot tell one unknown text from another."""
    texts, vectors = probe_texts(shape), []
    for start in range(0, PROBES, _BATCH):
        vectors += yield from _embedded_once(embedder, tuple(texts[start : start + _BATCH]))
    if len(set(map(tuple, vectors))) > PROBES / 2:
        return vectors
    # What one vector for all unknown texts scores is chance, and could be more than a real hit does.
    if shape.script == "Latin":
        return []
    return (yield from _probe_vectors(embedder, shape._replace(script="Latin")))


def _embedded_once(embedder: EmbedderSpec, texts: tuple[str, ...]) -> Plan[list[Vector]]:
    about, turn = (embedder, texts), Turn()
    while (holder := _of_process.claim(_EMBEDDING, turn, about)) is not turn:
        if not (yield from holder.wait(holder.began + _EMBEDDING.seconds)):
            _of_process.forget(_EMBEDDING, about)
    try:
        return (yield from _of_process.recall(_BATCH_OF_VECTORS, _embed(embedder, texts), about))
    finally:
        _of_process.forget(_EMBEDDING, about)
        turn.end()


def _embed(embedder: EmbedderSpec, texts: Sequence[str]) -> Plan[list[Vector]]:
    reply = yield from ask(Embed(embedder, texts, "probe"))
    return [loads(vector) for vector in reply.body]
