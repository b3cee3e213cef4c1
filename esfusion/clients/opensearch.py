"""Drop-in subclasses of the official OpenSearch clients.

Fusion happens in the transport, because every API method, the DSL and some frameworks call it directly.
"""

import copy
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from urllib3 import HTTPHeaderDict

from esfusion import background, forks
from esfusion.clients import calls
from esfusion.clients.calls import ConfigSource, Deadline, Feedback, is_ours, is_search, make_fuser, without_ours
from esfusion.drive import drive, drive_async
from esfusion.engines import opensearch as dialect
from esfusion.errors import needs_extra
from esfusion.routing import Forwarded, Fuser
from esfusion.wire import JSON, OUTCOME_HEADER, Reply, Request, dumps

with needs_extra("opensearch"):
    import opensearchpy as official
    from opensearchpy.exceptions import HTTP_EXCEPTIONS

OFFICIAL = (official.OpenSearch, official.AsyncOpenSearch)
_in_plan = ContextVar("in one of esfusion's plans", default=False)


def _concerns_application(record: logging.LogRecord) -> bool:
    """A plan's look-ups expect some refusals, and go several at once. Neither is a warning for the application."""
    return not (_in_plan.get() and re.search(r"\[status:4|pool is full", record.getMessage()))


for _name in ("opensearch", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(_concerns_application)


@contextmanager
def _quietly() -> Iterator[None]:
    token = _in_plan.set(True)
    try:
        yield
    finally:
        _in_plan.reset(token)


class _Call:
    """One call of `perform_request`, and the translation of its sub-requests and its answer."""

    def __init__(
        self,
        transport: "_Transport",
        method: str,
        url: str,
        params: Any = None,
        body: Any = None,
        timeout: Any = None,
        ignore: Any = (),
        headers: Any = None,
    ) -> None:
        self.inner, self.fuser = transport.inner, transport.fuser
        self.original = {"method": method, "url": url, "params": params, "body": body, "timeout": timeout}
        self.original |= {"ignore": ignore, "headers": headers and without_ours(headers)}
        # The official transport takes its own options out of the parameters, in this order.
        params = dict(params or {})
        self.timeout = timeout or params.pop("request_timeout", None) or params.pop("timeout", None)
        ignore = ignore or params.pop("ignore", ())
        self.ignore = (ignore,) if isinstance(ignore, int) else ignore
        headers = transport.our_headers | (headers or {})
        self.plan = calls.plan_call(transport.fuser, method, url, params, headers, body, transport.serializer)
        if self.plan:
            inner = self.inner
            # An async client has no connections until its first request.
            connection = next(iter(inner.connection_pool.connections), None)
            timeout = self.timeout or getattr(connection, "timeout", inner.kwargs.get("timeout"))
            retries = inner.max_retries if inner.retry_on_timeout else 0
            self.deadline = Deadline(timeout, retries, is_shared=is_search(method, url))

    def sender(self, request: Request) -> Any:
        return calls.transport_for(self.inner, "deserializer", request)

    def sub_request(self, request: Request) -> dict[str, Any]:
        given = (self.original["headers"] or {}).items()
        headers = {name: value for name, value in given if name.lower() not in ("accept", "content-type")}
        # Older clients take their own options only from the parameters, and drop the arguments of those names.
        params = {**request.params, "request_timeout": self.deadline.next_timeout}
        sent = {"method": request.method, "url": request.path, "params": params, "body": request.body}
        return sent | {"headers": headers | {"content-type": request.media_type}}

    def forwarded(self, answer: Forwarded | None) -> dict[str, Any]:
        if not answer:
            return self.original
        url = self.original["url"].partition("?")[0]
        params = {**answer.params, "request_timeout": self.timeout, "ignore": self.ignore}
        changed = {"url": url, "params": params, "body": answer.body or None}
        return self.original | changed | {"timeout": None, "ignore": ()}

    def passed(self, response: Any, answer: Forwarded | None) -> Any:
        """Returns the cluster's own response to a forwarded call."""
        self.fuser.passed(self.original["method"], self.original["url"])
        return _with_headers(response, {OUTCOME_HEADER: answer.outcome} if answer and answer.outcome else None)

    def respond(self, answer: Reply) -> Any:
        if not isinstance(answer.body, str):  # the client's own parser gives the caller the types that it expects
            answer = replace(answer, body=self.inner.deserializer.loads(dumps(answer.body).decode(), JSON))
        if answer.ok or answer.status in self.ignore:
            return _with_headers(answer.body, answer.headers)
        error = answer.body.get("error") if isinstance(answer.body, dict) else answer.body
        message = error.get("type") if isinstance(error, dict) else error
        raise HTTP_EXCEPTIONS.get(answer.status, official.TransportError)(answer.status, message, answer.body)


class Response(dict[str, Any]):
    """The official client's plain `dict`, with esfusion's headers where Elasticsearch's client has them."""

    meta: SimpleNamespace


def _with_headers(body: Any, headers: Mapping[str, str] | None) -> Any:
    if not (headers and type(body) is dict):
        return body
    response = Response(body)
    response.meta = SimpleNamespace(headers=HTTPHeaderDict(headers))
    return response


def _refusal(error: official.TransportError) -> Reply:
    if not isinstance(error.status_code, int):  # no answer came
        raise error
    return Reply(error.status_code, error.info or error.error)


def _drop_connections(transport: Any) -> None:
    pool = transport.connection_pool
    calls.drop_connections(getattr(pool, "orig_connections", pool.connections))  # with those that are marked as dead


class _Transport:
    """Stands in for the client's own transport, which keeps all of its state."""

    inner: Any
    fuser: Fuser
    our_headers: dict[str, str]

    def __init__(self, inner: Any, fuser: Fuser, our_headers: dict[str, str]) -> None:
        if isinstance(inner, _Transport):
            inner, our_headers = inner.inner, inner.our_headers
        vars(self).update(inner=inner, fuser=fuser, our_headers=our_headers)
        forks.in_child(inner, _drop_connections)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.inner)  # for isinstance

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Tracing libraries and mocks replace `perform_request`, and expect to see the caller's own calls.
        if name == "perform_request":
            vars(self)[name] = value
        else:
            setattr(self.inner, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.inner, self.fuser, self.our_headers)


