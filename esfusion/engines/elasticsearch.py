"""Elasticsearch's dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from esfusion.engines import knn, mappings, native
from esfusion.engines.dialect import Engine, Version
from esfusion.engines.memory import SHORT, UNTIL_REFRESH, Fact, Facts
from esfusion.syntax.queries import find, text_fields
from esfusion.syntax.tree import HybridSearch
from esfusion.wire import Json, Plan

_DENSE_TEXT = Fact[frozenset[str]]("dense semantic_text fields", SHORT)
_SEMANTIC = Fact[list[str]]("semantic_text fields", UNTIL_REFRESH)


@dataclass(frozen=True, slots=True)
class Elasticsearch(Engine):
    name = "Elasticsearch"
    is_opensearch = False
    newest = (9, 5)
    has_search_pipelines = False
    has_knn_section = True
    slices_by_shard = False
    takes_vendor_media_types = True
    local_reads: ClassVar[Mapping[str, str]] = {}  # version 9 warns of `local`

    @staticmethod
    def numbers_its_versions_like(version: Version) -> bool:
        return version >= (8, 0)

    def translate(self, query: Json, facts: Facts, params: Mapping[str, str]) -> Plan[Json]:
        return knn.for_elasticsearch(query)
        yield

    def prefilter(self, query: Json, filters: Sequence[Any]) -> Json:
        if find(query, "nested"):  # inside it, another `nested` query would match nothing
            filters = [each for each in filters if not find(each, "nested")]
        return knn.prefiltered(query, filters)

    def dense_text_fields(self, query: Json, facts: Facts, params: Mapping[str, str]) -> Plan[frozenset[str]]:
        names = text_fields(query)
        if not names or (self.version and self.version < (8, 15)):
            return frozenset()
        return (yield from facts.recall(_DENSE_TEXT, mappings.dense_text_fields(facts.target, params, names), names))

    def semantic_fields(self, facts: Facts, params: Mapping[str, str]) -> Plan[list[str]]:
        return facts.recall(_SEMANTIC, mappings.semantic_text_fields(facts.target, params))

    def vector_doc_value(self, field: str) -> Any:
        return field

    def native_body(self, search: HybridSearch, has_pipeline: bool) -> Json:
        return native.for_elasticsearch(search, self.version or self.newest)


def deprecation_warnings(body: Json, cluster: Engine, stated: Version | None) -> tuple[str, ...]:
    """Returns the `Warning` headers that the copied version of Elasticsearch sends for this body."""
    major, minor = Elasticsearch.version_to_copy(cluster, stated)
    keys = [key for key in ("rank", "sub_searches") if key in body] if (major, minor) >= (8, 16) else []
    agent = f"Elasticsearch-{major}.{minor}.0-unknown"
    return tuple(f'299 {agent} "Deprecated field [{key}] used, replaced by [retriever]"' for key in keys)
