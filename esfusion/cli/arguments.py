"""Arguments that the commands on one index share."""

import argparse


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the cluster, as http[s]://[user:password@]host:port")
    parser.add_argument("--index", required=True, metavar="NAME", help="the index")
    parser.add_argument("--config", metavar="FILE", help="a config file, as for esfusion serve")


def add_field_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text-field", metavar="NAME", action="append", help="default: every text field; can be repeated")
    add("--vector-field", metavar="NAME", help="needed if the index has several")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
