"""Reads and edits a document by dotted paths. What is not edited stays as the bytes that it came as."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from esfusion.engines.source import values_at
from esfusion.responses import members
from esfusion.wire import Json, dumps, loads

_NULL = Raw(b"null")


def parsed(value: Any) -> Any:
    return loads(value) if isinstance(value, Raw) else value


def as_object(value: Any) -> Json | None:
    """Returns the members of a value that is an object."""
    if isinstance(value, Raw):
        return members(value) if memoryview(value)[0] == ord("{") else None
    return value if isinstance(value, dict) else None


def keys_towards(source: Json, path: str) -> list[str]:
    """Returns the document's own keys that are this path, or lead to it."""
    if "." not in path:
        return [path] if path in source else []
    return [key for key in source if f"{path}.".startswith(f"{key}.")]


def text_at(source: Json, path: str) -> str:
    """Returns a field's text. The values of a list are joined by line breaks."""
    values = values_at({key: parsed(source[key]) for key in keys_towards(source, path)}, path)
    return "\n".join(str(value) for value in values if isinstance(value, str | int | float))


def get(source: Json, path: str) -> Any:
    """Returns the one value at a path, which may be unparsed, or None."""
    for key in keys_towards(source, path):
        value = source[key] if key == path else get(as_object(source[key]) or {}, path[len(key) + 1 :])
        if value is not None and not (isinstance(value, Raw) and value == _NULL):
            return value
    return None


def without(source: Json, path: str) -> Json:
    """Returns the document without the value at a path."""
    rest = dict(source)
    for key in keys_towards(source, path):
        if key == path:
            del rest[key]
        elif inner := as_object(source[key]):
            rest[key] = without(inner, path[len(key) + 1 :])
    return rest


def with_values(source: Json, values: Mapping[str, Any], *, keep_nulls: bool = False) -> Json:
    """Returns the document with these values at their paths. None removes a value, or with `keep_nulls` is written."""
    for path, value in values.items():
        source = without(source, path)
        if value is not None or keep_nulls:
            source = _with_value(source, path, value)
    return source


def _with_value(source: Json, path: str, value: Any) -> Json:
    name, dot, rest = path.partition(".")
    inner = as_object(source.get(name, {})) if dot else None
    if inner is None:  # the engines also take a dotted key, and that leaves a list or a null under `name` as it is
        return source | {path: value}
    return source | {name: _with_value(inner, rest, value)}


def merged(stored: Json, change: Json) -> Json:
    """Returns what a partial update makes of a document: objects are merged, and all else is replaced."""
    result = dict(stored)
    for key, value in change.items():
        old, new = as_object(stored.get(key)), as_object(value)
        result[key] = value if old is None or new is None else merged(old, new)
    return result


def as_line(source: Json) -> bytes:
    """Returns a document as a line of a bulk request. In JSON, a line break can stand only between values."""
    return dumps(source).replace(b"\n", b" ") + b"\n"
