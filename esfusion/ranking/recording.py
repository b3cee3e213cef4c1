"""A search's legs, retrieved once, on which any profile can then be scored without the cluster."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Raw

from esfusion.config import Profile
from esfusion.engines.documents import DocKey
from esfusion.engines.source import text_keys, values_at
from esfusion.errors import EsfusionError
from esfusion.fusion.rule import LegRule, leg_rules
from esfusion.ranking.fuse import Completed, Missing, Ranked, calibrate, fuse, head_of, screen
from esfusion.ranking.refine import Evidence, refine
from esfusion.request.search import LegTraits
from esfusion.wire import Json


@dataclass(slots=True)
class Documents:
    """What is kept of the candidates' documents. Queries share it, so each is fetched once."""

    wanted: bool = True
    fields: Sequence[str] = ()  # to keep beside the texts
    sources: dict[DocKey, Json] = field(default_factory=dict)
    vectors: dict[DocKey, bytes | None] | None = None  # None without a vector leg

    def keep(self, evidence: Evidence, legs: Sequence[LegTraits]) -> None:
        names = {*self.fields, *(name for leg in legs if leg.text for name in leg.text.paths)}
        top_names = {name.partition(".")[0] for name in names}
        self.sources |= {key: _kept_of(source, top_names) for key, source in evidence.sources.items()}
        if evidence.vectors is not None:
            self.vectors = self.vectors or {}
            self.vectors.update(evidence.vectors)


@dataclass(frozen=True, slots=True)
class Recording:
    """One query's legs, each with its scores for all the candidates. Keys are (index, id, routing)."""

    documents: Documents
    legs: Sequence[LegTraits]
    children: Sequence[Ranked]
    stated_weights: Sequence[float] | None = None
    completed: Mapping[int, Completed] = field(default_factory=dict)
    far: Set[DocKey] = frozenset()  # an added leg's hits beyond its cut-off
    unmatched: Set[DocKey] = frozenset()  # and those that lack words which the text requires

    def ranking(self, profile: Profile) -> dict[Any, float]:
        """Returns what that profile would serve, down to the end of its fused list."""
        if profile.dedup_by:
            raise EsfusionError("a recording has no values for `dedup_by`")
        names, ids = [child.name for child in self.children], [leg.id for leg in self.legs]
        rules = leg_rules(profile.rule, names, ("fusion",), self.stated_weights, ids)
        lists = screen(profile, self._cut_off(profile, rules), self.legs, rules)
        ranked = fuse(profile, "", lists, self._complete(lists.missing))
        if head := head_of(profile, ranked, self.legs):
            evidence = Evidence(self.documents.sources, self._complete(head.missing), self.documents.vectors)
            ranked = refine(profile, ranked, self.legs, head, evidence)
        return calibrate(profile, ranked).scores

    def _cut_off(self, profile: Profile, rules: Sequence[LegRule]) -> list[Ranked]:
        """Returns the lists, with those hits of an added leg marked that this profile keeps out."""
        outside = {*(self.far if rules[-1].finds_floor else ()), *(() if profile.loosens else self.unmatched)}
        return [*self.children[:-1], replace(self.children[-1], outside=outside)]

    def _complete(self, missing: Missing) -> dict[int, Completed]:
        answers = {}
        for place, keys in missing.items():
            if keys and (completed := self.completed.get(place)):
                listed = self.children[place].scores  # deeper than the profile's own list
                known = {key: listed.get(key, completed.scores.get(key)) for key in keys}
                scores = {key: score for key, score in known.items() if score is not None}
                answers[place] = Completed(scores, completed.unseen)
        return answers


def _kept_of(source: Json, top_names: Collection[str]) -> Json:
    """Returns the texts, and all that is under these top-level names or patterns."""
    texts = {name: next(values_at(source, name), "") for name in text_keys(source)}
    return texts | {
        name: value.copy() if isinstance(value, Raw) else value  # a view would keep the whole reply in memory
        for name, value in source.items()
        if name not in texts and any(fnmatchcase(name.partition(".")[0], top) for top in top_names)
    }
