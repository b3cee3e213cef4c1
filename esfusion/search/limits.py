"""Holds a search to the limits before any of its parts is copied for each leg."""

from esfusion.config import Profile
from esfusion.config.limits import Limits
from esfusion.engines.knn import vector_fields
from esfusion.errors import OverLimit
from esfusion.syntax.tree import Compound, HybridSearch, legs_of, nodes
from esfusion.wire import dumps

_WITH_COPIES = "with what they share copied to each, the legs"


def check_depth(search: HybridSearch, profile: Profile, limits: Limits) -> None:
    """Raises OverLimit if the search would take too many candidates."""
    depths = [node.window or 0 for node in nodes(search.root) if isinstance(node, Compound)]
    if profile.mode == "own" or "depth" in profile.stated:
        depths[0] = profile.depth
    limits.check("depth", "the number of candidates from one leg", max(depths))
    if profile.complete:  # each leg is asked about the candidates of all the others
        legs = len(legs_of(search.root))
        limits.check("candidates", "the number of scores to complete", profile.depth * legs * (legs - 1))


def check_legs(search: HybridSearch, limits: Limits) -> bytes:
    """Raises OverLimit if the legs would make too many or too large searches. Returns them as JSON."""
    legs = legs_of(search.root)
    searches = len(legs)
    limits.check("legs", "the number of legs", searches)
    shared, most = dumps((search.body, search.pipeline)), 2 * limits.search_bytes
    written, sent, size = [], [], 0
    for leg in legs:
        query, filters, copies = dumps(leg.query), dumps(leg.filters), 1
        if query.count(b'"knn"') + query.count(b'"neural"') > 1:  # each takes its own copy of the filters
            copies = max(1, len(vector_fields(leg.query)))
            searches += copies - 1
            limits.check("legs", "the number of legs, with each kNN clause as one,", searches)
        written += [query, filters]
        sent += [query, shared, *[filters] * copies]
        size += len(query) + len(shared) + copies * len(filters)
        if size > most:
            raise OverLimit("limits.search_bytes", f"{_WITH_COPIES} may take at most {most:,} bytes, or two searches")
    limits.check_values(f"{_WITH_COPIES} hold", *sent)
    return b"".join(written)
