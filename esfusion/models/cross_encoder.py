"""Scores a query against texts, with a cross-encoder on this machine."""

import json

from esfusion.errors import needs_extra
from esfusion.models.base import TimeLeft
from esfusion.models.network import CHARACTERS_PER_TOKEN, ModelFiles, Network, batches, loading

with needs_extra("embed"):
    import numpy as np
    from tokenizers import Encoding

# Also for a model that takes more, because one text's run cannot be stopped at a deadline.
MAX_TOKENS = 512
MAX_CHARACTERS = CHARACTERS_PER_TOKEN * MAX_TOKENS


class CrossEncoder:
    def __init__(self, model: str) -> None:
        files = ModelFiles(model)
        with loading("cross-encoder", model, "cross-encoder/ms-marco-MiniLM-L6-v2"):
            self._network = Network(files)
            limit = json.loads(files.get("config.json").read_bytes()).get("max_position_embeddings", MAX_TOKENS)
            # A pair loses tokens from the end of its longer part, so a query keeps at least half of the room.
            self._tokenizer = files.tokenizer(min(limit, MAX_TOKENS))
            if self._network.run(self._encode("", [""])).shape != (1, 1):
                raise ValueError("it does not give one score for a pair of texts; is it an embedder?")

    def score(self, query: str, texts: list[str], time_left: TimeLeft) -> list[float]:
        """From 0 to 1, in the order given."""
        pairs = self._encode(query, texts)
        logits = np.empty(len(pairs))
        for rows in batches(pairs):
            time_left()
            logits[rows] = self._network.run([pairs[row] for row in rows])[:, 0]
        return [float(score) for score in np.exp(-np.logaddexp(0, -logits))]  # the sigmoid, without overflow

    def _encode(self, query: str, texts: list[str]) -> list[Encoding]:
        # JSON can hold half of a surrogate pair, which the tokenizer refuses.
        query, *texts = (text[:MAX_CHARACTERS].encode(errors="replace").decode() for text in (query, *texts))
        # A "[SEP]" in a text is text, and no signal to the model.
        return list(self._tokenizer.encode_batch([(query, text) for text in texts], encode_special_tokens=True))
