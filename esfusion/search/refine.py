"""What `auto` adds: a second look at the best candidates, with their missing scores and their vectors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from esfusion.engines import knn
from esfusion.engines.facts import ENGINE_LIFE
from esfusion.engines.source import texts_in, values_at
from esfusion.fusion.ranking import Ranking, is_flat, on_top
from esfusion.search.completion import Completed, completing, obstacle, read_completed
from esfusion.search.documents import fetching, read_documents
from esfusion.search.exact import exact_match
from esfusion.search.legs import Part, Ranked, Retrieval
from esfusion.search.run import Run, Search
from esfusion.search.totals import total_of, uncounted
from esfusion.syntax.queries import is_vector
from esfusion.syntax.words import Words, words_of
from esfusion.wire import Plan, Reply

# Each leg's best are looked at even if no other leg found them, since another may be unable to see them.
_FROM_EACH_LEG = 5
# Scores below a leg's list say less than those in it.
_BELOW_THE_LIST = 0.5


def refined(run: Run, fused: Ranked, legs: Sequence[Retrieval | None]) -> Plan[Ranked]:
    """`legs` has the leg of each of the fusion's parts, or None for a compound."""
    voting = [(part, leg) for part, leg in zip(fused.parts, legs, strict=True) if part.weight and part.values]
    if sum(not is_flat(part.ranked.scores) for part, _ in voting) < 2:  # one leg's order stands
        return fused
    best = chain(islice(fused.scores, run.profile.refine), *(islice(part.values, _FROM_EACH_LEG) for part, _ in voting))
    head = {key: fused.scores[key] for key in best if key in fused.scores}

    missing: dict[Retrieval, list[Hashable]] = {}
    for part, leg in voting if run.profile.rule.method == "combsum" else ():
        if why := obstacle(run, leg):
            run.incomplete[part.ranked.name] = why
        elif leg and (keys := [key for key in head if key not in part.values]):
            missing[leg] = keys
    # Asked about all other candidates, a leg that counted its matches also tells how many it has not counted.
    counter = next((leg for leg in legs if leg and leg.total), None)
    others = uncounted(counter, legs) if counter else []
    if counter and counter.total and counter.total["value"] > len(counter.hits) and others:
        missing[counter] = list(dict.fromkeys([*missing.get(counter, ()), *others]))
    vector_field = next((name for _, leg in voting if leg for name in knn.vector_fields(leg.query)), None)
    elsewhere = (
        _vectors_search(run, head, vector_field) if run.cluster.facts.get(_not_in_source(run, vector_field)) else []
    )
    searches = [fetching(run, head), *(completing(run, leg, keys, True) for leg, keys in missing.items()), *elsewhere]
    documents, *replies = yield from run.send(searches, apart=True)
    read_documents(run, head, documents)
    completed = {leg: read_completed(run, leg, reply) for leg, reply in zip(missing, replies, strict=False)}

    if counter and counter.name not in run.incomplete:
        run.total = total_of(run, counter, len(set(others) - counter.completed.keys()))

    lexical = {leg: (part, words) for part, leg in voting if leg and (words := _words(leg))}
    for leg in lexical.keys() & completed.keys():
        unmatched = (head.keys() & missing[leg]) - completed[leg].hits.keys()
        completed[leg].unseen |= {key for key in unmatched if _is_blank(run, key, lexical[leg][1])}
    adds = run.profile.rule.method == "combsum"
    parts = _complete(head, fused.parts, [completed.get(leg) if leg and adds else None for leg in legs])
    if vector_field:
        vectors = yield from _vectors(run, head, vector_field, replies[len(missing) :])
        _smooth(run, head, vectors)
    for part, words in list(lexical.values())[:1]:
        if (
            exact := exact_match(words, {key: run.source_of(key) for key in part.ranked.scores if key in head})
        ) is not None:
            head = {exact: max(head.values())} | {key: score for key, score in head.items() if key != exact}
    return replace(fused, scores=on_top(fused.scores, head, keep_rest=True), parts=parts)


def _words(leg: Retrieval) -> Words | None:
    return None if is_vector(leg.query) else words_of(leg.query)


