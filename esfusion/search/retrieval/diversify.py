"""The `diversify` retriever: keeps the hits that differ most from each other, in the order that they had."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from esfusion.engines.doc_values import asking_for_vectors, vectors_in
from esfusion.engines.documents import DocKey
from esfusion.engines.source import vectors_at
from esfusion.errors import EsfusionError, Unsupported
from esfusion.fusion.neighbours import packed
from esfusion.ranking.diversity import Vector, choose_diverse
from esfusion.ranking.lists import Ranked
from esfusion.search.consistency import hits_by_key
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.sources import read_sources, search_for
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import any_of
from esfusion.syntax.tree import Diversity, as_number
from esfusion.wire import Plan


def diversify(session: Session, candidates: Candidates, ranked: Ranked, settings: Diversity, name: str) -> Plan[Ranked]:
    """Returns the list without the hits that add least to it."""
    keys = list(ranked.scores)
    if not keys:
        return ranked
    vectors = yield from _vectors(session, candidates, keys, settings.field)
    if not vectors:
        why = f"Failed to retrieve vectors for field [{settings.field}]. Is it a dense vector field?"
        raise Unsupported("diversify", why)
    query = yield from _query_vector(session, settings, name)
    lengths = {len(vector) for vector in (*vectors.values(), query) if vector is not None}
    if len(lengths) > 1:
        raise EsfusionError(f"[diversify] cannot compare vectors of different dimensions: {sorted(lengths)}")
    with np.errstate(all="ignore"):  # huge values overflow, as they do in the engine
        chosen = choose_diverse(keys, vectors, query, settings.balance or 0.0, settings.size)
    return replace(ranked, scores={key: score for key, score in ranked.scores.items() if key in chosen})


def _query_vector(session: Session, settings: Diversity, name: str) -> Plan[Vector | None]:
    if settings.query_vector is None:
        return None
    if failure := (yield from session.wait_for_vectors({"query_vector": settings.query_vector})):
        session.health.fail_leg(name, failure)
        return None
    return np.array([as_number(value, "query_vector") for value in settings.query_vector], np.float32)


def _vectors(
    session: Session, candidates: Candidates, keys: Sequence[DocKey], field: str
) -> Plan[dict[DocKey, Vector]]:
    """Returns the vector of each document that has one, from `_source` or else from doc values."""
    sources = yield from read_sources(session, candidates, keys)
    found = {key: vectors_at(source, field) for key, source in sources.items()}
    if lacking := [key for key, vectors in found.items() if not vectors]:
        search = search_for(session, candidates, lacking) | dict(candidates.naming.asks)
        legs = any_of([leg.spec.query for leg in candidates.legs])  # which tell whether the field is nested
        if asking := asking_for_vectors(session.job.target.engine, search, field, legs):
            (reply,) = yield from session.send([SubSearch(asking)])
            if reply.status != 400:  # which says that the field has no doc values
                hits = hits_by_key(candidates.naming, session.health.accept(reply))
                found |= {key: vectors_in(hit, field) for key, hit in hits.items() if key in found}
    as_bytes = {key: packed(vectors) for key, vectors in found.items() if vectors}
    return {key: np.frombuffer(vector, np.float32) for key, vector in as_bytes.items() if vector}
