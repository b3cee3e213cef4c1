"""Finds the search pipeline that applies to a search, as OpenSearch would choose it."""

from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from esfusion.config import Config
from esfusion.config.settings import IndexRule
from esfusion.engines.dialect import Engine
from esfusion.engines.mappings import index_settings, indices_in_pit
from esfusion.engines.memory import LONG, UNTIL_REFRESH, Fact, Facts
from esfusion.errors import EsfusionError
from esfusion.syntax.queries import clause
from esfusion.syntax.tree import HybridSearch, as_list
from esfusion.wire import Json, Plan, Reply, Request, ask

_NONE = "_none"
_FUSION = ("normalization-processor", "score-ranker-processor")


@dataclass(frozen=True, slots=True)
class FoundPipeline:
    """A pipeline's definition, and what else is known of it."""

    definition: Json = field(default_factory=dict)
    # esfusion applies the definition, so the cluster must not also apply its default.
    replaces_default: bool = False
    cluster_fuses: bool = False
    forbidden: Reply | None = None  # the caller may not read it
    unread_name: str | None = None

    @property
    def fuses(self) -> bool:
        return _fuses(self.definition)


_NAMED = Fact[FoundPipeline]("named pipeline", UNTIL_REFRESH, of_target=False)
_DEFAULT = Fact[FoundPipeline]("default pipeline", UNTIL_REFRESH)
_LAST_READ = Fact[Reply]("last read of a pipeline", LONG, of_target=False)


def _fuses(definition: Any) -> bool:
    processors = definition.get("phase_results_processors") if isinstance(definition, dict) else None
    return any(clause(processor)[0] in _FUSION for processor in as_list(processors))


def find_pipeline(
    engine: Engine, facts: Facts, search: HybridSearch, config: Config, rule: IndexRule | None
) -> Plan[FoundPipeline]:
    stated, in_cluster = search.pipeline, engine.has_search_pipelines
    if stated == _NONE:
        return FoundPipeline(replaces_default=in_cluster)
    if isinstance(stated, dict):
        return FoundPipeline(stated, in_cluster, cluster_fuses=in_cluster and _fuses(stated))
    if stated is not None and not isinstance(stated, str):
        raise EsfusionError("[search_pipeline] must be a pipeline's name or its definition")

    found = FoundPipeline()
    if in_cluster and stated:
        found = yield from facts.recall(_NAMED, _stored(facts, stated), stated)
        if not found.replaces_default:  # it may be stored a moment later
            facts.forget(_NAMED, stated)
    elif in_cluster:
        found = yield from facts.recall(_DEFAULT, _default(engine, facts, search), str(search.body.get("pit")))

    ours = config.pipelines.get(stated or (rule and search.root.kind == "hybrid" and rule.pipeline) or "")
    if ours is not None and not found.fuses:
        both = {
            stage: [*as_list(found.definition.get(stage)), *as_list(ours.get(stage))]
            for stage in ("request_processors", "phase_results_processors", "response_processors")
        }
        return FoundPipeline(both, replaces_default=found.replaces_default)
    if stated and found.forbidden:
        return replace(found, unread_name=stated)
    if stated and not found.replaces_default:
        raise EsfusionError(f"Pipeline {stated} is not defined, in the cluster or under `pipelines` in the config")
    return found


def _stored(facts: Facts, name: str) -> Plan[FoundPipeline]:
    """Reads a stored pipeline. Only the master tells of one, so while there is no master the last reading stands."""
    path, last = "/_search/pipeline/" + quote(name, safe="", errors="replace"), facts.get(_LAST_READ, name)
    if last:
        reply = yield from ask(Request("GET", path, {"cluster_manager_timeout": "100ms"}), 403, 404, 503)
        reply = last if reply.status == 503 else reply
    else:
        reply = yield from ask(Request("GET", path), 403, 404)
    facts.put(_LAST_READ, reply, name)
    if reply.status == 403:
        return FoundPipeline(forbidden=reply)
    definition = reply.body.get(name) if reply.ok else None
    return FoundPipeline() if definition is None else FoundPipeline(definition, True, _fuses(definition))


def _default(engine: Engine, facts: Facts, search: HybridSearch) -> Plan[FoundPipeline]:
    target = facts.target
    if "pit" in search.body:
        target = ",".join(quote(name) for name in (yield from indices_in_pit(search.body["pit"])))
    if not target:
        return FoundPipeline()
    names = yield from index_settings(target, search.params, "index.search.default_pipeline", local=engine.local_reads)
    if isinstance(names, Reply):
        return FoundPipeline(forbidden=names)
    # Indices that disagree get no pipeline.
    if len(set(names)) != 1 or names[0] == _NONE:
        return FoundPipeline()
    return (yield from _stored(facts, names[0]))


def native_body(engine: Engine, search: HybridSearch, found: FoundPipeline) -> Json:
    """Returns the body with which the cluster fuses a search by itself, under the pipeline that applies to it."""
    # What the caller may not read may well fuse, and is not ours to replace.
    cluster_fuses = found.cluster_fuses or (found.forbidden is not None and search.root.kind == "hybrid")
    stays = cluster_fuses and search.root.kind in ("hybrid", "sum")
    if found.definition and not stays and not isinstance(search.pipeline, dict):
        search = replace(search, pipeline=found.definition)
    return engine.native_body(search, cluster_fuses)
