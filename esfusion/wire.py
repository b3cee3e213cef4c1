"""What passes between a plan and its driver.

A plan is a generator without I/O. It yields a batch of requests and is sent one reply for each, in order.
A driver (a client, the proxy) sends the batch concurrently.
"""

import json
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar
from urllib.parse import quote

import msgspec

from esfusion.errors import EsfusionError

if TYPE_CHECKING:
    from esfusion.config.models import EmbedderSpec, RerankerSpec

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

JSON = "application/json"
NDJSON = "application/x-ndjson"
OUR_HEADERS = "x-esfusion-"  # none of them reaches the cluster
PROFILE_HEADER, SEARCH_ID_HEADER = OUR_HEADERS + "profile", OUR_HEADERS + "search-id"
OUTCOME_HEADER = "x-esfusion"  # of a response


# JSON can hold half of a surrogate pair, as text cut inside an emoji does. The engines store and return it,
# and only the standard library reads and writes it.


def loads(data: bytes | msgspec.Raw) -> Any:
    """Parses JSON, or raises ValueError."""
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return json.loads(bytes(data), parse_constant=msgspec.json.decode)


class VectorOf:
    """Stands in a search for the vector of a text. The embedder makes that while other legs are on their way."""

    def __init__(self, text: str) -> None:
        self.text = text


def dumps(value: Any, vectors: Mapping[str, msgspec.Raw] | None = None) -> bytes:
    """Writes JSON. With `vectors`, each `VectorOf` becomes its text's, and one that is missing raises KeyError."""

    def written(value: object) -> Any:
        if not isinstance(value, VectorOf):
            raise TypeError(f"{type(value).__name__} is not JSON")
        return {"vector_of": value.text} if vectors is None else vectors[value.text]

    try:
        return msgspec.json.encode(value, enc_hook=written)
    except UnicodeEncodeError:
        parts = json.JSONEncoder(
            separators=(",", ":"), default=lambda each: loads(each) if isinstance(each, msgspec.Raw) else written(each)
        )
        return parts.encode(value).encode()


def for_url(text: str) -> str:
    """Replaces half of a surrogate pair, which a URL has no way to write."""
    return text.encode(errors="replace").decode()


def target_of(index: str) -> str:
    """Returns an index, an alias, a pattern or a list of them as it is written in a URL's path."""
    return quote(index, safe=",*", errors="replace")


def path_to(target: str, endpoint: str) -> str:
    return f"/{target}/{endpoint}" if target else f"/{endpoint}"


def takes_lines(path: str) -> bool:
    return f"/{path}".partition("?")[0].rstrip("/").endswith(("/_msearch", "/_msearch/template", "/_bulk"))


def dump_lines(lines: Sequence[Any]) -> bytes:
    return b"\n".join([*map(dumps, lines), b""])


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str  # percent-encoded
    params: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None
    # A driver may leave the reply's sources as bytes: each one "whole", or each of its values if "opened".
    sources: Literal["whole", "opened"] | None = None
    is_for_vectors: bool = False  # it goes to a vector index, for which the proxy may have a login of its own

    @property
    def media_type(self) -> str:
        return NDJSON if takes_lines(self.path) else JSON


@dataclass(frozen=True, slots=True)
class Embed:
    """Asks an embedder for a vector of each text. The reply's body lists them, each as JSON in a `msgspec.Raw`.

    Documents give way to queries.
    """

    spec: "EmbedderSpec"
    texts: Sequence[str]
    role: Literal["query", "document"]


@dataclass(frozen=True, slots=True)
class Measure:
    """Asks a local embedder how much of its token limit each text takes. The reply's body lists the shares."""

    spec: "EmbedderSpec"
    texts: Sequence[str]


@dataclass(frozen=True, slots=True)
class Rerank:
    """Asks a reranker how well each text answers the query. The reply's body lists the scores."""

    spec: "RerankerSpec"
    query: str
    texts: Sequence[str]


