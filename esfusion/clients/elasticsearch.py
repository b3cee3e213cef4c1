"""Drop-in subclasses of the official Elasticsearch clients."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from esfusion import background, forks
from esfusion.clients import calls
from esfusion.clients.calls import ConfigSource, Deadline, Feedback, is_ours, is_search, make_fuser, without_ours
from esfusion.drive import drive, drive_async
from esfusion.engines import elasticsearch as dialect
from esfusion.errors import needs_extra
from esfusion.routing import Forwarded
from esfusion.wire import JSON, OUTCOME_HEADER, Reply, Request, dumps, takes_lines

with needs_extra("elasticsearch"):
    import elasticsearch as official
    from elastic_transport import ApiResponseMeta, HttpHeaders, NodeConfig, ObjectApiResponse
    from elastic_transport.client_utils import DEFAULT
    from elasticsearch.exceptions import HTTP_EXCEPTIONS

OFFICIAL = (official.Elasticsearch, official.AsyncElasticsearch)


class _Call:
    """One call of `perform_request`, and the translation of its sub-requests and its answer."""

    def __init__(self, client: Any, method: str, path: str, options: dict[str, Any]) -> None:
        self.client, self.method, self.path, self.options = client, method, path, options
        self.meta: ApiResponseMeta | None = None
        headers = options.get("headers") or {}
        if takes_lines(path) and not isinstance(options.get("body"), str | bytes | list | None):
            options["body"] = list(options["body"])  # a generator can be read only once
        params, body, all_headers = options.get("params"), options.get("body"), {**client._headers, **headers}
        serializer = client.transport.serializers.get_serializer(JSON)
        self.plan = calls.plan_call(client._fuser, method, path, params, all_headers, body, serializer)
        if self.plan:
            self.deadline = self._deadline()
        if headers:
            options["headers"] = without_ours(headers)
        if any(map(is_ours, client._headers)):
            self.client = copy.copy(client)
            self.client._headers = HttpHeaders(without_ours(client._headers))

    @cached_property
    def _node(self) -> NodeConfig:
        config: NodeConfig = next(iter(self.client.transport.node_pool.all())).config
        return config

    def _deadline(self) -> Deadline:
        def option(name: str, otherwise: Any) -> Any:
            return getattr(otherwise, name) if (own := getattr(self.client, f"_{name}")) is DEFAULT else own

        transport = self.client.transport
        retries = option("max_retries", transport) if option("retry_on_timeout", transport) else 0
        return Deadline(option("request_timeout", self._node), retries, is_shared=is_search(self.method, self.path))

    def sender(self, request: Request) -> Any:
        client = object.__new__(self.client.__class__)
        client.__dict__ = vars(self.client) | {
            "_transport": calls.transport_for(self.client.transport, "serializers", request),
            "_request_timeout": self.deadline.next_timeout,
        }
        return client

    def sub_request(self, request: Request) -> dict[str, Any]:
        headers = HttpHeaders(self.options.get("headers"))
        headers.update({"accept": JSON, "content-type": request.media_type})
        sent = {"method": request.method, "path": request.path, "params": request.params, "body": request.body}
        return sent | {"headers": headers}

    def reply(self, outcome: Any) -> Reply:
        """From a response or an `ApiError`."""
        if isinstance(outcome, official.UnsupportedProductError):
            raise outcome
        if is_search(self.method, self.path) or not self.meta:  # a write's own comes first
            self.meta = outcome.meta
        return Reply(outcome.meta.status, outcome.body)

    def forwarded(self, answer: Forwarded | None) -> dict[str, Any]:
        options: dict[str, Any] = self.options | {"method": self.method, "path": self.path}
        if answer:
            options |= {"path": self.path.partition("?")[0], "params": answer.params, "body": answer.body or None}
            if answer.body:
                options["headers"] = {"content-type": JSON, **options.get("headers", {})}
        return options

    def passed(self, response: Any, answer: Forwarded | None) -> Any:
        """Returns the cluster's own response to a forwarded call."""
        self.client._fuser.passed(self.method, self.path)
        if answer and answer.outcome:
            response.meta.headers = HttpHeaders({**response.meta.headers, OUTCOME_HEADER: answer.outcome})
        return response

    def respond(self, answer: Reply) -> ObjectApiResponse[Any]:
        if self.meta:
            meta = replace(self.meta, status=answer.status)
        else:
            meta = ApiResponseMeta(answer.status, "1.1", HttpHeaders({"content-type": JSON}), 0.0, self._node)
        for header in answer.warnings:
            warnings.warn(header.split('"')[1], official.ElasticsearchWarning, stacklevel=2)
        if answer.headers:
            meta.headers = HttpHeaders({**meta.headers, **answer.headers})
        if not isinstance(answer.body, str):  # the client's own parser gives the caller the types that it expects
            answer = replace(answer, body=self.client.transport.serializers.loads(dumps(answer.body), JSON))
        ignored = self.client._ignore_status
        if answer.ok or (isinstance(ignored, tuple | list | set | frozenset) and answer.status in ignored):
            return ObjectApiResponse(body=answer.body, meta=meta)
        error = answer.body.get("error") if isinstance(answer.body, Mapping) else answer.body
        message = error.get("type") if isinstance(error, Mapping) else error
        raise HTTP_EXCEPTIONS.get(answer.status, official.ApiError)(str(message), meta, answer.body)


