"""Every profile but `compat`: esfusion's own rules, on global ranks, with paging through all matches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from esfusion.errors import Unsupported
from esfusion.fusion.rule import apply_rule, weights_for
from esfusion.search import explain
from esfusion.search.legs import (
    Part,
    Ranked,
    Retrieval,
    ask_for_groups,
    lexical_queries,
    match_set,
    names_in,
    prepare,
    retrieve,
)
from esfusion.search.page import EVERY_SEARCH, Final, aggs_read_scores, collapsed, descending, finish, scored
from esfusion.search.retrievers import cut_to, evaluate, prepare_below, rescored
from esfusion.search.run import Run
from esfusion.syntax.queries import all_of, any_of
from esfusion.syntax.tree import Compound, Leg, Node, as_list
from esfusion.wire import Json, Plan

BY_SCORE: tuple[Any, ...] = ("_score", {"_score": "desc"}, {"_score": {"order": "desc"}}, {"_score": {}})
_ABOVE_ALL = 1e30


def own_fusion(run: Run) -> Plan[Json]:
    search, body = run.search, run.search.body
    run.refuse("scroll", "search_after", "terminate_after", "slice", "ext")
    if any(key not in BY_SCORE for key in as_list(body.get("sort"))):
        raise Unsupported("sort", "hits are in the order of their fused score")
    if search.root.kind != "hybrid" and "rescore" in body:
        raise Unsupported("rescore", "put the fusion inside a `rescorer` retriever")

    names = names_in(search.root)
    fusion = search.root
    rescorers: list[Compound] = []
    while fusion.kind == "rescorer" and isinstance(fusion.children[0], Compound):
        fusion, rescorers = fusion.children[0], [fusion, *rescorers]
    stated = fusion.weights or (run.pipeline.fusion and run.pipeline.fusion.weights) or None
    weights = weights_for(run.profile.rule.weights or stated, [names[child] for child in fusion.children], ("fusion",))

    legs = yield from _prepare(run, fusion, names, body.get("post_filter"))
    # Aggregations ignore `post_filter`, so they need the neighbours that it kept out of the vector search.
    facets = dict(legs)
    if "aggs" in body and "post_filter" in body:
        unfiltered = yield from _prepare(run, fusion, names, None)
        facets |= {leg: each for leg, each in unfiltered.items() if each.by_hits}
    yield from retrieve(run, list(dict.fromkeys([*legs.values(), *facets.values()])))

    children = []
    for child in fusion.children:
        children.append(cut_to((yield from evaluate(run, child, legs, names)), run.profile.depth))
    rule = run.profile.rule
    scores, values = apply_rule([child.scores for child in children], rule, weights)
    parts = [Part(*part) for part in zip(children, values, weights, strict=True)]
    fused = Ranked(names[fusion], scores, lambda key: explain.own(rule.method, parts, scores[key], key), parts)
    fused, cut = _threshold(fused, fusion.min_score)
    for rescorer in rescorers:
        fused = yield from rescored(run, rescorer, fused, names[rescorer])
    fused, cut_again = _threshold(fused, body.get("min_score"))
    cut = cut or cut_again or any(rescorer.min_score for rescorer in rescorers)

    final = _final(run, fused, legs, facets, ends=cut)
    response = yield from finish(run, final)
    for hit in response["hits"]["hits"] if "sort" in body else ():
        hit["sort"] = [hit["_score"]]
    return response


def _prepare(run: Run, fusion: Compound, names: Mapping[Node, str], post_filter: Any) -> Plan[dict[Leg, Retrieval]]:
    legs: dict[Leg, Retrieval] = {}
    for child in fusion.children:
        if isinstance(child, Compound):
            legs |= yield from prepare_below(run, child, names, post_filter)
            continue
        depth = run.profile.depth
        legs[child] = yield from prepare(
            run, child, names[child], depth, deepen=True, prefilter=True, post_filter=post_filter
        )
        legs[child].body |= run.inherit("rescore")  # as in a `hybrid` query, each leg is rescored
        if child.min_score is not None:
            legs[child].body["min_score"] = child.min_score
    for each in legs.values():
        each.body |= run.inherit(*EVERY_SEARCH, "indices_boost")
        ask_for_groups(run, each)
    return legs


def _threshold(ranked: Ranked, least: float | None) -> tuple[Ranked, bool]:
    if not least or least < 0:
        return ranked, False
    return replace(ranked, scores={key: score for key, score in ranked.scores.items() if score >= least}), True


def _final(
    run: Run, fused: Ranked, legs: Mapping[Leg, Retrieval], facets: Mapping[Leg, Retrieval], ends: bool
) -> Final:
    """`ends` means that a threshold ends the results with the fused list."""
    search, rule = run.search, run.profile.rule
    start, size = search.start, search.size()
    page = list(fused.scores)[start : start + size]
    final = Final(fused, page, match_set(run, legs.values()), lexical_queries(run, legs.values()))
    listed = collapsed(run, final, start, size) if "collapse" in search.body else len(fused.scores)
    final.about = {"method": rule.method, "depth": run.profile.depth}
    final.about |= {"normalize": rule.normalize} if rule.reads_scores else {"k": rule.k}
    if ends:
        final.within = run.naming.select(fused.scores)
    if aggs_read_scores(run):
        final.aggs_query = scored(run, descending(fused.scores), any_of(match_set(run, facets.values())))
    elif ends or facets != legs:
        final.aggs_query = all_of(any_of(match_set(run, facets.values())))

    if size and start + size > listed and not ends:
        # The other matches follow by their lexical scores. The fused list is lifted above them and not left
        # out, so that the cluster's `from`, `collapse` and `max_result_window` all count it.
        lifted = {"constant_score": {"filter": run.naming.select(fused.scores), "boost": _ABOVE_ALL}}
        query = {"bool": {"should": [lifted, *final.lexical], "filter": any_of(final.matches)}}
        first = max(start, listed)
        final.beyond, final.beyond_score = {"query": query, "from": first, "size": start + size - first}, 0.0
    return final
