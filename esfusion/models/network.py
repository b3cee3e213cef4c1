"""A transformer from the Hugging Face hub or a folder, run by onnxruntime."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from esfusion import forks
from esfusion.errors import EsfusionError, MissingExtra, needs_extra

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports each model that it runs to its makers

with needs_extra("embed"):
    import huggingface_hub
    import numpy as np
    import onnxruntime
    from numpy.typing import NDArray
    from tokenizers import CompiledTokenizer, Encoding, Tokenizer, Truncation

# Larger batches outgrow the processor's cache and run slower.
BATCH_TOKENS = 512
_SHORTEST_SHARE = 0.75  # of a batch's longest text
# Far more than a token covers. Cutting a text by it saves tokenizing a whole book to read its first page.
CHARACTERS_PER_TOKEN = 32
ONNX_FILES = ("model.onnx", "onnx/model.onnx")
CHECKPOINT = "model.safetensors"


class ModelFiles:
    """A model's files. Left to itself the hub client asks for a newer revision each time, which needs the network."""

    def __init__(self, model: str) -> None:
        folder = Path(model).expanduser()
        self._is_folder = folder.is_dir() or folder.is_absolute() or model.startswith(".")
        # The name is recorded in indices, so it must not depend on the working directory.
        self.name = str(folder.resolve()) if self._is_folder else model

    def get(self, file: str) -> Path:
        if found := self._on_disk(file):
            return found
        if self._is_folder:
            raise FileNotFoundError(f"{Path(self.name, file)} is missing")
        return Path(huggingface_hub.hf_hub_download(self.name, file))

    def optional(self, file: str) -> Path | None:
        """None if the model has no such file. That is remembered, so that the next start needs no network."""
        if (found := self._on_disk(file)) or self._is_folder:
            return found
        absent = huggingface_hub.cached_assets_path("esfusion", self.name, "absent") / file.replace("/", "--")
        if not absent.exists() and file in huggingface_hub.list_repo_files(self.name):
            return self.get(file)
        absent.touch()
        return None

    def first_of(self, *files: str) -> str:
        """The first that is on disk, else the first that the hub has."""
        present = [file for file in files if self._on_disk(file)]
        if not present and not self._is_folder:
            listed = huggingface_hub.list_repo_files(self.name)
            present = [file for file in files if file in listed]
        if not present:
            raise FileNotFoundError(f"{files[0]} is missing, and so are {' and '.join(files[1:])}")
        return present[0]

    def tokenizer(self, max_tokens: int) -> CompiledTokenizer:
        settings = Tokenizer.from_file(str(self.get("tokenizer.json")))
        settings.padding, settings.truncation = None, Truncation(max_tokens)
        return settings.compile()

    def _on_disk(self, file: str) -> Path | None:
        path = Path(self.name, file) if self._is_folder else huggingface_hub.try_to_load_from_cache(self.name, file)
        return Path(path) if isinstance(path, str | Path) and Path(path).exists() else None


class Network:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._session: onnxruntime.InferenceSession | None = _open_session(files)
        forks.in_child(self, Network._abandon_session)

    def _abandon_session(self) -> None:
        """Leaks the session, whose threads stayed in the parent. Freeing it, even at exit, would wait for them."""
        if self._session is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
            self._session = None

    def run(self, batch: Sequence[Encoding]) -> NDArray[np.float32]:
        """The model's first output, with the texts padded at the end to one length."""
        ids, types, mask = np.zeros((3, len(batch), max(len(text.ids) for text in batch)), dtype=np.int64)
        for row, text in enumerate(batch):
            end = len(text.ids)
            ids[row, :end], types[row, :end], mask[row, :end] = text.ids, text.type_ids, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        if self._session is None:
            self._session = _open_session(self._files)
        outputs = self._session.run(None, {i.name: inputs[i.name] for i in self._session.get_inputs()})
        return np.asarray(outputs[0], dtype=np.float32)


def batches(texts: Sequence[Encoding]) -> Iterator[list[int]]:
    """Row numbers, grouped by length so that little work goes into padding."""
    lengths = [len(text.ids) for text in texts]
    rows = sorted(range(len(texts)), key=lambda row: -lengths[row])
    start = 0
    while start < len(rows):
        longest = lengths[rows[start]]
        fitting = rows[start : start + max(1, BATCH_TOKENS // longest)]
        yield (batch := [row for row in fitting if lengths[row] >= _SHORTEST_SHARE * longest])
        start += len(batch)


@contextmanager
def loading(role: str, model: str, example: str) -> Iterator[None]:
    """Turns whatever goes wrong while a model loads into one clear error."""
    try:
        yield
    except MissingExtra:
        raise
    except Exception as error:  # tokenizers and onnxruntime have no narrower base class
        cause = str(error).strip().partition("\n")[0]
        raise EsfusionError(
            f"cannot load the {role} {model}: {cause}\nGive a folder, or a name on the Hugging Face hub such as "
            f"{example}, with tokenizer.json and either onnx/model.onnx or a BERT model's {CHECKPOINT}"
        ) from error


def _open_session(files: ModelFiles) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Spinning threads would take the cores from an engine on the same machine.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(_graph(files), options, ["CPUExecutionProvider"])


def _graph(files: ModelFiles) -> str | bytes:
    weights = files.first_of(*ONNX_FILES, CHECKPOINT)
    if weights != CHECKPOINT:
        return str(files.get(weights))
    from esfusion.models import bert

    # The config comes first, so that an unusable model is refused before its weights are downloaded.
    config = bert.read_bert_config(files.get("config.json"))
    return bert.build(config, files.get(CHECKPOINT))
