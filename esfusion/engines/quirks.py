"""What some clusters and indices refuse. A searcher may not read their settings, so each is learnt from its error."""

import re
from enum import Enum

from esfusion.engines.memory import LONG, SHORT, Fact, Facts
from esfusion.request.queries import vector_fields
from esfusion.wire import Json, Reply


class Quirk(Enum):
    """Something that a vector field refuses, with the words of that refusal."""

    NO_FILTER = "does not support filters"  # nmslib
    NO_BEAM = "Unknown parameter 'ef_search'"  # faiss IVF
    SPARSE = "using a sparse model"  # a `semantic` field that matches by tokens, and takes no k


QUIRKS_OF_FIELD = Fact[frozenset[Quirk]]("quirks of a field", SHORT, is_hint=True)
REFUSES_PREFERENCE = Fact[bool]("refuses preference", LONG, of_target=False, is_hint=True)
RESULT_WINDOW = Fact[int]("max_result_window", SHORT, is_hint=True)
_WINDOW_TOO_LARGE = re.compile(r"Result window is too large, from \+ size must be less than or equal to: \[(\d+)\]")


def learn_quirks(facts: Facts, query: Json | None, failure: Reply, chose_copies: bool) -> bool:
    """Remembers what a search's failure tells. Returns whether any of that is new, so that another try may work."""
    words = str(failure.body["_shards"]["failures"] if failure.ok else failure.body)
    if failure.status == 400 and chose_copies and re.search(r"\bpreference\b", failure.cause["reason"]):
        facts.put(REFUSES_PREFERENCE, True)
        return True
    window = min(map(int, _WINDOW_TOO_LARGE.findall(words)), default=None)
    if window and window < (facts.get(RESULT_WINDOW) or 10_000):
        facts.put(RESULT_WINDOW, window)
        return True
    told = frozenset(quirk for quirk in Quirk if quirk.value in words)
    known = {name: facts.get(QUIRKS_OF_FIELD, name) or frozenset() for name in vector_fields(query)}
    new = {name: quirks | told for name, quirks in known.items() if not told <= quirks}
    for name, quirks in new.items():
        facts.put(QUIRKS_OF_FIELD, quirks, name)
    return bool(new)
