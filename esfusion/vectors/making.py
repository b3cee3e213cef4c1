"""Makes the vectors of documents' texts. `embed` and `embed_writes` both come here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from esfusion.config.models import EmbedderSpec
from esfusion.engines.source import values_at, vectors_at
from esfusion.vectors.passages import cut
from esfusion.vectors.recipe import Recipe, Texts, parts_in, title_and_others, titled, whole_text
from esfusion.wire import Embed, Json, Plan, Refused, Reply, loads

PLAIN_TEXT = "a"  # every model that works can embed it
MOST_PASSAGES = 10_000  # the engines' limit on a document's nested objects
_TEXTS_IN_A_STEP, _TEXTS_IN_A_LOCAL_STEP, _STEPS_AT_ONCE = 32, 256, 8  # a step succeeds or fails as a whole
_SAME_MODEL = 0.7  # a cosine. Another precision, prompt or length gives more, and another space about 0
_TOO_LONG = f"its text has more than {MOST_PASSAGES:,} passages"

Part = Sequence[Any]  # a passage's path, start, end and key


class Embedded(NamedTuple):
    vectors: NDArray[np.float32]  # of unit length: a row for each passage, or one for the whole text
    parts: Sequence[Part] = ()

    @classmethod
    def of(cls, vectors: Sequence[Any], parts: Sequence[Part] = ()) -> "Embedded | None":
        """Returns None unless they are numbers that have a direction."""
        try:
            rows = np.array(vectors, np.float32, ndmin=2)
        except (TypeError, ValueError):
            return None
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return cls(rows / lengths, parts) if np.all((lengths > 0) & np.isfinite(lengths)) else None


def embedded_in(recipe: Recipe, source: Json, texts: Texts) -> Embedded | None:
    """Returns the vectors that a document holds itself, if its fingerprint says that they are those of its text."""
    if next(values_at(source, recipe.fingerprint_field), None) != recipe.fingerprint(texts):
        return None
    if recipe.rule.passages and title_and_others(texts)[0]:  # those that documents hold were made without it
        return None
    vectors, parts = vectors_at(source, recipe.rule.vector_field), parts_in(recipe.rule, source)
    return Embedded.of(vectors, parts) if vectors and len(vectors) == (len(parts) or 1) else None


def is_of_this_model(recipe: Recipe, texts: Texts, stored: Embedded) -> Plan[bool]:
    """Tries a local model on one document. Its fingerprint does not show if a Dense layer was left out of a vector."""
    (made,) = (yield from DocumentEmbedder(recipe).embed([texts], {})) if recipe.rule.embedder.is_local else [stored]
    if isinstance(made, str):
        return False
    return made.vectors.shape[1] == stored.vectors.shape[1] and float(made.vectors[0] @ stored.vectors[0]) > _SAME_MODEL


@dataclass
class DocumentEmbedder:
    """Embeds for one piece of work, and does not wait twice for a model that is down."""

    recipe: Recipe
    outage: Reply | None = None

    def embed(self, documents: Sequence[Texts], known: Mapping[str, Any]) -> Plan[list[Embedded | str]]:
        """Returns each document's vectors, or why it has none. `known` has the vectors of passages by their keys."""
        pieces = yield from self._pieces(documents)
        embeddable = (piece for each in pieces if not isinstance(each, str) for piece in each)
        new = [text for text, part in embeddable if not (part and part[-1] in known)]
        made = yield from self._embed(self.recipe.rule.embedder, list(dict.fromkeys(new)))

        def result(own: list[tuple[str, Part]]) -> Embedded | str:
            found = [known[at[-1]] if at and at[-1] in known else made.get(text, self.outage) for text, at in own]
            if failure := next((each for each in found if isinstance(each, Reply)), None):
                return str(failure.cause["reason"])
            vectors = [loads(each) if isinstance(each, Raw) else each for each in found]
            return Embedded.of(vectors, [part for _, part in own if part]) or "the model gave it a vector of zeros"

        return [each if isinstance(each, str) else result(each) for each in pieces]

    def _pieces(self, documents: Sequence[Texts]) -> Plan[list[list[tuple[str, Part]] | str]]:
        """Returns the texts to embed for each document, or why it cannot be cut into those."""
        recipe, settings, found = self.recipe, self.recipe.rule.passages, list[list[tuple[str, Part]] | str]()
        if not settings:
            return [[(whole_text(texts), ())] for texts in documents]
        fits = [sum(map(len, texts.values())) <= MOST_PASSAGES * settings.characters for texts in documents]
        apart = [title_and_others(texts) if ok else ("", {}) for texts, ok in zip(documents, fits, strict=True)]
        try:
            cuttable = [(title, text) for title, others in apart for text in others.values()]
            spans = iter((yield from cut(recipe.rule.embedder, settings, cuttable)))
        except Refused as refusal:
            self.outage = refusal.reply
            return [str(refusal.reply.cause["reason"])] * len(documents)
        for title, others in apart:
            pieces: list[tuple[str, Part]] = [
                (read := titled(title, text[start:end]), (path, start, end, recipe.passage_key(read)))
                for path, text in others.items()
                for start, end in next(spans)
            ]
            found.append(pieces if 0 < len(pieces) <= MOST_PASSAGES else _TOO_LONG)
        return found

    def _embed(self, spec: EmbedderSpec, texts: list[str]) -> Plan[dict[str, Raw | Reply]]:
        """Returns each text's vector, or the model's refusal of it. What an outage kept back is left out."""
        size = _TEXTS_IN_A_LOCAL_STEP if spec.is_local else _TEXTS_IN_A_STEP
        waiting = [texts[start : start + size] for start in range(0, len(texts), size)]
        results: dict[str, Raw | Reply] = {}
        suspects: set[str] = set()
        while waiting and not self.outage:
            batches, waiting = waiting[:_STEPS_AT_ONCE], waiting[_STEPS_AT_ONCE:]
            replies = yield [Embed(spec, batch, "document") for batch in batches]
            failed = [(batch, reply) for batch, reply in zip(batches, replies, strict=True) if not reply.ok]
            for batch, reply in zip(batches, replies, strict=True):
                if reply.ok:
                    results.update(zip(batch, reply.body, strict=True))
            if failed and (outage := (yield from _outage(spec, [reply for _, reply in failed]))):
                self.outage = outage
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


def _outage(spec: EmbedderSpec, failures: list[Reply]) -> Plan[Reply | None]:
    """Returns a failure if the model is down or busy, and None if it only refuses some text."""
    if busy := [reply for reply in failures if reply.headers or reply.status in (429, 504)]:
        return max(busy, key=retry_after)
    (reply,) = yield [Embed(spec, [PLAIN_TEXT], "document")]
    return None if reply.ok else reply


def retry_after(failure: Reply) -> float:
    """Returns the seconds that a service asked to be left alone, or 0."""
    return float((failure.headers or {}).get("retry-after", 0))
