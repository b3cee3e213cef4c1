"""The text that a lexical query looks for, and where."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from esfusion.syntax.queries import clause
from esfusion.syntax.tree import as_list

_ON_ONE_FIELD = ("match", "match_phrase", "match_phrase_prefix", "match_bool_prefix")
_ON_FIELDS = ("multi_match", "combined_fields", "query_string", "simple_query_string")
_MOST_FIELDS = 256  # each is looked for in each of the best hits
_SCORING = {
    "bool": ("must", "should"),
    "boosting": ("positive",),
    "dis_max": ("queries",),
    **dict.fromkeys(("function_score", "script_score", "nested"), ("query",)),
}


class Words(NamedTuple):
    text: str
    fields: list[str]  # names or patterns; none if the index's defaults are searched


def words_of(*queries: Any) -> Words | None:
    """Returns the first text that these queries score by, with every field in which they look for it."""
    found = list(_scored_words(list(queries)))
    if not found:
        return None
    fields = (field for each in found if each.text == found[0].text for field in each.fields)
    return Words(found[0].text, list(dict.fromkeys(fields))[:_MOST_FIELDS])


def _scored_words(queries: Any) -> Iterator[Words]:
    for query in as_list(queries):
        kind, spec = clause(query)
        if kind in _ON_ONE_FIELD and len(spec) == 1:
            ((field, value),) = spec.items()
            yield Words(str(value.get("query") if isinstance(value, dict) else value), [field])
        elif kind in _ON_FIELDS:
            fields = as_list(spec.get("fields", spec.get("default_field")))
            yield Words(str(spec.get("query")), [str(field).partition("^")[0] for field in fields])
        for place in _SCORING.get(kind, ()):
            yield from _scored_words(spec.get(place))
