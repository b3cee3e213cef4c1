"""Paging for every profile but `compat`: the fused list first, and then the rest of the match set."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from esfusion.config.profile import MAX_DEPTH
from esfusion.search.legs import Ranked, Retrieval, ask_for_groups, match_set, read_hits, working
from esfusion.search.page import EVERY_SEARCH, Final, aggs_read_scores, collapsed, descending, finish, scored
from esfusion.search.session import ABOVE_ALL, Run, Search
from esfusion.syntax.queries import all_of, any_of, without_inner_hits
from esfusion.wire import Json, Plan


def own_page(
    run: Run,
    fused: Ranked,
    legs: Sequence[Retrieval],
    facets: Sequence[Retrieval],
    rescoring: Sequence[Retrieval],
    ends: bool,
) -> Plan[Json]:
    """`legs` make the match set, and `facets` that of the aggregations. With `ends`, no more follows the fused list."""
    search, profile = run.search, run.profile
    start, end = search.start, search.start + search.size()
    final = Final(replace(fused, scores=dict(fused.scores)), [], match_set(run, legs), [*legs, *rescoring])
    final.about = {"method": profile.rule.method, "depth": profile.depth, "fused": len(fused.scores)}
    # The other matches follow by their lexical scores.
    lexical = [without_inner_hits(each.query) for each in working(run, legs) if not each.by_hits]
    if not ends:  # neighbours beyond the depth keep their order
        _append(run, final, (key for leg in legs if leg.by_hits for key in leg.hits))
    listed = _paged(run, final, start, end)
    if profile.dedup_by and not ends:
        # The cluster's `collapse` would merge the documents that lack the field, so copies are dropped here.
        seen, reach = {key for leg in legs for key in leg.hits}, 2 * (end + len(final.fused.scores))
        while listed < end and not ends:
            hits = yield from _in_order(run, final, lexical, min(reach, MAX_DEPTH))
            _append(run, final, hits)
            seen |= hits.keys()
            listed, ends, reach = _paged(run, final, start, end), len(hits) < reach, 4 * reach
        final.copies = 0 if ends else len(seen) - len({_canonical(run, key) for key in seen})

    if ends:
        final.within = run.naming.select(final.fused.scores)
    if aggs_read_scores(run):
        final.aggs_query = scored(run, descending(fused.scores), any_of(match_set(run, facets)))
    elif ends or facets != legs:
        final.aggs_query = all_of(any_of(match_set(run, facets)))
    # A rescoring leg is not in the match set, but its names and inner hits are on the hits.
    final.matches += [all_of(run.naming.select(fused.scores), leg.query) for leg in rescoring if search.decorated]

    if listed < end and start < end and not ends:
        # The fused list is lifted above the others and not left out, so that the cluster's `from`, `collapse`
        # and `max_result_window` all count it.
        lifted = {"constant_score": {"filter": run.naming.select(final.fused.scores), "boost": ABOVE_ALL}}
        query = {"bool": {"should": [lifted, *lexical], "filter": any_of(final.matches)}}
        first = max(start, listed)
        final.beyond, final.beyond_score = {"query": query, "from": first, "size": end - first}, 0.0
    return (yield from finish(run, final))


def _paged(run: Run, final: Final, start: int, end: int) -> int:
    """Sets the page, and returns the length of the list that it is from."""
    if "collapse" in run.search.body:
        return collapsed(run, final, start, end - start)
    final.page = list(final.fused.scores)[start:end]
    return len(final.fused.scores)


def _canonical(run: Run, key: Hashable) -> Hashable:
    value = run.value_of(key, run.profile.dedup_by) if run.profile.dedup_by else None
    return key if value is None else (value,)  # which is never a key


def _append(run: Run, final: Final, keys: Iterable[Hashable]) -> None:
    scores = final.fused.scores
    if new := [key for key in keys if key not in scores]:
        taken = {_canonical(run, key) for key in scores}
        for key in new:
            if (canonical := _canonical(run, key)) not in taken:
                taken.add(canonical)
                scores[key] = 0.0


def _in_order(run: Run, final: Final, lexical: list[Json], size: int) -> Plan[dict[Hashable, Json]]:
    query = {"bool": {"should": lexical, "filter": without_inner_hits(any_of(final.matches))}}
    body = {"query": query, "size": size, "track_total_hits": False, **run.naming.asks}
    body |= without_inner_hits(run.inherit(*EVERY_SEARCH, "post_filter"))
    ask_for_groups(run, body)
    (reply,) = yield from run.send([Search(body)])
    return read_hits(run, run.accept(reply))
