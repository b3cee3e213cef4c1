"""Cross-validates the whole of `tune`, and measures how its gain grows with the number of judged queries."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.common import judged_queries, print_table
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.local.engine import run_engine
from esfusion.ranking.recording import Documents
from esfusion.relevance.inputs.searches import Searches
from esfusion.tuning.record import Recorder
from esfusion.tuning.study import AUTO, Choice, Study
from esfusion.tuning.tune import folds_of, tune

SIZES = (30, 60, 120, 240)
FEW, DRAWS = 20, 50


def study_of(cluster: Cluster, folder: Path) -> Study:
    index, judged = f"benchmark-tuning-{folder.name.lower()}", judged_queries(folder)
    load(cluster, index, folder, replace=True)
    try:
        recorder = Recorder(cluster, index, Searches(read_fields(cluster, index)))
        recordings = recorder.record([query for query, _ in judged], Documents(), lambda done, total: None)
    finally:
        delete_index(cluster, index)
    return Study(recordings, [grades for _, grades in judged])


def better_leg(study: Study) -> float:
    everyone = np.arange(len(study.recordings))
    alone = [Choice({"method": "rrf", "weights": weights}) for weights in ([1, 0], [0, 1])]
    return max(float(study.score(choice, everyone).mean()) for choice in alone)


def from_few(study: Study) -> tuple[float, float]:
    """Tunes on a few queries, many times over.

    Returns the mean by which that beats, on the other queries, the best of `auto` and the legs, and the worst draw.
    """
    everyone, rng, gains = np.arange(len(study.recordings)), np.random.default_rng(0), []
    rivals = [Choice(AUTO), *(Choice({"method": "rrf", "weights": weights}) for weights in ([1, 0], [0, 1]))]
    best = max(rivals, key=lambda choice: study.score(choice, everyone).mean())
    for _ in range(DRAWS):
        judged, rest = np.split(rng.permutation(everyone), [FEW])
        gains.append(float((study.score(tune(study, np.sort(judged)).choice, rest) - study.score(best, rest)).mean()))
    return fmean(gains), min(gains)


def held_out(study: Study, most: int | None = None) -> tuple[float, list[str]]:
    """The mean nDCG@10 of queries that `tune` never saw, and what it chose in each fold."""
    scores, names = [], []
    for fitting, rest in folds_of(np.arange(len(study.recordings)), seed=1):
        outcome = tune(study, np.sort(np.random.default_rng(0).permutation(fitting)[:most]))
        scores += study.score(outcome.choice, rest).tolist()
        names.append(outcome.name)
    return fmean(scores), names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="BEIR folders with vectors")
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    parser.add_argument("--curve", action="store_true", help="also tune on fewer queries")
    parser.add_argument("--few", action="store_true", help=f"only tune on {FEW} queries, drawn {DRAWS} times")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        studies = {folder.name: study_of(cluster, folder) for folder in args.folders}
    if args.few:
        rows = [[name, *(f"{gain:+.4f}" for gain in from_few(each))] for name, each in studies.items()]
        print_table(["Collection", "Against the best of `auto` and the legs", "The worst draw"], rows)
        return
    auto = {name: each.score(Choice(AUTO), np.arange(len(each.recordings))).mean() for name, each in studies.items()}
    tuned = {name: held_out(each) for name, each in studies.items()}
    rows = [[name, f"{auto[name]:.4f}", f"{score:.4f}", ", ".join(chosen)] for name, (score, chosen) in tuned.items()]
    rows.append(["Mean", f"{fmean(auto.values()):.4f}", f"{fmean(score for score, _ in tuned.values()):.4f}", ""])
    print_table(["Collection", "`auto`", "Tuned", "Chosen in each fold"], rows)
    if args.curve:
        rows = [
            [
                size,
                *(
                    f"{held_out(each, size)[0] - auto[name]:+.3f}" if size <= 0.8 * len(each.recordings) else ""
                    for name, each in studies.items()
                ),
            ]
            for size in SIZES
        ]
        print_table(["Judged queries", *studies], rows)


if __name__ == "__main__":
    main()
