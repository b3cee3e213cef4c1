"""Text into unit vectors, with a sentence-embedding model."""

from collections.abc import Sequence

from esfusion.errors import needs_extra
from esfusion.models.network import ModelFiles, Network, batches, loading

with needs_extra("embed"):
    import numpy as np
    from numpy.typing import NDArray

# Where sentence-transformers cuts the MiniLM models, so vectors made by that library stay comparable.
MAX_TOKENS = 256


class Embedder:
    """A model from the Hugging Face hub or a folder. A text's vector is the mean of its tokens' vectors."""

    def __init__(self, model: str) -> None:
        files = ModelFiles(model)
        self.name = files.name
        with loading("embedder", model, "Xenova/all-MiniLM-L6-v2"):
            self._network = Network(files)
            self._tokenizer = files.tokenizer(MAX_TOKENS)
            states = self._network.run([self._tokenizer.encode("")])
            if states.ndim != 3:
                raise ValueError("it does not give a vector for each token; is it a reranker?")
            self.dimensions: int = states.shape[2]

    def embed(self, texts: Sequence[str], prefix: str = "") -> NDArray[np.float32]:
        """One row for each text, in the order given. Some models expect a `prefix`, such as E5's "query: "."""
        encoded = self._tokenizer.encode_batch([prefix + text for text in texts])
        # The sum points the same way as the mean, and only the direction is kept.
        sums = np.empty((len(encoded), self.dimensions), dtype=np.float32)
        for rows in batches(encoded):
            for row, states in zip(rows, self._network.run([encoded[row] for row in rows]), strict=True):
                sums[row] = states[: len(encoded[row].ids)].sum(axis=0)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), dtype=np.float32)
