"""Tells how near a document must be to a query to be nearer than nonsense is.

No fixed cosine suits every model, so each query is held against *probes*, strings of random letters. They are the same
in every process and no document has a part in this, so replicas agree, and so do tenants.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from esfusion.config.models import EmbedderSpec
from esfusion.engines.memory import Fact, Memory
from esfusion.wire import Embed, Plan, Reply, Turn, loads

if TYPE_CHECKING:
    from numpy.typing import NDArray

PROBES = 64
_BATCH = 8  # which any service takes at once
_SHORTEST_WORD, _LONGEST_WORD = 4, 10
_WORDS = (1, 2, 1, 3, 1, 4)  # in the probes, in turn
# A hit must be above the probes' mean cosine by so many of their deviations, and by this share of the way to 1.
_DEVIATIONS, _SHARE = 3.0, 0.28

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


class Probes(NamedTuple):
    units: "NDArray[Any] | None"  # a row for each. None if the embedder cannot tell one unknown text from another
    length: float = 1.0  # of this embedder's vectors

    def least_cosine(self, query: Sequence[float]) -> float | None:
        """Returns the cosine to a query that a document must pass."""
        if self.units is None or not (length := math.hypot(*query)):
            return None
        cosines = self.units @ query / length
        mean = float(cosines.mean())
        return mean + max(_DEVIATIONS * float(cosines.std()), _SHARE * (1 - mean))


_PROBES = Fact[Probes]("vectors of probes", math.inf)
_EMBEDDING = Fact[Turn]("turn to embed probes", 30.0)
_of_process = Memory(most=256).of({})


def probes_for(embedder: EmbedderSpec, text: str) -> Plan[Probes | Reply]:
    """Returns the probes in a text's script, or the embedder's failure. A process embeds them once."""
    about, turn = (embedder, _script_of(text)), Turn()
    if known := _of_process.get(_PROBES, about):
        return known
    while (holder := _of_process.claim(_EMBEDDING, turn, about)) is not turn:
        if not (yield from holder.wait(holder.began + _EMBEDDING.seconds)):
            _of_process.forget(_EMBEDDING, about)
    try:
        probes = _of_process.get(_PROBES, about) or (yield from _embedded(*about))
        if isinstance(probes, Probes):
            _of_process.put(_PROBES, probes, about)
        return probes
    finally:
        _of_process.forget(_EMBEDDING, about)
        turn.end()


def _embedded(embedder: EmbedderSpec, script: str) -> Plan[Probes | Reply]:
    import numpy as np  # which is slow to import

    texts = probe_texts(script)
    replies = yield [Embed(embedder, texts[start : start + _BATCH], "query") for start in range(0, PROBES, _BATCH)]
    if failure := next((reply for reply in replies if not reply.ok), None):
        return failure
    vectors = np.array([loads(vector) for reply in replies for vector in reply.body])
    lengths = np.linalg.norm(vectors, axis=1)
    if lengths.all() and len(np.unique(vectors, axis=0)) > PROBES / 2:
        return Probes(vectors / lengths[:, None], float(lengths.mean()))
    # What one vector for all unknown texts scores is chance, and could be more than a real hit does.
    return Probes(None) if script == "Latin" else (yield from _embedded(embedder, "Latin"))


def _script_of(text: str) -> str:
    """Returns the script of most of a text's letters, or Latin if it is none of those known."""
    letters = () if text.isascii() else map(ord, text[:200].lower())
    counts = Counter(name for letter in letters for name, (first, last) in SCRIPTS.items() if first <= letter <= last)
    return max(SCRIPTS, key=lambda name: counts[name]) if counts else "Latin"


def probe_texts(script: str) -> list[str]:
    first, last = SCRIPTS[script]

    def word(seed: str) -> str:
        # A hash, because `random` does not promise the same letters in every version of Python.
        length, *draws = hashlib.sha256(seed.encode()).digest()
        length = _SHORTEST_WORD + length % (_LONGEST_WORD - _SHORTEST_WORD + 1)
        numbers = (256 * draws[2 * place] + draws[2 * place + 1] for place in range(length))
        return "".join(chr(first + number % (last - first + 1)) for number in numbers)

    counts = [_WORDS[probe % len(_WORDS)] for probe in range(PROBES)]
    return [" ".join(word(f"{probe} {place}") for place in range(count)) for probe, count in enumerate(counts)]
