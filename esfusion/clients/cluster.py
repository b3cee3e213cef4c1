"""A small client for the command line, which must work without either official one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote, urlencode

import orjson
import urllib3

from esfusion.clients.calls import ConfigSource, make_fuser, plan_call
from esfusion.drive import drive
from esfusion.engines.facts import Engine
from esfusion.errors import EsfusionError
from esfusion.responses import parser_for
from esfusion.search import Forward
from esfusion.wire import Json, Refused, Reply, Request, dumps, loads, read_reply


def index_path(index: str, *rest: str) -> str:
    return "/" + "/".join(quote(part, safe=",*") for part in (index, *rest))


class Cluster:
    """A cluster at a URL, which may hold `user:password@`."""

    def __init__(self, url: str, config: ConfigSource = None) -> None:
        try:
            parsed = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
        except ValueError:
            parsed = urllib3.util.Url()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise EsfusionError("the cluster's URL must look like http://127.0.0.1:9200")
        self.url = parsed._replace(auth=None, query=None, fragment=None).url.rstrip("/")
        fuser = make_fuser(None, config)
        # The commands search each leg alone too, so their text searches must not gain a kNN leg.
        rules = [replace(rule, text=rule.text and replace(rule.text, fields=())) for rule in fuser.config.rules]
        self.fuser = replace(fuser, config=replace(fuser.config, rules=tuple(rules)))
        self._prefix = (parsed.path or "").rstrip("/")
        self._headers = urllib3.make_headers(basic_auth=unquote(parsed.auth)) if parsed.auth else {}
        timeout = urllib3.Timeout(connect=5, read=300)
        tls = {"ssl_context": fuser.config.upstream_tls.context()} if parsed.scheme == "https" else {}
        self._pool = urllib3.connection_from_url(self.url, maxsize=16, timeout=timeout, retries=False, **tls)

    @property
    def engine(self) -> Engine:
        try:
            return drive(self.fuser.facts.engine("", None), self.send)
        except Refused as refusal:
            raise _error(refusal.reply) from None

    def send(self, request: Request) -> Reply:
        """One request as it is."""
        target = self._prefix + request.path + (f"?{urlencode(request.params)}" if request.params else "")
        headers = self._headers | {"content-type": request.media_type}
        try:
            response = self._pool.urlopen(request.method, target, request.body, headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            reason = f"cannot reach the cluster at {self.url}: {error.__cause__ or error}"
            raise EsfusionError(reason, status=502, kind="connection_exception") from error
        return read_reply(response.status, response.data, self.url, parser_for(request))

    def answer(self, method: str, path: str, body: Any = None, params: Mapping[str, str] | None = None) -> Reply:
        """The reply, whatever its status. A hybrid search is fused. A list as the body is sent as lines."""
        lines = isinstance(body, list)
        option = orjson.OPT_SERIALIZE_NUMPY | (orjson.OPT_APPEND_NEWLINE if lines else 0)
        raw = (
            None
            if body is None
            else b"".join(orjson.dumps(each, option=option) for each in (body if lines else [body]))
        )
        plan = plan_call(self.fuser, method, path, params, {}, raw, None)
        answer = plan and drive(plan, self.send)
        if isinstance(answer, Forward):
            params, raw = answer.params, answer.body
        if isinstance(answer, Reply):
            return Reply(answer.status, loads(dumps(answer.body)))  # sources may have been left as bytes
        reply = self.send(Request(method, path, params or {}, raw))
        self.fuser.passed(method, path)
        return reply

    def call(self, method: str, path: str, body: Any = None, params: Mapping[str, str] | None = None) -> Any:
        """The parsed body of a success. Anything else raises `EsfusionError`."""
        reply = self.answer(method, path, body, params)
        if not reply.ok:
            raise _error(reply)
        return reply.body

    def search(self, index: str, body: Json) -> Json:
        response: Json = self.call("POST", index_path(index, "_search"), body)
        return response


def _error(reply: Reply) -> EsfusionError:
    return EsfusionError(reply.cause["reason"], status=reply.status, kind=reply.cause["type"])
