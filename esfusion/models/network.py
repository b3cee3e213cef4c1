"""Runs a transformer with onnxruntime, in 8 bits if that gives nearly what the full model gives.

Each text is run alone, on one thread. In 8 bits a batch is no faster, and its texts would change each other's vectors.
"""

import functools
import hashlib
import json
import logging
import os
import posixpath
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from esfusion.errors import EsfusionError, MissingExtra, needs_extra
from esfusion.models.base import CORES, TimeLeft

with needs_extra("embed"):
    import huggingface_hub
    from tokenizers import CompiledTokenizer, Tokenizer, Truncation

# Far more than a token covers. Cutting a text by it saves tokenizing a whole book to read its first page.
CHARACTERS_PER_TOKEN = 32
CHECKPOINT = "model.safetensors"
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports each model that it runs to its makers

with needs_extra("embed"):
    import huggingface_hub
    import numpy as np
    import onnx
    import onnxruntime
    from numpy.typing import NDArray
    from tokenizers import Encoding

T = TypeVar("T")
log = logging.getLogger("esfusion")

_ONNX = "model.onnx"
_CPU, _GPUS = "CPUExecutionProvider", ("CUDAExecutionProvider", "MIGraphXExecutionProvider")
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "past_key_values")
_COUNT_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")  # their first position is 2
# A process of its own gives the memory back, and leaves the application's root logger alone. Weights in half of the
# range cannot overflow, so a processor without VNNI gives the same vectors as one with it.
_QUANTIZE = """from onnxruntime.quantization import quantize_dynamic
quantize_dynamic("model.onnx", "8-bit/model.onnx", ["MatMul", "Attention"], per_channel=True, reduce_range=True,
    use_external_data_format=True, extra_options={"DefaultTensorType": 1})"""
# 8 bits may move the outputs for these texts by this share of how far they are from each other.
_MOST_ERROR = 0.25
SAMPLES = (
    "warm boots for the winter",
    "How long does a flight to Lima take?",
    "The flight from Madrid to Lima takes about twelve hours, and there are two of them on most days.",
    "Patients who took 50 mg of the drug each day had fewer relapses than those who were given a placebo.",
    "def read_config(path): return json.loads(path.read_text())",
    "Die Lieferung erfolgt innerhalb von drei Werktagen.",
)


class ModelFiles:
    """Left to itself the hub client asks for a newer revision each time, which needs the network."""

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

    def settings(self, file: str) -> Any:
        """Returns a JSON file's content, or `{}` if there is none. The next start remembers that, without a network."""
        if not (self._on_disk(file) or self._is_folder):
            absent = huggingface_hub.cached_assets_path("esfusion", self.name, "absent") / file.replace("/", "--")
            if not absent.exists():
                self.get(file) if file in self._listed else absent.touch()
        return json.loads(path.read_bytes()) if (path := self._on_disk(file)) else {}

    def first_of(self, *files: str) -> str:
        """The first that is on disk, else the first that the hub has."""
        on_disk = [file for file in files if self._on_disk(file)]
        if present := on_disk or [file for file in files if file in self._listed]:
            return present[0]
        raise FileNotFoundError(f"{files[0]} is missing, and so are {' and '.join(files[1:])}")

    def tokenizer(self, max_tokens: int) -> CompiledTokenizer:
        settings = Tokenizer.from_file(str(self.get("tokenizer.json")))
        settings.padding, settings.truncation = None, Truncation(max_tokens)
        return settings.compile()

    @functools.cached_property
    def _listed(self) -> list[str]:
        return [] if self._is_folder else huggingface_hub.list_repo_files(self.name)

    def _on_disk(self, file: str) -> Path | None:
        path = Path(self.name, file) if self._is_folder else huggingface_hub.try_to_load_from_cache(self.name, file)
        return Path(path) if isinstance(path, str | Path) and Path(path).exists() else None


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


