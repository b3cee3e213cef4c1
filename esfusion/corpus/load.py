"""Loads a corpus into a new index that is ready for hybrid search."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.config.settings import DEFAULT_VECTOR_FIELD, TextRule
from esfusion.corpus.backfill import Backfill, Options
from esfusion.corpus.definition import SHARDS, analyzer_of, define
from esfusion.corpus.documents import VECTOR_FIELD, Columns, Corpus, Document
from esfusion.corpus.staging import check_free, new_index, replacement
from esfusion.errors import EsfusionError
from esfusion.models.embedder import Embedder, find_embedder, shortest_decimals
from esfusion.vectors.entries import Writer
from esfusion.vectors.layout import Layout
from esfusion.vectors.recipe import MARK, OWN, SHARED, has_text, whole_text, without_markup
from esfusion.wire import Json, Reply

BATCH_DOCUMENTS = 256
BATCH_CHARACTERS = 4_000_000
FAILURES_SHOWN = 5
ID_COPY = "doc_id"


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


@dataclass(frozen=True)
class Loaded:
    documents: int
    columns: Columns
    analyzer: str
    dimensions: int | None
    embedder: str | None
    warnings: tuple[str, ...]
    vector_field: str


def load(
    cluster: Cluster,
    index: str,
    path: str | Path,
    *,
    embedder: str | Embedder | None = None,
    shards: int | None = None,
    replace: bool = False,
    columns: Columns | None = None,
    meta: dict[str, Any] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Loaded:
    """Indexes a BEIR folder, JSON or a table. Either every document is loaded or nothing changes.

    Vectors that come with the data are used as they are, and `embedder` makes the rest. Its name goes into
    the mapping under `_meta.esfusion`, along with `meta`. With `replace`, an index of that name gives the new one
    its aliases, settings and mappings, and the name becomes an alias. `shards` is by default 1, or that index's.
    """
    old = check_free(cluster, index, replace=replace)
    before = old.description if old else None
    mapped = before["mappings"].get("properties", {}) if before else {}
    corpus = Corpus(Path(path), columns, as_written=[name for name, field in mapped.items() if "format" in field])
    embedder = _embedder_for(cluster, Path(path), corpus, embedder)
    warnings = list(_warnings(corpus, embedder))
    dimensions = embedder.dimensions if embedder else corpus.dimensions
    model = embedder.name if embedder else None
    analyzer = _analyzer(cluster)
    definition = define(corpus, before, analyzer=analyzer, dimensions=dimensions, shards=shards, engine=cluster.engine)
    definition["mappings"].setdefault("_meta", {})["esfusion"] = {"embedder": model, **(meta or {})}
    vectors = Vectors(cluster, index, corpus, embedder, definition)
    copy_id = _needs_id_copy(corpus, definition)

    with replacement(cluster, index, definition, old) if old else new_index(cluster, index, definition) as staging:
        done = dropped = 0
        progress(done, corpus.count)
        for batch in _batches(corpus):
            dropped += _send(cluster, staging, corpus.path, batch, vectors, copy_id)
            done += len(batch)
            progress(done, corpus.count)
            if old:
                old.require_no_writes(cluster)  # to stop early; the swap has its own check
        _require_count(cluster, staging, corpus.count - dropped)
    warnings += vectors.finish(progress)
    if dropped:
        warnings.append(f"the index's ingest pipeline dropped {dropped:,} of the documents")
    analyzer = analyzer_of(definition, corpus.columns.text[0])
    return Loaded(corpus.count - dropped, corpus.columns, analyzer, dimensions, model, tuple(warnings), vectors.field)


def _embedder_for(cluster: Cluster, path: Path, corpus: Corpus, given: str | Embedder | None) -> Embedder | None:
    embedder = find_embedder(given, cluster.config.embedders) if isinstance(given, str) else given
    if embedder and corpus.dimensions not in (None, embedder.dimensions):
        sizes = f"have {corpus.dimensions} dimensions, but {embedder.name} makes {embedder.dimensions}"
        fix = "Name the model that made them, or remove them to embed the text anew"
        raise EsfusionError(f"the vectors in {path} {sizes}. {fix}")
    return embedder


def _needs_id_copy(corpus: Corpus, definition: dict[str, Any]) -> bool:
    """On several shards, a sort needs a unique field to break its ties, and `_id` has no doc values."""
    has_room = ID_COPY not in corpus.names and definition["mappings"].get("dynamic") != "strict"
    return int(definition["settings"][SHARDS]) > 1 and corpus.columns.id in (None, "_id") and has_room


def _warnings(corpus: Corpus, embedder: Embedder | None) -> Iterator[str]:
    yield from corpus.warnings
    if corpus.without_text:
        where = f"{corpus.without_text} of the documents, the first on line {corpus.first_without_text}"
        yield f"no text in {where}. They were loaded all the same"
    if corpus.dimensions is None:
        if not embedder:
            fix = "For hybrid search, load it again with --replace --embedder Xenova/all-MiniLM-L6-v2"
            yield f"the data has no vectors, so the index serves lexical search only. {fix}"
    elif embedder:
        sample = list(islice((document for document in corpus if document.vector), 8))
        given = [document.vector for document in sample]
        products = embedder.embed([document.text for document in sample], documents=True) * given
        cosines = [row.sum() / sum(x * x for x in v) ** 0.5 for row, v in zip(products, given, strict=True)]
        # One model gives 1 for the same text, and unrelated models give about 0.
        if max(cosines) < 0.7:
            problem = f"they do not look like {embedder.name}'s (cosine {max(cosines):.2f} at best)"
            yield f"the data's own vectors were loaded, but {problem}, so its query vectors will find little"
    elif corpus.without_vector:
        yield f"no vector in {corpus.without_vector} of the documents, so only lexical search finds them"


def _analyzer(cluster: Cluster) -> str:
    try:
        cluster.call("POST", "/_analyze", {"analyzer": "english", "text": "probe"})
    except EsfusionError as error:
        if error.status == 400:
            return "standard"
        # Probing takes a cluster privilege that loading does not, and every full distribution has it.
        if error.status != 403:
            raise
    return "english"


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    characters = 0
    for document in documents:
        batch.append(document)
        characters += len(str(document.source))
        if len(batch) == BATCH_DOCUMENTS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _send(cluster: Cluster, index: str, path: Path, batch: list[Document], vectors: Vectors, copy_id: bool) -> int:
    """Indexes a batch, and returns how many of its documents an ingest pipeline dropped."""
    lines: list[dict[str, Any]] = []
    for document, source in zip(batch, vectors.sources_of(batch), strict=True):
        lines += [{"index": {"_id": document.id}}, source | {ID_COPY: document.id} if copy_id else source]
    items = [item["index"] for item in cluster.call("POST", index_path(index, "_bulk"), lines)["items"]]
    errors = [(each, Reply(400, item).cause) for each, item in zip(batch, items, strict=True) if "error" in item]
    failures = [f"{path}, line {each.line} (id {each.id!r}): {error['reason']}" for each, error in errors]
    if failures:
        more = [f"and {len(failures) - FAILURES_SHOWN} more"] if len(failures) > FAILURES_SHOWN else []
        heading = "the cluster refused these documents, so nothing was loaded:"
        raise EsfusionError("\n  ".join([heading, *failures[:FAILURES_SHOWN], *more]))
    return [item["result"] for item in items].count("noop")


def _require_count(cluster: Cluster, index: str, expected: int) -> None:
    """Makes the documents searchable, and checks that the index has them all."""
    cluster.call("POST", index_path(index, "_refresh"))
    # `_count` would pass through the index's search pipeline, which may filter it. This includes nested documents.
    count = cluster.call("GET", index_path(index, "_stats", "docs"))["_all"]["primaries"]["docs"]["count"]
    if count < expected or not expected:
        why = "An ingest pipeline may have dropped the others, changed their ids or sent them elsewhere"
        raise EsfusionError(f"the new index holds only {count:,} of the documents. {why}")
