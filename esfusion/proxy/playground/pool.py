"""The hits to judge for one query: the best of every ranking, in an order that gives none of them away."""

import hashlib

from esfusion.engines.mappings import index_names
from esfusion.errors import EsfusionError
from esfusion.proxy.playground.documents import documents, key_of
from esfusion.proxy.playground.rankings import PAGE, hits_in, problem_in, rankings
from esfusion.proxy.playground.setting import Setting
from esfusion.routing.plans import reply_of
from esfusion.wire import Json, Plan, dumps


def pool(setting: Setting, text: str, top: int) -> Plan[Json]:
    """Returns the documents in a blind order, and each ranking's `top` keys by its name."""
    replies = yield from rankings(setting, text, with_native=True)
    fused, native = replies.pop("fused"), replies.pop("native")
    if native.status != 400:  # with 400, not even compat can fuse this search in the engine's way
        # As a rule's profile, `native` would mean the lexical search, so that name would mislead here.
        replies["engine fusion"] = native
    if setting.name != "auto":  # tuning starts from auto, so its hits need grades too
        replies["auto"] = yield from reply_of(setting.as_auto().fused(text, PAGE))
    replies[f"profile {setting.name}" if setting.name in replies else setting.name] = fused

    for name, reply in replies.items():
        if problem := problem_in(reply):  # it would pass for a poor ranking
            raise EsfusionError(f"{name} cannot be judged. {problem}", status=502 if reply.ok else reply.status)
    lists = {name: hits_in(reply)[:top] for name, reply in replies.items()}
    found = yield from documents(setting, (hit for hits in lists.values() for hit in hits))
    # A hash shuffles them, and in the same way after a reload.
    order = sorted(found, key=lambda key: hashlib.sha256(dumps([text, key])).digest())
    return {
        "query": text,
        "documents": {key: found[key] for key in order},
        "rankings": {name: [key_of(hit) for hit in hits] for name, hits in lists.items()},
        "indices": (yield from index_names(setting.call.target, {})),
    }
