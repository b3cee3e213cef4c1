"""The arguments with which several commands take queries, and how those become searches."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from esfusion.cli.arguments import add_field_arguments, add_index_arguments, named_for_index
from esfusion.cli.connection import connect
from esfusion.cli.printing import progress_bar
from esfusion.clients.cluster import Cluster
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.dataset import Dataset, read_dataset
from esfusion.relevance.inputs.searches import Searches, embedder_for, fields_for, needs_vectors, read_template

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder


def add_query_arguments(parser: argparse.ArgumentParser, default_split: str) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, nargs="+", help="a BEIR folder or a file of queries; with --clicks, logs")
    add_index_arguments(parser)
    add("--judgments", metavar="FILE", type=Path, help="TREC qrels, or a table of query, doc_id and rating")
    add("--clicks", action="store_true", help="DATA is experiment logs, whose clicks become the judgments")
    add("--split", metavar="NAME", help=f"which of a BEIR folder's qrels (default {default_split})")
    add("--template", metavar="FILE", type=Path, help='your search body, with "{{query}}" and "{{vector}}" in it')
    add("--embedder", metavar="MODEL", help="for queries without vectors; default: the rule's, or what load recorded")
    add_field_arguments(parser)


def read_data(args: argparse.Namespace, preferred_split: str | None = None) -> Dataset:
    if args.clicks:
        from esfusion.relevance.inputs.clicks import judgments_from

        if args.judgments or args.split:
            raise EsfusionError("--clicks takes its judgments from the logs, so it needs no --judgments or --split")
        return judgments_from(args.data)
    if len(args.data) > 1:
        raise EsfusionError("DATA is one folder or file. Only with --clicks can it be several logs")
    has_it = preferred_split and not args.judgments and any(args.data[0].glob(f"qrels/{preferred_split}.tsv*"))
    return read_dataset(args.data[0], args.judgments, args.split or (preferred_split if has_it else None))


def prepare(
    args: argparse.Namespace, dataset: Dataset, size: int = 10, group_by: str | None = None
) -> tuple[Cluster, Dataset, Searches]:
    """Connects to the cluster, and gives the dataset the vectors that its searches need."""
    template = read_template(args.template) if args.template else None
    cluster = connect(args)
    named = named_for_index(args, cluster.config)
    if template is None and needs_vectors(dataset, None):
        fields = fields_for(cluster, args.index, dataset, template, named.text, named.vector)
    else:  # the user's own requests need not search the rule's fields
        fields = fields_for(cluster, args.index, dataset, template, args.text_field or (), args.vector_field)

    def embedder() -> "Embedder":
        from esfusion.models.embedder import find_embedder

        return find_embedder(named.embedder, cluster.config.embedders) if named.embedder else embedder_for(fields, None)

    if needs_vectors(dataset, template):
        with progress_bar("Embedding") as progress:
            dataset = dataset.embedded(embedder, progress)
    return cluster, dataset, Searches(fields, template, size, group_by)
