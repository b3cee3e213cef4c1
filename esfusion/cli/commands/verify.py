"""`esfusion verify`."""

import argparse
import json
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

from esfusion.cli.connection import add_field_arguments, add_index_arguments, connect, named_for_index, positive
from esfusion.cli.printing import printable, progress_bar
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.searches import read_requests
from esfusion.relevance.serving import NoNativeFusion
from esfusion.relevance.verify import Verdict, Verifier, gather, random_requests
from esfusion.wire import Json, dumps

_LABELS = {
    "same": "identical",
    "refused": "refused by both",
    "intended": "intended differences",
    "unstable": "not repeatable on this cluster",
    "different": "DIFFERENT",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_index_arguments(parser)
    parser.add_argument("--requests", metavar="FILE", type=Path, help="your own search bodies, as JSON or JSON Lines")
    parser.add_argument("--count", type=positive, default=200, metavar="N", help="requests to generate (default 200)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the same seed gives the same requests")
    add_field_arguments(parser)
    parser.epilog = "Exit status: 0 the same, 1 a difference, 2 the cluster has no fusion, 3 could not check."


def run(args: argparse.Namespace) -> int:
    try:
        return _verify(args)
    except NoNativeFusion as error:
        print(error)
        return 2
    except EsfusionError as error:
        print(f"esfusion: {error}", file=sys.stderr)
        return 3


def _verify(args: argparse.Namespace) -> int:
    given = read_requests(args.requests) if args.requests else None
    cluster = connect(args)
    verifier = Verifier(cluster, args.index)
    engine = verifier.engine
    if given is None:
        named = named_for_index(args, cluster.config)
        material = gather(cluster, args.index, args.seed, text=named.text, vector=named.vector)
        given = list(islice(random_requests(material, engine, args.seed), args.count))

    checked: list[tuple[Json, Verdict]] = []
    with progress_bar("Comparing") as progress:
        for body in given:
            checked.append((body, verifier.check(body)))
            progress(len(checked), len(given))
    counts = Counter(verdict.kind for _, verdict in checked)
    known = "{}.{}".format(*engine.version) if engine.version else "of unknown version"
    print(f"{len(checked)} request{'s' * (len(checked) != 1)}, natively and through compat, on {engine.name} {known}")
    for kind, label in _LABELS.items():
        if counts[kind] or kind == "same":
            print(f"{counts[kind]:>7}  {label}")
        notes = Counter(v.aspect or v.detail for _, v in checked if v.kind == kind and kind != "same")
        for note, count in notes.most_common(4):
            print(f"{'':>9}{count} x {printable(note)[:100]}")

    if differing := [pair for pair in checked if pair[1].kind == "different"]:
        body, verdict = verifier.smallest(*min(differing, key=lambda pair: len(dumps(pair[0]))))
        print(f"\nThe smallest differing request:\n{json.dumps(body)}\n\n{verdict.aspect}: {printable(verdict.detail)}")
        return 1
    if not counts["same"]:
        raise EsfusionError("no request got an answer that could be compared")
    print("Ids, order, float32 scores, totals and aggregations match.")
    return 0
