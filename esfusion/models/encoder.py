"""Text into unit vectors, with a sentence-embedding model on this machine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from esfusion.config.models import MOST_TOKENS, EmbedderSpec
from esfusion.errors import needs_extra
from esfusion.models.base import TimeLeft
from esfusion.models.network import CHARACTERS_PER_TOKEN, CHECKPOINT, ModelFiles, Network, loading, on_all_cores

with needs_extra("embed"):
    import numpy as np
    from numpy.typing import NDArray
    from safetensors.numpy import load_file

Layer = Callable[[NDArray[np.float32]], Any]

# Where sentence-transformers cuts the MiniLM models, for a bare export of a model.
MAX_TOKENS = 256
_COUNTED_AT_ONCE = 512
_POOLED, _BY_TOKEN = "sentence_embedding", ("last_hidden_state", "token_embeddings")  # a graph's outputs
_POOLINGS: dict[str, Layer] = {
    "mean": lambda states: states.mean(axis=0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}
_STATED = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_ACTIVATIONS: dict[str, Layer] = {"Identity": lambda vector: vector, "Tanh": np.tanh}


class Encoder:
    """A model from the Hugging Face hub or a folder. It runs as its sentence-transformers files say, or not at all."""

    def __init__(self, spec: EmbedderSpec) -> None:
        files = ModelFiles(str(spec.model))
        self.name = files.name
        with loading("embedder", str(spec.model), "Xenova/all-MiniLM-L6-v2"):
            self._network = Network(files, _BY_TOKEN if spec.pooling else (_POOLED, *_BY_TOKEN))
            self._layers, self._pools_prompt = _layers(files, spec.pooling, self._network.output == _POOLED)
            self.query_prompt, self.document_prompt = _prompts(files)
            self._lowers = files.settings("sentence_bert_config.json").get("do_lower_case")
            self._tokens = tokens = spec.max_tokens or _stated_length(files)
            self._tokenizer, self._characters = files.tokenizer(tokens), CHARACTERS_PER_TOKEN * tokens
            self._counter = functools.cache(lambda: files.tokenizer(2 * tokens))  # enough to tell a longer text
            # A limit that the model cannot take fails here, and not on the first long text.
            if self._network.run(self._tokenizer.encode("a " * (spec.max_tokens or 1))).shape == (1,):
                raise ValueError("it gives a score and no vector; is it a reranker?")
            if spec.precision != "full":
                self._network.use_8_bits(self._vector)

    def encode(self, texts: Sequence[str], prefix: str, time_left: TimeLeft) -> list[NDArray[np.float32]]:
        """Each text starts with the prefix."""
        skipped = len(self._tokenizer.encode(prefix).ids) - 1 if prefix and not self._pools_prompt else 0
        return on_all_cores(lambda text: self._vector(text, skipped), texts, time_left)

    def _vector(self, text: str, skipped: int = 0) -> NDArray[np.float32]:
        text = text[: self._characters].strip()
        # A "[SEP]" in a text is text, and no signal to the model.
        tokens = self._tokenizer.encode(text.lower() if self._lowers else text, encode_special_tokens=True)
        states = self._network.run(tokens)[min(skipped, len(tokens.ids) - 1) :]
        return functools.reduce(lambda result, layer: layer(result), self._layers, states)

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


def _prompts(files: ModelFiles) -> tuple[str, str]:
    """Returns what goes before a query, and before a document."""
    settings = files.settings("config_sentence_transformers.json")
    prompts = {name: prompt for name, prompt in (settings.get("prompts") or {}).items() if prompt}
    usual = prompts.get(settings.get("default_prompt_name"), "")
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), usual)
    return prompts.get("query", usual), document


def _stated_length(files: ModelFiles) -> int:
    settings = files.settings("sentence_bert_config.json")
    if not (length := settings.get("max_seq_length")):
        most = files.settings("config.json").get("max_position_embeddings", MOST_TOKENS)
        length = min(files.settings("tokenizer_config.json").get("model_max_length", MAX_TOKENS), most)
    return int(min(length, MOST_TOKENS if settings or files.settings("modules.json") else MAX_TOKENS))


def _layers(files: ModelFiles, pooling: str | None, is_pooled: bool) -> tuple[list[Layer], bool]:
    """Returns the steps from the graph's output to a unit vector, and whether a prompt's tokens take part."""
    modules = [(each["type"].rpartition(".")[2], each["path"]) for each in files.settings("modules.json")]
    stated = files.settings(f"{dict(modules).get('Pooling', '1_Pooling')}/config.json")
    if is_pooled:  # the graph holds all of them
        return [_unit], True
    modes = [key.removeprefix("pooling_mode_") for key, on in stated.items() if key.startswith("pooling_mode_") and on]
    mode = pooling or "+".join(np.ravel(modes or stated.get("pooling_mode", "mean")))
    if (mode := _STATED.get(mode, mode)) not in _POOLINGS:
        raise ValueError(f"it pools by {mode}, and esfusion only by {', '.join(_POOLINGS)}")
    if unknown := [kind for kind, _ in modules if kind not in ("Transformer", "Pooling", "Dense", "Normalize")]:
        raise ValueError(f"its modules.json lists a {unknown[0]}, which esfusion cannot run")
    later = [(kind, path) for kind, path in modules if kind in ("Dense", "Normalize")]
    after = [_dense(files, path) if kind == "Dense" else _unit for kind, path in later]
    return [_POOLINGS[mode], *after, _unit], mode != "mean" or stated.get("include_prompt", True)


def _dense(files: ModelFiles, folder: str) -> Layer:
    settings, weights = files.settings(f"{folder}/config.json"), load_file(files.get(f"{folder}/{CHECKPOINT}"))
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    has_other_input = settings.get("module_input_name", _POOLED) != _POOLED
    if activation not in _ACTIVATIONS or settings.get("use_residual") or has_other_input:
        raise ValueError(f"its {folder} has a residual, another input or another activation than Tanh or Identity")
    return lambda vector: _ACTIVATIONS[activation](weights["linear.weight"] @ vector + weights.get("linear.bias", 0))


def _unit(vector: NDArray[np.float32]) -> Any:
    return vector / np.linalg.norm(vector)
