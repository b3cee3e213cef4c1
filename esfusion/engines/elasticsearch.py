"""Elasticsearch's dialect."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from esfusion.engines import knn, native
from esfusion.engines.dialect import Engine, NativeFusion, Version
from esfusion.request.queries import find
from esfusion.request.search import Leg, Search
from esfusion.wire import Json


@dataclass(frozen=True, slots=True)
class Elasticsearch(Engine):
    name = "Elasticsearch"
    majors = range(8, sys.maxsize)
    newest = (9, 5)
    assumed_version = (8, 16)
    native_fusion = NativeFusion(
        syntax="retriever",
        description="the `rrf` retriever",
        probe={"retriever": {"rrf": {"retrievers": [{"standard": {"query": {"match_none": {}}}}] * 2}}},
        why_missing="this Elasticsearch has no `rrf` retriever, or no licence for it",
        needs_licence=True,
    )
    steady_preference = "esfusion-verify"  # any fixed text will do
    primary_preference = None
    has_search_pipelines = False
    has_knn_section = True
    has_semantic_text = True
    slices_by_shard = False
    takes_vendor_media_types = True
    local_reads: ClassVar[Mapping[str, str]] = {}  # version 9 warns of `local`
    vector_settings: ClassVar[Mapping[str, str]] = {}

    def translate(self, query: Json, spaces: Mapping[str, str]) -> Json:
        return knn.for_elasticsearch(query)

    def knn_query(self, field: str, vector: Sequence[float], candidates: int) -> Json:
        return {"knn": {"field": field, "query_vector": vector, "num_candidates": candidates}}

    def leg_query(self, leg: Leg) -> Json:
        return native.leg_query(leg, to_opensearch=False)

    def prefilter(self, query: Json, filters: Sequence[Any]) -> Json:
        if find(query, "nested"):  # inside it, another `nested` query would match nothing
            filters = [each for each in filters if not find(each, "nested")]
        return knn.prefiltered(query, filters)

    def vector_doc_value(self, field: str) -> Any:
        return field

    def vector_mapping(self, dimensions: int) -> Json:
        unquantized = {"index": True, "index_options": {"type": "hnsw"}}
        return {"type": "dense_vector", "dims": dimensions, "similarity": "cosine", **unquantized}

    def whole_source(self, settings: Json) -> Any:
        made_by_9 = int(settings.get("index.version.created", 0)) >= 9_000_000
        hides_vectors = self.version >= (9, 2) if self.version else made_by_9
        return {"exclude_vectors": False} if hides_vectors else True

    def native_body(self, search: Search, has_pipeline: bool) -> Json:
        return native.for_elasticsearch(search, self.version or self.newest)


def deprecation_warnings(used: Collection[str], cluster: Engine, stated: Version | None) -> tuple[str, ...]:
    """Returns the `Warning` headers that the copied version of Elasticsearch sends for a body with these keys."""
    major, minor = Elasticsearch.version_to_copy(cluster, stated)
    keys = [key for key in ("rank", "sub_searches") if key in used] if (major, minor) >= (8, 16) else []
    agent = f"Elasticsearch-{major}.{minor}.0-unknown"
    return tuple(f'299 {agent} "Deprecated field [{key}] used, replaced by [retriever]"' for key in keys)
