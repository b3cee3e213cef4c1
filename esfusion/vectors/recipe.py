"""What a vector is made from, and the fingerprint that records this beside it.

Fingerprints are stored in users' documents, so every later release must read them. docs/vectors.md has the format.
If anything here changes what a digest is made of, every user pays for embedding their documents again.
"""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Raw

from esfusion.config.models import EmbedderSpec
from esfusion.config.settings import TextRule
from esfusion.vectors import paths
from esfusion.wire import Json

VERSION = "1"
SUFFIX = "_fingerprint"  # after the name of the vector's field
_WEIGHTS = ("model.onnx", "onnx/model.onnx", "model.safetensors")
_SAMPLED_BYTES = 2**20
_LOST = Raw(b"1")  # what OpenSearch 3 shows in the place of a vector that it cannot put back into `_source`


def digest(length: int, *parts: object) -> str:
    """Returns the first hexadecimal digits of the SHA-256 of the parts, as text joined by NUL. None is empty."""
    text = "\0".join("" if part is None else str(part) for part in parts)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


@functools.lru_cache(maxsize=64)
def model_prefix(spec: EmbedderSpec) -> str:
    """Returns how the fingerprints of all vectors begin that can be compared with this embedder's."""
    return f"{VERSION}:{digest(12, _model_name(spec), spec.pooling, spec.dimensions)}:"


def _model_name(spec: EmbedderSpec) -> str:
    """Names a model by what stays the same when it is renamed in the config, or moved to another machine."""
    if spec.url:
        return spec.model or spec.url.partition("?")[0]
    if isinstance(spec.function, str):
        return spec.function
    if spec.function and not spec.model:
        function = getattr(spec.function, "func", spec.function)  # of a partial
        return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__qualname__)}"
    for name in _WEIGHTS:
        if (file := Path(str(spec.model), name).expanduser()).is_file():
            with file.open("rb") as weights:
                weights.seek(file.stat().st_size // 2)
                return hashlib.sha256(weights.read(_SAMPLED_BYTES)).hexdigest()
    return str(spec.model)


@dataclass(frozen=True)
class Recipe:
    """How one vector field of one index is made."""

    rule: TextRule
    paths: tuple[str, ...]  # where `_source` holds the text that the rule's fields search
    dimensions: int | None = None  # as the mapping states them

    @property
    def field(self) -> str:
        return self.rule.stored_field

    @property
    def fingerprint_field(self) -> str:
        return self.field + SUFFIX

    @functools.cached_property
    def prefix(self) -> str:
        """How the fingerprints of all vectors begin that were made in this way, whatever their text."""
        spec, passages = self.rule.embedder, self.rule.passages
        limit = spec.max_bytes if spec.url else spec.max_tokens
        cutting = (passages.characters, passages.overlap, *self.paths) if passages else ()
        return f"{model_prefix(spec)}{digest(8, spec.document_prefix, limit, *cutting)}:"

    def texts(self, source: Json) -> list[str]:
        return [paths.text_at(source, path) for path in self.paths]

    def fingerprint(self, texts: list[str]) -> str:
        return self.prefix + text_digest(texts)

    def passage_key(self, text: str) -> str:
        """Returns what is stored with a passage, so that its vector can be used again."""
        return digest(24, model_prefix(self.rule.embedder), self.rule.embedder.document_prefix, text)

    def stored(self, source: Json) -> tuple[Any, Any]:
        """Returns a document's vector or passages, which may be unparsed, and its fingerprint. Either may be None."""
        vectors = paths.get(source, self.field)
        if isinstance(vectors, Raw) and vectors == _LOST:
            vectors = None
        return vectors, paths.parsed(paths.get(source, self.fingerprint_field))

    def values(self, vectors: Any, fingerprint: str | None) -> Json:
        """Returns the two fields by their paths."""
        return {self.field: vectors, self.fingerprint_field: fingerprint}

    def is_fresh(self, source: Json, texts: list[str]) -> bool:
        """Tells whether a document with these texts needs nothing. One without text needs no vector."""
        vectors, fingerprint = self.stored(source)
        if fingerprint is None:
            return not has_text(texts)
        return vectors is not None and fingerprint == self.fingerprint(texts)


def text_digest(texts: list[str]) -> str:
    return digest(32, *texts)


def has_text(texts: list[str]) -> bool:
    return any(text and not text.isspace() for text in texts)


def whole_text(texts: list[str]) -> str:
    """Returns what the model reads of a document that is not cut into passages."""
    return " ".join(text for text in texts if text)
