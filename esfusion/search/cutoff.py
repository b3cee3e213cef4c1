"""The cut-off of a kNN leg that esfusion adds, `floor: auto`: it finds no document that is as far off as nonsense.

No fixed score suits every model and index, so `probes.py` measures what nonsense scores on this one. The cut-off
decides what is found, and not in what order. The leg's whole list is still fused, so a lexical match keeps its vector
score, and a hit that barely passes is not scaled up as if it were the best of many.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from esfusion.engines.documents import DocKey
from esfusion.engines.mappings import INDEX_OPTIONS
from esfusion.engines.memory import LONG, Fact
from esfusion.errors import EsfusionError
from esfusion.ranking.fuse import Ranked
from esfusion.request.queries import all_of
from esfusion.request.text import Text, is_only_codes
from esfusion.search.documents import search_for_scores
from esfusion.search.legs import Candidates, LegResult
from esfusion.search.probes import LONGEST_WORD, SCRIPTS, Measurement, Prober, Shape
from esfusion.search.session import LearntQuirk, Session, SubSearch, scored_hits
from esfusion.wire import Background, Json, Plan, Refused, Turn, dumps

log = logging.getLogger("esfusion")

WAIT_SECONDS = 2.0  # for a caller's first floor, from when its probes began
CHECK_SECONDS = 5.0  # between two checks that a floor still holds, and between two tries if probing fails
MEASURE_SECONDS = 60.0  # between two measurements while it holds, since a check runs only a few probes

_DAY = 86_400.0
_OF_CALLER = Fact[Measurement]("caller's floor", _DAY)
_OF_LOGIN = Fact[Measurement]("latest floor of a login", _DAY, is_hint=True)
_OF_ANYONE = Fact[Measurement]("latest floor", _DAY, is_shared=True)
_CHECKED = Fact[bool]("floor was checked", CHECK_SECONDS)
_MEASURING = Fact[Turn]("turn to measure a floor", 30.0, is_shared=True)
_FAILED_AT = Fact[float]("when probing failed", LONG, is_hint=True)
_FAILURES = (Refused, EsfusionError, LearntQuirk)
_MOST_MISSPELT_WORDS = 4
_TYPOS = "AUTO:4,8"  # one in a word of four letters or more, and two from eight


def cut_off(
    session: Session, floors: "Floors", candidates: Candidates, ranked: Ranked
) -> Plan[tuple[Candidates, Ranked]]:
    """Returns a text search's candidates without the added leg's far hits, and that leg's list with those marked."""
    lexical, added = map(candidates.of, session.job.search.legs)
    # A leg with hits also shows that the cluster lets this caller search, so probes may cost money.
    if not added or not (added.hits or session.health.starved):
        return candidates, ranked
    floor, notes = yield from _floor(session, floors)
    if session.health.starved and session.health.starved.horizon <= floor:  # all that it missed is too far
        session.health.starved = None
    near = yield from _near(session, candidates, added, floor)
    if math.isfinite(floor) and lexical and not (lexical.hits or lexical.failed):
        near |= yield from _respelt(session, candidates, floors.text, added.hits.keys() - near)
    cut = replace(added, hits={key: hit for key, hit in added.hits.items() if key in near})
    candidates = replace(candidates, legs=[cut if each is added else each for each in candidates.legs])
    far = {key: hit for key, hit in added.hits.items() if key not in candidates.hits}
    hits = min(len(near), session.job.profile.depth)
    return candidates.with_hits(far), replace(ranked, outside=far.keys()).noting(hits=hits, **notes)


def _floor(session: Session, floors: "Floors") -> Plan[tuple[float, Json]]:
    """Returns the score that a hit must beat, and what `explain` says of it."""
    if is_only_codes(floors.text.words):  # to a model, one code is very near to the next
        return math.inf, {"floor": None, "floor_note": "code"}
    measured = yield from floors.current()
    if measured and measured.floor:
        return measured.floor, {"floor": measured.floor}
    session.health.lacks_cut_off = not measured
    return -math.inf, {"floor": None, "floor_note": "unmeasurable" if measured else "pending"}


def _near(session: Session, candidates: Candidates, result: LegResult, floor: float) -> Plan[set[DocKey]]:
    """Returns the leg's hits that score above the floor."""
    hits = result.hits
    if "indices_boost" in session.job.view.features and math.isfinite(floor) and not result.spec.nearest:
        # Only the cluster knows what they score without their indices' boosts.
        search = search_for_scores(session.job, candidates, result.spec, list(hits), find_unseen=False)
        unboosted = {key: value for key, value in search.body.items() if key != "indices_boost"}
        hits = scored_hits(candidates.naming, (yield from session.search(search._replace(body=unboosted))))
    return {key for key, hit in hits.items() if (hit.get("_nearness") or hit["_score"]) > floor}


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


def _shape_of(text: str) -> Shape:
    """Returns a text's shape. Its script is that of most of its letters, or Latin if it is none of those known."""
    letters = () if text.isascii() else map(ord, text[:200].lower())
    counts = Counter(name for letter in letters for name, (first, last) in SCRIPTS.items() if first <= letter <= last)
    return Shape(max(SCRIPTS, key=lambda name: counts[name]), len(text.strip()) <= LONGEST_WORD)


