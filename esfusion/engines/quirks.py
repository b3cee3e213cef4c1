"""What some clusters and vector fields refuse. A searcher may not read mappings, so each is learnt from its error."""

from enum import Enum

from esfusion.engines.knn import vector_fields
from esfusion.engines.memory import LONG, SHORT, Fact, Facts
from esfusion.wire import Json, Reply

REFUSES_PREFERENCE = Fact[bool]("refuses preference", LONG, of_target=False, is_hint=True)


class Quirk(Enum):
    """Something that a vector field refuses, with the words of that refusal."""

    NO_FILTER = "does not support filters"  # nmslib
    NO_BEAM = "Unknown parameter 'ef_search'"  # faiss IVF
    SPARSE = "using a sparse model"  # a `semantic` field that matches by tokens, and takes no k


_OF_FIELD = Fact[frozenset[Quirk]]("quirks of a field", SHORT, is_hint=True)


def quirks_of(facts: Facts, query: Json) -> set[Quirk]:
    """Returns what is known to be refused by the vector fields that this query searches."""
    return {quirk for name in vector_fields(query) for quirk in facts.get(_OF_FIELD, name) or ()}


def learn_quirks(facts: Facts, query: Json | None, reply: Reply) -> bool:
    """Remembers what a search's failure tells of its vector fields. Returns whether any of that is new."""
    failure = reply.body["_shards"].get("failures") if reply.ok else reply.body
    if not failure:
        return False
    told = frozenset(quirk for quirk in Quirk if quirk.value in str(failure))
    known = {name: facts.get(_OF_FIELD, name) or frozenset() for name in vector_fields(query)}
    new = {name: quirks | told for name, quirks in known.items() if not told <= quirks}
    for name, quirks in new.items():
        facts.put(_OF_FIELD, quirks, name)
    return bool(new)
