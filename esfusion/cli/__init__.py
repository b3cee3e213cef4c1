"""The command line: arguments and printing.

Each command is a module in `commands/`. Only the chosen one is imported, which keeps `--help` quick.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from esfusion.errors import EsfusionError

COMMANDS = {
    "serve": "run the proxy in front of a cluster",
    "doctor": "check a config against a cluster, and say what to fix",
    "demo": "start a local engine, load real documents and show fused results",
    "engine": "run a local OpenSearch or Elasticsearch, without Docker",
    "load": "index a BEIR folder, JSON Lines or CSV",
    "embed": "give the documents of a rule's indices their vectors, and keep them fresh",
    "search": "print each leg beside the fused list",
    "verify": "check compat against the cluster's own fusion",
    "compare": "compare profiles on your own queries and judgments",
    "report": "sum up the log of an experiment",
    "tune": "fit a profile to your judgments or clicks, if that beats auto",
    "calibrate": "make scores mean the same on every query",
    "drift": "tell whether scores have moved since a profile was fitted",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="esfusion", description="Hybrid search for Elasticsearch and OpenSearch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if words[:1] == [name]:
                module = importlib.import_module(f"esfusion.cli.commands.{name}")
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(words)
        return int(args.run(args))
    except EsfusionError as error:
        print(f"esfusion: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
