"""`esfusion compare`."""

import argparse
import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from esfusion.cli.arguments import add_index_arguments, positive
from esfusion.cli.printing import print_comparison, progress_bar
from esfusion.clients.cluster import Cluster
from esfusion.errors import EsfusionError
from esfusion.relevance.arms import Arms
from esfusion.relevance.dataset import read_dataset
from esfusion.relevance.metrics import METRICS
from esfusion.relevance.searches import Searches, embedder_for, fields_for, needs_vectors, read_template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, help="a BEIR folder, or a file of queries, with or without judgments")
    add_index_arguments(parser)
    add("--profiles", default="native,auto", metavar="A,B", help="the first is the baseline (default native,auto)")
    add("--judgments", metavar="FILE", type=Path, help="TREC qrels, or a table of query, doc_id and rating")
    add("--split", metavar="NAME", help="which of a BEIR folder's qrels (default test)")
    add("--template", metavar="FILE", type=Path, help='your search body, with "{{query}}" and "{{vector}}" in it')
    add("--embedder", metavar="MODEL", help="for queries without vectors; default: the one that load recorded")
    add("--text-field", metavar="NAME", action="append", help="default: every text field; can be repeated")
    add("--vector-field", metavar="NAME", help="needed if the index has several")
    add("--cutoff", type=positive, default=10, metavar="N", help="hits to ask for and to score (default 10)")
    add("--metric", choices=METRICS[:-1], default=METRICS[0], help="the one that decides (default nDCG)")
    add("--group-by", metavar="FIELD", help="look for a kind of document that fusion buries")
    add("--seed", type=int, default=0, metavar="N", help="for the order of the searches")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--html", metavar="FILE", type=Path, help="write a report")
    add("--runs", metavar="FOLDER", type=Path, help="write TREC run files and qrels")
    add("--fail-below", metavar="SCORE", type=_score, help="exit 1 if a profile after the first scores less")
    parser.epilog = "Exit status: 0 done, 1 a profile is below --fail-below, 2 could not compare."


def _score(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a score such as 0.7")
    return float(text)


def run(args: argparse.Namespace) -> int:
    # These load SciPy, which `--help` should not wait for.
    from esfusion.relevance.compare import compare
    from esfusion.relevance.page import open_page
    from esfusion.relevance.runs import run_files

    profiles = [name.strip() for name in args.profiles.split(",")]
    if len(set(profiles)) < len(profiles):
        raise EsfusionError("--profiles names a profile twice. To compare one with itself, give it a second name")
    dataset = read_dataset(args.data, args.judgments, args.split)
    if args.fail_below is not None and not dataset.judgments:
        raise EsfusionError("--fail-below needs judgments")
    template = read_template(args.template) if args.template else None
    cluster = Cluster(args.url, args.config)
    fields = fields_for(cluster, args.index, dataset, template, args.text_field or (), args.vector_field)
    if needs_vectors(dataset, template):
        with progress_bar("Embedding") as progress:
            dataset = dataset.embedded(partial(embedder_for, fields, args.embedder), progress)
    searches = Searches(fields, template, args.cutoff, args.group_by)
    arms = Arms(cluster, args.index, searches, profiles, dataset.queries[0])

    with ExitStack() as stack:
        listeners = [stack.enter_context(run_files(args.runs, arms.names))] if args.runs else []
        if page := args.html and stack.enter_context(open_page(args.html, arms.names, args.cutoff)):
            listeners.append(page.add)
        with progress_bar("Comparing") as progress:
            comparison = compare(
                arms, dataset, metric=args.metric, seed=args.seed, listeners=listeners, progress=progress
            )
        if page:
            page.finish(comparison)

    if args.json:
        print(json.dumps(comparison.as_json(), indent=2))
    else:
        print_comparison(comparison)
    failing = [] if args.fail_below is None else comparison.below(args.fail_below)
    if failing:
        print(f"esfusion: {comparison.metric} is below {args.fail_below} for {', '.join(failing)}", file=sys.stderr)
    return 1 if failing else 0
