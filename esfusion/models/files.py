"""A local model's files, on the Hugging Face hub or in a folder."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from esfusion.errors import EsfusionError, MissingExtra, needs_extra

with needs_extra("embed"):
    import huggingface_hub
    from tokenizers import CompiledTokenizer, Tokenizer, Truncation

# Far more than a token covers. Cutting a text by it saves tokenizing a whole book to read its first page.
CHARACTERS_PER_TOKEN = 32
CHECKPOINT = "model.safetensors"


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
