"""Keeps very large fields out of the documents that are fetched only to be ranked.

The cluster copies a whole source out as it is stored, but must parse one to filter it. So sources are read whole,
unless a search has shown that the index has such fields.
"""

from collections.abc import Collection, Iterable
from itertools import chain, islice

from msgspec import Raw

from esfusion.engines.memory import Fact
from esfusion.engines.source import ONE_VECTOR
from esfusion.search.job import Job
from esfusion.wire import Json, dumps

_BULKY = Fact[frozenset[str]]("bulky fields", 3600.0, is_hint=True)
_MOST_BYTES = 50_000  # of a top-level field, on average over a search's first documents
_SAMPLE = 5


def known_bulky(job: Job) -> frozenset[str]:
    """Returns the fields to leave out. Only weighing does without them: fitted profiles were measured with them."""
    return (job.profile.weighs and job.target.facts.get(_BULKY)) or frozenset()


def source_without(fields: Collection[str]) -> Json | None:
    """Returns the `_source` option that leaves these fields out."""
    return {"excludes": sorted(fields)} if fields else None


def find_bulky(job: Job, sources: Iterable[Json]) -> frozenset[str]:
    """Returns the very large fields of these sources, and remembers them. A single vector is needed at any size."""
    sample, sizes = list(islice(sources, _SAMPLE if job.profile.weighs else 0)), dict[str, int]()
    for name, value in chain.from_iterable(source.items() for source in sample):
        written = value if isinstance(value, Raw) else dumps(value)
        if len(written) > _MOST_BYTES and not (ONE_VECTOR.match(memoryview(written)) or "*" in name):
            sizes[name] = sizes.get(name, 0) + len(written)
    bulky = frozenset(name for name, size in sizes.items() if size > _MOST_BYTES * len(sample))
    if bulky:
        job.target.facts.put(_BULKY, bulky | known_bulky(job))
    return bulky
