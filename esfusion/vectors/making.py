"""Makes the vectors and fingerprints of documents. `embed`, `embed_writes` and `load` all come here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Raw

from esfusion.config.models import EmbedderSpec
from esfusion.errors import EsfusionError
from esfusion.responses import elements
from esfusion.vectors import paths
from esfusion.vectors.passages import cut
from esfusion.vectors.recipe import Recipe, has_text, whole_text
from esfusion.wire import Embed, Json, Plan, Refused, Reply

PLAIN_TEXT = "a"  # every model that works can embed it
# A step succeeds or fails as a whole. A local model sorts its texts by length, which pays with more of them.
_TEXTS_IN_A_STEP, _TEXTS_IN_A_LOCAL_STEP, _STEPS_AT_ONCE = 32, 256, 8


class Wanted(NamedTuple):
    """A document that is about to be written."""

    source: Json
    earlier: Sequence[Json] = ()  # versions of it, whose vectors are used again where the text is the same
    trusts_vector: bool = False  # a vector without a fingerprint is the writer's own, for this very text


class Made(NamedTuple):
    values: Json  # to write, by path. None stands for no value
    problem: str | None = None  # why a vector is missing


class _Part(NamedTuple):
    """A text that gets a vector: all of a document's, or a passage."""

    text: str
    key: str
    place: Json | None = None


@dataclass
class Maker:
    """Embeds for one piece of work, and does not wait twice for a model that is down."""

    removes_stale_in_outage: bool = True
    outages: dict[EmbedderSpec, Reply] = field(default_factory=dict)

    def make(self, recipes: Sequence[Recipe], documents: Sequence[Wanted]) -> Plan[list[Made]]:
        """Returns the values that make each document fresh. Where the model fails, they remove a stale vector."""
        results = [Made({})] * len(documents)
        for recipe in recipes:
            more = yield from self._make_field(recipe, documents)
            results = [Made(a.values | b.values, a.problem or b.problem) for a, b in zip(results, more, strict=True)]
        return results

    def _make_field(self, recipe: Recipe, documents: Sequence[Wanted]) -> Plan[list[Made]]:
        texts = [recipe.texts(document.source) for document in documents]
        results = [_without_model(recipe, *each) for each in zip(documents, texts, strict=True)]
        due = [place for place, made in enumerate(results) if made is None]
        parts = yield from self._parts(recipe, [texts[place] for place in due])
        known = [_passage_vectors(recipe, documents[place]) for place in due]
        new = [part.text for own, has in zip(parts, known, strict=True) for part in own if part.key not in has]
        embedded = yield from self._embed(recipe.rule.embedder, list(dict.fromkeys(new)))
        for place, own, has in zip(due, parts, known, strict=True):
            vectors = [has[part.key] if part.key in has else embedded.get(part.text) for part in own]
            if problem := self._problem_with(recipe, vectors):
                waits = recipe.rule.embedder in self.outages and not self.removes_stale_in_outage
                results[place] = Made({} if waits else _on_failure(recipe, documents[place].source), problem)
            elif recipe.rule.passages:
                stored = [
                    {**(part.place or {}), "key": part.key, "vector": vector}
                    for part, vector in zip(own, vectors, strict=True)
                ]
                results[place] = Made(recipe.values(stored, recipe.fingerprint(texts[place])))
            else:
                results[place] = Made(recipe.values(vectors[0], recipe.fingerprint(texts[place])))
        return [made for made in results if made is not None]

    def _parts(self, recipe: Recipe, documents: list[list[str]]) -> Plan[list[list[_Part]]]:
        """Returns the texts to embed for each document. There are none if they could not be cut."""
        spec, settings = recipe.rule.embedder, recipe.rule.passages
        if not settings:
            return [[_Part(whole_text(texts), "")] for texts in documents]
        try:
            spans = iter((yield from cut(spec, settings, [text for texts in documents for text in texts])))
        except Refused as refusal:
            self.outages[spec] = refusal.reply
            return [[] for _ in documents]
        return [
            [
                _Part(text[start:end], recipe.passage_key(text[start:end]), {"field": path, "start": start, "end": end})
                for path, text in zip(recipe.paths, texts, strict=True)
                for start, end in next(spans)
            ]
            for texts in documents
        ]

    def _embed(self, spec: EmbedderSpec, texts: list[str]) -> Plan[dict[str, Raw | Reply]]:
        """Returns each text's vector, or the model's refusal of it. What an outage kept back is left out."""
        size = _TEXTS_IN_A_LOCAL_STEP if spec.is_local else _TEXTS_IN_A_STEP
        waiting = [texts[start : start + size] for start in range(0, len(texts), size)]
        results: dict[str, Raw | Reply] = {}
        suspects: set[str] = set()
        while waiting and spec not in self.outages:
            batches, waiting = waiting[:_STEPS_AT_ONCE], waiting[_STEPS_AT_ONCE:]
            replies = yield [Embed(spec, batch, "document") for batch in batches]
            failed = [(batch, reply) for batch, reply in zip(batches, replies, strict=True) if not reply.ok]
            for batch, reply in zip(batches, replies, strict=True):
                if reply.ok:
                    results.update(zip(batch, reply.body, strict=True))
            if failed and (outage := (yield from _outage(spec, [reply for _, reply in failed]))):
                self.outages[spec] = outage
                break
            # The model works, so a text is at fault. It must fail twice alone, since an outage may just have ended.
            for batch, reply in failed:
                if len(batch) > 1:
                    waiting += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                elif batch[0] in suspects:
                    results[batch[0]] = reply
                else:
                    suspects.add(batch[0])
                    waiting.append(batch)
        return results

    def _problem_with(self, recipe: Recipe, vectors: list[Raw | Reply | None]) -> str | None:
        """Says why these cannot be a document's vectors. The cluster would refuse the document along with them."""
        spec = recipe.rule.embedder
        for vector in vectors or [None]:
            if not isinstance(vector, Raw):
                return str((vector or self.outages[spec]).cause["reason"])
            if recipe.dimensions not in (None, found := dimensions_of(vector)):
                reason = (
                    f"embedder [{spec.name}] makes vectors of {found} dimensions, and {recipe.field} holds "
                    f"{recipe.dimensions}. Give the rule another `vector_field`"
                )
                self.outages[spec] = Reply(400, EsfusionError(reason).body())
                return reason
        return None


