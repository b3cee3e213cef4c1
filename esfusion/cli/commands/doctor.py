"""`esfusion doctor`."""

import argparse
import logging
from pathlib import Path

from esfusion import checks
from esfusion.cli.connection import add_connection_arguments, read_config_file, with_address, with_credentials
from esfusion.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser)
    parser.add_argument(
        "--index", metavar="NAME", action="append", default=[], help="an index beside the config's; can be repeated"
    )
    parser.add_argument(
        "--request", type=Path, metavar="FILE", help="explain what becomes of this search, in place of checking indices"
    )
    parser.add_argument("--proxy", metavar="URL", help="a running proxy, to ask what it has fused (default: `listen`)")
    parser.epilog = "It changes nothing in the cluster, and exits with 1 if a check fails."


def run(args: argparse.Namespace) -> int:
    from esfusion.cli.printing import printable, stdout
    from esfusion.doctor.examine import examine
    from esfusion.doctor.findings import Finding
    from esfusion.doctor.searches import read_request

    config = with_credentials(with_address(read_config_file(args), args))
    indices = [checks.text(name.strip(), ("--index",)) for name in args.index]
    request = read_request(args.request, ",".join(indices or _only_pattern(config))) if args.request else None
    console, levels = stdout(), set()

    def report(finding: Finding) -> None:
        levels.add(finding.level)
        style = {"warn": "yellow", "fail": "red"}.get(finding.level)
        console.out(f"{finding.level:<5} {printable(f'{finding.subject}: {finding.text}')}", style=style)

    logging.getLogger("esfusion").addHandler(logging.NullHandler())  # its warnings would repeat the findings
    examine(config, indices, report, request, args.proxy)
    return 1 if "fail" in levels else 0


def _only_pattern(config: Config) -> list[str]:
    """Returns the index of a config that has rules for just one."""
    patterns = list(dict.fromkeys(pattern for rule in config.rules for pattern in rule.patterns))
    return patterns if len(patterns) == 1 else []
