"""`esfusion embed`."""

import argparse
import math
import re

from esfusion.cli.connection import add_connection_arguments, connect
from esfusion.cli.printing import count_of_documents, progress_bar, say, stopping_cleanly
from esfusion.corpus.backfill import Backfill, Options, Tally
from esfusion.errors import EsfusionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--index", metavar="NAME", help="an index, alias or pattern (default: those of every rule with text_fields)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--follow", action="store_true", help="keep running, and embed what is written")
    mode.add_argument("--dry-run", action="store_true", help="count the documents and characters to embed")
    add("--rate", type=_rate, metavar="N", help="embed at most N documents a second")
    add("--slice", type=_slice, default=(0, 1), metavar="I/N", help="do the I-th of N shares, from 1/N to N/N")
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
        raise EsfusionError("give --config, with a rule that has an `embedder` and `text_fields`")
    cluster = connect(args)
    options = Options(args.index, args.follow, args.dry_run, args.rate, args.slice)
    try:
        with stopping_cleanly(), progress_bar("Examining" if args.dry_run else "Embedding", time_left=True) as progress:
            backfill = Backfill(cluster, options, say, progress)
            backfill.run()
    except KeyboardInterrupt:
        if not args.follow:
            raise
        print(f"Embedded {count_of_documents(backfill.tally.embedded)}")
        return 0
    return _print_outcome(backfill.tally, args.dry_run)


def _print_outcome(tally: Tally, dry_run: bool) -> int:
    embedded, copied = count_of_documents(tally.embedded), count_of_documents(tally.copied)
    if dry_run:
        print(f"Would embed {embedded} of {tally.examined:,}, with {tally.characters:,} characters")
    else:
        print(f"Embedded {embedded}, of {tally.examined:,} examined")
    if tally.copied:
        print(f"{'Would copy' if dry_run else 'Copied'} the vectors of {copied} whose text was known")
    if tally.without_text:
        print(f"No text in {count_of_documents(tally.without_text)}")
    if tally.gone:
        print(f"Set aside the vectors of {count_of_documents(tally.gone)}, deleted or changed since")
    if tally.refused:
        print(f"No vector for {count_of_documents(len(tally.refused))}, listed above")
    return 1 if tally.refused else 0
