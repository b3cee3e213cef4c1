"""What esfusion needs of an engine. `elasticsearch.py` and `opensearch.py` each answer for one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from esfusion.request.search import Leg, Search
from esfusion.wire import Json

Version = tuple[int, int]


@dataclass(frozen=True, slots=True)
class NativeFusion:
    """The fusion that an engine has of its own."""

    syntax: str  # as `syntax_of` names it
    description: str
    probe: Json  # a search that matches nothing, and that only a cluster with this fusion takes
    why_missing: str  # why a cluster would refuse the probe
    needs_licence: bool  # or else a plugin


@dataclass(frozen=True, slots=True)
class Engine(ABC):
    """A cluster's engine, and its dialect."""

    version: Version | None  # None if the caller may not ask

    name: ClassVar[str]
    majors: ClassVar[range]  # of its versions. Those of the two engines do not overlap
    newest: ClassVar[Version]  # the newest version that esfusion knows
    assumed_version: ClassVar[Version]  # for writing searches to a cluster that does not tell its own
    native_fusion: ClassVar[NativeFusion]
    steady_preference: ClassVar[str]  # a `preference` that sends every search to the same copy of each shard
    primary_preference: ClassVar[str | None]  # for the primaries, if a refreshed replica can be behind them
    has_search_pipelines: ClassVar[bool]
    has_knn_section: ClassVar[bool]  # a top-level `knn`, whose scores it adds to those of `query`
    has_semantic_text: ClassVar[bool]  # fields on which a `match` is a search by meaning
    slices_by_shard: ClassVar[bool]  # a point in time of one index, cut into as many slices as it has shards
    takes_vendor_media_types: ClassVar[bool]
    # URL parameters with which it reads settings and mappings without its master, as a search does.
    local_reads: ClassVar[Mapping[str, str]]
    vector_settings: ClassVar[Mapping[str, str]]  # that an index must be made with, to hold vectors

    @classmethod
    def version_to_copy(cls, cluster: "Engine", stated: Version | None) -> Version:
        """Returns the version of this engine that `compat` copies: the stated one, the cluster's, or the newest."""
        if stated and stated[0] in cls.majors:
            return stated
        return cluster.version if cluster.version and isinstance(cluster, cls) else cls.newest

    @abstractmethod
    def translate(self, query: Json, spaces: Mapping[str, str]) -> Json:
        """Returns the query with its kNN clauses in this dialect. `spaces` are those of fields with a `similarity`."""

    @abstractmethod
    def knn_query(self, field: str, vector: Sequence[float], candidates: int) -> Json:
        """Returns a query for the nearest neighbours of a vector, among this many candidates from each shard."""

    @abstractmethod
    def leg_query(self, leg: Leg) -> Json:
        """Returns a leg and its filters as one query in this dialect, or raises `NotNative`."""

    @abstractmethod
    def prefilter(self, query: Json, filters: Sequence[Any]) -> Json:
        """Returns the query with the filters inside its vector searches, so that they still find k neighbours."""

    @abstractmethod
    def vector_doc_value(self, field: str) -> Any:
        """Returns what to put in `docvalue_fields` for a field's vectors, or None if this version cannot give them."""

    @abstractmethod
    def vector_mapping(self, dimensions: int) -> Json:
        """Returns the mapping of a field whose vectors are searched by cosine."""

    def whole_source(self, settings: Json) -> Any:
        """Returns the `_source` option that reads a document with its vectors, from an index with these settings."""
        return True

    @abstractmethod
    def native_body(self, search: Search, has_pipeline: bool) -> Json:
        """Returns the body with which the cluster fuses a search itself, or raises `NotNative`.

        `has_pipeline` says that a pipeline in the cluster, named or the index's default, has a fusion processor.
        A search that states no fusion then gets that one, and otherwise the engine's default.
        """
