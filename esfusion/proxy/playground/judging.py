"""The rankings that the page has graded, their pooled hits, and the verdict on them.

Each ranking is a profile's answer. So `compare` can repeat the verdict, and a config can serve the leader.
"""

import hashlib

from esfusion.config.profile import KNN_ALONE
from esfusion.config.stored import share_fitted_on
from esfusion.engines.identify import engine_of
from esfusion.engines.mappings import index_names
from esfusion.errors import EsfusionError
from esfusion.proxy.playground.forms import JudgmentsForm
from esfusion.proxy.playground.rankings import documents, hits_in, key_of
from esfusion.proxy.playground.setting import Setting, has_words, read_setting, setting_of
from esfusion.proxy.playground.snippets import steps_to_serve
from esfusion.routing.plans import shortfall
from esfusion.stats.metrics import ndcg
from esfusion.wire import Json, Plan, dumps, together

TODAY = "lexical"


def contenders(setting: Setting) -> Plan[dict[str, Setting]]:
    """Returns the rankings by name, today's search first. Of those with the same settings, only the first is kept."""
    call, engine = setting.call, (yield from engine_of(setting.call.facts))
    engines = {"method": "rrf"} if engine.has_knn_section else {"method": "combsum", "normalize": "minmax"}
    found = {TODAY: setting_of(call, {"profile": TODAY if call.config.profiles[TODAY].mode == TODAY else "native"})}
    ours: Json = {"auto": {"profile": "auto"}, "vector": KNN_ALONE, "engine fusion": engines | {"floor": "none"}}
    found |= {name: setting_of(call, each) for name, each in ours.items()}
    for each in (read_setting(call, {}), setting):
        if each.profile.mode == "own" and all(each.profile.stated != other.profile.stated for other in found.values()):
            found[f"your {each.name}" if each.name in found else each.name] = each
    return found


def pool(setting: Setting, text: str, top: int) -> Plan[Json]:
    """Returns each ranking's `top` keys by its name, and their documents in an order that gives no ranking away."""
    indices = yield from index_names(setting.call.target, {})
    if not has_words(text):
        return {"query": text, "documents": {}, "rankings": {}, "indices": indices}
    rankings = yield from contenders(setting)
    replies = yield from together([each.answer(text, top) for each in rankings.values()], len(rankings))
    for name, reply in zip(rankings, replies, strict=True):
        if problem := shortfall(reply):  # it would pass for a poor ranking
            raise EsfusionError(f"{name} cannot be judged: {problem}", status=502 if reply.ok else reply.status)
    lists = dict(zip(rankings, map(hits_in, replies), strict=True))
    if not any(lists.values()):  # every text has nearest neighbours
        raise EsfusionError("the index has no documents yet", status=503)
    found = yield from documents(setting, (hit for hits in lists.values() for hit in hits))
    # A hash shuffles them, and in the same way after a reload.
    order = sorted(found, key=lambda key: hashlib.sha256(dumps([text, key])).digest())
    return {
        "query": text,
        "documents": {key: found[key] for key in order},
        "rankings": {name: [key_of(hit) for hit in hits] for name, hits in lists.items()},
        "indices": indices,
    }


def verdict(rankings: dict[str, Setting], judged: JudgmentsForm) -> Json:
    """Returns the verdict on the graded queries, and the steps that serve its leader."""
    # SciPy is optional, and slow to load.
    from esfusion.relevance.inputs.judgments import source_of
    from esfusion.relevance.verdict import Contest, decide

    queries, metric = judged.queries, f"nDCG@{judged.top}"
    if any(each.rankings.keys() != rankings.keys() for each in queries):
        raise EsfusionError("the rankings are no longer those that were pooled, as after a new config", status=409)
    scores = {name: [ndcg(each.rankings[name], each.grades, judged.top) for each in queries] for name in rankings}
    source = source_of(
        "this page", ((grade, each.models.get(key)) for each in queries for key, grade in each.grades.items())
    )
    texts, has_matches = [each.query for each in queries], [bool(each.rankings[TODAY]) for each in queries]
    shares = {name: share_fitted_on(each.profile.fitted_on, texts) for name, each in rankings.items()}
    found = decide(Contest(metric, scores, source, TODAY, fitted_shares=shares, has_matches=has_matches))
    head, *rows = found.table(metric)
    rows.sort(key=lambda row: (row[0] != found.serve, -found.standings[row[0]].score))
    return {
        "headline": found.headline,
        "reasons": found.reasons,
        "head": head,
        "rows": [{"cells": row, "tone": found.tone(row[0])} for row in rows],
        "steps": steps_to_serve(rankings[found.serve], found.serve.replace(" ", "-")) if found.serve else [],
    }
