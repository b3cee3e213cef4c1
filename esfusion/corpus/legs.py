"""One query answered three ways: by each leg alone, and fused."""

from collections.abc import Sequence
from dataclasses import dataclass

from esfusion.clients.cluster import Cluster
from esfusion.config.profile import BUILT_IN
from esfusion.corpus.fields import IndexFields
from esfusion.errors import EsfusionError
from esfusion.responses import gap_in
from esfusion.routing.plans import prepare, served
from esfusion.wire import Json, together


@dataclass(frozen=True, slots=True)
class ShownHit:
    """A search hit, as the commands show it."""

    id: str
    score: float
    text: str


@dataclass(frozen=True)
class Rankings:
    lexical: list[ShownHit]
    vector: list[ShownHit]
    fused: list[ShownHit]


def rank_three_ways(
    cluster: Cluster, index: str, fields: IndexFields, text: str, vector: Sequence[float], *, size: int, profile: str
) -> Rankings:
    """Searches an index's two legs, and fuses them under the named profile."""
    if profile == "native" and not cluster.engine.has_knn_section:
        problem = f"forwards the search as it is, and {cluster.engine.name} cannot fuse a top-level query and knn"
        raise EsfusionError(f"the profile native {problem}. Choose another profile, such as auto or rrf")

    def hits(response: Json) -> list[ShownHit]:
        if gap := gap_in(response, index):
            raise EsfusionError(gap, status=502)
        found = response["hits"]["hits"]
        return [ShownHit(hit["_id"], hit["_score"], fields.text_of(hit.get("_source", {}))) for hit in found]

    call = cluster.fuser.call(index)
    body = fields.hybrid_body(text, vector, size) | {"_source": {"excludes": [fields.vector]}}
    prepared = cluster.run(prepare(call, body))
    depth = max(size, BUILT_IN["combsum"].depth)
    plans = [*(prepared.leg_alone(leg, depth) for leg in prepared.search.legs), served(call, body, profile)]
    return Rankings(*map(hits, cluster.run(together(plans, len(plans)))))