def _official(client: Any) -> Any:
    """Returns the `perform_request` that esfusion's own stands in front of."""
    return super(_Fusing, client).perform_request


def _drop_connections(transport: Any) -> None:
    calls.drop_connections(transport.node_pool.all())


class _Fusing(Feedback):
    transport: Any

    def __init__(self, *args: Any, fusion: Any = None, fusion_config: ConfigSource = None, **kwargs: Any) -> None:
        self._fuser = make_fuser(fusion, fusion_config, dialect.Elasticsearch)
        super().__init__(*args, **kwargs)
        forks.in_child(self.transport, _drop_connections)

    def options(self, *, fusion: Any = None, **kwargs: Any) -> Self:
        """The official method, which also takes `fusion`."""
        clone: Self = super().options(**kwargs)  # type: ignore[misc]
        clone._fuser = self._fuser if fusion is None else replace(self._fuser, choice=fusion)
        return clone


class _Sync(_Fusing):
    def close(self) -> None:
        """Finishes the background searches, and closes the connections."""
        background.finish(self.transport)
        super().close()  # type: ignore[misc]

    def perform_request(self, method: str, path: str, **options: Any) -> Any:
        call = _Call(self, method, path, options)

        def send(request: Request) -> Reply:
            try:
                return call.reply(_official(call.sender(request))(**call.sub_request(request)))
            except official.ApiError as error:
                return call.reply(error)

        answer = drive(call.plan, send, self.transport) if call.plan else None
        if isinstance(answer, Reply):
            return call.respond(answer)
        return call.passed(_official(call.client)(**call.forwarded(answer)), answer)


class _Async(_Fusing):
    async def close(self) -> None:
        """Finishes the background searches, and closes the connections."""
        try:
            await background.finish_async(self.transport)
        finally:
            await super().close()  # type: ignore[misc]

    async def perform_request(self, method: str, path: str, **options: Any) -> Any:
        call = _Call(self, method, path, options)

        async def send(request: Request) -> Reply:
            try:
                return call.reply(await _official(call.sender(request))(**call.sub_request(request)))
            except official.ApiError as error:
                return call.reply(error)

        answer = await drive_async(call.plan, send, self.transport) if call.plan else None
        if isinstance(answer, Reply):
            return call.respond(answer)
        return call.passed(await _official(call.client)(**call.forwarded(answer)), answer)


class Elasticsearch(_Sync, official.Elasticsearch):
    """The official client, which also fuses hybrid searches.

    `fusion` is a profile's name or an object of settings. `fusion_config` is the path of a config file.
    """


class AsyncElasticsearch(_Async, official.AsyncElasticsearch):
    """The official async client, which also fuses hybrid searches. See `Elasticsearch`."""


def wrap(client: Any, fusion: Any, config: ConfigSource) -> Any:
    is_async = isinstance(client, official.AsyncElasticsearch)
    ready = {official.Elasticsearch: Elasticsearch, official.AsyncElasticsearch: AsyncElasticsearch}
    clone = client.options()
    clone.__class__ = ready.get(client.__class__) or calls.with_mixin(_Async if is_async else _Sync, client.__class__)
    clone.__dict__ = vars(client) | vars(clone)  # with what the application added
    clone._fuser = make_fuser(fusion, config, dialect.Elasticsearch)
    forks.in_child(clone.transport, _drop_connections)
    return clone
