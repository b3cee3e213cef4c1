"""Loads a corpus into a new index that is ready for hybrid search."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.corpus.documents import VECTOR_FIELD, Columns, Corpus, Document
from esfusion.corpus.staging import check_free, staged_index
from esfusion.errors import EsfusionError

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder

BATCH_DOCUMENTS = 256
BATCH_CHARACTERS = 4_000_000
FAILURES_SHOWN = 5
ID_COPY = "doc_id"
# A longer string is still stored. It only cannot be filtered on.
KEYWORD = {"type": "keyword", "ignore_above": 1024}


@dataclass(frozen=True)
class Loaded:
    documents: int
    columns: Columns
    analyzer: str
    dimensions: int | None
    embedder: str | None
    warnings: tuple[str, ...]


def load(
    cluster: Cluster,
    index: str,
    path: str | Path,
    *,
    embedder: "str | Embedder | None" = None,
    shards: int = 1,
    replace: bool = False,
    columns: Columns | None = None,
    meta: dict[str, Any] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Loaded:
    """Indexes a BEIR folder, JSON Lines or a table. Either every document is loaded or nothing changes.

    Vectors that come with the data are used as they are, and `embedder` makes the rest. Its name goes into
    the mapping under `_meta.esfusion`, along with `meta`.
    """
    check_free(cluster, index, replace=replace)
    corpus = Corpus(Path(path), columns)
    if isinstance(embedder, str):
        from esfusion.models.embedder import find_embedder

        embedder = find_embedder(embedder, cluster.fuser.config.embedders)
    if embedder and corpus.dimensions not in (None, embedder.dimensions):
        raise EsfusionError(
            f"the vectors in {path} have {corpus.dimensions} dimensions, but {embedder.name} makes "
            f"{embedder.dimensions}. Name the model that made them, or remove them to embed the text anew"
        )
    loaded = Loaded(
        documents=corpus.count,
        columns=corpus.columns,
        analyzer=_analyzer(cluster),
        dimensions=embedder.dimensions if embedder else corpus.dimensions,
        embedder=embedder.name if embedder else None,
        warnings=tuple(_warnings(corpus, embedder)),
    )
    definition = _definition(corpus, loaded, shards, opensearch=cluster.engine.is_opensearch)
    # On several shards, a keyword copy of the id saves a search from reading every candidate's stored fields.
    copy_id = shards > 1 and corpus.columns.id in (None, "_id") and ID_COPY not in corpus.names
    definition["mappings"]["_meta"] = {"esfusion": {"embedder": loaded.embedder, **(meta or {})}}
    with staged_index(cluster, index, definition, replace=replace) as staging:
        done = 0
        progress(done, corpus.count)
        for batch in _batches(corpus):
            _send(cluster, staging, corpus.path, batch, embedder, copy_id)
            done += len(batch)
            progress(done, corpus.count)
    return loaded


def _warnings(corpus: Corpus, embedder: "Embedder | None") -> Iterator[str]:
    if corpus.without_text:
        yield (
            f"no text in {corpus.without_text} of the documents, the first on line "
            f"{corpus.first_without_text}. They were loaded all the same"
        )
    if corpus.dimensions is None:
        if not embedder:
            yield (
                "the data has no vectors, so the index serves lexical search only. For hybrid search, load "
                "it again with --replace --embedder Xenova/all-MiniLM-L6-v2"
            )
    elif embedder:
        sample = list(islice((document for document in corpus if document.vector), 8))
        given = [document.vector for document in sample]
        products = embedder.embed([document.text for document in sample], documents=True) * given
        cosines = [row.sum() / sum(x * x for x in v) ** 0.5 for row, v in zip(products, given, strict=True)]
        # One model gives 1 for the same text, and unrelated models give about 0.
        if max(cosines) < 0.7:
            yield (
                f"the data's own vectors were loaded, but they do not look like {embedder.name}'s "
                f"(cosine {max(cosines):.2f} at best), so its query vectors will find little"
            )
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


def _definition(corpus: Corpus, loaded: Loaded, shards: int, *, opensearch: bool) -> dict[str, Any]:
    columns = corpus.columns
    settings: dict[str, Any] = {"index.number_of_shards": shards}
    # Left to the engine, a price of 10 in the first record would make the field an integer.
    fields: dict[str, Any] = {name: {"type": "double"} for name in sorted(corpus.fractional)}
    if columns.id and columns.id != "_id":
        fields[columns.id] = KEYWORD
    if columns.title:
        # BM25 then scores title and text as one field, while _source stays as it was given.
        fields[columns.title] = KEYWORD | {"copy_to": columns.text[0]}
    fields |= {name: {"type": "text", "analyzer": loaded.analyzer} for name in columns.text}
    if loaded.dimensions and opensearch:
        settings["index.knn"] = True
        fields[VECTOR_FIELD] = {
            "type": "knn_vector",
            "dimension": loaded.dimensions,
            "method": {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"},
        }
    elif loaded.dimensions:
        fields[VECTOR_FIELD] = {
            "type": "dense_vector",
            "dims": loaded.dimensions,
            "index": True,
            "similarity": "cosine",
            "index_options": {"type": "hnsw"},  # the default is quantized
        }
    mappings = {
        # Other strings are for filters. As text they would join the lexical leg; as dates they could fail.
        "date_detection": False,
        "dynamic_templates": [{"strings": {"match_mapping_type": "string", "mapping": KEYWORD}}],
        "properties": fields,
    }
    return {"settings": settings, "mappings": mappings}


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


def _send(
    cluster: Cluster, index: str, path: Path, batch: list[Document], embedder: "Embedder | None", copy_id: bool
) -> None:
    made = iter(embedder.embed([d.text for d in batch if d.vector is None], documents=True) if embedder else ())
    lines: list[dict[str, Any]] = []
    for document in batch:
        vector = document.vector or next(made, None)
        lines.append({"index": {"_id": document.id}})
        source = document.source | {ID_COPY: document.id} if copy_id else document.source
        lines.append(source if vector is None else source | {VECTOR_FIELD: vector})
    items = cluster.call("POST", index_path(index, "_bulk"), lines)["items"]
    failures = [
        f"{path}, line {document.line} (id {document.id!r}): {_reason(item['index']['error'])}"
        for document, item in zip(batch, items, strict=True)
        if "error" in item["index"]
    ]
    if failures:
        more = [f"and {len(failures) - FAILURES_SHOWN} more"] if len(failures) > FAILURES_SHOWN else []
        heading = "the cluster refused these documents, so nothing was loaded:"
        raise EsfusionError("\n  ".join([heading, *failures[:FAILURES_SHOWN], *more]))


def _reason(error: dict[str, Any]) -> str:
    reason = str(error.get("reason") or error["type"])
    return f"{reason}: {_reason(error['caused_by'])}" if "caused_by" in error else reason
