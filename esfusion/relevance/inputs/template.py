"""A search body with places for a query. The places are filled after parsing, so text cannot become JSON."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from esfusion.corpus.files import bad_line, read_text, refuse_decimal_commas
from esfusion.errors import EsfusionError, choices
from esfusion.wire import dumps

_PLACE = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
# These two queries read their text as a language. Nothing escapes < and > there.
_PARSED = (("query_string", "query"), ("simple_query_string", "query"))
_OPERATOR = re.compile(r'[-+=&|!(){}\[\]^"~*?:\\/]|\b(?=(?:AND|OR|NOT)\b)')
_CODE = (("script",), ("script", "source"), ("script", "inline"), ("wrapper", "query"))


def read_json(path: Path, hint: str = "") -> Any:
    text = read_text(path)
    refuse_decimal_commas(path, text)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise bad_line(path, error.lineno, f"not valid JSON: {error.msg}{hint}") from error


def places(template: Any) -> set[str]:
    return set(_PLACE.findall(dumps(template).decode()))


def fill(template: Any, values: Mapping[str, Any], keys: tuple[str, ...] = ()) -> Any:
    """Returns a copy with each `{{name}}` replaced. A string that is only a place takes the value's own type."""
    if isinstance(template, dict):
        return {key: fill(inner, values, (*keys[-1:], key)) for key, inner in template.items()}
    if isinstance(template, list):
        return [fill(inner, values, keys) for inner in template]
    if not isinstance(template, str):
        return template

    def value_of(place: re.Match[str]) -> Any:
        if place[1] not in values:
            raise EsfusionError(f"the template has no value for {place[0]}; {choices(place[1], values)}")
        if keys in _CODE or keys[-1:] in _CODE:
            raise EsfusionError(f"{place[0]} would run as code in [{'.'.join(keys)}]. Pass it in a script's `params`")
        value = values[place[1]]
        if keys in _PARSED and isinstance(value, str):
            return _OPERATOR.sub(r"\\\g<0>", re.sub("[<>]", " ", value))
        return value

    whole = _PLACE.fullmatch(template)
    return value_of(whole) if whole else _PLACE.sub(lambda place: str(value_of(place)), template)
