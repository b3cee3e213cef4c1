"""The `pinned` retriever. Its documents are found by one more leg, which takes no part in fusion."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from esfusion.engines.documents import DocKey
from esfusion.ranking.lists import Ranked
from esfusion.search.job import EVERY_SEARCH, Job
from esfusion.search.retrieval.candidates import Candidates
from esfusion.search.retrieval.legs import LegSpec, group_fields, prepare_leg
from esfusion.syntax.tree import Compound, Node, Pins
from esfusion.wire import Plan

BEST_ORGANIC = 2.0**127  # Elasticsearch caps other scores here, and the pins stand just above
_MOST_HITS = 200  # there are at most 100 pins, but an id may be in several indices


def prepare_pins(job: Job, stages: Iterable[Compound], names: Mapping[Node, str]) -> Plan[list[LegSpec]]:
    """Returns the leg of each `pinned` retriever among these stages."""
    specs = []
    for stage in stages:
        if isinstance(stage.settings, Pins):
            spec = yield from prepare_leg(job, stage.settings.leg, names[stage], _MOST_HITS)
            specs.append(spec.but(matches_only_its_hits=True, inherits=EVERY_SEARCH, group_fields=group_fields(job)))
    return specs


def pin(job: Job, candidates: Candidates, ranked: Ranked, settings: Pins) -> Ranked:
    """Returns the list with the pinned documents ahead of it."""
    found = candidates.of(settings.leg)
    pinned = found.ranked().scores if found else {}
    copies = _copies(candidates, pinned, ranked.scores, job.profile.dedup_by) if job.profile.dedup_by else set()
    organic = {
        key: min(score, BEST_ORGANIC) for key, score in ranked.scores.items() if key not in pinned and key not in copies
    }
    return replace(ranked, scores=pinned | organic)


def _copies(candidates: Candidates, pinned: Iterable[DocKey], keys: Iterable[DocKey], field: str) -> set[DocKey]:
    values = {candidates.group_of(key, field) for key in pinned} - {None}
    return {key for key in keys if candidates.group_of(key, field) in values}
