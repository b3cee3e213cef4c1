"""Matches the indices that judgments name with those that are searched."""

from dataclasses import replace

from esfusion.clients.cluster import Cluster
from esfusion.engines.mappings import index_names
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import Judgments
from esfusion.relevance.inputs.naming import index_and_id, name_of
from esfusion.wire import target_of

_MOST_ALIASES = 20  # a spreadsheet's column `index` may just number its rows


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
