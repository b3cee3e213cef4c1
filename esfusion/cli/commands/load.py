"""`esfusion load`."""

import argparse

from esfusion.cli.connection import add_index_arguments, connect, positive, read_config_file
from esfusion.cli.printing import count_of_documents, printable, progress_bar, say, stopping_cleanly
from esfusion.corpus.documents import VECTOR_FIELD, Columns
from esfusion.corpus.load import load
from esfusion.errors import EsfusionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a BEIR folder, or a .jsonl, .json, .csv, .tsv or .xlsx file")
    add_index_arguments(parser)
    add(
        "--embedder",
        metavar="MODEL",
        help="embeds the documents that have no vector, and later the queries: a folder, a hub name "
        "such as Xenova/all-MiniLM-L6-v2, or one of --config's embedders (default: the rule's)",
    )
    add("--shards", type=positive, metavar="N", help="primary shards (default 1, or as the index replaced)")
    add("--replace", action="store_true", help="replace the index, once the new one is whole")
    add = parser.add_argument_group("columns", "for data that does not use the usual names").add_argument
    add("--id-field", metavar="NAME", help="usually _id or id")
    add("--title-field", metavar="NAME", help="usually title or name")
    add("--text-field", metavar="NAME", action="append", help="usually text, body or content; can be repeated")
    add("--vector-field", metavar="NAME", help="usually embedding or vector")


def run(args: argparse.Namespace) -> int:
    cluster = connect(args)
    config = read_config_file(args)
    if args.replace and not args.url and "upstream" in config.stated and config.upstream != cluster.config.upstream:
        problem = f"ESFUSION_CLOUD_ID names another cluster than {args.config}, and --replace deletes an index"
        raise EsfusionError(f"{problem}. Choose the cluster with --url")
    rule = cluster.config.text_rule_for(args.index)
    embedder = args.embedder or (rule.embedder.name if rule else None)
    columns = Columns(args.id_field, args.title_field, tuple(args.text_field or ()), args.vector_field)
    options = {"embedder": embedder, "shards": args.shards, "replace": args.replace, "columns": columns}
    with stopping_cleanly(), progress_bar("Loading") as progress:
        loaded = load(cluster, args.index, args.data, progress=progress, **options)

    columns = loaded.columns
    searched = " + ".join(filter(None, (columns.title, *columns.text)))
    print(f"Loaded {count_of_documents(loaded.documents)} into {args.index}")
    print(f"  ids       {printable(columns.id or 'numbered from 1, as the data has no id column')}")
    print(f"  text      {printable(searched)}, with the {loaded.analyzer} analyzer")
    if loaded.dimensions:
        print(f"  vectors   {loaded.vector_field}, {loaded.dimensions} dimensions")
        print(f"  embedder  {loaded.embedder or 'not named, so esfusion search will need --embedder'}")
    for warning in loaded.warnings:
        say(f"warning: {warning}")
    if rule and rule.vector_field != loaded.vector_field:
        say(f"warning: the vectors are in {VECTOR_FIELD}, so make that the `vector_field` of the index's rule")
    return 0
