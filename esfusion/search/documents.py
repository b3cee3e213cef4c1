"""The trips between the legs and the page: whole documents, their vectors, and scores that a leg did not return.

For those scores, the leg's own query is run on just the chosen documents. So they are the cluster's, whatever the
vectors' space, wherever they are kept and whoever made them, and the leg's filters and thresholds hold.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from msgspec import Raw

from esfusion.engines import knn
from esfusion.engines.dialect import Engine
from esfusion.engines.documents import DocKey
from esfusion.engines.source import packed_vectors, vectors_at
from esfusion.ranking.fuse import Completed, Missing
from esfusion.request.queries import any_of, at_least, find, joins, without_inner_hits
from esfusion.responses import with_source_opened
from esfusion.search.legs import Candidates, LegSpec, leg_report
from esfusion.search.neighbours import Neighbours, vectors_of
from esfusion.search.session import LARGE_FIELDS, Job, Session, SubSearch, hits_by_key, scored_hits
from esfusion.search.trips import Trips, why_not_scoring
from esfusion.wire import Json, Plan, Reply, dumps

_UNSEEN = "esfusion:unseen"
_LARGE_BYTES, _SAMPLE = 50_000, 5  # of a top-level field, in any of so many hits
_CHUNKS = "esfusion:chunks"
_MOST_CHUNKS = 100  # the engines' limit on inner hits


def read_documents(session: Session, candidates: Candidates, keys: Collection[DocKey]) -> Plan[Candidates]:
    """Returns the candidates with all the fields of these documents, fetching those that are not at hand."""
    if candidates.source is not True:
        candidates = replace(candidates, documents={}, source=True)
    replies = yield from session.send(_documents_search(session.job, candidates, keys))
    return _with_documents(session, candidates, keys, replies)


def read_more(
    session: Session, trips: Trips, candidates: Candidates, keys: Sequence[DocKey], missing: Missing, find_unseen: bool
) -> Plan[tuple[Candidates, dict[int, Completed]]]:
    """Fetches these documents and each leg's missing scores, in one round trip if any are not at hand.

    With `find_unseen`, each leg also tells which documents lack the field that it searches.
    """
    job, health, completed, asked = session.job, session.health, {}, {}
    for place, wanted in missing.items():
        leg, name = trips.children[place], job.search.names[trips.fusion.children[place]]
        if why := "it failed" if name in health.failed_legs else why_not_scoring(leg):
            health.not_completed[name] = why
        elif leg and leg.nearest and wanted:
            completed[place] = yield from Neighbours(session, leg).complete(wanted)
        elif leg and wanted:
            asked[place] = leg
        else:
            completed[place] = Completed()
    searches = [search_for_scores(job, candidates, leg, missing[place], find_unseen) for place, leg in asked.items()]
    replies = yield from session.send([*searches, *_documents_search(job, candidates, keys)], fail_apart=True)
    candidates = _with_documents(session, candidates, keys, replies[len(asked) :])
    for (place, leg), reply in zip(asked.items(), replies, strict=False):
        completed[place] = _completed(session, candidates, leg, reply)
    return candidates, completed


def _documents_search(job: Job, candidates: Candidates, keys: Collection[DocKey]) -> list[SubSearch]:
    unread = [key for key in keys if key not in candidates.documents]
    if not unread:
        return []
    body = candidates.search_for(job, unread) | candidates.naming.asks_stamps | {"track_total_hits": True}
    return [SubSearch(body if candidates.source is True else body | {"_source": candidates.source}, {}, "esfusion")]


def _with_documents(
    session: Session, candidates: Candidates, keys: Collection[DocKey], replies: Sequence[Reply]
) -> Candidates:
    for response in map(session.health.accept, replies):
        session.check_count(candidates.naming, response, sum(key not in candidates.documents for key in keys))
        hits = {key: with_source_opened(hit) for key, hit in hits_by_key(candidates.naming, response).items()}
        candidates = replace(candidates, documents={**candidates.documents, **hits})
    return candidates


def search_for_scores(
    job: Job, candidates: Candidates, leg: LegSpec, keys: Sequence[DocKey], find_unseen: bool
) -> SubSearch:
    chosen, query = candidates.naming.select(keys), without_inner_hits(leg.query)
    if leg.is_vector and not joins(query):
        query = job.index.engine.prefilter(knn.deepened(query, len(keys))[0], [chosen])
    either = [at_least(query, leg.min_score)]  # with the leg's own filters
    if find_unseen and not joins(query) and (seen := _has_searched_field(leg)):
        either.append({"bool": {"must_not": seen, "filter": candidates.allowed, "_name": _UNSEEN, "boost": 0}})
    body = candidates.search_for(job, keys) | job.view.part("indices_boost", "explain") | dict(candidates.naming.asks)
    body["query"] = {"bool": {"filter": chosen, "should": either, "minimum_should_match": 1}}
    return SubSearch(body, {"include_named_queries_score": None})


def _has_searched_field(spec: LegSpec) -> list[Json]:
    """Returns an `exists` query for each field that the leg searches."""
    fields = spec.leg.vector_fields if spec.is_vector else spec.leg.text.fields if spec.leg.text else []
    paths = dict.fromkeys(str(nested.get("path")) for nested in find(spec.query, "nested"))
    queries = []
    for name in fields:
        exists: Json = {"exists": {"field": name}}
        for path in paths:
            if name.startswith(f"{path}."):
                exists = {"nested": {"path": path, "query": exists}}
        queries.append(exists)
    return queries


def _completed(session: Session, candidates: Candidates, leg: LegSpec, reply: Reply) -> Completed:
    if not reply.ok:
        session.health.not_completed[leg.name] = reply.cause["reason"]
        if leg.only_rescores:  # so this was its one search
            session.report.legs = [*session.report.legs, leg_report(leg, [], set(), failed=True)]
            session.health.fail_leg(leg.name, reply)
        elif reply.status != 400:  # a query that cannot be completed always ranks the same way without it
            session.health.fail_part_of_leg(leg.name, reply)
        return Completed()
    hits = scored_hits(candidates.naming, session.health.accept(reply, leg.name))
    unseen = {key for key, hit in hits.items() if _UNSEEN in hit.get("matched_queries", ())}
    scores = {key: hit["_score"] or 0.0 for key, hit in hits.items() if key not in unseen}
    return Completed(scores, unseen, {key: hit["_explanation"] for key, hit in hits.items() if "_explanation" in hit})


def read_vectors(
    session: Session, candidates: Candidates, keys: Sequence[DocKey], field: str
) -> Plan[dict[DocKey, bytes | None]]:
    """Returns these fetched documents' vectors as float32. If their sources lack them, that takes a trip."""
    from esfusion.fusion.neighbours import packed  # NumPy is slow to import

    if index := session.job.index.vector_indices.get(field):
        return (yield from vectors_of(session, index, {key: candidates.source_of(key) for key in keys}))
    vectors = packed_vectors({key: candidates.source_of(key) for key in keys}, field)
    # What a leg found in this field has a vector for sure. If it found none of these, any of them may.
    leg = next((leg for leg in candidates.legs if leg.spec.dense_field == field), None)
    if any(vectors.values()) and all(vectors[key] for key in keys if not leg or key in leg.hits):
        return vectors
    search = candidates.search_for(session.job, keys) | dict(candidates.naming.asks)
    legs = any_of([leg.spec.query for leg in candidates.legs])  # which tell whether the field is nested
    asking = _asking_for_vectors(session.job.index.engine, search, field, legs)
    for reply in (yield from session.send([SubSearch(asking)] if asking else [])):
        if reply.ok:
            hits = hits_by_key(candidates.naming, session.health.accept(reply))
            vectors |= {key: packed(found) for key, hit in hits.items() if (found := _vectors_in(hit, field))}
        elif reply.status != 400 and "unsupported_operation" not in str(reply.body):  # or else it has no doc values
            session.health.fail_part_of_leg(leg.spec.name if leg else field, reply)
    return vectors


def note_large_fields(session: Session, sources: Mapping[DocKey, Json]) -> None:
    """Remembers very large fields, so that later searches which do not rank by them need not fetch them.

    The cluster copies a whole source out as it is stored, but must parse one to filter it, so others are read whole.
    """
    values = (each for source in list(sources.values())[:_SAMPLE] for each in source.items())
    large = {name for name, value in values if len(value if isinstance(value, Raw) else dumps(value)) > _LARGE_BYTES}
    if large := {name for name in large if "*" not in name} - session.attempt.large_fields:
        session.facts.put(LARGE_FIELDS, session.attempt.large_fields | large)


def _asking_for_vectors(engine: Engine, search: Json, field: str, leg_query: Json) -> Json | None:
    """Returns the search with each hit's vectors asked for from doc values, or None if this version has none."""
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


def _vectors_in(hit: Json, field: str) -> list[list[float]]:
    """Returns the vectors that such a search gave for one hit."""
    holders = hit["inner_hits"][_CHUNKS]["hits"]["hits"] if "inner_hits" in hit else [hit]
    return [vector for holder in holders for vector in vectors_at(holder.get("fields"), field)]
