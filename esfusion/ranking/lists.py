"""The values that ranking works on."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice

from esfusion.engines.documents import DocKey
from esfusion.fusion.ranking import Ranking
from esfusion.wire import Json

# Under `dedup_by`, a leg or a fusion may have found another copy than the one that is shown.
ANOTHER_COPY: Json = {"value": 0.0, "description": "another copy of this document", "details": []}


@dataclass(frozen=True, slots=True)
class Ranked:
    """The list that a leg or a fusion gave."""

    name: str
    scores: dict[DocKey, float]  # best first
    # Gives the engine's kind of explanation for a hit. None for esfusion's own fusion.
    explain: Callable[[DocKey], Json] | None
    parts: Sequence["Part"] = ()
    notes: Json = field(default_factory=dict)  # for the response's `fusion` block under `explain`
    outside: Set[DocKey] = frozenset()  # hits that set the scale of its scores, but are not in the result set

    def top(self, count: int) -> "Ranked":
        """Returns the list cut to this many hits."""
        return self if len(self.scores) <= count else replace(self, scores=dict(islice(self.scores.items(), count)))

    def at_least(self, min_score: float | None) -> "Ranked":
        """Returns the list without the hits below this score."""
        if not min_score:
            return self
        return replace(self, scores={key: score for key, score in self.scores.items() if score >= min_score})

    def noting(self, **notes: object) -> "Ranked":
        return replace(self, notes=self.notes | notes)


@dataclass(frozen=True, slots=True)
class Completed:
    """What a leg says of documents that it did not return."""

    scores: Ranking = field(default_factory=dict)  # of those that it matches
    unseen: Set[DocKey] = frozenset()  # these lack the field that it searches
    explanations: Mapping[DocKey, Json] = field(default_factory=dict)

    def __or__(self, other: "Completed") -> "Completed":
        explanations = {**self.explanations, **other.explanations}
        return Completed({**self.scores, **other.scores}, self.unseen | other.unseen, explanations)


@dataclass(frozen=True)
class Part:
    """One child of a fusion, and what it gave each document."""

    ranked: Ranked
    values: Ranking  # its scores after ranks or a normalizer, and before its weight
    weight: float
    completed: Completed = field(default_factory=Completed)
    ranks: Sequence[int] | None = None  # if not 1, 2, 3 and so on

    @cached_property
    def rank_of(self) -> dict[DocKey, int]:
        return dict(zip(self.ranked.scores, self.ranks or count(1), strict=False))

    @property
    def raw_scores(self) -> dict[DocKey, float]:
        return {**self.ranked.scores, **self.completed.scores}

    def explain(self, key: DocKey) -> Json:
        assert self.ranked.explain  # only the outermost fusion can be esfusion's own
        return self.completed.explanations.get(key) or self.ranked.explain(key)


def as_others_rank(values: Ranking, parts: Sequence[Part], key: DocKey) -> float:
    """Returns, for a document that a leg cannot see, the leg's value at the rank where the others put it."""
    rank = max((other.rank_of.get(key, 0) for other in parts if other.weight), default=0)
    return next(islice(values.values(), rank - 1, None), 0.0) if rank else 0.0
