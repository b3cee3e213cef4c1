"""The last trip: fetches the page, counts the matches and runs the aggregations, as far as that is still needed."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from esfusion.engines.documents import BySequence, DocKey
from esfusion.engines.source import may_show, narrowed
from esfusion.fusion.float32 import above, f32
from esfusion.search import consistency
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.details import Details
from esfusion.search.session import Session, SubSearch
from esfusion.syntax.queries import ABOVE_ALL, all_of
from esfusion.syntax.tree import as_list
from esfusion.wire import Json, Plan, dumps

# Parts of the caller's body. Whatever is in neither says how to show a hit, or is the cluster's to judge.
_COUNTING = ("track_total_hits", "aggs", "suggest")
_ORDERING = ("from", "size", "min_score", "sort", "search_after", "rescore", "indices_boost", "track_scores")
# These leave a fetched document as it is.
_NEUTRAL = frozenset({"pit", "timeout", "stats", "runtime_mappings", "derived", "_source"})
_OF_A_LEG = frozenset({"sort", "matched_queries", "fields", "_explanation"})  # in a hit that a leg fetched
_HIGHEST = 1e38  # weights can take a fused score past float32
_READS_SCORES = re.compile(rb'"top_hits"|\b_score\b|sampler"')
_SPARES = 20


@dataclass(frozen=True, slots=True)
class PageSpec:
    """What a fusion wants of the last trip."""

    matches: Json  # a query for the match set
    highlighted: Json
    keys: Sequence[DocKey] = ()  # the page, where esfusion has chosen it
    following: Sequence[DocKey] = ()  # the hits after it, which fill in for any that have gone
    within: Json | None = None  # narrows the match set
    aggs_query: Json | None = None  # if aggregations cover something else, or read scores
    paged_by_cluster: Json | None = None  # the query, `from` and `size` of a search for further hits
    collapses: bool = False
    members: Mapping[DocKey, float] | None = None  # of the page's collapsed groups, best first


@dataclass(frozen=True, slots=True)
class Page:
    hits: Mapping[DocKey, Json]
    total: Json | None
    rest: Json = field(default_factory=dict)  # aggregations, suggestions and the like
    max_score: float | None = None  # of the search that the cluster paged


def aggs_read_scores(job: Job) -> bool:
    return "aggs" in job.body and bool(_READS_SCORES.search(dumps(job.body["aggs"])))


def with_scores(candidates: Candidates, scores: Mapping[DocKey, float], *filters: Json) -> Json:
    """Returns a query for what the filters match, which gives these documents these scores and the others 0."""
    return {"bool": {"should": candidates.naming.with_scores(scores), "filter": list(filters)}}


def descending(scores: Mapping[DocKey, float]) -> dict[DocKey, float]:
    """Returns the scores as float32, nudged so that each is above the next and the cluster keeps their order."""
    nudged, floor = {}, 0.0
    for key in list(scores)[::-1]:
        nudged[key] = floor = max(f32(min(scores[key], _HIGHEST)), above(floor))
    return nudged


def paged(job: Job, spec: PageSpec, keys: Sequence[DocKey], size: int) -> PageSpec:
    """Returns the spec with the caller's page of this list."""
    start, end = job.search.start, job.search.start + size
    return replace(spec, keys=keys[start:end], following=keys[end : end + _SPARES])


def collapsed(job: Job, spec: PageSpec, candidates: Candidates, scores: Mapping[DocKey, float]) -> tuple[PageSpec, int]:
    """Returns the spec with a page of groups, each shown by its best hit, and the number of groups."""
    collapse, heads = job.body["collapse"], dict[Hashable, DocKey]()
    for key in scores:  # documents without the field form a group, as in the engines
        heads.setdefault(candidates.group_of(key, collapse["field"]), key)
    groups = list(heads)[job.search.start : job.search.start + job.search.size()]
    members = None
    if collapse.get("inner_hits"):
        shown = set(groups)
        members = {key: score for key, score in scores.items() if candidates.group_of(key, collapse["field"]) in shown}
    return replace(spec, keys=[heads[group] for group in groups], collapses=True, members=members), len(heads)


def fetch_page(session: Session, candidates: Candidates, details: Details, spec: PageSpec) -> Plan[Page]:
    """Returns the page, asking the cluster only for what the details lack."""
    job, naming = session.job, candidates.naming
    showing = _showing(job, candidates, spec)
    known_total = None if spec.within or spec.paged_by_cluster else details.total
    fetched = _page_in_hand(session, candidates, details, spec, showing)
    # The last attempt cannot start again, so it also fetches the next hits, in case some of the page have gone.
    wanted = [*spec.keys, *spec.following] if session.attempt.is_last and spec.keys else spec.keys

    to_fetch = wanted if fetched is None else ()
    searches = _searches(job, session.attempt.is_last, candidates, spec, showing, to_fetch, known_total)
    # A search that the cluster pages would not show that a candidate has lost its name since the last check.
    if searches and candidates.hits and not (naming.is_id or (details.names_checked and not spec.paged_by_cluster)):
        searches["names"] = consistency.counting_names(naming, candidates.hits)
    replies = yield from session.send(list(searches.values()))
    responses = {name: session.health.accept(reply) for name, reply in zip(searches, replies, strict=True)}
    if "names" in responses and not consistency.names_hold(naming, responses.pop("names"), len(candidates.hits)):
        consistency.restart_if_possible(session)

    found = fetched or (consistency.hits_by_key(naming, responses["page"]) if "page" in responses else {})
    present = [key for key in wanted if key in found][: len(spec.keys)]
    hits = {key: found[key] for key in present}
    if len(hits) < len(spec.keys):
        _handle_missing_hits(session, len(spec.keys) - len(hits))
    if "further" in responses:
        hits |= consistency.hits_by_key(naming, responses["further"])
    if not session.attempt.is_last and consistency.has_changed(naming, candidates.hits, hits):
        raise consistency.Stale

    counted = (response["hits"]["total"] for response in responses.values() if "total" in response["hits"])
    rest = {key: value for response in responses.values() for key, value in response.items()}
    max_score = responses["further"]["hits"]["max_score"] if "further" in responses else None
    return Page(hits, next(counted, known_total), rest, max_score)


