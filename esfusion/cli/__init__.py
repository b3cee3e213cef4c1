"""The command line: arguments and printing.

Each command is a module in `commands/`. Only the chosen one is imported, which keeps `--help` quick.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

from esfusion.errors import EsfusionError


class Command(NamedTuple):
    summary: str
    example: str  # its arguments


_LOCAL = "--url http://127.0.0.1:9200 --index help"
_CONFIG = "--config config.yaml"

COMMANDS = {
    "init": Command("write a config that gives an index hybrid search", f"{_LOCAL} {_CONFIG}"),
    "serve": Command("run the proxy in front of a cluster", f"--upstream http://127.0.0.1:9200 {_CONFIG}"),
    "doctor": Command("check a config against a cluster, and say what to fix", f"{_CONFIG} --request search.json"),
    "demo": Command("start a local engine, load real documents and show fused results", "--exit"),
    "engine": Command("run a local OpenSearch or Elasticsearch, without Docker", "elasticsearch --port 9200"),
    "load": Command("index a BEIR folder, JSON Lines or CSV", f"help.csv {_LOCAL} --embedder Xenova/all-MiniLM-L6-v2"),
    "embed": Command("give the documents of a rule's indices their vectors, and keep them fresh", _CONFIG),
    "search": Command("print each leg beside the fused list", f'"when will my parcel come" {_LOCAL}'),
    "verify": Command("check compat against the cluster's own fusion", f"{_LOCAL} --count 30"),
    "compare": Command(
        "compare profiles on your own queries and judgments",
        f"judgments.csv {_CONFIG} --index help --profiles lexical,auto",
    ),
    "report": Command("sum up the log of an experiment", "logs/try-auto.jsonl --html report.html"),
    "tune": Command(
        "fit a profile to your judgments or clicks, if that beats auto", f"judgments.csv {_LOCAL} --out config.yaml"
    ),
    "calibrate": Command("make scores mean the same on every query", f"queries.txt {_LOCAL} --out config.yaml"),
    "drift": Command(
        "tell whether scores have moved since a profile was fitted", f"recent-queries.txt {_CONFIG} --index help"
    ),
}


def parser_for(chosen: str | None) -> argparse.ArgumentParser:
    """Returns a parser that lists every command, and knows the arguments of the chosen one."""
    parser = argparse.ArgumentParser(
        prog="esfusion",
        description="Hybrid search for Elasticsearch and OpenSearch.",
        epilog="esfusion COMMAND --help shows a command's options and an example.",
    )
    parser.add_argument("--version", action="version", version=f"esfusion {version('esfusion')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, example) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary}\n\nexample:\n  esfusion {name} {example}",
            formatter_class=_KeepsLines,
        )
        if name == chosen:
            module = importlib.import_module(f"esfusion.cli.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


class _KeepsLines(argparse.HelpFormatter):
    """Wraps prose, but not a text with line breaks of its own, so that an example can be copied."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else super()._fill_text(text, width, indent)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = parser_for(next(iter(words), None)).parse_args(words)
        if vars(args).keys() & {"out", "runs", "html"}:
            from esfusion.cli.outputs import check_outputs

            check_outputs(args)
        return int(args.run(args))
    except EsfusionError as error:
        print(f"esfusion: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
