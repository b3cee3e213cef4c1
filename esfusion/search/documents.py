"""Fetches whole documents for the stages that read them. The page can then be made from the same ones."""

from collections.abc import Collection, Hashable, Sequence

from esfusion.engines.source import narrowed
from esfusion.search.legs import keyed
from esfusion.search.session import ABOVE_ALL, Run, Search, Stale
from esfusion.syntax.queries import without_inner_hits
from esfusion.wire import Json, Reply

# These leave a hit as it is.
_NEUTRAL = frozenset({"pit", "timeout", "stats", "post_filter", "runtime_mappings", "derived", "_source"})


def fetching(run: Run, keys: Collection[Hashable]) -> Search:
    """The search for these documents. It also counts those that all the candidates' names pick out."""
    wanted = {"constant_score": {"filter": run.naming.select(keys), "boost": ABOVE_ALL}}
    query = {"bool": {"should": wanted, "filter": run.pick(run.candidates)}}
    # Unfiltered, a source is copied out as it is stored. Filtering would make the cluster parse it and write it anew.
    body = {"query": query, "size": len(keys), "track_total_hits": True}
    body |= run.naming.asks_stamps | run.inherit("pit", "timeout", "runtime_mappings", "derived")
    if "post_filter" in run.search.body:
        body["post_filter"] = without_inner_hits(run.search.body["post_filter"])
    return Search(body, fetches=True)


def read_documents(run: Run, keys: Collection[Hashable], reply: Reply) -> None:
    response = run.accept(reply)
    run.check_names(response)
    hits = keyed(run, response)
    if not run.naming.is_id and not hits.keys() <= run.candidates.keys():
        raise run.distrust_naming()
    if hits.keys() != set(keys) and not (run.careful or run.is_partial):
        raise Stale
    run.documents |= hits


def shown_from_fetched(run: Run, page: Sequence[Hashable], showing: Json) -> dict[Hashable, Json] | None:
    """The page without another trip, if it has been fetched and the caller wants no more than a part of its sources."""
    asked = {key for key, value in showing.items() if value is not False} - run.naming.stamps.keys()
    if run.careful or run.pipeline.on_hits or not asked <= _NEUTRAL or any(key not in run.documents for key in page):
        return None
    hits, wanted = {key: dict(run.documents[key]) for key in page}, showing.get("_source", True)
    if wanted is True or run.legs_fetch:
        return hits
    if wanted is False:
        return {key: {name: value for name, value in hit.items() if name != "_source"} for key, hit in hits.items()}
    sources = narrowed([run.source_of(key) for key in page], wanted)
    if sources is None or any("_source" not in hit for hit in hits.values()):
        return None
    return {key: hit | {"_source": source} for (key, hit), source in zip(hits.items(), sources, strict=True)}
