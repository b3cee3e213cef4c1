"""`esfusion compare`."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

from esfusion.cli.connection import positive
from esfusion.cli.printing import print_comparison, progress_bar, say
from esfusion.cli.queries import add_judge_arguments, add_query_arguments, graded_by_judge, prepare, read_data
from esfusion.config import Config
from esfusion.errors import EsfusionError
from esfusion.relevance.compare.arms import Arms
from esfusion.stats.metrics import METRICS
from esfusion.wire import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query_arguments(parser, "test")
    add = parser.add_argument
    usual = "lexical and the rule's profile for a text search under a rule, and otherwise native,auto"
    add("--profiles", metavar="A,B", help=f"the first is the baseline (default {usual})")
    about = "settings for one of --profiles that the config lacks; can be repeated"
    add("--define", metavar="NAME=JSON", type=_definition, action="append", default=[], help=about)
    add_judge_arguments(parser)
    add("--fully-graded", action="store_true", help="leave out queries with a hit that has no grade")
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


def _definition(text: str) -> tuple[str, Json]:
    name, brace, rest = text.partition("={")
    try:
        return name.strip(), json.loads(brace[1:] + rest)
    except ValueError:
        raise argparse.ArgumentTypeError(f"""{text!r} is not like mine={{"method": "rrf", "k": 10}}""") from None


def _served_by_rule(config: Config, index: str) -> str:
    """Returns the profile that fuses the text searches of an index's rule, or `auto` if none does yet."""
    rule = config.rule_for(index.split(","))
    name = rule and rule.profile
    return name if name and name != "lexical" and config.profiles[name].mode == "own" else "auto"


def run(args: argparse.Namespace) -> int:
    # These load SciPy, which `--help` should not wait for.
    from esfusion.relevance.compare.comparison import compare, fully_graded
    from esfusion.relevance.compare.outputs import open_page, run_files

    profiles = [name.strip() for name in args.profiles.split(",")] if args.profiles is not None else []
    if len(set(profiles)) < len(profiles):
        raise EsfusionError("--profiles names a profile twice. To compare one with itself, give it a second name")
    dataset = read_data(args)
    if (args.fail_below is not None or args.fully_graded) and not (dataset.judgments or args.judge):
        raise EsfusionError(f"{'--fully-graded' if args.fully_graded else '--fail-below'} needs judgments")
    cluster, dataset, searches = prepare(args, dataset, args.cutoff, args.group_by)
    if not profiles:
        is_text = searches.is_text(dataset.queries[0])
        profiles = ["lexical", _served_by_rule(cluster.config, args.index)] if is_text else ["native", "auto"]
    arms = Arms(cluster, args.index, searches, {name: name for name in profiles} | dict(args.define), dataset.queries)
    if args.judge:
        dataset = graded_by_judge(args, dataset, arms)
    if args.fully_graded:
        dataset = fully_graded(arms, dataset)

    with ExitStack() as stack:
        listeners = [stack.enter_context(run_files(args.runs, arms.names))] if args.runs else []
        if page := args.html and stack.enter_context(open_page(args.html, arms.names, args.cutoff)):
            listeners.append(page.add)
        progress = stack.enter_context(progress_bar("Comparing"))
        comparison = compare(arms, dataset, metric=args.metric, seed=args.seed, listeners=listeners, progress=progress)
        if page:
            page.finish(comparison)

    if args.json:
        print(json.dumps(comparison.as_json(), indent=2))
    else:
        print_comparison(comparison)
    failing = [] if args.fail_below is None else comparison.below(args.fail_below)
    if failing:
        say(f"{comparison.metric} is below {args.fail_below} for {', '.join(failing)}")
    return 1 if failing else 0
