"""Says how a hit got its score: esfusion's `_fusion` block, and its `_explanation` under esfusion's own profiles."""

from collections.abc import Sequence

from esfusion.engines.documents import DocKey
from esfusion.ranking.lists import Part, Ranked
from esfusion.wire import Json


def fusion_block(parts: Sequence[Part], key: DocKey, score: float) -> Json:
    """Returns a hit's `_fusion`. The adjustment is whatever was done beyond adding the legs up."""
    legs: list[Json] = [
        {
            "name": part.ranked.name,
            "rank": part.rank_of.get(key),
            "score": part.ranked.scores.get(key, part.completed.scores.get(key)),
            "contribution": part.weight * part.values[key] if key in part.values else None,
        }
        for part in parts
    ]
    return {"legs": legs, "adjustment": score - sum(leg["contribution"] or 0.0 for leg in legs)}


def node(value: float, description: str, details: Sequence[Json] = ()) -> Json:
    return {"value": value, "description": description, "details": list(details)}


def explanation(method: str, fused: Ranked, key: DocKey, score: float) -> Json:
    """Returns a hit's `_explanation`, which holds each leg's own."""
    if key not in fused.scores or (not score and not any(key in part.values for part in fused.parts)):
        return node(score, "a match that is not in the fused list")
    if fused.explain:
        return fused.explain(key) | {"value": score}
    details = []
    for part in fused.parts:
        name, rank = part.ranked.name, part.rank_of.get(key)
        if key in part.values:
            where = f"rank [{rank}] in [{name}]" if rank else f"its completed score in [{name}]"
            description = f"weight [{part.weight}] times [{part.values[key]}] for {where}, from:"
            details.append(node(part.weight * part.values[key], description, [part.explain(key)]))
        else:
            details.append(node(0.0, f"not found by [{name}]"))
    return node(score, f"{method} fusion of:", details)
