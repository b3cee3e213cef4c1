"""A small client for the command line, which must work without either official one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import urllib3

from esfusion import forks
from esfusion.clients.calls import ConfigSource, empty_pool, is_search, make_fuser, plan_call
from esfusion.config.access import HOW_TO_LOG_IN, split_login
from esfusion.drive import drive
from esfusion.engines.dialect import Engine
from esfusion.engines.identify import engine_of
from esfusion.errors import EsfusionError
from esfusion.responses import parser_for
from esfusion.routing import Forwarded
from esfusion.wire import Json, Plan, Refused, Reply, Request, dump_lines, dumps, loads, read_reply

T = TypeVar("T")


def index_path(index: str, *rest: str) -> str:
    return "/" + "/".join(quote(part, safe=",*") for part in (index, *rest))


class Cluster:
    """A cluster at a URL, which may hold `user:password@`, or else at the config's `upstream`."""

    def __init__(self, url: str | None = None, config: ConfigSource = None) -> None:
        fuser = make_fuser(None, config)
        self.config = fuser.config
        if url is not None:
            nodes, login = split_login(url)
            self.config = replace(self.config, upstream=nodes, authorization=login)
        self.fuser = replace(fuser, config=self.config)
        self.url = self.config.upstream[0]  # the node that is in use
        self._pools = {node: self._open_pool(node) for node in self.config.upstream}
        self._signer = None
        if self.config.sigv4 and not self.config.authorization:
            from esfusion.signing import Signer

            self._signer = Signer(self.config.sigv4)

    def _open_pool(self, node: str) -> urllib3.HTTPConnectionPool:
        timeout = urllib3.Timeout(connect=self.config.timeouts.connect, read=300)
        tls = {"ssl_context": self.config.upstream_tls.context()} if node.startswith("https:") else {}
        try:
            pool = urllib3.connection_from_url(node, maxsize=16, timeout=timeout, retries=False, **tls)
        except ValueError:
            raise EsfusionError("the cluster's URL must look like http://127.0.0.1:9200") from None
        forks.in_child(pool, empty_pool)
        return pool

    @property
    def engine(self) -> Engine:
        return self.run(engine_of(self.fuser.memory.of({})))

    def run(self, plan: Plan[T]) -> T:
        """Runs a plan. An error of the cluster's becomes an `EsfusionError`."""
        try:
            return drive(plan, self.send)
        except Refused as refusal:
            raise _error(refusal.reply) from None

    def send(self, request: Request) -> Reply:
        """Sends one request as it is, to the first node that takes the connection."""
        nodes = list(dict.fromkeys([self.url, *self._pools]))
        while True:
            node = nodes.pop(0)
            try:
                response = self._send_to(node, request)
            except urllib3.exceptions.HTTPError as error:
                if nodes and isinstance(error, urllib3.exceptions.ConnectTimeoutError):  # also if it was refused
                    continue
                reason = f"cannot reach the cluster at {node}: {error.__cause__ or error}"
                raise EsfusionError(reason, status=502, kind="connection_exception") from error
            self.url = node
            if response.status == 401:
                return self._unauthorized()
            return read_reply(response.status, response.data, node, parser_for(request))

    def _send_to(self, node: str, request: Request) -> urllib3.BaseHTTPResponse:
        url = node + request.path + (f"?{urlencode(request.params)}" if request.params else "")
        headers = [("content-type", request.media_type)]
        if self._signer:
            url, headers = self._signer.signed(request.method, url, headers, request.body or b"")
        elif self.config.authorization:
            headers.append(("authorization", self.config.authorization))
        target = urlsplit(url)._replace(scheme="", netloc="").geturl()
        return self._pools[node].urlopen(request.method, target, request.body, dict(headers), redirect=False)

    def _unauthorized(self) -> Reply:
        if self._signer or self.config.authorization:
            reason = f"the cluster at {self.url} does not accept the credentials (status 401)"
        else:
            reason = f"the cluster at {self.url} wants credentials (status 401). {HOW_TO_LOG_IN}"
        return Reply(401, EsfusionError(reason, status=401, kind="security_exception").body())

    def answer(self, method: str, path: str, body: Any = None, params: Mapping[str, str] | None = None) -> Reply:
        """Returns the reply, whatever its status. A hybrid search is fused. A list as the body is sent as lines."""
        raw = None if body is None else dump_lines(body) if isinstance(body, list) else dumps(body)
        plan = plan_call(self.fuser, method, path, params, {}, raw, None) if is_search(method, path) else None
        answer = plan and drive(plan, self.send)
        if isinstance(answer, Forwarded):
            params, raw = answer.params, answer.body
        if isinstance(answer, Reply):
            return Reply(answer.status, loads(dumps(answer.body)))  # sources may have been left as bytes
        reply = self.send(Request(method, path, params or {}, raw))
        self.fuser.passed(method, path)
        return reply

    def call(self, method: str, path: str, body: Any = None, params: Mapping[str, str] | None = None) -> Any:
        """Returns the parsed body of a success. Anything else raises `EsfusionError`."""
        reply = self.answer(method, path, body, params)
        if not reply.ok:
            raise _error(reply)
        return reply.body

    def search(self, index: str, body: Json) -> Json:
        response: Json = self.call("POST", index_path(index, "_search"), body)
        return response


def _error(reply: Reply) -> EsfusionError:
    return EsfusionError(reply.cause["reason"], status=reply.status, kind=reply.cause["type"])
