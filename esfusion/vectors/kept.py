"""What a search must know of the vectors that esfusion keeps. The right to search is enough to find it out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from esfusion.config.settings import TextRule
from esfusion.engines.mappings import read
from esfusion.engines.memory import SHORT, UNTIL_REFRESH, Fact, Facts
from esfusion.errors import EsfusionError
from esfusion.vectors.layout import MARK, OWN
from esfusion.vectors.recipe import SUFFIX, model_prefix
from esfusion.wire import Plan, ask, dumps


@dataclass(frozen=True, slots=True)
class Kept:
    """esfusion's fields in the indices of a search."""

    fingerprints: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()  # without those that the application shares

    @property
    def hidden(self) -> tuple[str, ...]:
        return *self.vectors, *self.fingerprints


class OtherModel(EsfusionError):
    """A query's vector would be held against those of another model."""


_KEPT = Fact[Kept]("kept fields", SHORT)
_KEPT_SO_FAR = Fact[Kept]("kept fields, of which more may be added at any moment", UNTIL_REFRESH)
_HAS_OTHER_MODELS = Fact[bool]("holds another model's vectors", UNTIL_REFRESH)


def remembered(facts: Facts) -> Kept | None:
    return facts.get(_KEPT) or facts.get(_KEPT_SO_FAR)


def kept_fields(facts: Facts, params: Mapping[str, str], rule: TextRule) -> Plan[Kept]:
    if kept := remembered(facts):
        return kept
    rules = (rule, *rule.others)
    names = ",".join([f"*{SUFFIX}", *(each.vector_field for each in rules)])
    (reply,) = yield [read(facts.target, "_field_caps", params, fields=names)]
    fields = reply.body.get("fields", {}) if reply.ok else {}  # if it failed, so will the search
    marks = {name: kinds.get("keyword", {}).get("meta", {}).get(MARK) for name, kinds in sorted(fields.items())}
    fingerprints = tuple(name for name, mark in marks.items() if mark)
    kept = Kept(fingerprints, tuple(name.removesuffix(SUFFIX) for name in fingerprints if marks[name] == [OWN]))
    expected = [each.stored_field + SUFFIX if rule.embed_writes else each.vector_field for each in rules]
    facts.put(_KEPT if fields.keys() >= set(expected) else _KEPT_SO_FAR, kept)
    return kept


def require_own_model(facts: Facts, params: Mapping[str, str], rule: TextRule) -> Plan[None]:
    """Raises `OtherModel` if the rule's field holds any vector that its embedder's cannot be compared with."""
    kept = yield from kept_fields(facts, params, rule)
    if rule.stored_field + SUFFIX not in kept.fingerprints:
        return
    if (yield from facts.recall(_HAS_OTHER_MODELS, _has_other_models(facts.target, params, rule), rule)):
        why = f"[{rule.stored_field}] holds vectors of another model than the embedder [{rule.embedder.name}]"
        raise OtherModel(f"{why}. Use their model, or run `esfusion embed`")


def _has_other_models(target: str, params: Mapping[str, str], rule: TextRule) -> Plan[bool]:
    # Only the first fingerprint, and the first after this model's. A cluster may forbid a `range` on a keyword.
    prefix, sources = model_prefix(rule.embedder), [{"print": {"terms": {"field": rule.stored_field + SUFFIX}}}]
    first = {"size": 1, "sources": sources}
    aggs = {"first": {"composite": first}, "next": {"composite": first | {"after": {"print": f"{prefix}~"}}}}
    body = dumps({"size": 0, "track_total_hits": False, "aggs": aggs})
    reply = yield from ask(replace(read(target, "_search", params), method="POST", body=body))
    found = (
        bucket["key"]["print"] for each in reply.body.get("aggregations", {}).values() for bucket in each["buckets"]
    )
    return any(not fingerprint.startswith(prefix) for fingerprint in found)
