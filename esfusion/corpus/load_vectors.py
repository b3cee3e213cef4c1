"""The vectors of the documents that `load` writes. Under a rule they get a fingerprint, for `embed` to copy them."""

from collections.abc import Callable, Iterator

from esfusion.clients.cluster import Cluster
from esfusion.config.settings import DEFAULT_VECTOR_FIELD, TextRule
from esfusion.corpus.backfill import Backfill, Options
from esfusion.corpus.documents import VECTOR_FIELD, Corpus, Document
from esfusion.models.embedder import Embedder, shortest_decimals
from esfusion.vectors.entries import Writer
from esfusion.vectors.layout import Layout
from esfusion.vectors.recipe import MARK, OWN, SHARED, has_text, whole_text, without_markup
from esfusion.wire import Json


def _needs_vector_index(rule: TextRule) -> bool:
    return bool(rule.embed_writes or rule.passages or rule.others or rule.filter_fields)


class Vectors:
    def __init__(
        self, cluster: Cluster, index: str, corpus: Corpus, embedder: Embedder | None, definition: Json
    ) -> None:
        """Maps the vectors in the new index's definition as its rule says, if that describes them."""
        self._cluster, self._index, self._corpus, self._embedder = cluster, index, corpus, embedder
        self._cut_short, self._recipe = 0, None
        self._rule = rule = cluster.config.text_rule_for(index)
        if not (rule and rule.fields and embedder and embedder.spec == rule.embedder):
            return
        recipes = Layout.of(cluster.engine, index, definition, rule).recipes
        is_ours = _needs_vector_index(rule) or rule.vector_field == DEFAULT_VECTOR_FIELD
        columns = tuple(filter(None, (corpus.columns.title, *corpus.columns.text)))
        if not (is_ours or (recipes[0].paths, rule.vector_field) == (columns, VECTOR_FIELD)):
            return
        self._recipe, fields = recipes[0], definition["mappings"]["properties"]
        vector = fields.pop(VECTOR_FIELD)
        for name in (name for each in recipes for name in (each.rule.stored_field, each.fingerprint_field)):
            fields.pop(name, None)
        if not rule.passages:  # which only a vector index holds
            mark = OWN if is_ours and corpus.dimensions is None else SHARED
            fields[rule.vector_field] = vector
            fields[self._recipe.fingerprint_field] = {"type": "keyword", "meta": {MARK: mark}}

    @property
    def field(self) -> str:
        return self._recipe.rule.vector_field if self._recipe else VECTOR_FIELD

    def sources_of(self, batch: list[Document]) -> list[Json]:
        """Returns the documents with their vectors."""
        recipe = self._recipe
        if recipe and recipe.rule.passages:
            return [each.source for each in batch]
        texts = [recipe.texts(each.source) if recipe else {"text": without_markup(each.text)} for each in batch]
        vectors = [each.vector for each in batch]
        due = [place for place, own in enumerate(texts) if vectors[place] is None and (not recipe or has_text(own))]
        if self._embedder:
            read = [whole_text(texts[place]) for place in due]
            self._cut_short += self._embedder.count_cut_short(read)
            for place, made in zip(due, self._embedder.embed(read, documents=True), strict=True):
                vectors[place] = shortest_decimals(made)
        sources = []
        for each, own, vector in zip(batch, texts, vectors, strict=True):
            stamp = {recipe.fingerprint_field: recipe.fingerprint(own)} if recipe else {}
            sources.append(each.source if vector is None else each.source | {self.field: vector} | stamp)
        return sources

    def finish(self, progress: Callable[[int, int], None]) -> Iterator[str]:
        """Fills the rule's vector index, if it needs one or searches would use it. Yields the load's warnings."""
        rule, cluster, said = self._rule, self._cluster, list[str]()
        if rule and rule.fields and (_needs_vector_index(rule) or cluster.run(Writer(cluster.engine, rule).uuid())):
            Backfill(cluster, Options(self._index), said.append, progress).run()
        yield from said
        if self._cut_short:
            yield (
                f"{self._cut_short:,} of the texts were cut short, as the embedder reads only so much. "
                "With `passages: true` in the index's rule, it reads all of each"
            )
        if self._recipe and self._recipe.rule.passages and self._corpus.dimensions:
            yield "the data's own vectors were not loaded, since the rule has `passages`"
