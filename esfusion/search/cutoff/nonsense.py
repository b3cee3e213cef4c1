"""Strings of random letters and their vectors. They are the same in every process, so that replicas agree."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from esfusion.config.models import EmbedderSpec
from esfusion.engines.memory import Fact, Memory
from esfusion.search.cutoff.turns import Turn
from esfusion.wire import Embed, Plan, Refused, loads

Vector = Sequence[float]

PROBES = 64
_BATCH = 16  # each is kept once it is made, so that a slow embedder gets there in the end
_SHORTEST_WORD, LONGEST_WORD = 4, 10
_WORDS = (2, 3, 4)  # in the longer probes, in turn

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


def shape_of(text: str) -> Shape:
    """Returns a text's shape. Its script is that of most of its letters, or Latin if it is none of those known."""
    letters = map(ord, text[:200].lower())
    counts = Counter(name for letter in letters for name, (first, last) in SCRIPTS.items() if first <= letter <= last)
    return Shape(max(SCRIPTS, key=lambda name: counts[name]), len(text.strip()) <= LONGEST_WORD)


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


def probe_vectors(embedder: EmbedderSpec, shape: Shape) -> Plan[list[Vector]]:
    """Returns the probes' vectors, or none if the embedder cannot tell one unknown text from another."""
    texts, vectors = probe_texts(shape), []
    for start in range(0, PROBES, _BATCH):
        vectors += yield from _embedded_once(embedder, tuple(texts[start : start + _BATCH]))
    if len(set(map(tuple, vectors))) > PROBES / 2:
        return vectors
    # What one vector for all unknown texts scores is chance, and could be more than a real hit does.
    if shape.script == "Latin":
        return []
    return (yield from probe_vectors(embedder, shape._replace(script="Latin")))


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
    (reply,) = yield [Embed(embedder, texts, "probe")]
    if not reply.ok:
        raise Refused(reply)
    return [loads(vector) for vector in reply.body]
