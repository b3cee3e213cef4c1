"""Keeps very large fields out of the documents that are fetched only to be ranked.

The cluster copies a whole source out as it is stored, but must parse one to filter it. So sources are read whole,
unless a search has shown that the index has such fields.
"""

from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b

from msgspec import Raw

from esfusion.engines.memory import Fact
from esfusion.engines.source import ONE_VECTOR
from esfusion.search.job import Job
from esfusion.search.retrieval.legs import LegSpec
from esfusion.syntax.words import words_of
from esfusion.wildcards import matches
from esfusion.wire import Json, dumps

_BULKY = Fact[frozenset[str]]("bulky fields", 3600.0, is_hint=True)
_MOST_BYTES = 50_000  # of a top-level field
_SAMPLE, _MANY = 5, 10  # hits


def known_bulky(job: Job, legs: Sequence[LegSpec]) -> frozenset[str]:
    """Returns the fields to leave out. Only weighing does without any: fitted profiles were measured with them."""
    known = job.target.facts.get(_BULKY) if job.profile.weighs else None
    if not known:
        return frozenset()
    return (known - _searched(known, legs)) | (job.target.facts.get(_BULKY, _filters(legs)) or frozenset())


def source_without(fields: Collection[str]) -> Json | None:
    """Returns the `_source` option that leaves these fields out."""
    return {"excludes": sorted(fields)} if fields else None


def find_bulky(job: Job, legs: Sequence[LegSpec], sources: Sequence[Json]) -> frozenset[str]:
    """Returns the very large fields of these sources that ranking does without, and remembers them.

    Leaving out a searched field changes the order. So that takes a field which is large in every one of many hits, and
    holds only for searches with the same filters.
    """
    if not job.profile.weighs:
        return frozenset()
    facts = job.target.facts
    large = frozenset(
        name for source in sources[:_SAMPLE] for name, value in source.items() if _is_large(value) and "*" not in name
    )
    if not large:
        return frozenset()
    searched = _searched(large, legs)
    throughout = frozenset(
        name for name in searched if len(sources) >= _MANY and all(_is_large(each.get(name)) for each in sources)
    )
    facts.put(_BULKY, large | (facts.get(_BULKY) or frozenset()))
    if throughout:
        facts.put(_BULKY, throughout | (facts.get(_BULKY, _filters(legs)) or frozenset()), _filters(legs))
    return (large - searched) | throughout


def _is_large(value: object) -> bool:
    """Tells whether a value is large, and is not a single vector, which is needed at any size."""
    written = value if isinstance(value, Raw) else dumps(value)
    return len(written) > _MOST_BYTES and not ONE_VECTOR.match(memoryview(written))


def _searched(names: Iterable[str], legs: Sequence[LegSpec]) -> frozenset[str]:
    """Returns those of these top-level fields that hold a leg's text or vectors."""
    texts = [field for leg in legs if (words := words_of(leg.query)) for field in words.fields]
    tops = [field.partition(".")[0] for field in (*texts, *(leg.dense_field or "" for leg in legs))]
    return frozenset(name for name in names if any(matches(top, name.partition(".")[0]) for top in tops))


def _filters(legs: Sequence[LegSpec]) -> bytes:
    return blake2b(dumps([leg.restrictions for leg in legs if leg.is_vector]), digest_size=16).digest()
