"""Decides what a search has to do, and in which round trips. Nothing here does I/O."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

from esfusion.config import Config, Profile
from esfusion.config.pipeline import Pipeline, read_pipeline
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.config.settings import TextRule
from esfusion.engines.documents import Naming
from esfusion.engines.elasticsearch import Elasticsearch
from esfusion.engines.identify import Quirk
from esfusion.engines.opensearch import OpenSearch
from esfusion.errors import Unsupported
from esfusion.fusion.rule import LegRule, leg_rules
from esfusion.request.parse import check_size, with_boosts_outside
from esfusion.request.retrievers import check_version, expand, validate
from esfusion.request.search import Compound, LegTraits, Pins, Search, nodes, traits_of, with_legs
from esfusion.request.stages import with_pins_outermost
from esfusion.request.view import CONTEXT
from esfusion.search.index_info import IndexInfo, only_in_vector_index
from esfusion.search.legs import LegSpec, marking, prepare_leg, with_counting
from esfusion.search.session import Attempt, Job
from esfusion.wildcards import matches

_MOST_DOCUMENTS = 24  # beyond this, reading those that miss the page costs more than a trip
_KEEP_ORDER = ("profile", "loosen", "on_leg_failure", "vector_field", "passages")  # which leave `auto` as it is
_MOST_PINNED = 200  # there are at most 100 pins, but an id may be in several indices


@dataclass(frozen=True, slots=True)
class Trips:
    """How a search runs under one of esfusion's own profiles, which replaces the request's outermost fusion."""

    fusion: Compound
    stages: Sequence[Compound]  # the retrievers around it, innermost first
    # For each of its children: what ranking knows of it, what the profile says of it, and its search if it is a leg.
    traits: Sequence[LegTraits]
    rules: Sequence[LegRule]
    children: Sequence[LegSpec | None]
    stated_weights: Sequence[float] | None  # by the request or its pipeline

    legs: Sequence[LegSpec]  # the first trip. Each says what it fetches, and whether it counts
    naming: Naming
    order_matters: bool  # under a sort by price it does not, and is not worth refining
    on_text_scale: bool  # the request was written for its text's scores, so the fused ones are mapped onto those
    min_fused_score: float | None  # the request's `min_score`, unless the cluster holds it against the final scores
    ends_with_list: bool  # a cascade or a threshold leaves out the matches that were not fused
    keeps_fused_scores: bool  # on the hits, and not those that the cluster works out from them
    may_pick_page: bool  # esfusion can take it from the fused list, with no need for the cluster to sort
    is_shallow: bool = False  # the legs stop after the hits that are weighed, since the page should need no others


def choose_trips(job: Job, attempt: Attempt, may_be_shallow: bool = False) -> Trips:
    search, view, profile = job.search, job.view, job.profile
    fusion, stages = _outermost_fusion(search.root)
    traits = traits_of(fusion.children)
    ids, names = [leg.id for leg in traits], [search.names[child] for child in fusion.children]
    if profile.stored:
        profile.stored.require_legs(ids)
    weights = fusion.weights or (job.pipeline.fusion and job.pipeline.fusion.weights) or None
    rules = leg_rules(profile.rule, names, ("fusion",), weights, ids)
    children, legs = _legs(job, attempt, fusion, rules)
    legs += [spec for stage in stages for spec in pinning_leg(job, attempt, stage)]
    if search.syntax == "text" and (lexical := children[0]):  # the neighbours that hold the words are not added ones
        legs = [marking(leg, lexical) if leg.is_vector else leg for leg in legs]

    on_text_scale = _is_for_text_scale(job)
    on_final_score = on_text_scale if search.syntax == "text" else search.boosts and not search.boosts_of_leg
    min_fused_score = None if on_final_score else view.min_score
    has_threshold = max(min_fused_score or 0, *(node.min_score or 0 for node in (fusion, *stages))) > 0
    picks_by_order = has_threshold or stages or profile.max_per.keys() - {profile.dedup_by}
    boosts_may_cut = search.boosts and not search.boosts.are_linear
    keeps_fused_scores = not (view.is_reordered or search.boosts or on_text_scale)
    shows_its_work = profile.explain or (profile.passages and profile.rerank)
    trips = Trips(
        *(fusion, stages, traits, rules, children, weights, legs, attempt.naming),
        order_matters=bool(view.reads_scores or shows_its_work or picks_by_order or boosts_may_cut),
        on_text_scale=on_text_scale,
        min_fused_score=min_fused_score,
        ends_with_list=has_threshold or profile.rule.method == "cascade" or any(each.ends_list for each in stages),
        keeps_fused_scores=keeps_fused_scores,
        may_pick_page=keeps_fused_scores and not (view.cluster_must_page or view.aggs_read_scores),
    )
    if may_be_shallow and _needs_only_the_best(job, trips):
        trips = replace(trips, legs=[leg.but(size=profile.refine) for leg in legs], is_shallow=True)
    legs = _with_what_saves_a_trip(job, attempt, trips)
    return replace(trips, legs=legs, naming=naming_for(attempt, legs))


def _outermost_fusion(node: Compound) -> tuple[Compound, list[Compound]]:
    """Returns the fusion that a profile replaces, and the stages around it, innermost first."""
    stages = list[Compound]()
    while node.is_stage and isinstance(node.children[0], Compound):
        node, stages = node.children[0], [node, *stages]
    return node, stages


def _needs_only_the_best(job: Job, trips: Trips) -> bool:
    """Tells whether a text search under plain `auto` shows only its best hits, or shows them in another order."""
    profile, view = job.profile, job.view
    is_auto = {key: value for key, value in profile.stated.items() if key not in _KEEP_ORDER} == BUILT_IN["auto"].stated
    if not is_auto or job.search.syntax != "text" or job.search.before_clicks or trips.stages or trips.ends_with_list:
        return False
    return not trips.order_matters or (trips.may_pick_page and view.start + view.size <= profile.refine)


def _with_what_saves_a_trip(job: Job, attempt: Attempt, trips: Trips) -> list[LegSpec]:
    """Has the legs count the total, and bring their best documents, where a later trip would have to."""
    profile, legs, is_cascade = job.profile, list(trips.legs), job.profile.rule.method == "cascade"
    if not profile.refine:
        needs_more = is_cascade or profile.complete or profile.rerank or job.search.syntax == "text"
        return legs if needs_more else with_documents_if_few(job, attempt, legs)
    if not all(trips.children):  # a retriever among them has its own legs
        return legs
    if trips.may_pick_page and not (is_cascade or "aggs" in job.view.features):
        legs = with_counting(job, legs)
    if not (profile.weighs and trips.order_matters) or attempt.is_last:
        return legs
    source = {"excludes": left_out} if (left_out := _unread_fields(job, attempt)) else True
    return [leg.but(fetches=min(profile.refine, leg.size), source=source) for leg in legs]


def _is_for_text_scale(job: Job) -> bool:
    search = job.search
    if job.profile.has_own_scale:
        return False
    if search.syntax == "text":
        return bool(search.boosts) or job.view.needs_scale
    return bool(search.boosts and search.boosts_of_leg and not search.boosts.only_multiply)


def _legs(
    job: Job, attempt: Attempt, fusion: Compound, rules: Sequence[LegRule]
) -> tuple[list[LegSpec | None], list[LegSpec]]:
    """Returns the search of each child that is a leg, and all the legs that retrieve."""
    profile, children, legs = job.profile, list[LegSpec | None](), []
    # One hit more shows whether the cut falls inside a tie. A depth that nobody stated gives way to the index's limit.
    depth = min(profile.depth + profile.rule.stable_ties, 10_000 if "depth" in profile.stated else attempt.window)
    for place, (child, rule) in enumerate(zip(fusion.children, rules, strict=True)):
        if isinstance(child, Compound):
            children.append(None)
            legs += legs_below(job, attempt, child)
            continue
        spec = prepare_leg(job, attempt, child, depth, deepen=True, prefilter=True)
        floor = max(child.min_score or 0, rule.floor or 0)  # on the cluster, so that what is below it is no match
        rescores = profile.rule.method == "cascade" and place != profile.rule.retriever and not why_not_scoring(spec)
        children.append(spec := spec.but(min_score=floor if floor > 0 else None, only_rescores=rescores))
        legs += [] if rescores else [spec]
    return children, [leg.but(inherits=(*CONTEXT, "indices_boost"), group_fields=list(profile.max_per)) for leg in legs]


def why_not_scoring(leg: LegSpec | None) -> str | None:
    """Says why a fusion's child cannot score chosen documents, if it cannot."""
    if leg is None:
        return "it is a retriever of other legs"
    if Quirk.NO_FILTER in leg.quirks:
        return "its vector engine takes no filter"
    return "it has [collapse]" if leg.collapse_on else None


