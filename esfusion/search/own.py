"""Every profile but `compat`: esfusion's own rules, on global ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from esfusion.config.profile import MAX_DEPTH
from esfusion.errors import Unsupported
from esfusion.fusion.rule import LegRule, leg_rules
from esfusion.ranking.scoring import scored
from esfusion.ranking.traits import traits_of
from esfusion.search.completion import obstacle
from esfusion.search.details import Live
from esfusion.search.legs import Ranked, Retrieval, ask_for_groups, names_in, prepare, retrieve
from esfusion.search.one_trip import fetch_with_legs, keep_fetched
from esfusion.search.own_page import own_page
from esfusion.search.page import EVERY_SEARCH
from esfusion.search.rerank import reranked
from esfusion.search.retrievers import evaluate, prepare_below, rescored
from esfusion.search.session import Run
from esfusion.search.totals import start_counting
from esfusion.syntax.tree import BY_SCORE, Compound, Leg, Node, as_list
from esfusion.wire import Json, Plan


def own_fusion(run: Run) -> Plan[Json]:
    search, body, profile = run.search, run.search.body, run.profile
    run.refuse("scroll", "search_after", "terminate_after", "slice", "ext")
    if any(key not in BY_SCORE for key in as_list(body.get("sort"))):
        raise Unsupported("sort", "hits are in the order of their fused score")
    if search.root.kind != "hybrid" and "rescore" in body:
        raise Unsupported("rescore", "put the fusion inside a `rescorer` retriever")

    names, fusion = names_in(search.root), search.root
    rescorers: list[Compound] = []
    while fusion.kind == "rescorer" and isinstance(fusion.children[0], Compound):
        fusion, rescorers = fusion.children[0], [fusion, *rescorers]
    stated = fusion.weights or (run.pipeline.fusion and run.pipeline.fusion.weights) or None
    traits = traits_of(fusion.children)
    ids = [leg.id for leg in traits]
    if profile.stored:
        profile.stored.require_legs(ids)
    rules = leg_rules(profile.rule, [names[child] for child in fusion.children], ("fusion",), stated, ids)

    if profile.complete:  # each leg is asked about the candidates of all the others
        asked = profile.depth * len(rules) * (len(rules) - 1)
        run.cluster.limits.check("candidates", "the number of scores to complete", asked)
    legs = yield from _prepare(run, fusion, rules, names, body.get("post_filter"))
    direct = [legs[child] if isinstance(child, Leg) else None for child in fusion.children]
    # In a cascade the other legs only rescore, unless they can do nothing but retrieve.
    cascade = profile.rule.method == "cascade"
    rescoring = [
        leg
        for at, leg in enumerate(direct)
        if leg and cascade and at != profile.rule.retriever and not obstacle(run, leg)
    ]
    retrieving = {leg: each for leg, each in legs.items() if each not in rescoring}
    staged = cascade or profile.complete or profile.refine or profile.rerank or profile.recording
    one_trip = not staged and fetch_with_legs(run, list(legs.values()))
    if profile.refine and not cascade:
        start_counting(run, direct)
    # Aggregations ignore `post_filter`, so they need the neighbours that it kept out of the vector search.
    facets = dict(retrieving)
    if "aggs" in body and "post_filter" in body:
        unfiltered = yield from _prepare(run, fusion, rules, names, None)
        facets |= {leg: each for leg, each in unfiltered.items() if each.by_hits and leg in retrieving}
    yield from retrieve(run, list(dict.fromkeys([*retrieving.values(), *facets.values()])))
    if one_trip:
        keep_fetched(run, list(legs.values()))

    children = []
    for child in fusion.children:
        children.append((yield from evaluate(run, child, legs, names)))
    live = Live(run, direct, [child.name for child in children])
    if profile.recording:
        yield from profile.recording.record(live, traits, children, stated)
        return run.seal({"hits": {"hits": []}})
    fused = yield from scored(profile, names[fusion], children, traits, rules, live)
    fused = _at_least(fused, fusion.min_score)
    for rescorer in rescorers:
        fused = _at_least((yield from rescored(run, rescorer, fused, names[rescorer])), rescorer.min_score)
    if profile.rerank:
        fused = yield from reranked(run, fused, profile.rerank)
    fused = _at_least(fused, body.get("min_score"))

    thresholds = (fusion.min_score, body.get("min_score"), *(rescorer.min_score for rescorer in rescorers))
    ends = cascade or any(least and least > 0 for least in thresholds)
    response = yield from own_page(run, fused, list(retrieving.values()), list(facets.values()), rescoring, ends)
    for hit in response["hits"]["hits"] if "sort" in body else ():
        hit["sort"] = [hit["_score"]]
    return response


def _prepare(
    run: Run, fusion: Compound, rules: Sequence[LegRule], names: Mapping[Node, str], post_filter: Any
) -> Plan[dict[Leg, Retrieval]]:
    legs: dict[Leg, Retrieval] = {}
    # One hit more shows whether the cut falls inside a tie.
    depth = min(run.profile.depth + run.profile.rule.stable_ties, MAX_DEPTH)
    for child, rule in zip(fusion.children, rules, strict=True):
        if isinstance(child, Compound):
            legs |= yield from prepare_below(run, child, names, post_filter)
            continue
        legs[child] = yield from prepare(
            run, child, names[child], depth, deepen=True, prefilter=True, post_filter=post_filter
        )
        legs[child].body |= run.inherit("rescore")  # as in a `hybrid` query, each leg is rescored
        # With the floor on the cluster, what is below it is no match either.
        floors = [least for least in (child.min_score, None if "rescore" in run.search.body else rule.floor) if least]
        if floors and max(floors) > 0:
            legs[child].cut_below(max(floors))
    for each in legs.values():
        each.body |= run.inherit(*EVERY_SEARCH, "indices_boost")
        ask_for_groups(run, each.body)
    return legs


def _at_least(ranked: Ranked, least: float | None) -> Ranked:
    if not least:
        return ranked
    return replace(ranked, scores={key: score for key, score in ranked.scores.items() if score >= least})
