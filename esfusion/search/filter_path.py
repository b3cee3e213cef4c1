"""The `filter_path` parameter. A fused response is built here, so the cluster cannot filter it."""

import re
from fnmatch import fnmatchcase
from typing import Any

from esfusion.wire import Json, dumps, loads

_Path = tuple[str, ...]
_GONE = object()


def filtered(response: Json, filter_path: str) -> Json:
    paths = [path.strip() for path in filter_path.split(",") if path.strip()]
    kept = loads(dumps(response))  # a driver may have left sources as bytes
    if excluded := {_steps(path[1:]) for path in paths if path.startswith("-")}:
        kept = _sift(kept, excluded, keep=False)
    if included := {_steps(path) for path in paths if not path.startswith("-")}:
        kept = _sift(kept, included, keep=True)
    return kept if isinstance(kept, dict) else {}


def _steps(path: str) -> _Path:
    return tuple(step.replace("\\.", ".") for step in re.split(r"(?<!\\)\.", path))


def _matches(pattern: str, key: str) -> bool:
    return fnmatchcase(key, re.sub(r"([\[?])", r"[\1]", pattern))  # only * is special


def _after(path: _Path, key: str) -> set[_Path]:
    """What is left of a path once it has passed this key."""
    if path[0] != "**":
        return {path[1:]} if _matches(path[0], key) else set()
    return {path} | (_after(path[1:], key) if path[1:] else {()})


def _sift(value: Any, paths: set[_Path], keep: bool) -> Any:
    if () in paths:
        return value if keep else _GONE
    if not paths or not value or not isinstance(value, dict | list):
        return _GONE if keep else value
    if isinstance(value, list):
        return [item for each in value if (item := _sift(each, paths, keep)) is not _GONE] or _GONE
    inner = (
        (key, _sift(each, {rest for path in paths for rest in _after(path, key)}, keep)) for key, each in value.items()
    )
    return {key: item for key, item in inner if item is not _GONE} or _GONE
