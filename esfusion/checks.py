"""Checks of single settings. Each returns the value, or raises an error that names the key and the fix."""

import math
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any
from urllib.parse import urlsplit

from esfusion.errors import SettingError, choices

Path = tuple[str | int, ...]


def shown(value: object) -> str:
    """Describes a value for an error. What a list or an object holds is left out: it may be a password, or huge."""
    if isinstance(value, Collection) and not isinstance(value, str | bytes) and len(value):
        return "an object" if isinstance(value, Mapping) else "a list"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def number(value: Any, path: Path, low: float = 0, high: float = 1e30) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        span = f" from {low:g} to {high:g}"
        if low <= -1e30:
            span = ""
        elif high >= 1e30:
            span = f" of at least {low:g}"
        raise SettingError(path, f"must be a finite number{span}, not {shown(value)}")
    return float(value)


def whole(value: Any, path: Path, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise SettingError(path, f"must be a whole number {span}, not {shown(value)}")
    return int(value)


def flag(value: Any, path: Path) -> bool:
    if not isinstance(value, bool):
        raise SettingError(path, f"must be true or false, not {shown(value)}")
    return value


def text(value: Any, path: Path) -> str:
    if not isinstance(value, str) or not value:
        raise SettingError(path, f"must be text, not {shown(value)}")
    return value


def url(value: Any, path: Path, example: str, about_credentials: str, may_have_query: bool = False) -> str:
    """Checks an HTTP address. The value is never shown, since it may hold a password."""
    try:
        parts = urlsplit(value if isinstance(value, str) else "")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SettingError(path, f"must be a URL such as {example}")
    if parts.username is not None and may_have_query:
        raise SettingError(path, f"must hold neither a user nor a password; {about_credentials}")
    if parts.username is not None or (parts.query and not may_have_query):
        raise SettingError(path, f"must hold neither credentials nor a query string; {about_credentials}")
    return parts.geturl()


def one_of(value: Any, path: Path, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise SettingError(path, f"unknown value {shown(value)}; {choices(value, valid)}")
    return value


def listed(value: Any, path: Path) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise SettingError(path, f"must be a list, not {shown(value)}")
    return list(value)


def mapping(value: Any, path: Path, keys: Collection[str] | None = None) -> Mapping[str, Any]:
    """Checks that a value is an object. With `keys`, it may hold no others."""
    if not isinstance(value, Mapping):
        raise SettingError(path, f"must be an object of keys and values, not {shown(value)}")
    if keys is None:
        return value
    for key in value:
        if key not in keys:
            # With no space after its colon, YAML reads a password as a part of its key.
            name = re.sub(r"(?s)([:\s]).+", r"\1...", key) if isinstance(key, str) else key
            raise SettingError((*path, name), f"unknown setting; {choices(key, keys)}")
    return value
