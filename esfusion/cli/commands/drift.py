"""`esfusion drift`."""

import argparse
from statistics import median_high

from esfusion.cli.printing import print_rows, stdout
from esfusion.cli.queries import add_query_arguments, prepare, read_data, record
from esfusion.errors import EsfusionError
from esfusion.fusion.fitted import FEWEST, drift


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_query_arguments(parser, "test")
    parser.epilog = "It checks each fitted profile of --config. Exit status: 0 no drift, 1 drift, 2 could not check."


def run(args: argparse.Namespace) -> int:
    from esfusion.ranking.recording import Documents
    from esfusion.tuning.record import best_scores

    cluster, dataset, searches = prepare(args, read_data(args))
    fitted = {name: each.stored.fitted for name, each in cluster.fuser.config.profiles.items() if each.stored}
    if not fitted:
        raise EsfusionError("give --config a file with a profile that has a `fitted` file")
    if len(dataset.queries) < FEWEST:
        raise EsfusionError(f"{len(dataset.queries)} queries are too few to tell. It takes {FEWEST}")
    now = best_scores(record(args, cluster, dataset, searches, Documents(wanted=False)).recordings)
    if not (ours := {name: each for name, each in fitted.items() if each.legs.keys() == now.keys()}):
        raise EsfusionError(f"no profile in {args.config} was fitted for the legs {' and '.join(now)}")

    rows, moved = [["Profile and leg", "Median best then", "Now", "Distance", "Limit", "Drift"]], False
    for name, each in ours.items():
        for leg, then in each.legs.items():
            found = drift(then, now[leg])
            medians = (f"{median_high(scores):.4g}" for scores in (then.best, now[leg]))
            test = f"{found.distance:.2f}", f"{found.limit:.2f}", "YES" if found.moved else "no"
            rows.append([f"{name} {leg}", *medians, *test])
            moved |= found.moved
    print_rows(stdout(), rows)
    print("Scores have moved away from those that were fitted. Fit the profile again." if moved else "No drift.")
    return int(moved)
