"""Checks `auto`'s constants, on BEIR folders that have their vectors.

Folders of one name are one collection under several models, and are left out together.
"""

import argparse
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from benchmarks.common import print_table
from benchmarks.tuning import better_leg, study_of
from esfusion.clients.cluster import Cluster
from esfusion.fusion import weighing
from esfusion.local.engine import run_engine
from esfusion.tuning.study import AUTO, Choice, Study

TIMES = (0.0, 0.5, 1.5)  # each constant is tried at these multiples of its value
Studies = Mapping[Path, Study]


def score_with(study: Study, constants: weighing.Constants) -> float:
    with patch.object(weighing, "FITTED", constants):
        fresh = Study(study.recordings, study.grades)  # which remembers no scores
        return float(fresh.score(Choice(AUTO), np.arange(len(study.recordings))).mean())


def check_constants(studies: Studies) -> None:
    """Prints what each constant is worth, and how `auto` does where the other collections choose them."""
    fitted = weighing.FITTED
    base = {folder: score_with(study, fitted) for folder, study in studies.items()}
    change = {
        (name, times): {
            folder: score_with(study, fitted._replace(**{name: value * times})) - base[folder]
            for folder, study in studies.items()
        }
        for name, value in fitted._asdict().items()
        for times in TIMES
    }

    def mean(name: str, times: float, folders: Sequence[Path]) -> float:
        return fmean(change[name, times][folder] for folder in folders) if times != 1 else 0.0

    models = {
        parent: [folder for folder in studies if folder.parent == parent] for parent in (f.parent for f in studies)
    }
    print(
        "The change in mean nDCG@10 with a constant at",
        " / ".join(f"{times:g}" for times in TIMES),
        "times its value\n",
    )
    rows = [
        [name, *(" / ".join(f"{mean(name, times, each):+.4f}" for times in TIMES) for each in models.values())]
        for name in fitted._fields
    ]
    print_table(["Constant", *(parent.name for parent in models)], rows)

    rows = []
    for folder, study in studies.items():
        others = [each for each in studies if each.name != folder.name]
        best = {name: max((1.0, *TIMES), key=lambda times: mean(name, times, others)) for name in fitted._fields}
        chosen = weighing.Constants(*(value * best[name] for name, value in fitted._asdict().items()))
        scores = better_leg(study), base[folder], score_with(study, chosen)
        rows.append([f"{folder.parent.name}/{folder.name}", *(f"{score:.4f}" for score in scores)])
    print_table(["Collection", "Better leg", "`auto`", "With constants chosen on the others"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, help="BEIR folders, those of each model in a folder of their own"
    )
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        studies = {folder.absolute(): study_of(cluster, folder) for folder in args.folders}
    check_constants(studies)


if __name__ == "__main__":
    main()
