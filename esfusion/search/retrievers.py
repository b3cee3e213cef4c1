"""Evaluates a tree of retrievers by Elasticsearch's rules: those that fuse lists, and stages that act on one."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from esfusion.config import profile
from esfusion.engines.documents import DocKey
from esfusion.engines.source import texts_in
from esfusion.errors import EsfusionError, SettingError, Unsupported
from esfusion.fusion import elasticsearch as arithmetic
from esfusion.fusion.float32 import f32
from esfusion.fusion.ranking import on_top
from esfusion.fusion.rule import one_for_each
from esfusion.ranking import explain
from esfusion.ranking.fuse import ANOTHER_COPY, Part, Ranked
from esfusion.request.pinned import BEST_ORGANIC
from esfusion.request.queries import as_number
from esfusion.request.search import Compound, Diversity, Leg, Node, Pins, Reranking
from esfusion.search.documents import read_documents, read_vectors
from esfusion.search.legs import Candidates
from esfusion.search.passages import may_show_in, passages_in
from esfusion.search.session import Job, RerankerFailed, Session, SubSearch, as_search_error, hits_by_key, scored_hits
from esfusion.vectors.recipe import titled
from esfusion.wire import Json, Plan, Rerank, VectorOf


def evaluate(session: Session, candidates: Candidates, node: Node, needed: int | None = None) -> Plan[Ranked]:
    """Returns a node's list. With `needed`, ties are settled only among that many of its best."""
    if isinstance(node, Leg):
        return candidates.list_of(session.job, node)
    children = []
    for child in node.children:
        children.append((yield from evaluate(session, candidates, child)))
    if node.is_stage:
        ranked = yield from apply_stage(session, candidates, node, children[0])
        # Elasticsearch loses a stage's `min_score`, unless the stage is a reranker, which applies its own.
        return ranked if session.job.profile.mode == "compat" else ranked.at_least(node.min_score)
    return (yield from _fuse(session, candidates, node, [child.top(node.window or 0) for child in children], needed))


def _fuse(
    session: Session, candidates: Candidates, node: Compound, children: list[Ranked], needed: int | None
) -> Plan[Ranked]:
    job, window = session.job, node.window or 0
    if node.kind == "rrf":
        values = [arithmetic.reciprocal_ranks(child.scores, node.constant) for child in children]
    else:
        pairs = zip(children, node.normalizers, strict=True)
        values = [arithmetic.normalized(child.scores, normalizer) for child, normalizer in pairs]
    names = [child.name for child in children]
    weights = one_for_each(node.weights or [1.0] * len(children), "weights", names, ("fusion",))
    scores = arithmetic.weighted_sum(values, weights)
    if not all(0 <= score < float("inf") for score in scores.values()):
        raise EsfusionError("RankDoc scores must be positive values. Missing a normalization step?")

    positions = yield from _positions(session, candidates, scores, window if needed is None else min(window, needed))
    # Elasticsearch parses an `rrf` retriever's `min_score` and then loses it.
    least = node.min_score if node.kind == "linear" or job.profile.mode != "compat" else None
    scores = arithmetic.cut(scores, lambda key: positions.get(key, 0), window, least)
    parts = [Part(*part) for part in zip(children, values, map(f32, weights), strict=True)]

    def explain_hit(key: DocKey) -> Json:
        if key not in scores:
            return dict(ANOTHER_COPY)
        return explain.retriever(node, parts, scores[key], key, is_rank=job.search.syntax == "rank")

    return Ranked(job.search.names[node], scores, explain_hit, parts)


