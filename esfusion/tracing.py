"""OpenTelemetry spans, in a process that has loaded OpenTelemetry. Any other pays nothing for them."""

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_NO_SPAN = nullcontext()


@functools.cache
def _tracer() -> Any:
    return sys.modules["opentelemetry.trace"].get_tracer("esfusion")


def is_on() -> bool:
    """Some libraries import the API by themselves. Only the SDK records anything."""
    return "opentelemetry.sdk.trace" in sys.modules


def span(name: str, kind: str = "INTERNAL", headers: Mapping[str, str] | None = None) -> AbstractContextManager[None]:
    """`headers` are those of a request that may continue a trace."""
    return _span(name, kind, headers) if is_on() else _NO_SPAN


@contextmanager
def _span(name: str, kind: str, headers: Mapping[str, str] | None) -> Iterator[None]:
    from opentelemetry import propagate, trace

    parent = None if headers is None else propagate.extract(headers)
    # An exception's message may quote a query, so only its type is kept.
    options = {"record_exception": False, "set_status_on_exception": False}
    with _tracer().start_as_current_span(name, parent, trace.SpanKind[kind], **options):
        try:
            yield
        except BaseException as error:
            describe({"error.type": type(error).__name__})
            raise


def describe(attributes: Mapping[str, Any]) -> None:
    """Adds to the current span. An `error.type` marks it as failed."""
    if is_on():
        from opentelemetry import trace

        current = trace.get_current_span()
        current.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if attributes.get("error.type"):
            current.set_status(trace.StatusCode.ERROR)


def carried() -> dict[str, str]:
    """The headers that make the current span the parent of a request."""
    headers: dict[str, str] = {}
    if is_on():
        from opentelemetry import propagate

        propagate.inject(headers)
    return headers
