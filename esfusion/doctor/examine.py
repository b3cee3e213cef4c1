"""Runs every check in turn, and reaches the cluster as the proxy would."""

import asyncio
import base64
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

from esfusion.config import Config
from esfusion.config.access import read_upstream
from esfusion.config.models import ModelSpec
from esfusion.doctor import host
from esfusion.doctor.cluster import Visit, check_cluster, cluster_id
from esfusion.doctor.findings import Finding, Notes
from esfusion.doctor.indices import IndexCheck, targets_of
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


def split_login(urls: str) -> tuple[tuple[str, ...], str | None]:
    """The nodes' URLs without their `user:password@`, and the first of those."""
    bare, logins = [], []
    for url in re.split(r",\s*(?=https?://)", urls):  # a password may hold a comma
        scheme, _, rest = (url if "://" in url else f"http://{url}").partition("://")
        login, _, address = rest.rpartition("@")
        bare.append(f"{scheme}://{address}")
        logins += [unquote(login)] if login else []
    return read_upstream(bare), next(iter(logins), None)


def authorization(login: str | None, environment: Mapping[str, str]) -> str | None:
    """The header's value. No message shows any part of it."""
    user, password, key = (environment.get(f"ESFUSION_{name}", "").strip() for name in ("USER", "PASSWORD", "API_KEY"))
    if not login and (bool(user) != bool(password) or (user and key)):
        raise EsfusionError("set both ESFUSION_USER and ESFUSION_PASSWORD, or else only ESFUSION_API_KEY")
    if login or user:
        return "Basic " + base64.b64encode((login or f"{user}:{password}").encode(errors="surrogateescape")).decode()
    if key and not re.fullmatch(r"[\w+/=-]+", key, re.ASCII):
        raise EsfusionError("ESFUSION_API_KEY must be the key's `encoded` form")
    return f"ApiKey {key}" if key else None


def examine(config: Config, indices: Sequence[str], credentials: str | None, report: Callable[[Finding], None]) -> None:
    """`credentials` is the Authorization header of the caller to check with."""
    notes = Notes(report)
    host.check_settings(config, notes)
    can_connect = host.check_tls_files(config, notes)
    answers = host.check_models(config, notes)
    if credentials and config.calls_as_itself:
        problem = "are not used, since a proxy with `users` or `sigv4` does not pass its callers' on"
        notes.on("credentials").warn(problem, "Leave them out")
        credentials = None
    if can_connect:
        asyncio.run(_examine_cluster(config, indices, credentials, answers, notes))


@dataclass(frozen=True, slots=True)
class _Node:
    url: str
    upstream: Upstream
    headers: Headers
    seconds: float

    async def run(self, plan: Plan[T], notes: Notes) -> T | None:
        """A check that breaks off is a failure, and the others go on."""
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


async def _examine_cluster(
    config: Config, indices: Sequence[str], credentials: str | None, answers: dict[ModelSpec, list[float]], notes: Notes
) -> None:
    nodes, is_secured = [], bool(credentials or config.sigv4 or config.upstream_tls.cert)
    headers = [("authorization", credentials)] if credentials else []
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
                is_secured |= status in (401, 403)
            else:
                fix = next(fix for words, fix in _FIXES.items() if re.search(words, status, re.IGNORECASE))
                notes.on(f"node {url}").fail(status.partition("; `")[0], fix)
        if not nodes:
            return None
        targets = targets_of(config, indices, notes)
        visit = Visit(config, notes, bool(credentials), is_secured)
        if not (found := await nodes[0].run(check_cluster(visit, targets), notes.on("cluster"))):
            return None
        if len(nodes) > 1:
            await _check_unity(nodes, notes.on("nodes"))
        for pattern, profiles in targets.items():
            check = IndexCheck(visit, found, pattern, answers)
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
