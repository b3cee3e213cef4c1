"""Reads documents' vectors from their sources into arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import simdjson
from msgspec import Raw

from esfusion.engines.documents import DocKey
from esfusion.engines.source import ONE_VECTOR, vectors_at
from esfusion.fusion.neighbours import packed
from esfusion.wire import Json


def packed_vectors(sources: Mapping[DocKey, Json], path: str) -> dict[DocKey, bytes | None]:
    """Returns each document's vector as float32, or None if it has none.

    One that is still bytes never becomes a list of Python's floats, which would take twice as long.
    """
    parser: Any = simdjson.Parser()

    def read(source: Json) -> bytes | None:
        value = source.get(path)
        if not (isinstance(value, Raw) and ONE_VECTOR.match(data := bytes(value))):
            return packed(vectors) if (vectors := vectors_at(source, path)) else None
        try:
            return np.frombuffer(parser.parse(data).as_buffer(of_type="d")).astype(np.float32).tobytes()
        except (ValueError, TypeError, RuntimeError):  # the engine took something in it for a number
            return None

    return {key: read(source) for key, source in sources.items()}
