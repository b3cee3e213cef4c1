"""Models over HTTP: OpenAI's embeddings and chat, and the reranking of Cohere or Text Embeddings Inference (TEI)."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qs, urlsplit

import urllib3

from esfusion import forks
from esfusion.config.models import EmbedderSpec, JudgeSpec, ModelSpec, RerankerSpec
from esfusion.models.base import BATCH, SMALL_BATCH, Busy, Failure, TimeLeft
from esfusion.wire import JSON, dumps, loads

CONNECTIONS = 16
# An answer may repeat the texts, with each byte escaped as six.
ECHO, SLACK_BYTES = 6, 2**20
VECTOR_BYTES = 2**18  # 8,192 numbers, in indented JSON
RETRY_SECONDS = (0.1, 0.4)
_REJECTED, _ELSEWHERE = (400, 413, 422), (301, 302, 307, 308, 404, 405)  # statuses
# A 429 that names no wait gets one as long as the refusals have lasted, within these bounds. Most quotas last a minute.
_SHORTEST_REST, _LONGEST_REST, _GIVE_UP_SECONDS = 2.0, 15.0, 300.0


class Rejected(Failure):
    """The service finds fault with the request."""


class _OverQuota(Busy):
    """It answered with a 429."""


class _Service:
    retries_unasked: bool  # whether it is tried again also without a `Retry-After`

    def __init__(self, spec: ModelSpec, route: str, settings: str) -> None:
        self._url, self._model = str(spec.url), {"model": spec.model} if spec.model else {}
        self._hints = dict.fromkeys((401, 403), "check `api_key`") | dict.fromkeys(_REJECTED, f"check {settings}")
        self._hints |= dict.fromkeys(_ELSEWHERE, f"`url` must be the full, final address of the {route} route")
        self._headers = {"content-type": JSON} | _key_header(spec)
        self._refused_since: float | None = None
        self._open_pool()
        forks.in_child(self, _Service._open_pool)  # processes on one connection would read each other's answers

    def _open_pool(self) -> None:
        self._pool = urllib3.PoolManager(headers=self._headers, maxsize=CONNECTIONS, retries=False)

    def _post(self, request: dict[str, Any], time_left: TimeLeft, room: int = 0, *, waits: bool = True) -> Any:
        """Posts a request, and tries a busy service again if the wait fits in the time that is left.

        Without `waits`, the caller is patient, and it is for the caller to sit out a rate limit.
        """
        pauses = list(RETRY_SECONDS)
        while True:
            try:
                answer, self._refused_since = self._post_once(request, time_left, room), None
                return answer
            except Busy as busy:
                if isinstance(busy, _OverQuota) and not busy.wait and not waits:
                    busy.wait = self._guessed_wait()
                tries_again = pauses and (self.retries_unasked if busy.wait is None else waits)
                if not tries_again or (pause := max(pauses.pop(0), busy.wait or 0)) >= time_left():
                    raise
                time.sleep(pause)

    def _guessed_wait(self) -> float:
        self._refused_since = since = self._refused_since or time.monotonic()
        lasted = time.monotonic() - since
        return min(max(lasted, _SHORTEST_REST), _LONGEST_REST) if lasted < _GIVE_UP_SECONDS else 0.0

    def _post_once(self, request: dict[str, Any], time_left: TimeLeft, room: int) -> Any:
        body, data = dumps(request), bytearray()
        timeout = urllib3.Timeout(total=time_left())
        try:
            with self._pool.urlopen(
                "POST", self._url, body=body, timeout=timeout, redirect=False, preload_content=False
            ) as response:
                if response.status != 200:
                    # The body is left unread, since services quote the request and the key in it.
                    hint = self._hints.get(response.status, "see the service's log")
                    if response.status != 429 and response.status < 500:
                        kind = Rejected if response.status in _REJECTED else Failure
                        raise kind(f"answered with status {response.status}; {hint}")
                    if (wait := _asked_wait(response.headers)) is not None:
                        hint = f"it asks for a wait of {round(wait, 1):g} s"
                    busy = _OverQuota if response.status == 429 else Busy
                    raise busy(f"answered with status {response.status}; {hint}", wait)
                # The socket's timeout starts anew with each piece, so it alone would not end a trickle.
                while piece := response.read1(2**16):
                    time_left()
                    data += piece
                    if len(data) > ECHO * len(body) + SLACK_BYTES + room:
                        raise Failure("answered with far more than was asked for")
        except (urllib3.exceptions.NewConnectionError, urllib3.exceptions.SSLError) as error:
            raise Busy(f"cannot be reached: {error.__cause__ or error}") from None
        except urllib3.exceptions.HTTPError as error:
            time_left()  # a socket's timeout is the deadline
            raise Busy(f"gave no complete answer ({type(error).__name__})") from None
        try:
            return loads(bytes(data))
        except ValueError:
            raise Failure("answered with something other than JSON; check `url`") from None


def _key_header(spec: ModelSpec) -> dict[str, str]:
    """Azure, whose addresses have an `api-version`, takes a key in a header of its own."""
    if not spec.api_key:
        return {}
    if "api-version" in parse_qs(urlsplit(str(spec.url)).query):
        return {"api-key": spec.api_key}
    return {"authorization": f"Bearer {spec.api_key}"}


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Reads the seconds to wait from OpenAI's `Retry-After-Ms`, or from `Retry-After` as a number or a date."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


class EmbeddingService(_Service):
    retries_unasked = True

    def __init__(self, spec: EmbedderSpec) -> None:
        super().__init__(spec, "embeddings", "`model`, any `dimensions`, and `max_bytes` if the text is long")
        self._bytes, self._batch = spec.max_bytes, BATCH
        self._dimensions = {"dimensions": spec.dimensions} if spec.dimensions else {}

    def encode(self, texts: list[str], options: str | None, time_left: TimeLeft, waits: bool) -> list[Any]:
        inputs = [text.encode()[: self._bytes].decode(errors="ignore") or " " for text in texts]  # OpenAI refuses ""
        request = {**self._model, **self._dimensions, **loads((options or "{}").encode())}

        def in_batches(size: int) -> list[Any]:
            vectors = []
            for part in (inputs[start : start + size] for start in range(0, len(inputs), size)):
                answer = self._post(request | {"input": part}, time_left, VECTOR_BYTES * len(part), waits=waits)
                vectors += _in_order(answer, ["data"], "embedding", len(part), "`url`")
            return vectors

        size = self._batch
        try:
            return in_batches(size)
        except Rejected:
            if min(size, len(texts)) <= SMALL_BATCH:
                raise
        vectors, self._batch = in_batches(SMALL_BATCH), SMALL_BATCH  # it was their number that the service refused
        return vectors


class RerankService(_Service):
    retries_unasked = False

    def __init__(self, spec: RerankerSpec) -> None:
        super().__init__(spec, "rerank", "`format` and `model`")
        self._format = spec.format

    def score(self, query: str, texts: list[str], time_left: TimeLeft) -> list[float]:
        if self._format == "cohere":
            answer = self._post({**self._model, "query": query, "documents": texts}, time_left)
            return _in_order(answer, ["results", "data"], "relevance_score", len(texts), "`format`")
        scores = []
        for start in range(0, len(texts), BATCH):
            part = texts[start : start + BATCH]
            answer = self._post({"query": query, "texts": part, "truncate": True}, time_left)
            scores += _in_order(answer, [], "score", len(part), "`format`")
        return scores


class ChatService(_Service):
    retries_unasked = True

    def __init__(self, spec: JudgeSpec) -> None:
        super().__init__(spec, "chat/completions", "`model` and `options`")
        self._options = loads(spec.options.encode())

    def reply(self, instructions: str, message: str, time_left: TimeLeft) -> Any:
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": message}]
        answer = self._post({**self._model, **self._options, "messages": messages}, time_left, waits=False)
        try:
            return answer["choices"][0]["message"].get("content")
        except (AttributeError, LookupError, TypeError):
            raise Failure("did not answer with a chat completion; check `url`") from None


def _in_order(answer: Any, places: list[str], key: str, count: int, setting: str) -> list[Any]:
    """Reads the list at the first of the places that the answer has. Rerankers list the best text first."""
    try:
        results = next(answer[place] for place in places if place in answer) if places else answer
        scores = {result.get("index", 0): result[key] for result in results}  # Gemini leaves out a 0
    except (AttributeError, KeyError, StopIteration, TypeError):
        raise Failure(f"did not answer with a list of `index` and `{key}`; check {setting}") from None
    if len(results) != count or scores.keys() != set(range(count)):
        raise Failure(f"did not answer for each of the {count} texts once")
    return [scores[index] for index in range(count)]
