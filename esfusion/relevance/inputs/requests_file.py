"""Reads the user's own search bodies."""

import json
from pathlib import Path

from esfusion.corpus.files import open_text, refuse_decimal_commas
from esfusion.errors import EsfusionError
from esfusion.syntax import syntax_of
from esfusion.wire import Json


def read_requests(path: Path) -> list[Json]:
    """Reads one body, a list of them, or one after another as in JSON Lines. Each must be a hybrid search."""
    with open_text(path) as file:
        text = file.read()
    refuse_decimal_commas(path, text)
    bodies: list[Json] = []
    decoder, end = json.JSONDecoder(), 0
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise EsfusionError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
        for body in value if isinstance(value, list) else [value]:
            if not isinstance(body, dict) or not syntax_of(body, {}):
                line = text.count("\n", 0, start) + 1
                raise EsfusionError(f"{path}, line {line}: request {len(bodies) + 1} is not a hybrid search body")
            bodies.append({key: value for key, value in body.items() if key != "fusion"})
    if not bodies:
        raise EsfusionError(f"{path} holds no requests")
    return bodies
