"""The check of the cut-off that a text search's kNN leg gets."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from esfusion.doctor.findings import Notes
from esfusion.routing.call import Call
from esfusion.routing.plans import reply_of, served
from esfusion.search.probes import LONGEST_WORD
from esfusion.wire import Json, Plan, Wait

_TRIES, _PAUSE_SECONDS = 20, 0.5


def check_cutoff(notes: Notes, call: Call, profile: str, fields: Sequence[str], words: str) -> Plan[None]:
    """Reports the floors of text searches in the script of these words, if the profile finds them from the index."""
    letters = "".join(filter(str.isalpha, words))[:LONGEST_WORD] or "text"
    short = yield from _added_leg(call, profile, fields, letters)
    if not short:
        return None
    long = short.get("floor") and (yield from _added_leg(call, profile, fields, " ".join([letters] * LONGEST_WORD)))
    if long and long["floor"]:
        floors = f"{short['floor']:.4g}, or {long['floor']:.4g} for more than {LONGEST_WORD} characters"
        return notes.ok(f"the cut-off is what nonsense scores: a text search's kNN hits must score above {floors}")
    if (long or short).get("floor_note") == "unmeasurable":
        return notes.ok("a text search's kNN hits have no cut-off, since nonsense has no score of its own here")
    return notes.warn(
        "the probes for a text search's cut-off fail or are slow, so nonsense may find documents",
        "Check that the embedder takes 16 texts at once, or state a `floor`",
    )


def _added_leg(call: Call, profile: str, fields: Sequence[str], text: str) -> Plan[Json | None]:
    """Returns what `explain` says of the leg with a cut-off, once its probes have had time to end."""
    body, leg = {"query": {"multi_match": {"query": text, "fields": fields}}, "_source": False}, None
    for _ in range(_TRIES):
        reply = yield from reply_of(served(call, body, {"profile": profile, "explain": True}))
        legs: list[Json] = reply.body.get("fusion", {}).get("legs", []) if reply.ok else []
        leg = next((leg for leg in legs if "floor" in leg), None)
        if not leg or leg.get("floor_note") != "pending":
            break
        yield [Wait(Future(), time.monotonic() + _PAUSE_SECONDS)]
    return leg
