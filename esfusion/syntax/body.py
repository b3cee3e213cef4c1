"""Reads a request body as the engines do: they allow comments, and refuse a key that is given twice."""

import json
import re
from itertools import chain
from typing import Any

from esfusion.errors import EsfusionError
from esfusion.wire import dumps, loads

_TEXT_OR_COMMENT = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|/\*.*?(?:\*/|\Z)|//[^\n]*', re.DOTALL)


def parse_body(raw: bytes) -> tuple[Any, bytes]:
    """Returns the value, and the JSON that it came from. Raises ValueError or RecursionError if there is none."""
    try:
        return loads(raw) if raw.strip() else {}, raw
    except ValueError:
        plain = _TEXT_OR_COMMENT.sub(lambda match: match[1] or b" ", raw)
        return loads(plain), plain


def nests_deeper(value: Any, raw: bytes, most: int) -> bool:
    """Tells whether a value, parsed from `raw`, has more than this many levels."""
    if raw.count(b"{") + raw.count(b"[") <= most:
        return False
    level = [value]
    for _ in range(most):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inside if isinstance(each, dict | list)]):
            return False
    return True


def refuse_repeated_keys(value: Any, raw: bytes) -> None:
    """Raises if an object has a key twice. The parser keeps only the last, which could lose a filter."""
    if raw.count(b":") != dumps(value).count(b":"):  # then it is worth the slower parser
        json.loads(raw, object_pairs_hook=_distinct)


def _distinct(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise EsfusionError(f"Duplicate field '{key}'", kind="x_content_parse_exception")
        seen.add(key)
