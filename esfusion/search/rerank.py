"""The reranking stage: a model reads the best hits' text and gives them new scores."""

from dataclasses import replace
from itertools import islice

from esfusion.config.profile import Rerank
from esfusion.engines.source import texts_in
from esfusion.errors import SettingError
from esfusion.fusion.ranking import on_top
from esfusion.search.documents import fetching, read_documents
from esfusion.search.legs import Ranked
from esfusion.search.session import Run
from esfusion.syntax.tree import legs_of
from esfusion.syntax.words import words_of
from esfusion.wire import ModelCall, Plan, Refused


def reranked(run: Run, fused: Ranked, rerank: Rerank) -> Plan[Ranked]:
    words = words_of(*(leg.query for leg in legs_of(run.search.root)))
    query, fields = rerank.query or (words and words.text), rerank.fields or (words and words.fields)
    if not query or not fields:
        missing = "fields" if query else "query"
        raise SettingError(("fusion", "rerank", missing), "must be given, since no leg's text query tells it")
    head = list(islice(fused.scores, rerank.top))
    if not head:
        return fused
    if unread := [key for key in head if key not in run.documents]:
        read_documents(run, unread, *(yield from run.send([fetching(run, unread)])))
    texts = ["\n".join(texts_in(run.source_of(key), fields)) for key in head]
    if not any(texts):
        raise SettingError(("fusion", "rerank", "fields"), f"no hit has text in its `_source` at {', '.join(fields)}")
    (reply,) = yield [ModelCall(rerank.model, query, texts)]
    if reply.ok:
        return replace(fused, scores=on_top(fused.scores, dict(zip(head, reply.body, strict=True))))
    if not run.profile.degrade:
        raise Refused(reply)
    run.failed_legs["rerank"] = reply.cause
    return fused
