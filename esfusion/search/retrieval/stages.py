"""Retrievers that take one list and reorder it."""

from dataclasses import replace

from esfusion.engines.documents import DocKey
from esfusion.ranking.explain import node as explanation
from esfusion.ranking.lists import Ranked
from esfusion.search.retrieval.candidates import Candidates, scored_hits
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.tree import Compound, Leg
from esfusion.wire import Json, Plan


def apply_stage(session: Session, candidates: Candidates, stage: Compound, child: Ranked, name: str) -> Plan[Ranked]:
    """Returns what a `rescorer` makes of its child's list."""
    if isinstance(stage.children[0], Leg):  # its own search was rescored
        return replace(child, name=name)
    query = {"bool": {"must": candidates.naming.with_scores(child.scores), "filter": candidates.allowed}}
    body = {"query": query, "rescore": stage.rescore, "size": stage.window, "track_total_hits": False}
    body |= {**candidates.naming.asks, **session.job.inherit("pit", "explain", "runtime_mappings", "derived")}
    hits = scored_hits(candidates.naming, (yield from session.search(SubSearch(body), name)))

    def explain(key: DocKey) -> Json:
        return hits.get(key, {}).get("_explanation") or explanation(0.0, "not rescored")

    scores = {key: float(hit["_score"] or 0.0) for key, hit in hits.items()}
    return replace(child, name=name, scores=scores, explain=explain)
