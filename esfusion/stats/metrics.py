"""How good one ranking is, by trec_eval's definitions, and how alike two rankings are."""

import math
from collections.abc import Iterable, Mapping, Sequence

METRICS = ("nDCG", "MRR", "MAP", "Recall", "P", "Judged")
PERSISTENCE = 0.9  # of rank-biased overlap: the first ten ranks carry 86% of the weight


def ndcg(ranking: Sequence[str], grades: Mapping[str, float], cutoff: int) -> float:
    """Returns nDCG at a cutoff. The gain is the grade itself, and a document without a judgment gains nothing."""
    ideal = _dcg(sorted(grades.values(), reverse=True)[:cutoff])
    return _dcg(grades.get(id_, 0) for id_ in ranking[:cutoff]) / ideal if ideal else 0.0


def _dcg(gains: Iterable[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, start=1) if gain > 0)


def measure(ranking: Sequence[str], grades: Mapping[str, float], cutoff: int) -> dict[str, float]:
    """Returns each of `METRICS` for distinct ids, best first. A grade above 0 is relevant, and no hits score 0."""
    top = ranking[:cutoff]
    ranks = [rank for rank, id_ in enumerate(top, start=1) if grades.get(id_, 0) > 0]
    relevant = max(1, sum(1 for grade in grades.values() if grade > 0))
    return {
        "nDCG": ndcg(top, grades, cutoff),
        "MRR": 1 / ranks[0] if ranks else 0.0,
        "MAP": sum(found / rank for found, rank in enumerate(ranks, start=1)) / relevant,
        "Recall": len(ranks) / relevant,
        "P": len(ranks) / cutoff,
        "Judged": sum(1 for id_ in top if id_ in grades) / max(1, len(top)),
    }


def overlap(first: Sequence[str], second: Sequence[str]) -> float:
    """Returns the share of the longer list that both hold."""
    return len(set(first) & set(second)) / max(len(first), len(second)) if first or second else 1.0


def rank_biased_overlap(first: Sequence[str], second: Sequence[str]) -> float:
    """Returns the extrapolated RBO of Webber, Moffat and Zobel (2010): 1 for equal lists, 0 for disjoint ones.

    A list that ends early has ended, so the ranks that it lacks count as disagreement.
    """
    depth = max(len(first), len(second))
    total, agreement = 0.0, 1.0
    for rank in range(1, depth + 1):
        agreement = len(set(first[:rank]) & set(second[:rank])) / rank
        total += (1 - PERSISTENCE) * PERSISTENCE ** (rank - 1) * agreement
    return total + agreement * PERSISTENCE**depth
