"""How every command finds the cluster and logs in: options come first, then the environment, then the config."""

import argparse
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from esfusion.config import Config
from esfusion.config.login import authorization_in, cloud_url_in, split_login
from esfusion.errors import EsfusionError

if TYPE_CHECKING:
    from esfusion.clients.cluster import Cluster

_ABOUT_CONFIG = "a config file, with the upstream's TLS, rules and models"


def add_connection_arguments(
    parser: argparse.ArgumentParser, about_credentials: str = "", about_config: str = _ABOUT_CONFIG
) -> None:
    group = parser.add_argument_group(
        "the cluster",
        "Credentials come from the URL, from ESFUSION_USER and ESFUSION_PASSWORD, or from ESFUSION_API_KEY. "
        + about_credentials,
    )
    group.add_argument(
        "--url",
        "--upstream",
        metavar="URL",
        help="http[s]://[user:password@]host:port, or several nodes with commas "
        "(default: ESFUSION_CLOUD_ID, or else the config's upstream)",
    )
    group.add_argument("--config", metavar="FILE", help=about_config)


def read_config_file(args: argparse.Namespace) -> Config:
    from esfusion.config.file import load_config

    return load_config(args.config) if args.config else Config()


def with_address(config: Config, args: argparse.Namespace) -> Config:
    """Returns the config with the upstream of --url or the cloud id, and with any login that the URL holds."""
    url = cloud_url_in(os.environ) if args.url is None else args.url
    if url is None:
        return config
    nodes, login = split_login(url)
    return replace(config, upstream=nodes, authorization=login)


def with_credentials(config: Config) -> Config:
    """Returns the config with the environment's credentials, unless it has a login or signs its requests."""
    if config.authorization or config.sigv4:
        return config
    return replace(config, authorization=authorization_in(os.environ))


def names_a_cluster(args: argparse.Namespace) -> bool:
    return args.url is not None or bool(args.config or cloud_url_in(os.environ))


def connect(args: argparse.Namespace) -> "Cluster":
    from esfusion.clients.cluster import Cluster

    if not names_a_cluster(args):
        raise EsfusionError("name the cluster with --url, ESFUSION_CLOUD_ID, or a --config that has an `upstream`")
    return Cluster(config=with_credentials(with_address(read_config_file(args), args)))
