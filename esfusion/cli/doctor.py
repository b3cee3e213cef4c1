"""`esfusion doctor`."""

import argparse
import logging
import os
from dataclasses import replace

from esfusion import checks
from esfusion.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a config file, as for esfusion serve")
    parser.add_argument(
        "--upstream",
        "--url",
        metavar="URL",
        help="the cluster, as http[s]://[user:password@]host:port, or its nodes with commas (default: the config's)",
    )
    parser.add_argument(
        "--index", metavar="NAME", action="append", default=[], help="an index beside the config's; can be repeated"
    )
    parser.epilog = (
        "Credentials can also come from ESFUSION_USER and ESFUSION_PASSWORD, or ESFUSION_API_KEY. "
        "It changes nothing in the cluster, and exits with 1 if a check fails."
    )


def run(args: argparse.Namespace) -> int:
    from esfusion.cli.printing import printable, stdout
    from esfusion.config.file import load_config
    from esfusion.doctor.examine import authorization, examine, split_login
    from esfusion.doctor.findings import Finding

    config, login = load_config(args.config) if args.config else Config(), None
    if args.upstream is not None:
        nodes, login = split_login(args.upstream)
        config = replace(config, upstream=nodes)
    indices = [checks.text(name.strip(), ("--index",)) for name in args.index]
    console, levels = stdout(), set()

    def report(finding: Finding) -> None:
        levels.add(finding.level)
        style = {"warn": "yellow", "fail": "red"}.get(finding.level)
        console.out(f"{finding.level:<5} {printable(f'{finding.subject}: {finding.text}')}", style=style)

    logging.getLogger("esfusion").addHandler(logging.NullHandler())  # its warnings would repeat the findings
    examine(config, indices, authorization(login, os.environ), report)
    return int("fail" in levels)
