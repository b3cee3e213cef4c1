"""One query answered three ways: by each leg alone, and fused."""

from collections.abc import Sequence
from dataclasses import dataclass

from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import IndexFields
from esfusion.errors import EsfusionError
from esfusion.responses import gap_in


@dataclass(frozen=True)
class Hit:
    id: str
    score: float
    text: str


@dataclass(frozen=True)
class Rankings:
    lexical: list[Hit]
    vector: list[Hit]
    fused: list[Hit]


def rank_three_ways(
    cluster: Cluster, index: str, fields: IndexFields, text: str, vector: Sequence[float], *, size: int, profile: str
) -> Rankings:
    if profile == "native" and cluster.engine.is_opensearch:
        raise EsfusionError(
            "the profile native forwards the search as it is, and OpenSearch cannot fuse a top-level query "
            "and knn. Choose another profile, such as auto or rrf"
        )

    def hits(body: dict[str, object]) -> list[Hit]:
        response = cluster.search(index, body | {"_source": {"excludes": [fields.vector]}})
        if gap := gap_in(response, index):
            raise EsfusionError(gap, status=502)
        return [
            Hit(hit["_id"], hit["_score"], fields.text_of(hit.get("_source", {}))) for hit in response["hits"]["hits"]
        ]

    return Rankings(
        fused=hits(fields.hybrid_body(text, vector, size, profile)),
        lexical=hits(fields.lexical_body(text, size)),
        vector=hits(fields.vector_body(vector, size)),
    )
