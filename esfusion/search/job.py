"""What a fused search has to do. Nothing here changes while the search runs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from urllib.parse import unquote

from esfusion.config import Profile
from esfusion.config.limits import Limits
from esfusion.config.pipeline import Pipeline, read_pipeline
from esfusion.config.profile import BUILT_IN, read_profile
from esfusion.config.settings import TextRule
from esfusion.engines.dialect import Engine, Version
from esfusion.engines.elasticsearch import Elasticsearch
from esfusion.engines.mappings import default_fields
from esfusion.engines.memory import UNTIL_REFRESH, Fact, Facts
from esfusion.engines.opensearch import OpenSearch
from esfusion.errors import Unsupported
from esfusion.search.limits import check_depth, check_legs
from esfusion.search.pipelines import FoundPipeline
from esfusion.syntax.retrievers import expand
from esfusion.syntax.stages import with_pins_outermost
from esfusion.syntax.text import with_boosts_outside
from esfusion.syntax.tree import Compound, HybridSearch, Leg, Node, Pins, legs_of, nodes
from esfusion.syntax.url import flag
from esfusion.syntax.validation import check_version, validate
from esfusion.wire import Json, Plan, dumps

# The parts of the caller's body that every search made for it needs.
EVERY_SEARCH = ("pit", "runtime_mappings", "derived", "timeout", "stats", "profile")

_DEFAULT_FIELDS = Fact[list[str]]("default fields", UNTIL_REFRESH)


@dataclass(frozen=True, slots=True)
class Target:
    """The indices that a search covers, as one caller sees them."""

    engine: Engine
    facts: Facts
    limits: Limits
    text_rule: TextRule | None = None

    @property
    def name(self) -> str:
        """The index, alias or pattern, percent-encoded."""
        return self.facts.target


@dataclass(frozen=True, slots=True)
class Job:
    target: Target
    search: HybridSearch
    profile: Profile
    pipeline: Pipeline
    replaces_default_pipeline: bool
    checksum: int  # of the legs, so it is the same on each page
    annotates_hits: bool  # a leg or a boost may have names or inner hits, which must show on the hits

    @property
    def body(self) -> Json:
        """The caller's request, apart from its legs."""
        return self.search.body

    @property
    def params(self) -> Mapping[str, str]:
        return self.search.params

    @property
    def scrolls(self) -> bool:
        return "scroll" in self.params

    @property
    def total_as_int(self) -> bool:
        return flag(self.params.get("rest_total_hits_as_int"), "rest_total_hits_as_int")

    @property
    def counts_up_to(self) -> bool | int:
        """The caller's `track_total_hits`."""
        limit: bool | int = self.body.get("track_total_hits", True if self.total_as_int or self.scrolls else 10_000)
        return limit

    def inherit(self, *keys: str) -> Json:
        """Returns these parts of the caller's body."""
        return {key: self.body[key] for key in keys if key in self.body}

    def version_of(self, engine: type[Engine]) -> Version:
        """Returns the version of that engine whose rules this search follows."""
        return engine.version_to_copy(self.target.engine, self.profile.compat_version)