def _positions(
    session: Session, candidates: Candidates, scores: Mapping[DocKey, float], needed: int
) -> Plan[Mapping[DocKey, int]]:
    """Returns the order, by shard and then by Lucene's number, of the documents that tie among the best."""
    best, counts = set(sorted(scores.values(), reverse=True)[:needed]), Counter(scores.values())
    tied = [key for key, score in scores.items() if score in best and counts[score] > 1]
    numbered = (leg for leg in candidates.legs if session.attempt.one_shard and leg.spec.sort[-1:] == ["_doc"])
    known = {key: hit["sort"][-1] for leg in numbered for key, hit in leg.hits.items()}
    if all(key in known for key in tied):
        return known
    # Hits of equal score come back in just that order, on either engine and without a point in time.
    body = candidates.search_for(session.job, tied) | dict(candidates.naming.asks)
    response = yield from session.search(SubSearch(body))
    return {key: place for place, key in enumerate(hits_by_key(candidates.naming, response))}


def rerank(
    session: Session, candidates: Candidates, ranked: Ranked, settings: profile.Rerank, min_score: float | None
) -> Plan[tuple[Candidates, Ranked]]:
    """Has a model read the best hits and score them anew. Returns the candidates with the documents that it read."""
    job, text = session.job, session.job.search.text
    query, fields = settings.query or (text and text.words), settings.fields or (text and text.paths)
    if not query or not fields:
        missing = "fields" if query else "query"
        raise SettingError(("fusion", "rerank", missing), "must be given, since no leg's text query tells it")
    pinned = {key: score for key, score in ranked.scores.items() if score >= BEST_ORGANIC}
    organic = {key: score for key, score in ranked.scores.items() if key not in pinned}
    if not (head := list(organic)[: settings.top]):
        return candidates, ranked
    candidates = yield from read_documents(session, candidates, head)
    cutting = job.text_rule.passages if job.text_rule and not settings.fields else None
    if cutting:  # each passage is read by itself, and the best one scores its hit
        whole = [{**candidates.documents.get(key, {}), "_source": candidates.source_of(key)} for key in head]
        found = yield from passages_in(session, whole, max(cutting.per_hit, job.profile.passages))
    else:
        found = [("", [{"text": "\n".join(texts_in(candidates.source_of(key), fields))}]) for key in head]
    texts = [titled(title, each["text"]) for title, own in found for each in own or [{"text": ""}]]
    if not any(texts):
        raise SettingError(("fusion", "rerank", "fields"), f"no hit has text in its `_source` at {', '.join(fields)}")
    (reply,) = yield [Rerank(settings.model, query, texts)]
    if not reply.ok:
        if not job.profile.degrade:
            raise RerankerFailed(as_search_error(reply))
        session.health.fail_leg("rerank", reply)
        return candidates, ranked
    given, scores, may_show = iter(reply.body), {}, may_show_in(job)
    least = min_score if min_score and min_score > 0 else -math.inf
    for key, (_, own) in zip(head, found, strict=True):
        scored = sorted((each | {"score": next(given)} for each in own or [{}]), key=lambda each: -each["score"])
        scores[key] = scored[0]["score"]
        if cutting and own:
            session.passages[key] = [each for each in scored if each["score"] >= least and may_show(each["field"])]
    if least > 0:  # it is for the model's own scores, so a hit that the model has not read fails it
        organic, scores = {}, {key: score for key, score in scores.items() if score >= least}
    return candidates, replace(ranked, scores=pinned | on_top(organic, scores))


def apply_stage(session: Session, candidates: Candidates, stage: Compound, child: Ranked) -> Plan[Ranked]:
    """Returns what a stage makes of its child's list."""
    job, settings, window, name = session.job, stage.settings, stage.window or 0, session.job.search.names[stage]
    if isinstance(settings, Pins):
        ranked = _pin(job, candidates, child, settings)
    elif isinstance(settings, Reranking):
        ranked = yield from _rerank_window(session, candidates, child, stage, name)
    elif isinstance(settings, Diversity):
        ranked = yield from _diversify(session, candidates, child.top(window), settings, name)
    else:
        return (yield from _rescore(session, candidates, stage, child, name))
    if job.profile.mode == "compat":  # in Elasticsearch, no list is longer than its window
        ranked = ranked.top(window)

    def explain_hit(key: DocKey) -> Json:
        if key not in ranked.scores:
            return dict(ANOTHER_COPY)
        score = ranked.scores[key]
        if isinstance(settings, Pins) and score > BEST_ORGANIC:
            return explain.node(score, f"pinned by [{name}]")
        before = explain.explanation(job.profile.rule.method, child, key, child.scores[key])
        if isinstance(settings, Reranking):
            how = f"text_similarity_reranker match using reranker [{settings.model.name}] on field [{settings.field}]"
            return explain.node(score, how, [before])
        return before

    return replace(ranked, name=name, explain=explain_hit)


