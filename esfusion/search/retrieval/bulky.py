"""Keeps very large fields out of the documents that are fetched only to be ranked.

The cluster copies a whole source out as it is stored, but must parse one to filter it. So sources are read whole,
unless a search has shown that the index has such fields.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import islice

from msgspec import Raw

from esfusion.engines.documents import DocKey
from esfusion.engines.memory import Fact
from esfusion.search.job import Job
from esfusion.wire import Json, dumps

_BULKY = Fact[frozenset[str]]("bulky fields", 3600.0, is_hint=True)
_MOST_BYTES = 50_000  # of a top-level field, on average over a search's first documents
_SAMPLE = 5


def known_bulky(job: Job, vector_field: str) -> frozenset[str]:
    """Returns the fields to leave out. The one that holds the vectors is needed at any size."""
    known = job.target.facts.get(_BULKY) or frozenset()
    return frozenset(name for name in known if not f"{vector_field}.".startswith(f"{name}."))


def source_without(fields: Collection[str]) -> Json | None:
    """Returns the `_source` option that leaves these fields out."""
    return {"excludes": sorted(fields)} if fields else None


def without_bulky(job: Job, sources: Mapping[DocKey, Json]) -> Mapping[DocKey, Json]:
    """Returns the sources as later searches will read them, and remembers which fields that leaves out."""
    sample, sizes = list(islice(sources.values(), _SAMPLE)), Counter[str]()
    for source in sample:
        sizes.update(
            {name: len(value if isinstance(value, Raw | str) else dumps(value)) for name, value in source.items()}
        )
    bulky = {name for name, size in sizes.items() if size > _MOST_BYTES * len(sample) and "*" not in name}
    if not bulky:
        return sources
    job.target.facts.put(_BULKY, frozenset(bulky) | (job.target.facts.get(_BULKY) or frozenset()))
    return {key: {name: value for name, value in each.items() if name not in bulky} for key, each in sources.items()}
