"""The legs of a search under one of esfusion's own profiles, which replaces the request's outermost fusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from esfusion.config.profile import MAX_DEPTH
from esfusion.fusion.rule import LegRule, leg_rules
from esfusion.ranking.lists import Ranked
from esfusion.ranking.traits import LegTraits, names_in, traits_of
from esfusion.search import totals
from esfusion.search.cutoff.cut import cut_off
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.retrieval.candidates import Candidates, retrieve
from esfusion.search.retrieval.completion import Child
from esfusion.search.retrieval.details import Details
from esfusion.search.retrieval.legs import LegSpec, group_fields, prepare_leg
from esfusion.search.retrieval.one_trip import fits_one_trip, retrieve_with_best, retrieve_with_documents, total_of
from esfusion.search.retrieval.pins import prepare_pins
from esfusion.search.retrieval.retrievers import Evaluator, prepare_below
from esfusion.search.session import Session
from esfusion.syntax.tree import Compound, Leg, Node
from esfusion.wire import Plan


@dataclass(frozen=True, slots=True)
class Fusion:
    """The outermost fusion of a request, and what the profile says of each of its children."""

    node: Compound
    stages: Sequence[Compound]  # the retrievers around it, innermost first
    names: Mapping[Node, str]
    traits: Sequence[LegTraits]
    rules: Sequence[LegRule]
    stated_weights: Sequence[float] | None  # by the request or its pipeline


@dataclass(frozen=True, slots=True)
class Retrieved:
    candidates: Candidates
    children: Sequence[Child]
    lists: Sequence[Ranked]  # one for each child
    details: Details  # empty unless the legs brought their documents

    @property
    def rescoring(self) -> list[LegSpec]:
        """The legs of a cascade that only score what another found."""
        return [child.spec for child in self.children if child.spec and child.only_rescores]


def outermost_fusion(job: Job) -> Fusion:
    node, stages = job.search.root, list[Compound]()
    while node.is_stage and isinstance(node.children[0], Compound):
        node, stages = node.children[0], [node, *stages]
    names, traits = names_in(job.search.root), traits_of(node.children)
    ids = [leg.id for leg in traits]
    if job.profile.stored:
        job.profile.stored.require_legs(ids)
    stated = node.weights or (job.pipeline.fusion and job.pipeline.fusion.weights) or None
    rules = leg_rules(job.profile.rule, [names[child] for child in node.children], ("fusion",), stated, ids)
    return Fusion(node, stages, names, traits, rules, stated)


def retrieve_legs(session: Session, fusion: Fusion, will_refine: bool = False, by_id: bool = False) -> Plan[Retrieved]:
    """Runs the legs, and returns a list for each child of the fusion. With `by_id`, keys hold the documents' ids."""
    job, profile = session.job, session.job.profile
    specs = yield from _prepare(session, fusion)
    is_cascade = profile.rule.method == "cascade"
    is_flat = all(isinstance(child, Leg) for child in fusion.node.children)
    if profile.refine and is_flat and not (is_cascade or job.search.boosts or "post_filter" in job.body):
        specs = totals.with_counting(job, specs)
    children = _children(fusion, specs, profile.rule.retriever if is_cascade else None)
    rescoring = [child.spec for child in children if child.only_rescores]
    specs = [spec for spec in specs if spec not in rescoring]
    specs += yield from prepare_pins(job, fusion.stages, fusion.names)

    ruled = enumerate(zip(fusion.node.children, fusion.rules, strict=True))
    to_cut = {place: leg for place, (leg, rule) in ruled if isinstance(leg, Leg) and leg.added_for and rule.finds_floor}
    needs_second_look = is_cascade or profile.complete or profile.refine or profile.rerank or to_cut
    if will_refine and profile.weighs and is_flat and not session.attempt.is_last:
        candidates, details = yield from retrieve_with_best(session, specs)
    elif not (needs_second_look or by_id) and fits_one_trip(session, specs):
        candidates, details = yield from retrieve_with_documents(session, specs)
    else:
        naming = session.attempt.by_id if by_id else session.attempt.naming
        candidates, details = (yield from retrieve(session, specs, naming)), Details()

    evaluator, lists = Evaluator(session, candidates, fusion.names), []
    for child in fusion.node.children:
        lists.append((yield from evaluator.evaluate(child)))
    for place, leg in to_cut.items():
        candidates, lists[place] = yield from cut_off(session, candidates, leg, lists[place])
        details = replace(details, total=total_of(session, candidates))
    return Retrieved(candidates, children, lists, details)


def _prepare(session: Session, fusion: Fusion) -> Plan[list[LegSpec]]:
    job, specs = session.job, []
    # One hit more shows whether the cut falls inside a tie.
    depth = min(job.profile.depth + 1, MAX_DEPTH) if job.profile.rule.stable_ties else job.profile.depth
    for child, rule in zip(fusion.node.children, fusion.rules, strict=True):
        if isinstance(child, Compound):
            specs += yield from prepare_below(session, child, fusion.names)
            continue
        name = fusion.names[child]
        spec = yield from prepare_leg(job, child, name, depth, deepen=True, prefilter=True)
        # With the floor on the cluster, what is below it is no match either.
        floor = max(child.min_score or 0, rule.floor or 0)
        specs.append(spec.but(min_score=floor if floor > 0 else None))
    inherits = (*EVERY_SEARCH, "indices_boost")
    return [spec.but(inherits=inherits, group_fields=group_fields(job)) for spec in specs]


def _children(fusion: Fusion, specs: Sequence[LegSpec], retriever: int | None) -> list[Child]:
    """Pairs the fusion's children with their searches. `retriever` is the one that retrieves in a cascade."""
    spec_of: dict[Node, LegSpec] = {spec.leg: spec for spec in specs}
    children = []
    for place, node in enumerate(fusion.node.children):
        child = Child(fusion.names[node], spec_of.get(node))
        only_rescores = retriever not in (None, place) and not child.obstacle
        children.append(replace(child, only_rescores=only_rescores))
    return children
