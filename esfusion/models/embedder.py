"""Text into unit vectors, with a sentence-embedding model in ONNX format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from esfusion.errors import EsfusionError, needs_extra

with needs_extra("embed"):
    import huggingface_hub
    import numpy as np
    import onnxruntime
    from numpy.typing import NDArray
    from tokenizers import Tokenizer, Truncation

# Where sentence-transformers cuts the MiniLM models, so vectors made by that library stay comparable.
MAX_TOKENS = 256
# Larger batches outgrow the processor's cache and run slower.
BATCH_TOKENS = 1024


class Embedder:
    """A model from the Hugging Face hub or a folder. A text's vector is the mean of its tokens' vectors."""

    def __init__(self, model: str) -> None:
        folder = Path(model).expanduser()
        is_folder = folder.is_dir() or folder.is_absolute() or model.startswith(".")
        # The name is recorded in indices, so it must not depend on the working directory.
        self.name = str(folder.resolve()) if is_folder else model
        try:
            tokenizer, weights = _in_folder(folder) if is_folder else _from_hub(model)
            settings = Tokenizer.from_file(tokenizer)
            settings.padding, settings.truncation = None, Truncation(MAX_TOKENS)
            self._tokenizer = settings.compile()
            options = onnxruntime.SessionOptions()
            # Spinning threads would take the cores from an engine on the same machine.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            self.dimensions: int = self._run([self._tokenizer.encode("").ids]).shape[1]
        except Exception as error:  # tokenizers and onnxruntime have no narrower base class
            cause = str(error).strip().partition("\n")[0]
            raise EsfusionError(
                f"cannot load the embedder {model}: {cause}\nAn embedder is a folder, or a name on the "
                "Hugging Face hub such as Xenova/all-MiniLM-L6-v2, with tokenizer.json and onnx/model.onnx"
            ) from error

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One row for each text, in the order given."""
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch(list(texts))]
        vectors = np.empty((len(tokens), self.dimensions), dtype=np.float32)
        for rows in _batches(tokens):
            vectors[rows] = self._run([tokens[row] for row in rows])
        return vectors

    def _run(self, tokens: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        ids = np.zeros((len(tokens), max(map(len, tokens))), dtype=np.int64)
        mask = np.zeros_like(ids)
        for row, sequence in enumerate(tokens):
            ids[row, : len(sequence)] = sequence
            mask[row, : len(sequence)] = 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(None, {i.name: inputs[i.name] for i in self._session.get_inputs()})[0]
        # The sum points the same way as the mean, and only the direction is kept.
        sums = np.einsum("btd,bt->bd", states, mask.astype(np.float32))
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), dtype=np.float32)


def _batches(tokens: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Row numbers, grouped by length so that little work goes into padding."""
    rows = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
    start = 0
    while start < len(rows):
        end = start + BATCH_TOKENS // len(tokens[rows[start]])
        yield rows[start:end]
        start = end


def _in_folder(folder: Path) -> tuple[str, str]:
    tokenizer = folder / "tokenizer.json"
    weights = folder / "model.onnx" if (folder / "model.onnx").exists() else folder / "onnx" / "model.onnx"
    for file in (tokenizer, weights):
        if not file.exists():
            raise FileNotFoundError(f"{file} is missing")
    return str(tokenizer), str(weights)


def _from_hub(model: str) -> tuple[str, str]:
    def fetch(file: str) -> str:
        # Left to itself the hub client asks for a newer revision each time, which needs the network.
        cached = huggingface_hub.try_to_load_from_cache(model, file)
        return cached if isinstance(cached, str) else str(huggingface_hub.hf_hub_download(model, file))

    return fetch("tokenizer.json"), fetch("onnx/model.onnx")
