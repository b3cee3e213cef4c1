"""The ways to get one page of hybrid results. All use the engine's official client and return the same fields."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import elasticsearch
import opensearchpy
from langchain_classic.retrievers import EnsembleRetriever
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

import esfusion
from benchmarks.corpora import Generated

Query = tuple[str, list[float]]
Search = Callable[[Query], Any]  # an async one returns an awaitable
IN_TURN, NATIVE = "two searches in turn", "native hybrid"


@dataclass(frozen=True)
class Case:
    name: str
    engine: str = "opensearch"
    corpus: Generated | None = None  # else the given collection
    shards: int = 1
    size: int = 10
    depth: int = 100
    callers: int = 1
    delay_ms: float = 0
    body: dict[str, Any] = field(default_factory=dict)
    fusion: dict[str, Any] = field(default_factory=dict)
    everyone: bool = False  # else a few contenders


class _Leg(BaseRetriever):
    search: Callable[[str], Any]

    def _get_relevant_documents(self, query: str, **_: Any) -> list[Document]:
        hits = self.search(query)["hits"]["hits"]
        return [Document(hit["_source"]["text"], metadata={"id": hit["_id"], **hit["_source"]}) for hit in hits]


def _connect(
    opensearch: bool, url: str, proxy: str, stack: ExitStack, loop: asyncio.AbstractEventLoop
) -> tuple[Any, dict[str, Any]]:
    """Returns the official client on the cluster, and a client for each way into esfusion."""
    name, library = ("OpenSearch", opensearchpy) if opensearch else ("Elasticsearch", elasticsearch)
    pool = (
        {"pool_maxsize": 32, "maxsize": 32, "timeout": 120}
        if opensearch
        else {"connections_per_node": 32, "request_timeout": 120}
    )
    plain, proxied = (stack.enter_context(getattr(library, name)(each, **pool)) for each in (url, proxy))
    clients = {"sync": stack.enter_context(getattr(esfusion, name)(url, **pool)), "proxy": proxied}
    clients["async"] = getattr(esfusion, f"Async{name}")(url, **pool)
    stack.callback(lambda: loop.run_until_complete(clients["async"].close()))
    return plain, clients


def _ways(case: Case, profile: str) -> tuple[str, ...]:
    """Returns the ways into esfusion on which a profile is measured."""
    if case.everyone:
        return "sync", "proxy", "async"
    return ("sync", "proxy") if profile == "auto" else ("sync",)


def contenders(
    case: Case, index: str, url: str, proxy: str, stack: ExitStack, loop: asyncio.AbstractEventLoop
) -> dict[str, Search]:
    opensearch = case.engine.startswith("opensearch")
    plain, clients = _connect(opensearch, url, proxy, stack, loop)
    page = {"size": case.size, "_source": ["title", "text"], **case.body}
    beam, start = max(100, case.depth), case.body.get("from", 0)  # every vector search is equally wide

    def match(query: Query) -> dict[str, Any]:
        return {"match": {"text": query[0]}}

    def section(query: Query, k: int) -> dict[str, Any]:
        return {"field": "embedding", "query_vector": query[1], "k": k, "num_candidates": beam}

    def nearest(query: Query, k: int) -> dict[str, Any]:
        if not opensearch:
            return {"knn": section(query, k)}
        settings = {"vector": query[1], "k": k, "method_parameters": {"ef_search": beam}}
        return {"query": {"knn": {"embedding": settings}}}

    def deep(leg: dict[str, Any], depth: int) -> Any:
        return plain.search(index=index, body=page | leg | {"from": 0, "size": depth})

    def in_turn(depth: int) -> Search:
        def search(query: Query) -> Any:
            lists = [deep(leg, depth)["hits"]["hits"] for leg in ({"query": match(query)}, nearest(query, depth))]
            return esfusion.fuse([[hit["_id"] for hit in hits] for hits in lists])[start : start + case.size]

        return search

    def langchain(query: Query) -> Any:
        legs = [{"query": match(query)}, nearest(query, case.depth)]
        retrievers = [_Leg(search=lambda _, leg=leg: deep(leg, case.depth)) for leg in legs]
        return EnsembleRetriever(retrievers=retrievers, id_key="id").invoke(query[0])[start : start + case.size]

    def native(depth: int) -> Search:
        def search(query: Query) -> Any:
            hybrid = {"queries": [match(query), nearest(query, depth)["query"]], "pagination_depth": depth}
            pipeline = {"phase_results_processors": [{"normalization-processor": {}}]}
            return plain.search(index=index, body=page | {"query": {"hybrid": hybrid}, "search_pipeline": pipeline})

        return search

    shallow = max(10, start + case.size)

    def ours(profile: str, client: Any) -> Search:
        def search(query: Query) -> Any:
            if profile == "compat":
                legs = [{"standard": {"query": match(query)}}, {"knn": section(query, shallow)}]
                return client.search(
                    index=index, body=page | {"retriever": {"rrf": {"retrievers": legs, "rank_window_size": shallow}}}
                )
            fusion = {"profile": profile, **case.fusion} | ({} if case.depth == 100 else {"depth": case.depth})
            return client.search(
                index=index, body=page | {"query": match(query), "knn": section(query, 10), "fusion": fusion}
            )

        return search

    found: dict[str, Search] = {
        "lexical leg alone": lambda query: plain.search(index=index, body=page | {"query": match(query)}),
        "kNN leg alone": lambda query: plain.search(index=index, body=page | nearest(query, shallow)),
        f"{IN_TURN}, shallow": in_turn(shallow),
        IN_TURN: in_turn(case.depth),
    }
    if case.engine == "opensearch":
        found[NATIVE] = native(case.depth)
        found |= {f"{NATIVE}, shallow": native(shallow)} if case.everyone else {}
    found |= {"LangChain EnsembleRetriever": langchain} if case.everyone else {}
    entries = [(profile, way) for profile in ("auto", "rrf", "compat") for way in _ways(case, profile)]
    return found | {f"{profile}, {way}": ours(profile, clients[way]) for profile, way in entries}
