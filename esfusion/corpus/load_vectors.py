"""The vectors of the documents that `load` writes. Under a rule they are made as `esfusion embed` would make them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from esfusion.clients.cluster import Cluster
from esfusion.config.settings import TextRule
from esfusion.corpus.backfill import patient
from esfusion.corpus.documents import VECTOR_FIELD, Corpus, Document
from esfusion.errors import EsfusionError
from esfusion.vectors import paths
from esfusion.vectors.layout import Layout, describe, with_fields
from esfusion.vectors.making import Maker, Wanted
from esfusion.vectors.recipe import whole_text
from esfusion.wire import Json, dumps, loads

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder


def rule_to_follow(
    cluster: Cluster, index: str, corpus: Corpus, definition: Json, embedder: "Embedder | None"
) -> TextRule | None:
    """Returns the index's rule if it says how to make vectors, or if it describes those that `load` makes anyway."""
    rule = cluster.config.text_rule_for(index)
    if not (rule and rule.fields and embedder and embedder.spec == rule.embedder):
        return None
    columns = tuple(filter(None, (corpus.columns.title, *corpus.columns.text)))
    is_as_usual = Layout.of(cluster.engine, index, definition, rule).recipes[0].paths == columns
    return rule if _manages_vectors(rule) or (is_as_usual and rule.vector_field == VECTOR_FIELD) else None


def _manages_vectors(rule: TextRule) -> bool:
    return bool(rule.embed_writes or rule.passages or rule.others)


def make_room_for(rule: TextRule, definition: Json) -> None:
    """Takes from a new index's definition the vector fields that the rule will map in its own way."""
    fields = definition["mappings"]["properties"]
    for name in {VECTOR_FIELD, rule.stored_field, *(other.stored_field for other in rule.others)}:
        if name != rule.vector_field or name != VECTOR_FIELD:
            fields.pop(name, None)


class Vectors:
    def __init__(
        self, cluster: Cluster, corpus: Corpus, embedder: "Embedder | None", rule: TextRule | None, index: str
    ) -> None:
        self._cluster, self._corpus, self._embedder, self._rule = cluster, corpus, embedder, rule
        self._cut_short = 0
        self._layout = None
        if rule:
            definition = cluster.run(describe(cluster.engine, index))[index]
            is_shared = not rule.passages and (corpus.dimensions is not None or not _manages_vectors(rule))
            layout = Layout.of(cluster.engine, index, definition, patient(rule))
            self._layout = cluster.run(with_fields(layout, shared=is_shared))

    def sources_of(self, batch: list[Document]) -> list[Json]:
        """Returns the documents with their vectors."""
        if self._layout:
            return self._by_the_rule(self._layout, batch)
        texts = [document.text for document in batch if document.vector is None]
        self._count_cut_short(texts)
        made: Iterator[list[float]] = iter(())
        if self._embedder:
            from esfusion.models.embedder import shortest_decimals

            made = map(shortest_decimals, self._embedder.embed(texts, documents=True))
        vectors = [document.vector or next(made, None) for document in batch]
        pairs = zip(batch, vectors, strict=True)
        return [each.source if vector is None else each.source | {VECTOR_FIELD: vector} for each, vector in pairs]

    def _by_the_rule(self, layout: Layout, batch: list[Document]) -> list[Json]:
        recipe = layout.recipes[0]
        sources = [
            paths.with_values(each.source, recipe.values(None if recipe.rule.passages else each.vector, None))
            for each in batch
        ]
        if not recipe.rule.passages:
            self._count_cut_short([whole_text(recipe.texts(each.source)) for each in batch if each.vector is None])
        made = self._cluster.run(Maker().make(layout.recipes, [Wanted(each, trusts_vector=True) for each in sources]))
        for document, (_, problem) in zip(batch, made, strict=True):
            if problem:
                raise EsfusionError(f"{self._corpus.path}, line {document.line} (id {document.id!r}): {problem}")
        return [
            paths.with_values(source, loads(dumps(each.values))) for source, each in zip(sources, made, strict=True)
        ]

    def _count_cut_short(self, texts: list[str]) -> None:
        if self._embedder:
            self._cut_short += self._embedder.count_cut_short(texts)

    def warnings(self) -> Iterator[str]:
        if self._cut_short:
            yield (
                f"{self._cut_short:,} of the texts were cut short, as the embedder reads only so much. "
                "With `passages: true` in the index's rule, it reads all of each"
            )
        if self._rule and self._rule.passages and self._corpus.dimensions:
            yield "the data's own vectors were not loaded, since the rule has `passages`"
