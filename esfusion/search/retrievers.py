"""Evaluates a tree of retrievers by Elasticsearch's rules.

A new retriever is parsed in `request/retrievers.py`. If it fuses several lists, it is evaluated here. If it acts on
one, it goes in `request/stages.py` and in `stages.py`.
"""

from collections import Counter
from collections.abc import Mapping

from esfusion.engines.documents import DocKey
from esfusion.errors import EsfusionError
from esfusion.fusion import elasticsearch as arithmetic
from esfusion.fusion.float32 import f32
from esfusion.fusion.rule import one_for_each
from esfusion.ranking import explain
from esfusion.ranking.fuse import ANOTHER_COPY, Part, Ranked
from esfusion.request.search import Compound, Leg, Node
from esfusion.search.legs import Candidates
from esfusion.search.session import Session, SubSearch, hits_by_key
from esfusion.search.stages import apply_stage
from esfusion.wire import Json, Plan


def evaluate(session: Session, candidates: Candidates, node: Node, needed: int | None = None) -> Plan[Ranked]:
    """Returns a node's list. With `needed`, ties are settled only among that many of its best."""
    if isinstance(node, Leg):
        return candidates.list_of(session.job, node)
    children = []
    for child in node.children:
        children.append((yield from evaluate(session, candidates, child)))
    if node.is_stage:
        ranked = yield from apply_stage(session, candidates, node, children[0])
        # Elasticsearch loses a stage's `min_score`, unless the stage is a reranker, which applies its own.
        return ranked if session.job.profile.mode == "compat" else ranked.at_least(node.min_score)
    return (yield from _fuse(session, candidates, node, [child.top(node.window or 0) for child in children], needed))


def _fuse(
    session: Session, candidates: Candidates, node: Compound, children: list[Ranked], needed: int | None
) -> Plan[Ranked]:
    job, window = session.job, node.window or 0
    if node.kind == "rrf":
        values = [arithmetic.reciprocal_ranks(child.scores, node.constant) for child in children]
    else:
        pairs = zip(children, node.normalizers, strict=True)
        values = [arithmetic.normalized(child.scores, normalizer) for child, normalizer in pairs]
    names = [child.name for child in children]
    weights = one_for_each(node.weights or [1.0] * len(children), "weights", names, ("fusion",))
    scores = arithmetic.weighted_sum(values, weights)
    if not all(0 <= score < float("inf") for score in scores.values()):
        raise EsfusionError("RankDoc scores must be positive values. Missing a normalization step?")

    positions = yield from _positions(session, candidates, scores, window if needed is None else min(window, needed))
    # Elasticsearch parses an `rrf` retriever's `min_score` and then loses it.
    least = node.min_score if node.kind == "linear" or job.profile.mode != "compat" else None
    scores = arithmetic.cut(scores, lambda key: positions.get(key, 0), window, least)
    parts = [Part(*part) for part in zip(children, values, map(f32, weights), strict=True)]

    def explain_hit(key: DocKey) -> Json:
        if key not in scores:
            return dict(ANOTHER_COPY)
        return explain.retriever(node, parts, scores[key], key, is_rank=job.search.syntax == "rank")

    return Ranked(job.search.names[node], scores, explain_hit, parts)


def _positions(
    session: Session, candidates: Candidates, scores: Mapping[DocKey, float], needed: int
) -> Plan[Mapping[DocKey, int]]:
    """Returns the order, by shard and then by Lucene's number, of the documents that tie among the best."""
    best, counts = set(sorted(scores.values(), reverse=True)[:needed]), Counter(scores.values())
    tied = [key for key, score in scores.items() if score in best and counts[score] > 1]
    numbered = (leg for leg in candidates.legs if session.attempt.one_shard and leg.spec.sort[-1:] == ["_doc"])
    known = {key: hit["sort"][-1] for leg in numbered for key, hit in leg.hits.items()}
    if all(key in known for key in tied):
        return known
    # Hits of equal score come back in just that order, on either engine and without a point in time.
    body = candidates.search_for(session.job, tied) | dict(candidates.naming.asks)
    response = yield from session.search(SubSearch(body))
    return {key: place for place, key in enumerate(hits_by_key(candidates.naming, response))}
