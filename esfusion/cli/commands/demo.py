"""`esfusion demo`: shows what fusion adds to each leg, then serves the proxy."""

import argparse
import json
import os
import shlex
import shutil
import signal
import sys
import threading
import webbrowser
from contextlib import ExitStack
from urllib.parse import urlencode

from esfusion.cli.connection import add_connection_arguments, connect, names_a_cluster
from esfusion.cli.printing import print_comparison, print_top_ids, progress_bar
from esfusion.local.demo import EXAMPLES, INDEX, PAGE, PROFILE, Demo, Example, free_port, open_demo
from esfusion.local.demo_corpus import MODEL

SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser, f"It makes the index {INDEX} there. With no cluster named, it starts its own.")
    parser.add_argument("--exit", action="store_true", help="stop after the results, without serving")


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = connect(args) if names_a_cluster(args) else None
    print(f"Indexing docstrings of Python's standard library in {cluster.url if cluster else 'a local OpenSearch'}")
    print(f"The first run downloads {'' if cluster else 'the engine and '}{MODEL}", flush=True)
    with ExitStack() as stack:
        with progress_bar("Embedding") as progress:
            demo = stack.enter_context(open_demo(cluster, progress))
        print(f"Loaded {demo.documents:,} documents into {INDEX}")
        examples = list(demo.examples())
        for example in examples:
            _print_example(example)
        _print_summary(examples)
        _compare(demo)
        if cluster:
            print(f"\nThe index {INDEX} stays on the cluster until you delete it.")
        if not args.exit:
            _serve(demo)
    return 0


def _print_example(example: Example) -> None:
    print(f'\n"{example.query}" should find {example.wanted} (*)')
    print_top_ids(example.rankings, PROFILE, count=SHOWN, wanted=example.wanted)


def _print_summary(examples: list[Example]) -> None:
    def row(label: str, cells: list[object]) -> None:
        print(f"{label:<50}" + "".join(f"{cell!s:>9}" for cell in cells))

    print()
    row(f"Rank of the right answer (- if not in the top {PAGE})", ["Lexical", "Vector", "Fused"])
    for example in examples:
        row(f"  {example.query}", [rank or "-" for rank in example.ranks()])
    lists = zip(*(example.ranks() for example in examples), strict=True)
    found = [sum(1 for rank in ranks if rank is not None and rank <= SHOWN) for ranks in lists]
    row(f"Right answer in the top {SHOWN}", [f"{count} of {len(examples)}" for count in found])
    print("These queries were picked to show how each leg fails. They are not a benchmark.")


def _compare(demo: Demo) -> None:
    comparison = demo.comparison()
    print(f"\nesfusion compare, on {comparison.queries} other queries. Their judgments are model-labelled,")
    print("and were written before any ranking was seen.")
    if comparison.baseline != "native":
        print("This cluster has no fusion of its own, so compat stands in for it.")
    print()
    print_comparison(comparison)


def _serve(demo: Demo) -> None:
    from esfusion.proxy.playground.routes import PATH
    from esfusion.proxy.server import serve

    # Under `make demo` the command is in an environment that the user's shell has not activated.
    command = "esfusion" if shutil.which("esfusion") else shlex.quote(sys.argv[0])

    def listening(proxy: str) -> None:
        playground = f"{proxy}{PATH}#{urlencode({'q': next(iter(EXAMPLES))})}"
        print(
            f"\nServing the proxy on {proxy} until Ctrl-C. See what fusion does in its playground:\n\n"
            f"  {playground}\n\n"
            "Or try these in another terminal. The second sends only text, and the proxy adds the vector leg.\n\n"
            f'  {command} search "biggest n items" --url {proxy} --index {INDEX}\n\n'
            f"  curl '{proxy}/{INDEX}/_search?pretty' -H 'Content-Type: application/json' \\\n"
            f"    -d {shlex.quote(json.dumps(demo.request()))}\n",
            flush=True,
        )
        if sys.stdout.isatty():
            _open(playground)

    serve(demo.config(free_port(9201)), listening=listening)


def _open(url: str) -> None:
    # Without a display, Python would choose a text browser, which takes over the terminal and runs no scripts.
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