def legs_below(job: Job, attempt: Attempt, node: Compound) -> list[LegSpec]:
    """Returns every leg below a retriever that follows Elasticsearch's rules, each as deep as its parent's window."""
    legs = []
    for child in node.children:
        if isinstance(child, Compound):
            legs += legs_below(job, attempt, child)
            continue
        leg = prepare_leg(job, attempt, child, node.window or 0)
        if not (child.section and job.profile.mode == "compat"):  # Elasticsearch loses a `knn` child's threshold
            leg = leg.but(min_score=child.min_score)
        if node.kind == "rescorer":
            leg = leg.but(rescore=node.rescore)
        elif attempt.one_shard:  # Lucene's numbers then settle every tie, and cost nothing
            leg = leg.but(sort=[*(leg.sort or ["_score"]), "_doc"])
        legs.append(leg)
    return legs + pinning_leg(job, attempt, node)


def pinning_leg(job: Job, attempt: Attempt, stage: Compound) -> list[LegSpec]:
    """Returns the leg that finds a `pinned` retriever's documents, and takes no part in fusion."""
    if not isinstance(stage.settings, Pins):
        return []
    leg = prepare_leg(job, attempt, stage.settings.leg, min(_MOST_PINNED, attempt.window))
    name, groups = job.search.names[stage], list(job.profile.max_per)
    return [leg.but(name=name, is_top_k=True, inherits=CONTEXT, group_fields=groups)]


