"""`esfusion load`."""

import argparse

from esfusion.cli.arguments import add_index_arguments, positive
from esfusion.cli.connection import connect
from esfusion.cli.printing import count_of_documents, printable, progress_bar, say
from esfusion.cli.stopping import stopping_cleanly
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
    with stopping_cleanly(), progress_bar("Loading") as progress:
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

    columns = loaded.columns
    searched = " + ".join(filter(None, (columns.title, *columns.text)))
    print(f"Loaded {count_of_documents(loaded.documents)} into {args.index}")
    print(f"  ids       {printable(columns.id or 'numbered from 1, as the data has no id column')}")
    print(f"  text      {printable(searched)}, with the {loaded.analyzer} analyzer")
    if loaded.dimensions:
        print(f"  vectors   {loaded.vector_field}, {loaded.dimensions} dimensions")
        print(f"  embedder  {loaded.embedder or 'not named, so esfusion search will need --embedder'}")
    warnings = list(loaded.warnings)
    if rule and rule.vector_field != loaded.vector_field:
        warnings.append(f"the vectors are in {VECTOR_FIELD}, so make that the `vector_field` of the index's rule")
    for warning in warnings:
        say(f"warning: {warning}")
    return 0
