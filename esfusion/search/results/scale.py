"""The scores that the cluster is given for the fused list, when it is to run the caller's own request on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from esfusion.engines.documents import DocKey
from esfusion.fusion.float32 import above
from esfusion.search.job import Job
from esfusion.search.results.page import descending
from esfusion.search.results.result_set import ResultSet
from esfusion.wire import Json, dumps

# A boost multiplies, so no hit may score 0 or nearly: one that is buried must fall below all that are not.
_LEAST_SHARE = 0.01
_NARROWEST = 1.001  # a range of text scores that still leaves room for an order
_RANGE_OF_TIES = 1.1  # for scores that are all equal, where no threshold depends on them
_NEARLY_ZERO = 1e-12
_NEGLIGIBLE = 1e-20


@dataclass(frozen=True, slots=True)
class Scale:
    """Maps fused scores onto a range, along straight lines through these points."""

    fused: tuple[float, ...]
    given: tuple[float, ...]
    others_boost: float  # keeps the matches that follow the list below it

    def apply(self, listed: Mapping[DocKey, float]) -> dict[DocKey, float]:
        import numpy as np  # which is slow to import

        scores = np.interp(list(listed.values()), self.fused, self.given).tolist()
        return descending(dict(zip(listed, scores, strict=True)))


def has_text_scale(job: Job) -> bool:
    """Tells whether the request was written for the scores of its text, and depends on their scale."""
    search, profile = job.search, job.profile
    if profile.is_calibrated or profile.mode == "compat":
        return False
    if search.added_leg:
        return bool(search.boosts) or _reads_scores(job)
    return bool(search.boosts and search.boosts_of_leg and not search.boosts.only_multiply)


def _reads_scores(job: Job) -> bool:
    return bool(job.inherit("min_score", "rescore")) or _scripts_read_scores(job.body)


def _scripts_read_scores(body: Json) -> bool:
    written = dumps([body.get("sort"), body.get("aggs"), body.get("script_fields")])
    return b"script" in written and b"_score" in written.replace(b'"_score"', b"")


def scale_for(job: Job, results: ResultSet) -> Scale:
    """Returns the text's scale, or else the fusion's own."""
    top = max(next(iter(results.listed.values()), 0.0), 2 * _NEARLY_ZERO)
    if not (job.search.boosts or has_text_scale(job)):
        return Scale((_NEARLY_ZERO, top), (_NEARLY_ZERO, top), _NEGLIGIBLE)
    lexical = [leg.ranked().scores.values() for leg in results.candidates.working if not leg.spec.is_vector]
    last, best = (sum(pick(scores, default=0.0) for scores in lexical) for pick in (min, max))
    if not has_text_scale(job):
        low = top * _LEAST_SHARE
        return Scale((low, max(top, 2 * low)), (low, max(top, 2 * low)), 0.999 * low / max(last, low))
    low, high = (above(max(last, best * _LEAST_SHARE)), best) if best else (0.5, 1.0)
    if _may_start_at_zero(job, results):
        low = high * _LEAST_SHARE
    elif high < low * _NARROWEST:
        high = low * (_NARROWEST if "min_score" in job.body else _RANGE_OF_TIES)
    return Scale((0.0, top), (low, high), 1.0)


def _may_start_at_zero(job: Job, results: ResultSet) -> bool:
    """Tells whether the list holds every lexical match, and nothing but multipliers reads its scores.

    The text scores its other hits 0. Within the narrow range of a few matches, any boost would lift those to the top.
    """
    boosts = job.search.boosts
    has_every_match = all(len(leg.hits) < leg.spec.size for leg in results.open_legs)
    return bool(boosts and boosts.only_multiply and has_every_match) and not _reads_scores(job)