class Network:
    def __init__(self, files: ModelFiles, preferred: Sequence[str] = ()) -> None:
        """It gives the first of the `preferred` outputs that the graph has, or else the graph's first."""
        self._files, self._weights = files, files.first_of(_ONNX, f"onnx/{_ONNX}", CHECKPOINT)
        self._session = _open(self._graph(), [name for name in _GPUS if name in onnxruntime.get_available_providers()])
        outputs = [each.name for each in self._session.get_outputs()]
        self.output = next(name for name in (*preferred, *outputs) if name in outputs)
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()}
        if unknown := [name for name in self._inputs if name.partition(".")[0] not in _INPUTS]:
            raise ValueError(f"its graph wants the input {unknown[0]}, and esfusion only gives {', '.join(_INPUTS)}")
        kind = files.settings("config.json").get("model_type") if "position_ids" in self._inputs else None
        self._first_position = 2 if kind in _COUNT_AFTER_PADDING else 0

    def run(self, text: Encoding) -> NDArray[np.float32]:
        ids = np.array([text.ids], np.int64)
        types = np.array([text.type_ids], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}
        known["position_ids"] = np.arange(ids.size, dtype=np.int64)[None] + self._first_position
        # The others are a decoder's memory of earlier tokens, of which there are none.
        inputs = {
            name: known[name] if name in known else np.zeros((1, shape[1], 0, shape[3]), np.float32)
            for name, shape in self._inputs.items()
        }
        return np.asarray(self._session.run([self.output], inputs)[0][0], np.float32)

    def use_8_bits(self, result_for: Callable[[str], Any]) -> None:
        """Changes to 8 bits, unless that moves the samples' results far."""
        if self._session.get_providers() != [_CPU]:  # a GPU has no operators for it
            return None
        expected = np.array(list(map(result_for, SAMPLES)))
        del self._session  # which leaves its memory to the quantizer

        def change_to(folder: Path) -> None:
            self._session = _open(folder / _ONNX)
            error = np.linalg.norm(np.array(list(map(result_for, SAMPLES))) - expected)
            if not error <= _MOST_ERROR * np.linalg.norm(expected - expected.mean(axis=0)):
                raise ValueError("8 bits change its results too much")

        try:
            folder = self._folder_for_8_bits()
            # A kept copy that fails may be damaged. The mark spares a model that 8 bits spoil a new copy at each start.
            remade = folder.with_suffix(".remade")
            if folder.exists() and not remade.exists():
                with suppress(Exception):
                    return change_to(folder)
                remade.touch()
                shutil.rmtree(folder, ignore_errors=True)
            if not folder.exists():
                self._quantize(folder)
            change_to(folder)
            remade.unlink(missing_ok=True)
        except Exception as cause:  # onnxruntime has no narrower base class
            said = getattr(cause, "stderr", b"").decode(errors="replace").strip().rpartition("\n")[2]
            log.warning("%s runs in full precision, which is slower: %s", self._files.name, said or cause)
            self._session = _open(self._graph())

    def _graph(self) -> Path | bytes:
        files = self._files
        if self._weights != CHECKPOINT:
            return self._parts[_ONNX]
        from esfusion.models import bert

        # The config comes first, so that an unusable model is refused before its weights are downloaded.
        return bert.build(bert.read_bert_config(files.get("config.json")), files.get(CHECKPOINT))

    @functools.cached_property
    def _parts(self) -> dict[str, Path]:
        """Returns an ONNX graph's files by name. A large one keeps its weights apart."""
        folder, own = posixpath.split(self._weights)
        tensors = onnx.load(self._files.get(self._weights), load_external_data=False).graph.initializer
        names = {entry.value for each in tensors for entry in each.external_data if entry.key == "location"}
        return {name: self._files.get(posixpath.join(folder, name)) for name in (own, *names)}

    def _folder_for_8_bits(self) -> Path:
        """Quantizing takes seconds, so its result is kept with the downloads."""
        parts = {CHECKPOINT: self._files.get(CHECKPOINT)} if self._weights == CHECKPOINT else self._parts
        about = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for _, file in sorted(parts.items())]
        name = hashlib.sha256(f"{about} {onnxruntime.__version__}".encode()).hexdigest()
        return Path(huggingface_hub.cached_assets_path("esfusion", "8-bit"), name)

    def _quantize(self, folder: Path) -> None:
        """Writes the graph with 8-bit weights by channel."""
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            # The quantizer writes beside its input, and refuses links, which the hub's cache is made of.
            if isinstance(graph := self._graph(), bytes):
                Path(draft, _ONNX).write_bytes(graph)
            else:
                for name, file in self._parts.items():
                    shutil.copyfile(file, Path(draft, Path(name).name))
            del graph
            Path(draft, "8-bit").mkdir()
            subprocess.run([sys.executable, "-c", _QUANTIZE], cwd=draft, capture_output=True, check=True)
            for file in Path(draft, "8-bit").iterdir():  # the quantizer keeps its weights from other users
                shutil.copymode(Path(draft, _ONNX), file)
            with suppress(OSError):  # another process was faster
                Path(draft, "8-bit").rename(folder)


def _open(graph: Path | bytes, gpus: Sequence[str] = ()) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # so it has no threads of its own, and outlives a fork
    return onnxruntime.InferenceSession(graph, options, [*gpus, _CPU])


def on_all_cores(work: Callable[[str], T], texts: Sequence[str], time_left: TimeLeft) -> list[T]:
    """Returns each text's result, in order. It uses no executor, whose threads would hold up the program's exit."""
    waiting, results, errors = iter(list(enumerate(texts))), dict[int, T](), list[Exception]()

    def take_texts() -> None:
        try:
            for place, text in waiting:
                time_left()
                results[place] = work(text)
        except Exception as error:
            errors.append(error)

    others = [threading.Thread(target=take_texts, daemon=True) for _ in range(min(CORES, len(texts)) - 1)]
    for thread in others:
        thread.start()
    try:
        take_texts()
    finally:
        list(waiting)  # after Ctrl-C, the others stop too
        for thread in others:
            thread.join()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(texts))]
