"""`esfusion serve`."""

import argparse
import logging
import os
from dataclasses import replace

from esfusion import checks
from esfusion.cli.connection import add_connection_arguments, with_address, with_credentials
from esfusion.config import Config
from esfusion.config.access import authorization_in

log = logging.getLogger("esfusion")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser, "Only a proxy with `users` logs in with them. SIGHUP reads the config again.")
    parser.add_argument("--host", metavar="H", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", metavar="N", type=int, help="the port to listen on (default: 9201)")
    parser.add_argument("--workers", metavar="N", type=int, default=1, help="processes (default: 1)")


def run(args: argparse.Namespace) -> int:
    from esfusion.proxy.playground import routes
    from esfusion.proxy.server import ConfigFile, serve

    given = {key: value for key in ("host", "port") if (value := getattr(args, key)) is not None}
    file = ConfigFile(args.config) if args.config else None

    def load() -> Config:
        config = with_address(replace(file.load() if file else Config(), **given), args)
        config = replace(config, vector_authorization=authorization_in(os.environ, "ESFUSION_VECTOR"))
        # Without `users`, anyone who could reach the proxy would have the rights of these credentials.
        return with_credentials(config) if config.users else config

    config = load()
    workers = checks.whole(args.workers, ("--workers",), 1, 256)

    def listening(url: str) -> None:
        print(f"esfusion is listening on {url}, for {', '.join(config.upstream)}", flush=True)
        if routes.is_on(config) and any(rule.text for rule in config.rules):
            print(f"Its playground is at {url}{routes.PATH}", flush=True)
        if config.authorization and not config.sigv4:
            log.info("the proxy logs in with its own credentials, so each of its `users` has their rights")
        elif os.environ.get("ESFUSION_API_KEY") or os.environ.get("ESFUSION_USER"):
            log.warning("the environment's credentials are not used: they are for a proxy with `users` and no `sigv4`")

    serve(config, workers, listening, load)
    return 0
