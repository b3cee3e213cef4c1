"""Says how a hit got its score: esfusion's `_fusion` block, and `_explanation` in its own or an engine's words."""

from collections.abc import Sequence

from esfusion.engines.documents import DocKey
from esfusion.fusion.float32 import f32, printed
from esfusion.fusion.opensearch import Processor
from esfusion.ranking.fuse import Part, Ranked
from esfusion.request.queries import clause
from esfusion.request.search import Compound, Leg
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


def _java(value: float) -> str:
    """Prints a float32 as Java does."""
    short = printed(value)
    if short == 0 or 1e-3 <= abs(short) < 1e7:
        return repr(short)
    digits, exponent = f"{short:.8e}".split("e")
    return f"{float(digits)!r}E{int(exponent)}"


def _query_name(query: Json) -> object:
    """Returns the `_name` of a query's outermost clause, which is in the clause or under its field."""
    spec = clause(query)[1]
    return spec.get("_name") or clause(spec)[1].get("_name")


def retriever(compound: Compound, parts: Sequence[Part], score: float, key: DocKey, is_rank: bool) -> Json:
    """Explains a hit in Elasticsearch's words for `rrf` and `linear`."""
    details, constant, rrf = [], compound.constant, compound.kind == "rrf"
    for place, (child, part) in enumerate(zip(compound.children, parts, strict=True)):
        name = child.name or (_query_name(child.query) if is_rank and isinstance(child, Leg) else None)
        where = f"at index [{place}]" + (f" [{name}]" if name else "")
        value, rank = part.values.get(key, 0.0), part.rank_of.get(key, 0)
        if not value:
            details.append(node(0.0, f"{'rrf' if rrf else 'weighted'} score: [0], result not found in query {where}"))
            continue
        inner = part.explain(key)
        if isinstance(child, Leg) and child.section:
            raw = _java(part.ranked.scores[key])
            text = f"doc with an original score of [{raw}] is at rank [{rank}] from the following source queries."
            leaf = node(printed(part.ranked.scores[key]), f"found vector with calculated similarity: {raw}")
            inner = node(rank, text, [leaf])
        if rrf:
            text = f"rrf score: [{_java(value)}], for rank [{rank}] in query {where} computed as "
            details.append(node(rank, f"{text}[1 / ({rank} + {constant})], for matching query with score", [inner]))
        else:
            weighted = f32(part.weight * value)
            text = (
                f"weighted score: [{_java(weighted)}] in query {where} computed as "
                f"[{_java(part.weight)} * {_java(value)}] using score normalizer "
                f"[{compound.normalizers[place]}] for original matching query with score:"
            )
            details.append(node(printed(weighted), text, [inner]))
    if rrf:
        text = (
            f"rrf score: [{_java(score)}] computed for initial ranks {[part.rank_of.get(key, 0) for part in parts]} "
            f"with rankConstant: [{constant}] as sum of [1 / (rank + rankConstant)] for each query"
        )
    else:
        normalized = ", ".join(_java(part.values.get(key, 0.0)) for part in parts)
        weights = ", ".join(_java(part.weight) for part in parts)
        text = (
            f"weighted linear combination score: [{_java(score)}] computed for normalized scores [{normalized}] "
            f"and weights [{weights}] as sum of (weight[i] * score[i]) for each query."
        )
    return node(printed(score), text, details)


def hybrid(processor: Processor, parts: Sequence[Part], score: float, key: DocKey) -> Json:
    """Explains a hit in the words of OpenSearch's `hybrid_score_explanation` processor."""
    normalization, combination = processor.normalization, processor.combination
    if normalization == "rrf":
        normalization += f", rank_constant [{processor.rank_constant}]"
    if processor.weights:
        combination += f", weights [{', '.join(map(_java, processor.weights))}]"
    details = [
        node(printed(part.values[key]), f"{normalization} normalization of:", [part.explain(key)])
        for part in parts
        if key in part.values
    ]
    return node(printed(score), f"{combination} combination of:", details)
