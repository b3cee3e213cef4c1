"""One fused search, from its parsed request to its response."""

import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import unquote

from esfusion import tracing
from esfusion.config import Profile
from esfusion.config.pipeline import NEWEST, read_pipeline
from esfusion.engines.documents import BY_ID_WITHOUT_SEQUENCE
from esfusion.engines.identify import NEWEST_ELASTICSEARCH, engine_of
from esfusion.engines.mappings import copy_of_id, semantic_fields
from esfusion.engines.memory import LONG, UNTIL_REFRESH, Fact
from esfusion.errors import Unsupported
from esfusion.search.compat.elasticsearch import like_retrievers, like_summed
from esfusion.search.compat.opensearch import like_hybrid
from esfusion.search.limits import check_depth, written_legs
from esfusion.search.own import own_fusion
from esfusion.search.pipelines import Source
from esfusion.search.report import Report
from esfusion.search.session import SAFE_NAMING, Cluster, LearntQuirk, Run, Stale
from esfusion.syntax.retrievers import expand
from esfusion.syntax.tree import Compound, HybridSearch, Leg, Node, nodes
from esfusion.syntax.validation import check_version, validate
from esfusion.wire import Background, Json, Plan, Refused

_COPY_OF_ID = Fact[str]("field that copies the id", LONG, is_hint=True)  # empty if there is none
_LOOKING_FOR_COPY = Fact[bool]("looking for a copy of the id", 10.0, is_hint=True)
_SEMANTIC_FIELDS = Fact[tuple[list[str], list[str]]]("semantic and default fields", UNTIL_REFRESH)
_QUICK_ATTEMPTS = 2


def fused_search(cluster: Cluster, search: HybridSearch, profile: Profile, source: Source) -> Plan[Json]:
    check_depth(search, profile, cluster.limits)
    report, started = Report(profile.name), time.perf_counter()
    try:
        return (yield from _fused(cluster, search, profile, source, report))
    except GeneratorExit:
        report.outcome = "abandoned"
        raise
    finally:
        report.seconds = time.perf_counter() - started
        if cluster.watcher:
            cluster.watcher(report)
        if tracing.is_on():
            tracing.describe({f"esfusion.{key}": value for key, value in report.fields().items()})


def _fused(cluster: Cluster, search: HybridSearch, profile: Profile, source: Source, report: Report) -> Plan[Json]:
    kind, compat = search.root.kind, profile.mode == "compat"
    if ":" in unquote(cluster.target).partition("<")[0]:  # date math has colons too
        raise Unsupported("cross-cluster search")
    if search.params.get("format", "json") != "json":
        raise Unsupported("format", "the response is JSON")
    opensearch_version = _version(cluster, profile, opensearch=True)
    pipeline = read_pipeline(source.definition, opensearch_version)
    for name in pipeline.others:
        raise Unsupported(name, "esfusion cannot apply this processor of the search pipeline")

    strategy: Callable[[Run], Plan[Json]] = own_fusion
    if kind == "hybrid":
        if compat:
            strategy = like_hybrid
            check_version(search, "OpenSearch", opensearch_version)
    elif kind == "sum":
        strategy = like_summed if compat else own_fusion
    elif compat:
        strategy, version = like_retrievers, _version(cluster, profile, opensearch=False)
        search = replace(search, root=_adjusted(search.root, profile))
        check_version(search, "Elasticsearch", version)
        validate(search, version)
    else:
        validate(search, None)

    root: Node = search.root
    if any(isinstance(node, Compound) and node.shorthand for node in nodes(root)):
        lookup = semantic_fields(cluster.target, search.params, cluster.engine)
        root = expand(root, *(yield from cluster.facts.recall(_SEMANTIC_FIELDS, lookup)))
    if pipeline.filters:
        root = _filtered(root, pipeline.filters)
    assert isinstance(root, Compound)
    search = replace(search, root=root)
    written = written_legs(search, cluster.limits)
    decorated = b'"_name"' in written or b'"inner_hits"' in written or any(node.name for node in nodes(root))
    search = replace(search, checksum=zlib.crc32(written), decorated=decorated)
    if source.unread_name:  # the cluster applies it to every search, so its filters hold
        search = replace(search, params={**search.params, "search_pipeline": source.unread_name})

    def attempt(cluster: Cluster, careful: bool) -> Plan[tuple[Json, Run]]:
        id_field, replaces_default = cluster.facts.get(_COPY_OF_ID), source.replaces_default
        run = Run(cluster, search, profile, pipeline, replaces_default, opensearch_version, careful, id_field, report)
        try:
            return (yield from strategy(run)), run
        except LearntQuirk:
            return (yield from attempt(cluster, careful))

    response, run = yield from _until_it_holds(cluster, attempt)
    report.outcome = "partial" if run.is_partial else "ok"
    facts = cluster.facts
    if (
        run.shards > 1
        and "pit" not in search.body
        and facts.get(_COPY_OF_ID) is None
        and not facts.get(_LOOKING_FOR_COPY)
    ):
        facts.put(_LOOKING_FOR_COPY, True)
        yield [Background(_learn_copy_of_id(cluster, search))]
    return response


def _until_it_holds(
    cluster: Cluster, attempt: Callable[[Cluster, bool], Plan[tuple[Json, Run]]]
) -> Plan[tuple[Json, Run]]:
    for _ in range(_QUICK_ATTEMPTS):
        try:
            response, run = yield from attempt(cluster, False)
        except Stale:
            continue
        except Refused as refusal:
            if refusal.reply.status != 400:
                raise
            break
        if not run.was_refused:
            return response, run
        break
    else:
        return (yield from attempt(cluster, True))
    # The fault may be in something remembered, so the search gets the chance that it would have in a new process.
    facts = cluster.facts.afresh()
    engine = yield from engine_of(facts)
    response, run = yield from attempt(replace(cluster, facts=facts, engine=engine), True)
    if not run.was_refused and engine == cluster.engine:
        facts.put(SAFE_NAMING, BY_ID_WITHOUT_SEQUENCE)
    return response, run


def _learn_copy_of_id(cluster: Cluster, search: HybridSearch) -> Plan[None]:
    cluster.facts.put(_COPY_OF_ID, (yield from copy_of_id(cluster.target, search.params)) or "")


def _version(cluster: Cluster, profile: Profile, opensearch: bool) -> tuple[int, int]:
    """The version to copy, of the engine whose syntax is in use."""
    if profile.compat_version and (profile.compat_version < (8, 0)) == opensearch:
        return profile.compat_version
    if cluster.engine.version and cluster.engine.is_opensearch == opensearch:
        return cluster.engine.version
    return NEWEST if opensearch else NEWEST_ELASTICSEARCH


def _adjusted(node: Compound, profile: Profile) -> Compound:
    """The outermost fusion, with the `k` and `depth` of a profile that starts from compat."""
    if node.kind == "rescorer" and isinstance(child := node.children[0], Compound):
        return replace(node, children=(_adjusted(child, profile),))
    stated = profile.stated
    return replace(
        node,
        constant=stated.get("k", node.constant),
        window=stated.get("depth", node.window),
        weights=profile.weights_in_order or node.weights,
    )


def _filtered(node: Node, filters: tuple[object, ...]) -> Node:
    if isinstance(node, Leg):
        return replace(node, filters=(*node.filters, *filters))
    return replace(node, children=tuple(_filtered(child, filters) for child in node.children))
