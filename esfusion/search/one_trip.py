"""A shallow search reads so few documents that its legs can fetch them, which saves the second trip."""

from collections.abc import Sequence

from esfusion.search.legs import Retrieval
from esfusion.search.session import Run
from esfusion.search.totals import start_counting, total_of, uncounted
from esfusion.syntax.tree import Leg

_MOST_DOCUMENTS = 24  # beyond this, reading those that miss the page costs more than a trip
_PLAIN = frozenset({"from", "size", "_source", "track_total_hits", "timeout", "stats", "pit"})
_MATCHED = "esfusion:matched"


def fetch_with_legs(run: Run, legs: Sequence[Retrieval]) -> bool:
    """Has the legs fetch their documents and count the matches, if the search is that simple."""
    search = run.search
    flat = all(isinstance(child, Leg) for child in search.root.children)
    shallow = search.size() > 0 and sum(leg.body["size"] for leg in legs) <= _MOST_DOCUMENTS
    if (
        run.careful
        or search.decorated
        or run.pipeline.on_hits
        or not (flat and shallow and search.body.keys() <= _PLAIN)
    ):
        return False
    if any(leg.min_score is not None or leg.body.keys() & {"collapse", "docvalue_fields"} for leg in legs):
        return False
    counter = start_counting(run, legs)
    for leg in legs:
        leg.body = {key: value for key, value in leg.body.items() if key not in run.naming.asks} | run.inherit(
            "_source"
        )
        leg.body |= run.by_id.asks_stamps
        if counter and leg.by_hits:  # this filter lets every hit pass, and marks those that the counting leg matches
            marked = {"bool": {"filter": counter.query, "_name": _MATCHED}}
            leg.body["post_filter"] = {"bool": {"should": [{"match_all": {}}, marked]}}
    run.naming, run.legs_fetch = run.by_id, True
    return True


def keep_fetched(run: Run, legs: Sequence[Retrieval]) -> None:
    for counter in (leg for leg in legs if leg.total):
        unmatched = sum("matched_queries" not in run.candidates[key] for key in uncounted(counter, legs))
        run.total = total_of(run, counter, unmatched)
    for key, hit in run.candidates.items():
        run.documents[key] = {name: value for name, value in hit.items() if name not in ("sort", "matched_queries")}
