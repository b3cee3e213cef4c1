"""Reranking, by a profile or by a retriever: a model reads the best hits' text and gives them new scores."""

import math
from dataclasses import replace

from esfusion.config import profile
from esfusion.engines.source import texts_in
from esfusion.errors import EsfusionError, SettingError
from esfusion.fusion.float32 import f32
from esfusion.fusion.ranking import on_top
from esfusion.ranking.lists import Ranked
from esfusion.search.passages import Question
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.details import Details, fetch_documents
from esfusion.search.retrieval.pins import BEST_ORGANIC
from esfusion.search.retrieval.sources import read_sources
from esfusion.search.session import Session
from esfusion.syntax.tree import Compound, Reranking, legs_of
from esfusion.syntax.words import words_of
from esfusion.wire import Plan, Rerank


def rerank(
    session: Session, candidates: Candidates, ranked: Ranked, details: Details, settings: profile.Rerank
) -> Plan[tuple[Ranked, Details]]:
    """Returns the reranked list, and the details with the documents that were read for it."""
    words = words_of(*(leg.query for leg in legs_of(session.job.search.root)))
    query, fields = settings.query or (words and words.text), settings.fields or (words and words.fields)
    if not query or not fields:
        missing = "fields" if query else "query"
        raise SettingError(("fusion", "rerank", missing), "must be given, since no leg's text query tells it")
    pinned = {key: score for key, score in ranked.scores.items() if score >= BEST_ORGANIC}
    organic = {key: score for key, score in ranked.scores.items() if key not in pinned}
    head = list(organic)[: settings.top]
    if not head:
        return ranked, details
    details = yield from fetch_documents(session, candidates, details, head)
    rule = session.job.target.text_rule
    if rule and rule.passages and not settings.fields:
        question = Question.of(rule, session.job.search)
        texts = [question.text_for_reranker(details.source_of(key)) for key in head]
    else:
        texts = ["\n".join(texts_in(details.source_of(key), fields)) for key in head]
    if not any(texts):
        raise SettingError(("fusion", "rerank", "fields"), f"no hit has text in its `_source` at {', '.join(fields)}")
    (reply,) = yield [Rerank(settings.model, query, texts)]
    if not reply.ok:
        session.health.fail_leg("rerank", reply)
        return ranked, details
    return replace(ranked, scores=pinned | on_top(organic, dict(zip(head, reply.body, strict=True)))), details


def rerank_window(session: Session, candidates: Candidates, ranked: Ranked, stage: Compound, name: str) -> Plan[Ranked]:
    """Returns what a `text_similarity_reranker` retriever makes of its child's list."""
    settings, is_compat = stage.settings, session.job.profile.mode == "compat"
    assert isinstance(settings, Reranking)
    head = list(ranked.top(stage.window or 0).scores)
    if not head:
        return ranked
    sources = yield from read_sources(session, candidates, head)
    texts = {key: "\n".join(found) for key in head if (found := texts_in(sources[key], [settings.field]))}
    if not texts and is_compat:  # Elasticsearch drops each hit that lacks the field
        return replace(ranked, scores={})
    if not texts:
        raise EsfusionError(f"[text_similarity_reranker] no hit has text in its `_source` at [{settings.field}]")

    (reply,) = yield [Rerank(settings.model, settings.text, list(texts.values()))]
    if not reply.ok:
        session.health.fail_leg(name, reply, is_optional=settings.may_fail)
        return ranked
    least = -math.inf if stage.min_score is None else f32(stage.min_score)
    scores = {key: _positive(score) for key, score in zip(texts, reply.body, strict=True) if f32(score) >= least}
    others_follow = not (is_compat or stage.ends_list)
    return replace(ranked, scores=on_top(ranked.scores if others_follow else {}, scores))


def _positive(score: float) -> float:
    """Returns Elasticsearch's score for a model's: one more if that is positive, and otherwise from 0 to 1."""
    return f32(min(f32(score) + 1, BEST_ORGANIC / 2) if score > 0 else math.exp(f32(score)))
