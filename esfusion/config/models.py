"""A reranker's settings: where its scores come from, and how long to wait for them."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from esfusion import checks
from esfusion.errors import SettingError

ScoreFunction: TypeAlias = Callable[[str, list[str]], Iterable[float]]

TIMEOUT = 5.0
_URL_HINTS = ("http://127.0.0.1:8080/rerank", "a key goes in `api_key`")
# The first of these keys that is given decides the kind of reranker, and with it the other settings.
_KINDS = {"url": ("model", "api_key", "format"), "function": (), "model": ()}
SETTINGS = (*_KINDS, "api_key", "format", "timeout")


@dataclass(frozen=True, slots=True)
class RerankerSpec:
    name: str = "reranker"  # for messages
    model: str | None = None  # a local cross-encoder, or with `url` the service's name for its model
    url: str | None = None
    format: str = "cohere"
    api_key: str | None = field(default=None, repr=False)
    function: str | ScoreFunction | None = field(default=None, repr=False)  # a partial's repr can hold a key
    timeout: float = TIMEOUT


def read_reranker(settings: Any, path: checks.Path) -> RerankerSpec:
    """The last part of `path` becomes the reranker's name."""
    if not isinstance(settings, Mapping):  # not shown, since it may hold a key
        raise SettingError(path, "must be an object with one of `model`, `url` and `function`")
    given = {key: value for key, value in checks.mapping(settings, path, SETTINGS).items() if value is not None}
    kind = next((key for key in _KINDS if key in given), None)
    if kind is None:
        raise SettingError(path, "needs one of `model` (a local cross-encoder), `url` (a service) and `function`")
    valid = (kind, *_KINDS[kind], "timeout")
    for key in given:
        if key not in valid:
            raise SettingError((*path, key), f"does not go with `{kind}`; valid settings: {', '.join(valid)}")
    return RerankerSpec(
        name=str(path[-1]) if path else "reranker",
        model=checks.text(given["model"], (*path, "model")) if "model" in given else None,
        url=checks.url(given["url"], (*path, "url"), *_URL_HINTS) if "url" in given else None,
        format=checks.one_of(given.get("format", "cohere"), (*path, "format"), ("cohere", "tei")),
        api_key=_api_key(given.get("api_key", ""), (*path, "api_key")),
        function=_function(given["function"], (*path, "function")) if "function" in given else None,
        timeout=checks.number(given.get("timeout", TIMEOUT), (*path, "timeout"), 0.001, 600),
    )


def _api_key(value: Any, path: checks.Path) -> str | None:
    # A key read from a file ends in a line break, and `${KEY:-}` gives an empty one.
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]*", value.strip()):
        raise SettingError(path, "must be ASCII text without spaces; put a number in quotes")
    return value.strip() or None


def _function(value: Any, path: checks.Path) -> str | ScoreFunction:
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
        return value
    if not callable(value):
        raise SettingError(path, f'must be "package.module:name" or a Python callable, not {checks.shown(value)}')
    function: ScoreFunction = value
    # A bound method is hashable even if its object is not.
    return function if isinstance(function, Hashable) else value.__call__
