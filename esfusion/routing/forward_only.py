"""`forward_only`: every search goes to the cluster. Only esfusion's own keys are taken out, which it would refuse."""

from collections.abc import Mapping
from contextlib import suppress

from esfusion.errors import EsfusionError
from esfusion.routing.call import Forwarded
from esfusion.syntax.body import parse_body, refuse_repeated_keys
from esfusion.wire import dumps


def unfused(endpoint: str, params: Mapping[str, str], body: bytes) -> Forwarded | None:
    """None if there is nothing to take out."""
    kept = b"\n".join(map(_without_key, body.split(b"\n"))) if endpoint.startswith("_msearch") else _without_key(body)
    if kept == body and "fusion" not in params:
        return None
    return Forwarded({key: value for key, value in params.items() if key != "fusion"}, kept)


def _without_key(raw: bytes) -> bytes:
    if b'"fusion"' in raw:
        with suppress(ValueError, RecursionError, EsfusionError):  # the cluster says what is wrong
            body, plain = parse_body(raw)
            if isinstance(body, dict) and "fusion" in body:
                refuse_repeated_keys(body, plain)
                return dumps({key: value for key, value in body.items() if key != "fusion"})
    return raw
