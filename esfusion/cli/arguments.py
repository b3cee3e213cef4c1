"""Arguments that the commands on one index share."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from esfusion.cli.connection import add_connection_arguments
from esfusion.config import Config


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--index", required=True, metavar="NAME", help="the index")
    add_connection_arguments(parser)


def add_field_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text-field", metavar="NAME", action="append", help="default: the rule's, or else all; can be repeated")
    add("--vector-field", metavar="NAME", help="default: the rule's, or else the only one")


class Named(NamedTuple):
    """The fields and the model that were named for an index. The mapping decides the rest."""

    text: Sequence[str]
    vector: str | None
    embedder: str | None


def named_for_index(args: argparse.Namespace, config: Config) -> Named:
    """Takes each from the options, or else from the index's rule, so that a command searches as the proxy does."""
    text, vector, embedder = args.text_field or (), args.vector_field, getattr(args, "embedder", None)
    if rule := config.text_rule_for(args.index):
        text, vector = text or rule.fields, vector or rule.vector_field
        if vector == rule.vector_field:
            embedder = embedder or rule.embedder.name
    return Named(text, vector, embedder)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
