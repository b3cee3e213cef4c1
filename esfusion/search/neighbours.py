"""A kNN leg whose vectors are in esfusion's own index, and whose documents are in the application's.

A neighbour exists only if the application's index returns it to this caller, under the leg's filters, with the text
that its vector stands for. The vector index knows only the rule's `filter_fields`, so it is asked again if too few
pass.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from esfusion.engines.documents import BY_ID, DocKey
from esfusion.engines.source import text_at
from esfusion.errors import EsfusionError, Unsupported
from esfusion.ranking import explain
from esfusion.ranking.fuse import Completed
from esfusion.request.queries import all_of, fields_in
from esfusion.search.session import Session, Starved, SubSearch
from esfusion.vectors.index import BEAM, MOST_HITS, Entry, VectorIndex, entries_search, entry_of
from esfusion.vectors.layout import on_columns
from esfusion.wire import Json, Plan, Refused, Reply, VectorOf

if TYPE_CHECKING:
    from esfusion.search.legs import LegSpec

_SPARE = 10  # entries, for those that are out of date
_UNDER_A_FILTER = 4  # times as many are asked for at first, if the vector index cannot apply it
_MOST_READ = 2000  # documents whose text is checked
_SHARING_AN_ID = 20  # documents or entries that a search has room for, on average
_ROOM = 1000  # for the entries of a few ids
_SAMPLE = 20  # of a lexical leg's hits, which tell whether vectors are missing
_EXPLANATION = "(1 + cosine) / 2, in the vector index"

ById = Mapping[str, Sequence[Entry]]


def entries_of(
    session: Session, index: VectorIndex, ids: Collection[str], fields: Sequence[str]
) -> Plan[dict[str, list[Entry]]]:
    """Returns each id's entries, with these fields."""
    (found,) = (yield from index.entries([_by_id(ids, fields)], session.preference)) if ids else [[]]
    return _grouped(found, ids)


def vectors_of(
    session: Session, index: VectorIndex, sources: Mapping[DocKey, Json]
) -> Plan[dict[DocKey, bytes | None]]:
    """Returns these documents' vectors as float32. The legs have usually brought them."""
    known = session.entries.setdefault(index.name, {})
    unread = [key for key in sources if key not in known]
    by_id = yield from entries_of(session, index, set(map(id_of, unread)), ["vector"])
    known |= {key: entry_of(sources[key], by_id[id_of(key)]) for key in unread}
    return {key: entry.vector().tobytes() if (entry := known[key]) else None for key in sources}


def _by_id(ids: Collection[str], fields: Sequence[str], filters: Sequence[Json] = ()) -> Json:
    return entries_search(all_of({"terms": {"id": list(ids)}}, *filters), max(_ROOM, _SHARING_AN_ID * len(ids)), fields)


def _grouped(entries: Sequence[Entry], ids: Collection[str] = ()) -> dict[str, list[Entry]]:
    grouped: dict[str, list[Entry]] = {id_: [] for id_ in ids}
    for entry in entries:
        grouped.setdefault(entry.id, []).append(entry)
    return grouped


