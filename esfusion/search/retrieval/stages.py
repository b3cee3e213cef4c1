"""Retrievers that take one list and reorder it, add to it or cut it."""

from dataclasses import replace

from esfusion.engines.documents import DocKey
from esfusion.ranking import explain
from esfusion.ranking.lists import ANOTHER_COPY, Ranked
from esfusion.search.retrieval.candidates import Candidates, scored_hits
from esfusion.search.retrieval.pins import BEST_ORGANIC, pin
from esfusion.search.retrieval.rerank import rerank_window
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.tree import Compound, Diversity, Leg, Pins, Reranking
from esfusion.wire import Json, Plan


def apply_stage(session: Session, candidates: Candidates, stage: Compound, child: Ranked, name: str) -> Plan[Ranked]:
    """Returns what a stage makes of its child's list."""
    job, settings, window = session.job, stage.settings, stage.window or 0
    if isinstance(settings, Pins):
        ranked = pin(job, candidates, child, settings)
    elif isinstance(settings, Reranking):
        ranked = yield from rerank_window(session, candidates, child, stage, name)
    elif isinstance(settings, Diversity):
        from esfusion.search.retrieval.diversify import diversify  # NumPy is slow to import

        ranked = yield from diversify(session, candidates, child.top(window), settings, name)
    else:
        return (yield from _rescore(session, candidates, stage, child, name))
    if job.profile.mode == "compat":  # in Elasticsearch, no list is longer than its window
        ranked = ranked.top(window)

    def explain_hit(key: DocKey) -> Json:
        if key not in ranked.scores:
            return dict(ANOTHER_COPY)
        score = ranked.scores[key]
        if isinstance(settings, Pins) and score > BEST_ORGANIC:
            return explain.node(score, f"pinned by [{name}]")
        before = explain.explanation(job.profile.rule.method, child, key, child.scores[key])
        if isinstance(settings, Reranking):
            how = f"text_similarity_reranker match using reranker [{settings.model.name}] on field [{settings.field}]"
            return explain.node(score, how, [before])
        return before

    return replace(ranked, name=name, explain=explain_hit)


def _rescore(session: Session, candidates: Candidates, stage: Compound, child: Ranked, name: str) -> Plan[Ranked]:
    if isinstance(stage.children[0], Leg):  # its own search was rescored
        return replace(child, name=name)
    query = {"bool": {"must": candidates.naming.with_scores(child.scores), "filter": candidates.allowed}}
    body = {"query": query, "rescore": stage.rescore, "size": stage.window, "track_total_hits": False}
    body |= {**candidates.naming.asks, **session.job.inherit("pit", "explain", "runtime_mappings", "derived")}
    hits = scored_hits(candidates.naming, (yield from session.search(SubSearch(body), name)))

    def explain_hit(key: DocKey) -> Json:
        return hits.get(key, {}).get("_explanation") or explain.node(0.0, "not rescored")

    scores = {key: float(hit["_score"] or 0.0) for key, hit in hits.items()}
    return replace(child, name=name, scores=scores, explain=explain_hit)
