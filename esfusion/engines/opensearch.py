"""OpenSearch's dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from esfusion.config.pipeline import NEWEST
from esfusion.engines import knn, native
from esfusion.engines.dialect import Engine, NativeFusion
from esfusion.request.search import Leg, Search
from esfusion.wire import Json


@dataclass(frozen=True, slots=True)
class OpenSearch(Engine):
    name = "OpenSearch"
    majors = range(8)
    newest = NEWEST
    assumed_version = (2, 19)
    native_fusion = NativeFusion(
        syntax="hybrid",
        description="the `hybrid` query",
        probe={"query": {"hybrid": {"queries": [{"match_none": {}}]}}},
        why_missing="this OpenSearch lacks the neural-search plugin, so it has no `hybrid` query",
        needs_licence=False,
    )
    steady_preference = primary_preference = "_primary"
    has_search_pipelines = True
    has_knn_section = False
    has_semantic_text = False
    slices_by_shard = True
    takes_vendor_media_types = False
    local_reads: ClassVar[Mapping[str, str]] = {"local": "true"}
    vector_settings: ClassVar[Mapping[str, str]] = {"index.knn": "true"}

    def translate(self, query: Json, spaces: Mapping[str, str]) -> Json:
        return knn.for_opensearch(query, spaces)

    def knn_query(self, field: str, vector: Sequence[float], candidates: int) -> Json:
        return {"knn": {field: {"vector": vector, "k": candidates}}}

    def leg_query(self, leg: Leg) -> Json:
        return native.leg_query(leg, to_opensearch=True)

    def prefilter(self, query: Json, filters: Sequence[Any]) -> Json:
        return knn.prefiltered(query, filters)

    def vector_doc_value(self, field: str) -> Any:
        too_old = self.version and self.version < (3, 7)
        return None if too_old else {"field": field, "format": "array"}

    def vector_mapping(self, dimensions: int) -> Json:
        method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
        return {"type": "knn_vector", "dimension": dimensions, "method": method}

    def native_body(self, search: Search, has_pipeline: bool) -> Json:
        return native.for_opensearch(search, self.version or self.newest, has_pipeline)