def dimensions_of(vector: Raw) -> int:
    return bytes(vector).count(b",") + 1


def _outage(spec: EmbedderSpec, failures: list[Reply]) -> Plan[Reply | None]:
    """Returns a failure if the model is down or busy, and None if it only refuses some text."""
    if busy := [reply for reply in failures if reply.headers or reply.status in (429, 504)]:
        return max(busy, key=retry_after)
    (reply,) = yield [Embed(spec, [PLAIN_TEXT], "document")]
    return None if reply.ok else reply


def retry_after(failure: Reply) -> float:
    """Returns the seconds that a service asked to be left alone, or 0."""
    return float((failure.headers or {}).get("retry-after", 0))


def _without_model(recipe: Recipe, document: Wanted, texts: list[str]) -> Made | None:
    """Returns a document's values, if they take no call to the model."""
    fingerprint = recipe.fingerprint(texts)
    given, given_fingerprint = recipe.stored(document.source)
    if given is not None and given_fingerprint is None and document.trusts_vector:
        return Made(recipe.values(given, fingerprint))
    for version in (document.source, *document.earlier):
        vectors, found = recipe.stored(version)
        if vectors is not None and found == fingerprint:
            return Made(recipe.values(vectors, fingerprint))
    return None if has_text(texts) else Made(_on_failure(recipe, document.source))


def _on_failure(recipe: Recipe, source: Json) -> Json:
    """Returns values that remove a stale vector. One without a fingerprint stays until there is a better one."""
    vectors, fingerprint = recipe.stored(source)
    return {} if vectors is not None and fingerprint is None else recipe.values(None, None)


def _passage_vectors(recipe: Recipe, document: Wanted) -> dict[str, Any]:
    """Returns the vectors of the passages that a document has or had, by their keys."""
    known = {}
    for version in (*document.earlier, document.source) if recipe.rule.passages else ():
        for passage in stored_passages(recipe.stored(version)[0]):
            if isinstance(passage.get("vector"), Raw) and isinstance(key := paths.parsed(passage.get("key")), str):
                known[key] = passage["vector"]
    return known


def stored_passages(value: Any) -> list[Json]:
    """Returns the objects in a field of passages, with their values unparsed."""
    if isinstance(value, Raw) and memoryview(value)[0] == ord("["):
        value = elements(value)
    return [found for each in value if (found := paths.as_object(each))] if isinstance(value, list) else []
