"""The scores that the cluster is given for the fused list, for the caller's boosts and thresholds to act on.

Those were written for the text's scores. So the hits get the very scores that the text gave, dealt out in the fused
order, and a boost matters as much as it did.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby, pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from esfusion.engines.documents import DocKey
from esfusion.fusion.float32 import above
from esfusion.search.page import descending
from esfusion.search.session import Job

if TYPE_CHECKING:
    from esfusion.search.result_set import ResultSet

Scores = Mapping[DocKey, float]

# A boost multiplies, so no hit may score 0 or nearly: one that is buried must fall below all that are not.
_LEAST_SHARE = 0.01
_NUDGE = 0.001  # the most by which the fused order sets equal scores apart
_NEARLY_ZERO = 1e-12
_NEGLIGIBLE = 1e-20


def scaled(job: Job, results: "ResultSet", on_text_scale: bool) -> tuple[dict[DocKey, float], float]:
    """Returns the scores for the list, and the boost that keeps other lexical matches below it."""
    fused, candidates, returned_all = results.listed, results.candidates, results.legs_returned_all
    lexical = [leg.ranked().scores for leg in candidates.working if not leg.spec.is_vector]
    top = max(next(iter(fused.values()), 0.0), 2 * _NEARLY_ZERO)
    least, others_boost = _NEARLY_ZERO, _NEGLIGIBLE
    if on_text_scale:
        # The text scores all its other hits 0. Just below a few close matches, any boost would lift a neighbour.
        falls = returned_all and not job.view.needs_scale
        own = lexical[0] if lexical and any(lexical[0].values()) else {}
        scores, others_boost = _dealt(fused, own, falls) if own else _from_one_down(fused, top, falls), 1.0
        if own and _boosts_are_mild(job, own):
            deeper = {key for leg in candidates.working for key in leg.marked if results.unbounded_legs} - own.keys()
            scores = _equal_where_words_are(scores, own, deeper, returned_all)
        scores = _nudged(scores)
    else:
        if job.search.boosts:
            least = top * _LEAST_SHARE
            others_boost = 0.999 * least / max(least, sum(min(each.values(), default=0.0) for each in lexical))
        scores = {key: max(score, least) for key, score in fused.items()}
    # Hits that tie are told apart by their places in the list, unless the request has a sort key for that.
    pairs = pairwise(map(fused.__getitem__, scores)) if job.view.breaks_ties else ()
    return descending(scores, [math.isclose(*pair, rel_tol=1e-7) for pair in pairs]), others_boost


def _from_one_down(fused: Scores, top: float, falls: bool) -> dict[DocKey, float]:
    """Returns the scores for a text that no document matches."""
    low = _LEAST_SHARE if falls else 0.5
    return {key: low + (1 - low) * max(score, 0.0) / top for key, score in fused.items()}


def _dealt(fused: Scores, own: Scores, falls: bool) -> dict[DocKey, float]:
    """Gives the first match in the fused order the best text score, and so on. Any other hit gets the next match's."""
    levels = sorted(own.values(), reverse=True)
    least, dealt, matches, of_last = levels[0] * _LEAST_SHARE, {}, 0, 0.0
    for key, score in fused.items():
        level = levels[min(matches, len(levels) - 1)]
        if key in own:
            matches, of_last = matches + 1, score
        elif falls and matches == len(levels) and of_last > 0:
            level *= score / of_last
        dealt[key] = max(level, least, 0.0 if falls else above(levels[-1]))
    return dealt


def _boosts_are_mild(job: Job, own: Scores) -> bool:
    """Tells whether the fused order could outweigh a boost. It cannot outweigh a pin or a burial."""
    spread = max(own.values()) / max(min(own.values()), max(own.values()) * _LEAST_SHARE)
    return "rescore" in job.view.features or bool(job.search.boosts and job.search.boosts.least_factor <= 2 * spread)


def _equal_where_words_are(dealt: Scores, own: Scores, deeper: set[DocKey], returned_all: bool) -> dict[DocKey, float]:
    """Gives the matches that the text scores alike one score, so that the caller's boosts decide between them.

    `deeper` are matches beyond the lexical leg's list. They may equal some that are not fused, and are left out.
    """
    alike = defaultdict(list)
    for key in dealt.keys() & own.keys():
        alike[own[key]].append(key)
    if len(set(own.values())) == len(own):
        return dict(dealt)
    scores = {key: score for key, score in dealt.items() if key not in deeper}
    for score, keys in alike.items():
        may_have_more = not returned_all and score == min(alike)
        scores |= dict.fromkeys(keys, above(score) if may_have_more else fmean(dealt[key] for key in keys))
    return dict(sorted(scores.items(), key=lambda pair: -pair[1]))


def _nudged(scores: Scores) -> dict[DocKey, float]:
    """Sets equal scores apart by enough that their order survives a boost that adds the same to each."""
    nudged: dict[DocKey, float] = {}
    for score, run in groupby(scores, scores.__getitem__):
        keys = list(run)
        nudged |= {key: score * (1 + _NUDGE * (len(keys) - place) / len(keys)) for place, key in enumerate(keys, 1)}
    return nudged
