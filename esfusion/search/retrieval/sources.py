"""Reads the documents of a stage's window."""

from collections.abc import Sequence

from esfusion.engines.documents import DocKey
from esfusion.search.consistency import hits_by_key, names_hold, restart_if_possible
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.session import Session, SubSearch
from esfusion.wire import Json, Plan


def search_for(session: Session, candidates: Candidates, keys: Sequence[DocKey]) -> Json:
    """Returns a search for these candidates, for as long as they pass the caller's filters."""
    body = {"query": candidates.pick(keys), "size": len(keys), "track_total_hits": True}
    return body | candidates.naming.asks_stamps | session.job.inherit("pit", "timeout", "runtime_mappings", "derived")


def read_sources(session: Session, candidates: Candidates, keys: Sequence[DocKey]) -> Plan[dict[DocKey, Json]]:
    """Returns each document's source, whose values may still be bytes. It is empty if the document has gone."""
    response = yield from session.search(SubSearch(search_for(session, candidates, keys), sources_for="esfusion"))
    if not names_hold(candidates.naming, response, len(keys)):
        restart_if_possible(session)
    hits = hits_by_key(candidates.naming, response)
    return {key: hits.get(key, {}).get("_source") or {} for key in keys}
