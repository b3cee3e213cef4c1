"""The passages of a search's hits: for the caller as `_passages` and `passages`, and for a reranker to read."""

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
from esfusion.search.session import Job, LearntQuirk, Session, SubSearch
from esfusion.vectors.index import Entry, entry_of
from esfusion.wire import Json, Plan, Refused

_AT_ONCE = 25  # documents, each with all its vectors
_FOR_MERGING = 3  # times as many passages as are wanted are taken from each hit


def passages_in(
    session: Session, hits: Sequence[Json], most: int, may_show: Callable[[str], bool] = lambda field: True
) -> Plan[list[tuple[str, list[Json]]]]:
    """Returns the title of each of these whole documents, and its passages that answer the search best."""
    from esfusion.vectors.best_passages import best_passages, cut_of  # which load NumPy

    search, rule, cuts = session.job.search, session.job.text_rule, []
    assert rule
    given = next((query_vector(leg.query) for leg in search.legs if rule.vector_field in leg.vector_fields), None)
    vector = session.vectors.numbers_of(given)
    vector = vector if vector and all(isinstance(each, int | float) for each in vector) else None
    for start in range(0, len(hits), _AT_ONCE):
        part, entries = hits[start : start + _AT_ONCE], dict[str, list[Entry]]()
        if index := session.job.index.vector_indices.get(rule.vector_field):
            with suppress(Refused, EsfusionError):  # the words alone then pick them
                ids = {hit["_id"] for hit in part if "_id" in hit}
                entries = yield from entries_of(session, index, ids, ("vector", "passages", "details"))
        for hit in part:
            source = hit.get("_source") or {}
            cuts.append(cut_of(rule, source, entry_of(source, entries.get(hit.get("_id", ""), ())), may_show))
    scores = [score if isinstance(score := hit.get("_score"), int | float) else 0.0 for hit in hits]
    best = best_passages(cuts, scores, search.text.words if search.text else "", vector, most)
    return [(cut.title, own) for cut, own in zip(cuts, best, strict=True)]


def may_show_in(job: Job) -> Callable[[str], bool]:
    searched = _searched_fields(job.search)
    return lambda field: job.view.shows_field(field, searched)


def with_passages(session: Session, response: Json, wanted: int) -> Plan[Json]:
    """Gives each hit its `_passages`, and the response the `wanted` best of all.

    Hits that a reranker has read bring theirs. The passages of the others come behind those, as their hits do.
    """
    rule, hits = session.job.text_rule, response["hits"]["hits"]
    assert rule
    assert rule.passages
    unread = yield from _read_whole(session, [hit for hit in hits if "_passages" not in hit])
    most = max(rule.passages.per_hit, _FOR_MERGING * wanted)
    found = (own for _, own in (yield from passages_in(session, unread, most, may_show_in(session.job))))
    reranked = [hit for hit in hits if "_passages" in hit]
    lowest = min((each["score"] for hit in reranked for each in hit["_passages"]), default=None)
    found = found if lowest is None else ([each | {"score": lowest} for each in own] for own in found)
    hits = [hit if "_passages" in hit else hit | {"_passages": next(found)} for hit in hits]
    best = {"passages": _best_of_all(reranked or hits, wanted, 2 * rule.passages.characters)} if wanted else {}
    hits = [hit | {"_passages": hit["_passages"][: rule.passages.per_hit]} for hit in hits]
    return response | {"hits": response["hits"] | {"hits": hits}} | best


def _best_of_all(hits: Sequence[Json], wanted: int, longest: int) -> list[Json]:
    """Returns the best passages, with those that overlap merged into one of up to `longest` characters."""
    chosen: list[tuple[int, Json]] = []
    pool = ((place, each) for place, hit in enumerate(hits) for each in hit["_passages"])
    for place, new in sorted(pool, key=lambda pair: -pair[1]["score"]):
        beside = [each for at, each in chosen if at == place and each["field"] == new["field"]]
        overlapping = [each for each in beside if each["start"] < new["end"] and new["start"] < each["end"]]
        if not overlapping and len(chosen) == wanted:
            break
        bounds = [each[end] for each in (new, *overlapping) for end in ("start", "end")]
        if overlapping and max(bounds) - min(bounds) > longest:
            continue
        for old in overlapping:
            chosen.remove((place, old))
            first, last = sorted((old, new), key=lambda each: each["start"])
            text, score = first["text"] + last["text"][first["end"] - last["start"] :], max(old["score"], new["score"])
            new = first | {"text": text, "end": first["start"] + len(text), "score": score}
        chosen.append((place, new))
    chosen.sort(key=lambda pair: -pair[1]["score"])
    return [{name: hits[place].get(name) for name in ("_index", "_id")} | each for place, each in chosen]


def _read_whole(session: Session, hits: list[Json]) -> Plan[list[Json]]:
    """Returns the hits with their whole sources, which are read as any trip reads them, under the caller's filters.

    One may have changed since it was found, so the text that a hit shows itself comes first.
    """
    job, readable, done = session.job, Candidates(BY_ID_ALONE, [], _filters(session)), []
    if job.index.vector_indices and job.view.source is True and all("_source" in hit for hit in hits):
        return [hit | {"_source": _merged({}, hit["_source"])} for hit in hits]
    for start in range(0, len(hits), _AT_ONCE):
        part, stored = hits[start : start + _AT_ONCE], {}
        body = readable.search_for(job, [BY_ID_ALONE.key(hit) for hit in part if "_id" in hit])
        body["_source"] = job.index.engine.whole_source({})
        with suppress(LearntQuirk):
            (reply,) = yield from session.send([SubSearch(body, {}, "caller")])
            stored = BY_ID_ALONE.by_key(reply.body["hits"]["hits"] if reply.ok else [])
        for hit in part:
            read = stored.get(BY_ID_ALONE.key(hit), {}) if "_id" in hit else {}
            done.append(hit | {"_source": _merged(read.get("_source", {}), hit.get("_source", {}))})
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
