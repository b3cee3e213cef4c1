"""Parses a search response, but leaves what each hit's `_source` holds as bytes.

The caller then gets its documents digit for digit, and no time goes on vectors that nobody reads.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from msgspec import Raw
from msgspec.json import Decoder

from esfusion.request.body import parse_body
from esfusion.wire import NDJSON, OUTCOME_HEADER, Json, Reply, Request, loads

MEANING = "esfusion.meaning"  # among the `matched_queries` of a hit that no word matches


class _Hits(TypedDict, total=False):
    total: Any
    max_score: Any
    hits: list[dict[str, Raw]]


class _Many(TypedDict):
    responses: list[dict[str, Raw]]


class _Document(TypedDict, total=False):
    """All that esfusion's own searches ask of a hit. Knowing that, one pass is enough."""

    _index: str
    _id: str
    _version: int
    _seq_no: int
    _primary_term: int
    _score: float | None
    _routing: str
    _ignored: Any
    _size: int
    _source: dict[str, Raw]
    fields: Any
    sort: Any
    matched_queries: Any
    inner_hits: Any
    _explanation: Any


class _Documents(TypedDict, total=False):
    total: Any
    hits: list[_Document]


class _Found(TypedDict, total=False):
    took: int
    timed_out: bool
    _shards: Any
    hits: _Documents
    pit_id: str
    profile: Any
    error: Any
    status: int


class _ManyFound(_Found, total=False):
    responses: list[_Found]


_hits, _one, _many = Decoder(_Hits).decode, Decoder(dict[str, Raw]).decode, Decoder(_Many).decode
_NEXT_VALUE = re.compile(r"[^\s,:]")


def _or_plainly(parse: Callable[[bytes], Any]) -> Callable[[bytes], Any]:
    """Returns a parser that falls back on plain JSON for a reply of another shape."""

    def either(data: bytes) -> Any:
        try:
            return parse(data) or loads(data)
        except ValueError:
            return loads(data)

    return either


def _response(parts: dict[str, Raw]) -> Json:
    response = {key: _hits(raw) if key == "hits" else loads(raw) for key, raw in parts.items()}
    for hit in response.get("hits", {}).get("hits", ()):
        hit.update({key: loads(raw) for key, raw in hit.items() if key not in ("_source", "inner_hits")})
    return response


_loads_documents = _or_plainly(Decoder(_ManyFound).decode)
_loads_search = _or_plainly(lambda data: _response(_one(data)))
_loads_msearch = _or_plainly(lambda data: {"responses": list(map(_response, _many(data)["responses"]))})


def members(data: bytes | Raw) -> Json:
    """Returns an object's values by their keys, unparsed. Raises ValueError if it is no object."""
    try:
        return _one(data)
    except ValueError:
        parts = _parts(data)
        return {loads(key): value for key, value in zip(parts, parts, strict=True)}


def _parts(data: bytes | Raw) -> Iterator[Raw]:
    """Yields the keys and values in an object that holds comments, or half of a surrogate pair."""
    text = parse_body(bytes(data))[1].decode().strip()
    if not text.startswith("{"):
        raise ValueError("expected an object")
    end = 1
    while (found := _NEXT_VALUE.search(text, end)) and found.end() < len(text):
        _, end = json.JSONDecoder().raw_decode(text, found.start())
        yield Raw(text[found.start() : end].encode())


def with_source_opened(hit: Json) -> Json:
    """Returns a hit whose `_source` is an object, though its values may be bytes."""
    source = hit.get("_source")
    if not isinstance(source, Raw):
        return hit
    try:
        return hit | {"_source": _one(source)}
    except ValueError:
        return hit | {"_source": loads(source)}


def parser_for(request: Request) -> Callable[[bytes], Any]:
    if request.sources != "whole":
        return _loads_documents if request.sources else loads
    return _loads_msearch if request.media_type == NDJSON else _loads_search


def gap_in(response: Json, index: str = "the cluster") -> str | None:
    """Describes what a partial response lacks, or returns None if it is whole.

    It would otherwise pass for a poor ranking. A shard with no live copy is missing without counting as failed.
    """
    shards = response["_shards"]
    whole = shards["successful"] == shards["total"] and not shards["failed"] and not response["timed_out"]
    return None if whole else f"{index} answered only in part: {shards}"


def outcome_in(reply: Reply) -> tuple[str, str]:
    """Returns the two parts of a reply's header `X-Esfusion`, such as "degraded" and "embedder"."""
    kind, _, reason = (reply.headers or {}).get(OUTCOME_HEADER, "").partition("; reason=")
    return kind, reason
