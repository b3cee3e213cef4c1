"""What esfusion needs of an engine. `elasticsearch.py` and `opensearch.py` each answer for one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from esfusion.engines.memory import Facts
from esfusion.syntax.tree import HybridSearch
from esfusion.wire import Json, Plan

Version = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Engine(ABC):
    """A cluster's engine, and its dialect."""

    version: Version | None  # None if the caller may not ask

    name: ClassVar[str]
    is_opensearch: ClassVar[bool]
    newest: ClassVar[Version]  # the newest version that esfusion knows
    has_search_pipelines: ClassVar[bool]
    has_knn_section: ClassVar[bool]  # a top-level `knn`, whose scores it adds to those of `query`
    slices_by_shard: ClassVar[bool]  # a point in time of one index, cut into as many slices as it has shards
    takes_vendor_media_types: ClassVar[bool]
    # URL parameters with which it reads settings and mappings without its master, as a search does.
    local_reads: ClassVar[Mapping[str, str]]

    @classmethod
    def version_to_copy(cls, cluster: "Engine", stated: Version | None) -> Version:
        """Returns the version of this engine that `compat` copies: the stated one, the cluster's, or the newest."""
        if stated and cls.numbers_its_versions_like(stated):
            return stated
        return cluster.version if cluster.version and isinstance(cluster, cls) else cls.newest

    @staticmethod
    @abstractmethod
    def numbers_its_versions_like(version: Version) -> bool:
        """Tells whether a version number is this engine's. The two do not overlap."""

    @abstractmethod
    def translate(self, query: Json, facts: Facts, params: Mapping[str, str]) -> Plan[Json]:
        """Returns the query with its kNN clauses in this dialect."""

    @abstractmethod
    def prefilter(self, query: Json, filters: Sequence[Any]) -> Json:
        """Returns the query with the filters inside its vector searches, so that they still find k neighbours."""

    @abstractmethod
    def dense_text_fields(self, query: Json, facts: Facts, params: Mapping[str, str]) -> Plan[frozenset[str]]:
        """Returns the fields on which this query's text clauses are kNN searches in disguise."""

    @abstractmethod
    def semantic_fields(self, facts: Facts, params: Mapping[str, str]) -> Plan[list[str]]:
        """Returns the fields that a retriever's `query` and `fields` search by meaning."""

    @abstractmethod
    def vector_doc_value(self, field: str) -> Any:
        """Returns what to put in `docvalue_fields` for a field's vectors, or None if this version cannot give them."""

    @abstractmethod
    def native_body(self, search: HybridSearch, has_pipeline: bool) -> Json:
        """Returns the body with which the cluster fuses a search itself, or raises `NotNative`.

        `has_pipeline` says that a pipeline in the cluster, named or the index's default, has a fusion processor.
        A search that states no fusion then gets that one, and otherwise the engine's default.
        """
