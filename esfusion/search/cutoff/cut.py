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
from esfusion.search.cutoff.nonsense import script_of
from esfusion.search.cutoff.probing import Prober
from esfusion.search.retrieval.candidates import Candidates, LegResult, scored_hits
from esfusion.search.retrieval.completion import search_for_scores
from esfusion.search.session import Session
from esfusion.syntax.tree import Leg
from esfusion.wire import Json, Plan


def cut_off(session: Session, candidates: Candidates, leg: Leg, ranked: Ranked) -> Plan[tuple[Candidates, Ranked]]:
    """Returns the candidates without an added leg's far hits, and the leg's list with those marked."""
    result = candidates.of(leg)
    # A leg with hits also shows that the cluster lets this caller search, so probes may cost money.
    if not result or not result.hits:
        return candidates, ranked
    floor, notes = yield from _floor(session, result)
    near = yield from _near(session, candidates, result, floor)
    cut = replace(result, hits={key: hit for key, hit in result.hits.items() if key in near})
    candidates = replace(candidates, legs=[cut if each is result else each for each in candidates.legs])
    outside = ranked.scores.keys() - candidates.hits.keys()
    hits = min(len(near), session.job.profile.depth)
    return candidates, replace(ranked, outside=outside).noting(hits=hits, **notes)


def _near(session: Session, candidates: Candidates, result: LegResult, floor: float) -> Plan[Set[DocKey]]:
    """Returns the leg's hits that score above the floor."""
    hits = result.hits
    if "indices_boost" in session.job.body and math.isfinite(floor):
        # Only the cluster knows what they score without their indices' boosts.
        search = search_for_scores(session.job, candidates, result.spec, list(hits), tell_unseen=False)
        unboosted = {key: value for key, value in search.body.items() if key != "indices_boost"}
        hits = scored_hits(candidates.naming, (yield from session.search(search._replace(body=unboosted))))
    return {key for key, hit in hits.items() if hit["_score"] > floor}


def _floor(session: Session, result: LegResult) -> Plan[tuple[float, Json]]:
    """Returns the score that a hit must beat, and what `explain` says of it."""
    job, leg = session.job, result.spec.leg
    assert leg.added_for is not None
    if is_only_codes(leg.added_for):  # to a model, one code is very near to the next
        return math.inf, {"floor": None, "floor_note": "code"}
    prober = Prober(session, session.embedder, vector_fields(leg.query)[0], script_of(leg.added_for))
    pit = job.body["pit"].get("id") if "pit" in job.body else None
    measured = yield from Floors(job.target.facts, prober, pit).current()
    if measured and measured.floor:
        return measured.floor, {"floor": measured.floor}
    return -math.inf, {"floor": None, "floor_note": "unmeasurable" if measured else "pending"}
