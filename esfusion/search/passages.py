"""The passages of a search's hits: for the caller as `_passages`, and for a reranker to read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw

from esfusion.engines.documents import BY_ID_ALONE, any_leg_allows
from esfusion.engines.mappings import parents_of
from esfusion.errors import EsfusionError
from esfusion.request.queries import all_of, any_of, find, query_vector, without_inner_hits
from esfusion.request.search import Search
from esfusion.responses import members
from esfusion.search.legs import Candidates, prepare_leg
from esfusion.search.neighbours import entries_of
from esfusion.search.session import LearntQuirk, Session, SubSearch
from esfusion.vectors.index import Entry, entry_of
from esfusion.wire import Json, Plan, Refused, VectorOf

_AT_ONCE = 25  # documents, each with all its vectors


def passages_in(
    session: Session, sources: Sequence[tuple[str, Json]], may_show: Callable[[str], bool] = lambda field: True
) -> Plan[list[list[Json]]]:
    """Returns the passages that answer the search best, for each of these ids and sources."""
    from esfusion.vectors.best_passages import best_passages, passages_of  # which load NumPy

    search, rule = session.job.search, session.job.text_rule
    assert rule
    vector = next((query_vector(leg.query) for leg in search.legs if rule.vector_field in leg.vector_fields), None)
    vector = session.vectors.of(vector.text) if isinstance(vector, VectorOf) else vector
    vector = vector if vector and all(isinstance(each, int | float) for each in vector) else None
    entries: dict[str, list[Entry]] = {}
    if index := session.job.index.vector_indices.get(rule.vector_field):
        with suppress(Refused, EsfusionError):  # the words alone then pick them
            entries = yield from entries_of(
                session, index, {id_ for id_, _ in sources}, ("vector", "passages", "details")
            )
    found = [passages_of(rule, source, entry_of(source, entries.get(id_, ()))) for id_, source in sources]
    words = search.text.words if search.text else ""
    return [best_passages(rule, [each for each in own if may_show(each.field)], words, vector) for own in found]


def with_passages(session: Session, hits: list[Json]) -> Plan[list[Json]]:
    """Returns the hits with `_passages`, which hold only text that this request could have been shown.

    The documents are read as any trip reads them, under the caller's filters. One may have changed since it was found,
    so the text that a hit shows itself comes first.
    """
    job, done = session.job, []
    readable, searched = Candidates(BY_ID_ALONE, [], _filters(session)), _searched_fields(job.search)
    for start in range(0, len(hits), _AT_ONCE):
        part, stored = hits[start : start + _AT_ONCE], {}
        body = readable.search_for(job, [BY_ID_ALONE.key(hit) for hit in part if "_id" in hit])
        with suppress(LearntQuirk):
            (reply,) = yield from session.send(
                [SubSearch(body | {"_source": job.index.engine.whole_source({})}, {}, "caller")]
            )
            stored = BY_ID_ALONE.by_key(reply.body["hits"]["hits"] if reply.ok else [])
        read = [stored.get(BY_ID_ALONE.key(hit), {}) if "_id" in hit else {} for hit in part]
        sources = [
            (hit.get("_id", ""), _merged(each.get("_source", {}), hit.get("_source", {})))
            for each, hit in zip(read, part, strict=True)
        ]
        found = yield from passages_in(session, sources, lambda field: job.view.shows_field(field, searched))
        done += [hit | {"_passages": passages} for hit, passages in zip(part, found, strict=True)]
    return done


def _merged(stored: Any, shown: Any) -> Any:
    """Returns a source with the values that a hit shows of it."""
    stored, shown = (
        members(each) if isinstance(each, Raw) and memoryview(each)[0] == ord("{") else each for each in (stored, shown)
    )
    if not (isinstance(stored, dict) and isinstance(shown, dict)):
        return shown
    return stored | {key: _merged(stored.get(key), value) for key, value in shown.items()}


def _filters(session: Session) -> list[Json]:
    """Returns filters that every hit of the request passes."""
    job, boosts = session.job, session.job.search.boosts
    legs = [*job.search.legs, *job.search.pinning_legs]
    allowed = any_leg_allows([prepare_leg(job, session.attempt, leg, 1).restrictions for leg in legs])
    if boosts:  # pins and alternatives match beside the legs
        allowed = [any_of([all_of(*allowed), boosts.around({"match_none": {}})])]
    return without_inner_hits([*allowed, *job.view.part("post_filter").values()])


def _searched_fields(search: Search) -> set[str]:
    """Returns the fields that the text is sought in by name, which the request could have shown by a highlight.

    It may match only some objects of a `nested` field, so none of those is among them.
    """
    nested = {str(each.get("path")) for each in find([leg.query for leg in search.legs], "nested")}
    fields = (field for field in (search.text.fields if search.text else ()) if nested.isdisjoint(parents_of(field)))
    return {name for field in fields for name in (field, field.rpartition(".")[0])}  # a sub-field has its parent's text
