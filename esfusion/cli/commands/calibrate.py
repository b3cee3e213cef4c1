"""`esfusion calibrate`."""

import argparse
import json
from typing import Any

from esfusion.cli.outputs import plot_path
from esfusion.cli.printing import print_rows, printable, stdout
from esfusion.cli.queries import add_fit_arguments, default_config_to_out, origin_of, prepare, read_data, record
from esfusion.errors import needs_extra
from esfusion.pages.plots import svg_file
from esfusion.writing import write_atomically

_QUANTILES: dict[str, Any] = {"uniform": "quantile", "gaussian": {"name": "quantile", "target": "gaussian"}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_fit_arguments(parser, "calibrated")
    parser.add_argument("--quantile", choices=_QUANTILES, help="use the quantile normalizer, with this target")


def run(args: argparse.Namespace) -> int:
    with needs_extra("tune"):
        from esfusion.ranking.recording import Documents
        from esfusion.tuning.calibrate import calibrate
        from esfusion.tuning.save import check_writable, remarks_on, save, serving_advice

    dataset = read_data(args, "train")
    check_writable(args.out, "calibrated")
    default_config_to_out(args)
    recorded = record(args, *prepare(args, dataset), Documents(wanted=False))
    recorder, dataset, recordings = recorded
    grades = [dataset.judgments.get(query.id, {}) for query in dataset.queries] if dataset.judgments else None
    normalize = _QUANTILES.get(args.quantile, "calibrated")
    choice, reliability = calibrate(recordings, normalize, grades, abs(args.seed), recorder.admits)
    origin = origin_of(args, recorded)
    settings = save(args.out, "calibrated", choice.keeping(recorder.inherited), origin)

    assert choice.fitted
    fitted = choice.fitted.legs.items()
    legs = [[leg, f"{each.mean:.4g}", f"{each.deviation:.4g}", f"{each.queries:,}"] for leg, each in fitted]
    print_rows(stdout(), [["Leg", "Mean score", "Deviation", "Queries"], *legs])
    if reliability:
        rows = [[f"{given:.2f}", f"{found:.2f}", f"{count:,}"] for given, found, count in reliability.bins]
        print_rows(stdout(), [["Chance given", "Share relevant", "Held-out hits"], *rows])
        write_atomically(plot := plot_path(args), svg_file([reliability.plot()]))
        print(f"Held-out calibration error: {reliability.error:.3f}. Reliability plot: {plot}")
        print(f"Brier score: {reliability.brier:.3f}, against {reliability.brier_of_a_constant:.3f} for a constant.")
    if not recorder.shows_fused_list(dataset.queries):
        print("What is calibrated is the fused score. The request's boosts, sort or other later steps then act on it.")
    if "min_score" in recorder.body(dataset.queries[0]):
        print("Under this profile, the request's min_score is a threshold on the calibrated score. Choose it anew.")
    for note in [*dataset.notes, *remarks_on(recorder.inherited)]:
        print(printable(note))
    print(f"Wrote profiles.calibrated to {args.out}: {json.dumps(settings)}")
    for line in serving_advice(args.out, "calibrated", origin):
        print(line)
    return 0
