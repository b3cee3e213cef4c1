"""`esfusion demo`: gives a text index hybrid search, shows what that adds, and then serves the proxy."""

import argparse
import json
import os
import shlex
import sys
import textwrap
import threading
import webbrowser
from collections.abc import Callable
from urllib.parse import urlencode

import yaml

from esfusion.cli.connection import add_connection_arguments, connect, names_a_cluster
from esfusion.cli.printing import print_comparison, print_rankings, printable, progress_bar, stdout, stopping_cleanly
from esfusion.local import demo as sample
from esfusion.local.demo import EXAMPLES, INDEX, MODEL, PROFILE, Demo, open_demo, text_search
from esfusion.wire import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser, f"It makes the index {INDEX} there. With no cluster named, it starts its own.")
    parser.add_argument("--exit", action="store_true", help="stop after the results, without serving")


def run(args: argparse.Namespace) -> int:
    cluster = connect(args) if names_a_cluster(args) else None
    print(f"Indexing docstrings of Python's standard library in {cluster.url if cluster else 'a local OpenSearch'}")
    print(f"The first run downloads {'' if cluster else 'the engine and '}{MODEL}", flush=True)
    with stopping_cleanly(), open_demo(cluster) as demo:
        _gain_vectors(demo)
        _search_by_meaning(demo)
        _show_each_leg(demo)
        _compare(demo)
        _rebuild(demo)
        if cluster:
            print(f"\nThe indices {INDEX} and esfusion-vectors-{INDEX}-* stay until you delete them.")
        if not args.exit:
            _serve(demo)
    return 0


def _heading(text: str) -> None:
    stdout().out(f"\n{text}", style="bold")


def _search(search: Callable[[Json], Json], body: Json) -> None:
    """Prints a request, and its total and first hits."""
    hits = search(body)
    total, console = hits["total"]["value"], stdout()
    console.out(f"  {json.dumps(body)}\n  {total} hit{'s' * (total != 1)}")
    for hit in hits["hits"]:
        line = f"    {hit['_id']:<22} {printable(hit['_source']['text'])}"
        console.print(line, markup=False, emoji=False, no_wrap=True, overflow="ellipsis")


def _gain_vectors(demo: Demo) -> None:
    _heading(f"1. The index {INDEX} has {len(demo.documents):,} documents, with text and no vectors")
    _search(demo.search_by_words, text_search(sample.BY_MEANING))
    _heading("2. This config and `esfusion embed` give it vectors")
    config = yaml.safe_dump(sample.settings(), default_flow_style=None, sort_keys=False)
    print(textwrap.indent(config, "  "), end="", flush=True)
    _embed(demo)


def _embed(demo: Demo) -> None:
    with progress_bar("Embedding") as progress:
        tally = demo.embed(lambda text: print(f"  {printable(text)}"), progress)
    print(f"  Embedded {tally.embedded:,} documents, of {tally.examined:,} examined")


def _search_by_meaning(demo: Demo) -> None:
    _heading("3. The same search now finds by meaning")
    _search(demo.search, text_search(sample.BY_MEANING))
    _heading("4. Sorted by name, it has the same results")
    _search(demo.search, text_search(sample.BY_MEANING, sort=["title"]))
    _heading("5. Nonsense finds nothing, although every text has nearest neighbours")
    _search(demo.search, text_search(sample.NONSENSE))


def _show_each_leg(demo: Demo) -> None:
    _heading("6. Each leg misses answers that the other finds")
    for query, wanted in EXAMPLES.items():
        print(f'\n"{query}" should find {wanted}')
        print_rankings(demo.each_leg(query), PROFILE)
    print("\nThese queries were picked to show how each leg fails. They are not a benchmark.")


def _compare(demo: Demo) -> None:
    comparison = demo.comparison()
    _heading(f"7. `esfusion compare` measures it on {comparison.queries} other queries")
    print("The profile compat ranks as the engine's own fusion does.")
    print()
    print_comparison(comparison)


def _rebuild(demo: Demo) -> None:
    _heading("8. The application drops its index and builds it again. Its search is still hybrid")
    demo.build_index()
    _search(demo.search, text_search(sample.BY_MEANING))
    print("  The vectors are in esfusion's own index, so `esfusion embed` has nothing to do:")
    _embed(demo)


def _serve(demo: Demo) -> None:
    from esfusion.proxy.playground.routes import PATH
    from esfusion.proxy.server import serve

    request = text_search(next(iter(EXAMPLES)), size=3, _source=["text"])

    def listening(proxy: str) -> None:
        playground = f"{proxy}{PATH}#{urlencode({'q': next(iter(EXAMPLES))})}"
        print(
            f"\nServing the proxy on {proxy} until Ctrl-C. See what fusion does in its playground:\n\n"
            f"  {playground}\n\n"
            "Or try this in another terminal. It sends only text, and the proxy adds the vector leg.\n\n"
            f"  curl '{proxy}/{INDEX}/_search?pretty' -H 'Content-Type: application/json' \\\n"
            f"    -d {shlex.quote(json.dumps(request))}\n",
            flush=True,
        )
        if sys.stdout.isatty():
            _open(playground)

    serve(demo.proxy_config(sample.free_port(9201)), listening=listening)


def _open(url: str) -> None:
    # Without a display, Python would choose a text browser, which takes over the terminal and runs no scripts.
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
