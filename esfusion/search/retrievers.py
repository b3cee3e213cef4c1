"""Evaluates `rrf`, `linear` and `rescorer` retrievers by Elasticsearch's rules, at any level of a tree."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from esfusion.errors import EsfusionError
from esfusion.fusion import elasticsearch as arithmetic
from esfusion.fusion.float32 import f32
from esfusion.fusion.rule import one_for_each
from esfusion.ranking import explain
from esfusion.search.legs import ANOTHER_COPY, Part, Ranked, Retrieval, prepare, read_hits
from esfusion.search.session import Run, Search
from esfusion.syntax.queries import all_of
from esfusion.syntax.tree import Compound, Leg, Node
from esfusion.wire import Json, Plan


def prepare_below(
    run: Run, node: Compound, names: Mapping[Node, str], post_filter: Any = None
) -> Plan[dict[Leg, Retrieval]]:
    """Every leg below a compound, each as deep as its parent's window."""
    found: dict[Leg, Retrieval] = {}
    for child in node.children:
        if isinstance(child, Compound):
            found |= yield from prepare_below(run, child, names, post_filter)
            continue
        found[child] = yield from prepare(run, child, names[child], node.window or 0, post_filter=post_filter)
        body = found[child].body
        if child.min_score is not None and not (child.section and run.profile.mode == "compat"):
            found[child].cut_below(child.min_score)
        if node.kind == "rescorer":
            body["rescore"] = node.rescore
        elif run.one_shard:  # Lucene's numbers then settle every tie, and cost nothing
            body |= {"sort": [*body.get("sort", ["_score"]), "_doc"], "track_scores": True}
    return found


def evaluate(
    run: Run, node: Node, legs: Mapping[Leg, Retrieval], names: Mapping[Node, str], needed: int | None = None
) -> Plan[Ranked]:
    """A node's list. With `needed`, ties are settled only among that many of its best."""
    if isinstance(node, Leg):
        retrieval = legs[node]
        if retrieval.body.get("sort", [None])[-1] == "_doc" and run.one_shard:
            run.positions |= {key: hit["sort"][-1] for key, hit in retrieval.hits.items()}
        return retrieval.ranked()
    window, children = node.window or 0, []
    for child in node.children:
        ranked = yield from evaluate(run, child, legs, names)
        children.append(ranked if node.kind == "rescorer" else cut_to(ranked, window))
    if node.kind == "rescorer":
        if isinstance(node.children[0], Leg):  # its own search was rescored
            return replace(children[0], name=names[node])
        return (yield from rescored(run, node, children[0], names[node]))

    if node.kind == "rrf":
        values = [arithmetic.reciprocal_ranks(child.scores, node.constant) for child in children]
    else:
        values = [
            arithmetic.normalized(*pair) for pair in zip((c.scores for c in children), node.normalizers, strict=True)
        ]
    weights = one_for_each(node.weights or [1.0] * len(children), "weights", [c.name for c in children], ("fusion",))
    scores = arithmetic.weighted_sum(values, weights)
    if not all(0 <= score < float("inf") for score in scores.values()):
        raise EsfusionError("RankDoc scores must be positive values. Missing a normalization step?")
    positions = yield from _positions(run, scores, min(window, window if needed is None else needed))
    # Elasticsearch parses an `rrf` retriever's `min_score` and then loses it.
    least = node.min_score if node.kind == "linear" or run.profile.mode != "compat" else None
    scores = arithmetic.cut(scores, lambda key: positions.get(key, 0), window, least)
    parts = [Part(*part) for part in zip(children, values, map(f32, weights), strict=True)]

    def explained(key: Hashable) -> Json:
        if key not in scores:
            return dict(ANOTHER_COPY)
        return explain.retriever(node, parts, scores[key], key, is_rank=not run.search.retriever)

    return Ranked(names[node], scores, explained, parts)


def cut_to(ranked: Ranked, depth: int) -> Ranked:
    return ranked if len(ranked.scores) <= depth else replace(ranked, scores=dict(islice(ranked.scores.items(), depth)))


def _positions(run: Run, scores: Mapping[Hashable, float], needed: int) -> Plan[Mapping[Hashable, int]]:
    """The order, by shard and then Lucene's number, of the documents that tie among the best."""
    best = set(sorted(scores.values(), reverse=True)[:needed])
    counts = Counter(scores.values())
    tied = [key for key, score in scores.items() if score in best and counts[score] > 1]
    if all(key in run.positions for key in tied):
        return run.positions
    # Hits of equal score come back in just that order, on either engine and without a point in time.
    body = {"query": all_of(run.naming.select(tied)), "size": len(tied), "track_total_hits": False}
    (reply,) = yield from run.send([Search({**body, **run.naming.asks, **run.inherit("pit")})])
    return {key: place for place, key in enumerate(read_hits(run, run.accept(reply)))}


def rescored(run: Run, node: Compound, child: Ranked, name: str) -> Plan[Ranked]:
    """The cluster rescores a fused list."""
    query = {"bool": {"must": run.naming.with_scores(child.scores), "filter": run.allowed}}
    body = {"query": query, "rescore": node.rescore, "size": node.window, "track_total_hits": False}
    body |= {**run.naming.asks, **run.inherit("pit", "explain", "runtime_mappings", "derived")}
    (reply,) = yield from run.send([Search(body)])
    hits = read_hits(run, run.accept(reply, name))
    scores = {key: float(hit["_score"] or 0.0) for key, hit in hits.items()}
    return Ranked(
        name,
        scores,
        lambda key: hits.get(key, {}).get("_explanation") or explain.node(0.0, "not rescored"),
        child.parts,
    )
