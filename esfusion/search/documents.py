"""Fetches whole documents for the stages that read them. The page can then be made from the same ones."""

from collections.abc import Collection, Hashable

from esfusion.engines.source import opened
from esfusion.search.run import Run, Search
from esfusion.wire import Reply


def fetching(run: Run, keys: Collection[Hashable]) -> Search:
    # Unfiltered, a source is copied out as it is stored. Filtering would make the cluster parse it and write it anew.
    body = {"query": {"bool": {"filter": run.naming.select(keys)}}, "size": len(keys), "track_total_hits": False}
    return Search(body | {run.naming.stamp_key: True, **run.inherit("pit", "timeout")}, opaque=True)


def read_documents(run: Run, reply: Reply) -> None:
    for hit in run.accept(reply)["hits"]["hits"]:
        key = run.naming.key(hit)
        run.documents[key] = hit
        run.sources[key] = opened(hit.get("_source"))
