"""Holds a search to the limits before any of its parts is copied for each leg."""

from esfusion.config import Profile
from esfusion.config.limits import Limits
from esfusion.engines.knn import vector_fields
from esfusion.errors import OverLimit
from esfusion.syntax.tree import Compound, HybridSearch, legs_of, nodes
from esfusion.wire import dumps

_WITH_COPIES = "with what they share copied to each, the legs"


def check_depth(search: HybridSearch, profile: Profile, limits: Limits) -> None:
    depths = [node.window or 0 for node in nodes(search.root) if isinstance(node, Compound)]
    if profile.mode == "own" or "depth" in profile.stated:
        depths[0] = profile.depth
    limits.check("depth", "the number of candidates from one leg", max(depths))


def written_legs(search: HybridSearch, limits: Limits) -> bytes:
    """The legs' queries and filters as JSON. Raises OverLimit if they would make too many or too large searches."""
    legs = legs_of(search.root)
    limits.check("legs", "the number of legs", searches := len(legs))
    shared, most = dumps((search.body, search.pipeline)), 2 * limits.search_bytes
    written, sent, size = [], [], 0
    for leg in legs:
        query, filters, copies = dumps(leg.query), dumps(leg.filters), 1
        if query.count(b'"knn"') + query.count(b'"neural"') > 1:  # each takes its own copy of the filters
            copies = max(1, len(vector_fields(leg.query)))
            limits.check("legs", "the number of legs, with each kNN clause as one,", searches := searches + copies - 1)
        written += [query, filters]
        sent += [query, shared, *[filters] * copies]
        if (size := size + len(query) + len(shared) + copies * len(filters)) > most:
            raise OverLimit("limits.search_bytes", f"{_WITH_COPIES} may take at most {most:,} bytes, or two searches")
    limits.check_values(f"{_WITH_COPIES} hold", *sent)
    return b"".join(written)
