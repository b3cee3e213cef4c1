"""What `tune`, `calibrate` and `drift` share: the searches that they record, and the config that they are for."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from esfusion.cli.printing import progress_bar
from esfusion.cli.queries import add_query_arguments
from esfusion.clients.cluster import Cluster
from esfusion.config.file import load_config
from esfusion.errors import EsfusionError
from esfusion.ranking.recording import Documents, Recording
from esfusion.relevance.inputs.dataset import Dataset
from esfusion.relevance.inputs.searches import Searches
from esfusion.tuning.derive import Origin

if TYPE_CHECKING:
    from esfusion.tuning.record import Recorder


def add_fit_arguments(parser: argparse.ArgumentParser, profile: str) -> None:
    add_query_arguments(parser, "train, or else test")
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", type=Path, help=f"the config file that gets the profile `{profile}`")
    add("--seed", type=int, default=0, metavar="N", help="for the folds; the same seed gives the same file")
    parser.set_defaults(fitted_profile=profile)


def default_config_to_out(args: argparse.Namespace) -> None:
    """Takes an existing --out as the --config, if there is none, since its rules are those that will serve the fit."""
    if not args.config:
        with suppress(EsfusionError):  # it is new, or needs variables that only the server has
            if load_config(args.out).text_rule_for(args.index):
                args.config = args.out


class Recorded(NamedTuple):
    recorder: "Recorder"
    dataset: Dataset  # without the queries that no profile changes
    recordings: list[Recording]


def record(
    args: argparse.Namespace, cluster: Cluster, dataset: Dataset, searches: Searches, documents: Documents
) -> Recorded:
    """Retrieves the legs of each query's search."""
    from esfusion.tuning.record import Recorder

    recorder = Recorder(cluster, args.index, searches)
    if searches.rule:
        with progress_bar("Searching") as progress:
            dataset = recorder.without_forwarded(dataset, progress)
    with progress_bar("Retrieving") as progress:
        return Recorded(recorder, dataset, recorder.record(dataset.queries, documents, progress))


def origin_of(args: argparse.Namespace, recorded: Recorded) -> Origin:
    from esfusion.tuning.record import leg_ids

    recorder, dataset, recordings = recorded
    file, is_text = Path(args.config) if args.config else None, recorder.searches.is_text(dataset.queries[0])
    return Origin(recorder.cluster.config, file, args.index, leg_ids(recordings[0]), is_text)