def with_documents_if_few(job: Job, attempt: Attempt, legs: list[LegSpec]) -> list[LegSpec]:
    """Has the legs of a shallow search count, and fetch all their hits for the caller, so that it takes one trip."""
    search, view = job.search, job.view
    has_only_legs = list(search.root.children) == search.legs
    is_shallow = view.size > 0 and sum(leg.size for leg in legs) <= _MOST_DOCUMENTS and has_only_legs
    asks_more = view.is_reordered or view.features & {"aggs", "suggest", "min_score"} or not view.shows_only_sources
    adds_more = search.annotates or search.boosts or job.pipeline.on_hits or any(leg.group_fields for leg in legs)
    if not is_shallow or asks_more or adds_more or attempt.is_last or job.index.vector_indices:
        return legs
    return [leg.but(fetches=leg.size, source=view.source) for leg in with_counting(job, legs)]


def naming_for(attempt: Attempt, legs: Sequence[LegSpec]) -> Naming:
    """Ids cost nothing more if the legs fetch all their hits."""
    return attempt.by_id if all(leg.fetches == leg.size and not leg.group_fields for leg in legs) else attempt.naming


def _unread_fields(job: Job, attempt: Attempt) -> list[str]:
    """Returns the fields that weighing does not read, and that are too large to fetch for hits that miss the page."""
    searched = [name for leg in job.search.legs for name in (*(leg.text.paths if leg.text else ()), *leg.vector_fields)]
    indices = job.index.vector_indices.values()
    tops = {name.partition(".")[0] for name in (*searched, *(path for each in indices for path in each.paths or "*"))}
    large = [name for name in attempt.large_fields if not any(matches(top, name.partition(".")[0]) for top in tops)]
    return sorted({*large, *(job.index.fields.hidden if indices else ())})


def make_job(search: Search, profile: Profile, index: IndexInfo, config: Config, text_rule: TextRule | None) -> Job:
    """Checks a search, and writes out what its profile, its shorthands and its pipeline mean for the legs."""
    if ":" in unquote(index.facts.target).partition("<")[0]:  # date math has colons too
        raise Unsupported("cross-cluster search")
    index = _with_vectors_to_search(search, profile, index)
    pipeline, is_text = _pipeline(search, profile, index), search.syntax == "text"
    profile = profile if is_text else profile.for_own_legs()
    _check_depth(search, profile, config)
    search = _validated(search, profile, index)
    if profile.mode == "own" and not is_text:
        search = with_boosts_outside(search)
    root, params = search.root, dict(search.params)
    if pipeline.filters or index.default_fields:
        root = expand(root, index.semantic_text, index.default_fields)
        root = with_legs(root, lambda leg: replace(leg, filters=(*leg.filters, *pipeline.filters)))
    if profile.mode == "own" and root.kind not in ("hybrid", "sum"):
        if all(node.is_stage for node in nodes(root) if isinstance(node, Compound)):
            root, profile = _with_fusion_of_one(root), _keeping_scores(profile)
        root = with_pins_outermost(root)
    elif root.kind not in ("hybrid", "sum"):
        # A retriever's children do not inherit it, and its last search does not score.
        params.pop("search_type", None)
    if index.pipeline.unread_name:  # the cluster applies it to every search, so its filters hold
        params["search_pipeline"] = index.pipeline.unread_name
    if root is not search.root or params != search.params:
        search = replace(search, root=root, params=params)
    checksum = zlib.crc32(check_size(search, config.limits))
    return Job(search, search.view, profile, index, pipeline, config, text_rule, checksum)


