"""Answers a search with one arm of an experiment, through the same code that serves a profile."""

from dataclasses import replace

from esfusion.engines.identify import path_to
from esfusion.engines.native import native_body
from esfusion.errors import EsfusionError
from esfusion.experiments.trial import Trial, fits, unit_of
from esfusion.routing.answer import answer
from esfusion.routing.call import Call, Forward, failure
from esfusion.search.limits import written_legs
from esfusion.search.pipelines import Source, find_pipeline
from esfusion.search.query_vectors import NothingToSearch, Vectors
from esfusion.search.session import PRESENTATION, Cluster, cluster_of
from esfusion.syntax import read_search
from esfusion.syntax.text import with_knn_leg
from esfusion.syntax.tree import HybridSearch
from esfusion.wire import Json, Plan, Refused, Reply, Request, dumps


def plan_trial(call: Call, raw: bytes, body: Json, syntax: str) -> Plan[Reply | Forward] | None:
    """The plan for a search that takes part in an experiment."""
    experiment = call.experiment
    if not experiment:
        return None
    rule = call.rule.text if call.rule else None
    try:
        upgraded = with_knn_leg(body, call.params, rule) if rule and syntax == "text" else None
        search = read_search("sum" if upgraded else syntax, upgraded or body, call.params, call.config.limits)
        written_legs(search, call.config.limits)
    except (EsfusionError, RecursionError):
        return None
    if syntax == "text" and not upgraded:
        return None
    key = call.headers.get(experiment.key_header) or None
    if not fits(search) or not experiment.in_sample(key or unit_of(search)):
        return None

    def arm(name: str | None, best: int | None) -> Plan[Reply]:
        mode = call.config.profiles[name].mode if name else None
        paged, params = body, call.params
        if best is not None:
            # Elasticsearch's retrievers refuse a size above their window.
            limited = mode != "own" and syntax in ("retriever", "rank")
            paged = body | {"from": 0, "size": min(best, search.root.window or 0) if limited else best}
            params = {key: value for key, value in params.items() if key not in ("from", "size")}
        armed = replace(call, params=params, client_choice=name or call.client_choice)
        try:
            if mode == "native" and not upgraded:  # a text search's native form is the one that it came in
                if rule:
                    vectors = Vectors(armed, rule)
                    paged = vectors.put_into(paged)
                    yield from vectors.permit()
                    yield from vectors.require()
                outcome: Reply | Forward = yield from _native(armed, read_search(syntax, paged, params))
            else:
                outcome = yield from answer(armed, raw if best is None else dumps(paged), paged, syntax)
        except NothingToSearch as nothing:
            return nothing.empty
        except (EsfusionError, Refused) as error:
            return failure(error)
        if isinstance(outcome, Reply):
            return outcome
        url = {key: value for key, value in outcome.params.items() if key not in PRESENTATION}
        (reply,) = yield [Request("POST", path_to(call.target, "_search"), url, outcome.body, sources="whole")]
        return reply

    return Trial(experiment, search, key, arm).run()


def _native(call: Call, search: HybridSearch) -> Plan[Forward]:
    cluster = yield from cluster_of(call)
    source = yield from find_pipeline(cluster, search, call.config, call.rule)
    # OpenSearch's `hybrid` query fails if its shards' results are reduced in batches, which only saves memory.
    params = {key: value for key, value in search.params.items() if key != "batched_reduce_size"}
    return Forward(params, dumps(natively(search, cluster, source)))


def natively(search: HybridSearch, cluster: Cluster, source: Source) -> Json:
    """The body with which the cluster fuses this search by itself, under the pipeline that applies to it."""
    # What the caller may not read may well fuse, and is not ours to replace.
    as_it_is = source.cluster_fuses or (source.forbidden is not None and search.root.kind == "hybrid")
    stays = as_it_is and search.root.kind in ("hybrid", "sum")
    if source.definition and not stays and not isinstance(search.pipeline, dict):
        search = replace(search, pipeline=source.definition)
    return native_body(search, cluster.engine, as_it_is)
