"""OpenSearch's dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from esfusion.config.pipeline import NEWEST
from esfusion.engines import knn, mappings, native
from esfusion.engines.dialect import Engine, NativeFusion, Version
from esfusion.engines.memory import UNTIL_REFRESH, Fact, Facts
from esfusion.syntax.queries import find
from esfusion.syntax.tree import HybridSearch, Leg
from esfusion.wire import Json, Plan

_SPACE_TYPE = Fact[str]("space type", UNTIL_REFRESH)


@dataclass(frozen=True, slots=True)
class OpenSearch(Engine):
    name = "OpenSearch"
    newest = NEWEST
    assumed_version = (2, 19)
    native_fusion = NativeFusion(
        syntax="hybrid",
        description="the `hybrid` query",
        probe={"query": {"hybrid": {"queries": [{"match_none": {}}]}}},
        why_missing="this OpenSearch lacks the neural-search plugin, so it has no `hybrid` query",
        needs_licence=False,
    )
    steady_preference = "_primary"
    has_search_pipelines = True
    has_knn_section = False
    slices_by_shard = True
    takes_vendor_media_types = False
    local_reads: ClassVar[Mapping[str, str]] = {"local": "true"}
    vector_settings: ClassVar[Mapping[str, str]] = {"index.knn": "true"}

    @property
    def undercounts_fused_matches(self) -> bool:
        return self.version is not None and self.version >= (3, 1)

    @staticmethod
    def numbers_its_versions_like(version: Version) -> bool:
        return version < (8, 0)

    def translate(self, query: Json, facts: Facts, params: Mapping[str, str]) -> Plan[Json]:
        spaces = {}
        for spec in find(query, "knn"):
            if knn.is_elastic(spec) and "similarity" in spec:
                look_up = mappings.space_type(facts.target, params, spec["field"], self.local_reads)
                spaces[spec["field"]] = yield from facts.recall(_SPACE_TYPE, look_up, spec["field"])
        return knn.for_opensearch(query, spaces)

    def knn_query(self, field: str, vector: Sequence[float], candidates: int) -> Json:
        return {"knn": {field: {"vector": vector, "k": candidates}}}

    def leg_query(self, leg: Leg) -> Json:
        return native.leg_query(leg, to_opensearch=True)

    def prefilter(self, query: Json, filters: Sequence[Any]) -> Json:
        return knn.prefiltered(query, filters)

    def dense_text_fields(self, query: Json, facts: Facts, params: Mapping[str, str]) -> Plan[frozenset[str]]:
        return frozenset()
        yield

    def semantic_fields(self, facts: Facts, params: Mapping[str, str]) -> Plan[list[str]]:
        return []
        yield

    def vector_doc_value(self, field: str) -> Any:
        too_old = self.version and self.version < (3, 7)
        return None if too_old else {"field": field, "format": "array"}

    def vector_mapping(self, dimensions: int) -> Json:
        method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
        return {"type": "knn_vector", "dimension": dimensions, "method": method}

    def native_body(self, search: HybridSearch, has_pipeline: bool) -> Json:
        return native.for_opensearch(search, self.version or self.newest, has_pipeline)
