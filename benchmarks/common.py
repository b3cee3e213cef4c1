"""What the benchmarks share."""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from esfusion.clients.cluster import Cluster
from esfusion.config.settings import VECTOR_INDICES
from esfusion.relevance.inputs.dataset import read_dataset
from esfusion.relevance.inputs.queries import Query


def judged_queries(folder: Path) -> list[tuple[Query, Mapping[str, int]]]:
    """A BEIR folder's test queries. One with few of those gives all that it has."""
    splits = [read_dataset(folder)]
    if len(splits[0].queries) < 90:
        splits = [read_dataset(folder, split=path.stem) for path in sorted(folder.glob("qrels/*.tsv"))]
    return [(query, split.judgments[query.id]) for split in splits for query in split.queries]


@contextmanager
def serving(module: str, *arguments: object) -> Iterator[str]:
    """Runs a module that prints its URL. Yields that URL."""
    with subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield re.findall(r"http://[\d.:]+", process.stdout.readline().decode())[0]
        finally:
            process.terminate()


def print_table(heading: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    """As Markdown."""
    heading = list(heading)
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def delete_with_vectors(cluster: Cluster, index: str, stem: str) -> None:
    """Deletes an index, and the vector indices whose names go on with this stem."""
    vectors = cluster.call("GET", f"/{VECTOR_INDICES}{stem}*", params={"expand_wildcards": "all"})
    cluster.call("DELETE", "/" + ",".join([index, *vectors]))
