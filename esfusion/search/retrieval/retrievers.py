"""Evaluates a tree of retrievers by Elasticsearch's rules.

A new retriever is parsed in `syntax/retrievers.py`. If it fuses several lists, it is evaluated here. If it acts on
one, it goes in `syntax/stages.py` and in `stages.py`.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from esfusion.engines.documents import DocKey
from esfusion.errors import EsfusionError
from esfusion.fusion import elasticsearch as arithmetic
from esfusion.fusion.float32 import f32
from esfusion.fusion.rule import one_for_each
from esfusion.ranking import engine_words
from esfusion.ranking.lists import ANOTHER_COPY, Part, Ranked
from esfusion.search.consistency import hits_by_key
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.legs import LegSpec, prepare_leg
from esfusion.search.retrieval.pins import prepare_pins
from esfusion.search.retrieval.stages import apply_stage
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.tree import Compound, Leg, Node
from esfusion.wire import Json, Plan


def prepare_below(session: Session, node: Compound, names: Mapping[Node, str]) -> Plan[list[LegSpec]]:
    """Returns every leg below a retriever, each as deep as its parent's window."""
    job, legs = session.job, []
    for child in node.children:
        if isinstance(child, Compound):
            legs += yield from prepare_below(session, child, names)
            continue
        leg = yield from prepare_leg(job, child, names[child], node.window or 0)
        if not (child.section and job.profile.mode == "compat"):  # Elasticsearch loses a `knn` child's threshold
            leg = leg.but(min_score=child.min_score)
        if node.kind == "rescorer":
            leg = leg.but(rescore=node.rescore)
        elif session.attempt.one_shard:  # Lucene's numbers then settle every tie, and cost nothing
            leg = leg.but(sort=[*(leg.sort or ["_score"]), "_doc"])
        legs.append(leg)
    return legs + (yield from prepare_pins(job, [node], names))


@dataclass(frozen=True, slots=True)
class Evaluator:
    session: Session
    candidates: Candidates
    names: Mapping[Node, str]

    def evaluate(self, node: Node, needed: int | None = None) -> Plan[Ranked]:
        """Returns a node's list. With `needed`, ties are settled only among that many of its best."""
        if isinstance(node, Leg):
            result = self.candidates.of(node)
            return result.ranked() if result else Ranked(self.names[node], {}, lambda _: dict(ANOTHER_COPY))
        children = []
        for child in node.children:
            children.append((yield from self.evaluate(child)))
        if node.is_stage:
            ranked = yield from apply_stage(self.session, self.candidates, node, children[0], self.names[node])
            # Elasticsearch loses a stage's `min_score`, unless the stage is a reranker, which applies its own.
            return ranked if self.session.job.profile.mode == "compat" else ranked.at_least(node.min_score)
        return (yield from self._fuse(node, [child.top(node.window or 0) for child in children], needed))

    def _fuse(self, node: Compound, children: list[Ranked], needed: int | None) -> Plan[Ranked]:
        job, window = self.session.job, node.window or 0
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

        positions = yield from self._positions(scores, window if needed is None else min(window, needed))
        # Elasticsearch parses an `rrf` retriever's `min_score` and then loses it.
        least = node.min_score if node.kind == "linear" or job.profile.mode != "compat" else None
        scores = arithmetic.cut(scores, lambda key: positions.get(key, 0), window, least)
        parts = [Part(*part) for part in zip(children, values, map(f32, weights), strict=True)]

        def explain(key: DocKey) -> Json:
            if key not in scores:
                return dict(ANOTHER_COPY)
            return engine_words.retriever(node, parts, scores[key], key, is_rank=not job.search.retriever)

        return Ranked(self.names[node], scores, explain, parts)

    def _positions(self, scores: Mapping[DocKey, float], needed: int) -> Plan[Mapping[DocKey, int]]:
        """Returns the order, by shard and then by Lucene's number, of the documents that tie among the best."""
        best, counts = set(sorted(scores.values(), reverse=True)[:needed]), Counter(scores.values())
        tied = [key for key, score in scores.items() if score in best and counts[score] > 1]
        known = self._lucene_numbers()
        if all(key in known for key in tied):
            return known
        # Hits of equal score come back in just that order, on either engine and without a point in time.
        naming = self.candidates.naming
        body = {"query": {"bool": {"filter": naming.select(tied)}}, "size": len(tied), "track_total_hits": False}
        response = yield from self.session.search(SubSearch({**body, **naming.asks, **self.session.job.inherit("pit")}))
        return {key: place for place, key in enumerate(hits_by_key(naming, response))}

    def _lucene_numbers(self) -> dict[DocKey, int]:
        if not self.session.attempt.one_shard:
            return {}
        numbered = (leg for leg in self.candidates.legs if leg.spec.sort and leg.spec.sort[-1] == "_doc")
        return {key: hit["sort"][-1] for leg in numbered for key, hit in leg.hits.items()}
