"""`esfusion engine`: runs a local engine until it is stopped."""

import argparse
import signal
from contextlib import suppress
from pathlib import Path

from esfusion.local.engine import ENGINES, start_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = ", ".join(f"{name} is {recipe.version}" for name, recipe in ENGINES.items())
    add("name", nargs="?", default="opensearch", choices=ENGINES, help=f"{names} (default: opensearch)")
    add("--port", type=int, default=9200, help="HTTP port; 0 takes a free one (default: 9200)")
    add("--data", type=Path, metavar="DIR", help="keep the indices in this folder (default: delete them on exit)")


def run(args: argparse.Namespace) -> int:
    recipe = ENGINES[args.name]
    for number in (signal.SIGINT, signal.SIGTERM):  # A script's background job starts with SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    print(f"Starting {recipe.title}", flush=True)
    with start_engine(args.name, args.port, args.data) as engine, suppress(KeyboardInterrupt):
        print(f"{recipe.title} is ready at {engine.url}")
        if args.data:
            print(f"Data is kept in {args.data.absolute() / args.name}")
        else:
            print("Data is temporary and is deleted on exit. Use --data DIR to keep it")
        if recipe.is_opensearch:
            print('Map vectors with "engine": "lucene". A write to a faiss or nmslib field stops this engine')
        else:
            print('This engine needs the 8.x Python client: pip install "elasticsearch>=8,<9"')
        print(f"Log: {engine.log.name}\nPress Ctrl-C to stop", flush=True)
        engine.wait()
    print(f"{recipe.title} stopped")
    return 0
