"""Runs every check in turn, and reaches the cluster as the proxy would."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

from esfusion.config import Config
from esfusion.doctor import host
from esfusion.doctor.cluster import Checkup, check_cluster, cluster_id
from esfusion.doctor.findings import Finding, Notes
from esfusion.doctor.host import check_rules
from esfusion.doctor.indices import IndexCheck, targets_of
from esfusion.doctor.searches import SavedRequest, ask_proxy, explain_request
from esfusion.drive import drive_async
from esfusion.errors import EsfusionError, SettingError
from esfusion.proxy.upstream import Headers, Upstream
from esfusion.wire import Plan, Refused, Reply, Request

T = TypeVar("T")

# The first whose words are in the cause of a failed connection applies.
_FIXES = {
    "mismatch": "Use a host name that its certificate has",
    "expired": "Renew the node's certificate",
    "verify failed": "Set `upstream_tls.ca` to the CA that signed its certificate",
    "wrong version number|record layer": "It does not speak TLS, so use http://",
    "Disconnected|ClientOSError|reset|alert": "It may want https://, or a client certificate in `upstream_tls.cert`",
    "": "Check its URL, and that it is running",
}


def examine(
    config: Config,
    indices: Sequence[str],
    report: Callable[[Finding], None],
    request: SavedRequest | None = None,
    proxy: str | None = None,
) -> None:
    """Checks with the config's `authorization`, which is the proxy's own if it has `users`, and else a caller's."""
    notes = Notes(report)
    host.check_settings(config, notes)
    check_rules(config, notes)
    can_connect = host.check_tls_files(config, notes)
    answers = host.check_models(config, notes)
    credentials = config.authorization
    if credentials and config.sigv4:
        notes.on("credentials").warn("are not used, since a proxy with `sigv4` signs its requests", "Leave them out")
        credentials = None
    if can_connect:
        traffic = ask_proxy(config, proxy, notes.on("proxy")) if config.rules and not request else {}
        is_secured = bool(credentials or config.sigv4 or config.upstream_tls.cert)
        checkup = Checkup(config, notes, credentials, is_secured, traffic, answers)
        asyncio.run(_examine_cluster(checkup, indices, request))


@dataclass(frozen=True, slots=True)
class _Node:
    url: str
    upstream: Upstream
    headers: Headers
    seconds: float

    async def run(self, plan: Plan[T], notes: Notes) -> T | None:
        """Runs a check. One that breaks off is a failure, and the others go on."""
        try:
            return await drive_async(plan, self._send)
        except Refused as refusal:
            if (status := refusal.reply.status) in (401, 403):  # its words would name the user
                notes.warn(f"not checked, since the cluster answers {status}", "Check with more rights")
            else:
                notes.fail(f"the cluster answers {status}: {refusal.reply.cause['reason'][:300]}", "See its log")
        except EsfusionError as error:
            notes.fail(str(error), "")
        except TimeoutError:
            notes.fail(f"no answer within {self.seconds:g} s", "Check the cluster's load, or raise `timeouts.search`")
        return None

    async def _send(self, request: Request) -> Reply:
        async with asyncio.timeout(self.seconds):
            return (await self.upstream.send(request, self.headers))[0]


async def _examine_cluster(checkup: Checkup, indices: Sequence[str], request: SavedRequest | None) -> None:
    config, notes, nodes = checkup.config, checkup.notes, []
    headers = [("authorization", checkup.credentials)] if checkup.credentials else []
    async with AsyncExitStack() as stack:
        for url in config.upstream:
            try:
                # On loopback, its errors name the node and the cause.
                upstream = await stack.enter_async_context(Upstream(replace(config, upstream=(url,), host="127.0.0.1")))
            except EsfusionError as error:
                return notes.on("sigv4").fail(error.problem if isinstance(error, SettingError) else str(error), "")
            if isinstance(status := await upstream.probe(upstream.nodes.all[0]), int):
                notes.on(f"node {url}").ok("answers")
                nodes.append(_Node(url, upstream, headers, config.timeouts.search))
                if status in (401, 403):
                    checkup = replace(checkup, is_secured=True)
            else:
                fix = next(fix for words, fix in _FIXES.items() if re.search(words, status, re.IGNORECASE))
                notes.on(f"node {url}").fail(status.partition("; `")[0], fix)
        if not nodes:
            return None
        if request:
            about = notes.on("request")
            return await nodes[0].run(explain_request(config, request, about), about)
        targets = targets_of(config, indices, notes)
        if not (found := await nodes[0].run(check_cluster(checkup, targets), notes.on("cluster"))):
            return None
        if len(nodes) > 1:
            await _check_unity(nodes, notes.on("nodes"))
        for pattern, profiles in targets.items():
            check = IndexCheck(checkup, found, pattern)
            await nodes[0].run(check.run(profiles), check.notes)
    return None


async def _check_unity(nodes: Sequence[_Node], notes: Notes) -> None:
    members: dict[str, list[str]] = {}
    for node in nodes:
        if not (name := await node.run(cluster_id(), notes.on(f"the cluster of {node.url}"))):
            return None
        members.setdefault(name, []).append(node.url)
    if len(members) == 1:
        return notes.ok(f"the {len(nodes)} that answer belong to one cluster")
    groups = "; ".join(f"{', '.join(urls)} in {name}" for name, urls in members.items())
    return notes.fail(f"belong to different clusters: {groups}", "Keep one cluster's nodes in `upstream`")
