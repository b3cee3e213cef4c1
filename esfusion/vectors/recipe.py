"""What a vector is made from, and the hashes that record this.

They are stored in vector indices and in users' documents, so every later release must read them.
If anything here changes what a digest is made of, every user pays for embedding their documents again.
"""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from esfusion.config.models import EmbedderSpec
from esfusion.config.settings import VECTOR_INDICES, TextRule
from esfusion.engines.source import text_at, values_at
from esfusion.vectors.index import VectorIndex, digest, text_digest
from esfusion.wire import Json

VERSION = "1"
SUFFIX = "_fingerprint"  # after the name of the vector's field
_WEIGHTS = ("model.onnx", "onnx/model.onnx", "model.safetensors")
_SAMPLED_BYTES = 2**20
_MUST_END = {"style": "</style", "script": "</script", "!--": "-->"}
_LONGEST_TITLE = 200  # in characters
_TAG = re.compile(r"</[a-z][\w:-]*>|<(br|p|hr|li) ?/?>|<img\s|<!--", re.IGNORECASE)
# In the `meta` of a fingerprint's mapping, which a caller who may only search can read. Its value says whether the
# vectors are esfusion's alone, or shared with an application that had written some and so expects to see them.
MARK, OWN, SHARED = "esfusion", "own", "shared"

Texts = Mapping[str, str]  # of one document, by their paths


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

    @property
    def fingerprint_field(self) -> str:
        return self.rule.stored_field + SUFFIX

    @functools.cached_property
    def prefix(self) -> str:
        """How the fingerprints of all vectors begin that were made in this way, whatever their text."""
        spec, passages = self.rule.embedder, self.rule.passages
        limit = spec.max_bytes if spec.url else spec.max_tokens
        cutting = (passages.characters, passages.overlap, *self.paths) if passages else ()
        return f"{model_prefix(spec)}{digest(8, self._instructions, limit, *cutting)}:"

    @property
    def _instructions(self) -> str:
        return (self.rule.embedder.document_prefix or "") + (self.rule.embedder.document_options or "")

    def texts(self, source: Json) -> Texts:
        return {path: prose_at(source, path) for path in self.paths}

    def fingerprint(self, texts: Texts) -> str:
        return self.prefix + text_digest(texts.values())

    def passage_key(self, text: str) -> str:
        """Returns what is stored with a passage, so that its vector can be used again."""
        return digest(24, model_prefix(self.rule.embedder), self._instructions, text)

    def text_key(self, texts: Texts) -> str:
        """Returns what documents share if they can share their vectors."""
        return digest(32, self.prefix, *(texts.values() if self.rule.passages else [whole_text(texts)]))


def vector_index_of(rule: TextRule) -> VectorIndex:
    name = f"{VECTOR_INDICES}{rule.vector_index.name}-{model_prefix(rule.embedder)[2:10]}"
    return VectorIndex(f"{name}-passages" if rule.passages else name, has_passages=bool(rule.passages))


def prose_at(source: Json, path: str) -> str:
    return without_markup(text_at(source, path))


def without_markup(text: str) -> str:
    """Returns what a reader of HTML sees. Any other text stays as it is, though it may hold `a<b` or `List<T>`."""
    if "<" not in text or not _TAG.search(text) or _swallows_text(text.lower()):
        return text
    import html_text  # which is slow to import

    return str(html_text.extract_text(text.encode(errors="replace").decode()))


def _swallows_text(text: str) -> bool:
    """Tells whether something is left open, as in a ticket that speaks of `<style>`. A parser would drop the rest."""
    is_open = (text.rfind(f"<{start}") > text.rfind(end) for start, end in _MUST_END.items())
    return any(is_open) or bool(re.search("<[a-z]", text.rpartition(">")[2]))


def title_and_others(texts: Texts) -> tuple[str, Texts]:
    """Returns the short text, if any, that goes before each passage, and the texts that are cut into passages."""
    present = [path for path, text in texts.items() if text.strip()]
    short = [path for path in present if len(texts[path]) <= _LONGEST_TITLE]
    named = [path for path in short if "title" in path.lower() and len(present) > 1]
    title = next(iter(named or (short if len(short) < len(present) else ())), "")
    return texts.get(title, ""), {path: text for path, text in texts.items() if path != title}


def parts_in(rule: TextRule, source: Json) -> list[tuple[Any, ...]]:
    """Returns the path, start, end and key of each passage that a document holds itself."""
    names = ("field", "start", "end", "key") if rule.passages else ()
    return list(zip(*(values_at(source, f"{rule.stored_field}.{name}") for name in names), strict=False))


def titled(title: str, passage: str) -> str:
    """Returns what a model reads of a passage."""
    return f"{title}\n{passage}" if title else passage


def has_text(texts: Texts) -> bool:
    return any(text and not text.isspace() for text in texts.values())


def whole_text(texts: Texts) -> str:
    """Returns what the model reads of a document that is not cut into passages."""
    return " ".join(filter(None, texts.values()))
