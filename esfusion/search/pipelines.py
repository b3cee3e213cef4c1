"""Finds the search pipeline that applies to a search, as OpenSearch would choose it."""

from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from esfusion.config import Config
from esfusion.config.pipeline import STAGES
from esfusion.config.settings import IndexRule
from esfusion.engines.dialect import Engine
from esfusion.engines.mappings import index_settings, indices_in_pit
from esfusion.engines.memory import LONG, UNTIL_REFRESH, Fact, Facts
from esfusion.errors import EsfusionError
from esfusion.request.queries import as_list, clause
from esfusion.request.search import Search
from esfusion.wire import Json, Plan, Reply, Request, ask, together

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

    @property
    def enrichers(self) -> list[Json]:
        """Its processors that name the models of `neural` queries."""
        processors = as_list(self.definition.get("request_processors"))
        return [each for each in processors if clause(each)[0] == "neural_query_enricher"]


_NAMED = Fact[FoundPipeline]("named pipeline", UNTIL_REFRESH, of_target=False)
DEFAULT_PIPELINE = Fact[FoundPipeline]("default pipeline", UNTIL_REFRESH)
_LAST_DEFAULT = Fact[str]("name of the default pipeline, if any", LONG, is_shared=True)
_LAST_READ = Fact[Reply]("last read of a pipeline", LONG, of_target=False)


def _fuses(definition: Any) -> bool:
    processors = definition.get("phase_results_processors") if isinstance(definition, dict) else None
    return any(clause(processor)[0] in _FUSION for processor in as_list(processors))


def find_pipeline(
    facts: Facts, search: Search, config: Config, rule: IndexRule | None, in_cluster: bool
) -> Plan[FoundPipeline]:
    """`in_cluster` says that the cluster has pipelines, or may have."""
    stated = search.pipeline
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
        pit = str(search.view.pit) if search.view.pit else None
        found = yield from facts.recall(DEFAULT_PIPELINE, _default(facts, search), pit)

    ours = config.pipelines.get(stated or (rule and search.root.kind == "hybrid" and rule.pipeline) or "")
    if ours is not None and not found.fuses:
        both = {stage: [*as_list(found.definition.get(stage)), *as_list(ours.get(stage))] for stage in STAGES}
        return FoundPipeline(both, replaces_default=found.replaces_default)
    if stated and found.forbidden:
        return replace(found, unread_name=stated)
    if stated and not found.replaces_default:
        raise EsfusionError(f"Pipeline {stated} is not defined, in the cluster or under `pipelines` in the config")
    return found


def _path_of(name: str) -> str:
    return "/_search/pipeline/" + quote(name, safe="*", errors="replace")


def _ask_master(name: str) -> Plan[Reply]:
    (reply,) = yield [Request("GET", _path_of(name), {"cluster_manager_timeout": "100ms"})]
    return reply


def _stored(facts: Facts, name: str, reply: Reply | None = None) -> Plan[FoundPipeline]:
    """Reads a stored pipeline. Only the master tells of one, so while there is no master the last reading stands."""
    last = facts.get(_LAST_READ, name)
    if last:
        reply = reply or (yield from _ask_master(name))
        reply = last if reply.status == 503 else reply
    if not reply or reply.status not in (200, 403, 404):
        reply = yield from ask(Request("GET", _path_of(name)), 403, 404)
    facts.put(_LAST_READ, reply, name)
    if reply.status == 403:
        return FoundPipeline(forbidden=reply)
    definition = reply.body.get(name) if reply.ok else None
    return FoundPipeline() if definition is None else FoundPipeline(definition, True, _fuses(definition))


def _default(facts: Facts, search: Search) -> Plan[FoundPipeline]:
    target = facts.target
    if search.view.pit:
        target = ",".join(quote(name) for name in (yield from indices_in_pit(search.view.pit)))
    if not target:
        return FoundPipeline()
    # The pipeline that was the default before is read in the same trip, or at first all of them.
    last = facts.get(_LAST_DEFAULT)
    plans: list[Plan[Any]] = [index_settings(target, search.params, "index.search.default_pipeline", {"local": "true"})]
    if last or (last is None and search.syntax == "text"):
        plans.append(_ask_master(last or "*"))
    names, *ahead = yield from together(plans, 2)
    if isinstance(names, Reply):
        return FoundPipeline(forbidden=names)
    name = names[0] if len(set(names)) == 1 and names[0] != _NONE else ""  # indices that disagree get none
    facts.put(_LAST_DEFAULT, name)
    read_ahead = ahead[0] if ahead and last in (None, name) else None
    return (yield from _stored(facts, name, read_ahead)) if name else FoundPipeline()


def native_body(engine: Engine, search: Search, found: FoundPipeline) -> Json:
    """Returns the body with which the cluster fuses a search by itself, under the pipeline that applies to it."""
    # What the caller may not read may well fuse, and is not ours to replace.
    cluster_fuses = found.cluster_fuses or (found.forbidden is not None and search.root.kind == "hybrid")
    stays = cluster_fuses and search.root.kind in ("hybrid", "sum")
    if found.definition and not stays and not isinstance(search.pipeline, dict):
        search = replace(search, pipeline=found.definition)
    return engine.native_body(search, cluster_fuses)