@dataclass(frozen=True, slots=True)
class Background:
    """A plan for the driver to run by itself, if it has room. The reply comes at once, and is an error if not."""

    plan: "Plan[None]"
    most: int = 4  # of its kind at once, so that slow ones cannot pile up


@dataclass(frozen=True, slots=True)
class Wait:
    """A pause until a background plan has done something. It does not count against a search's deadline."""

    done: Future[None]
    until: float  # the latest end, by `time.monotonic`


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: Any  # parsed JSON, or text if it was not JSON
    headers: Mapping[str, str] | None = None  # esfusion's own, for the caller
    warnings: tuple[str, ...] = ()  # values of `Warning` headers that the engine would have sent

    @property
    def ok(self) -> bool:
        return self.status < 300

    def items(self) -> list["Reply"]:
        """Returns the reply to each search of an `_msearch`."""
        return [Reply(each.pop("status", 500 if "error" in each else 200), each) for each in self.body["responses"]]

    @property
    def cause(self) -> Json:
        """The `type` and `reason` that explain a failure best."""
        error = self.body.get("error", self.body) if isinstance(self.body, dict) else self.body
        if not isinstance(error, dict):
            return {"type": "exception", "reason": str(error)}
        root = (error.get("root_cause") or [error])[0]
        reason = root.get("reason") or f"status {self.status}"
        while isinstance(error.get("caused_by"), dict):
            error = error["caused_by"]
        if error.get("reason") and error["reason"] not in reason and error["reason"] != "all shards failed":
            reason = f"{reason}: {error['reason']}"
        return {"type": root.get("type", "exception"), "reason": reason}


def read_reply(status: int, data: bytes, origin: str, parse: Callable[[bytes], Any] = loads) -> Reply:
    try:
        return Reply(status, parse(data) if data else {})
    except ValueError as error:
        if status >= 400:  # from a gateway, or the security layer
            return Reply(status, data.decode(errors="replace"))
        reason = f"{origin} answered {status} with something other than JSON; is it a cluster's URL?"
        raise EsfusionError(reason, status=502, kind="connection_exception") from error


class Refused(Exception):
    """The cluster answered with an error, which becomes the caller's answer."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


ModelStep: TypeAlias = Embed | Measure | Rerank
Step: TypeAlias = Request | ModelStep | Background | Wait
Plan: TypeAlias = Generator[Sequence[Step], list[Reply], T]


def ask(request: Request | ModelStep, *tolerated: int) -> Plan[Reply]:
    """Sends one request. An error status that is not tolerated ends the plan."""
    (reply,) = yield [request]
    if not reply.ok and reply.status not in tolerated:
        raise Refused(reply)
    return reply


def together(plans: Sequence[Plan[T]], at_once: int) -> Plan[list[T]]:
    """Runs plans side by side, so that they share their round trips."""
    results: dict[int, T] = {}
    waiting = list(enumerate(plans))[::-1]
    due: list[tuple[int, Plan[T], Any]] = []
    while due or waiting:
        while waiting and len(due) < at_once:
            due.append((*waiting.pop(), None))
        asked = []
        for position, plan, replies in due:
            try:
                asked.append((position, plan, plan.send(replies)))
            except StopIteration as end:
                results[position] = end.value
        batch = [request for _, _, requests in asked for request in requests]
        answers = iter((yield batch) if batch else ())
        due = [(position, plan, [next(answers) for _ in requests]) for position, plan, requests in asked]
    return [results[position] for position in range(len(plans))]


class Turn:
    """Lets one plan at a time do some work, while others wait for it."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._ended = Future[None]()
        self._ended.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it for the others

    def end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def wait(self, until: float) -> Plan[bool]:
        """Waits for the turn to end, and tells whether it did so by this time of `time.monotonic`."""
        if not self._ended.done() and time.monotonic() < until:
            yield [Wait(self._ended, until)]
        return self._ended.done()
