"""Scores a query against texts, with a cross-encoder on this machine."""

import numpy as np
from numpy.typing import NDArray

from esfusion.config.models import RerankerSpec
from esfusion.models.base import TimeLeft
from esfusion.models.network import CHARACTERS_PER_TOKEN, SAMPLES, ModelFiles, Network, loading, on_all_cores

# Also for a model that takes more, because one text's run cannot be stopped at a deadline.
MAX_TOKENS = 512
MAX_CHARACTERS = CHARACTERS_PER_TOKEN * MAX_TOKENS


class CrossEncoder:
    def __init__(self, spec: RerankerSpec) -> None:
        files = ModelFiles(str(spec.model))
        with loading("cross-encoder", str(spec.model), "cross-encoder/ms-marco-MiniLM-L6-v2"):
            self._network = Network(files)
            limit = files.settings("config.json").get("max_position_embeddings", MAX_TOKENS)
            # A pair loses tokens from the end of its longer part, so a query keeps at least half of the room.
            self._tokenizer = files.tokenizer(min(limit, MAX_TOKENS))
            if self._logit("", "").shape != (1,):
                raise ValueError("it does not give one score for a pair of texts; is it an embedder?")
            if spec.precision != "full":
                self._network.use_8_bits(lambda text: self._logit(SAMPLES[1], text))

    def score(self, query: str, texts: list[str], time_left: TimeLeft) -> list[float]:
        """From 0 to 1, in the order given."""
        logits = on_all_cores(lambda text: self._logit(query, text).item(), texts, time_left)
        return [float(np.exp(-np.logaddexp(0, -logit))) for logit in logits]  # the sigmoid, without overflow

    def _logit(self, query: str, text: str) -> NDArray[np.float32]:
        # JSON can hold half of a surrogate pair, which the tokenizer refuses.
        pair = (each[:MAX_CHARACTERS].encode(errors="replace").decode() for each in (query, text))
        # A "[SEP]" in a text is text, and no signal to the model.
        return self._network.run(self._tokenizer.encode(tuple(pair), encode_special_tokens=True))
