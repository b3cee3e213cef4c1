"""esfusion load"""

import argparse
import signal
import sys

from esfusion.cli.arguments import add_index_arguments, positive
from esfusion.cli.connection import connect
from esfusion.cli.printing import printable, progress_bar
from esfusion.corpus.documents import VECTOR_FIELD, Columns
from esfusion.corpus.load import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a BEIR folder, or a .jsonl, .json, .csv, .tsv or .xlsx file")
    add_index_arguments(parser)
    parser.add_argument(
        "--embedder",
        metavar="MODEL",
        help="embeds the documents that have no vector, and later the queries: a folder, a hub name "
        "such as Xenova/all-MiniLM-L6-v2, or one of --config's embedders (default: the rule's)",
    )
    parser.add_argument(
        "--shards", type=positive, metavar="N", help="primary shards (default 1, or as the index replaced)"
    )
    parser.add_argument("--replace", action="store_true", help="replace the index, once the new one is whole")
    columns = parser.add_argument_group("columns", "for data that does not use the usual names")
    columns.add_argument("--id-field", metavar="NAME", help="usually _id or id")
    columns.add_argument("--title-field", metavar="NAME", help="usually title or name")
    columns.add_argument(
        "--text-field", metavar="NAME", action="append", help="usually text, body or content; can be repeated"
    )
    columns.add_argument("--vector-field", metavar="NAME", help="usually embedding or vector")


def run(args: argparse.Namespace) -> int:
    cluster = connect(args)
    rule = cluster.config.text_rule_for(args.index)
    # Stopping by either signal removes the unfinished index.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar("Loading") as progress:
            loaded = load(
                cluster,
                args.index,
                args.data,
                embedder=args.embedder or (rule.embedder.name if rule else None),
                shards=args.shards,
                replace=args.replace,
                columns=Columns(args.id_field, args.title_field, tuple(args.text_field or ()), args.vector_field),
                progress=progress,
            )
    except BaseException as error:
        # These say what state the cluster is left in.
        for note in getattr(error, "__notes__", ()):
            print(f"esfusion: {note}", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)

    columns = loaded.columns
    searched = " + ".join(filter(None, (columns.title, *columns.text)))
    print(f"Loaded {loaded.documents:,} document{'s' * (loaded.documents != 1)} into {args.index}")
    print(f"  ids       {printable(columns.id or 'numbered from 1, as the data has no id column')}")
    print(f"  text      {printable(searched)}, with the {loaded.analyzer} analyzer")
    if loaded.dimensions:
        print(f"  vectors   {loaded.vector_field}, {loaded.dimensions} dimensions")
        print(f"  embedder  {loaded.embedder or 'not named, so esfusion search will need --embedder'}")
    warnings = list(loaded.warnings)
    if rule and rule.vector_field != loaded.vector_field:
        warnings.append(f"the vectors are in {VECTOR_FIELD}, so make that the `vector_field` of the index's rule")
    for warning in warnings:
        print(f"esfusion: warning: {warning}", file=sys.stderr)
    return 0
