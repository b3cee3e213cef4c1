"""A rerank service over HTTP, in Cohere's format or that of Text Embeddings Inference (TEI)."""

from typing import Any

import urllib3

from esfusion.config.models import RerankerSpec
from esfusion.models.rerankers import Failure, TimeLeft
from esfusion.wire import JSON, dumps, loads

CONNECTIONS = 16
TEI_BATCH = 32  # the most that TEI takes by default
# An answer may repeat the texts, with each byte escaped as six.
ECHO, SLACK_BYTES = 6, 2**20
_HINTS = {
    **dict.fromkeys((401, 403), "check `api_key`"),
    **dict.fromkeys((301, 302, 307, 308, 404, 405), "`url` must be the full, final address of the rerank route"),
    **dict.fromkeys((400, 422), "check `format` and `model`"),
}


class RerankService:
    def __init__(self, spec: RerankerSpec) -> None:
        self._spec = spec
        headers = {"content-type": JSON} | ({"authorization": f"Bearer {spec.api_key}"} if spec.api_key else {})
        self._pool = urllib3.PoolManager(headers=headers, maxsize=CONNECTIONS, retries=False)

    def score(self, query: str, texts: list[str], time_left: TimeLeft) -> list[float]:
        if self._spec.format == "cohere":
            model = {"model": self._spec.model} if self._spec.model else {}
            answer = self._post({**model, "query": query, "documents": texts, "top_n": len(texts)}, time_left)
            return _in_order(answer.get("results") if isinstance(answer, dict) else None, "relevance_score", len(texts))
        scores = []
        for start in range(0, len(texts), TEI_BATCH):
            part = texts[start : start + TEI_BATCH]
            answer = self._post({"query": query, "texts": part, "truncate": True}, time_left)
            scores += _in_order(answer, "score", len(part))
        return scores

    def _post(self, request: dict[str, Any], time_left: TimeLeft) -> Any:
        body, data = dumps(request), bytearray()
        timeout = urllib3.Timeout(total=time_left())
        try:
            with self._pool.urlopen(
                "POST", str(self._spec.url), body=body, timeout=timeout, redirect=False, preload_content=False
            ) as response:
                if response.status != 200:
                    # The body is left unread, since services quote the request and the key in it.
                    hint = _HINTS.get(response.status, "see the service's log")
                    raise Failure(f"answered with status {response.status}; {hint}")
                # The socket's timeout starts anew with each piece, so it alone would not end a trickle.
                while piece := response.read1(2**16):
                    time_left()
                    data += piece
                    if len(data) > ECHO * len(body) + SLACK_BYTES:
                        raise Failure("answered with far more than a list of scores")
        except (urllib3.exceptions.NewConnectionError, urllib3.exceptions.SSLError) as error:
            raise Failure(f"cannot be reached: {error.__cause__ or error}") from None
        except urllib3.exceptions.HTTPError as error:
            time_left()  # a socket's timeout is the deadline
            raise Failure(f"gave no complete answer ({type(error).__name__})") from None
        try:
            return loads(bytes(data))
        except ValueError:
            raise Failure("answered with something other than JSON; check `url`") from None


def _in_order(results: Any, key: str, count: int) -> list[float]:
    """Services list the best text first."""
    try:
        scores = {result["index"]: result[key] for result in results}
    except (KeyError, TypeError):
        raise Failure(f"did not answer with a list of `index` and `{key}`; check `format`") from None
    if len(results) != count or scores.keys() != set(range(count)):
        raise Failure(f"did not score each of the {count} texts once")
    return [scores[index] for index in range(count)]
