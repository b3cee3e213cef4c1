"""What the benchmarks share."""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def serving(module: str, *arguments: object) -> Iterator[tuple[str, int]]:
    """Runs a module that prints its URL. Yields that and its process id."""
    with subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield re.findall(r"http://[\d.:]+", process.stdout.readline().decode())[0], process.pid
        finally:
            process.terminate()


def print_table(heading: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    """As Markdown."""
    heading = list(heading)
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