def _with_vectors_to_search(search: Search, profile: Profile, index: IndexInfo) -> IndexInfo:
    """Keeps the vector indices that the legs will use. The application's own vectors serve until one is complete."""
    used = {}
    for name, found in index.vector_indices.items():
        can_run = all(leg.nearest for leg in search.legs if name in leg.vector_fields)
        if index.fields.lacking[name] and not can_run:
            raise only_in_vector_index(name)
        if index.fields.lacking[name] or (found.is_complete and can_run and profile.mode == "own"):
            used[name] = found
    if index.other_model and index.other_model.field not in used:
        raise index.other_model
    if len(used) == len(index.vector_indices):
        return index
    embeds_writes = bool(index.rule and index.rule.text and index.rule.text.embed_writes)
    return replace(index, vector_indices=used, is_behind=embeds_writes and search.syntax == "text")


def _pipeline(search: Search, profile: Profile, index: IndexInfo) -> Pipeline:
    if not index.pipeline.definition:
        return Pipeline()
    version = OpenSearch.version_to_copy(index.engine, profile.compat_version)
    pipeline = read_pipeline(index.pipeline.definition, version)
    if pipeline.others:
        raise Unsupported(pipeline.others[0], "esfusion cannot apply this processor of the search pipeline")
    if not any(leg.keys & {"neural", "neural_sparse"} for leg in search.legs):
        pipeline = replace(pipeline, on_queries=[])  # they only name models, and none is left to name
    if pipeline.run_by_cluster and not index.engine.has_search_pipelines:
        raise Unsupported(pipeline.run_by_cluster[0], "only OpenSearch can run this processor of the search pipeline")
    return pipeline


def _check_depth(search: Search, profile: Profile, config: Config) -> None:
    depths = {node: node.window or 0 for node in nodes(search.root) if isinstance(node, Compound)}
    if profile.mode == "own" or "depth" in profile.stated:
        depths[_outermost_fusion(search.root)[0]] = profile.depth
    config.limits.check("depth", "the number of candidates from one leg", max(depths.values()))
    if profile.complete:  # each leg is asked about the candidates of all the others
        legs = len(search.legs)
        config.limits.check("candidates", "the number of scores to complete", profile.depth * legs * (legs - 1))


def _validated(search: Search, profile: Profile, index: IndexInfo) -> Search:
    """Applies the checks of the engine that defines the syntax: all of them under `compat`, and otherwise few."""
    kind, version = search.root.kind, None
    if profile.mode == "compat" and kind != "sum":
        copied = OpenSearch if kind == "hybrid" else Elasticsearch
        version = copied.version_to_copy(index.engine, profile.compat_version)
        check_version(search, copied.name, version)
    if kind not in ("sum", "hybrid"):
        search = replace(search, root=_adjusted(search.root, profile)) if version else search
        validate(search, version)
    return search


def _adjusted(node: Compound, profile: Profile) -> Compound:
    """Gives the outermost fusion the `k`, `depth` and `weights` of a profile that starts from `compat`."""
    if node.is_stage and isinstance(child := node.children[0], Compound):
        return replace(node, children=(_adjusted(child, profile),))
    constant, window = profile.stated.get("k", node.constant), profile.stated.get("depth", node.window)
    return replace(node, constant=constant, window=window, weights=profile.weights_in_order or node.weights)


def _with_fusion_of_one(stage: Compound) -> Compound:
    """Returns stages around a single leg with a fusion of that leg alone, since an own profile needs one to replace."""
    (child,) = stage.children
    inner = _with_fusion_of_one(child) if isinstance(child, Compound) else Compound("sum", (child,))
    return replace(stage, children=(inner,))


def _keeping_scores(profile: Profile) -> Profile:
    """Returns the profile for a single leg, whose order and scores stay its own."""
    plain = read_profile({"method": "combsum", "normalize": "none", "weights": [1]}, BUILT_IN, profile, ())
    unfitted = replace(profile, classes=None, stored=None, probability=None, has_own_scale=bool(profile.rerank))
    return replace(unfitted, rule=plain.rule, complete=False, refine=0, weighs=False)
