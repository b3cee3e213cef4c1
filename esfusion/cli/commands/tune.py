"""`esfusion tune`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from esfusion.cli import queries as arguments
from esfusion.cli.connection import positive
from esfusion.cli.outputs import plot_path
from esfusion.cli.printing import print_rows, print_verdict, printable, progress_bar, stdout
from esfusion.cli.queries import Recorded, default_config_to_out, graded_by_judge, origin_of, prepare, read_data, record
from esfusion.errors import EsfusionError, needs_extra
from esfusion.pages.page import bullets, write_page
from esfusion.pages.plots import svg_file
from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.judgments import judged_names
from esfusion.stats.metrics import ndcg
from esfusion.wire import Json
from esfusion.writing import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_fit_arguments(parser, "tuned")
    arguments.add_judge_arguments(parser)
    add = parser.add_argument
    add("--budget-ms", type=float, metavar="MS", help="leave out settings whose median search takes longer")
    feature = "a numeric field for `learned`; can be repeated"
    add("--feature", metavar="FIELD", action="append", default=[], help=feature)
    add("--cutoff", type=positive, default=10, metavar="N", help="of the nDCG that is tuned (default 10)")
    add("--html", metavar="FILE", type=Path, help="write a report")


def run(args: argparse.Namespace) -> int:
    with needs_extra("tune"):
        import numpy as np

        from esfusion.ranking.recording import Documents
        from esfusion.relevance.verdict import Contest, decide
        from esfusion.tuning import trees  # noqa: F401  so that a missing package shows before the slow work
        from esfusion.tuning.record import median_times, workload_of
        from esfusion.tuning.report import attempts_table, tuning_page, tuning_plots
        from esfusion.tuning.save import check_writable, chosen, remarks_on, save, serving_advice
        from esfusion.tuning.study import AUTO, LEARNED, Choice, Study
        from esfusion.tuning.tune import tune

    dataset = read_data(args, "train")
    if not (dataset.judgments or args.judge):
        raise EsfusionError("tune needs judgments, --judge or --clicks. From queries alone, see esfusion calibrate")
    check_writable(args.out, "tuned")
    default_config_to_out(args)
    recorded = record(args, *prepare(args, dataset, args.cutoff), Documents(fields=args.feature))
    (recorder, dataset, recordings), origin = recorded, origin_of(args, recorded)
    arms = _arms(recorded, origin.is_text)
    if args.judge:
        dataset = graded_by_judge(args, dataset, arms)
    queries, everyone, metric = dataset.queries, np.arange(len(recordings)), f"nDCG@{args.cutoff}"
    live = None if recorder.shows_fused_list(queries) else recorder.live(queries)
    grades = [dataset.judgments[query.id] for query in queries]
    study = Study(recordings, grades, args.cutoff, args.feature, live, recorder.admits)

    with progress_bar("Timing") as progress:
        times = median_times(recorder, queries, set(map(workload_of, [AUTO, LEARNED, *study.grid()])), progress)
    budget = float("inf") if args.budget_ms is None else args.budget_ms
    if not min(times.values()) <= budget:
        raise EsfusionError(f"nothing is within {budget:g} ms; the quickest settings take {min(times.values()):.1f} ms")
    with progress_bar("Tuning") as progress:
        outcome = tune(study, everyone, abs(args.seed), lambda each: times[workload_of(each)] <= budget, progress)
        plots = tuning_plots(study, outcome, times)

    ours = "auto" if outcome.choice.settings == AUTO else "tuned"
    scores = {
        name: _scores(arms, name, dataset) for name in dict.fromkeys([arms.today, *arms.profiles]) if name != "auto"
    }
    if times[workload_of(AUTO)] <= budget:
        scores["auto"] = study.score(Choice(AUTO), everyone).tolist()
    scores[ours] = [*outcome.scores]
    has_matches = [bool(recording.children[0].scores) for recording in recordings] if origin.is_text else []
    verdict = decide(Contest(metric, scores, dataset.source, arms.today, choice=ours, has_matches=has_matches))

    choice = chosen(outcome, (query.text for query in queries)).keeping(recorder.inherited)
    origin = replace(origin, is_to_be_served=verdict.serve == ours)
    settings = save(args.out, "tuned", choice, origin)
    settings.pop("fitted_on", None)  # which is for `compare` to read
    write_atomically(plot := plot_path(args), svg_file(plots))
    if not origin.is_to_be_served:
        verdict.reasons.append(f"Since {ours} is not the winner, the rule for {args.index} is left as it is.")

    tuned_ms, auto_ms = times[workload_of(choice.settings)], times[workload_of(AUTO)]
    notes = [*dataset.notes, f"A search takes {tuned_ms:.1f} ms with it, and {auto_ms:.1f} ms with auto."]
    notes += [*remarks_on(recorder.inherited), *serving_advice(args.out, "tuned", origin)]
    print_rows(stdout(), attempts_table(outcome, metric))
    print(printable(outcome.summary), f"Wrote profiles.tuned to {args.out}: {json.dumps(settings)}", sep="\n")
    print(*map(printable, notes), f"Quality against depth and latency: {plot}\n", sep="\n")
    print_rows(stdout(), verdict.table(metric))
    print_verdict(verdict.headline, verdict.reasons)
    if args.html:
        about = f"esfusion tuning · index {args.index} · {len(queries):,} queries"
        page = tuning_page(about, verdict, outcome, metric, plots, settings)
        write_page(args.html, "esfusion tuning", [*page, bullets([f"It is in {args.out}.", *notes], id="notes")])
    return 0


def _arms(recorded: Recorded, is_text: bool) -> Arms:
    """Returns what a fit is held against: the search without esfusion, any other profile that is served, and auto."""
    recorder, config = recorded.recorder, recorded.recorder.cluster.config
    choices: dict[str, str | Json] = {"lexical": "lexical"} if is_text else {"compat": "compat"}
    rule = config.rule_for(recorder.index.split(","))
    if rule and rule.profile and rule.profile not in ("auto", "tuned") and config.profiles[rule.profile].mode == "own":
        # The fit is scored before these steps too.
        choices[rule.profile] = {"profile": rule.profile, "dedup_by": None, "max_per": {}, "rerank": None}
    choices["auto"] = recorder.auto | recorder.admits
    return Arms(recorder.cluster, recorder.index, recorder.searches, choices, recorded.dataset.queries)


def _scores(arms: Arms, name: str, dataset: Dataset) -> list[float | None]:
    scores = []
    for query in dataset.queries:
        grades, answer = dataset.judgments[query.id], arms.answer(name, query)
        scores.append(None if answer.error else ndcg(judged_names(answer.hits, grades), grades, arms.searches.size))
    return scores
