"""The checks of an index's vectors: whether its documents have any, and whether the rule's embedder made them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from esfusion.config.settings import TextRule
from esfusion.doctor.findings import Level, Notes
from esfusion.engines.dialect import Engine
from esfusion.engines.source import text_at, texts_in, vectors_at
from esfusion.models.embedder import Embedder
from esfusion.request.queries import as_list, members_in
from esfusion.vectors.recipe import parts_in, without_markup
from esfusion.vectors.survey import Freshness
from esfusion.wire import Json, Plan, Request, ask, dumps, path_to

_SAMPLE = 7  # documents
_OTHER_TEXTS = 3  # of each document, beside those that the rule searches
# Cosines between a document's stored vector and a new one. On abstracts, related models of one size reach about 0.5,
# and one model reaches 0.85 with only the first third of the text.
_WRONG_BELOW, _SURE_FROM = 0.8, 0.9
_USE_THE_MODEL = "Use the model and the `document_prefix` that made the index's vectors, or embed the documents again"


def check_freshness(notes: Notes, found: Freshness, level: Level) -> None:
    place, embedder = found.index.name if found.index else found.rule.stored_field, found.rule.embedder.name
    share = f"{math.floor(100 * found.share)}% of the documents have a fresh vector in {place}"
    share += f" ({found.fresh:,} of {'' if found.is_exact else 'a sample of '}{found.sampled:,})"
    if found.of_other_models:
        problem = f"{place} holds vectors from another model than the embedder {embedder}"
        notes.problem(level, f"{problem}, so searches leave them out", "Use their model, or embed again")
    if found.share == 1 and (found.sampled or found.is_exact):
        notes.ok(share)
    elif found.share < 1:
        notes.problem("warn" if found.fresh else level, share, "Run `esfusion embed`")
    if found.index and (unused := [name for name in found.rule.filter_fields if name not in found.index.columns]):
        fix = "Run `esfusion embed`, once each index maps it in the same way"
        notes.warn(f"{place} cannot yet filter by {', '.join(unused)}, from `filter_fields`", fix)


def check_examples(notes: Notes, found: Freshness) -> None:
    """Embeds a few texts again, since a service can change its model under one name."""
    made = Embedder(found.rule.embedder).embed([text for text, _ in found.examples], True)
    cosines = [_best_cosine([stored], [new]) or 0.0 for (_, stored), new in zip(found.examples, made, strict=True)]
    _judge_cosine(notes, statistics.median(cosines), found.rule)


def _judge_cosine(notes: Notes, cosine: float, rule: TextRule) -> None:
    name = rule.embedder.name
    evidence = f"documents that are embedded again have a cosine of {cosine:.2f} to their own in {rule.vector_field}"
    if cosine < _WRONG_BELOW:
        notes.fail(f"the embedder {name} did not make its vectors from this text: {evidence}", _USE_THE_MODEL)
    elif cosine < _SURE_FROM:
        problem = f"the embedder {name} may not have made its vectors: {evidence}"
        notes.warn(problem, "That is expected only if they were made from a part of the text")
    else:
        notes.ok(f"the embedder {name} made its vectors: {evidence}")


@dataclass(frozen=True, slots=True)
class VectorCheck:
    """The checks of vectors that the documents hold themselves."""

    notes: Notes
    target: str
    field: str
    nested_paths: Sequence[str]  # those around the field, from the outermost
    engine: Engine

    def check_presence(self) -> Plan[int]:
        """Returns how many documents have a vector."""
        by_index = {"terms": {"field": "_index", "size": 1000}, "aggs": {"with": {"filter": self._has_vector()}}}
        response = yield from self._search({"size": 0, "aggs": {"indices": by_index}})
        indices = response.get("aggregations", {}).get("indices", {}).get("buckets", [])
        documents = sum(each["doc_count"] for each in indices)
        vectors: int = sum(each["with"]["doc_count"] for each in indices)
        fix = "Write each document with its vector, or run `esfusion embed`"
        if without := [each["key"] for each in indices if not each["with"]["doc_count"]]:
            self.notes.fail(f"no document of {', '.join(without[:5])} has a vector in {self.field}", fix)
        elif vectors < documents:
            problem = f"{documents - vectors:,} of {documents:,} documents have no vector in {self.field}"
            self.notes.warn(f"{problem}, so no kNN leg finds them", fix)
        return vectors

    def check_model(self, rule: TextRule, fields: Sequence[str], count: int) -> Plan[None]:
        """Embeds a few of the `count` documents that have a vector again, and compares."""
        shuffled = {"query": self._has_vector(), "random_score": {"seed": 0, "field": "_seq_no"}}
        body = {"size": _SAMPLE, "query": {"function_score": shuffled}}
        hits = (yield from self._search(body))["hits"]["hits"]
        sources = [hit.get("_source", {}) for hit in hits]
        guesses = [_first_passage(each, rule) if rule.passages else _likely_texts(each, fields) for each in sources]
        sample = [(vectors_at(each, self.field), texts) for each, texts in zip(sources, guesses, strict=True) if texts]
        embedder, name = Embedder(rule.embedder), rule.embedder.name
        if sample and all(stored for stored, _ in sample):
            cosines = [_best_cosine(stored, embedder.embed(texts, True)) for stored, texts in sample]
            if known := [cosine for cosine in cosines if cosine is not None]:
                _judge_cosine(self.notes, statistics.median(known), rule)
        elif sample and not self.nested_paths and count > 1:
            yield from self._check_by_searching(embedder, name, [texts[0] for _, texts in sample], fields, count)
        else:
            problem = f"cannot tell whether the embedder {name} made the vectors, since `_source` holds too little"
            self.notes.warn(problem, "Check that yourself")

    def _check_by_searching(
        self, embedder: Embedder, name: str, texts: list[str], fields: Sequence[str], count: int
    ) -> Plan[None]:
        """Checks vectors that cannot be read: under the right model, a document's own text finds it."""
        k, found = min(10, max(1, count // 20)), 0
        for text, vector in zip(texts, embedder.embed(texts, True).tolist(), strict=True):
            query = self.engine.knn_query(self.field, vector, candidates=100)
            hits = (yield from self._search({"size": k, "query": query}))["hits"]["hits"]
            if any(text in _likely_texts(hit.get("_source", {}), fields) for hit in hits):
                found += 1
        evidence = f"{found} of {len(texts)} documents are found by the vector of their own text"
        if found > len(texts) / 2:
            self.notes.ok(f"the embedder {name} suits its vectors: {evidence}")
        else:
            self.notes.fail(f"the embedder {name} did not make its vectors from this text: {evidence}", _USE_THE_MODEL)

    def _has_vector(self) -> Json:
        query: Json = {"exists": {"field": self.field}}
        for path in reversed(self.nested_paths):
            query = {"nested": {"path": path, "query": query, "ignore_unmapped": True}}
        return query

    def _search(self, body: Json) -> Plan[Json]:
        response: Json = (yield from ask(Request("POST", path_to(self.target, "_search"), body=dumps(body)))).body
        return response


def _first_passage(source: Json, rule: TextRule) -> list[str]:
    return [text_at(source, path)[start:end] for path, start, end, _ in parts_in(rule, source)[:1]]


def _likely_texts(source: Json, fields: Sequence[str]) -> list[str]:
    """Guesses what was embedded: the searched fields, another long text, or the two together, as a title and a body."""
    searched = texts_in(source, fields)
    whole = " ".join(searched)
    strings = {each for _, value in members_in(source) for each in as_list(value) if isinstance(each, str)}
    others = sorted(strings.difference(searched), key=lambda text: (-len(text), text))
    guesses = [whole, " ".join(reversed(searched)), *searched[:_OTHER_TEXTS]]
    for other in others[:_OTHER_TEXTS]:
        guesses += [other, f"{other} {whole}"]
    return [text for text in dict.fromkeys([*guesses, without_markup(whole)]) if text.strip()]


def _best_cosine(stored: Sequence[Sequence[float]], made: Any) -> float | None:
    """Returns the highest cosine between any two, or None if no pair has one, as a vector of zeros has none."""
    cosines = [
        float(np.dot(old, new) / lengths)
        for old in stored
        for new in made
        if len(old) == len(new) and (lengths := np.linalg.norm(old) * np.linalg.norm(new))
    ]
    return max(cosines, default=None)
