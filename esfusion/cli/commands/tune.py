"""`esfusion tune`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from esfusion.cli.arguments import positive
from esfusion.cli.fitting import default_config_to_out, origin_of
from esfusion.cli.printing import print_rows, printable, progress_bar, stdout
from esfusion.cli.queries import add_query_arguments, prepare, read_data
from esfusion.errors import EsfusionError, needs_extra

if TYPE_CHECKING:
    from esfusion.tuning.tune import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query_arguments(parser, "train, or else test")
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", type=Path, help="the config file that gets the profile `tuned`")
    add("--budget-ms", type=float, metavar="MS", help="leave out settings whose median search takes longer")
    add(
        "--feature", metavar="FIELD", action="append", default=[], help="a numeric field for `learned`; can be repeated"
    )
    add("--cutoff", type=positive, default=10, metavar="N", help="of the nDCG that is tuned (default 10)")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same file")


def run(args: argparse.Namespace) -> int:
    with needs_extra("tune"):
        import numpy as np

        from esfusion.ranking.recording import Documents
        from esfusion.tuning import trees  # noqa: F401  so that a missing package shows before the slow work
        from esfusion.tuning.latency import median_times, shape_of
        from esfusion.tuning.plots import svg, tuning_panels
        from esfusion.tuning.record import Recorder, leg_ids
        from esfusion.tuning.save import check_writable, save, serving_advice, write_atomically
        from esfusion.tuning.study import AUTO, LEARNED, Study
        from esfusion.tuning.tune import tune

    dataset = read_data(args, "train")
    if not dataset.judgments:
        raise EsfusionError("tune needs judgments or clicks. From queries alone, see esfusion calibrate")
    check_writable(args.out, "tuned")
    default_config_to_out(args)
    cluster, dataset, searches = prepare(args, dataset, args.cutoff)
    recorder = Recorder(cluster, args.index, searches)
    with progress_bar("Retrieving") as progress:
        recordings = recorder.record(dataset.queries, Documents(fields=args.feature), progress)
    study = Study(
        recordings, [dataset.judgments.get(query.id, {}) for query in dataset.queries], args.cutoff, args.feature
    )
    with progress_bar("Timing") as progress:
        times = median_times(recorder, dataset.queries, set(map(shape_of, [AUTO, LEARNED, *study.grid()])), progress)
    budget = float("inf") if args.budget_ms is None else args.budget_ms
    if not min(times.values()) <= budget:
        raise EsfusionError(f"nothing is within {budget:g} ms; the quickest settings take {min(times.values()):.1f} ms")
    with progress_bar("Tuning") as progress:
        outcome = tune(
            study, np.arange(len(recordings)), abs(args.seed), lambda each: times[shape_of(each)] <= budget, progress
        )

    origin = origin_of(args, cluster.config, leg_ids(recordings[0]))
    settings = save(args.out, "tuned", outcome.choice, origin)
    plot = args.out.with_name(f"{args.out.stem}.tuned.svg")
    write_atomically(plot, svg(tuning_panels(study, outcome, times)))
    _print(outcome, args.cutoff)
    for note in dataset.notes:
        print(printable(note))
    print(
        f"A search takes {times[shape_of(outcome.choice.settings)]:.1f} ms with it, "
        f"and {times[shape_of(AUTO)]:.1f} ms with auto."
    )
    print(f"Wrote profiles.tuned to {args.out}: {json.dumps(settings)}\nQuality against depth and latency: {plot}")
    for line in serving_advice(args.out, "tuned", origin):
        print(line)
    return 0


def _print(outcome: "Outcome", cutoff: int) -> None:
    rows = [["Cross-validated", f"nDCG@{cutoff}", "95% interval", "Against", "Gain", "p", "Kept"]]
    for attempt in outcome.attempts:
        mean, low, high = attempt.score
        versus = (
            [
                attempt.against or "",
                f"{attempt.gain.mean:+.4f}",
                f"{attempt.gain.p:.3f}",
                "yes" if attempt.kept else "no",
            ]
            if attempt.gain
            else [""] * 4
        )
        rows.append([attempt.name, f"{mean:.4f}", f"{low:.4f} to {high:.4f}", *versus])
    print_rows(stdout(), rows)
    print(outcome.verdict)
