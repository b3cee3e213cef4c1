"""Parses a search response, but leaves each hit's `_source` as bytes.

The caller then gets its documents digit for digit, and no time goes on vectors that nobody reads.
"""

from collections.abc import Callable
from typing import Any, TypedDict

from msgspec import Raw
from msgspec.json import Decoder

from esfusion.wire import NDJSON, Json, Request, loads


class _Hits(TypedDict, total=False):
    total: Any
    max_score: Any
    hits: list[dict[str, Raw]]


class _Many(TypedDict, total=False):
    responses: list[dict[str, Raw]]


_hits, _one, _many = Decoder(_Hits).decode, Decoder(dict[str, Raw]).decode, Decoder(_Many).decode


def _response(parts: dict[str, Raw]) -> Json:
    response = {key: _hits(raw) if key == "hits" else loads(raw) for key, raw in parts.items()}
    for hit in response.get("hits", {}).get("hits", ()):
        hit.update({key: loads(raw) for key, raw in hit.items() if key not in ("_source", "inner_hits")})
    return response


def _loads_search(data: bytes) -> Any:
    try:
        return _response(_one(data))
    except ValueError:
        return loads(data)


def _loads_msearch(data: bytes) -> Any:
    try:
        return {"responses": [_response(parts) for parts in _many(data)["responses"]]}
    except (ValueError, KeyError):
        return loads(data)


def parser_for(request: Request) -> Callable[[bytes], Any]:
    if not request.opaque_sources:
        return loads
    return _loads_msearch if request.media_type == NDJSON else _loads_search