def _rescore(session: Session, candidates: Candidates, stage: Compound, child: Ranked, name: str) -> Plan[Ranked]:
    if isinstance(stage.children[0], Leg):  # its own search was rescored
        return replace(child, name=name)
    query = {"bool": {"must": candidates.naming.with_scores(child.scores), "filter": candidates.allowed}}
    body = candidates.search_for(session.job, child.scores) | session.job.view.part("explain")
    body |= {"query": query, "rescore": stage.rescore, "size": stage.window, **candidates.naming.asks}
    hits = scored_hits(candidates.naming, (yield from session.search(SubSearch(body), name)))

    def explain_hit(key: DocKey) -> Json:
        return hits.get(key, {}).get("_explanation") or explain.node(0.0, "not rescored")

    scores = {key: float(hit["_score"] or 0.0) for key, hit in hits.items()}
    return replace(child, name=name, scores=scores, explain=explain_hit)


def _pin(job: Job, candidates: Candidates, ranked: Ranked, settings: Pins) -> Ranked:
    """Returns the list with the pinned documents ahead of it, and without their copies under `dedup_by`."""
    found, field = candidates.of(settings.leg), job.profile.dedup_by
    pinned = found.ranked().scores if found else {}
    values = {candidates.group_of(key, field) for key in pinned} - {None} if field else set()
    unpinned = (key for key in ranked.scores if key not in pinned)
    organic = (key for key in unpinned if not (field and candidates.group_of(key, field) in values))
    return replace(ranked, scores=pinned | {key: min(ranked.scores[key], BEST_ORGANIC) for key in organic})


def _rerank_window(
    session: Session, candidates: Candidates, ranked: Ranked, stage: Compound, name: str
) -> Plan[Ranked]:
    """Returns what a `text_similarity_reranker` retriever makes of its child's list."""
    settings, is_compat = stage.settings, session.job.profile.mode == "compat"
    assert isinstance(settings, Reranking)
    head = list(ranked.top(stage.window or 0).scores)
    if not head:
        return ranked
    candidates = yield from read_documents(session, candidates, head)
    texts = {key: "\n".join(found) for key in head if (found := texts_in(candidates.source_of(key), [settings.field]))}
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


def _diversify(
    session: Session, candidates: Candidates, ranked: Ranked, settings: Diversity, name: str
) -> Plan[Ranked]:
    """Returns the list without the hits that add least to it, in the order that it had."""
    from esfusion.ranking.diversity import choose_diverse  # NumPy is slow to import

    keys, field, given = list(ranked.scores), settings.field, settings.query_vector
    if not keys:
        return ranked
    candidates = yield from read_documents(session, candidates, keys)
    vectors = {key: each for key, each in (yield from read_vectors(session, candidates, keys, field)).items() if each}
    if not vectors:
        raise Unsupported("diversify", f"Failed to retrieve vectors for field [{field}]. Is it a dense vector field?")
    if isinstance(given, VectorOf) and not (given := session.vectors.of(given.text)) and session.vectors.failure:
        session.health.fail_leg(name, session.vectors.failure)
    query = [as_number(value, "query_vector") for value in given] if isinstance(given, list) else None
    chosen = choose_diverse(keys, vectors, query, settings.balance or 0.0, settings.size)
    return replace(ranked, scores={key: score for key, score in ranked.scores.items() if key in chosen})
