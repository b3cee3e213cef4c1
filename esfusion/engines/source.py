"""Reads values from a hit's `_source`, which a driver may have left as bytes."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Raw

from esfusion.request.queries import as_list
from esfusion.wildcards import matches
from esfusion.wire import Json, loads

_MOST_LEVELS = 50  # the engines take 20 unless told otherwise
_ONE_VECTOR = re.compile(rb"\[\s*[-\d]")  # how a list of numbers begins
_QUOTE = ord('"')
_SPECIAL = re.compile(r"[*.\\]")


def values_at(value: Any, path: str) -> Iterator[Any]:
    """Yields the values at a dotted path, which a source may spell as one key or as objects inside objects.

    A list of numbers is one value.
    """
    if isinstance(value, Raw):
        try:
            value = loads(value)
        except ValueError:  # one beyond a float's range, which is no text or vector
            return
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        for item in value:
            yield from values_at(item, path)
    elif isinstance(value, dict) and path in value and "." not in path:
        yield from values_at(value[path], "")
    elif isinstance(value, dict):
        for key, item in value.items():
            if f"{path}.".startswith(f"{key}."):
                yield from values_at(item, path[len(key) + 1 :])
    elif value is not None and not path:
        yield value


def text_at(source: Json, path: str) -> str:
    """Returns a field's text, as it is embedded. The values of a list are joined by line breaks."""
    value = None if "." in path else source.get(path)
    if type(value) is Raw and memoryview(value)[0] == _QUOTE:  # as is usual
        return str(loads(value))
    return "\n".join(str(value) for value in values_at(source, path) if isinstance(value, str | int | float))


def vectors_at(source: Any, path: str) -> list[list[float]]:
    """Returns the vectors at a path. One that is written as Base64 or hex is left out."""
    return [value for value in values_at(source, path) if isinstance(value, list)]


def packed_vectors(sources: Mapping[Hashable, Json], path: str) -> dict[Hashable, bytes | None]:
    """Returns each document's vector as float32, or None if it has none.

    One that is still bytes never becomes a list of Python's floats, which would take twice as long.
    """
    import numpy as np  # these are slow to import
    import simdjson

    from esfusion.fusion.neighbours import packed

    parser: Any = simdjson.Parser()

    def read(source: Json) -> bytes | None:
        value = source.get(path)
        if not (isinstance(value, Raw) and _ONE_VECTOR.match(data := bytes(value))):
            return packed(vectors) if (vectors := vectors_at(source, path)) else None
        try:
            return np.frombuffer(parser.parse(data).as_buffer(of_type="d")).astype(np.float32).tobytes()
        except (ValueError, TypeError, RuntimeError):  # the engine took something in it for a number
            return None

    return {key: read(source) for key, source in sources.items()}


def text_keys(source: Json) -> list[str]:
    """Returns the top-level keys that hold one text."""
    return [key for key, value in source.items() if _is_text(value)]


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, Raw) and memoryview(value)[0] == _QUOTE)


def texts_in(source: Json, fields: Sequence[str]) -> list[str]:
    """Returns the text of these fields or patterns. A sub-field such as `title.english` has the text of its parent."""
    if len(fields) == 1 and _is_text(value := source.get(fields[0], ())):  # as is usual
        return [value if isinstance(value, str) else loads(value)]
    paths: list[str] = []
    for field in fields:
        paths += [key for key in source if matches(field, key)] if "*" in field else [field]
    texts = {}
    for path in paths:
        if len(path) > _MOST_LEVELS:
            path = ".".join(path.split(".", _MOST_LEVELS)[:_MOST_LEVELS])
        while not (found := list(values_at(source, path))) and "." in path:
            path = path.rpartition(".")[0]
        texts[path] = [value for value in found if isinstance(value, str)]
    return [text for found in texts.values() for text in found]


def narrowed(sources: Sequence[Json], wanted: Any) -> list[Json] | None:
    """Returns the sources under a `_source` filter of plain top-level names.

    Any other filter is the cluster's to apply.
    """
    spec = wanted if isinstance(wanted, dict) else {"includes": wanted}
    includes, excludes = as_list(spec.get("includes")), as_list(spec.get("excludes"))
    present = {name for source in sources for name in source}
    plain = all(isinstance(name, str) and not _SPECIAL.search(name) for name in (*includes, *excludes, *present))
    # A name that no source has may be a vector, which Elasticsearch can put back on request.
    if not plain or not spec.keys() <= {"includes", "excludes"} or not present.issuperset(includes):
        return None
    kept = set(includes or present).difference(excludes)
    return [{name: value for name, value in source.items() if name in kept} for source in sources]
