"""How a command finds its cluster, login, index and fields: by options, then the environment, then the config."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from esfusion.config import Config
from esfusion.config.access import authorization_in, cloud_url_in, split_login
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
