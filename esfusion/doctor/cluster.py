"""The checks of the cluster as a whole: what it is, whether it can fuse, and what the caller may do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from esfusion.config import Config
from esfusion.config.access import HOW_TO_LOG_IN
from esfusion.config.models import ModelSpec
from esfusion.doctor.findings import Notes
from esfusion.doctor.searches import Counts
from esfusion.engines.dialect import Engine
from esfusion.engines.identify import engine_of, probe_search
from esfusion.engines.mappings import read
from esfusion.engines.memory import Memory
from esfusion.errors import EsfusionError
from esfusion.wire import Plan, Refused, Reply, Request, ask, dump_lines, dumps, path_to, target_of


@dataclass(frozen=True, slots=True)
class Checkup:
    config: Config
    notes: Notes
    credentials: str | None = field(repr=False)
    is_secured: bool
    traffic: Mapping[str, Counts]  # of each rule, if a proxy is running
    answers: Mapping[ModelSpec, list[float]]  # of the models that work

    def may_not_search(self, notes: Notes, what: str) -> None:
        if self.config.calls_as_itself:
            notes.fail(f"the proxy itself may not search {what}", "Give its role or its certificate that right")
        else:
            notes.warn(f"not checked, since this caller may not search {what}", "Check as one who has the right `read`")


class Found(NamedTuple):
    engine: Engine
    fuses: bool  # the cluster can fuse without esfusion


def cluster_id() -> Plan[str]:
    state = (yield from ask(Request("GET", "/_cluster/state/version", {"local": "true"}))).body
    return f"{state.get('cluster_name')} ({state.get('cluster_uuid')})"


def check_cluster(checkup: Checkup, patterns: Iterable[str]) -> Plan[Found | None]:
    """Checks the cluster. Returns None if the caller may do too little for any further check."""
    if not (target := (yield from _searchable(checkup, list(patterns) or ["*"]))):
        return None
    engine = yield from engine_of(Memory().of({}, target))
    yield from _check_version(engine, checkup.notes.on("engine"))
    fuses = yield from _check_native(checkup.config, engine, target, checkup.notes.on("native fusion"))
    yield from _check_rights(checkup, engine, target)
    return Found(engine, fuses)


def _searchable(checkup: Checkup, patterns: list[str]) -> Plan[str | None]:
    """Returns a target on which the caller may try things out."""
    targets = [*map(target_of, patterns), "_esfusion*"]  # the last one matches no index
    replies = yield [probe_search(target, {}) for target in targets]
    for target, reply in zip(targets, replies, strict=True):
        if reply.ok and not (isinstance(reply.body, dict) and "_shards" in reply.body):
            raise EsfusionError("it does not answer a search as a cluster would. Check the URL")
        if reply.ok:
            return target
    notes = checkup.notes.on("credentials")
    if replies[-1].status == 403:
        checkup.may_not_search(checkup.notes.on("cluster"), "any index")
    elif replies[-1].status != 401:
        raise Refused(replies[-1])
    elif checkup.credentials or checkup.config.sigv4:
        notes.fail("the cluster does not accept them", "Check the user and password, the API key or the AWS role")
    elif checkup.config.users:
        notes.fail("the cluster wants some, and a proxy with `users` passes none on", f"{HOW_TO_LOG_IN} for the proxy")
    else:
        notes.warn("the cluster wants some, so nothing in it was checked", HOW_TO_LOG_IN)
    return None


def _check_version(engine: Engine, notes: Notes) -> Plan[None]:
    if engine.version:
        return notes.ok(f"{engine.name} {engine.version[0]}.{engine.version[1]}")
    root, nodes = yield [Request("GET", "/"), Request("GET", "/_nodes/_local", {"filter_path": "nodes.*.version"})]
    versions = [node["version"] for node in nodes.body.get("nodes", {}).values()] if nodes.ok else []
    why = "this caller may not read its version" if root.status == 403 else "`GET /` does not tell its version"
    fix = "Grant the right `monitor`, or set" if root.status == 403 else "If you use `compat`, set"
    problem = f"{' '.join([engine.name, *versions])}, but {why}, so `compat` copies the newest"
    return notes.warn(problem, f"{fix} `compat_version` in a profile")


def _check_native(config: Config, engine: Engine, target: str, notes: Notes) -> Plan[bool]:
    """Tells whether the cluster can fuse, by trying. A licence does not say which modules and plugins it has."""
    fusion, licence = engine.native_fusion, ""
    (reply,) = yield [Request("POST", path_to(target, "_search"), body=dumps(fusion.probe))]
    if fusion.needs_licence:
        licence = _licence(*(yield [Request("GET", "/_license")]))
    if reply.ok:
        notes.ok(f"the cluster runs {fusion.description} itself{licence}")
        return True
    if reply.status not in (400, 403):
        raise Refused(reply)
    native = {name for name, profile in config.profiles.items() if profile.mode == "native"}
    users = [f"the rule for {','.join(rule.patterns)}" for rule in config.rules if rule.profile in native]
    users += [f"the experiment {name}" for name, each in config.experiments.items() if native & set(each.arms)]
    problem = f"the cluster does not run {fusion.description}{licence}"
    if not users:
        notes.ok(f"{problem}; this config does not need it, since esfusion fuses")
    elif not engine.has_knn_section:
        notes.fail(f"{problem}, which {' and '.join(users)} needs", "Use `compat`, or install the neural-search plugin")
    else:
        problem += f", so `native` in {' and '.join(users)} can only add up a top-level `query` and `knn`"
        notes.warn(problem, "For retrievers and `hybrid` queries use `compat`, or a licence that has RRF")
    return False


def _licence(reply: Reply) -> str:
    if reply.status == 403:
        return " (this caller may not read its licence)"
    licence = reply.body.get("license") if reply.ok else None
    return f" (licence: {licence['type']}, {licence['status']})" if licence else ""


def _check_rights(checkup: Checkup, engine: Engine, target: str) -> Plan[None]:
    """Checks the rights that esfusion can use, but that a search does not need."""
    lines = dump_lines([{}, {"query": {"match_none": {}}}])
    rights = {"use `_msearch`": (Request("POST", path_to(target, "_msearch"), body=lines), "each leg goes alone")}
    if engine.has_search_pipelines:
        loss = "`hybrid` queries without a profile are forwarded"
        rights["read search pipelines"] = Request("GET", "/_search/pipeline/_esfusion"), loss
        rights["read index settings"] = read(target, "_settings/index.search.default_pipeline", {}), loss
    if not checkup.config.calls_as_itself:
        rights["monitor"] = Request("GET", "/_cluster/health", {"local": "true"}), "the proxy refuses it the metrics"
    replies = yield [request for request, _ in rights.values()]
    notes, held = checkup.notes.on("rights"), ["search"]
    for (right, (request, loss)), reply in zip(rights.items(), replies, strict=True):
        if reply.ok or reply.status == 404:
            held.append(right)
        else:
            problem = "may not" if reply.status == 403 else f"gets status {reply.status} when it tries to"
            fix = f"If that matters, allow `{request.method} {request.path}`"
            notes.warn(f"this caller {problem} {right}, so {loss}", fix)
    notes.ok(f"this caller may {', '.join(held)}")
