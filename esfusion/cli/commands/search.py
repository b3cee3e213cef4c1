"""`esfusion search`."""

import argparse

from esfusion.cli.connection import add_field_arguments, add_index_arguments, connect, named_for_index, positive
from esfusion.cli.printing import print_fused_text, print_rankings
from esfusion.corpus.fields import rank_three_ways, read_fields
from esfusion.errors import EsfusionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", help="the query")
    add_index_arguments(parser)
    parser.add_argument("--embedder", metavar="MODEL", help="default: the rule's, or else the one that load recorded")
    parser.add_argument("--profile", default="auto", metavar="P", help="the fusion profile (default auto)")
    parser.add_argument("--size", type=positive, default=10, metavar="N", help="hits per list (default 10)")
    add_field_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.text.strip():
        raise EsfusionError("the query is empty")
    cluster = connect(args)
    named = named_for_index(args, cluster.config)
    fields = read_fields(cluster, args.index, text=named.text, vector=named.vector)
    vector = fields.load_embedder(named.embedder).embed([args.text])[0].tolist()
    rankings = rank_three_ways(cluster, args.index, fields, args.text, vector, size=args.size, profile=args.profile)
    if not (rankings.lexical or rankings.vector):
        print(f"Neither leg found anything in {args.index}.")
        return 0
    print_rankings(rankings, args.profile)
    print_fused_text(rankings)
    return 0