class Floors:
    """Remembers each caller's floor for a text search's kind of text, and keeps it up to date in the background.

    Measuring takes 64 searches, so callers pass measurements on. But one is used only after its deciding probes have
    been run again with the caller's own rights, so a floor is always the score of a document that this caller may see.
    """

    def __init__(self, session: Session) -> None:
        job, rule, text = session.job, session.job.text_rule, session.job.search.text
        assert rule
        assert text
        self.text, self._session, self._facts, self._shape = text, session, session.facts, _shape_of(text.words)
        # The request's filters and routing are left out, so that narrowing a search never changes what is near.
        self._params = {
            key: each for key, each in job.search.params.items() if key in (*INDEX_OPTIONS, "search_pipeline")
        }
        self._pit = job.view.pit.get("id") if isinstance(job.view.pit, dict) else None
        scope = dumps([sorted(self._params.items()), job.pipeline.filters])
        self._subject = rule.embedder, rule.vector_field, bool(job.index.vector_indices), self._shape, scope
        self._own = (self._subject, self._pit)

    @cached_property
    def _prober(self) -> Prober:
        return Prober(self._session, self._params, self._pit, self._shape)

    def load(self) -> Plan[None]:
        """Gives a new caller another's measurement, if it holds. This runs beside the legs."""
        if not self._facts.get(_OF_CALLER, self._own):
            yield from self._check()

    def current(self) -> Plan[Measurement | None]:
        """Returns the measurement to search with, or None if there is none yet."""
        known = self._facts.get(_OF_CALLER, self._own)
        if not known:
            return (yield from self._first())
        # A point in time keeps its floor, so that its pages agree.
        if self._pit is None and not self._facts.get(_CHECKED, self._own):
            self._facts.put(_CHECKED, True, self._own)
            yield [Background(self._refresh())]
        return known

    def _first(self) -> Plan[Measurement | None]:
        """Borrows a measurement, or waits a short time for a new one."""
        give_up = time.monotonic() + WAIT_SECONDS
        while True:
            checked, holds = yield from self._check()
            if holds:
                return checked
            turn = yield from self._start_measuring()
            # Probes that have failed, or have had their time, hold up no further search.
            if not turn or self._has_failed() or not (yield from turn.wait(min(give_up, turn.began + WAIT_SECONDS))):
                return checked
            measured = self._facts.get(_OF_CALLER, self._own)
            if measured or self._has_failed() or time.monotonic() >= give_up:
                return measured or checked

    def _refresh(self) -> Plan[None]:
        _, holds = yield from self._check()
        if not holds:
            yield from self._start_measuring()

    def _check(self) -> Plan[tuple[Measurement | None, bool]]:
        """Repeats known measurements for this caller, and tells whether a recent one came out the same."""
        places = ((_OF_CALLER, self._own), (_OF_LOGIN, self._subject), (_OF_ANYONE, self._subject))
        known = [each for fact, about in places if (each := self._facts.get(fact, about))]
        recent = {each.made_at: each for each in known if time.monotonic() - each.made_at < MEASURE_SECONDS}
        repeated = None
        with suppress(*_FAILURES):
            for earlier in list(recent.values()) or known[:1]:
                repeated = yield from self._prober.repeat(earlier)
                if recent and repeated.agrees_with(earlier):
                    self._keep(earlier)
                    return earlier, True
        return repeated, False

    def _start_measuring(self) -> Plan[Turn | None]:
        """Returns the turn of whoever is measuring this target, or None if nobody can now."""
        failed_at = self._facts.get(_FAILED_AT, self._subject)
        if failed_at is not None and time.monotonic() - failed_at < CHECK_SECONDS:
            return None
        turn = Turn()
        if (holder := self._facts.claim(_MEASURING, turn, self._subject)) is not turn:
            return holder
        (started,) = yield [Background(self._measure(turn))]
        if not started.ok:
            self._end(turn)
            yield from Turn().wait(time.monotonic() + WAIT_SECONDS / 20)  # for the measurements of other targets
        return turn

    def _measure(self, turn: Turn) -> Plan[None]:
        measured = None
        try:
            measured = yield from self._prober.measure()
        except _FAILURES as error:
            cause = error.reply.cause["type"] if isinstance(error, Refused) else type(error).__name__
            log.warning("could not measure the cut-off of an added kNN leg: %s", cause)
        finally:  # also when the connection fails, or the time of a background plan is up
            if measured:
                self._keep(measured)
                self._facts.put(_OF_ANYONE, measured, self._subject)
                self._facts.forget(_FAILED_AT, self._subject)
            else:
                self._facts.put(_FAILED_AT, time.monotonic(), self._subject)
            self._end(turn)

    def _keep(self, measured: Measurement) -> None:
        self._facts.put(_OF_CALLER, measured, self._own)
        self._facts.put(_CHECKED, True, self._own)
        self._facts.put(_OF_LOGIN, measured, self._subject)

    def _end(self, turn: Turn) -> None:
        self._facts.forget(_MEASURING, self._subject)
        turn.end()

    def _has_failed(self) -> bool:
        return self._facts.get(_FAILED_AT, self._subject) is not None
