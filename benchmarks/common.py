"""What the benchmarks share."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from esfusion.clients.cluster import Cluster
from esfusion.corpus.load import load


@contextmanager
def loaded(cluster: Cluster, folder: Path, shards: int = 1) -> Iterator[str]:
    """The name of an index of a BEIR folder, which lasts for the block."""
    index = f"benchmark-{folder.name.lower()}-{shards}"
    load(cluster, index, folder, shards=shards, replace=True)
    try:
        yield index
    finally:
        cluster.call("DELETE", f"/{index}")


@contextmanager
def proxy_for(url: str) -> Iterator[tuple[str, int]]:
    """The URL and process id of a proxy with one worker."""
    command = [sys.executable, "-m", "esfusion", "serve", "--upstream", url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[4].rstrip(","), process.pid
        finally:
            process.terminate()
