"""A quick look at whether a search concerns esfusion at all."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from esfusion.errors import EsfusionError, OverLimit
from esfusion.routing.call import Call
from esfusion.search.query_vectors import MAY_ASK_FOR_A_VECTOR
from esfusion.syntax import syntax_of
from esfusion.syntax.body import nests_deeper, parse_body, refuse_repeated_keys
from esfusion.syntax.queries import find
from esfusion.syntax.text import has_free_text
from esfusion.syntax.wrappers import without_wrappers
from esfusion.wire import PROFILE_HEADER, Json, dumps

# A body with none of these is not worth parsing.
_WORDS = (b"knn", b"hybrid", b"rrf", b"retriever", b"fusion", b"wrapper", b"pinned", b"pit", b"\\u")
# A body that does not parse is the cluster's to judge, unless it was plainly meant to be fused.
_MEANT_FOR_FUSION = re.compile(rb'"(fusion|rrf|retrievers|hybrid)"\s*:')
# For a body too large to parse. These are stricter, since a field may well be called "hybrid" or "fusion".
_FUSES = re.compile(
    rb'"retrievers"\s*:\s*\[\s*\{|"(rank|retriever)"\s*:\s*\{\s*"(rrf|linear)"\s*:'
    rb'|"hybrid"\s*:\s*\{\s*"(queries|pagination_depth|filter)"'
)
_KEY = re.compile(rb'"fusion"\s*:')
_TEXT = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)  # an unclosed one matches too, or each quote in it is tried
_MOST_KEYS = 4


@dataclass(frozen=True, slots=True)
class Recognized:
    raw: bytes
    body: Json
    syntax: str | None  # as `syntax_of` names it, or "text" for free text under a rule with an embedder
    chooses: bool  # it has a `fusion` of its own
    concerns_esfusion: bool  # or else only an experiment, if there is one


def asks_for_fusion(raw: bytes, params: Mapping[str, str], headers: Mapping[str, str]) -> bool:
    """Tells whether forwarding this search, or the start of one, would ignore what it asks for."""
    if "fusion" in params or _FUSES.search(raw) or (headers.get(PROFILE_HEADER) and b'"knn"' in raw):
        return True
    # If esfusion's key is missed here, the cluster refuses it.
    for key in islice(_KEY.finditer(raw), _MOST_KEYS):
        before = _TEXT.sub(b"", raw[: key.start()]) if key.start() < 2**20 else b""
        if before.count(b"{") - before.count(b"}") == 1:
            return True
    return False


def meant_for_fusion(raw: bytes, params: Mapping[str, str]) -> bool:
    return "fusion" in params or bool(_MEANT_FOR_FUSION.search(raw))


def recognize(call: Call, raw: bytes) -> Recognized | None:
    """Parses a search that may be esfusion's business. Raises if it plainly is, but cannot be read."""
    chosen_outside = call.header_choice is not None or "fusion" in call.params
    if not (chosen_outside or call.config.embedders or any(word in raw for word in _WORDS)):
        return None
    parsed = _parse(call, raw)
    if not parsed:
        return None
    body, raw = parsed
    chooses = chosen_outside or "fusion" in body
    if not _is_shallow(call, body, raw, chooses):
        return None
    if b'"wrapper"' in raw:
        refuse_repeated_keys(body, raw)
        opened = _parse(call, dumps(without_wrappers(body)))
        if not (opened and _is_shallow(call, *opened, chooses)):
            return None
        body, raw = opened
    syntax = _syntax(call, body, chooses)
    asks_for_vector = bool(call.text_rule and MAY_ASK_FOR_A_VECTOR.search(raw))
    is_fused_unasked = syntax is not None and (syntax != "sum" or bool(call.client_choice or call.rule))
    has_pins = call.is_concerned and bool(find(body.get("query"), "pinned"))  # which OpenSearch would refuse
    return Recognized(raw, body, syntax, chooses, chooses or asks_for_vector or is_fused_unasked or has_pins)


def _is_shallow(call: Call, body: Json, raw: bytes, chooses: bool) -> bool:
    """Tells whether a search is within `limits.nesting`. Raises for one that is not, and plainly asks for fusion."""
    if not nests_deeper(body, raw, call.config.limits.nesting):
        return True
    if chooses or _FUSES.search(raw):
        raise _too_deep(call)
    return False


def _parse(call: Call, raw: bytes) -> tuple[Json, bytes] | None:
    """Returns the body and its JSON without comments. One that cannot be read is the cluster's to judge, if it can."""
    try:
        call.config.limits.check_values("this search holds", raw)
        body, plain = parse_body(raw)
    except OverLimit:
        if asks_for_fusion(raw, call.params, call.headers):
            raise
        return None
    except (ValueError, RecursionError) as error:
        if not meant_for_fusion(raw, call.params):
            return None
        if isinstance(error, RecursionError):
            raise _too_deep(call) from None
        raise EsfusionError(f"the request body is not valid JSON: {error}", kind="x_content_parse_exception") from None
    return body if isinstance(body, dict) else {}, plain


def _syntax(call: Call, body: Json, chooses: bool) -> str | None:
    if syntax := syntax_of(body, call.params, call.config.rerankers):
        return syntax
    if chooses and "q" not in call.params and find(body.get("query"), "hybrid"):
        return "hybrid"  # where it cannot be fused, which the caller who asked for fusion is told
    return "text" if call.text_rule and has_free_text(body, call.params, call.text_rule) else None


def _too_deep(call: Call) -> OverLimit:
    problem = f"a search to be fused may be nested at most {call.config.limits.nesting} levels deep"
    return OverLimit("limits.nesting", problem, kind="parsing_exception")
