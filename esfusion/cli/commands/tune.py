"""`esfusion tune`."""

import argparse
import json
from pathlib import Path

from esfusion.cli.arguments import positive
from esfusion.cli.fitting import Recorded, add_fit_arguments, default_config_to_out, origin_of, record
from esfusion.cli.outputs import plot_path
from esfusion.cli.printing import print_rows, printable, progress_bar, stdout
from esfusion.cli.queries import prepare, read_data
from esfusion.errors import EsfusionError, needs_extra
from esfusion.pages.plots import svg_file
from esfusion.relevance.inputs.naming import judged_names
from esfusion.stats.metrics import ndcg


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_fit_arguments(parser, "tuned")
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
        from esfusion.tuning import trees  # noqa: F401  so that a missing package shows before the slow work
        from esfusion.tuning.latency import median_times, workload_of
        from esfusion.tuning.report import TuningReport, tuning_plots
        from esfusion.tuning.save import check_writable, chosen, remarks_on, save, serving_advice, write_atomically
        from esfusion.tuning.study import AUTO, LEARNED, Choice, Study
        from esfusion.tuning.tune import tune

    dataset = read_data(args, "train")
    if not dataset.judgments:
        raise EsfusionError("tune needs judgments or clicks. From queries alone, see esfusion calibrate")
    check_writable(args.out, "tuned")
    default_config_to_out(args)
    recorded = record(args, *prepare(args, dataset, args.cutoff), Documents(fields=args.feature))
    (recorder, dataset, recordings), origin = recorded, origin_of(args, recorded)
    queries, everyone = dataset.queries, np.arange(len(recordings))
    live = None if recorder.shows_fused_list(queries) else recorder.live(queries)
    grades = [dataset.judgments[query.id] for query in queries]
    study = Study(recordings, grades, args.cutoff, args.feature, live, recorder.admits)
    lexical = _lexical_scores(recorded, args.cutoff) if origin.is_text else None

    with progress_bar("Timing") as progress:
        times = median_times(recorder, queries, set(map(workload_of, [AUTO, LEARNED, *study.grid()])), progress)
    budget = float("inf") if args.budget_ms is None else args.budget_ms
    if not min(times.values()) <= budget:
        raise EsfusionError(f"nothing is within {budget:g} ms; the quickest settings take {min(times.values()):.1f} ms")
    with progress_bar("Tuning") as progress:
        outcome = tune(study, everyone, abs(args.seed), lambda each: times[workload_of(each)] <= budget, progress)
        plots = tuning_plots(study, outcome, times)

    choice = chosen(outcome, (query.text for query in queries)).keeping(recorder.inherited)
    settings = save(args.out, "tuned", choice, origin)
    write_atomically(plot := plot_path(args), svg_file(plots))

    report = TuningReport(outcome, f"nDCG@{args.cutoff}", study.score(Choice(AUTO), everyone).tolist(), lexical)
    tuned_ms, auto_ms = times[workload_of(choice.settings)], times[workload_of(AUTO)]
    notes = [*dataset.notes, f"A search takes {tuned_ms:.1f} ms with it, and {auto_ms:.1f} ms with auto."]
    notes += remarks_on(recorder.inherited)
    advice = serving_advice(args.out, "tuned", origin)
    print_rows(stdout(), report.rows())
    for line in [*report.against_lexical(), outcome.verdict, *notes]:
        print(printable(line))
    shown = json.dumps({key: value for key, value in settings.items() if key != "fitted_on"})
    print(f"Wrote profiles.tuned to {args.out}: {shown}")
    print(f"Quality against depth and latency: {plot}", *advice, sep="\n")
    if args.html:
        report.write(args.html, args.index, plots, settings, [f"It is in {args.out}.", *notes, *advice])
    return 0


def _lexical_scores(recorded: Recorded, cutoff: int) -> list[float]:
    """Returns each query's nDCG with no leg added. It asks for `native`, since a config may have its own `lexical`."""
    scores = []
    for query in recorded.dataset.queries:
        grades, hits = recorded.dataset.judgments[query.id], recorded.recorder.hits(query, "native")[0]
        scores.append(ndcg(judged_names(hits, grades), grades, cutoff))
    return scores
