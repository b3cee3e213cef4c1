"""Finds the search pipeline that applies to a search, as OpenSearch would choose it."""

from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from esfusion.config import Config
from esfusion.config.settings import IndexRule
from esfusion.engines.mappings import index_settings, indices_in_pit
from esfusion.engines.memory import LONG, UNTIL_REFRESH, Fact
from esfusion.errors import EsfusionError
from esfusion.search.session import Cluster
from esfusion.syntax.queries import clause
from esfusion.syntax.tree import HybridSearch, as_list
from esfusion.wire import Json, Plan, Reply, Request, ask

_NONE = "_none"
_FUSION = ("normalization-processor", "score-ranker-processor")


@dataclass(frozen=True, slots=True)
class Source:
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


_NAMED = Fact[Source]("named pipeline", UNTIL_REFRESH, of_target=False)
_DEFAULT = Fact[Source]("default pipeline", UNTIL_REFRESH)
_LAST_READ = Fact[Reply]("last read of a pipeline", LONG, of_target=False)


def _fuses(definition: Any) -> bool:
    processors = definition.get("phase_results_processors") if isinstance(definition, dict) else None
    return any(clause(processor)[0] in _FUSION for processor in as_list(processors))


def find_pipeline(cluster: Cluster, search: HybridSearch, config: Config, rule: IndexRule | None) -> Plan[Source]:
    stated, on_opensearch = search.pipeline, cluster.engine.is_opensearch
    if stated == _NONE:
        return Source(replaces_default=on_opensearch)
    if isinstance(stated, dict):
        return Source(stated, on_opensearch, cluster_fuses=on_opensearch and _fuses(stated))
    if stated is not None and not isinstance(stated, str):
        raise EsfusionError("[search_pipeline] must be a pipeline's name or its definition")

    source = Source()
    if on_opensearch and stated:
        source = yield from cluster.facts.recall(_NAMED, _stored(cluster, stated), stated)
        if not source.replaces_default:  # it may be stored a moment later
            cluster.facts.forget(_NAMED, stated)
    elif on_opensearch:
        source = yield from cluster.facts.recall(_DEFAULT, _default(cluster, search), str(search.body.get("pit")))

    ours = config.pipelines.get(stated or (rule and search.root.kind == "hybrid" and rule.pipeline) or "")
    if ours is not None and not source.fuses:
        both = {
            stage: [*as_list(source.definition.get(stage)), *as_list(ours.get(stage))]
            for stage in ("request_processors", "phase_results_processors", "response_processors")
        }
        return Source(both, replaces_default=source.replaces_default)
    if stated and source.forbidden:
        return replace(source, unread_name=stated)
    if stated and not source.replaces_default:
        raise EsfusionError(f"Pipeline {stated} is not defined, in the cluster or under `pipelines` in the config")
    return source


def _stored(cluster: Cluster, name: str) -> Plan[Source]:
    """Only the master tells of a pipeline. Searches go on without one, and pipelines then cannot change."""
    path, last = "/_search/pipeline/" + quote(name, safe="", errors="replace"), cluster.facts.get(_LAST_READ, name)
    params = {"cluster_manager_timeout": "100ms"} if last else {}
    reply = yield from ask(Request("GET", path, params), 403, 404, *[503] * bool(last))
    reply = last if last and reply.status == 503 else reply
    cluster.facts.put(_LAST_READ, reply, name)
    if reply.status == 403:
        return Source(forbidden=reply)
    definition = reply.body.get(name) if reply.ok else None
    return Source() if definition is None else Source(definition, True, _fuses(definition))


def _default(cluster: Cluster, search: HybridSearch) -> Plan[Source]:
    target = cluster.target
    if "pit" in search.body:
        target = ",".join(quote(name) for name in (yield from indices_in_pit(search.body["pit"])))
    if not target:
        return Source()
    names = yield from index_settings(target, search.params, "index.search.default_pipeline", on_opensearch=True)
    if isinstance(names, Reply):
        return Source(forbidden=names)
    # Indices that disagree get no pipeline.
    if len(set(names)) != 1 or names[0] == _NONE:
        return Source()
    return (yield from _stored(cluster, names[0]))
