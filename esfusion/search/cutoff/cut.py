"""Takes the documents that are no nearer than nonsense out of a search's result set.

The cut-off decides what is found, and not in what order. The leg's whole list is still fused, so a lexical match keeps
its vector score, and a hit that barely passes is not scaled up as if it were the best of many.
"""

import math
from collections.abc import Set
from dataclasses import replace

from esfusion.engines.documents import DocKey
from esfusion.engines.knn import vector_fields
from esfusion.ranking.exact import is_only_codes
from esfusion.ranking.lists import Ranked
from esfusion.search.cutoff.floors import Floors
from esfusion.search.cutoff.nonsense import shape_of
from esfusion.search.cutoff.probing import Prober
from esfusion.search.job import EVERY_SEARCH
from esfusion.search.retrieval.candidates import Candidates, LegResult, scored_hits
from esfusion.search.retrieval.completion import search_for_scores
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import all_of
from esfusion.syntax.tree import Leg
from esfusion.syntax.words import words_of
from esfusion.wire import Json, Plan

_MOST_MISSPELT_WORDS = 4
_TYPOS = "AUTO:4,8"  # one in a word of four letters or more, and two from eight


def cut_off(session: Session, candidates: Candidates, leg: Leg, ranked: Ranked) -> Plan[tuple[Candidates, Ranked]]:
    """Returns the candidates without an added leg's far hits, and the leg's list with those marked."""
    result = candidates.of(leg)
    # A leg with hits also shows that the cluster lets this caller search, so probes may cost money.
    if not result or not result.hits:
        return candidates, ranked
    floor, notes = yield from _floor(session, result)
    near = yield from _near(session, candidates, result, floor)
    if math.isfinite(floor):
        near |= yield from _respelt(session, candidates, leg, result.hits.keys() - near)
    cut = replace(result, hits={key: hit for key, hit in result.hits.items() if key in near})
    candidates = replace(candidates, legs=[cut if each is result else each for each in candidates.legs])
    outside = ranked.scores.keys() - candidates.hits.keys()
    hits = min(len(near), session.job.profile.depth)
    far = {key: result.hits[key] for key in outside}
    return candidates.with_hits(far), replace(ranked, outside=outside).noting(hits=hits, **notes)


def _near(session: Session, candidates: Candidates, result: LegResult, floor: float) -> Plan[set[DocKey]]:
    """Returns the leg's hits that score above the floor."""
    hits = result.hits
    if "indices_boost" in session.job.body and math.isfinite(floor):
        # Only the cluster knows what they score without their indices' boosts.
        search = search_for_scores(session.job, candidates, result.spec, list(hits), tell_unseen=False)
        unboosted = {key: value for key, value in search.body.items() if key != "indices_boost"}
        hits = scored_hits(candidates.naming, (yield from session.search(search._replace(body=unboosted))))
    return {key for key, hit in hits.items() if hit["_score"] > floor}


def _respelt(session: Session, candidates: Candidates, leg: Leg, far: Set[DocKey]) -> Plan[set[DocKey]]:
    """Returns the far hits that hold each word of a short text but for a typo, if no document holds it as typed.

    A model often ranks the products of a misspelt word first, and yet scores them no higher than nonsense.
    """
    text, others = str(leg.added_for), [each for each in candidates.working if each.spec.leg is not leg]
    words = words_of(*(each.spec.query for each in others))
    if not far or not words or any(each.hits for each in others) or len(text.split()) > _MOST_MISSPELT_WORDS:
        return set()
    fuzzy = {"query": text, "fields": words.fields, "operator": "and", "fuzziness": _TYPOS, "lenient": True}
    body: Json = {
        "query": all_of(candidates.pick(far), {"multi_match": fuzzy}),
        "size": len(far),
        "track_total_hits": False,
    }
    body |= {**candidates.naming.asks, **session.job.inherit(*EVERY_SEARCH)}
    (reply,) = yield from session.send([SubSearch(body)])
    # Over many fields, its spellings may be more clauses than the cluster allows.
    if not reply.ok and (reply.status == 400 or "too_many_" in str(reply.body)):
        return set()
    return set(scored_hits(candidates.naming, session.health.accept(reply)))


def _floor(session: Session, result: LegResult) -> Plan[tuple[float, Json]]:
    """Returns the score that a hit must beat, and what `explain` says of it."""
    job, leg = session.job, result.spec.leg
    assert leg.added_for is not None
    if is_only_codes(leg.added_for):  # to a model, one code is very near to the next
        return math.inf, {"floor": None, "floor_note": "code"}
    prober = Prober(session, session.embedder, vector_fields(leg.query)[0], shape_of(leg.added_for))
    pit = job.body["pit"].get("id") if "pit" in job.body else None
    measured = yield from Floors(job.target.facts, prober, pit).current()
    if measured and measured.floor:
        return measured.floor, {"floor": measured.floor}
    if not measured:
        session.health.note_pending_cut_off()
    return -math.inf, {"floor": None, "floor_note": "unmeasurable" if measured else "pending"}
