"""`esfusion serve`."""

import argparse
from dataclasses import replace

from esfusion import checks
from esfusion.config import Config
from esfusion.config.access import read_upstream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a config file, read again on SIGHUP; options override it")
    parser.add_argument(
        "--upstream", metavar="URL", help="the cluster, or its nodes with commas (default: http://127.0.0.1:9200)"
    )
    parser.add_argument("--host", metavar="H", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", metavar="N", type=int, help="the port to listen on (default: 9201)")
    parser.add_argument("--workers", metavar="N", type=int, default=1, help="processes (default: 1)")


def run(args: argparse.Namespace) -> int:
    from esfusion.config.file import load_config
    from esfusion.proxy.playground import routes
    from esfusion.proxy.server import serve

    given = {key: value for key in ("host", "port") if (value := getattr(args, key)) is not None}
    if args.upstream is not None:
        given["upstream"] = read_upstream(args.upstream)

    def load() -> Config:
        return replace(load_config(args.config) if args.config else Config(), **given)

    config = load()
    workers = checks.whole(args.workers, ("--workers",), 1, 256)

    def listening(url: str) -> None:
        print(f"esfusion is listening on {url}, for {', '.join(config.upstream)}", flush=True)
        if routes.is_on(config) and any(rule.text for rule in config.rules):
            print(f"Its playground is at {url}{routes.PATH}", flush=True)

    serve(config, workers, listening, load)
    return 0
