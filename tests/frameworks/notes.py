"""Eight notes, their embedding, and the rankings to expect, worked out from each leg without esfusion."""

import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import pytest

from tests.entries import http


class Note(NamedTuple):
    id: str
    text: str
    colour: str
    angle: int  # degrees from the question


QUESTION = "fox"
# Words rank these a, b, c, d, e, f. Vectors rank them e, g, c, b, h, f, a, d.
NOTES = [
    Note("a", "fox fox fox fox fox fox", "red", 70),
    Note("b", "fox fox fox fox fox den", "blue", 40),
    Note("c", "fox fox fox fox den den", "red", 30),
    Note("d", "fox fox fox den den den", "blue", 80),
    Note("e", "fox fox den den den den", "red", 10),
    Note("f", "fox den den den den den", "blue", 60),
    Note("g", "vixen", "red", 20),
    Note("h", "jackal", "red", 50),
]
IDS = [note.id for note in NOTES]
TEXTS = [note.text for note in NOTES]
METADATA = [{"name": note.id, "colour": note.colour} for note in NOTES]
RED = {"term": {"metadata.colour.keyword": "red"}}

# A Basic licence refuses RRF with a 403. The local Elasticsearch lacks the code, and answers 400.
NO_RRF = r"(?i)rrf|RankBuilder"


def embed(text):
    """A unit vector. Any text that is not a note counts as the question."""
    angle = math.radians(next((note.angle for note in NOTES if note.text == text), 0))
    return [math.cos(angle), math.sin(angle)]


def pairs(hits):
    return [(hit["_id"], hit["_score"]) for hit in hits]


def names(ranking):
    return [name for name, _ in ranking]


def close_to(ranking):
    """Equal to a list with the same ids in the same order, and the same scores in single precision."""
    return [(name, pytest.approx(score, abs=1e-6)) for name, score in ranking]


def leg(cluster, index, **body):
    """One plain search, straight to the engine."""
    hits = pairs(http(cluster.upstream, "POST", f"/{index}/_search", body)["hits"]["hits"])
    assert hits, "an empty leg would test no fusion"
    return hits


def elasticsearch_legs(cluster, index, text_field, vector_field, filters=(), k=4):
    query = {"bool": {"must": {"match": {text_field: QUESTION}}, "filter": list(filters)}}
    knn = {"field": vector_field, "query_vector": embed(QUESTION), "k": k, "filter": list(filters)}
    return leg(cluster, index, query=query), leg(cluster, index, knn=knn)


def rrf_of(legs, size=4, constant=60):
    totals = Counter()
    for hits in legs:
        for rank, name in enumerate(names(hits), 1):
            totals[name] += 1 / (constant + rank)
    return _best(totals, legs, size)


def min_max_of(legs, weights, size=4):
    """OpenSearch's `min_max` and `arithmetic_mean`, where a leg's last hit gets 0.001 and the weights add up to 1."""
    totals = Counter()
    for hits, weight in zip(legs, weights, strict=True):
        high, low = hits[0][1], hits[-1][1]
        for name, score in hits:
            totals[name] += weight * ((score - low) / (high - low) or 0.001)
    return _best(totals, legs, size)


def _best(totals, legs, size):
    ranking = totals.most_common()
    assert all(a[1] - b[1] > 1e-6 for a, b in pairwise(ranking[: size + 1])), "a tie leaves the order open"
    assert all(names(ranking[:size]) != names(hits[:size]) for hits in legs), "one leg alone would pass"
    return ranking[:size]


def sent_a_hybrid_query(cluster):
    return any("hybrid" in search.get("query", {}) for search in cluster.searches)
