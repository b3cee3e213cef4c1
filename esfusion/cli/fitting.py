"""What `tune` and `calibrate` share: the config that they fit for, and the one that they write."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from esfusion.config import Config
from esfusion.errors import EsfusionError

if TYPE_CHECKING:
    from esfusion.tuning.derive import Origin


def default_config_to_out(args: argparse.Namespace) -> None:
    """Takes an existing --out as the --config, if there is none, since its rules are those that will serve the fit."""
    from esfusion.config.file import load_config

    if not args.config:
        with suppress(EsfusionError):  # it is new, or needs variables that only the server has
            if load_config(args.out).text_rule_for(args.index):
                args.config = args.out


def origin_of(args: argparse.Namespace, config: Config, legs: Sequence[str]) -> "Origin":
    from esfusion.tuning.derive import Origin

    return Origin(config, Path(args.config) if args.config else None, args.index, legs)
