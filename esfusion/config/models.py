"""The settings of rerankers, embedders and judges: where their numbers come from, and how long to wait for them."""

import json
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import parse_qs, urlsplit

from esfusion import checks
from esfusion.errors import SettingError

TIMEOUT = 5.0
# About 350 tokens of English or 500 of Chinese, which fits a service whose model takes 512.
MAX_BYTES = 1500
MOST_TOKENS = 8192
# The first of these keys that is given decides the kind of model, and with it the other settings.
_RERANKERS = {"url": ("model", "api_key", "format"), "function": (), "model": ("precision",)}
_JUDGES = {"url": ("model", "api_key", "options"), "function": ()}
_PREFIXES, _OPTIONS = ("query_prefix", "document_prefix"), ("query_options", "document_options")
_EMBEDDERS = {
    "url": ("model", "api_key", "dimensions", "max_bytes", *_PREFIXES, *_OPTIONS),
    "function": _PREFIXES,
    "model": ("pooling", "max_tokens", "precision", *_PREFIXES),
}


@dataclass(frozen=True, slots=True)
class ModelSpec:
    role: ClassVar[str]
    name: str = "reranker"  # for messages
    model: str | None = None  # a local model, or with `url` the service's name for its model
    url: str | None = field(default=None, repr=False)  # its query can hold a secret
    api_key: str | None = field(default=None, repr=False)
    function: str | Callable[..., Any] | None = field(default=None, repr=False)  # a partial's repr can hold a key
    timeout: float = TIMEOUT
    precision: str = field(default="auto", kw_only=True)  # of a local model: 8 bits if they pass a check

    @property
    def is_local(self) -> bool:
        return self.url is None and self.function is None


@dataclass(frozen=True, slots=True)
class RerankerSpec(ModelSpec):
    role = "reranker"
    format: str = "cohere"


@dataclass(frozen=True, slots=True)
class JudgeSpec(ModelSpec):
    role = "judge"
    timeout: float = 60.0
    options: str = '{"temperature": 0, "max_tokens": 16}'  # a JSON object, with further keys for a service's requests


@dataclass(frozen=True, slots=True)
class EmbedderSpec(ModelSpec):
    role = "embedder"
    query_prefix: str | None = None  # None in these four: as the model's files say
    document_prefix: str | None = None
    pooling: str | None = None
    max_tokens: int | None = None
    max_bytes: int = MAX_BYTES
    dimensions: int | None = None  # asks a service to shorten its vectors
    query_options: str | None = None  # a JSON object, with further keys for a service's requests
    document_options: str | None = None

    def share_of_bytes(self, document: str) -> float:
        """Returns how much of a service's `max_bytes` a text takes. Other embedders have no such limit."""
        room = max(1, self.max_bytes - len((self.document_prefix or "").encode()))
        return len(document.encode(errors="replace")) / room if self.url else 0.0


@dataclass(frozen=True, slots=True)
class Passages:
    """How a long text is cut up. A passage also stays within its model's limit."""

    characters: int = 1000
    overlap: int = 150  # characters
    per_hit: int = 3


