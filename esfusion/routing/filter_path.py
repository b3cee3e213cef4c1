"""The `filter_path` parameter. A fused response is built here, so the cluster cannot filter it."""

import functools
import re
from collections.abc import Callable
from typing import Any

from esfusion.errors import EsfusionError
from esfusion.wildcards import matches
from esfusion.wire import Json, dumps, loads

_Path = tuple[str, ...]
_Paths = frozenset[_Path]
_GONE = object()
_MOST_STEPS = 256  # each may be held against each key of the response


def filtered(response: Json, filter_path: str) -> Json:
    """Returns what a `filter_path` leaves of a response."""
    if filter_path.count(",") + filter_path.count(".") >= _MOST_STEPS:
        raise EsfusionError(f"[filter_path] may hold at most {_MOST_STEPS} names in a fused search")
    paths = [path.strip() for path in filter_path.split(",") if path.strip()]
    kept = loads(dumps(response))  # a driver may have left sources as bytes
    after = functools.cache(_after)  # every hit has the same keys
    if excluded := frozenset(_steps(path[1:]) for path in paths if path.startswith("-")):
        kept = _sift(kept, excluded, after, keep=False)
    if included := frozenset(_steps(path) for path in paths if not path.startswith("-")):
        kept = _sift(kept, included, after, keep=True)
    return kept if isinstance(kept, dict) else {}


def _steps(path: str) -> _Path:
    """Splits a path at its unescaped dots, and drops repeated wildcards."""
    steps = [re.sub(r"\*{3,}", "*", step.replace("\\.", ".")) for step in re.split(r"(?<!\\)\.", path)]
    return tuple(step for at, step in enumerate(steps) if steps[at : at + 2] != ["**", "**"])


def _after(paths: _Paths, key: str) -> _Paths:
    """Returns what is left of the paths once they have passed this key."""
    left = set()
    for path in paths:
        if path[0] == "**":
            left.add(path)
            path = path[1:]
        if not path or matches(path[0], key):
            left.add(path[1:])
    return frozenset(left)


def _sift(value: Any, paths: _Paths, after: Callable[[_Paths, str], _Paths], keep: bool) -> Any:
    """Keeps only what the paths match, or else only the rest. Returns `_GONE` if nothing is left."""
    if () in paths:
        return value if keep else _GONE
    if not paths or not value or not isinstance(value, dict | list):
        return _GONE if keep else value
    if isinstance(value, list):
        return [item for each in value if (item := _sift(each, paths, after, keep)) is not _GONE] or _GONE
    kept = {}
    for key, each in value.items():
        if (item := _sift(each, after(paths, key), after, keep)) is not _GONE:
            kept[key] = item
    return kept or _GONE