def _is_blank(run: Run, key: Hashable, words: Words) -> bool:
    """To the cluster an empty text is there, but there is nothing in it to find."""
    texts = texts_in(run.source_of(key), words.fields)
    return bool(texts) and not any(text.strip() for text in texts)


def _complete(head: dict[Hashable, float], parts: Sequence[Part], completed: Sequence[Completed | None]) -> list[Part]:
    """Adds to the head what each leg says of the documents that it missed, and returns the parts with that."""
    extended = []
    for part, found in zip(parts, completed, strict=True):
        if found is not None and part.weight and part.values:
            scores = {
                key: float(found.hits[key]["_score"]) for key in head if key in found.hits and key not in part.values
            }
            values = _extrapolated(part, scores)
            least = min([0.0, *values.values()])  # for a document that the leg does not match at all
            for key in head.keys() - part.values.keys():
                value = _as_others_rank(part, parts, key) if key in found.unseen else values.get(key, least)
                head[key] += part.weight * value
            part = replace(part, values={**part.values, **values}, completed={**part.completed, **scores})
        extended.append(part)
    return extended


def _as_others_rank(part: Part, parts: Sequence[Part], key: Hashable) -> float:
    """For a document that a leg cannot see: what that leg gives at the rank where the other legs put it."""
    rank = max((other.ranks_by_key().get(key, 0) for other in parts if other.weight), default=0)
    return next(islice(part.values.values(), rank - 1, None), 0.0) if rank else 0.0


def _extrapolated(part: Part, scores: Ranking) -> dict[Hashable, float]:
    """Raw scores on the scale of a leg's normalized ones."""
    raw = {**part.ranked.scores, **part.completed}
    best, worst = next(iter(part.values)), list(part.values)[-1]
    span = raw[best] - raw[worst]
    slope = (part.values[best] - part.values[worst]) / span if span else 0.0
    above = {key: slope * (score - raw[worst]) for key, score in scores.items()}
    return {key: part.values[worst] + gap * (1 if gap > 0 else _BELOW_THE_LIST) for key, gap in above.items()}


def _not_in_source(run: Run, vector_field: str | None) -> Hashable:
    return "vectors not in source", run.cluster.caller, run.cluster.target, vector_field


def _vectors_search(run: Run, keys: Ranking, vector_field: str | None) -> list[Search]:
    """Elasticsearch also gives vectors that `_source` lacks. OpenSearch does not."""
    if run.cluster.engine.is_opensearch:
        return []
    body = {
        "query": run.naming.select(keys),
        "size": len(keys),
        "track_total_hits": False,
        **run.naming.asks,
        **run.inherit("pit"),
    }
    return [Search(body | {"docvalue_fields": [*body.get("docvalue_fields", ()), vector_field]})]


def _vectors(run: Run, head: Ranking, name: str, replies: list[Reply]) -> Plan[dict[Hashable, list[Any]]]:
    """Each document's vectors. A nested field has several."""
    vectors = {key: list(values_at(run.source_of(key), name)) for key in head}
    if not any(vectors.values()):
        run.cluster.facts.put(_not_in_source(run, name), True, ENGINE_LIFE)
        for reply in replies or (yield from run.send(_vectors_search(run, head, name))):
            hits = reply.body["hits"]["hits"] if reply.ok else []
            vectors |= {run.naming.key(hit): list(values_at(hit.get("fields"), name)) for hit in hits}
    return {key: found for key, found in vectors.items() if found and isinstance(found[0], list)}


def _smooth(run: Run, head: dict[Hashable, float], vectors: Mapping[Hashable, list[Any]]) -> None:
    from esfusion.fusion.neighbours import changes  # NumPy is slow to import

    moves = changes([head[key] for key in vectors], list(vectors.values()))
    if moves is None:
        run.notes["not_smoothed"] = "too few of the best hits have vectors that the cluster can return"
        return
    typical = sorted(moves)[len(moves) // 2]
    by_key = dict(zip(vectors, moves, strict=True))
    for key in head:
        head[key] += by_key.get(key, typical)
