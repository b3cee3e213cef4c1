"""A search's legs, retrieved once, on which any profile can then be scored without the cluster."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from msgspec import Raw

from esfusion.config import Profile
from esfusion.engines.source import text_keys, values_at
from esfusion.errors import EsfusionError
from esfusion.fusion.rule import leg_rules
from esfusion.ranking.scoring import scored
from esfusion.ranking.traits import Completed, Evidence, LegTraits
from esfusion.search.details import Live, Wanted
from esfusion.search.legs import Ranked
from esfusion.wire import Json, Plan

_AT_ONCE = 500  # documents


@dataclass(slots=True)
class Documents:
    """What is kept of the candidates' documents. Queries share it, so each is fetched once."""

    wanted: bool = True
    fields: Sequence[str] = ()  # beside the texts
    sources: dict[Hashable, Json] = field(default_factory=dict)
    vectors: dict[Hashable, bytes | None] = field(default_factory=dict)
    has_vectors: bool = False


@dataclass(slots=True)
class Recording:
    """A profile whose `recording` is this fills it in, in place of answering. Keys are (index, id, routing)."""

    documents: Documents
    legs: Sequence[LegTraits] = ()
    children: Sequence[Ranked] = ()
    stated_weights: Sequence[float] | None = None
    completed: Mapping[int, Completed] = field(default_factory=dict)
    notes: Json = field(default_factory=dict)

    def record(self, live: Live, legs: Sequence[LegTraits], children: Sequence[Ranked], weights: Any) -> Plan[None]:
        self.legs, self.stated_weights, kept = legs, weights, self.documents
        self.children = [Ranked(child.name, child.scores, None) for child in children]
        candidates = dict.fromkeys(chain.from_iterable(child.scores for child in children))
        missing = {at: [key for key in candidates if key not in child.scores] for at, child in enumerate(children)}
        self.completed = yield from live.complete(missing, tell_unseen=True)
        new = [key for key in candidates if key not in kept.sources and kept.wanted]
        names = {*kept.fields, *(name for leg in legs if leg.words for name in leg.words.fields)}
        tops = {name.partition(".")[0] for name in names}
        for start in range(0, len(new), _AT_ONCE):
            batch = new[start : start + _AT_ONCE]
            evidence = yield from live.look_at(batch, {})
            kept.vectors |= evidence.vectors or {}
            kept.has_vectors |= evidence.vectors is not None
            for key in batch:
                kept.sources[key] = _kept_of(live.source_of(key), tops)

    def ranking(self, profile: Profile) -> dict[Any, float]:
        """What that profile would serve, down to the end of its fused list."""
        names, ids = [child.name for child in self.children], [leg.id for leg in self.legs]
        rules = leg_rules(profile.rule, names, ("fusion",), self.stated_weights, ids)
        try:
            next(scored(profile, "", self.children, self.legs, rules, self))
        except StopIteration as end:
            scores: dict[Any, float] = end.value.scores
            return scores
        raise AssertionError("a recording asks nothing of the cluster")

    def complete(self, wanted: Wanted) -> Plan[Mapping[int, Completed]]:
        answers = {}
        for at, keys in wanted.items():
            if keys and (known := self.completed.get(at)):
                listed = self.children[at].scores  # deeper than the profile's own list
                scores = {key: score for key in keys if (score := listed.get(key, known.scores.get(key))) is not None}
                answers[at] = Completed(scores, known.unseen)
        return answers
        yield

    def look_at(self, head: Collection[Hashable], wanted: Wanted) -> Plan[Evidence]:
        return Evidence(
            (yield from self.complete(wanted)), self.documents.vectors if self.documents.has_vectors else None
        )

    def source_of(self, key: Hashable) -> Json:
        return self.documents.sources.get(key, {})

    def value_of(self, key: Hashable, name: str | None) -> Hashable:
        raise EsfusionError("a recording has no values for `dedup_by`")


def _kept_of(source: Json, tops: Collection[str]) -> Json:
    """The texts, and all that is under these top-level names or patterns."""
    texts = {name: next(values_at(source, name), "") for name in text_keys(source)}
    return texts | {
        name: value.copy() if isinstance(value, Raw) else value  # a view would keep the whole reply in memory
        for name, value in source.items()
        if name not in texts and any(fnmatchcase(name.partition(".")[0], top) for top in tops)
    }