def _handle_missing_hits(session: Session, count: int) -> None:
    if session.health.lacks_shards:
        return
    consistency.restart_if_possible(session)
    session.health.note_vanished_hits(count)


def _showing(job: Job, candidates: Candidates, spec: PageSpec) -> Json:
    """Returns the part of a search that says how to show a hit."""
    shown = {key: value for key, value in job.body.items() if key not in _COUNTING and key not in _ORDERING}
    if "collapse" in shown and not spec.collapses:
        field_name = shown.pop("collapse")["field"]
        shown["docvalue_fields"] = [*as_list(shown.get("docvalue_fields")), field_name]
    shown |= {"track_total_hits": False, **candidates.naming.asks_stamps}
    if hides_ids(job) and not isinstance(candidates.naming, BySequence):  # but esfusion needs them
        shown |= {"stored_fields": [], "_source": False}
    if isinstance(shown.get("highlight"), dict):
        # Left to the whole query, a highlighter could mark a routing value, or fail on a vector search.
        shown["highlight"] = {"highlight_query": spec.highlighted} | shown["highlight"]
    return shown


def hides_ids(job: Job) -> bool:
    return as_list(job.body.get("stored_fields")) == ["_none_"]


def _page_in_hand(
    session: Session, candidates: Candidates, details: Details, spec: PageSpec, showing: Json
) -> dict[DocKey, Json] | None:
    """Returns the page from documents that are already fetched, if the caller wants only a part of their sources."""
    job = session.job
    asked = {key for key, value in showing.items() if value is not False} - candidates.naming.stamps.keys()
    is_plain = asked <= _NEUTRAL and not (spec.collapses or job.annotates_hits or job.pipeline.on_hits)
    if not is_plain or session.attempt.is_last:
        return None
    return _in_hand(job, details, spec.keys)


def _in_hand(job: Job, details: Details, keys: Sequence[DocKey]) -> dict[DocKey, Json] | None:
    """Returns fetched documents under the caller's `_source`, or None if only the cluster can apply that."""
    if any(key not in details.documents for key in keys):
        return None
    hits = {key: {name: part for name, part in details.documents[key].items() if name not in _OF_A_LEG} for key in keys}
    wanted = job.body.get("_source", True)
    if hits and details.left_out and may_show(wanted, details.left_out):
        return None
    if wanted is True or details.sources_are_filtered or not hits:
        return hits
    if wanted is False:
        return {key: {name: value for name, value in hit.items() if name != "_source"} for key, hit in hits.items()}
    sources = narrowed([details.source_of(key) for key in hits], wanted)
    if sources is None or any("_source" not in hit for hit in hits.values()):
        return None
    return {key: hit | {"_source": source} for (key, hit), source in zip(hits.items(), sources, strict=True)}


def _searches(
    job: Job,
    is_last_attempt: bool,
    candidates: Candidates,
    spec: PageSpec,
    showing: Json,
    to_fetch: Sequence[DocKey],
    known_total: Json | None,
) -> dict[str, SubSearch]:
    """Returns the last trip's searches by name. The first that can takes the counting on."""
    searches = {}
    matching = [spec.matches, spec.within] if spec.within else [spec.matches]
    counting = job.inherit("aggs", "suggest")
    if not known_total and job.counts_up_to is not False:
        counting["track_total_hits"] = job.counts_up_to
    # These searches name documents, so they would only push others out of the cluster's request cache.
    uncached = {"request_cache": job.params.get("request_cache", "false")}
    without_hits = job.inherit(*EVERY_SEARCH) | {"size": 0, "track_total_hits": False}

    if spec.aggs_query and "aggs" in counting:
        searches["aggs"] = SubSearch(without_hits | {"query": spec.aggs_query, "aggs": counting.pop("aggs")}, uncached)
    if to_fetch:
        if counting or spec.members:  # the page is lifted above the other matches, which the same search counts
            lifted = descending(spec.members) if spec.members else dict.fromkeys(to_fetch, ABOVE_ALL)
            query = with_scores(candidates, lifted, *matching)
        elif is_last_attempt or job.annotates_hits:
            query = all_of(candidates.naming.select(to_fetch), *matching)
        else:
            query = candidates.pick(to_fetch)
        searches["page"] = SubSearch(showing | counting | {"query": query, "size": len(to_fetch)}, {}, "caller")
        counting = {}
    if spec.paged_by_cluster:
        searches["further"] = SubSearch(
            showing | counting | spec.paged_by_cluster, {"scroll": job.params.get("scroll")}, "caller"
        )
    elif counting:
        body = without_hits | counting | job.inherit("post_filter") | {"query": all_of(*matching)}
        searches["counts"] = SubSearch(body, uncached)
    return searches