def read_passages(value: Any, path: checks.Path) -> Passages | None:
    if not isinstance(value, Mapping):
        return Passages() if checks.flag(value, path) else None
    given, usual = checks.mapping(value, path, ("characters", "overlap", "per_hit")), Passages()
    characters = checks.whole(given.get("characters", usual.characters), (*path, "characters"), 20, 100_000)
    overlap = given.get("overlap", characters * usual.overlap // usual.characters)
    overlap = checks.whole(overlap, (*path, "overlap"), 0, characters // 2)
    per_hit = checks.whole(given.get("per_hit", usual.per_hit), (*path, "per_hit"), 1, 100)
    return Passages(characters, overlap, per_hit)


def read_reranker(settings: Any, path: checks.Path, folder: Path = Path()) -> RerankerSpec:
    """Reads one entry of `rerankers:`. The last part of `path` becomes its name."""
    given = _read(settings, path, folder, _RERANKERS, "http://127.0.0.1:8080/rerank")
    checks.one_of(given.get("format", "cohere"), (*path, "format"), ("cohere", "tei"))
    return RerankerSpec(str(path[-1]) if path else "reranker", **given)


def read_judge(settings: Any, path: checks.Path, folder: Path = Path()) -> JudgeSpec:
    given = _read(settings, path, folder, _JUDGES, "http://127.0.0.1:8080/v1/chat/completions")
    return JudgeSpec(checks.text(path[-1], path), **given)


def read_embedder(settings: Any, path: checks.Path, folder: Path = Path()) -> EmbedderSpec:
    given = _read(settings, path, folder, _EMBEDDERS, "http://127.0.0.1:8080/v1/embeddings")
    checks.one_of(given.get("pooling", "mean"), (*path, "pooling"), ("mean", "cls", "last"))
    checks.whole(given.get("max_tokens", 8), (*path, "max_tokens"), 8, MOST_TOKENS)
    checks.whole(given.get("max_bytes", 1), (*path, "max_bytes"), 1)
    checks.whole(given.get("dimensions", 1), (*path, "dimensions"), 1)
    for key in _PREFIXES:
        if given.get(key, "") != "":
            checks.text(given[key], (*path, key))
    return EmbedderSpec(checks.text(path[-1], path), **given)


def _read(
    settings: Any, path: checks.Path, folder: Path, kinds: Mapping[str, tuple[str, ...]], example: str
) -> dict[str, Any]:
    """Returns the settings that are given. Those that every model has are checked."""
    one_of = f"one of {'`model` (a local model), ' * ('model' in kinds)}`url` (a service) and `function`"
    if not isinstance(settings, Mapping):  # not shown, since it may hold a key
        raise SettingError(path, f"must be an object with {one_of}")
    keys = dict.fromkeys([*kinds, *(key for more in kinds.values() for key in more), "timeout"])
    given = {key: value for key, value in checks.mapping(settings, path, keys).items() if value is not None}
    kind = next((key for key in kinds if key in given), None)
    if kind is None:
        raise SettingError(path, f"needs {one_of}")
    valid = (kind, *kinds[kind], "timeout")
    for key in given:
        if key not in valid:
            raise SettingError((*path, key), f"does not go with `{kind}`; valid settings: {', '.join(valid)}")
    readers: dict[str, Callable[[Any, checks.Path], Any]] = {
        "model": checks.text,
        "url": lambda value, where: _url(value, where, example),
        "api_key": _api_key,
        "function": _function,
        "precision": lambda value, where: checks.one_of(value, where, ("auto", "full")),
        **dict.fromkeys((*_OPTIONS, "options"), _options),
        "timeout": lambda value, where: checks.number(value, where, 0.001, 600),
    }
    given |= {key: read(given[key], (*path, key)) for key, read in readers.items() if key in given}
    if kind == "model" and given["model"].startswith("."):
        given["model"] = str((folder / given["model"]).absolute())
    return given


def _url(value: Any, path: checks.Path, example: str) -> str:
    url = checks.url(value, path, example, "a key goes in `api_key`", may_have_query=True)
    if any(name.lower().endswith(("key", "token")) for name in parse_qs(urlsplit(url).query)):
        raise SettingError(path, "must hold neither credentials nor a key in its query; a key goes in `api_key`")
    return url


def _options(value: Any, path: checks.Path) -> str:
    if not isinstance(value, Mapping) or not value.keys().isdisjoint(("input", "model", "dimensions", "messages")):
        raise SettingError(path, "must be an object of further keys, without input, model, dimensions or messages")
    return json.dumps(value, sort_keys=True, default=str)


def _api_key(value: Any, path: checks.Path) -> str | None:
    # A key read from a file ends in a line break, and `${KEY:-}` gives an empty one.
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]*", value.strip()):
        raise SettingError(path, "must be ASCII text without spaces; put a number in quotes")
    return value.strip() or None


def _function(value: Any, path: checks.Path) -> str | Callable[..., Any]:
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
        return value
    if not callable(value):
        raise SettingError(path, f'must be "package.module:name" or a Python callable, not {checks.shown(value)}')
    function: Callable[..., Any] = value
    # A bound method is hashable even if its object is not.
    return function if isinstance(function, Hashable) else value.__call__