class Neighbours:
    """Finds one leg's hits, and scores the documents that other legs found."""

    def __init__(self, session: Session, spec: "LegSpec") -> None:
        assert spec.nearest
        if spec.rescore or spec.sort[:1] not in ([], (), ["_score"]):
            raise Unsupported("rescore" if spec.rescore else "sort", "it would act on a leg in a vector index")
        self._session, self._spec, self._nearest = session, spec, spec.nearest
        self._index = index = session.job.index.vector_indices[spec.nearest.field]
        self._filters = [*spec.restrictions, *index.alias_filters]
        shadowed = {name for each in session.job.view.part("runtime_mappings", "derived").values() for name in each}
        self._columns = {name: column for name, column in index.columns.items() if name not in shadowed}
        self._scope = [found for each in self._filters if self._columns and (found := on_columns(each, self._columns))]
        self._read: dict[str, list[Json]] = {}  # the documents with each id that pass
        self._last = Reply(200, {})

    def search(self, lexical: Sequence[Json]) -> Plan[Reply]:
        """Returns the leg's hits as the reply to a search. `lexical` are the other legs' hits, best first."""
        yield from self._session.vectors.make()
        if isinstance(self._nearest.vector, VectorOf) and self._session.vectors.failure:
            return self._session.vectors.failure
        try:
            found = yield from self._find(lexical[:_SAMPLE])
        except Refused as refusal:
            return refusal.reply
        except EsfusionError as error:
            if error.status < 500:
                raise
            return Reply(error.status, error.body())
        hits = [self._scored(hit, entry) for hit, entry in found if self._keep(hit, entry)]
        hits = [hit for hit in hits if hit["_score"] >= (self._spec.min_score or 0)]
        return Reply(200, self._last.body | {"hits": {"hits": sorted(hits, key=lambda hit: -hit["_score"])}})

    def _find(self, lexical: Sequence[Json]) -> Plan[list[tuple[Json, Entry]]]:
        """Returns the nearest documents with their entries. It looks further for as long as too few pass."""
        session, k, scope, matching = self._session, self._spec.size, self._scope, None
        sample = lexical or (yield from self._sample())
        is_applied = not self._filters or (scope and fields_in(self._filters) <= self._columns.keys())
        self._beam = max(BEAM if is_applied else 2 * BEAM, self._nearest.beam)  # the same for each page of a search
        reach = self._first_reach = min(MOST_HITS, k + _SPARE if is_applied else _UNDER_A_FILTER * k)
        # Only in a text search do the lexical hits pass this leg's filters.
        known_to_pass = scope if session.job.search.syntax == "text" or not lexical else []
        entries, horizon = yield from self._nearest_entries(reach, scope, sample, known_to_pass)
        if session.health.lacks_vectors and known_to_pass:  # the copies of the filter fields may be out of date
            self._scope, self._columns = [], {}
            return (yield from self._find(sample))
        while len(found := (yield from self._verified(entries))) < k and horizon >= self._nearest.least:
            further = min(MOST_HITS, max(4 * reach, 2 * k * reach // (len(found) + 1)))
            if matching is None:
                limit = session.job.view.total_as_int or MOST_HITS + 1  # the engines refuse a limit beside that
                matching = (yield from self._documents(None, {"size": 0, "track_total_hits": limit}))["total"]["value"]
            if scope is self._scope and matching <= min(further, session.attempt.window):
                # It costs less to name every document that passes than to look that far.
                listed = yield from self._documents(None, {"size": matching, "_source": False})
                scope, reach = [*scope, {"terms": {"id": [hit["_id"] for hit in listed["hits"]]}}], k + _SPARE
            elif reach < MOST_HITS and len(self._read) < _MOST_READ:
                reach = further
            else:
                session.health.starved = Starved(horizon, sorted(fields_in(self._filters) - self._columns.keys()))
                break
            entries, horizon = yield from self._nearest_entries(min(reach, MOST_HITS), scope)
        return [(hit, entry) for hit, entry in found[:k] if entry.score >= self._nearest.least]

    def _sample(self) -> Plan[list[Json]]:
        """Returns a few documents that pass the filters, to tell whether vectors are missing where no word matches."""
        body = {"size": _SAMPLE // 2, "_source": sorted(self._index.paths) or True}
        return list((yield from self._documents(None, body))["hits"])

    def _nearest_entries(
        self, reach: int, scope: Sequence[Json], sample: Sequence[Json] = (), its_scope: Sequence[Json] = ()
    ) -> Plan[tuple[list[Entry], float]]:
        """Returns the nearest entries, and the score below which there may be more. It also looks up the sample."""
        session, given, ids = self._session, self._nearest.vector, [hit["_id"] for hit in sample]
        vector = session.vectors.made[given.text] if isinstance(given, VectorOf) else given
        wanted = ["vector"] if self._spec.fetches else []
        fields = wanted if reach <= self._first_reach else []  # further out, most would be read for nothing
        searches = self._index.nearest_searches(session.job.index.engine, vector, reach, scope, fields, self._beam)
        searches += [_by_id(ids, wanted, its_scope)] if ids else []
        session.report.sub_requests += len(searches)
        live, gone, *of_sample = yield from self._index.entries(searches, session.preference)
        if ids and len(of_sample[0]) < _ROOM:
            self._check_sample(sample, _grouped(of_sample[0], ids))
        horizon = next((each[-1].score for each in (live, gone) if len(each) == reach), -math.inf)
        entries = [*live, *(each for each in gone if each.score >= horizon)]
        return sorted(entries, key=lambda entry: -entry.score), horizon

    def _check_sample(self, hits: Sequence[Json], by_id: ById) -> None:
        """Keeps the vectors of these hits, and notes if most have none."""
        lacking, paths = 0, self._index.paths
        for hit in hits:
            if "_source" not in hit:
                lacking += not by_id[hit["_id"]]
            elif not self._keep(hit, entry_of(hit["_source"], by_id[hit["_id"]])):
                lacking += not paths or any(text_at(hit["_source"], path) for path in paths)
        self._session.health.lacks_vectors = 2 * lacking > len(hits)

    def _keep(self, hit: Json, entry: Entry | None) -> Entry | None:
        if not entry or entry.has("vector"):
            self._session.entries.setdefault(self._index.name, {})[BY_ID.key(hit)] = entry
        return entry

    def _verified(self, entries: Sequence[Entry]) -> Plan[list[tuple[Json, Entry]]]:
        """Returns the best documents that these entries stand for. It reads no more texts than it takes to be sure."""
        by_id, k = _grouped(entries), self._spec.size
        unread = [id_ for id_ in by_id if id_ not in self._read]
        if len(unread) > _UNDER_A_FILTER * k + _SPARE:
            unread = yield from self._passing(unread)
        size = k + sum(bool(by_id[id_][0].gone_at) for id_ in unread[:k])

        @cache
        def confirmed(id_: str) -> list[tuple[Json, Entry]]:
            return [(hit, entry) for hit in self._read[id_] if (entry := entry_of(hit.get("_source", {}), by_id[id_]))]

        while True:
            size = min(size, self._session.attempt.window)
            if unread or not self._last.body:
                yield from self._read_texts(unread[:size], by_id)
            unread = unread[size:]
            pairs = (pair for id_ in by_id if id_ in self._read for pair in confirmed(id_))
            found = sorted(pairs, key=lambda pair: -pair[1].score)
            is_sure = not unread or (len(found) >= k and found[k - 1][1].score >= by_id[unread[0]][0].score)
            if is_sure or len(self._read) >= max(_MOST_READ, k):
                return found
            size = _SPARE + 2 * max(0, k - len(found)) * len(self._read) // (len(found) + 1)  # by the share that passed

    def _passing(self, ids: Sequence[str]) -> Plan[list[str]]:
        """Returns those of the ids that any document has which passes the leg's filters."""
        window, passing = self._session.attempt.window, set[str]()
        for start in range(0, len(ids), window):
            found = yield from self._documents(ids[start : start + window], {"size": window, "_source": False})
            passing.update(hit["_id"] for hit in found["hits"])
        return [id_ for id_ in ids if id_ in passing]

    def _read_texts(self, ids: Sequence[str], by_id: ById) -> Plan[None]:
        spec, window = self._spec, self._session.attempt.window
        paths = (path for id_ in ids for entry in by_id[id_] for path in entry.paths)
        source = spec.source if spec.fetches else sorted(set(paths)) or False
        stamps = self._session.attempt.by_id.asks_stamps
        body = {"size": min(window, _SHARING_AN_ID * len(ids)), "_source": source, **stamps}
        body |= {"post_filter": spec.post_filter} if spec.post_filter else {}
        body |= {"docvalue_fields": spec.group_fields} if spec.group_fields else {}
        self._read |= {id_: [] for id_ in ids}
        for hit in (yield from self._documents(ids, body))["hits"]:
            self._read[hit["_id"]].append(hit)

    def _documents(self, ids: Sequence[str] | None, body: Json) -> Plan[Json]:
        """Searches the documents that pass the leg's filters, or those of them with these ids. Each scores 1."""
        session, chosen = self._session, [] if ids is None else [{"ids": {"values": list(ids)}}]
        query = {"constant_score": {"filter": all_of(*chosen, *self._spec.restrictions)}}
        search = {"query": query, "track_total_hits": False, **session.job.view.part(*self._spec.inherits), **body}
        (self._last,) = yield from session.send([SubSearch(search, {}, "esfusion")])
        hits: Json = session.health.accept(self._last, self._spec.name)["hits"]
        if ids and len(hits["hits"]) == body["size"] < session.attempt.window:  # many documents share these ids
            return (yield from self._documents(ids, body | {"size": session.attempt.window}))
        return hits

    def _scored(self, hit: Json, entry: Entry) -> Json:
        score = entry.score * self._nearest.boost
        hit = hit | {"_score": score * self._index_boost(hit), "_nearness": score}
        if not self._spec.fetches:  # it holds only the text
            hit.pop("_source", None)
        return (
            hit | {"_explanation": explain.node(score, _EXPLANATION)}
            if "explain" in self._session.job.view.features
            else hit
        )

    def _index_boost(self, hit: Json) -> float:
        return float(hit["_score"]) if "indices_boost" in self._session.job.view.features else 1.0

    def complete(self, keys: Sequence[DocKey]) -> Plan[Completed]:
        """Returns what the leg scores these documents, if they pass its filters."""
        import numpy as np  # which is slow to import

        session, naming = self._session, self._session.attempt.by_id
        ids = list(dict.fromkeys(map(id_of, keys)))
        by_id = yield from entries_of(session, self._index, ids, ["vector", *["passages"] * self._index.has_passages])
        self._spec = self._spec.but(fetches=0, post_filter=None)
        yield from self._read_texts(ids, by_id)
        query: Any = np.array(session.vectors.numbers_of(self._nearest.vector), np.float32)
        scores, unseen = {}, set()
        for hit in (hit for id_ in ids for hit in self._read[id_] if naming.key(hit) in keys):
            if not (entry := entry_of(hit.get("_source", {}), by_id[hit["_id"]])):
                unseen.add(naming.key(hit))
                continue
            score = (1 + float((entry.vectors() @ query).max() / np.linalg.norm(query))) / 2
            if score >= self._nearest.least:
                scores[naming.key(hit)] = score * self._nearest.boost * self._index_boost(hit)
        scores = {key: score for key, score in scores.items() if score >= (self._spec.min_score or 0)}
        return Completed(scores, unseen, {key: explain.node(score, _EXPLANATION) for key, score in scores.items()})


def id_of(key: Any) -> str:
    """A search that uses a vector index names its documents by index, id and routing."""
    return str(key[1])
