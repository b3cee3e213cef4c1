"""Decides which documents the kNN leg that esfusion adds may bring into the results.

A list by relevance hides a doubtful neighbour at its end, but a sort by price puts it first. So a document that no word
matches joins only if it is nearer than nonsense, and nearly as near as the best one that passes the caller's filters.

No fixed cosine tells nonsense for every model, so each query is held against *probes*, strings of random letters. They
are the same in every process and no document has a part in this, so replicas agree, and so do tenants.

This decides what is found, and not in what order. The leg's whole list is still fused, so a lexical match keeps its
vector score, and a hit that barely passes is not scaled up as if it were the best of many.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from esfusion.config.models import EmbedderSpec
from esfusion.engines.documents import DocKey
from esfusion.engines.knn import COSINE, score_at
from esfusion.engines.memory import Fact, Memory
from esfusion.ranking.fuse import Ranked
from esfusion.request.queries import all_of
from esfusion.request.text import Text, is_only_codes
from esfusion.search.documents import search_for_scores
from esfusion.search.legs import Candidates, LegResult, prepare_leg, run_legs
from esfusion.search.session import Session, SubSearch, scored_hits
from esfusion.wire import Embed, Json, Plan, Refused, Reply, Turn, loads

if TYPE_CHECKING:
    from numpy.typing import NDArray

# How far from the best neighbour down to the cut-off the others may be: with many lexical matches, and with none.
_NARROW_BAND, _WIDE_BAND = 0.1, 0.3
_FEW = 5  # so many of the nearest join in any case if there is no match, since a small index has wide gaps
_MANY_MATCHES = 5
_MOST_MISSPELT_WORDS = 4
_TYPOS = "AUTO:4,8"  # one in a word of four letters or more, and two from eight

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


class _Near(NamedTuple):
    keys: Set[DocKey]
    floor: float  # the score that they pass
    why: str | None = None  # there is no such score

    @property
    def notes(self) -> Json:
        return {"floor": None, "floor_note": self.why} if self.why else {"floor": self.floor}


def cut_off(
    session: Session, candidates: Candidates, ranked: Ranked, probes: Probes | Reply | None = None
) -> Plan[tuple[Candidates, Ranked]]:
    """Returns a text search's candidates without the added leg's far hits, and that leg's list with those marked.

    There are no `probes` if the text requires every word, or the profile has a floor of its own or none.
    """
    job, health = session.job, session.health
    lexical, added = map(candidates.of, job.search.legs)
    if not added or not (added.hits or health.starved) or not (probes or job.adds_no_documents):
        return candidates, ranked
    matches = set(lexical.hits if lexical else ())
    if lexical and lexical.spec.min_score is None:  # or else it is not enough to hold the words
        matches |= added.marked
    near = yield from _near(session, candidates, lexical, added, probes)
    if probes and job.search.before_clicks and lexical and near.keys - matches:
        # A facet has counted the neighbours of the search without its click, which are never more than these.
        near = near._replace(keys=near.keys & (yield from _near_before_clicks(session, candidates, probes)))
    if health.starved and health.starved.horizon <= near.floor:  # all that it missed is too far
        health.starved = None
    cut = replace(added, hits={key: hit for key, hit in added.hits.items() if key in near.keys or key in matches})
    candidates = replace(candidates, legs=[cut if each is added else each for each in candidates.legs])
    far = {key: hit for key, hit in added.hits.items() if key not in cut.hits}
    ranked = replace(ranked, outside=far.keys()).noting(hits=min(len(near.keys), job.profile.depth), **near.notes)
    return candidates.with_hits(far), ranked


def _near(
    session: Session, candidates: Candidates, lexical: LegResult | None, added: LegResult, probes: Probes | Reply | None
) -> Plan[_Near]:
    """Returns the added leg's hits that may join by their meaning."""
    text = session.job.search.text
    assert text
    if not probes:
        return _Near(set(), math.inf, "required")
    if is_only_codes(text.words):  # to a model, one code is very near to the next
        return _Near(set(), math.inf, "code")
    floor = _above_nonsense(session, probes)
    if floor is None:
        return _Near(added.hits.keys(), -math.inf, "unmeasurable")
    scores, matches = (yield from _nearness(session, candidates, added)), len(lexical.hits) if lexical else 0
    above = sorted((score for score in scores.values() if score > floor), reverse=True)
    room = 1 / (1 + min(matches, _MANY_MATCHES)) ** 2
    if len(above) > (few := int(_FEW * room)):
        band = _NARROW_BAND + (_WIDE_BAND - _NARROW_BAND) * room
        floor = min([above[0] - band * (above[0] - floor), *above[:few]])
    keys = {key for key, score in scores.items() if score >= floor}
    if lexical and not (matches or lexical.failed):
        keys |= yield from _respelt(session, candidates, text, added.hits.keys() - keys)
    return _Near(keys, floor)


