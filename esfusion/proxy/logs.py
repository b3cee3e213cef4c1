"""The proxy's log, as JSON lines on stderr, and the export of its spans. Neither holds credentials or query text."""

import logging
import os
import re
import traceback
from datetime import UTC, datetime
from urllib.parse import unquote

from esfusion import tracing
from esfusion.errors import EsfusionError, MissingExtra, needs_extra
from esfusion.proxy.exchange import Exchange
from esfusion.wire import Json, dumps

log = logging.getLogger("esfusion")
_ENDPOINT = re.compile(r"(?:/([^/_][^/]*))?(?:/(_[a-z_]{1,32})(?:/|$))?")


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: Json = {"time": time, "level": record.levelname.lower(), "pid": record.process}
        line |= {"message": record.getMessage(), **getattr(record, "about", {})}
        if record.exc_info and (error := record.exc_info[1]):  # where it came from, since its message may quote a query
            frames = traceback.extract_tb(error.__traceback__)
            line |= {"error": type(error).__name__, "stack": [f"{each.filename}:{each.lineno}" for each in frames]}
        return dumps(line).decode()


class _Calm(logging.Filter):
    """Lets the same warning pass once a second, so that an outage does not flood the log. The metrics count them."""

    def __init__(self) -> None:
        super().__init__()
        self._second, self._seen = 0, set[str]()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if int(record.created) != self._second:
            self._second, self._seen = int(record.created), set()
        is_new = (message := record.getMessage()) not in self._seen
        self._seen.add(message)
        return is_new


def start_logging(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    handler.addFilter(_Calm())
    logging.basicConfig(handlers=[handler], force=True)
    log.setLevel(level)


def start_tracing() -> None:
    """Starts to export spans, if OpenTelemetry's own variables ask for that. They set everything about it."""
    if not any(os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT") for signal in ("", "TRACES_")):
        return None
    try:
        with needs_extra("otel"):
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except MissingExtra as error:  # a platform may set the variable for all that it runs
        return log.warning("no spans are sent: %s", error)
    named = Resource.create({"service.name": "esfusion"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=named)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return trace.set_tracer_provider(provider)


def log_refused_reload(error: Exception) -> None:
    if isinstance(error, EsfusionError):
        log.error("kept the old config: %s", error)
    else:  # from a plugin, say
        log.error("kept the old config, since loading the new one failed", exc_info=error)


def log_request(exchange: Exchange, status: int, seconds: float, as_line: bool) -> None:
    """Logs a finished request. Most of its URL is left out, since it may hold a query or a document's id."""
    index, endpoint = match.groups() if (match := _ENDPOINT.match(exchange.path)) else (None, None)
    about = {"method": exchange.method, "index": index and unquote(index)[:255], "endpoint": endpoint}
    about |= {"route": exchange.route, "opaque_id": exchange.headers.get("x-opaque-id")}
    error = exchange.notes.get("error")
    tracing.describe(
        {"http.request.method": exchange.method, "http.response.status_code": status}
        | {f"esfusion.{key}": value for key, value in about.items() if key != "method"}
        | {"error.type": (error or str(status)) if status >= 500 else None}
    )
    if as_line:
        line = about | {"status": status, "ms": round(seconds * 1000, 2), "error": error}
        line |= {"traceparent": tracing.carried().get("traceparent")}
        if search := exchange.notes.get("search"):
            line |= search.fields()
        log.info("request", extra={"about": {key: value for key, value in line.items() if value is not None}})
