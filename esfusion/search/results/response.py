"""Writes the response. Nothing edits it afterwards but `filter_path` and an experiment's label."""

from collections.abc import Callable

from esfusion.engines.documents import DocKey, Naming
from esfusion.ranking import explain
from esfusion.ranking.lists import Ranked
from esfusion.search import totals
from esfusion.search.job import Job
from esfusion.search.results.page import Page, hides_ids
from esfusion.search.session import Session
from esfusion.wire import Json


def render(
    session: Session,
    naming: Naming,
    ranked: Ranked,
    page: Page,
    max_score: float | None,
    show: Callable[[float], float] | None = float,
) -> Json:
    """Returns the response for a page. `show` writes a hit's fused score, and with None the cluster's scores stay."""
    job, hits = session.job, []
    for key, hit in page.hits.items():
        scored = hit | {"_score": show(ranked.scores.get(key, 0.0))} if show else hit
        hits.append(_hit(job, naming, ranked, key, scored))
    found: Json = {"total": page.total} if page.total else {}
    response = page.rest | {"hits": found | {"max_score": max_score, "hits": hits}}
    return seal(session, response, _explained(job, ranked, page) if job.profile.explain else {})


def seal(session: Session, response: Json, notes: Json) -> Json:
    """Returns the response with the health of every search that went into it, and with its `fusion` block."""
    job, health = session.job, session.health
    skipped = response.get("_shards", {}).get("skipped", 0)
    sealed: Json = {"took": 0, "timed_out": False, "_shards": {}} | response | health.response_keys(skipped)
    if "terminate_after" not in job.body:  # OpenSearch 3 also says so when it merely skipped a count
        sealed.pop("terminated_early", None)
    if job.total_as_int:
        sealed["hits"] = {"total": None} | sealed["hits"] | {"total": totals.as_int(sealed["hits"].get("total"))}
    notes = notes | health.notes()
    return sealed | {"fusion": notes} if notes else sealed


def _hit(job: Job, naming: Naming, ranked: Ranked, key: DocKey, hit: Json) -> Json:
    """Returns a hit without what only esfusion asked for, and with the explanations that the caller did."""
    unasked = [name for asks, names in naming.stamps.items() if not job.body.get(asks) for name in names]
    if hides_ids(job):
        unasked += ["_id", "_routing"]
    shown = {name: value for name, value in hit.items() if name not in unasked}
    # A sort may leave the score out, and the engines write one that is not finite as text.
    score = ranked.scores.get(key, 0.0) if hit.get("_score") is None else float(hit["_score"])
    if job.body.get("explain"):
        shown["_explanation"] = explain.explanation(job.profile.rule.method, ranked, key, score)
    if job.profile.explain:
        shown["_fusion"] = explain.fusion_block(ranked.parts, key, score)
    return shown


def _explained(job: Job, ranked: Ranked, page: Page) -> Json:
    legs = [
        {"name": part.ranked.name, "hits": len(part.ranked.scores), "weight": part.weight} | part.ranked.notes
        for part in ranked.parts
    ]
    notes = {"profile": job.profile.name, "legs": legs, "fused": len(ranked.scores)} | ranked.notes
    if job.profile.mode == "own":
        notes["weights"] = [part.weight for part in ranked.parts]
    return notes | {"matched": page.total["value"]} if page.total else notes