class _SyncTransport(_Transport):
    def close(self) -> None:
        background.finish(self.inner)
        self.inner.close()

    def perform_request(self, method: str, url: str, *args: Any, **options: Any) -> Any:
        call = _Call(self, method, url, *args, **options)

        def send(request: Request) -> Reply:
            try:
                with _quietly():
                    return Reply(200, call.sender(request).perform_request(**call.sub_request(request)))
            except official.TransportError as error:
                return _refusal(error)

        answer = drive(call.plan, send, self.inner) if call.plan else None
        if isinstance(answer, Reply):
            return call.respond(answer)
        return call.passed(self.inner.perform_request(**call.forwarded(answer)), answer)


class _AsyncTransport(_Transport):
    async def close(self) -> None:
        try:
            await background.finish_async(self.inner)
        finally:
            await self.inner.close()

    async def perform_request(self, method: str, url: str, *args: Any, **options: Any) -> Any:
        call = _Call(self, method, url, *args, **options)

        async def send(request: Request) -> Reply:
            try:
                with _quietly():
                    return Reply(200, await call.sender(request).perform_request(**call.sub_request(request)))
            except official.TransportError as error:
                return _refusal(error)

        answer = await drive_async(call.plan, send, self.inner) if call.plan else None
        if isinstance(answer, Reply):
            return call.respond(answer)
        return call.passed(await self.inner.perform_request(**call.forwarded(answer)), answer)


def _install(client: Any, fuser: Fuser, our_headers: dict[str, str]) -> None:
    kind = _AsyncTransport if isinstance(client, official.AsyncOpenSearch) else _SyncTransport
    client.transport, client._fuser = kind(client.transport, fuser, our_headers), fuser


class _Fusing(Feedback):
    def __init__(self, *args: Any, fusion: Any = None, fusion_config: ConfigSource = None, **kwargs: Any) -> None:
        fuser = make_fuser(fusion, fusion_config, dialect.OpenSearch)
        # The constructor's headers go to the connections, below the transport, so esfusion's are kept back.
        given = kwargs.get("headers") or {}
        header = {name: value for name, value in given.items() if is_ours(name)}
        super().__init__(*args, **kwargs | ({"headers": without_ours(given)} if header else {}))
        _install(self, fuser, header)


class OpenSearch(_Fusing, official.OpenSearch):
    """The official client, which also fuses hybrid searches.

    `fusion` is a profile's name or an object of settings. `fusion_config` is the path of a config file.
    """


class AsyncOpenSearch(_Fusing, official.AsyncOpenSearch):
    """The official async client, which also fuses hybrid searches. See `OpenSearch`."""


def wrap(client: Any, fusion: Any, config: ConfigSource) -> Any:
    ready = {official.OpenSearch: OpenSearch, official.AsyncOpenSearch: AsyncOpenSearch}
    clone = copy.copy(client)
    clone.__class__ = ready.get(client.__class__) or calls.with_mixin(_Fusing, client.__class__)
    _install(clone, make_fuser(fusion, config, dialect.OpenSearch), {})
    for name, member in vars(client).items():
        if getattr(member, "client", None) is client:  # `client.http` can search too
            setattr(clone, name, copy.copy(member))
            getattr(clone, name).client = clone
    return clone
