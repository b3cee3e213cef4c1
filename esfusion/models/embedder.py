"""The three kinds of embedder behind one class, whose vectors are checked."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from esfusion.config.models import EmbedderSpec
from esfusion.errors import EsfusionError, choices
from esfusion.models.base import BATCH, LONGEST_WAIT_SECONDS, Busy, Failure, TimeLeft, users_function
from esfusion.wire import Embed, Measure, dumps

# An index records an embedder of a config as this and its name, which no hub name or full path can be.
_OF_A_CONFIG = "config:"
_MOST_WAITS = 10


def find_embedder(name: str, configured: Mapping[str, EmbedderSpec]) -> "Embedder":
    """One of a config's embedders, or else a local model."""
    plain = name.removeprefix(_OF_A_CONFIG)
    if plain != name and plain not in configured:
        hint = choices(plain, configured) if configured else "give that file with --config"
        raise EsfusionError(f"the vectors are from the embedder {plain!r} of a config; {hint}")
    return Embedder(configured.get(plain, name))


class Embedder:
    def __init__(self, source: EmbedderSpec | str) -> None:
        """Text names a model on the Hugging Face hub, or a folder."""
        self.spec = spec = EmbedderSpec(source, source) if isinstance(source, str) else source
        self.name = _OF_A_CONFIG + spec.name
        prompts = "", ""
        if spec.function is not None:
            self._function = users_function(spec.function, "a list of texts")
        elif spec.url is not None:
            from esfusion.models.service import EmbeddingService

            self._service = EmbeddingService(spec)
        else:
            from esfusion.models.encoder import Encoder

            self._encoder = encoder = Encoder(spec)
            self.name = encoder.name if isinstance(source, str) else self.name
            prompts = encoder.query_prompt, encoder.document_prompt
        self._query_prefix = prompts[0] if spec.query_prefix is None else spec.query_prefix
        self._document_prefix = prompts[1] if spec.document_prefix is None else spec.document_prefix

    @functools.cached_property
    def dimensions(self) -> int:
        return len(self.embed(["a"])[0])

    def embed(self, texts: Sequence[str], documents: bool = False) -> NDArray[np.float32]:
        """One row for each query or document, in the order given. Each text may take the embedder's timeout."""
        spec = self.spec
        size = max(1, len(texts)) if spec.is_local else BATCH
        parts = [texts[start : start + size] for start in range(0, len(texts), size)]
        try:
            rows = [self._patiently(part, documents) for part in parts]
        except (Failure, TimeoutError) as failure:
            raise EsfusionError(f"embedder [{spec.name}] {str(failure) or 'did not finish in time'}") from None
        except Exception as error:
            if spec.function is None:
                raise
            raise EsfusionError(f"embedder [{spec.name}] raised {error!r}") from error
        return np.concatenate(rows) if rows else np.empty((0, self.dimensions), dtype=np.float32)

    def count_cut_short(self, documents: Sequence[str]) -> int:
        """Returns how many of the texts are longer than the model reads. A function's limit is unknown."""
        spec = self.spec
        if spec.is_local:
            shares = self._encoder.shares_of_limit(documents, self._document_prefix, lambda: spec.timeout)
        else:
            shares = [spec.share_of_bytes(text) for text in documents]
        return sum(1 for share in shares if share > 1)

    def _patiently(self, texts: Sequence[str], documents: bool) -> NDArray[np.float32]:
        """Embeds one batch. The waits that a service asks for do not count against the timeout."""
        seconds = self.spec.timeout * len(texts)
        for _ in range(_MOST_WAITS):
            try:
                return self._checked(texts, documents, _within(seconds))
            except Busy as busy:
                if busy.wait is None or busy.wait > LONGEST_WAIT_SECONDS:
                    raise
                time.sleep(busy.wait)
        return self._checked(texts, documents, _within(seconds))

    def serve(self, step: Embed | Measure, time_left: TimeLeft) -> list[Any]:
        """Answers a step. A vector has no more digits than float32 has, since the cluster must parse them."""
        if isinstance(step, Measure):
            return self._encoder.shares_of_limit(step.texts, self._document_prefix, time_left)
        # The pool holds back all documents while a service rests, and not only the batch that was told to wait.
        vectors = self._checked(step.texts, step.role == "document", time_left, waits=step.role == "query")
        return [Raw(dumps(shortest_decimals(vector))) for vector in vectors]

    def _checked(
        self, texts: Sequence[str], documents: bool, time_left: TimeLeft, waits: bool = False
    ) -> NDArray[np.float32]:
        spec, prefix = self.spec, self._document_prefix if documents else self._query_prefix
        # JSON can hold half of a surrogate pair, which tokenizers refuse.
        texts = [(prefix + text).encode(errors="replace").decode() for text in texts]
        if spec.url:
            options = spec.document_options if documents else spec.query_options
            result = self._service.encode(texts, options, time_left, waits)
        else:
            result = self._encoder.encode(texts, prefix, time_left) if spec.is_local else self._function(texts)
        try:
            vectors = np.ascontiguousarray(result, dtype=np.float32)
        except (TypeError, ValueError, OverflowError):
            vectors = np.empty(0, dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise Failure("did not give one vector of finite numbers for each text")
        if self.spec.dimensions not in (None, vectors.shape[1]):
            raise Failure(f"gave vectors of {vectors.shape[1]} dimensions, so its model does not take `dimensions`")
        return vectors


def shortest_decimals(vector: NDArray[np.float32]) -> list[float]:
    """Rounds each number to the fewest digits that read back as the same float32.

    `tolist` alone gives 17 digits. Nine always suffice, and rounding to six also finds any shorter form.
    """
    exact = vector.astype(np.float64)
    scale = 10.0 ** (8 - np.floor(np.log10(np.abs(exact) + (exact == 0))))
    shortest = exact
    with np.errstate(over="ignore"):  # the largest float32 can round up to infinity
        for _ in range(4):
            rounded = np.rint(exact * scale) / scale
            shortest = np.where(rounded.astype(np.float32) == vector, rounded, shortest)
            scale /= 10
    numbers: list[float] = shortest.tolist()
    return numbers


def _within(seconds: float) -> TimeLeft:
    deadline = time.monotonic() + seconds

    def time_left() -> float:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    return time_left
