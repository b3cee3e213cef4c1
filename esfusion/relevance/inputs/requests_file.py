"""Reads the user's own search bodies."""

from pathlib import Path

from esfusion.corpus.files import json_values, open_text, refuse_decimal_commas
from esfusion.errors import EsfusionError
from esfusion.request.parse import syntax_of
from esfusion.wire import Json


def read_requests(path: Path) -> list[Json]:
    """Reads one body, a list of them, or one after another as in JSON Lines. Each must be a hybrid search."""
    with open_text(path) as file:
        refuse_decimal_commas(path, file.read())
    bodies: list[Json] = []
    for line, value in json_values(path):
        for body in value if isinstance(value, list) else [value]:
            if not isinstance(body, dict) or not syntax_of(body, {}):
                raise EsfusionError(f"{path}, line {line}: request {len(bodies) + 1} is not a hybrid search body")
            bodies.append({key: value for key, value in body.items() if key != "fusion"})
    if not bodies:
        raise EsfusionError(f"{path} holds no requests")
    return bodies