def make_job(target: Target, search: HybridSearch, profile: Profile, found: FoundPipeline) -> Plan[Job]:
    """Checks a search, and writes out what its shorthands and its pipeline add to the legs."""
    if ":" in unquote(target.name).partition("<")[0]:  # date math has colons too
        raise Unsupported("cross-cluster search")
    pipeline = read_pipeline(found.definition, OpenSearch.version_to_copy(target.engine, profile.compat_version))
    if pipeline.others:
        raise Unsupported(pipeline.others[0], "esfusion cannot apply this processor of the search pipeline")
    if pipeline.on_queries and b'"neural' not in dumps([leg.query for leg in legs_of(search.root)]):
        pipeline = replace(pipeline, on_queries=[])  # they only name models, and none is left to name
    if pipeline.run_by_cluster and not target.engine.has_search_pipelines:
        raise Unsupported(pipeline.run_by_cluster[0], "only OpenSearch can run this processor of the search pipeline")

    profile = profile if search.added_leg else profile.for_own_legs()
    check_depth(search, profile, target.limits)
    search = _validated(search, profile, target.engine)
    if profile.mode == "own":
        search = with_boosts_outside(search)
    root = yield from _expanded(target, search)
    root = _filtered(root, pipeline.filters) if pipeline.filters else root
    assert isinstance(root, Compound)
    if profile.mode == "own" and root.kind not in ("hybrid", "sum"):
        if all(node.is_stage for node in nodes(root) if isinstance(node, Compound)):
            root, profile = _with_fusion_of_one(root), _keeping_scores(profile)
        root = with_pins_outermost(root)
    search = replace(search, root=root)
    if profile.mode == "compat" and root.kind not in ("hybrid", "sum"):
        # A retriever's children do not inherit it, and its final search does not score.
        search = replace(search, params={key: value for key, value in search.params.items() if key != "search_type"})
    if found.unread_name:  # the cluster applies it to every search, so its filters hold
        search = replace(search, params={**search.params, "search_pipeline": found.unread_name})

    written = check_legs(search, target.limits)
    queries = written + dumps(search.boosts.around({})) if search.boosts else written
    annotates = b'"_name"' in queries or b'"inner_hits"' in queries or any(node.name for node in nodes(root))
    return Job(target, search, profile, pipeline, found.replaces_default, zlib.crc32(written), annotates)


def _validated(search: HybridSearch, profile: Profile, engine: Engine) -> HybridSearch:
    """Applies the checks of the engine that defines the syntax: all of them under `compat`, and otherwise few."""
    kind = search.root.kind
    if kind == "sum":
        return search
    if profile.mode != "compat":
        if kind != "hybrid":
            validate(search, None)
        return search
    copied = OpenSearch if kind == "hybrid" else Elasticsearch
    version = copied.version_to_copy(engine, profile.compat_version)
    check_version(search, copied.name, version)
    if kind != "hybrid":
        search = replace(search, root=_adjusted(search.root, profile))
        validate(search, version)
    return search


def _adjusted(node: Compound, profile: Profile) -> Compound:
    """Gives the outermost fusion the `k`, `depth` and `weights` of a profile that starts from `compat`."""
    if node.is_stage and isinstance(child := node.children[0], Compound):
        return replace(node, children=(_adjusted(child, profile),))
    return replace(
        node,
        constant=profile.stated.get("k", node.constant),
        window=profile.stated.get("depth", node.window),
        weights=profile.weights_in_order or node.weights,
    )


def _with_fusion_of_one(stage: Compound) -> Compound:
    """Returns stages around a single leg with a fusion of that leg alone, since an own profile needs one to replace."""
    (child,) = stage.children
    inner = _with_fusion_of_one(child) if isinstance(child, Compound) else Compound("sum", (child,))
    return replace(stage, children=(inner,))


def _keeping_scores(profile: Profile) -> Profile:
    """Returns the profile for a single leg, whose order and scores stay its own."""
    plain = read_profile({"method": "combsum", "normalize": "none", "weights": [1]}, BUILT_IN, profile, ())
    return replace(
        profile, rule=plain.rule, complete=False, refine=0, weighs=False, classes=None, stored=None, probability=None
    )


def _expanded(target: Target, search: HybridSearch) -> Plan[Node]:
    if not any(isinstance(node, Compound) and node.shorthand for node in nodes(search.root)):
        return search.root
    semantic = yield from target.engine.semantic_fields(target.facts, search.params)
    look_up = default_fields(target.name, search.params, target.engine.local_reads)
    return expand(search.root, semantic, (yield from target.facts.recall(_DEFAULT_FIELDS, look_up)))


def _filtered(node: Node, filters: tuple[object, ...]) -> Node:
    if isinstance(node, Leg):
        return replace(node, filters=(*node.filters, *filters))
    if isinstance(pins := node.settings, Pins):
        node = replace(node, settings=pins._replace(leg=replace(pins.leg, filters=(*pins.leg.filters, *filters))))
    return replace(node, children=tuple(_filtered(child, filters) for child in node.children))