def _above_nonsense(session: Session, probes: Probes | Reply) -> float | None:
    """Returns the score that a hit must beat to be nearer than nonsense, if there is a way to tell."""
    if isinstance(probes, Reply):
        session.vectors.failure = probes
        raise Refused(probes)
    index, nearest = session.job.index, session.job.search.legs[-1].nearest
    assert nearest
    query = session.vectors.numbers_of(nearest.vector)
    if not query or (cosine := probes.least_cosine(query)) is None:
        return None
    space = COSINE if nearest.field in index.vector_indices else index.spaces[nearest.field]
    return score_at(space, cosine, math.hypot(*query), probes.length)


def _nearness(session: Session, candidates: Candidates, added: LegResult) -> Plan[Mapping[DocKey, float]]:
    """Returns what the leg's hits score without their indices' boosts."""
    hits = added.hits
    if "indices_boost" in session.job.view.features and hits and not added.spec.nearest:  # only the cluster knows
        search = search_for_scores(session.job, candidates, added.spec, list(hits), find_unseen=False)
        unboosted = {key: value for key, value in search.body.items() if key != "indices_boost"}
        hits = scored_hits(candidates.naming, (yield from session.search(search._replace(body=unboosted))))
    return {key: hit.get("_nearness") or hit["_score"] for key, hit in hits.items()}


def _near_before_clicks(session: Session, candidates: Candidates, probes: Probes | Reply) -> Plan[Set[DocKey]]:
    """Runs the legs without the clicks on facets. What they find is never shown, and only keeps hits out."""
    job, specs, reported = session.job, [], session.report.legs
    for leg, clicked in zip(job.search.before_clicks, candidates.legs, strict=True):
        leg = replace(leg, filters=(*leg.filters, *job.pipeline.filters))
        size = clicked.spec.size if leg.is_vector else _MANY_MATCHES
        spec = prepare_leg(job, session.attempt, leg, size, deepen=True, prefilter=True)
        specs.append(spec.but(name=clicked.spec.name, min_score=clicked.spec.min_score, inherits=clicked.spec.inherits))
    wider = yield from run_legs(session, specs, candidates.naming)
    session.report.legs = reported
    return (yield from _near(session, wider, wider.legs[0], wider.legs[1], probes)).keys


def _respelt(session: Session, candidates: Candidates, text: Text, far: Set[DocKey]) -> Plan[set[DocKey]]:
    """Returns the far hits that hold each word of a short text but for a typo. No document holds it as typed.

    A model often ranks the products of a misspelt word first, and yet scores them no higher than nonsense.
    """
    if not far or len(text.words.split()) > _MOST_MISSPELT_WORDS:
        return set()
    fuzzy = {"query": text.words, "fields": text.fields, "operator": "and", "fuzziness": _TYPOS, "lenient": True}
    body = candidates.search_for(session.job, far) | dict(candidates.naming.asks)
    (reply,) = yield from session.send([SubSearch(body | {"query": all_of(body["query"], {"multi_match": fuzzy})})])
    # Over many fields, its spellings may be more clauses than the cluster allows.
    if not reply.ok and (reply.status == 400 or "too_many_" in str(reply.body)):
        return set()
    return set(scored_hits(candidates.naming, session.health.accept(reply)))
