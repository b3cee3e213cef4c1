"""The passages of a search's hits: for the caller as `_passages`, and for a reranker to read."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from esfusion.engines.documents import BY_ID_ALONE, any_leg_allows
from esfusion.engines.mappings import parents_of
from esfusion.request.queries import all_of, any_of, find, query_vector, without_inner_hits
from esfusion.request.search import Search
from esfusion.search.legs import Candidates, prepare_leg
from esfusion.search.session import LearntQuirk, Session, SubSearch
from esfusion.vectors import paths
from esfusion.wire import Json, Plan, VectorOf

_AT_ONCE = 25  # documents, each with all its vectors


def passages_in(session: Session, source: Any, may_show: Callable[[str], bool] = lambda field: True) -> list[Json]:
    """Returns the passages of a document that answer the search best."""
    from esfusion.vectors.best_passages import best_passages  # which loads NumPy

    search, rule = session.job.search, session.job.text_rule
    assert rule
    vector = next((query_vector(leg.query) for leg in search.legs if rule.vector_field in leg.vector_fields), None)
    vector = session.vectors.of(vector.text) if isinstance(vector, VectorOf) else vector
    vector = vector if vector and all(isinstance(each, int | float) for each in vector) else None
    return best_passages(
        rule, paths.as_object(source) or {}, search.text.words if search.text else "", vector, may_show
    )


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
        for hit in part:
            read = stored.get(BY_ID_ALONE.key(hit), {}) if "_id" in hit else {}
            source = paths.merged(*(paths.as_object(each.get("_source")) or {} for each in (read, hit)))
            done.append(
                hit | {"_passages": passages_in(session, source, lambda field: job.view.shows_field(field, searched))}
            )
    return done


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
