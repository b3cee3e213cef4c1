"""The queries to run, with their vectors and judgments."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from esfusion.clients.cluster import Cluster
from esfusion.corpus.documents import beir_vectors, require_a_row_for_each
from esfusion.engines.mappings import index_names
from esfusion.errors import EsfusionError, choices
from esfusion.relevance.inputs.judgments import Judged, Judgments, Source, index_and_id, name_of, read_judgments
from esfusion.relevance.inputs.queries import Query, read_queries
from esfusion.wire import target_of

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder

_BATCH = 128
_MOST_ALIASES = 20  # a spreadsheet's column `index` may just number its rows


@dataclass(frozen=True)
class Dataset:
    queries: list[Query]
    judgments: Judgments  # of every query, or of none
    notes: list[str] = field(default_factory=list)  # what was left out
    source: Source = field(default_factory=Source)  # of the judgments

    def embedded(self, load: Callable[[], "Embedder"], progress: Callable[[int, int], None]) -> "Dataset":
        """Returns the dataset with a vector for each query. The model is loaded only if one is missing."""
        queries = list(self.queries)
        if lacking := [place for place, query in enumerate(queries) if query.vector is None]:
            embedder = load()
            for start in range(0, len(lacking), _BATCH):
                batch = lacking[start : start + _BATCH]
                for place, vector in zip(batch, embedder.embed([queries[n].text for n in batch]), strict=True):
                    queries[place] = replace(queries[place], vector=vector)
                progress(start + len(batch), len(lacking))
        return replace(self, queries=queries)


def read_dataset(
    data: Path, judgments: Path | None = None, split: str | None = None, *, whole: bool = False
) -> Dataset:
    """Reads a BEIR folder, or a file of queries. `judgments` takes the place of those that `data` has.

    With `whole`, queries without judgments stay, and a model's grades do not: it is for a judge to grade anew.
    """
    if split and (judgments or not data.is_dir()):
        raise EsfusionError("--split chooses among a BEIR folder's qrels, so it needs a folder and no --judgments")
    queries, read = (beir_queries(data), Judged()) if data.is_dir() else read_queries(data)
    if not queries:
        raise EsfusionError(f"{data} holds no queries")
    one_split = not judgments and data.is_dir()
    if one_split and (split or (data / "qrels").is_dir()):
        judgments = _qrels_file(data, split or "test")
    if judgments and not (read := read_judgments(judgments)).grades:
        raise EsfusionError(f"{judgments} holds no judgments")
    if not read.grades:
        return Dataset(queries, {})

    ids, grades = {query.text: query.id for query in queries}, dict[str, dict[str, float]]()
    for key, each in read.grades.items():
        # Judgments that name a query by its text belong to the query with that text.
        own = ids.get(key, key) if read.texts.get(key) == key else key
        grades[own] = {name: grade for name, grade in each.items() if not (whole and (key, name) in read.models)}
    judged = [query for query in queries if query.id in grades]
    if not judged:
        firsts = f"the first is {queries[0].id!r}, and the judgments start with {next(iter(grades))!r}"
        raise EsfusionError(f"no query in {data} is judged: {firsts}. Both must use the same ids, or the same text")
    kept, notes = queries if whole and not one_split else judged, []
    if len(kept) < len(queries) and not one_split:
        notes.append(f"Left out for lack of judgments: {len(queries) - len(kept):,} of {len(queries):,} queries.")
    if absent := sorted(grades.keys() - {query.id for query in judged}):
        notes.append(f"Left out for lack of text: {len(absent):,} of the judged queries, such as {absent[0]!r}.")
    return Dataset(kept, {query.id: grades.get(query.id, {}) for query in kept}, notes, read.source(judgments or data))


def _qrels_file(folder: Path, split: str) -> Path:
    splits = {path.name.partition(".")[0]: path for path in sorted(folder.glob("qrels/*.tsv*"))}
    if split not in splits:
        raise EsfusionError(f"{folder} has no qrels/{split}.tsv; {choices(split, splits)}")
    return splits[split]


def beir_queries(folder: Path) -> list[Query]:
    path = next(iter(sorted(folder.glob("queries.jsonl*"))), None)
    if path is None:
        raise EsfusionError(f"{folder} is not a BEIR folder: it has no queries.jsonl. To use a file, name it")
    queries, matrix = read_queries(path)[0], beir_vectors(folder, "queries")
    require_a_row_for_each(matrix, path, len(queries), "queries")
    if matrix is None:
        return queries
    return [replace(query, vector=row) for query, row in zip(queries, matrix, strict=True)]


def for_searched_indices(dataset: Dataset, cluster: Cluster, target: str) -> Dataset:
    """Returns the dataset with each judgment's index as the hits of `target` will name it.

    Judgments outlive an index that is rebuilt under a new name. So if they name none that is searched, ids decide.
    """
    named = {index for grades in dataset.judgments.values() for name in grades if (index := index_and_id(name)[0])}
    if not named:
        return dataset
    searched = _behind(cluster, target)
    renamed: dict[str, str | None] = {index: index for index in named & searched}
    for alias in sorted(named - searched)[:_MOST_ALIASES]:
        if behind := _behind(cluster, alias) & searched:
            renamed[alias] = behind.pop() if len(behind) == 1 else None
    notes = dataset.notes
    if not renamed:
        renamed = dict.fromkeys(named)
        why = f"{target} covers no index that the judgments name, such as {min(named)!r}"
        notes = [*notes, f"Documents are matched by their ids alone, since {why}."]
    elif elsewhere := named - renamed.keys():
        notes = [*notes, f"No search can find what is judged in {min(elsewhere)!r}, since {target} does not cover it."]

    judgments: Judgments = {query: {} for query in dataset.judgments}
    for query, grades in dataset.judgments.items():
        for name, grade in grades.items():
            index, id_ = index_and_id(name)
            new = name_of(index and renamed.get(index, index), id_)
            judgments[query][new] = max(grade, judgments[query].get(new, grade))
    return replace(dataset, judgments=judgments, notes=notes)


def _behind(cluster: Cluster, name: str) -> set[str]:
    try:
        return set(cluster.run(index_names(target_of(name), {})))
    except EsfusionError as error:
        if error.status not in (400, 403, 404):
            raise
        return set()
