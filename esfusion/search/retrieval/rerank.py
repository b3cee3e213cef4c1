"""A profile's reranker: a model reads the best hits' text and gives them new scores."""

from dataclasses import replace

from esfusion.config.profile import Rerank
from esfusion.engines.source import texts_in
from esfusion.errors import SettingError
from esfusion.fusion.ranking import on_top
from esfusion.ranking.lists import Ranked
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.details import Details, fetch_documents
from esfusion.search.session import Session
from esfusion.syntax.tree import legs_of
from esfusion.syntax.words import words_of
from esfusion.wire import ModelCall, Plan


def rerank(
    session: Session, candidates: Candidates, ranked: Ranked, details: Details, settings: Rerank
) -> Plan[tuple[Ranked, Details]]:
    """Returns the reranked list, and the details with the documents that were read for it."""
    words = words_of(*(leg.query for leg in legs_of(session.job.search.root)))
    query, fields = settings.query or (words and words.text), settings.fields or (words and words.fields)
    if not query or not fields:
        missing = "fields" if query else "query"
        raise SettingError(("fusion", "rerank", missing), "must be given, since no leg's text query tells it")
    head = list(ranked.top(settings.top).scores)
    if not head:
        return ranked, details
    details = yield from fetch_documents(session, candidates, details, head)
    texts = ["\n".join(texts_in(details.source_of(key), fields)) for key in head]
    if not any(texts):
        raise SettingError(("fusion", "rerank", "fields"), f"no hit has text in its `_source` at {', '.join(fields)}")
    (reply,) = yield [ModelCall(settings.model, query, texts)]
    if not reply.ok:
        session.health.fail_leg("rerank", reply)
        return ranked, details
    return replace(ranked, scores=on_top(ranked.scores, dict(zip(head, reply.body, strict=True)))), details
