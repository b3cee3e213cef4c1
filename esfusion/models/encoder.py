"""Text into unit vectors, with a sentence-embedding model on this machine."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from esfusion.config.models import EmbedderSpec
from esfusion.errors import needs_extra
from esfusion.models.base import TimeLeft
from esfusion.models.network import CHARACTERS_PER_TOKEN, ModelFiles, Network, batches, loading

with needs_extra("embed"):
    import numpy as np
    from numpy.typing import NDArray

# Where sentence-transformers cuts the MiniLM models, for a model that does not say.
MAX_TOKENS = 256
_COUNTED_AT_ONCE = 512
# The sum points the same way as the mean, and only the direction is kept.
_POOLINGS: dict[str, Callable[[NDArray[np.float32]], Any]] = {
    "mean": lambda states: states.sum(axis=0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}
_STATED = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_lasttoken": "last"}


class Encoder:
    """A model from the Hugging Face hub or a folder. It pools and cuts as its sentence-transformers files say."""

    def __init__(self, spec: EmbedderSpec) -> None:
        files = ModelFiles(str(spec.model))
        self.name = files.name
        with loading("embedder", str(spec.model), "Xenova/all-MiniLM-L6-v2"):
            self._network = Network(files)
            self._pool = _POOLINGS[spec.pooling or _stated_pooling(files)]
            tokens = spec.max_tokens or _read(files, "sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS
            self._tokenizer, self._characters = files.tokenizer(tokens), CHARACTERS_PER_TOKEN * tokens
            self._tokens = tokens
            self._counter = functools.cache(lambda: files.tokenizer(2 * tokens))  # enough to tell a longer text
            # A limit that the model cannot take fails here, and not on the first long text.
            if self._network.run([self._tokenizer.encode("a " * (spec.max_tokens or 0))]).ndim != 3:
                raise ValueError("it does not give a vector for each token; is it a reranker?")

    def encode(self, texts: Sequence[str], time_left: TimeLeft) -> NDArray[np.float32]:
        # A "[SEP]" in a text is text, and no signal to the model.
        cut = [text[: self._characters] for text in texts]
        encoded = self._tokenizer.encode_batch(cut, encode_special_tokens=True)
        pooled = {}
        for rows in batches(encoded):
            time_left()
            for row, states in zip(rows, self._network.run([encoded[row] for row in rows]), strict=True):
                pooled[row] = self._pool(states[: len(encoded[row].ids)])
        vectors = np.array([pooled[row] for row in range(len(encoded))])
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), dtype=np.float32)

    def shares_of_limit(self, texts: Sequence[str], prefix: str, time_left: TimeLeft) -> list[float]:
        """Returns each text's tokens, as a share of those that the model reads after the prefix."""
        counter = self._counter()
        marks, taken = (len(counter.encode(text).ids) for text in ("", prefix))
        shares = []
        for start in range(0, len(texts), _COUNTED_AT_ONCE):
            time_left()
            part = texts[start : start + _COUNTED_AT_ONCE]
            cut = [text[: self._characters].encode(errors="replace").decode() for text in part]
            for text, encoded in zip(part, counter.encode_batch(cut, encode_special_tokens=True), strict=True):
                by_tokens = (len(encoded.ids) - marks) / max(1, self._tokens - taken)
                shares.append(max(by_tokens, len(text) / self._characters))
        return shares


def _read(files: ModelFiles, name: str) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if (path := files.optional(name)) else {}


def _stated_pooling(files: ModelFiles) -> str:
    stated = _read(files, "1_Pooling/config.json")
    modes = [key for key, on in stated.items() if key.startswith("pooling_mode_") and on]
    pooling = _STATED.get("+".join(modes), "+".join(modes)) or stated.get("pooling_mode", "mean")
    if pooling not in _POOLINGS:
        raise ValueError(f"it pools by {pooling}, and esfusion only by {', '.join(_POOLINGS)}")
    return str(pooling)
