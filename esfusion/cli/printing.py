"""What the commands print, also when they stop. Text from documents is never read as markup or terminal codes."""

import io
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import zip_longest
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from esfusion.corpus.fields import Rankings, ShownHit

if TYPE_CHECKING:
    from esfusion.relevance.compare.comparison import Comparison

GUTTERS = 9  # the rank, and the gaps between columns


def printable(text: str) -> str:
    """Returns the text on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))


def say(text: str) -> None:
    """Prints a warning or a remark to stderr."""
    print(f"esfusion: {printable(text)}", file=sys.stderr, flush=True)


def count_of_documents(count: int) -> str:
    return "1 document" if count == 1 else f"{count:,} documents"


@contextmanager
def progress_bar(label: str, *, time_left: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total). It draws a bar on a terminal, and logs each tenth elsewhere."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    logged, started = 0, time.monotonic()
    logged_at = started

    def log(done: int, total: int) -> None:
        nonlocal logged, logged_at
        now = time.monotonic()
        if 10 * done // total > logged or (time_left and now - logged_at > 30):
            logged, logged_at = 10 * done // total, now
            seconds = round((now - started) * (total - done) / max(1, done))
            left = f", {timedelta(seconds=seconds)} left" if time_left else ""
            console.out(f"{label} {done:,} of {total:,}{left}", highlight=False)

    yield log


def print_rankings(rankings: Rankings, profile: str) -> None:
    """Prints the three lists side by side: each hit's id and score, and under them its first words."""
    console = stdout()
    columns = []
    for hits in (rankings.lexical, rankings.vector, rankings.fused):
        width = _column_width(console)
        if not console.is_terminal:
            # A program that reads the output needs each id in one piece.
            width = max([width, *(cell_len(printable(hit.id)) for hit in hits)])
        columns.append((width, [_cell(hit, width) for hit in hits]))
    _print_columns(console, profile, columns)
    if not rankings.lexical:
        console.out("\nNo document holds the query's words.")


def print_fused_text(rankings: Rankings) -> None:
    """Prints the fused hits at the full width, since a column has room for only a few words."""
    console = stdout()
    console.out("\nThe fused hits:")
    for rank, hit in enumerate(rankings.fused, start=1):
        line = Text(f"{rank:>3}  {printable(hit.text[:1000])}")
        console.print(line, no_wrap=True, overflow="ellipsis")


def print_comparison(comparison: "Comparison") -> None:
    console = stdout()
    print_rows(console, comparison.table())
    if comparison.judged:
        print_rows(console, comparison.verdict.table(comparison.metric))
    elif comparison.most_different:
        console.out(
            f"The queries that differ most from {printable(comparison.baseline)}, with its hits that they lose:"
        )
        for query in comparison.most_different:
            line = f"  {query['lost']:>2} lost  {printable(query['arm'])}  {printable(query['text'])}"
            console.print(Text(line), no_wrap=True, overflow="ellipsis")
        console.out("")
    for finding in comparison.diagnoses:
        console.out(f"Note: {printable(finding)}\n")
    print_verdict(comparison.verdict.headline, comparison.verdict.reasons)


def print_verdict(headline: str, reasons: list[str]) -> None:
    console = stdout()
    console.out(printable(f"{headline}."), style="bold")
    for reason in reasons:
        console.out(printable(reason))


def print_rows(console: Console, rows: list[list[str]]) -> None:
    """Prints a table. No figure is ever cut or folded, however narrow the terminal."""
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(cell_len, cells)) for cells in zip(*rows, strict=True))
    for name, *cells in rows:
        console.out("  ".join([name + " " * (first - cell_len(name)), *map(str.rjust, cells, widths)]))
    console.out("")


def stdout() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a document can hold letters that the locale lacks
    return Console(highlight=False)


def _column_width(console: Console) -> int:
    return max(8, (console.width - GUTTERS) // 3)


def _cell(hit: ShownHit, width: int) -> Text:
    name, score, words = printable(hit.id), f"{hit.score:.4g}", printable(hit.text[:400])
    room = width - cell_len(name)
    beside = score.rjust(room) if room > len(score) else ""
    below = Text(words if beside else f"{score} {words}")
    below.truncate(width, overflow="ellipsis")
    return Text.assemble((name, "bold"), (beside, "dim"), "\n", below)


def _print_columns(console: Console, profile: str, columns: list[tuple[int, list[Text]]]) -> None:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    table.add_column(justify="right", width=3)
    for heading, (width, _) in zip(("Lexical", "Vector", f"Fused ({profile})"), columns, strict=True):
        table.add_column(Text(heading), width=width, overflow="fold")
    for rank, row in enumerate(zip_longest(*(cells for _, cells in columns)), start=1):
        table.add_row(str(rank), *row)
    console.width = GUTTERS + sum(width for width, _ in columns)
    console.print(table)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that clean-up runs. An error's notes, on what is left behind, are printed."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            say(note)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
