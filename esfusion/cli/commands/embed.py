"""`esfusion embed`."""

import argparse
import math
import re
from fnmatch import fnmatchcase

from esfusion.cli.connection import add_connection_arguments, connect
from esfusion.cli.printing import count_of_documents, progress_bar, say
from esfusion.cli.stopping import stopping_cleanly
from esfusion.clients.cluster import Cluster, index_path
from esfusion.corpus.backfill import Backfill, Options, Tally, names_to_embed
from esfusion.corpus.knn_copy import swap_in_copy
from esfusion.errors import EsfusionError
from esfusion.vectors.layout import Layout, NeedsKnn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--index", metavar="NAME", help="an index, alias or pattern (default: those of every rule with text_fields)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--follow", action="store_true", help="keep running, and embed what is written")
    mode.add_argument("--dry-run", action="store_true", help="count the documents and characters to embed")
    add("--rate", type=_rate, metavar="N", help="embed at most N documents a second")
    add("--slice", type=_slice, default=(0, 1), metavar="I/N", help="do the I-th of N shares, from 1/N to N/N")
    add("--copy", action="store_true", help="swap in a copy of an OpenSearch index that was made without index.knn")
    add_connection_arguments(parser)


def _rate(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _slice(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 1/4 or 4/4")
    return int(found[1]) - 1, int(found[2])


def run(args: argparse.Namespace) -> int:
    if not args.config:
        raise EsfusionError("give --config, with a rule that has an `embedder`, a `vector_field` and `text_fields`")
    if args.copy and (args.dry_run or args.slice[1] > 1):
        raise EsfusionError("--copy goes with neither --dry-run nor --slice. Make the copy with one command first")
    cluster = connect(args)
    options = Options(args.index, args.follow, args.dry_run, args.rate, args.slice)
    activity = "Examining" if args.dry_run else "Embedding"
    try:
        with stopping_cleanly(), progress_bar(activity, time_left=True) as progress:
            backfill = Backfill(cluster, options, say, progress)
            if args.copy:
                _copy_where_needed(cluster, args.index, backfill.layouts())
            backfill.run()
    except NeedsKnn as error:
        raise EsfusionError(
            f"{error}. Run this again with --copy, to put a copy that has the setting in its place. "
            "Writes are refused for the few seconds that this takes, and the old index is kept"
        ) from None
    except KeyboardInterrupt:
        if not args.follow:
            raise
        print(f"Embedded {count_of_documents(backfill.tally.embedded)}")
        return 0
    return _print_estimate(backfill.tally) if args.dry_run else _print_outcome(backfill.tally)


def _copy_where_needed(cluster: Cluster, index: str | None, layouts: list[Layout]) -> None:
    lacking = {}
    for layout in layouts:
        if why := layout.why_not_rewritable:
            raise EsfusionError(f"{layout.index} cannot be given vectors: {why}")
        try:
            layout.check_fields()
        except NeedsKnn:
            lacking[layout.index] = layout
    patterns = [name for name, _ in names_to_embed(cluster.config, index)]
    for name, layout in lacking.items():
        new, kept = swap_in_copy(cluster, layout, is_named_itself=any(fnmatchcase(name, each) for each in patterns))
        state = "refuses writes"
        if cluster.config.text_rule_for(kept):  # a search of that rule's pattern would find each document twice
            cluster.call("POST", index_path(kept, "_close"))
            state = "is closed, since a rule matches its name"
        print(f"Swapped in {new} for {name}. The old index is kept as {kept}, and {state}", flush=True)


def _print_estimate(tally: Tally) -> int:
    print(f"Would embed {count_of_documents(tally.due)} of {tally.examined:,}, with {tally.characters:,} characters")
    if tally.unvouched:
        print(f"That would replace the vectors of {count_of_documents(tally.unvouched)}, which have no fingerprint")
    return 0


def _print_outcome(tally: Tally) -> int:
    print(f"Embedded {count_of_documents(tally.embedded)}, of {tally.examined:,} examined")
    if tally.without_text:
        print(f"No text in {count_of_documents(tally.without_text)}")
    if tally.refused:
        print(f"No vector for {count_of_documents(len(tally.refused))}, listed above")
    if tally.unsettled:
        print(f"No vector for {count_of_documents(tally.unsettled)} that changed at each try. --follow keeps trying")
    return 1 if tally.refused or tally.unsettled else 0
