"""Reads documents' vectors from doc values, for where `_source` lacks them or holds them encoded."""

from esfusion.engines.dialect import Engine
from esfusion.engines.source import vectors_at
from esfusion.request.queries import find
from esfusion.wire import Json

_CHUNKS = "esfusion:chunks"
_MOST_CHUNKS = 100  # the engines' limit on inner hits


def asking_for_vectors(engine: Engine, search: Json, field: str, leg_query: Json) -> Json | None:
    """Returns the search with each hit's vectors asked for, or None if this version cannot give them."""
    asked = engine.vector_doc_value(field)
    if asked is None:
        return None
    paths = [each["path"] for each in find(leg_query, "nested") if field.startswith(f"{each.get('path')}.")]
    if not paths:
        return search | {"docvalue_fields": [*search.get("docvalue_fields", ()), asked]}
    inner_hits = {"name": _CHUNKS, "size": _MOST_CHUNKS, "_source": False, "docvalue_fields": [asked]}
    chunks = {"nested": {"path": paths[0], "query": {"match_all": {}}, "inner_hits": inner_hits}}
    # Inner hits need their parent's id, which is a stored field.
    kept = {key: value for key, value in search.items() if key != "stored_fields"}
    return kept | {"query": {"bool": {"filter": search["query"], "should": chunks}}, "_source": False}


def vectors_in(hit: Json, field: str) -> list[list[float]]:
    """Returns the vectors that such a search gave for one hit."""
    holders = hit["inner_hits"][_CHUNKS]["hits"]["hits"] if "inner_hits" in hit else [hit]
    return [vector for holder in holders for vector in vectors_at(holder.get("fields"), field)]
