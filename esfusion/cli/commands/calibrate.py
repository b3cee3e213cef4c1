"""`esfusion calibrate`."""

import argparse
import json
from pathlib import Path
from typing import Any

from esfusion.cli.fitting import default_config_to_out, origin_of
from esfusion.cli.printing import print_rows, printable, progress_bar, stdout
from esfusion.cli.queries import add_query_arguments, prepare, read_data
from esfusion.errors import needs_extra

_NORMALIZERS: dict[str, Any] = {
    "calibrated": "calibrated",
    "uniform": "quantile",
    "gaussian": {"name": "quantile", "target": "gaussian"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query_arguments(parser, "train, or else test")
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", type=Path, help="the config file that gets the profile `calibrated`")
    add("--quantile", choices=("uniform", "gaussian"), help="use the quantile normalizer, with this target")
    add("--seed", type=int, default=0, metavar="N", help="for the folds of the held-out error")


def run(args: argparse.Namespace) -> int:
    with needs_extra("tune"):
        from esfusion.ranking.recording import Documents
        from esfusion.tuning.calibrate import calibrate
        from esfusion.tuning.plots import Panel, Point, svg
        from esfusion.tuning.record import Recorder, leg_ids
        from esfusion.tuning.save import check_writable, save, serving_advice, write_atomically

    dataset = read_data(args, "train")
    check_writable(args.out, "calibrated")
    default_config_to_out(args)
    cluster, dataset, searches = prepare(args, dataset)
    with progress_bar("Retrieving") as progress:
        recordings = Recorder(cluster, args.index, searches).record(dataset.queries, Documents(wanted=False), progress)
    grades = [dataset.judgments.get(query.id, {}) for query in dataset.queries] if dataset.judgments else None
    choice, reliability = calibrate(recordings, _NORMALIZERS[args.quantile or "calibrated"], grades, abs(args.seed))
    origin = origin_of(args, cluster.config, leg_ids(recordings[0]))
    settings = save(args.out, "calibrated", choice, origin)

    assert choice.fitted
    legs = [
        [leg, f"{each.mean:.4g}", f"{each.deviation:.4g}", f"{each.queries:,}"]
        for leg, each in choice.fitted.legs.items()
    ]
    print_rows(stdout(), [["Leg", "Mean score", "Deviation", "Queries"], *legs])
    if reliability:
        rows = [[f"{given:.2f}", f"{found:.2f}", f"{count:,}"] for given, found, count in reliability.bins]
        print_rows(stdout(), [["Chance given", "Share relevant", "Held-out hits"], *rows])
        points = [Point(given, found, f"{count:,}") for given, found, count in reliability.bins]
        plot = args.out.with_name(f"{args.out.stem}.calibrated.svg")
        write_atomically(
            plot, svg([Panel("Held-out hits, by their chance", "Chance given", "Share relevant", points, True)])
        )
        print(f"Held-out calibration error: {reliability.error:.3f}. Reliability plot: {plot}")
        print(f"Brier score: {reliability.brier:.3f}, against {reliability.brier_of_a_constant:.3f} for a constant.")
    for note in dataset.notes:
        print(printable(note))
    print(f"Wrote profiles.calibrated to {args.out}: {json.dumps(settings)}")
    for line in serving_advice(args.out, "calibrated", origin):
        print(line)
    return 0
