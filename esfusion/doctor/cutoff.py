"""The check of the cut-off that a text search's kNN leg gets."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from esfusion.doctor.findings import Notes
from esfusion.routing.call import Call
from esfusion.routing.plans import reply_of, served
from esfusion.wire import Json, Plan, Wait

_TRIES, _PAUSE_SECONDS = 20, 0.5


def check_cutoff(notes: Notes, call: Call, profile: str, fields: Sequence[str], words: str) -> Plan[None]:
    """Reports the floor that a text search for these words gets, if the profile finds one from the index."""
    without_codes = " ".join(word for word in words.split() if word.isalpha()) or "text"
    body = {"query": {"multi_match": {"query": without_codes, "fields": fields}}, "_source": False}
    for _ in range(_TRIES):
        reply = yield from reply_of(served(call, body, {"profile": profile, "explain": True}))
        legs: list[Json] = reply.body.get("fusion", {}).get("legs", []) if reply.ok else []
        leg = next((leg for leg in legs if "floor" in leg), None)
        if not leg:
            return None
        if leg["floor"]:
            return notes.ok(f"a text search's kNN hits must score above {leg['floor']:.4g}, which nonsense seldom does")
        if leg["floor_note"] == "unmeasurable":
            return notes.ok("a text search's kNN hits have no cut-off, since nonsense has no score of its own here")
        yield [Wait(Future(), time.monotonic() + _PAUSE_SECONDS)]
    return notes.warn(
        "the probes for a text search's cut-off fail or are slow, so nonsense may find documents",
        "Check that the embedder takes 16 texts at once, or state a `floor`",
    )
